"""Copies that join, repeat, reorder or mask elements."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate

from firesteel.ir import dtypes, scalar
from firesteel.ir.dtypes import I64
from firesteel.ir.index import Index, Shape, dense_strides, indirect, least, most, offset_of, unflatten
from firesteel.ir.scalar import Scalar
from firesteel.ops import builder, strides
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, fixed, holds, require, same, same_shape
from firesteel.ops.indexing import bisection, running_total
from firesteel.ops.promotion import promote
from firesteel.ops.registry import rule
from firesteel.ops.spatial import in_format_of, in_format_on_cpu, padded, with_axis

Bound = Callable[[Index], Index]


def _joined_layout(pieces: Sequence[Array], shape: Sequence[Index]) -> Shape:
    """Channels-last if every piece is."""
    last = all(piece.rank == len(shape) > 3 and strides.suggested_order(piece)[-1] == 1 for piece in pieces)
    return dense_strides(shape, strides.channels_last(len(shape)) if last else None)


def _common_dtype(pieces: Sequence[Array]) -> str:
    require(len(pieces) > 0, "there is nothing to join")
    return reduce(promote, (piece.dtype for piece in pieces))


@rule("cat")
def cat(given: Sequence[Array], dim: int = 0) -> Array:
    dtype = _common_dtype(given)
    pieces = [piece for piece in given if piece.shape != (0,)]  # an empty vector joins with anything
    if not pieces:
        return compute((0,), dtype, lambda _: 0)
    axis = strides.axis_of(dim, pieces[0].rank)
    others = strides.replaced(pieces[0].shape, axis)
    fits = all(x.rank == len(others) + 1 and same_shape(strides.replaced(x.shape, axis), others) for x in pieces)
    require(fits, "the shapes differ off the joined axis")
    shape = strides.replaced(pieces[0].shape, axis, sum(piece.shape[axis] for piece in pieces))
    return builder.concatenate(pieces, axis, dtype, _joined_layout(given, shape))


@rule("stack")
def stack(pieces: Sequence[Array], dim: int = 0) -> Array:
    dtype = _common_dtype(pieces)
    shape, axis = pieces[0].shape, strides.axis_of(dim, pieces[0].rank + 1)
    require(all(same_shape(piece.shape, shape) for piece in pieces), "the shapes differ")
    slabs = [with_axis(piece, axis) for piece in pieces]
    if axis == len(shape):
        return builder.concatenate(slabs, axis, dtype, _joined_layout(slabs, (*shape, len(pieces))))
    # Eager joins the pieces along `axis` and then splits it.
    steps = _joined_layout(pieces, strides.replaced(shape, axis, shape[axis] * len(pieces)))
    return builder.concatenate(
        slabs, axis, dtype, strides.replaced(steps, axis, steps[axis] * shape[axis], steps[axis])
    )


@rule("block_diag")
def block_diag(given: Sequence[Array]) -> Array:
    dtype = _common_dtype(given)
    require(all(block.rank <= 2 for block in given), "a block has too many axes")
    blocks = [reduce(with_axis, [0] * (2 - block.rank), block) for block in given]
    *starts, width = accumulate((block.shape[1] for block in blocks), initial=0)

    def band(block: Array, start: Index) -> Array:
        return compute((block.shape[0], width), dtype, lambda i, j: padded(block, (i, j - start), 1))

    return builder.concatenate(list(map(band, blocks, starts)), 0, dtype)


def _mirrored(x: Array, axes: Sequence[int], coords: Sequence[Index]) -> Scalar:
    return x.at(*(x.shape[axis] - 1 - at if axis in axes else at for axis, at in enumerate(coords)))


@rule("flip")
def flip(x: Array, dims: Sequence[int]) -> Array:
    axes = strides.distinct_axes(dims, x.rank)
    return compute(x.shape, x.dtype, lambda *at: _mirrored(x, axes, at), strides.preserved(x))


@rule("rot90")
def rot90(x: Array, turns: int = 1, dims: Sequence[int] = (0, 1)) -> Array:
    require(len(dims) == 2 and x.rank >= 2, "it takes two axes")
    a, b = strides.distinct_axes(dims, x.rank)
    if turns % 2 == 0:
        return flip(x, dims) if turns % 4 else builder.copy(x)

    def swapped(items: Sequence[Index]) -> Shape:
        return tuple(items[{a: b, b: a}.get(axis, axis)] for axis in range(x.rank))

    mirror = (b,) if turns % 4 == 1 else (a,)
    return compute(
        swapped(x.shape), x.dtype, lambda *at: _mirrored(x, mirror, swapped(at)), swapped(strides.preserved(x))
    )


@rule("roll")
def roll(x: Array, shifts: Sequence[Index], dims: Sequence[int] = ()) -> Array:
    require(len(shifts) == max(len(dims), 1) and (x.rank > 0 or not dims), "the shifts do not fit the axes")
    if 0 in x.shape:
        return builder.copy(x)
    if not dims:
        steps = dense_strides(x.shape)
        return compute(
            x.shape, x.dtype, lambda *at: x.at(*unflatten((offset_of(at, steps) - shifts[0]) % x.numel, x.shape))
        )
    moves: list[Index] = [0] * x.rank
    layout = x.strides
    for shift, dim in zip(shifts, dims, strict=True):
        axis = strides.axis_of(dim, x.rank)
        moves[axis] += shift
        # Eager joins two slices for each axis.
        sizes = (shift % x.shape[axis], x.shape[axis] - shift % x.shape[axis])
        layout = _joined_layout(
            [Array(x.value, x.dtype, strides.replaced(x.shape, axis, n), layout) for n in sizes], x.shape
        )

    def body(*coords: Index) -> Scalar:
        return x.at(*((at - move) % size for at, move, size in zip(coords, moves, x.shape, strict=True)))

    return compute(x.shape, x.dtype, body, layout)


@rule("repeat")
def repeat(x: Array, counts: Shape) -> Array:
    require(len(counts) >= x.rank and all(holds(count >= 0) for count in counts), "the counts do not fit")
    sizes = (*[1] * (len(counts) - x.rank), *x.shape)
    shape = [size * count for size, count in zip(sizes, counts, strict=True)]
    return compute(shape, x.dtype, lambda *coords: x.at(*(at % size for at, size in zip(coords, sizes, strict=True))))


def _triangle(sign: int, x: Array, diagonal: Index = 0) -> Array:
    require(x.rank >= 2, "it takes matrices")
    if isinstance(diagonal, int):
        diagonal = max(-(2**48), min(diagonal, 2**48))  # effectively infinite, and safe to add to

    def body(*at: Index) -> Scalar:
        return scalar.where(scalar.nonnegative(sign * (at[-1] - at[-2] - diagonal)), x.at(*at), 0)

    return compute(x.shape, x.dtype, body)


rule("tril")(partial(_triangle, -1))
rule("triu")(partial(_triangle, 1))


def _triangle_indices(rows: int, columns: int, dtype: str | None, begin: Bound, end: Bound) -> Array:
    """The coordinates, row by row, of the elements from column `begin(row)` up to `end(row)`."""
    require(rows > 0 and columns >= 0 and dtype in (None, dtypes.I32, I64), "the sizes or the dtype do not fit")

    def clipped(column: Index) -> Index:
        return most(0, least(column, columns))

    lengths = compute((rows,), I64, lambda row: clipped(end(row)) - clipped(begin(row)))
    count = sum(clipped(end(row)) - clipped(begin(row)) for row in range(rows))
    ends, search = running_total(lengths), bisection(rows)

    def body(axis: Index, i: Index) -> Scalar:
        row = indirect(search(lambda at: ends.at(at) > i), rows)
        return scalar.where(scalar.same_index(axis, 0), row, scalar.from_index(clipped(end(row)) + i) - ends.at(row))

    return compute((2, count), dtype or I64, body)


@rule("tril_indices")
def tril_indices(rows: int, columns: int, offset: int = 0, *, dtype: str | None = None) -> Array:
    return _triangle_indices(rows, columns, dtype, lambda _: 0, lambda row: row + offset + 1)


@rule("triu_indices")
def triu_indices(rows: int, columns: int, offset: int = 0, *, dtype: str | None = None) -> Array:
    return _triangle_indices(rows, columns, dtype, lambda row: row + offset, lambda _: columns)


@rule("pixel_shuffle")
def pixel_shuffle(x: Array, factor: int) -> Array:
    require(x.rank >= 3 and factor > 0 and same(x.shape[-3] % factor**2, 0), "the factor does not fit")
    require(x.rank != 5 or strides.suggested_order(x)[-1] != 1, "eager refuses channels-last volumes")
    shape = (*x.shape[:-3], x.shape[-3] // factor**2, x.shape[-2] * factor, x.shape[-1] * factor)

    def body(*at: Index) -> Scalar:
        c, i, j = at[-3:]
        return x.at(*at[:-3], (c * factor + i % factor) * factor + j % factor, i // factor, j // factor)

    return compute(shape, x.dtype, body, in_format_on_cpu(x, shape) if x.rank == 4 else None)


@rule("pixel_unshuffle")
def pixel_unshuffle(x: Array, factor: int) -> Array:
    require(x.rank >= 3 and factor > 0 and all(same(n % factor, 0) for n in x.shape[-2:]), "the factor does not fit")
    require(0 not in x.shape, "eager returns an empty tensor as it is")
    require(x.rank != 5 or strides.suggested_order(x)[-1] != 1, "eager refuses channels-last volumes")
    shape = (*x.shape[:-3], x.shape[-3] * factor**2, x.shape[-2] // factor, x.shape[-1] // factor)

    def body(*at: Index) -> Scalar:
        c, i, j = at[-3:]
        return x.at(*at[:-3], c // factor**2, i * factor + c // factor % factor, j * factor + c % factor)

    return compute(shape, x.dtype, body, in_format_on_cpu(x, shape) if x.rank == 4 else None)


@rule("channel_shuffle", "native_channel_shuffle")
def channel_shuffle(x: Array, groups: Index) -> Array:
    groups = fixed(groups)
    require(x.rank > 2 and 0 not in x.shape and groups > 0 and same(x.shape[1] % groups, 0), "the groups do not fit")
    width = x.shape[1] // groups
    return compute(
        x.shape, x.dtype, lambda n, c, *at: x.at(n, c % groups * width + c // groups, *at), in_format_of(x, x.shape)
    )
