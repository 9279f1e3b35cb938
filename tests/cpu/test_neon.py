import shutil

import pytest
import torch
import torch.nn.functional as F
from arm import run_on_neon
from contractions import SIZES, Each, attention_inputs, attentions, convolutions
from plans import algorithms
from support import assert_same
from torch import nn
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-user")


@pytest.fixture
def algorithms_that_match(tmp_path):
    def check(function, *args):
        got, plan = run_on_neon(function, args, tmp_path / "program")
        with torch.no_grad():
            assert_same(got, tree_leaves(function(*args)))
        return set(algorithms(plan))

    return check


def test_linear_layers(algorithms_that_match):
    model = Each(nn.Sequential(nn.Linear(depth, columns), nn.GELU()) for _, depth, columns in SIZES)
    assert "matmul" in algorithms_that_match(model, *(torch.randn(rows, depth) for rows, depth, _ in SIZES))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_products_of_a_few_rows(algorithms_that_match, dtype):
    w, *rows = (torch.randint(-2, 3, (count, 75)).to(dtype) for count in (39, 1, 3, 8))
    assert algorithms_that_match(lambda w, *rows: [F.linear(x, w) for x in rows], w, *rows) == {"matvec"}


def test_convolutions(algorithms_that_match):
    model, inputs = convolutions()
    assert {"matmul", "winograd", "window", "transposing"} <= algorithms_that_match(model, *inputs)


def test_attention(algorithms_that_match):
    assert "attention" in algorithms_that_match(attentions, *attention_inputs())


def test_attention_with_hidden_keys(algorithms_that_match):
    q, k, v, mask = attention_inputs()
    mask[:, :140] = mask[:, 290:] = False
    masks = mask, torch.where(mask, 0, torch.finfo(torch.float32).min)
    found = algorithms_that_match(
        lambda *xs: [F.scaled_dot_product_attention(*xs[:3], x) for x in xs[3:]], q, k, v, *masks
    )
    assert "attention" in found


def test_long_sorts_and_scans(algorithms_that_match):
    def program(x, wide):
        return [tuple(y) for y in (x.sort(), x.topk(3), x.median(1), x.cummax(1), wide.topk(40), wide.kthvalue(9))]

    assert {"scan", "sort"} <= algorithms_that_match(program, torch.randn(4, 301), torch.randn(301).double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_vector_math_with_special_values(algorithms_that_match, dtype):
    names = ["exp", "log", "tanh", "sigmoid", "erf", "sqrt", "atan", "expm1", "floor", "round", "relu", "reciprocal"]
    x = torch.cat([torch.randn(61) * 3, torch.tensor([0, torch.inf, -torch.inf, torch.nan])]).to(dtype)
    assert algorithms_that_match(lambda x: [getattr(torch, name)(x) for name in names], x) == {"loops"}


def test_reductions_indexing_scans_and_sorts(algorithms_that_match):
    def program(x, picks):
        pooled = F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2), F.interpolate(x, scale_factor=2, mode="bilinear")
        summed = x.softmax(-1), F.layer_norm(x, (19,)), x.sum(1), x.argmax(2), x.cumsum(2), x.sort(stable=True)[1]
        return pooled, summed, x[..., picks], x.roll(3, -1), x.bfloat16(), x.half(), (x * 9).int() // 4

    found = algorithms_that_match(program, torch.randn(2, 3, 10, 19), torch.randint(0, 19, (11,)))
    assert {"scan", "sort"} <= found
