"""Rows that are taken together, in maps and in scans, and those that are left over."""

import pytest
import torch
import torch.nn.functional as F
from plans import algorithms, on_each_target, plan_of
from support import assert_calls_match, assert_same, fenced, threads

import firesteel


def enlarged(x):
    return F.interpolate(x, scale_factor=3, mode="bilinear")


def test_only_rows_that_share_work_are_stacked():
    x = torch.randn(1, 3, 41, 50)
    assert algorithms(plan_of(enlarged, x)) == ["stacked"]
    assert "stacked" not in algorithms(plan_of(lambda x: x.tanh() * x[..., :1, :], x))


@on_each_target
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dynamic", [False, True])
def test_an_image_of_any_height_is_resized(target, dtype, dynamic):
    with threads(3):
        fast = firesteel.compile(enlarged, strict=True, dynamic=dynamic, target=target)
        for height, width in ((41, 150), (42, 133), (43, 144), (44, 129)):
            x = torch.randn(1, 1, height, width, dtype=dtype)
            for at_end in (True, False):
                assert_same(fast(fenced(x, at_end)), enlarged(x))


def test_stacked_rows_are_each_written_once():
    def program(y, x):
        return y.add_(enlarged(x))

    args = torch.randn(1, 2, 123, 150), torch.randn(1, 2, 41, 50)
    assert algorithms(plan_of(program, *args)) == ["stacked"]
    assert_calls_match(firesteel.compile(program, strict=True), program, *args)


SCANS = {
    "plain": lambda x: x.cumsum(1),
    "in place": lambda x: x.add_(x.cumsum(1)),
    "few rows": lambda x: x[:5].cumsum(1) * x[:5, :1],
    "guarded": lambda x: F.pad(x.cumsum(1), (1, 2)),
    "as an index": lambda x: x.gather(1, (x.abs().cumsum(1) % 7).long()),
    "in a sum": lambda x: (x.cumsum(1)[..., None] * x[0, :9]).sum(2),
}


@pytest.mark.parametrize("name", SCANS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_scan_takes_any_number_of_rows(name, dynamic):
    with threads(3):
        fast = firesteel.compile(SCANS[name], strict=True, dynamic=dynamic)
        for rows in (43, 2, 3, 4, 5, 10, 64) if dynamic else (43, 5):
            x = torch.randint(-3, 4, (rows, 210)).double()
            for at_end in (True, False):
                assert_same(fast(fenced(x, at_end)), SCANS[name](x.clone()))
