"""A module that changes after it was compiled still gives eager's answer."""

import pytest
import torch
from support import assert_calls_match, assert_matches_eager
from torch import nn


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.negate, self.activation = 0.5, False, torch.relu
        self.shift, self.mask, self.calls = torch.randn(4), None, 0

    def forward(self, x):
        self.calls += 1
        x = self.activation(-x if self.negate else x) * self.scale + self.shift
        return x if self.mask is None else x * self.mask


@pytest.mark.parametrize(
    ("name", "value"),
    [("scale", 3.0), ("negate", True), ("activation", torch.tanh), ("shift", torch.ones(4)), ("mask", torch.zeros(4))],
)
def test_changed_attribute_is_seen(name, value):
    model, x = nn.Sequential(Scaled()), torch.randn(3, 4)
    compiled = assert_matches_eager(model, x)
    original = getattr(model[0], name)
    for setting in (value, original):
        setattr(model[0], name, setting)
        assert_calls_match(compiled, model, x)


def test_attribute_that_the_module_itself_counts_in_costs_no_variant():
    model, x = Scaled(), torch.randn(3, 4)
    compiled = assert_matches_eager(model, x)
    assert_calls_match(compiled, model, x)
    assert compiled.report().variants == 1


@pytest.mark.parametrize(
    "register",
    [
        lambda layer: layer.register_forward_hook(lambda module, args, result: result + 1),
        lambda layer: layer.register_forward_pre_hook(lambda module, args: args[0] * 2),
    ],
)
def test_hook_is_seen_when_added_and_when_removed(register):
    model, x = nn.Sequential(nn.ReLU()), torch.randn(3, 4)
    compiled = assert_matches_eager(model, x)
    with register(model[0]):
        assert_calls_match(compiled, model, x)
    assert_calls_match(compiled, model, x)
    assert compiled.report().variants == 2
