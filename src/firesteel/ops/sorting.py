"""Sorting and the operators built on it: top-k, medians and searches."""

from collections.abc import Callable
from functools import partial

from firesteel.ir import scalar
from firesteel.ir.dtypes import BOOL, F32, F64, I32, I64
from firesteel.ir.index import Index, Shape, indirect
from firesteel.ir.scalar import Scalar, isnan, where
from firesteel.ops import builder
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, copy, holds, loops, reduction, require, same_shape, settled
from firesteel.ops.folding import fold_of
from firesteel.ops.pointwise import NUMBERS
from firesteel.ops.promotion import Argument, element, result_type, shape_of, wide
from firesteel.ops.reductions import reader
from firesteel.ops.registry import rule
from firesteel.ops.strides import axis_of, preserved, replaced
from firesteel.ops.views import reshaped

# Eager's order among equal elements depends on its algorithm, so dtypes where ties are common are left to it.
RARELY_TIED = (F32, F64)
ALWAYS_STABLE = 16  # eager sorts this many elements by insertion, on the CPU
LONGEST_ON_GPU = 2048  # the GPU's kernel compares each pair
MOST_ISIN_CHOICES = 256  # beyond this, eager's sort beats comparing each pair


def _leading(
    x: Array,
    axis: int,
    count: Index,
    descending: bool,
    strides: Shape | None = None,
    rank: Callable[..., Index] | None = None,
) -> tuple[Array, Array]:
    """The first `count` elements of `x` once it is sorted along `axis`, or those at `rank`, and their positions."""
    read = reader(x)
    if x.rank == 0:
        return copy(x), compute((), I64, lambda: 0)
    shape, size = replaced(x.shape, axis, settled(count)), x.shape[axis]
    if builder.current.get().gpu_program:
        require(size <= LONGEST_ON_GPU, f"on a GPU, rows of more than {LONGEST_ON_GPU} elements are sorted by PyTorch")

    def position(*at: Index) -> Scalar:
        (variable,) = loops([size])
        return scalar.sort(descending, read(*replaced(at, axis, variable)), rank(*at) if rank else at[axis], variable)

    places = compute(shape, I64, position, strides)
    values = compute(shape, x.dtype, lambda *at: x.at(*replaced(at, axis, indirect(places.at(*at), size))), strides)
    return values, places


def _selected(x: Array, dim: int, keepdim: bool, count: Index, rank: Callable[..., Index]) -> tuple[Array, Array]:
    """The element that a sort along `dim` puts at `rank`, which is below `count`, and its position."""
    axis, fold = axis_of(dim, x.rank), fold_of(x.shape, dim, keepdim)
    is_sorted = builder.current.get().gpu_program  # a GPU ranks every element anyway
    values, places = _leading(x, axis, count, False) if is_sorted else _leading(x, axis, 1, False, rank=rank)

    def pick(ordered: Array) -> Array:
        return fold.result(ordered.dtype, lambda *at: ordered.at(*replaced(at, axis, rank(*at) if is_sorted else 0)))

    return pick(values), pick(places)


def _size_along(x: Array, dim: int) -> tuple[int, Index]:
    axis = axis_of(dim, x.rank)
    return axis, x.shape[axis] if x.rank else 1


@rule("sort.default", "sort.stable")
def sort(x: Array, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Array, Array]:
    axis, size = _size_along(x, dim)
    # Sorting a top-k's picks puts the rows that made them into groups, as for experts. Any order within a group serves.
    is_routing = x.value in builder.current.get().choices
    require(
        stable or x.dtype in RARELY_TIED or (not builder.on_gpu() and (is_routing or size <= ALWAYS_STABLE)),
        f"ties are common in {x.dtype}",
    )
    return _leading(x, axis, size, descending, preserved(x))


