import math

import torch
from operands import assert_each_matches, assert_each_matches_at_any_size, assert_raises_like_eager, each_dtype, sample
from support import assert_matches_eager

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
