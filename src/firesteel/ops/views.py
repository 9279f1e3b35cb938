"""Operators that view the same memory with other sizes and strides."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul
from typing import Any

from firesteel.ir.dtypes import BOOL, BYTES, DType
from firesteel.ir.index import Index, Shape, ceildiv, dense_strides, exact_quotient, offset_of, product, unflatten
from firesteel.ops.array import Array
from firesteel.ops.builder import copy, fixed, hint, holds, require, same, settled
from firesteel.ops.registry import rule, view_rule
from firesteel.ops.spatial import with_axis
from firesteel.ops.strides import axis_of, broadcast_strides, distinct_axes, is_dense, replaced, require_expands

OPEN_END = 2**62  # no size comes near this, so a slice that ends beyond it needs no condition


def sizes_of(sizes: Sequence[Index]) -> Shape:
    """A size argument as a shape."""
    for size in sizes:
        require(size >= 0, "a size is negative")
    return tuple(map(settled, sizes))


@view_rule("alias", "detach", "lift_fresh")
def alias(x: Array) -> Array:
    return x.viewed(x.shape, x.strides, lambda at: at)


@view_rule("view.dtype")
def view_as_dtype(x: Array, dtype: DType) -> Array:
    if dtype != x.dtype:
        require(not any(x.lazy_bits), "the view is conjugated or negated")
        require(BOOL not in (dtype, x.dtype) and BYTES.get(dtype, 0) == BYTES.get(x.dtype), "the widths differ")
    return Array(x.value, dtype, x.shape, x.strides, x.offset, alias(x).steps)


def _inferred(sizes: Sequence[Index], numel: Index) -> Shape:
    """`sizes`, with a -1 replaced by whatever makes `numel` elements."""
    if -1 in sizes:
        axis = sizes.index(-1)
        others = product(sizes_of(replaced(sizes, axis)))
        require(others != 0, "the size to infer is ambiguous")
        quotient = exact_quotient(numel, others)
        sizes = replaced(sizes, axis, numel // others if quotient is None else quotient)
    shape = sizes_of(sizes)
    require(same(product(shape), numel), "the number of elements differs")
    return shape


def _view_strides(x: Array, shape: Shape) -> Shape:
    """Each run of axes that is contiguous within itself must become whole axes of `shape`."""
    if 0 in shape and shape == x.shape:
        return x.strides
    if 0 in shape or x.strides == dense_strides(x.shape):
        return dense_strides(shape)
    strides: list[Index] = []
    pending = list(shape)
    step, run = x.strides[-1], product(())
    for axis in reversed(range(x.rank)):
        run = run * x.shape[axis]
        if axis == 0 or (x.shape[axis - 1] != 1 and not same(x.strides[axis - 1], run * step)):
            covered: Index = 1
            while pending and (pending[-1] == 1 or holds(covered < run)):
                strides.append(covered * step)
                covered = covered * pending.pop()
            require(same(covered, run), "the strides allow no such view")
            step, run = x.strides[axis - 1], 1
    return tuple(reversed(strides))


def _regrouped(at: Shape, new: Shape, old: Shape) -> Shape:
    """The coordinates in `old` of the element at `at` in `new`. Only axes that merge or split are mixed."""
    old_ends = {count: end for end, count in enumerate(accumulate(old, mul), 1)}
    coords: list[Index] = []
    start = 0
    for end, count in enumerate(accumulate(new, mul), 1):
        old_end = len(old) if end == len(new) else old_ends.get(count)
        if old_end is not None:
            flat = offset_of(at[start:end], dense_strides(new[start:end]))
            group = old[len(coords) : old_end]
            inner = iter(unflatten(flat, [size for size in group if size != 1]))
            coords += [0 if size == 1 else next(inner) for size in group]
            start = end
    return (*coords, *[0] * (len(old) - len(coords)))


def reshaped(x: Array, shape: Shape, strides: Sequence[Index] | None = None) -> Array:
    """The elements of `x` in row-major order, in another shape. Without true `strides`, it may only be read."""
    old = x.shape
    steps = dense_strides(shape) if strides is None else strides
    return x.viewed(shape, steps, lambda at: (0,) * len(old) if 0 in old else _regrouped(at, shape, old))


@view_rule("view.default", "_unsafe_view")
def view(x: Array, sizes: Sequence[Index]) -> Array:
    shape = _inferred(sizes, x.numel)
    return reshaped(x, shape, _view_strides(x, shape))


@view_rule("_reshape_alias")
def reshape_alias(x: Array, sizes: Sequence[Index], strides: Sequence[Index]) -> Array:
    result = view(x, sizes)
    steps = zip(result.shape, result.strides, strides, strict=True)
    require(0 in result.shape or all(size == 1 or same(a, b) for size, a, b in steps), "the strides make no reshape")
    return reshaped(x, result.shape, strides)


def _chosen(x: Array, axes: Sequence[int]) -> Array:
    """The view with only `axes`, in that order. The others are held at 0."""
    rank = x.rank

    def locate(at: Shape) -> Sequence[Index]:
        coords: list[Index] = [0] * rank
        for axis, coord in zip(axes, at, strict=True):
            coords[axis] = coord
        return coords

    return x.viewed([x.shape[axis] for axis in axes], [x.strides[axis] for axis in axes], locate)


@view_rule("permute")
def permute(x: Array, dims: Sequence[int]) -> Array:
    require(len(dims) == x.rank, "the permutation has the wrong length")
    return _chosen(x, distinct_axes(dims, x.rank))


@view_rule("transpose.int")
def transpose(x: Array, dim0: int, dim1: int) -> Array:
    a, b = axis_of(dim0, x.rank), axis_of(dim1, x.rank)
    return _chosen(x, [b if axis == a else a if axis == b else axis for axis in range(x.rank)])


@view_rule("t")
def t(x: Array) -> Array:
    require(x.rank <= 2, "t takes at most two dimensions")
    return transpose(x, 0, -1)


@view_rule("squeeze")
def squeeze(x: Array, dim: int | Sequence[int] | None = None) -> Array:
    axes = range(x.rank) if dim is None else distinct_axes([dim] if isinstance(dim, int) else dim, x.rank)
    return _chosen(x, [axis for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])


@view_rule("unsqueeze")
def unsqueeze(x: Array, dim: int) -> Array:
    return with_axis(x, axis_of(dim, x.rank + 1))


@view_rule("expand")
def expand(x: Array, sizes: Sequence[Index], implicit: bool = False) -> Array:
    extra, old = len(sizes) - x.rank, x.shape
    require(extra >= 0, "expand cannot drop dimensions")
    shape = sizes_of([old[at] if size == -1 and at >= 0 else size for at, size in enumerate(sizes, -extra)])
    require_expands(old, shape)
    strides = list(broadcast_strides(x, shape))
    for axis in reversed(range(extra if old else 0)):
        if shape[axis] == 1:
            strides[axis] = shape[axis + 1] * strides[axis + 1]
    return x.viewed(shape, strides, lambda at: [0 if n == 1 else i for n, i in zip(old, at[extra:], strict=True)])


def _axis_in(x: Array, dim: int) -> int:
    require(x.rank > 0, "a 0-dim tensor has no dimension to take")
    return axis_of(dim, x.rank)


def narrowed(x: Array, axis: int, start: Index, length: Index, step: Index = 1) -> Array:
    """`length` elements along `axis`, which must lie within it."""
    return x.viewed(
        replaced(x.shape, axis, settled(length)),
        replaced(x.strides, axis, x.strides[axis] * step),
        lambda at: replaced(at, axis, start + at[axis] * step),
        start * x.strides[axis],
    )


def _slice_bound(bound: Index, size: Index) -> Index:
    if isinstance(bound, int) and abs(bound) >= OPEN_END:
        return size if bound > 0 else 0
    # Where the two are equal either answer serves: take the one that holds for more sizes.
    if holds(bound < 0):
        start = bound + size
        return start if holds(start >= (1 if hint(start) < 0 else 0)) else 0
    return size if holds(bound >= size if isinstance(bound, int) and bound > 2 else bound > size) else bound


@view_rule("slice.Tensor")
def slice_(x: Array, dim: int = 0, start: Index | None = None, end: Index | None = None, step: Index = 1) -> Array:
    axis = _axis_in(x, dim)
    require(step > 0, "the step must be positive")
    size = x.shape[axis]
    first = 0 if start is None else _slice_bound(start, size)
    last = size if end is None else _slice_bound(end, size)
    return narrowed(x, axis, first, ceildiv(last - first, step) if holds(last >= first) else 0, step)


@view_rule("select.int")
def select(x: Array, dim: int, index: Index) -> Array:
    axis = _axis_in(x, dim)
    position = index + x.shape[axis] if holds(index < 0) else index
    require(holds(position >= 0) and position < x.shape[axis], "the index is out of range")
    shape, strides = replaced(x.shape, axis), replaced(x.strides, axis)
    return x.viewed(shape, strides, lambda at: (*at[:axis], position, *at[axis:]), position * x.strides[axis])


@view_rule("unbind.int")
def unbind(x: Array, dim: int = 0) -> list[Array]:
    return [select(x, dim, index) for index in range(fixed(x.shape[_axis_in(x, dim)]))]


@view_rule("split_with_sizes", "unsafe_split_with_sizes")
def split_with_sizes(x: Array, sizes: Sequence[Index], dim: int = 0) -> list[Array]:
    axis, lengths = _axis_in(x, dim), sizes_of(sizes)
    require(same(sum(lengths), x.shape[axis]), "the sizes do not add up")
    return [narrowed(x, axis, end - n, n) for end, n in zip(accumulate(lengths), lengths, strict=True)]


@view_rule("split.Tensor", "unsafe_split.Tensor")
def split(x: Array, length: Index, dim: int = 0) -> list[Array]:
    size = x.shape[_axis_in(x, dim)]
    require(length >= 0 if size == 0 else length > 0, "the split size must be positive")
    whole = 0 if size == 0 else (hint(size) - 1) // hint(length)
    rest = size - whole * length
    require(size == 0 or (holds(rest > 0) and rest <= length))
    return split_with_sizes(x, [length] * whole + [rest], dim)


@view_rule("diagonal")
def diagonal(x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    a, b = distinct_axes((dim1, dim2), x.rank)
    row, column = max(-offset, 0), max(offset, 0)
    rows, columns = x.shape[a] - row, x.shape[b] - column
    length = rows if holds(rows <= columns) else columns
    length = settled(length) if holds(length >= 0) else 0
    others = [axis for axis in range(x.rank) if axis not in (a, b)]

    def locate(at: Shape) -> Sequence[Index]:
        coords = dict(zip(others, at[:-1], strict=True)) | {a: at[-1] + row, b: at[-1] + column}
        return [coords[axis] for axis in sorted(coords)]

    shape = [*(x.shape[axis] for axis in others), length]
    strides = [*(x.strides[axis] for axis in others), x.strides[a] + x.strides[b]]
    return x.viewed(shape, strides, locate, 0 if length == 0 else row * x.strides[a] + column * x.strides[b])


@view_rule("unfold")
def unfold(x: Array, dimension: int, size: int, step: int) -> Array:
    axis = axis_of(dimension, x.rank)
    require(size >= 0 and step > 0 and size <= (x.shape[axis] if x.rank else 1), "the window does not fit")
    if x.rank == 0:
        return x.viewed((size,), (1,), lambda _: ())
    shape = (*replaced(x.shape, axis, settled((x.shape[axis] - size) // step + 1)), size)
    strides = (*replaced(x.strides, axis, x.strides[axis] * step), x.strides[axis])
    return x.viewed(shape, strides, lambda at: replaced(at[:-1], axis, at[axis] * step + at[-1]))


@view_rule("as_strided")
def as_strided(x: Array, size: Sequence[Index], stride: Sequence[Index], storage_offset: Index | None = None) -> Array:
    """`storage_offset` counts from the first element of `x.value`, whose memory must have no gaps."""
    require(not any(x.lazy_bits), "the view is conjugated or negated")
    base, shape = Array.of(x.value), sizes_of(size)
    start = x.offset if storage_offset is None else storage_offset
    require(len(stride) == len(shape) and all(holds(step >= 0) for step in (*stride, start)), "bad strides")
    require(BYTES.get(x.dtype) == BYTES.get(base.dtype) and is_dense(base), "the memory has gaps")
    last = offset_of([n - 1 for n in shape], stride, start)
    require(0 in shape or last < base.numel, "the view reaches outside the tensor")
    order = sorted((a for a, n in enumerate(base.shape) if n != 1), key=lambda a: -hint(base.strides[a]))

    def locate(at: Shape) -> Sequence[Index]:
        coords = unflatten(offset_of(at, stride, start), [base.shape[axis] for axis in order])
        return [coords[order.index(axis)] if axis in order else 0 for axis in range(base.rank)]

    return Array(x.value, x.dtype, shape, tuple(stride), start, (locate, None))


def _copying(take_view: Callable[..., Any]) -> Callable[..., Any]:
    def copying(*args: Any, **kwargs: Any) -> Any:
        result = take_view(*args, **kwargs)
        return copy(result) if isinstance(result, Array) else [copy(part) for part in result]

    return copying


def _narrow(x: Array, dim: int, start: Index, length: Index) -> Array:
    axis = _axis_in(x, dim)
    first = start + x.shape[axis] if holds(start < 0) else start
    require(holds(first >= 0) and holds(length >= 0) and first + length <= x.shape[axis], "out of range")
    return narrowed(x, axis, first, length)


_COPIES: dict[str, Callable[..., Any]] = {
    "alias_copy": alias,
    "detach_copy": alias,
    "diagonal_copy": diagonal,
    "expand_copy": expand,
    "narrow_copy": _narrow,
    "permute_copy": permute,
    "select_copy": select,
    "slice_copy": slice_,
    "split_copy": split,
    "split_with_sizes_copy": split_with_sizes,
    "squeeze_copy": squeeze,
    "t_copy": t,
    "transpose_copy": transpose,
    "unbind_copy": unbind,
    "unfold_copy": unfold,
    "unsqueeze_copy": unsqueeze,
    "view_copy.default": lambda x, sizes: reshaped(x, _inferred(sizes, x.numel)),
}
for _name, _view in _COPIES.items():
    rule(_name)(_copying(_view))
