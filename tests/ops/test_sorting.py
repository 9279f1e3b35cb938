import math

import pytest
import torch
from operands import assert_each_matches, assert_each_matches_at_any_size, assert_raises_like_eager, each_dtype, sample
from plans import on_each_target
from support import assert_matches_eager, assert_same, fenced

import firesteel

STABLE = [
    lambda x: (tuple(x.sort(stable=True)), tuple(x.sort(dim=0, descending=True, stable=True))),
    lambda x: (tuple(x.median(1)), tuple(x.nanmedian(1, keepdim=True)), x.median()),
]


@each_dtype([torch.float32, torch.bfloat16, torch.int64, torch.uint8])
def test_ties_keep_their_order(dtype):
    assert_each_matches(STABLE, sample(21, 4, dtype=torch.int8).to(dtype).t())


def test_nan_sorts_last():
    x = sample(4, 21)
    x[1, 3] = x[1, 7] = x[2, 0] = math.nan
    assert_each_matches(STABLE, x)


def test_selection_takes_any_size():
    functions = [lambda x: (tuple(x.topk(3)), tuple(x.topk(2, 0, largest=False)), tuple(x.kthvalue(2)), x.argsort())]
    assert_each_matches_at_any_size(functions, (sample(4, 9),), (sample(5, 70),))


def test_an_unspecified_order_of_ties_is_left_to_eager():
    compiled = assert_matches_eager(lambda x: tuple(x.topk(9)), sample(99, dtype=torch.int64), strict=False)
    assert compiled.report().fallbacks


def test_searches():
    functions = [
        lambda edges, x: (torch.searchsorted(edges, x), torch.searchsorted(edges, x, right=True, out_int32=True)),
        lambda edges, x: (torch.bucketize(x, edges[0]), torch.isin(x, edges), torch.isin(x, 2, invert=True)),
    ]
    x = sample(3, 19, dtype=torch.int8).float()
    x[0, 0] = math.nan
    assert_each_matches(functions, sample(3, 7, dtype=torch.int8).float().sort().values, x)


def test_too_large_a_k_raises():
    assert_raises_like_eager(lambda x: x.topk(4), sample(3))


def awkward_rows(size, dtype):
    """Random, sorted both ways, tied, mostly infinite, mostly NaN, periodic, nearly equal and of every magnitude."""
    x, ramp = torch.randn(10, size, dtype=dtype), torch.arange(size, dtype=dtype)
    x[1], x[2], x[3], x[4] = ramp, -ramp, x[3].round(), 7
    x[5, 3:], x[6, 2:], x[7, ::16] = -math.inf, math.nan, -math.inf
    x[8] = 1 + torch.randint(300, (size,)).to(dtype) * torch.finfo(dtype).eps
    x[9] *= 2.0 ** torch.randint(-140, 120, (size,)).to(dtype)
    return x


@on_each_target
@pytest.mark.parametrize("dynamic", [False, True])
@each_dtype([torch.float32, torch.float64])
def test_selection_agrees_with_a_stable_sort(dtype, dynamic, target):
    def program(x):
        tops = x.topk(1), x.topk(3), x.topk(x.shape[1] // 2 + 1, largest=False)
        return [tuple(pair) for pair in (*tops, x.sort(), x.kthvalue(5), x.median(1), x.nanmedian(1))]

    compiled = firesteel.compile(program, strict=True, dynamic=dynamic, target=target)
    for size in (37, 6, 1001, 128, 300) if dynamic else (37, 1001):
        x = awkward_rows(size, dtype)
        up, down = x.sort(stable=True), x.sort(stable=True, descending=True)
        parts = (down, slice(1)), (down, slice(3)), (up, slice(size // 2 + 1)), (up, slice(None)), (up, 4)
        want = [tuple(y[:, part].clone() for y in pair) for pair, part in parts]
        assert_same(compiled(fenced(x)), [*want, tuple(x.median(1)), tuple(x.nanmedian(1))], rtol=0, atol=0)


@each_dtype([torch.int64, torch.int32, torch.int8, torch.uint8])
def test_long_rows_of_integers_span_their_whole_range(dtype):
    limits = torch.iinfo(dtype)
    x = torch.randint(limits.min, limits.max, (3, 300), dtype=dtype)
    x[0, 5], x[0, 299], x[1] = limits.min, limits.max, x[1] % 3
    assert_matches_eager(lambda x: (tuple(x.sort(stable=True, descending=True)), tuple(x.t().median(0))), x)
