"""The graph while rules add to it, and the functions with which they do so.

A rule gives shapes, strides and dtypes at once. Its expressions come from callbacks that run later,
and only for values that are used and not already in the cache. So a callback must be pure: it
declines nothing, asks nothing about sizes, and adds no value.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeAlias

from firesteel.ir import dtypes, index, scalar
from firesteel.ir.calls import Failure
from firesteel.ir.dtypes import DType
from firesteel.ir.graph import Check, Concat, GraphNode, Map, Value, Write
from firesteel.ir.index import SMALLEST_SYMBOL, Formula, Index, Shape, axes_of, dense_strides, low, var, with_sizes
from firesteel.ir.loop import FIRST_TURN, TURN, Loop
from firesteel.ir.scalar import TRUE, Operand, Scalar
from firesteel.ops.array import Array

Body: TypeAlias = Callable[..., Operand]  # takes one index for each axis


class Decline(Exception):
    """The rule does not cover these arguments. PyTorch gets the call, and raises if they are wrong."""


def no_dispatch(*_: object) -> None:
    raise RuntimeError("the body of a rule may not apply an operator")


@dataclass
class GraphBuilder:
    # Applies an operator to arrays, so that its result has a recipe and can be precomputed.
    dispatch: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
    hints: dict[Formula, int] = field(default_factory=dict)
    conditions: dict[Scalar, None] = field(default_factory=dict)
    values: list[Value] = field(default_factory=list)
    definitions: dict[Value, Callable[[], GraphNode]] = field(default_factory=dict)
    required: set[Value] = field(default_factory=set)  # kept even if nothing reads them
    choices: set[Value] = field(default_factory=set)  # the positions that each top-k has picked
    raises: list[str] = field(default_factory=list)  # the exception of each check so far
    parts: dict[Value, tuple[Value, ...]] = field(default_factory=dict)  # of each complex value that is computed
    origin: str = ""
    loops: int = 0
    loop: Loop | None = None  # the loop that new values belong to
    gpu_program: bool = False  # whether the kernels are for a GPU
    on_gpu: bool = False  # whether eager runs the operator being applied on a GPU
    in_place: Array | None = None  # the operand that the operator being applied writes
    # Operands other than the first that the rule being applied updates, each with its new contents.
    assigned: list[tuple[Array, Array]] = field(default_factory=list)

    def new_value(self, dtype: DType, shape: Sequence[Index], strides: Sequence[Index] | None = None) -> Value:
        sizes = tuple(map(settled, shape))
        steps = dense_strides(sizes) if strides is None else tuple(strides)
        if paired := dtype in dtypes.PART_OF:
            dtype, sizes, steps = dtypes.PART_OF[dtype], (*sizes, 2), (*(2 * step for step in steps), 1)
        self.values.append(Value(len(self.values), dtype, sizes, steps, self.origin, self.loop, paired))
        return self.values[-1]


# Rules reach it from deep inside their helpers, and so does PyTorch when it compares two symbolic sizes.
current: ContextVar[GraphBuilder] = ContextVar("builder")


def on_gpu() -> bool:
    """Whether the rule must follow eager's CUDA kernel, where that differs from the CPU's. Not for use in a body."""
    return current.get().on_gpu


# Questions about sizes. The answer is the example's, and becomes a condition of the variant.


def hint(size: Index) -> int:
    """The example's value of a size. It records no condition, so it may affect speed but never a result."""
    return size if isinstance(size, int) else with_sizes(size, current.get().hints)


def holds(condition: bool | Scalar) -> bool:
    """Decide a comparison of sizes, such as `holds(a < b)`."""
    if not isinstance(condition, Scalar):
        return condition
    builder = current.get()
    answer = with_sizes(condition, builder.hints) is TRUE
    if condition.op != "const":
        builder.conditions[condition if answer else ~condition] = None
    return answer


