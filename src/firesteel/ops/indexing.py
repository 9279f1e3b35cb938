"""Reading at positions that other tensors hold. A position out of range raises what eager raises."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from firesteel.ir import scalar
from firesteel.ir.calls import Failure
from firesteel.ir.dtypes import I32, I64
from firesteel.ir.index import Index, Shape, indirect, unflatten
from firesteel.ir.scalar import Scalar
from firesteel.ops import builder, strides
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, holds, require
from firesteel.ops.registry import rule
from firesteel.ops.spatial import with_axis

OUT_OF_RANGE = Failure("IndexError", "index out of range in self")


def out_of_bounds(exception: str, axis: int, size: Index, prefix: str = "") -> Failure:
    return Failure(exception, f"{prefix}index {{0}} is out of bounds for dimension {axis} with size {{1}}", (size,))


def out_of_tensor(size: Index) -> Failure:
    return Failure("IndexError", "out of range: tried to access index {0} on a tensor of {1} elements.", (size,))


def positions(index: Array, size: Index, failure: Failure, from_end: bool = False) -> Callable[..., Index]:
    """Check `index` against `size`, and read it as positions. With `from_end`, negative ones count backward."""
    require(index.dtype in (I32, I64), "an index takes int32 or int64")
    require(size != 0 or 0 in index.shape, "there is nothing to index")

    def given(*coords: Index) -> Scalar:
        return index.at(*coords).to(I64)

    def read(*coords: Index) -> Index:
        at = given(*coords)
        return indirect(scalar.where(at < 0, at + size, at) if from_end else at, size)

    builder.check(
        index.shape, lambda *at: (given(*at) >= (-size if from_end else 0)) & (given(*at) < size), failure, given
    )
    return read


def at_least_1d(x: Array) -> Array:
    return x if x.shape else with_axis(x, 0)


class Selection(NamedTuple):
    """What `x[indices]` selects."""

    shape: Shape
    place: Callable[..., Shape]  # from coordinates in the selection to those in `x`
    operands: tuple[Array, ...]  # `x` and the indices, with the strides that they have along the selection


def select(x: Array, indices: Sequence[Array | None]) -> Selection:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(len(given) > 0 and len(indices) <= x.rank, "the indices do not fit the rank")
    require(all(index.dtype in (I32, I64) for index in given.values()), "what a mask selects depends on the data")
    block = strides.broadcast_shapes(*(index.shape for index in given.values()))
    require(all(x.shape[axis] != 0 for axis in given), "there is nothing to index")
    kept = [axis for axis in range(x.rank) if axis not in given]
    start = min(given) if max(given) - min(given) < len(given) else 0
    end = start + len(block)

    def around(items: Sequence[Index], middle: Sequence[Index]) -> Shape:
        return (*(items[axis] for axis in kept[:start]), *middle, *(items[axis] for axis in kept[start:]))

    shape, zeros = around(x.shape, block), [0] * x.rank
    steps = [around(x.strides, [0] * len(block))]
    steps += [around(zeros, strides.broadcast_strides(index, block)) for index in given.values()]
    readers = {
        axis: positions(index, x.shape[axis], out_of_bounds("IndexError", count, x.shape[axis]), from_end=True)
        for count, (axis, index) in enumerate(given.items())
        if 0 not in shape
    }

    def place(*coords: Index) -> Shape:
        others = iter((*coords[:start], *coords[end:]))
        return tuple(readers[axis](*coords[start:end]) if axis in given else next(others) for axis in range(x.rank))

    return Selection(shape, place, tuple(Array(x.value, x.dtype, shape, each) for each in steps))


@rule("index.Tensor", "_unsafe_index.Tensor")
def index(x: Array, indices: Sequence[Array | None]) -> Array:
    shape, place, operands = select(x, indices)
    return compute(shape, x.dtype, lambda *at: x.at(*place(*at)), strides.like(shape, *operands))


@rule("embedding")
def embedding(weight: Array, indices: Array, *_gradient_options: object) -> Array:
    require(weight.rank == 2, "the weight needs two axes")
    row = positions(indices, weight.shape[0], OUT_OF_RANGE)
    return compute((*indices.shape, weight.shape[1]), weight.dtype, lambda *at: weight.at(row(*at[:-1]), at[-1]))


@rule("index_select")
def index_select(x: Array, dim: int, indices: Array) -> Array:
    axis, source, indices = strides.axis_of(dim, x.rank), at_least_1d(x), at_least_1d(indices)
    require(indices.rank == 1 and (x.rank > 0 or indices.shape[0] == 1), "the index needs to be a vector")
    size, failure = source.shape[axis], OUT_OF_RANGE
    if axis == 1:
        failure = Failure("RuntimeError", "INDICES element is out of DATA bounds, id={0} axis_dim={1}", (size,))
    read = positions(indices, size, failure)
    if x.rank == 0:
        return builder.copy(x)
    shape = strides.replaced(x.shape, axis, indices.shape[0])
    return compute(shape, x.dtype, lambda *at: x.at(*strides.replaced(at, axis, read(at[axis]))))


def along_axis(x: Array, dim: int, indices: Array) -> Callable[..., Shape]:
    """For gather and scatter: from coordinates in `indices` to the place in `x` that they name."""
    axis, whole, part = strides.axis_of(dim, x.rank), at_least_1d(x), at_least_1d(indices)
    require(whole.rank == part.rank, "the index needs the rank of the tensor")
    fits = all(holds(part.shape[other] <= whole.shape[other]) for other in range(whole.rank) if other != axis)
    require(fits, "the index is larger than the tensor")
    read = positions(indices, whole.shape[axis], out_of_bounds("RuntimeError", axis, whole.shape[axis]))
    return lambda *at: strides.replaced(at or (0,), axis, read(*at))[: x.rank]


@rule("gather")
def gather(x: Array, dim: int, indices: Array, *, sparse_grad: bool = False) -> Array:
    if 0 in indices.shape:
        strides.axis_of(dim, x.rank)
        return compute(indices.shape, x.dtype, lambda *_: 0)
    place = along_axis(x, dim, indices)
    return compute(indices.shape, x.dtype, lambda *at: x.at(*place(*at)))


@rule("take")
def take(x: Array, indices: Array) -> Array:
    require(indices.dtype == I64, "the index takes int64")
    read = positions(indices, x.numel, out_of_tensor(x.numel), from_end=True)
    return compute(indices.shape, x.dtype, lambda *at: x.at(*unflatten(read(*at), x.shape)))


@rule("one_hot")
def one_hot(x: Array, classes: Index = -1) -> Array:
    require(x.dtype == I64 and holds(classes >= 1), "the number of classes depends on the data")
    builder.check(x.shape, lambda *at: x.at(*at) >= 0, Failure("RuntimeError", "Class values must be non-negative."))
    too_large = Failure("RuntimeError", "Class values must be smaller than num_classes.")
    builder.check(x.shape, lambda *at: x.at(*at) < classes, too_large)
    return compute((*x.shape, classes), I64, lambda *at: x.at(*at[:-1]).eq(at[-1]))


def bisection(size: Index) -> Callable[[Callable[[Index], Scalar]], Scalar]:
    """A binary search, unrolled, for the first of `size` positions at which a condition holds."""
    steps = builder.hint(size).bit_length()
    require(size < 1 << steps)

    def search(reached: Callable[[Index], Scalar]) -> Scalar:
        low, high = scalar.const(0, I64), scalar.lift(size, I64)
        for _ in range(steps):
            middle = (low + high) >> 1
            go_left = reached(indirect(middle, size)) | low.eq(high)
            low, high = scalar.where(go_left, low, middle + 1), scalar.where(go_left, middle, high)
        return low

    return search


def running_total(x: Array) -> Array:
    """The inclusive sums of the flattened `x`, as int64."""

    def body(position: Index) -> Scalar:
        (k,) = builder.loops((x.numel,))
        return scalar.scan("add", x.at(*unflatten(k, x.shape)).to(I64), position, k)

    return compute((x.numel,), I64, body)


@rule("repeat_interleave.Tensor")
def repeat_interleave(repeats: Array, *, output_size: Index | None = None) -> Array:
    require(repeats.rank == 1 and repeats.dtype in (I32, I64) and 0 not in repeats.shape, "the repeats do not fit")
    if output_size is None:
        raise builder.Decline("the size of the result depends on the data")
    require(output_size >= 0)
    ends, search = running_total(repeats), bisection(repeats.shape[0])
    mismatch = Failure("RuntimeError", "allocated size does not match required size")
    builder.check((), lambda: ends.at(repeats.shape[0] - 1).eq(output_size), mismatch)
    builder.check(repeats.shape, lambda i: repeats.at(i) >= 0, Failure("RuntimeError", "repeats can not be negative"))
    return compute((output_size,), repeats.dtype, lambda i: search(lambda at: ends.at(at) > i))
