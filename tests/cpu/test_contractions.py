from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from contractions import SIZES, Each, attention_inputs, attentions, convolutions
from plans import algorithms, on_each_target, plan_of
from support import assert_calls_match, assert_matches_eager, assert_same, fenced
from torch import nn

import firesteel
from firesteel.build.codegen import build_image
from firesteel.ir.image import Job
from firesteel.ir.target import TARGETS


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


@on_each_target
def test_a_symbolic_count_of_rows_may_end_anywhere_in_a_tile(target):
    layer, right = nn.Linear(1300, 70), torch.randn(40, 33)

    def program(x, y):
        return layer(x), y.sin() @ right

    fast = firesteel.compile(program, dynamic=True, strict=True, target=target)
    for rows in range(2, 27):
        x, y = fenced(torch.randn(rows, 1300)), fenced(torch.randn(rows, 40))
        with torch.no_grad():
            assert_same(fast(x, y), program(x, y))
    assert fast.report().variants == 1


def test_winograd_stays_within_a_few_rounding_errors():
    layer, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 28, 28)
    assert "winograd" in algorithms(plan_of(layer, x))
    got = firesteel.compile(layer, strict=True)(x)
    direct = firesteel.compile(layer, strict=True, winograd=False)(x)
    assert not torch.equal(got, direct)
    torch.testing.assert_close(got, direct, rtol=0, atol=2e-5)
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
