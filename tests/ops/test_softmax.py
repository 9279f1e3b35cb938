import math

import torch
from operands import assert_each_matches, assert_each_matches_at_any_size, each_dtype, sample

aten = torch.ops.aten
SOFTMAXES = [lambda x: (x.softmax(-1), x.softmax(0), x.log_softmax(0), aten._safe_softmax(x, 1))]


@each_dtype([torch.float32, torch.float64])
def test_large_masked_and_hidden_rows(dtype):
    x = sample(6, 19, dtype=dtype)
    x[0] *= 1000
    x[1, ::2] = x[2] = -math.inf
    x[3, 4], x[4, 5] = math.inf, math.nan
    assert_each_matches([*SOFTMAXES, lambda x: x.log_softmax(-1)], x)


def test_halves_round_once():
    assert_each_matches(SOFTMAXES, sample(6, 19, dtype=torch.bfloat16))


def test_softmax_takes_any_size():
    assert_each_matches_at_any_size(SOFTMAXES, (sample(3, 5),), (sample(4, 70),))


def test_gradients():
    functions = [
        lambda g, x: aten._softmax_backward_data(g, x.softmax(1), 1, x.dtype),
        lambda g, x: aten._log_softmax_backward_data(g, x.log_softmax(0), 0, x.dtype),
    ]
    assert_each_matches(functions, sample(19, 5).t(), sample(5, 19))
