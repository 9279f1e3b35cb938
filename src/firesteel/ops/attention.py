"""Scaled dot-product attention and its gradient."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from firesteel.ir import dtypes, scalar
from firesteel.ir.dtypes import BOOL, F32, F64, FLOATS, HALVES
from firesteel.ir.index import Index, Shape, dense_strides, least
from firesteel.ir.scalar import Operand, Scalar
from firesteel.ops import builder, strides
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, holds, require, same, same_shape
from firesteel.ops.matmul import contract
from firesteel.ops.promotion import Argument, element, wide
from firesteel.ops.registry import rule


class Attention(NamedTuple):
    """Checked operands. Coordinates are (*batch, query, key) or (*batch, query, feature); heads end the batch."""

    q: Array
    k: Array
    v: Array
    mask: Array | None
    causal: bool
    scale: Argument | None
    batch: Shape
    hidden_row: float = 0.0  # the result for a query that sees no key: 0 or NaN

    @property
    def work(self) -> str:
        return dtypes.widened(self.q.dtype)

    @property
    def scores_shape(self) -> Shape:
        return (*self.batch, self.q.shape[-2], self.k.shape[-2])

    @property
    def factor(self) -> Operand:
        depth = self.q.shape[-1]
        if self.scale is not None:
            return element(self.scale, (), self.work)
        return depth**-0.5 if isinstance(depth, int) else 1 / scalar.sqrt(scalar.lift(depth, self.work))

    def shared(self, x: Array, batch: Sequence[Index], *rest: Index) -> Scalar:
        """An element of the keys or the values, each head of which may serve a group of query heads."""
        if x.rank > 2 and x.shape[-3] != 1:
            batch = (*batch[:-1], batch[-1] // (self.batch[-1] // x.shape[-3]))
        return wide(x.at(*batch, *rest))

    def masked(self, product: Scalar, coords: Sequence[Index]) -> Scalar:
        score = product * self.factor
        if self.mask is None:
            return score
        entry = self.mask.at(*coords)
        return scalar.where(entry, score, -inf) if entry.dtype == BOOL else score + entry.to(self.work)

    def factors(self, coords: Shape, d: Shape) -> tuple[Scalar, Scalar]:
        return wide(self.q.at(*coords[:-1], *d)), self.shared(self.k, coords[:-2], coords[-1], *d)


def _checked(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    dropout: float,
    causal: bool,
    scale: Argument | None,
    grouped: bool,
) -> Attention:
    require(dropout == 0, "dropout is random")
    require(q.dtype == k.dtype == v.dtype and q.dtype in FLOATS, "the operands need one float dtype")
    require(all(x.rank >= (3 if grouped else 2) and 0 not in x.shape for x in (q, k, v)), "the shapes do not fit")
    require(same(q.shape[-1], k.shape[-1]) and same(k.shape[-2], v.shape[-2]), "the shapes do not fit")
    batches = [q.shape[:-2], k.shape[:-2], v.shape[:-2]]
    if grouped:
        require(all(same(q.shape[-3] % x.shape[-3], 0) for x in (k, v)), "the heads do not form groups")
        batches[1:] = [(*shape[:-1], 1) for shape in batches[1:]]
    problem = Attention(q, k, v, mask, causal, scale, strides.broadcast_shapes(*batches))
    if mask is not None:
        require(not causal and mask.rank >= 2 and mask.dtype in (BOOL, F32, q.dtype), "the mask does not fit")
        strides.require_expands(mask.shape, (*strides.broadcast_shapes(*batches[:2]), *problem.scores_shape[-2:]))
    return problem


def _scores(a: Attention) -> Array:
    products = contract(a.scores_shape, a.work, a.q.shape[-1:], a.factors)

    def body(*coords: Index) -> Scalar:
        score = a.masked(products.at(*coords), coords)
        return scalar.where(scalar.nonnegative(coords[-2] - coords[-1]), score, -inf) if a.causal else score

    return compute(a.scores_shape, a.work, body)


def _softmax_parts(scores: Array, hidden_row: float = 0.0) -> tuple[Array, Array, Array]:
    """Each row's shift, the shifted exponentials and their sum. A hidden row has shift 0 and sum 1, or NaN."""
    rows, keys, dtype = scores.shape[:-1], scores.shape[-1:], scores.dtype
    peak = compute(rows, dtype, lambda *at: builder.reduction("max", keys, lambda key: scores.at(*at, key)))
    shift = compute(rows, dtype, lambda *at: scalar.where(peak.at(*at).eq(-inf), 0, peak.at(*at)))
    powers = compute(scores.shape, dtype, lambda *at: scalar.exp(scores.at(*at) - shift.at(*at[:-1])))
    total = compute(rows, dtype, lambda *at: builder.reduction("add", keys, lambda key: powers.at(*at, key)))
    return (
        shift,
        powers,
        compute(rows, dtype, lambda *at: scalar.where(total.at(*at).eq(0), 1 + hidden_row, total.at(*at))),
    )


