from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from plans import algorithms, on_each_target, plan_of
from support import assert_calls_match, assert_matches_eager
from torch import nn

import firesteel
from firesteel.build.codegen import build_image
from firesteel.ir.image import Job
from firesteel.ir.target import TARGETS

SIZES = [(1, 70, 130), (7, 5, 3), (13, 33, 65), (50, 1300, 70), (130, 64, 200)]


class Each(nn.ModuleList):
    def forward(self, *xs):
        return [layer(x) for layer, x in zip(self, xs, strict=True)]


def convolutions():
    layers = [
        (nn.Conv2d(3, 20, 7, 2, 3), (1, 3, 30, 33)),
        (nn.Conv2d(24, 40, 3, 2, 1), (2, 24, 9, 11)),
        (nn.Conv2d(16, 48, 3, 1, 2, dilation=2), (1, 16, 10, 7)),
        (nn.Conv2d(32, 64, 3, 1, 1, groups=2), (1, 32, 6, 5)),
        (nn.Conv2d(20, 20, 3, 1, 1, groups=20), (2, 20, 8, 9)),
        (nn.Conv2d(40, 50, 3, 1, 1), (2, 40, 23, 18)),
        (nn.Conv2d(32, 32, 3), (1, 32, 27, 30)),
    ]
    model = Each(nn.Sequential(layer, nn.ReLU()) for layer, _ in layers)
    return model, [torch.randn(shape) for _, shape in layers]


def attentions(q, k, v, mask):
    attend = F.scaled_dot_product_attention
    return attend(q, k, v, mask), attend(k, k, v, is_causal=True), attend(q, k[:, :1], v[:, :1], enable_gqa=True)


def attention_inputs(queries=37, keys=300, depth=24):
    mask = torch.rand(queries, keys) < 0.7
    mask[3] = False
    return torch.randn(2, 2, queries, depth), torch.randn(2, 2, keys, depth), torch.randn(2, 2, keys, depth), mask


@on_each_target
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_linear_layers_with_tails_on_every_side(target, dtype):
    model = Each(nn.Linear(depth, columns, dtype=dtype) for _, depth, columns in SIZES)
    assert_matches_eager(model, *(torch.randn(rows, depth, dtype=dtype) for rows, depth, _ in SIZES), target=target)


@on_each_target
def test_products_of_arguments_in_every_layout(target):
    def products(pairs):
        return [(a @ b, a @ b.t().contiguous().t(), (b.t() @ a.t()).relu(), a.relu() @ b) for a, b in pairs]

    pairs = [(torch.randn(rows, depth), torch.randn(depth, columns) / depth**0.5) for rows, depth, columns in SIZES]
    assert_matches_eager(products, pairs, target=target)
    assert_matches_eager(
        lambda pairs: [a @ b for a, b in pairs], [(a, b.t().contiguous().t()) for a, b in pairs], target=target
    )


@on_each_target
def test_convolutions(target):
    model, inputs = convolutions()
    assert "winograd" in algorithms(plan_of(model, *inputs, target=target))
    assert_matches_eager(model, *inputs, target=target)


def test_winograd_stays_within_a_few_rounding_errors():
    layer, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 28, 28)
    assert "winograd" in algorithms(plan_of(layer, x))
    got = firesteel.compile(layer, strict=True)(x)
    exact = F.conv2d(x.double(), layer.weight.double(), layer.bias.double(), padding=1)
    assert (got - exact).abs().max() < 5e-6 * exact.abs().max()


@on_each_target
def test_attention(target):
    assert_matches_eager(attentions, *attention_inputs(), target=target)


@on_each_target
def test_symbolic_sizes_cover_every_tail(target):
    linear, convolution = nn.Linear(80, 70), nn.Conv2d(32, 32, 3, padding=1)

    def program(x, image, q):
        attended = F.scaled_dot_product_attention(q, q, q, is_causal=True)
        return linear(x).softmax(0), x @ x.t(), x.t() @ x, convolution(image), attended

    compiled = firesteel.compile(program, strict=True, dynamic=True, target=target)
    for size in (19, 2, 5, 48, 67, 301):
        inputs = torch.randn(size, 80), torch.randn(size % 4 + 2, 32, 20, 21), torch.randn(1, 3, size, 16)
        assert_calls_match(compiled, program, *inputs, rtol=2e-4, atol=2e-4)


def test_every_kind_of_kernel_becomes_neon_code():
    model, inputs = convolutions()

    def program(*xs):
        x = xs[0]
        return model(*xs[:-4]), attentions(*xs[-4:]), x.softmax(-1).tanh(), x.cumsum(2), x.sort()[1], x.bfloat16()

    plan = plan_of(program, *inputs, *attention_inputs(), target="neon")
    assert set(algorithms(plan)) == {
        "loops",
        "window",
        "transposing",
        "scan",
        "sort",
        "matmul",
        "winograd",
        "attention",
    }
    target = replace(TARGETS["neon"], threads=2)
    assert all(build_image(Job(target, *built)).code for built in plan.kernels)
