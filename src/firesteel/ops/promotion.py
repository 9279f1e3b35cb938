"""Eager's rules for the dtype of a result, and operands as elements of that dtype."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from firesteel.ir import dtypes, scalar
from firesteel.ir.dtypes import BOOL, BYTES, F32, FLOATS, I8, I16, I64, INTEGERS, U8, DType
from firesteel.ir.index import Formula, Index, Shape
from firesteel.ir.scalar import Scalar
from firesteel.ops.array import Array, Number
from firesteel.ops.builder import Decline, require

# What may stand where a schema has a tensor operand or a `Scalar`.
Argument: TypeAlias = Array | Number | Formula | float


def default_float() -> DType:
    return str(torch.get_default_dtype()).removeprefix("torch.")


def category(dtype: DType) -> int:
    """0 for bool, 1 for integers, 2 for floats."""
    if dtype not in dtypes.COMPUTABLE:
        raise Decline(f"no kernel computes in {dtype}")
    return 2 if dtype in FLOATS else int(dtype != BOOL)


def promote(a: DType, b: DType) -> DType:
    """The common dtype that `a` and `b` promote to."""
    if category(a) != category(b):
        return max(a, b, key=category)
    if a != b and BYTES[a] == BYTES[b]:
        return I16 if I8 in (a, b) else F32
    return max(a, b, key=BYTES.__getitem__)


def dtype_of(operand: Any) -> DType:
    """An array's dtype, or that of the tensor that eager would make of a number."""
    if isinstance(operand, Array):
        return operand.dtype
    if isinstance(operand, Number):
        return default_float() if operand.array.dtype in FLOATS else operand.array.dtype
    if isinstance(operand, float):
        return default_float()
    if isinstance(operand, bool):
        return BOOL
    if isinstance(operand, Formula) or (isinstance(operand, int) and -(2**63) <= operand < 2**63):
        return I64
    raise Decline(f"no kernel takes {operand!r}")


def result_type(*operands: Any) -> DType:
    """Arrays with axes outrank 0-dim ones, which outrank numbers; a lower rank counts only by a higher category."""
    ranks: list[DType | None] = [None, None, None]
    for operand in operands:
        rank = 2 if not isinstance(operand, Array) else 0 if operand.shape else 1
        dtype = dtype_of(operand)
        ranks[rank] = promote(ranks[rank] or dtype, dtype)
    return max(filter(None, ranks), key=category)


def floating(dtype: DType) -> DType:
    """The result dtype of a function such as `sin` on `dtype`."""
    return dtype if category(dtype) == 2 else default_float()


def shape_of(operand: Any) -> Shape:
    return operand.shape if isinstance(operand, Array) else ()


def element(operand: Argument, coords: Sequence[Index], dtype: DType) -> Scalar:
    """The element of `operand` at `coords`, broadcast and cast."""
    if not isinstance(operand, (Array, Number)):
        return scalar.lift(operand, dtype)
    x = operand.at(*coords) if isinstance(operand, Array) else operand.array.at()
    if x.dtype in FLOATS and dtype in (U8, I8, I16):
        x = x.to(I64 if dtype == U8 else dtypes.I32)  # so that a value out of range wraps as in eager
    return x.to(dtype)


def wide(x: Scalar) -> Scalar:
    """`x` in the type in which its arithmetic is done."""
    return x.to(dtypes.widened(x.dtype))


LARGEST = {dtypes.F16: 65504.0, dtypes.BF16: 3.3895313892515355e38, F32: 3.4028234663852886e38}


def require_fits(number: Any, dtype: DType) -> None:
    """Decline a `Scalar` argument that eager would refuse to convert to `dtype`."""
    category(dtype_of(number))
    if not isinstance(number, (int, float, Formula)):
        return
    if dtype in INTEGERS and not (dtype == I64 and isinstance(number, Formula)):
        # A negative integer wraps into an unsigned type.
        bottom = -255 if dtype == U8 and isinstance(number, int) else int(dtypes.lowest(dtype))
        require(number >= bottom, f"{number} overflows {dtype}")
        require(number <= int(dtypes.highest(dtype)), f"{number} overflows {dtype}")
    elif dtype in LARGEST and not isinstance(number, Formula):
        require(not LARGEST[dtype] < abs(number) < float("inf"), f"{number} overflows {dtype}")