def attention_weights(a: Attention) -> Array:
    _, powers, total = _softmax_parts(_scores(a), a.hidden_row)
    return compute(powers.shape, a.work, lambda *at: powers.at(*at) / total.at(*at[:-1]))


def attend(a: Attention, layout: Shape | None) -> Array:
    queries, keys, depth, features = a.q.shape[-2], a.k.shape[-2], a.q.shape[-1], a.v.shape[-1]
    shape = (*a.batch, queries, features)
    if 1 in (queries, keys, depth, features):
        _, powers, total = _softmax_parts(_scores(a), a.hidden_row)
        mixed = contract(
            shape, a.work, (keys,), lambda at, k: (powers.at(*at[:-1], *k), a.shared(a.v, at[:-2], *k, at[-1]))
        )
        return compute(shape, a.q.dtype, lambda *at: mixed.at(*at) / total.at(*at[:-1]), layout)

    # The tiled kernels hold a head in registers and blocks of fixed size, and a model's heads never change.
    builder.fixed(depth)
    builder.fixed(features)

    def body(*coords: Index) -> Scalar:
        key, d = builder.loops((keys, depth))
        pair = (*coords[:-1], key)
        score = a.masked(scalar.dot(*a.factors(pair, (d,)), d), pair)
        visible = least(coords[-2] + 1, keys) if a.causal else keys
        return scalar.attention(score, a.shared(a.v, coords[:-2], key, coords[-1]), visible, a.hidden_row, key)

    return builder.converted(compute(shape, a.work, body, layout), a.q.dtype)


def _suits_flash(a: Attention) -> bool:
    """Whether eager runs its fused kernel, whose result is laid out like the queries."""
    q, k, v = a.q, a.k, a.v
    if not (q.rank == k.rank == v.rank in (3, 4) and all(x.strides[-1] == 1 for x in (q, k, v))):
        return False
    if a.mask is not None and a.mask.rank == 3 and q.rank == 4:
        return False
    return same_shape(q.shape[:-2], a.batch) and same_shape(k.shape, v.shape) and same_shape(q.shape[:-3], k.shape[:-3])


def _layout_on_gpu(a: Attention) -> Shape | None:
    """Flash attention follows the queries, the memory-efficient kernel puts heads inside, and the rest is contiguous.

    Eager's choice also depends on the GPU. The fused kernels agree for queries that have their heads inside.
    """
    q, k, v = a.q, a.k, a.v
    if q.dtype == F64 or not all(
        x.rank == 4 and x.strides[-1] == 1 and same(x.shape[0], a.batch[0]) for x in (q, k, v)
    ):
        return None
    aligned = not a.causal or same(q.shape[2], k.shape[2])
    if q.dtype in HALVES and a.mask is None and aligned and same_shape(k.shape, v.shape) and holds(q.shape[3] <= 256):
        return strides.preserved(q) if same(q.shape[1], a.batch[1]) else None
    unit = 8 if q.dtype in HALVES else 4
    if all(same(x.shape[1], a.batch[1]) and same(x.shape[3] % unit, 0) for x in (q, k, v)):
        return _heads_inside((*q.shape[:3], v.shape[3]))
    return None


