import math

import torch
from operands import assert_each_matches, assert_each_matches_at_any_size, each_dtype, sample
from plans import on_each_target
from support import assert_matches_eager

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


@on_each_target
@each_dtype([torch.float32, torch.float16, torch.int64, torch.uint8, torch.bool])
def test_long_rows(dtype, target):
    x = (torch.randn(12, 150) * torch.arange(150) / 4).to(torch.int8).to(dtype)
    if dtype.is_floating_point:
        x[1, 70] = x[2, 0] = math.nan
    assert_matches_eager(
        lambda x: (x.cumsum(1), x[:9].cumprod(1), tuple(x.cummax(1)), tuple(x[0].cummin(0))), x, target=target
    )


def test_rows_that_advance_together_may_be_written_in_place():
    assert_matches_eager(lambda x, n: (x.add_(x.cumsum(1)), n.cumsum_(1)), sample(8, 70), sample(8, 70).long())
