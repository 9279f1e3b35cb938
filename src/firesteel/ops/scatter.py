"""Writing at positions that other tensors hold."""

from collections.abc import Callable, Sequence
from functools import partial

from firesteel.ir import dtypes, scalar
from firesteel.ir.calls import Failure
from firesteel.ir.dtypes import BOOL, FLOATS, HALVES, I32, I64
from firesteel.ir.index import Index, Shape, dense_strides, indirect, offset_of, product, unflatten
from firesteel.ir.scalar import Scalar
from firesteel.ops import builder, strides
from firesteel.ops.array import Array
from firesteel.ops.builder import Body, Decline, compute, holds, overwrite, require, same, same_shape
from firesteel.ops.indexing import (
    OUT_OF_RANGE,
    along_axis,
    at_least_1d,
    out_of_bounds,
    out_of_tensor,
    positions,
    running_total,
    select,
)
from firesteel.ops.promotion import Argument, category, dtype_of, element, require_fits, wide
from firesteel.ops.registry import rule
from firesteel.ops.spatial import in_format_on_cpu

Place = Callable[..., Sequence[Index]]
COMBINERS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


def _updated(
    x: Array, shape: Shape, place: Place, body: Body, combiner: str | None = None, layout: Shape | None = None
) -> Array:
    if combiner and x.dtype in HALVES:
        total = overwrite(builder.copy(x, dtypes.F32, layout), shape, place, body, combiner)
        return builder.copy(total, x.dtype, layout)
    return overwrite(builder.updatable(x, layout), shape, place, body, combiner)


def _source(source: Array, x: Array) -> Array:
    require(source.dtype == x.dtype, "the source needs the dtype of the tensor")
    return source


def _reduced(x: Array, shape: Shape, place: Place, body: Body, reduce: str, include_self: bool) -> Array:
    combiner, work = COMBINERS[reduce], dtypes.widened(x.dtype)
    total = builder.copy(x, work) if reduce == "mean" or x.dtype in HALVES else builder.updatable(x)
    if not include_self:
        total = overwrite(total, shape, place, lambda *_: scalar.identity(combiner, work))
    total = overwrite(total, shape, place, body, combiner)
    if reduce != "mean":
        return builder.copy(total, x.dtype) if x.dtype in HALVES else total
    counts = overwrite(compute(x.shape, I64, lambda *_: int(include_self)), shape, place, lambda *_: 1, "add")

    def mean(*at: Index) -> Scalar:
        count = scalar.maximum(counts.at(*at), 1)
        if work in FLOATS:
            return total.at(*at) / count.to(work)
        whole = total.at(*at).to(I64)
        return scalar.where(whole < 0, whole - count + 1, whole) / count

    return compute(x.shape, x.dtype, mean)


def _put_where(x: Array, first: int, mask: Array, values: Array, accumulate: bool) -> Array:
    """`x[..., mask] = values`, where every selected place gets the same values."""
    end = first + mask.rank
    require(mask.rank > 0 and same_shape(mask.shape, x.shape[first:end]), "the mask does not fit")
    strides.require_expands(values.shape, (*[1] * (first + 1), *x.shape[end:]))

    def body(*at: Index) -> Scalar:
        old, new = x.at(*at), values.at(*at)
        return scalar.where(mask.at(*at[first:end]), (wide(old) + wide(new)).to(x.dtype) if accumulate else new, old)

    return compute(x.shape, x.dtype, body, strides.preserved(x))


@rule("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(
    x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False, _unsafe: bool = False
) -> Array:
    values = _source(values, x)
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype == BOOL:
        require(len(indices) - 1 + given[0][1].rank <= x.rank, "there are too many indices")
        return _put_where(x, *given[0], values, accumulate)
    shape, place, _ = select(x, indices)
    strides.require_expands(values.shape, shape)
    return _updated(x, shape, place, values.at, "add" if accumulate else None, strides.preserved(x))


@rule("put")
def put(x: Array, indices: Array, source: Array, accumulate: bool = False) -> Array:
    source = _source(source, x)
    require(indices.dtype == I64 and same(indices.numel, source.numel), "the index does not fit the source")
    read = positions(indices, x.numel, out_of_tensor(x.numel), from_end=True)
    return _updated(
        x,
        (source.numel,),
        lambda i: unflatten(read(*unflatten(i, indices.shape)), x.shape),
        lambda i: source.at(*unflatten(i, source.shape)),
        "add" if accumulate else None,
        strides.preserved(x),
    )


