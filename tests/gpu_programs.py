"""A sample of programs that between them reach each of the GPU's algorithms, and each kind of expression."""

from math import inf, nan

import torch
import torch.nn.functional as F

attend = F.scaled_dot_product_attention


def floats(*shape):
    return lambda dtype: torch.randn(shape).to(dtype)


def images(*shape):
    return lambda dtype: torch.randn(shape).to(dtype).contiguous(memory_format=torch.channels_last)


def filters(*shape):
    return lambda dtype: (torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5).to(dtype)


def below(limit, *shape):
    return lambda _: torch.randint(limit, shape)


def flags(*shape):
    return lambda _: torch.rand(shape) < 0.7


def odd(*repeats):
    values = [0.0, -0.0, 0.5, -0.5, 1.5, -2.5, 3.0, 1000.0, inf, -inf, nan]
    return lambda dtype: torch.tensor(values, dtype=dtype).repeat(*repeats, 1)


def _update(x, y):
    x[1:, 3:] += y[:-1, :-3]
    return x.mul_(2), y.sub_(x)


def _integers(a, b):
    a, b = a - 50, b + 1
    return a // b, a % b, torch.div(a, -b, rounding_mode="trunc"), (a << 2) ^ ~b, a.to(torch.int8) * 7, a.abs() > b


def _rolled(x):
    return x.roll((-3, 5), (0, 1)), x.flip(1), F.pad(x[None], (2, 3), mode="reflect"), F.pad(x, (1, 2), value=4)


