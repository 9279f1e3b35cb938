import math

import pytest
import torch
from operands import (
    DTYPES,
    assert_each_matches,
    assert_each_matches_at_any_size,
    assert_raises_like_eager,
    each_dtype,
    sample,
)

ANY_DTYPE = [
    lambda x: (x.sum(), x.sum((0, 2), keepdim=True), x.sum(1, dtype=torch.float64)),
    lambda x: (x.any(1), x.all((0, -1)), x.count_nonzero(2)),
    lambda x: (x.max(), x.amin((0, 1)), tuple(x.max(1)), tuple(x.min(-1, keepdim=True))),
]
FLOAT_ONLY = [
    lambda x: (x.mean(), x.mean((1, 2)), x.nansum(2), x.prod(0), x.logsumexp(2)),
    lambda x: (x.argmax(), x.argmin(1), tuple(x.aminmax(dim=0))),
]


@each_dtype(DTYPES)
def test_reductions_of_every_dtype(dtype):
    assert_each_matches(ANY_DTYPE, sample(3, 5, 19, dtype=torch.int8).to(dtype))


def test_nan_and_infinity_win():
    x = sample(3, 5, 19)
    x[0, 1, 4] = x[0, 1, 17] = x[0, 3, 4] = math.nan
    x[1, 2, 3], x[2, 2] = math.inf, -math.inf
    assert_each_matches(ANY_DTYPE + FLOAT_ONLY, x.transpose(0, 1))


def test_reductions_take_any_size():
    assert_each_matches_at_any_size(ANY_DTYPE + FLOAT_ONLY, (sample(3, 5, 19),), (sample(2, 7, 40),))


def test_empty_and_0_dim_tensors():
    functions = [
        lambda x, s: (x.sum(0), x.prod(), x.mean(0), x.any(), x.all(0), x.amax(1), x.logsumexp(0)),
        lambda x, s: (s.sum(0), s.mean(-1, keepdim=True), s.argmax(), tuple(s.max(0)), s.all()),
    ]
    assert_each_matches(functions, sample(0, 3), sample())


def test_statistics_survive_a_large_mean():
    functions = [lambda x: (x.var(), x.std(1), torch.var_mean(x, 0, correction=0), torch.std_mean(x, 1, keepdim=True))]
    assert_each_matches(functions, sample(7, 33) + 1e5)


def test_norms_and_distances():
    functions = [
        lambda x: [torch.linalg.vector_norm(x, order, 1) for order in (0, 1, 2, 3, -1.5, math.inf, -math.inf)],
        lambda x: (x.norm(), x.dist(x[0], 1), x.renorm(2, 0, 4), x.trace()),
        lambda x: (torch.cdist(x, x[:3] + 1), torch.cdist(x[None], x, p=1)),
    ]
    assert_each_matches(functions, sample(5, 19))


@pytest.mark.parametrize(
    "function", [lambda x: x[:0].max(), lambda x: x.sum((0, -2)), lambda x: x.long().mean(), lambda x: x.argmax(2)]
)
def test_what_eager_rejects_is_rejected(function):
    assert_raises_like_eager(function, sample(3, 4))