def _scattering(x: Array, dim: int, indices: Array, source: Argument) -> tuple[Shape, Place, Body]:
    if isinstance(source, Array):
        source = _source(source, x)
    else:
        require_fits(source, x.dtype)
    if 0 in indices.shape:
        strides.axis_of(dim, x.rank)
        return indices.shape, lambda *at: at, lambda *_: 0
    if isinstance(source, Array):
        part, whole = at_least_1d(indices).shape, at_least_1d(source).shape
        require(len(part) == len(whole), "the index needs the rank of the source")
        require(all(holds(a <= b) for a, b in zip(part, whole, strict=True)), "the index is larger than the source")
    return indices.shape, along_axis(x, dim, indices), lambda *at: element(source, at or (0,), x.dtype)


@rule("scatter")
def scatter(x: Array, dim: int, indices: Array, source: Argument, *, reduce: str | None = None) -> Array:
    require(reduce in (None, "add", "multiply"), "the reduction is not valid")
    return _updated(x, *_scattering(x, dim, indices, source), reduce and reduce[:3])


rule("scatter_add")(partial(scatter, reduce="add"))


@rule("scatter_reduce")
def scatter_reduce(
    x: Array, dim: int, indices: Array, source: Array, reduce: str, *, include_self: bool = True
) -> Array:
    require(reduce in COMBINERS and (reduce != "mean" or x.dtype != BOOL), "the reduction is not valid")
    return _reduced(x, *_scattering(x, dim, indices, source), reduce, include_self)


def _slices(x: Array, axis: int, indices: Array, failure: Failure, from_end: bool = False) -> tuple[Shape, Place]:
    """The shape of the slices of `x` that a vector of indices names, and where each of their elements lies."""
    whole, indices = at_least_1d(x), at_least_1d(indices)
    require(indices.rank == 1, "the index needs to be a vector")
    read = positions(indices, whole.shape[axis], failure, from_end)
    shape = strides.replaced(whole.shape, axis, indices.shape[0])
    return shape, lambda *at: strides.replaced(at, axis, read(at[axis]))[: x.rank]


def _slice_source(source: Array, x: Array, shape: Shape) -> Array:
    require(source.rank == x.rank and same_shape(at_least_1d(source).shape, shape), "the source does not fit")
    return _source(source, x)


@rule("index_add")
def index_add(x: Array, dim: int, indices: Array, source: Array, *, alpha: Argument = 1) -> Array:
    axis, work = strides.axis_of(dim, x.rank), dtypes.widened(x.dtype)
    require(category(dtype_of(alpha)) <= max(category(x.dtype), 1), "alpha does not fit the dtype")
    require_fits(alpha, x.dtype)
    # In this case eager goes through scatter_add, and raises its error.
    scatters = x.rank > 1 and axis in (0, x.rank - 1) and indices.dtype == I64 and alpha == 1
    shape, place = _slices(
        x, axis, indices, out_of_bounds("RuntimeError", axis, x.shape[axis]) if scatters else OUT_OF_RANGE
    )
    source = _slice_source(source, x, shape)
    return _updated(x, shape, place, lambda *at: wide(source.at(*at)) * element(alpha, (), work), "add")


@rule("index_reduce")
def index_reduce(x: Array, dim: int, indices: Array, source: Array, reduce: str, *, include_self: bool = True) -> Array:
    require(reduce in COMBINERS and reduce != "sum" and x.dtype != BOOL, "the reduction is not valid")
    shape, place = _slices(x, strides.axis_of(dim, x.rank), indices, OUT_OF_RANGE)
    return _reduced(x, shape, place, _slice_source(source, x, shape).at, reduce, include_self)


@rule("index_copy")
def index_copy(x: Array, dim: int, indices: Array, source: Array) -> Array:
    axis = strides.axis_of(dim, x.rank)
    require(indices.dtype == I64, "the index takes int64")
    shape, place = _slices(
        x, axis, indices, out_of_bounds("IndexError", axis, at_least_1d(x).shape[axis], "index_copy_(): ")
    )
    return _updated(x, shape, place, _slice_source(source, x, shape).at)


@rule("index_fill")
def index_fill(x: Array, dim: int, indices: Array, value: Argument) -> Array:
    axis = strides.axis_of(dim, x.rank)
    require(indices.dtype == I64, "the index takes int64")
    if isinstance(value, Array):
        require(value.rank == 0, "the value needs to be 0-dim")
    else:
        require_fits(value, x.dtype)
    shape, place = _slices(
        x, axis, indices, out_of_bounds("IndexError", axis, at_least_1d(x).shape[axis]), from_end=True
    )
    return _updated(x, shape, place, lambda *_: element(value, (), x.dtype), layout=strides.preserved(x))


