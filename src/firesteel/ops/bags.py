"""Sums, means and maxima over bags of embeddings, and their gradients."""

from functools import partial
from math import inf

from firesteel.ir import dtypes, scalar
from firesteel.ir.calls import Failure
from firesteel.ir.dtypes import F64, FLOATS, I32, I64
from firesteel.ir.index import Index, Shape, indirect
from firesteel.ir.scalar import Scalar
from firesteel.ops import builder
from firesteel.ops.array import Array
from firesteel.ops.builder import Body, compute, overwrite, require, same_shape
from firesteel.ops.indexing import bisection, positions
from firesteel.ops.promotion import promote, wide
from firesteel.ops.registry import rule
from firesteel.ops.scatter import embedding_backward

SUM, MEAN, MAX = range(3)


def _check_offsets(offsets: Array, count: Index) -> None:
    def start(bag: Index) -> Scalar:
        return offsets.at(bag).to(I64)

    last = offsets.shape[0] - 1
    first = "offsets[0] has to be 0, i.e., the first sequence in the mini-batch has to start from position 0. "
    builder.check((), lambda: start(0).eq(0), Failure("RuntimeError", first + "However, got {0}"), lambda: start(0))
    beyond = Failure(
        "RuntimeError", "offsets[-1] can not be greater than input's length {1} but got offsets[-1] of {0}", (count,)
    )
    builder.check((), lambda: start(last) <= count, beyond, lambda: start(last))
    builder.check(
        (last,), lambda bag: start(bag) <= start(bag + 1), Failure("RuntimeError", "offsets must not decrease")
    )


def _bags_of(offsets: Array, count: Index) -> Array:
    search = bisection(offsets.shape[0])
    return compute((count,), I64, lambda i: search(lambda bag: offsets.at(bag).to(I64) > i) - 1, stored=True)


def _embedding_bag(
    for_training: bool,
    weight: Array,
    indices: Array,
    offsets: Array,
    _by_frequency: bool = False,
    mode: int = SUM,
    _sparse: bool = False,
    shares: Array | None = None,
    closed: bool = False,
    padding: int = -1,
) -> tuple[Array, ...]:
    """The result, each index's bag, each bag's size and each maximum's row. `closed` offsets include the end."""
    require(not (for_training and builder.on_gpu()), "on a GPU, eager's gradient needs other tables")
    require((weight.rank, indices.rank, offsets.rank) == (2, 1, 1) and weight.dtype in FLOATS, "the ranks do not fit")
    require(offsets.dtype in (I32, I64) and mode in (SUM, MEAN, MAX), "the offsets or the mode do not fit")
    require(
        shares is None or (mode == SUM and shares.dtype == weight.dtype and same_shape(shares.shape, indices.shape))
    )
    (count,), (rows, width), bags = indices.shape, weight.shape, builder.settled(offsets.shape[0] - closed)
    require(0 not in (count, width, bags, offsets.shape[0]), "there is nothing to combine")
    whole, work = promote(indices.dtype, offsets.dtype), dtypes.widened(weight.dtype)
    _check_offsets(offsets, count)
    message = "embedding_bag: Expected idx >= 0 && idx < num_embeddings but found idx to be {0}"
    row, bag_of = positions(indices, rows, Failure("RuntimeError", message)), _bags_of(offsets, count)

    def by_bag(combiner: str, dtype: str, extra: Shape, body: Body) -> Array:
        neutral = scalar.identity(combiner, dtype)

        def entry(i: Index, *at: Index) -> Scalar:
            counts = (bag_of.at(i) < bags) & indices.at(i).to(I64).ne(padding)
            return scalar.where(counts, scalar.lift(body(i, *at), dtype), neutral)

        start = compute((bags, *extra), dtype, lambda *_: neutral)
        return overwrite(start, (count, *extra), lambda i, *at: (bag(i), *at), entry, combiner)

    def bag(i: Index) -> Index:
        return indirect(bag_of.at(i), bags)

    def value(i: Index, j: Index) -> Scalar:
        return wide(weight.at(row(i), j)) * (wide(shares.at(i)) if shares else 1)

    sizes = by_bag("add", I64, (), lambda _: 1)
    if mode == MAX:
        # Eager keeps the first of equal maxima, and a NaN only if the bag starts with it.
        first = by_bag("min", I64, (), lambda i: i)
        peak = by_bag("max", work, (width,), lambda i, j: scalar.where(scalar.isnan(value(i, j)), -inf, value(i, j)))

        def claim(i: Index, j: Index) -> Scalar:
            wins = value(i, j).eq(peak.at(bag(i), j)) | (scalar.isnan(value(i, j)) & first.at(bag(i)).eq(i))
            return scalar.where(wins, scalar.from_index(i), count)

        best = by_bag("min", I64, (width,), claim)

        def chosen(dtype: str, read: Body) -> Array:
            def body(b: Index, j: Index) -> Scalar:
                return scalar.where(sizes.at(b) > 0, read(indirect(best.at(b, j), count), j), 0)

            return compute((bags, width), dtype, body)

        maxima, places = chosen(weight.dtype, value), chosen(whole, lambda i, _: indices.at(i))
        return maxima, builder.copy(bag_of, whole), builder.copy(sizes, whole), places
    total = by_bag("add", work, (width,), value)
    if mode == MEAN:
        means = compute(
            total.shape, weight.dtype, lambda b, j: total.at(b, j) / scalar.maximum(sizes.at(b), 1).to(work)
        )
        return means, builder.copy(bag_of, whole), builder.copy(sizes, whole), builder.copy(sizes, whole)
    # For sums, eager fills in only what its own gradient will need.
    dense = weight.strides[1] == 1 and (shares is None or shares.strides[0] == 1)
    owners = compute((0 if weight.dtype != F64 and dense and padding < 0 else count,), whole, bag_of.at)
    unused = (compute((bags,) if for_training else offsets.shape, whole, lambda _: 0) for _ in range(2))
    return builder.copy(total, weight.dtype), owners, *unused