@rule("topk")
def topk(x: Array, k: Index, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Array, Array]:
    axis, size = _size_along(x, dim)
    require(x.dtype in RARELY_TIED, f"ties are common in {x.dtype}")
    require(holds(k >= (0 if x.rank else 1)) and k <= size, "k is out of range")
    require(sorted or k == 1, "eager's order follows from its algorithm")
    values, places = _leading(x, axis, k, largest)
    builder.current.get().choices.add(places.value)
    return values, places


@rule("kthvalue")
def kthvalue(x: Array, k: Index, dim: int = -1, keepdim: bool = False) -> tuple[Array, Array]:
    _, size = _size_along(x, dim)
    require(x.dtype in RARELY_TIED, f"ties are common in {x.dtype}")
    require(holds(k >= 1) and k <= size, "k is out of range")
    return _selected(x, dim, keepdim, k, lambda *_: k - 1)


def _median(skip_nan: bool, x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    (_, size), fold, read = _size_along(x, dim), fold_of(x.shape, dim, keepdim), reader(x)
    require(x.dtype in NUMBERS and 0 not in x.shape, "a median takes numbers")
    numbers = fold.kept.reduce("add", I64, lambda *at: (~isnan(read(*at))).to(I64))

    def middle(*at: Index) -> Index:
        # NaNs sort last, so the first of them follows the numbers.
        count, centre = numbers.at(*at), scalar.from_index((size - 1) // 2)
        rank = where(count > 0, (count - 1) >> 1, centre) if skip_nan else where(count < size, count, centre)
        return indirect(rank, size)

    return _selected(x, dim, keepdim, size, middle)


rule("median.dim")(partial(_median, False))
rule("nanmedian.dim")(partial(_median, True))
rule("median.default")(lambda x: _median(False, reshaped(x, (x.numel,)), 0)[0])
rule("nanmedian.default")(lambda x: _median(True, reshaped(x, (x.numel,)), 0)[0])


@rule("searchsorted")
def searchsorted(
    edges: Array,
    x: Argument,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    """A binary search, unrolled. It probes where eager does, so the two agree even on unsorted edges."""
    dtype, shape = result_type(edges, x), shape_of(x)
    require(dtype in NUMBERS and sorter is None, "searchsorted takes sorted numbers")
    require(side in (None, "right") or (side == "left" and not right), "the sides disagree")
    require(edges.rank == 1 or (len(shape) == edges.rank > 1 and same_shape(shape[:-1], edges.shape[:-1])), "bad shape")
    size, probes = edges.shape[-1], 0
    while holds(size >= 1 << probes):
        probes += 1

    def body(*at: Index) -> Scalar:
        value, start, end = wide(element(x, at, dtype)), scalar.const(0, I64), scalar.from_index(size)
        for _ in range(probes):
            middle = (start + end) >> 1
            edge = wide(element(edges, (*at[:-1], indirect(middle, size)), dtype))
            below = (start >= end) | (edge > value if right or side == "right" else edge >= value)
            start, end = where(below, start, middle + 1), where(below, middle, end)
        return start

    return compute(shape, I32 if out_int32 else I64, body)


@rule("bucketize")
def bucketize(x: Argument, edges: Array, out_int32: bool = False, right: bool = False) -> Array:
    require(edges.rank == 1, "the boundaries must be a vector")
    return searchsorted(edges, x, out_int32, right)


@rule("isin")
def isin(x: Argument, choices: Argument, assume_unique: bool = False, invert: bool = False) -> Array:
    dtype, extents = result_type(x, choices), shape_of(choices)
    require(BOOL not in (result_type(x), result_type(choices)), "isin takes numbers")
    require(not isinstance(choices, Array) or choices.numel <= MOST_ISIN_CHOICES, "there are too many choices")

    def body(*at: Index) -> Scalar:
        is_member = reduction("max", extents, lambda *inner: element(x, at, dtype).eq(element(choices, inner, dtype)))
        return ~is_member if invert else is_member

    return compute(shape_of(x), BOOL, body)
