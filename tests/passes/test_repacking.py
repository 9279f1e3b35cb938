import pytest
import torch
import torch.nn.functional as F

import firesteel
from firesteel.driver.options import resolve_options
from firesteel.inspection.program import plan_program


def both_ways(padding):
    def program(x, w, grad):
        size = x.shape[-1] + 2 * padding - 2
        of_input = torch.nn.grad.conv2d_input(x.shape, w, grad[..., :size, :size], padding=padding)
        return F.conv2d(x, w, padding=padding).relu().sum(1), of_input.relu().sum(1)

    return program


def operands(channels, filters):
    return torch.randn(4, channels, 16, 16), torch.randn(filters, channels, 3, 3) / 16, torch.randn(4, filters, 18, 18)


@pytest.mark.parametrize(("channels", "filters", "padding"), [(32, 64, 1), (24, 40, 0), (9, 5, 2)])
def test_filters_that_change_are_packed_at_each_call(channels, filters, padding):
    fast = firesteel.compile(program := both_ways(padding), strict=True)
    for _ in range(2):
        given = operands(channels, filters)
        torch.testing.assert_close(fast(*given), program(*given), rtol=1e-4, atol=1e-4)


def test_a_frozen_filter_is_flipped_ahead_of_the_calls():
    x, w, grad = operands(32, 48)
    program = both_ways(1)
    fast = firesteel.compile(lambda x, grad: program(x, w, grad), strict=True)
    torch.testing.assert_close(fast(x, grad), program(x, w, grad), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("winograd", [True, False])
def test_both_convolutions_may_be_winograds(winograd):
    program = plan_program(both_ways(1), operands(64, 64), {}, resolve_options({"winograd": winograd}))
    assert sum("winograd" in program.algorithm(piece) for piece in program.pieces) == 2 * winograd