def same(a: Index, b: Index) -> bool:
    """Whether two sizes are equal. A plain `==` is right only against 0 and 1, on an array's shape."""
    return a == b or (not (isinstance(a, int) and isinstance(b, int)) and holds(scalar.same_index(a, b)))


def same_shape(a: Sequence[Index], b: Sequence[Index]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def fixed(size: Index) -> int:
    """The size as an int. The variant is specialised to that value."""
    same(size, hint(size))
    return hint(size)


def settled(size: Index) -> Index:
    """The size, made static if it is 0 or 1."""
    if isinstance(size, int) or low(size) >= SMALLEST_SYMBOL:
        return size
    return size if holds(_is_large(size)) else fixed(size)


@lru_cache(index.REMEMBERED)
def _is_large(size: Formula) -> Scalar:
    return size >= SMALLEST_SYMBOL


def require(condition: bool | Scalar, reason: str = "") -> None:
    if not holds(condition):
        raise Decline(reason)


# New arrays


def call(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply an ATen overload. If its operands are all weights, eager computes it once, ahead of the calls."""
    return current.get().dispatch(operator, args, kwargs)


def compute(
    shape: Sequence[Index],
    dtype: DType,
    body: Body,
    strides: Sequence[Index] | None = None,
    *,
    innermost: int | None = None,
    stored: bool = False,
) -> Array:
    """The array whose elements are `body(*coords)`, cast to `dtype`. It is contiguous unless `strides` are given.

    A reduction or an anchor should be the whole body, or have only a little arithmetic around it:
    give each its own array, and fusion joins them. `innermost` and `stored` are as in `Map`.
    """
    require(dtype in dtypes.COMPUTABLE, f"no kernel computes in {dtype}")
    builder = current.get()
    result = builder.new_value(dtype, shape, strides)

    def define() -> Map:
        element = 0 if 0 in result.shape else body(*axes_of(result.shape))
        return Map(result, scalar.lift(element, dtype), innermost, stored)

    builder.definitions[result] = define
    return Array.of(result)


def compute_complex(
    shape: Sequence[Index], dtype: DType, real: Body, imaginary: Body, strides: Sequence[Index] | None = None
) -> Array:
    """Each part is a value of its own. They are interleaved only for PyTorch, or for a write."""
    parts = [compute(shape, dtypes.PART_OF[dtype], body, strides) for body in (real, imaginary)]
    pieces = tuple(_as_column(part).value for part in parts)
    builder = current.get()
    result = builder.new_value(dtype, shape, strides)
    builder.parts[result] = tuple(part.value for part in parts)
    empty = Map(result, scalar.const(0, result.dtype))
    builder.definitions[result] = lambda: empty if 0 in result.shape else Concat(result, len(shape), pieces)
    return Array.of(result)


def _as_column(x: Array) -> Array:
    return compute((*x.shape, 1), x.dtype, lambda *at: x.at(*at[:-1]), (*x.strides, 1))


def copy(x: Array, dtype: DType | None = None, strides: Sequence[Index] | None = None) -> Array:
    if x.is_complex:
        return compute_complex(x.shape, dtype or x.dtype, x.part(0).at, x.part(1).at, strides)
    return compute(x.shape, dtype or x.dtype, x.at, strides)


def converted(x: Array, dtype: DType) -> Array:
    """`x.to(dtype)`, which is `x` itself if that has the dtype."""
    return x if x.dtype == dtype else copy(x, dtype, x.strides)


def updatable(x: Array, strides: Sequence[Index] | None = None) -> Array:
    """What to `overwrite` to get an updated `x`: a copy with `strides`, or `x` itself in the in-place form."""
    builder = current.get()
    if x is builder.in_place and not any(x.lazy_bits):
        builder.in_place = None
        return x
    return copy(x, strides=strides)


def overwrite(
    target: Array,
    shape: Sequence[Index],
    place: Callable[..., Sequence[Index]],
    body: Body,
    combiner: str | None = None,
) -> Array:
    """`target` after `body(*i)` is put at `place(*i)`, for each `i` of `shape` in row-major order.

    This takes over the memory of `target`, which must not be read again: pass a `copy` of an operand.
    """
    if 0 in shape or 0 in target.shape:
        return target
    builder, base, domain = current.get(), target.value, tuple(map(settled, shape))
    result = builder.new_value(*base.tensor_layout)

    def define() -> Write:
        axes = axes_of(domain)
        element = scalar.lift(body(*axes), target.dtype)
        element = scalar.bitcast(-element if target.lazy_bits[1] else element, base.dtype)
        return Write(result, base, domain, target.locate(place(*axes)), element, combiner)

    builder.definitions[result] = define
    return Array(result, target.dtype, target.shape, target.strides, target.offset, target.steps)


def assign(target: Array, source: Array) -> Array:
    """`target` once all of it is overwritten. Both are real, or both are complex."""
    if not target.is_complex:
        return overwrite(target, target.shape, lambda *at: at, source.at)
    for which in (0, 1):
        value = assign(target.part(which), source.part(which)).value
        target = Array(value, target.dtype, target.shape, target.strides, target.offset, target.steps)
    return target


@contextmanager
def repeated(turns: Index) -> Iterator[Index]:
    """The block describes one turn of a loop, and gets its number. Only what it `overwrite`s outlives the turn."""
    if turns == 1:
        yield 0
        return
    builder = current.get()
    builder.loop = Loop(len(builder.values), turns)
    try:
        yield TURN - FIRST_TURN
    finally:
        builder.loop = None


def carry(state: Array, contents: Array) -> Array:
    """Overwrite `state`, for the next turn of a loop to read."""
    result = overwrite(state, state.shape, lambda *at: at, contents.at)
    if result.value.loop:
        current.get().required.add(result.value)
    return result


def concatenate(pieces: Sequence[Array], axis: int, dtype: DType, strides: Sequence[Index] | None = None) -> Array:
    """Join arrays whose shapes agree off `axis`. Where it can, each is computed straight into its place."""
    shape = list(pieces[0].shape)
    shape[axis] = sum(piece.shape[axis] for piece in pieces)
    if 0 in shape:
        return compute(shape, dtype, lambda *_: 0, strides)
    filled = [piece for piece in pieces if piece.shape[axis] != 0]
    parts = tuple((x if x.steps is None and x.dtype == dtype else copy(x, dtype)).value for x in filled)
    builder = current.get()
    result = builder.new_value(dtype, shape, strides)
    builder.definitions[result] = lambda: Concat(result, axis, parts)
    return Array.of(result)


def check(
    shape: Sequence[Index], condition: Callable[..., Scalar], failure: Failure, detail: Body | None = None
) -> None:
    """Stop the call with `failure` unless `condition(*i)` is true for each `i` of `shape`."""
    if 0 in shape:
        return
    builder = current.get()
    result = builder.new_value(dtypes.BOOL, shape)

    def define() -> Check:
        axes = axes_of(result.shape)
        return Check(result, condition(*axes), scalar.lift(detail(*axes) if detail else 0, dtypes.I64), failure)

    builder.definitions[result] = define
    builder.required.add(result)
    builder.raises += [failure.exception] if failure.exception else []


# For use inside a body


def loops(extents: Sequence[Index]) -> Shape:
    """Fresh variables for `scalar.reduce`, `dot`, `attention`, `scan` or `sort` to run over."""
    builder = current.get()
    builder.loops += len(extents)
    return tuple(var(f"r{builder.loops - at}", extent) for at, extent in enumerate(extents))


def reduction(combiner: str, extents: Sequence[Index], body: Callable[..., Scalar]) -> Scalar:
    """`body(*r)` combined over `extents` by add, mul, min or max. Long float32 sums stay accurate."""
    variables = loops(extents)
    return scalar.reduce(combiner, body(*variables), *variables)
