"""Writing an array into the region that a view selects: the scatter forms and the gradients of views."""

from collections.abc import Callable

from firesteel.ir import scalar
from firesteel.ir.index import Index, Shape, ceildiv, least, most
from firesteel.ir.scalar import Scalar
from firesteel.ops import builder, strides
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, fixed, holds, require, same_shape, settled
from firesteel.ops.promotion import wide
from firesteel.ops.registry import rule
from firesteel.ops.views import sizes_of

# A view's shape, and a map from coordinates in the whole to whether the view holds them, and where.
Part = tuple[Shape, Callable[[Shape], tuple[Scalar, Shape]]]


def _bound(at: Index | None, size: Index, default: Index) -> Index:
    if at is None:
        return default
    if holds(at < 0):
        return at + size if holds(at + size >= 0) else 0
    return at if holds(at <= size) else size


def _slice(shape: Shape, dim: int, start: Index | None, end: Index | None, step: Index) -> Part:
    require(len(shape) > 0 and holds(step >= 1), "a slice needs an axis and a positive step")
    axis = strides.axis_of(dim, len(shape))
    first, last = _bound(start, shape[axis], 0), _bound(end, shape[axis], shape[axis])
    count = settled(ceildiv(last - first, step)) if holds(last >= first) else 0

    def find(at: Shape) -> tuple[Scalar, Shape]:
        offset = at[axis] - first
        held = scalar.inside(offset, last - first) & scalar.same_index(offset % step, 0)
        return held, strides.replaced(at, axis, offset // step)

    return strides.replaced(shape, axis, count), find


def _select(shape: Shape, dim: int, index: Index) -> Part:
    require(len(shape) > 0, "it needs an axis")
    axis = strides.axis_of(dim, len(shape))
    chosen = index + shape[axis] if holds(index < 0) else index
    require(scalar.inside(chosen, shape[axis]), "the index is out of range")
    return strides.replaced(shape, axis), lambda at: (scalar.same_index(at[axis], chosen), strides.replaced(at, axis))


def _diagonal(shape: Shape, offset: Index, dim1: int, dim2: int) -> Part:
    row, column = strides.distinct_axes((dim1, dim2), len(shape))
    offset = fixed(offset)
    down, across = max(-offset, 0), max(offset, 0)
    others = [axis for axis in range(len(shape)) if axis not in (row, column)]
    length = settled(most(0, least(shape[row] - down, shape[column] - across)))

    def find(at: Shape) -> tuple[Scalar, Shape]:
        return scalar.same_index(at[column] - at[row], offset), (*(at[axis] for axis in others), at[row] - down)

    return (*(shape[axis] for axis in others), length), find


def _inserted(source: Array, part: Part, shape: Shape, around: Array | None = None) -> Array:
    """`around`, or zeros, with `source` in the place of `part`."""
    require(same_shape(source.shape, part[0]), "the source does not have the shape of its place")
    dtype = (around or source).dtype

    def body(*at: Index) -> Scalar:
        held, place = part[1](at)
        return scalar.guard(held, source.at(*place).to(dtype), around.at(*at) if around else 0)

    return compute(shape, dtype, body, strides.preserved(around) if around else None)


@rule("slice_scatter")
def slice_scatter(
    x: Array, source: Array, dim: int = 0, start: Index | None = None, end: Index | None = None, step: Index = 1
) -> Array:
    return _inserted(source, _slice(x.shape, dim, start, end, step), x.shape, x)


@rule("select_scatter")
def select_scatter(x: Array, source: Array, dim: int, index: Index) -> Array:
    return _inserted(source, _select(x.shape, dim, index), x.shape, x)


@rule("diagonal_scatter")
def diagonal_scatter(x: Array, source: Array, offset: Index = 0, dim1: int = 0, dim2: int = 1) -> Array:
    return _inserted(source, _diagonal(x.shape, offset, dim1, dim2), x.shape, x)


@rule("slice_backward")
def slice_backward(grad: Array, sizes: Shape, dim: int, start: Index, end: Index, step: Index) -> Array:
    return _inserted(grad, _slice(sizes_of(sizes), dim, start, end, step), sizes)


@rule("select_backward")
def select_backward(grad: Array, sizes: Shape, dim: int, index: Index) -> Array:
    return _inserted(grad, _select(sizes_of(sizes), dim, index), sizes)


@rule("diagonal_backward")
def diagonal_backward(grad: Array, sizes: Shape, offset: Index, dim1: int, dim2: int) -> Array:
    return _inserted(grad, _diagonal(sizes_of(sizes), offset, dim1, dim2), sizes)


@rule("diag_embed")
def diag_embed(x: Array, offset: Index = 0, dim1: int = -2, dim2: int = -1) -> Array:
    require(x.rank > 0, "it needs an axis")
    shape = list(x.shape[:-1])
    for axis in sorted(strides.distinct_axes((dim1, dim2), x.rank + 1)):
        shape.insert(axis, x.shape[-1] + abs(fixed(offset)))
    return diagonal_backward(x, tuple(shape), offset, dim1, dim2)


@rule("unfold_backward")
def unfold_backward(grad: Array, sizes: Shape, dim: int, length: int, step: int) -> Array:
    require(len(sizes) > 0 and length > 0 and step > 0, "it needs an axis and filled windows")
    axis = strides.axis_of(dim, len(sizes))
    windows = (sizes[axis] - length) // step + 1
    require(same_shape(grad.shape, (*strides.replaced(sizes, axis, windows), length)), "the gradient does not fit")

    def term(at: Shape, which: Index) -> Scalar:
        window, tap = at[axis] // step - which, at[axis] % step + which * step
        held = scalar.inside(window, windows) & scalar.inside(tap, length)
        return scalar.guard(held, wide(grad.at(*strides.replaced(at, axis, window), tap)), 0)

    overlap = (ceildiv(length, step),)
    return compute(sizes_of(sizes), grad.dtype, lambda *at: builder.reduction("add", overlap, lambda k: term(at, k)))