@rule("scaled_dot_product_attention")
def scaled_dot_product_attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: Argument | None = None,
    enable_gqa: bool = False,
) -> Array:
    problem = _checked(q, k, v, mask, dropout, causal, scale, enable_gqa)
    if builder.on_gpu():
        return attend(problem, _layout_on_gpu(problem))
    return attend(problem, strides.preserved(q) if _suits_flash(problem) else None)


def _checked_flash(
    q: Array, k: Array, v: Array, mask: Array | None, dropout: float, causal: bool, scale: Argument | None
) -> Attention:
    problem = _checked(q, k, v, mask, dropout, causal, scale, grouped=True)
    require(q.rank == 4 and _suits_flash(problem) and (mask is None or mask.dtype != BOOL), "the operands do not fit")
    return problem


def _heads_inside(shape: Shape) -> Shape:
    return dense_strides(shape, (0, 2, 1, 3)[: len(shape)])


@rule("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    q: Array,
    k: Array,
    v: Array,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    attn_mask: Array | None = None,
    scale: Argument | None = None,
) -> tuple[Array, Array]:
    a = _checked_flash(q, k, v, attn_mask, dropout, causal, scale)
    shift, _, total = _softmax_parts(_scores(a))
    rows = shift.shape
    logsumexp = compute(rows, a.work, lambda *at: shift.at(*at) + scalar.log(total.at(*at)), _heads_inside(rows))
    return attend(a, strides.preserved(q)), logsumexp


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    result: Array,
    logsumexp: Array,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Array | None = None,
    scale: Argument | None = None,
) -> tuple[Array, ...]:
    a = _checked_flash(q, k, v, attn_mask, dropout, causal, scale)
    require(all(x.dtype == q.dtype and same_shape(x.shape, q.shape) for x in (grad, result)), "the shapes do not fit")
    require(logsumexp.dtype == a.work and same_shape(logsumexp.shape, q.shape[:3]), "the shapes do not fit")
    scores, shape, depth, group = _scores(a), a.scores_shape, q.shape[3:], q.shape[1] // k.shape[1]
    weights = compute(shape, a.work, lambda *at: scalar.exp(scores.at(*at) - logsumexp.at(*at[:3])), stored=True)
    of_weights = contract(shape, a.work, depth, lambda at, d: (grad.at(*at[:3], *d), a.shared(v, at[:2], at[3], *d)))

    def overlap(*at: Index) -> Scalar:
        return builder.reduction("add", depth, lambda d: wide(grad.at(*at, d)) * wide(result.at(*at, d)))

    def of_score(*at: Index) -> Scalar:
        return weights.at(*at) * (of_weights.at(*at) - mean.at(*at[:3])) * a.factor

    def over_queries(left: Array, right: Array) -> Array:
        def factors(at: Shape, r: Shape) -> tuple[Scalar, Scalar]:
            row = (at[0], at[1] * group + r[0], r[1])
            return left.at(*row, at[2]), right.at(*row, at[3])

        return contract(k.shape, a.work, (group, q.shape[2]), factors)

    mean = compute(q.shape[:3], a.work, overlap)
    of_scores = compute(shape, a.work, of_score, stored=True)
    of_q = contract(
        q.shape, a.work, shape[3:], lambda at, r: (of_scores.at(*at[:3], *r), a.shared(k, at[:2], *r, at[3]))
    )
    gradients = (of_q, over_queries(of_scores, q), over_queries(weights, grad))
    return tuple(builder.copy(x, q.dtype, _heads_inside(x.shape)) for x in gradients)
