"""Turning a function of scalars into a rule: broadcasting, promotion and strides."""

from collections.abc import Callable, Collection
from typing import Any

from firesteel.ir import dtypes, scalar
from firesteel.ir.dtypes import BOOL, FLOATS, HALVES, INTEGERS, DType
from firesteel.ir.index import Formula, Index
from firesteel.ir.scalar import Operand, Scalar
from firesteel.ops import strides
from firesteel.ops.array import Array, Number
from firesteel.ops.builder import compute, require
from firesteel.ops.promotion import Argument, element, floating, require_fits, result_type, shape_of, wide
from firesteel.ops.registry import F, rule

ANY = dtypes.COMPUTABLE
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {BOOL}


def elementwise(
    function: Callable[..., Operand],
    *operands: Argument,
    dtype: DType | None = None,
    gives: DType | None = None,
    exact_scalar: bool = False,
) -> Array:
    """`function` of the operands' elements, which are cast to `dtype` and then widened.

    `dtype` is the operands' common type by default, and the result's unless `gives` says otherwise.
    With `exact_scalar`, a last operand of one element is not first rounded to a 16-bit float.
    """
    promoted = result_type(*operands)
    common = dtype or promoted
    kinds = [common] * len(operands)
    if exact_scalar and common in HALVES and all(size == 1 for size in shape_of(operands[-1])):
        kinds[-1] = dtypes.F32
    shape = strides.broadcast_shapes(*map(shape_of, operands))

    def body(*at: Index) -> Operand:
        return function(*(wide(element(x, at, kind)) for x, kind in zip(operands, kinds, strict=True)))

    return compute(
        shape, gives or common, body, strides.like(shape, *(strides.as_converted(x, common) for x in operands))
    )


def pointwise(
    *names: str, takes: Collection[DType] = FLOATS, to_float: bool = False, gives: DType | None = None
) -> Callable[[F], F]:
    """Register a function of scalars as the rule for `names`.

    Its parameters are the operands. Those after a `/` are settings, which take no part in promotion:
    numbers among them arrive as scalars. The operands' common type must be among `takes`, after
    `to_float` has turned integers into the default float.
    """

    def register(function: F) -> F:
        count = function.__code__.co_posonlyargcount or function.__code__.co_argcount

        @rule(*names)
        def apply(*args: Any, **kwargs: Any) -> Array:
            dtype = result_type(*args[:count])
            dtype = floating(dtype) if to_float else dtype
            require(dtype in takes, f"{names[0]} does not take {dtype}")
            for given in (*args[count:], *kwargs.values()):
                if given is not None and not isinstance(given, str):
                    require_fits(given, dtype)

            def body(*elements: Scalar) -> Operand:
                settings = [_setting(given, dtype) for given in args[count:]]
                return function(*elements, *settings, **{key: _setting(x, dtype) for key, x in kwargs.items()})

            return elementwise(body, *args[:count], dtype=dtype, gives=gives)

        return function

    return register


def _setting(given: Any, dtype: DType) -> Any:
    return element(given, (), dtypes.widened(dtype)) if isinstance(given, (int, float, Formula, Number)) else given


def select(condition: Scalar, a: Operand, b: Operand, like: Scalar) -> Scalar:
    """`where` with the dtype of `like`, for when both sides may be plain numbers."""
    return scalar.where(condition, scalar.lift(a, like.dtype), b)


def require_alike(*arrays: Any, takes: Collection[DType] = FLOATS) -> DType:
    """The one dtype of operands that eager does not promote. None stands for an operand left out."""
    kinds = {x.dtype if isinstance(x, Array) else "" for x in arrays if x is not None}
    require(len(kinds) == 1 and kinds.issubset(takes), f"the operands are {sorted(kinds)}")
    return kinds.pop()
