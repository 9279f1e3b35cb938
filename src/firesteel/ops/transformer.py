"""The fused operators that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` use for inference."""

from math import nan

from firesteel.ir.dtypes import BOOL, FLOATS
from firesteel.ir.index import Index, dense_strides
from firesteel.ops import builder
from firesteel.ops.array import Array
from firesteel.ops.attention import Attention, attend, attention_weights
from firesteel.ops.builder import compute, require, same_shape
from firesteel.ops.matmul import activated, linear
from firesteel.ops.norms import layer_norm, means
from firesteel.ops.promotion import wide
from firesteel.ops.registry import rule
from firesteel.ops.views import narrowed

KEY_PADDING = 1  # the type of a mask over (batch, key); the others are over (query, key) or over all four axes


def _third(x: Array, which: int) -> Array:
    size = x.shape[0] // 3
    return narrowed(x, 0, which * size, size)


def _heads(x: Array, count: int) -> Array:
    """A contiguous (batch, position, feature) as (batch, head, position, feature)."""
    depth = x.shape[2] // count
    shape, steps = (x.shape[0], count, x.shape[1], depth), (x.strides[0], depth, x.strides[1], 1)
    return x.viewed(shape, steps, lambda at: (at[0], at[2], at[1] * depth + at[3]))


def _visible(mask: Array, kind: int | None, batch: Index, heads: int, length: Index) -> Array:
    """Whatever its dtype, the mask hides where it is not zero."""
    if kind == KEY_PADDING:
        require(same_shape(mask.shape, (batch, length)), "the mask does not fit")
        return compute((batch, 1, 1, length), BOOL, lambda n, _, __, key: ~mask.at(n, key).to(BOOL))
    shape = (length, length) if kind == 0 else (batch, heads, length, length)
    require(kind is not None and same_shape(mask.shape, shape), "the mask does not fit")
    return compute(shape, BOOL, lambda *at: ~mask.at(*at).to(BOOL))


@rule("_native_multi_head_attention")
def multi_head_attention(
    q: Array,
    k: Array,
    v: Array,
    width: int,
    heads: int,
    weight: Array,
    bias: Array,
    out_weight: Array,
    out_bias: Array,
    mask: Array | None = None,
    need_weights: bool = True,
    average: bool = True,
    mask_kind: int | None = None,
) -> tuple[Array, Array | None]:
    require(
        q.rank == 3 and q.dtype in FLOATS and 0 not in q.shape and heads > 0 and width % heads == 0, "it does not fit"
    )
    require(all(same_shape(x.shape, (*q.shape[:2], width)) for x in (q, k, v)), "the shapes differ")
    require(same_shape(weight.shape, (3 * width, width)) and same_shape(bias.shape, (3 * width,)), "it does not fit")
    batch, length, depth = q.shape[0], q.shape[1], width // heads
    q, k, v = (_heads(linear(x, _third(weight, at), _third(bias, at)), heads) for at, x in enumerate((q, k, v)))
    visible = mask and _visible(mask, mask_kind, batch, heads, length)
    problem = Attention(q, k, v, visible, False, None, (batch, heads), hidden_row=nan)
    mixed = attend(problem, dense_strides(q.shape, (0, 2, 1, 3)))
    joined = compute((batch, length, width), q.dtype, lambda n, i, j: mixed.at(n, j // depth, i, j % depth))
    result = linear(joined, out_weight, out_bias)
    if not need_weights:
        return result, None
    shares = attention_weights(problem)
    if average:
        each = shares
        shares = means((batch, length, length), q.dtype, (heads,), lambda at, head: each.at(at[0], *head, *at[1:]))
    return result, builder.copy(shares, q.dtype)


def _residual(x: Array, change: Array) -> Array:
    require(same_shape(x.shape, change.shape), "the shapes differ")
    return compute(x.shape, x.dtype, lambda *at: wide(x.at(*at)) + wide(change.at(*at)))


@rule("_transformer_encoder_layer_fwd")
def encoder_layer(
    x: Array,
    width: int,
    heads: int,
    weight: Array,
    bias: Array,
    out_weight: Array,
    out_bias: Array,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_gain: Array,
    first_offset: Array,
    second_gain: Array,
    second_offset: Array,
    up_weight: Array,
    up_bias: Array,
    down_weight: Array,
    down_bias: Array,
    mask: Array | None = None,
    mask_kind: int | None = None,
) -> Array:
    def attention(y: Array) -> Array:
        return multi_head_attention(
            y, y, y, width, heads, weight, bias, out_weight, out_bias, mask, False, True, mask_kind
        )[0]

    def feed_forward(y: Array) -> Array:
        return linear(activated(linear(y, up_weight, up_bias), use_gelu), down_weight, down_bias)

    for block, gain, offset in ((attention, first_gain, first_offset), (feed_forward, second_gain, second_offset)):
        if norm_first:
            x = _residual(x, block(layer_norm(x, (width,), gain, offset, eps)))
        else:
            x = layer_norm(_residual(x, block(x)), (width,), gain, offset, eps)
    return x