@rule("masked_scatter")
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    require(mask.dtype == BOOL and source.dtype == x.dtype, "the dtypes do not fit")
    shape = strides.broadcast_shapes(x.shape, mask.shape)
    if 0 in shape:
        return compute(shape, x.dtype, x.at)
    taken, steps = running_total(compute(shape, BOOL, mask.at)), dense_strides(shape)
    too_few = Failure("RuntimeError", "Number of elements of source < number of ones in mask")
    builder.check((), lambda: taken.at(product(shape) - 1) <= source.numel, too_few)
    if 0 in source.shape:
        return compute(shape, x.dtype, x.at)

    def body(*at: Index) -> Scalar:
        position = indirect(taken.at(offset_of(at, steps)) - 1, source.numel)
        return scalar.where(mask.at(*at), source.at(*unflatten(position, source.shape)), x.at(*at))

    return compute(shape, x.dtype, body)


@rule("masked_scatter_backward")
def masked_scatter_backward(grad: Array, mask: Array, sizes: Shape) -> Array:
    shape, sizes = strides.broadcast_shapes(grad.shape, mask.shape), tuple(map(builder.settled, sizes))
    require(mask.dtype == BOOL and grad.dtype in FLOATS and 0 not in (*shape, *sizes), "it does not fit")
    taken, steps = running_total(compute(shape, BOOL, mask.at)), dense_strides(shape)

    def place(*at: Index) -> Sequence[Index]:
        return unflatten(indirect(taken.at(offset_of(at, steps)) - 1, product(sizes)), sizes)

    zeros = compute(sizes, dtypes.widened(grad.dtype), lambda *_: 0)
    total = overwrite(zeros, shape, place, lambda *at: scalar.where(mask.at(*at), grad.at(*at), 0), "add")
    return builder.converted(total, grad.dtype)


@rule("embedding_dense_backward")
def embedding_backward(grad: Array, indices: Array, rows: Index, padding: Index, by_frequency: bool) -> Array:
    require(grad.rank > 0 and same_shape(grad.shape[:-1], indices.shape), "the gradient does not fit")
    require(grad.dtype in FLOATS and indices.dtype in (I32, I64) and holds(rows >= 1), "it does not fit")
    rows, work = builder.settled(rows), dtypes.widened(grad.dtype)

    def row(*at: Index) -> Index:
        return indirect(indices.at(*at).to(I64), rows)

    counts = None
    if by_frequency:
        counts = overwrite(
            compute((rows,), I64, lambda _: 0), indices.shape, lambda *at: (row(*at),), lambda *_: 1, "add"
        )

    def body(*at: Index) -> Scalar:
        given, share = indices.at(*at[:-1]).to(I64), wide(grad.at(*at))
        if counts:
            share = share / counts.at(row(*at[:-1])).to(work)
        return scalar.where(given.ne(padding) & (given >= 0) & (given < rows), share, 0)

    zeros = compute((rows, grad.shape[-1]), work, lambda *_: 0)
    total = overwrite(zeros, grad.shape, lambda *at: (row(*at[:-1]), at[-1]), body, "add")
    return builder.converted(total, grad.dtype)


def _unpool(x: Array, indices: Array, sizes: Shape, layout: Callable[[Shape], Shape]) -> Array:
    lead = x.rank - len(sizes)
    require(lead in (1, 2) and 0 not in x.shape and all(holds(size >= 1) for size in sizes), "the shapes do not fit")
    require(x.dtype in FLOATS and indices.dtype == I64 and same_shape(x.shape, indices.shape), "the indices do not fit")
    volume = "x".join(f"{{{axis + 1}}}" for axis in range(len(sizes)))
    failure = Failure("RuntimeError", f"Found an invalid max index: {{0}} (output volumes are of size {volume})", sizes)
    read, shape = positions(indices, product(sizes), failure), (*x.shape[:lead], *sizes)
    zeros = compute(shape, x.dtype, lambda *_: 0, layout(shape))
    return overwrite(zeros, x.shape, lambda *at: (*at[:lead], *unflatten(read(*at), sizes)), x.at)


@rule("max_unpool2d")
def max_unpool2d(x: Array, indices: Array, sizes: Shape) -> Array:
    require(len(sizes) == 2, "it takes two sizes")
    return _unpool(x, indices, sizes, lambda shape: in_format_on_cpu(x, shape))


@rule("max_unpool3d")
def max_unpool3d(x: Array, indices: Array, sizes: Shape, stride: Sequence[int], padding: Sequence[int]) -> Array:
    if not len(sizes) == len(stride) == len(padding) == 3 or min(stride) < 1:
        raise Decline("it takes three sizes, positive strides and paddings")
    return _unpool(x, indices, sizes, dense_strides)
