"""What convolution, pooling and the other operators over images share."""

from collections.abc import Sequence

from firesteel.ir import scalar
from firesteel.ir.index import Index, Shape, dense_strides
from firesteel.ir.scalar import Operand, Scalar
from firesteel.ops import strides
from firesteel.ops.array import Array
from firesteel.ops.builder import fixed, on_gpu, require

Sizes = Sequence[Index] | Index  # one size for each spatial axis, or one for all


def per_axis(sizes: Sizes, rank: int, smallest: int) -> tuple[int, ...]:
    """A parameter such as a stride, as one int for each spatial axis."""
    given = tuple(map(fixed, sizes if isinstance(sizes, Sequence) else (sizes,)))
    require(len(given) in (1, rank) and min(given) >= smallest, f"{given} does not fit {rank} axes")
    return given if len(given) == rank else given * rank


def within(coords: Sequence[Index], shape: Sequence[Index]) -> Scalar:
    return scalar.all_of([scalar.inside(at, size) for at, size in zip(coords, shape, strict=True)])


def padded(x: Array, coords: Sequence[Index], rank: int, outside: Operand = 0) -> Scalar:
    """The element at `coords`, of which the last `rank` may lie outside `x`."""
    first = x.rank - rank
    return scalar.guard(within(coords[first:], x.shape[first:]), x.at(*coords), outside)


def with_axis(x: Array, axis: int) -> Array:
    """`x.unsqueeze(axis)`."""
    step = x.shape[axis] * x.strides[axis] if axis < x.rank else 1
    shape, steps = (*x.shape[:axis], 1, *x.shape[axis:]), (*x.strides[:axis], step, *x.strides[axis:])
    return x.viewed(shape, steps, lambda coords: (*coords[:axis], *coords[axis + 1 :]))


def in_format_of(x: Array, shape: Sequence[Index]) -> Shape:
    """Strides for `shape` that are channels-last if those of `x` are."""
    return dense_strides(shape, strides.suggested_order(x))


def in_format_on_cpu(x: Array, shape: Sequence[Index]) -> Shape:
    """Like `in_format_of`, for an operator whose CUDA kernel always gives a contiguous result."""
    return dense_strides(shape) if on_gpu() else in_format_of(x, shape)