# Each is a function, and then what makes each argument from a dtype.
PROGRAMS = {
    "map": (lambda x, y: (x * y + 1).relu() - x.sigmoid(), floats(37, 50), floats(50)),
    "functions": (lambda x: (x.exp(), x.tanh(), F.gelu(x), x.sin(), x.abs().log1p(), x.erf()), floats(300)),
    "roundings": (lambda x: (x.round(), x.trunc(), x.floor(), x.ceil(), 1 / -x, x.abs().sqrt()), odd()),
    "extremes": (lambda x: (torch.maximum(x, x.flip(0)), x.clamp(-1, 1), x.isnan(), x.copysign(x.roll(1))), odd()),
    "integers": (_integers, below(100, 70), below(9, 70)),
    "bools": (lambda a, b: (a & ~b, a < b, a.sum(), a.any(1), b.all(0), a + b), flags(9, 40), flags(9, 40)),
    "one_condition": (lambda x, y: (x > 0) & (y.sum() > 0) | (y[0] < 0), floats(40), floats(1)),
    "one_integer_condition": (lambda x, n: ~(x > 0) & (n == 0) & (x < 1), floats(40), below(1)),
    "transpose": (lambda x: x.transpose(1, 2).contiguous(), floats(45, 20, 50)),
    "shifts": (_rolled, floats(7, 19)),
    "unaligned": (lambda x, y: torch.cat([x[1:, 1:] * 2, y.t()], 1)[:, 3:].cos(), floats(6, 8), floats(3, 5)),
    "in_place": (_update, floats(9, 21), floats(9, 21)),
    "row_sums": (lambda x: (x.sum(1), x.mean(1), x.amax(1), x.argmin(1), x.var(1)), floats(13, 150)),
    "column_sums": (lambda x: (x.sum(0), x.amin(0), x[:6].prod(0)), floats(150, 45)),
    "whole_sum": (lambda x: x.mean(), floats(140_001)),
    "sums_of_nan": (lambda x: (x.amax(1), x[:, :-1].amin(1), x.argmax(1), x.nansum(1)), odd(3)),
    "softmax": (lambda x: (x.softmax(-1), x.log_softmax(0)), floats(11, 77)),
    "long_softmax": (lambda x: x.softmax(-1), floats(2, 9000)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (50,), w, b), floats(3, 4, 50), floats(50), floats(50)),
    "rms_norm": (lambda x, w: F.rms_norm(x, (64,), w), floats(5, 64), floats(64)),
    "group_norm": (lambda x, w: F.group_norm(x, 3, w), floats(2, 12, 5, 5), floats(12)),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, training=True), images(4, 6, 5, 5)),
    "pooling": (
        lambda x: (F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 3)),
        images(2, 8, 9, 9),
    ),
    "gather": (lambda x, i: (x[i], x.gather(1, i), F.embedding(i, x)), floats(10, 12), below(10, 10, 4)),
    "scatter": (lambda x, y: x.index_copy(0, torch.arange(4, device=x.device) * 2, y), floats(9, 5), floats(4, 5)),
    "scatter_add": (lambda x, i, y: x.index_add(0, i, y), floats(20, 33), below(20, 30), floats(30, 33)),
    "scatter_max": (lambda x, i, y: x.scatter_reduce(0, i, y, "amax"), odd(), below(11, 11), odd()),
    "scatter_min": (lambda x, i, y: x.scatter_reduce(0, i, y.flip(0), "amin"), odd(), below(11, 11), odd()),
    "scatter_product": (lambda x, i, y: x.scatter_reduce(0, i, y, "prod"), floats(6, 5), below(6, 9, 5), floats(9, 5)),
    "scans": (lambda x: (x.float().cumsum(1), x.cummax(0).values), floats(20, 700)),
    "sorts": (lambda x: (x.sort(dim=0, stable=True), x.float().topk(3).values), floats(12, 30)),
    "matmul": (lambda a, b: (a @ b.t()).relu(), floats(70, 50), filters(33, 50)),
    "linear": (
        lambda x, w, b, r: F.gelu(F.linear(x, w, b)) + r,
        floats(2, 40, 128),
        filters(96, 128),
        floats(96),
        floats(2, 40, 96),
    ),
    "batched_matmul": (lambda a, b: a.transpose(1, 2) @ b, filters(3, 20, 17), floats(3, 20, 40)),
    "matrix_vector": (lambda a, v: (a @ v, v @ a.t()), filters(30, 100), floats(100)),
    "conv_3x3": (
        lambda x, w, b: F.conv2d(x, w, b, padding=1).relu(),
        images(2, 32, 9, 7),
        filters(24, 32, 3, 3),
        floats(24),
    ),
    "conv_stem": (lambda x, w: F.conv2d(x, w, stride=2, padding=3), floats(2, 3, 18, 18), filters(16, 3, 7, 7)),
    "conv_strided": (lambda x, w: F.conv2d(x, w, stride=2), images(2, 16, 8, 8), filters(32, 16, 1, 1)),
    "conv_dilated": (
        lambda x, w: F.conv1d(x, w, stride=2, padding=3, dilation=2),
        floats(3, 10, 29),
        filters(12, 10, 3),
    ),
    "conv_grouped": (lambda x, w: F.conv2d(x, w, padding=1, groups=2), images(1, 24, 6, 6), filters(40, 12, 3, 3)),
    "conv_depthwise": (lambda x, w: F.conv2d(x, w, padding=1, groups=16), images(2, 16, 7, 7), filters(16, 1, 3, 3)),
    "conv_transposed": (lambda x, w: F.conv_transpose2d(x, w, stride=2), images(1, 16, 5, 5), filters(16, 12, 3, 3)),
    "attention": (attend, floats(2, 3, 40, 24), floats(2, 3, 75, 24), floats(2, 3, 75, 40)),
    "short_attention": (attend, *[floats(1, 2, 5, 4)] * 3),
    "causal_attention": (lambda q, k, v: attend(q, k, v, is_causal=True), *[floats(1, 2, 150, 32)] * 3),
    "masked_attention": (attend, *[floats(2, 2, 33, 16)] * 3, flags(2, 1, 33, 33)),
}


def program_named(name, dtype, device="cpu"):
    function, *makers = PROGRAMS[name]
    return function, [make(dtype).to(device) for make in makers]


def tolerance(dtype):
    """A fused kernel rounds to 16 bits less often than eager does."""
    return {torch.float16: {"rtol": 1e-2, "atol": 1e-2}, torch.bfloat16: {"rtol": 6e-2, "atol": 6e-2}}.get(dtype, {})