rule("_embedding_bag")(partial(_embedding_bag, True))
rule("_embedding_bag_forward_only")(partial(_embedding_bag, False))


def _by_index(per_bag: Array, indices: Array, offsets: Array) -> Array:
    """For each index, the row of its bag, or zeros if it lies past the last."""
    require((per_bag.rank, indices.rank, offsets.rank) == (2, 1, 1) and per_bag.dtype in FLOATS, "the ranks do not fit")
    require(0 not in (*per_bag.shape, *indices.shape, *offsets.shape), "there is nothing to combine")
    bag_of, (bags, width) = _bags_of(offsets, indices.shape[0]), per_bag.shape

    def body(i: Index, j: Index) -> Scalar:
        return scalar.where(bag_of.at(i) < bags, wide(per_bag.at(indirect(bag_of.at(i), bags), j)), 0)

    return compute((indices.shape[0], width), dtypes.widened(per_bag.dtype), body)


@rule("_embedding_bag_backward")
def embedding_bag_backward(
    grad: Array,
    indices: Array,
    offsets: Array,
    _owners: Array,
    sizes: Array,
    places: Array,
    rows: Index,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    shares: Array | None,
    padding: int = -1,
) -> Array:
    require(not sparse and not by_frequency, "the gradient is sparse, or scaled by frequency")
    require(grad.rank == 2 and grad.dtype in FLOATS and mode in (SUM, MEAN, MAX), "the gradient does not fit")
    require(mode == SUM or (sizes.rank == 1 and builder.holds(sizes.shape[0] >= grad.shape[0])), "it lacks the sizes")
    work = dtypes.widened(grad.dtype)

    def share(b: Index, j: Index) -> Scalar:
        whole = wide(grad.at(b, j))
        if mode == MAX:
            return scalar.where(sizes.at(b) > 0, whole, 0)
        return whole / scalar.maximum(sizes.at(b), 1).to(work) if mode == MEAN else whole

    if mode == MAX:
        require(same_shape(places.shape, grad.shape), "the maxima do not fit")
        zeros = compute((rows, grad.shape[1]), work, lambda *_: 0)
        total = overwrite(zeros, grad.shape, lambda b, j: (indirect(places.at(b, j).to(I64), rows), j), share, "add")
    else:
        each = _by_index(compute(grad.shape, work, share), indices, offsets)
        weighted = compute(each.shape, work, lambda i, j: each.at(i, j) * (wide(shares.at(i)) if shares else 1))
        total = embedding_backward(weighted, indices, rows, padding, by_frequency=False)
    return builder.converted(total, grad.dtype)


@rule("_embedding_bag_per_sample_weights_backward")
def shares_backward(
    grad: Array, weight: Array, indices: Array, offsets: Array, _owners: Array, mode: int, padding: int = -1
) -> Array:
    each = _by_index(grad, indices, offsets)
    require(mode == SUM and weight.dtype == grad.dtype and same_shape(weight.shape[1:], grad.shape[1:]), "it is no sum")

    def term(i: Index, j: Index) -> Scalar:
        index = indices.at(i).to(I64)
        return scalar.where(index.ne(padding), each.at(i, j) * wide(weight.at(indirect(index, weight.shape[0]), j)), 0)

    return compute(indices.shape, grad.dtype, lambda i: builder.reduction("add", each.shape[1:], partial(term, i)))
