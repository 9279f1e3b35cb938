import math

import torch
from operands import assert_each_matches, assert_each_matches_at_any_size, each_dtype, sample

SCANS = [lambda x: (x.cumsum(0), x.cumsum(-1), x.cumprod(0)), lambda x: (tuple(x.cummax(-1)), tuple(x.cummin(0)))]


@each_dtype([torch.float32, torch.float64, torch.bfloat16, torch.int32, torch.bool])
def test_scans_with_ties(dtype):
    assert_each_matches(SCANS, sample(4, 19, dtype=torch.int8).to(dtype))


def test_nan_spreads_forward():
    x = sample(4, 19)
    x[1, 3] = x[1, 7] = x[2, 3] = math.nan
    assert_each_matches(SCANS, x)


def test_scans_take_any_size():
    assert_each_matches_at_any_size(SCANS, (sample(3, 5),), (sample(4, 70),))


def test_a_0_dim_tensor_is_its_own_scan():
    assert_each_matches(SCANS, sample())


def test_a_long_sum_does_not_drift():
    assert_each_matches([lambda x: x.cumsum(0)], torch.full((100_000,), 0.1), rtol=1e-6, atol=0)
