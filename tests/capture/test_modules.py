import functools

import pytest
import torch
from torch import nn
from tracing import traced

from firesteel.capture.result import Untraceable
from firesteel.ir.signature import LENGTH


def holds(state):
    return all(
        len(table) == expected if key is LENGTH else table.get(key) is expected for table, key, expected in state
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.train(),
        lambda net: net[1].train(),
        lambda net: net.append(nn.ReLU()),
        lambda net: net.__setitem__(2, nn.Tanh()),
        lambda net: setattr(net[0][0], "weight", nn.Parameter(torch.randn(3, 3))),
        lambda net: setattr(net[0][0], "bias", nn.Parameter(torch.randn(3))),
        lambda net: setattr(net[1], "running_var", torch.ones(3)),
    ],
)
@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: net.forward, lambda net: lambda x: net(x)])
def test_state_notices_a_changed_module(change, wrap):
    net = nn.Sequential(nn.Sequential(nn.Linear(3, 3, bias=False)), nn.BatchNorm1d(3), nn.ReLU()).eval()
    state = traced(wrap(net), torch.randn(2, 3)).state
    assert holds(state)
    change(net)
    assert not holds(state)


def test_tracing_changes_neither_buffers_nor_arguments():
    norm, x = nn.BatchNorm1d(3), torch.ones(4, 3)
    capture = traced(lambda x: norm(x.add_(1)), x)
    assert x.eq(1).all() and norm.running_mean.eq(0).all() and norm.num_batches_tracked == 0
    assert x._version == norm.num_batches_tracked._version - nn.BatchNorm1d(3).num_batches_tracked._version == 0
    weights = [t for t, spec in zip(capture.inputs, capture.signature.inputs, strict=True) if spec.weight]
    assert {id(t) for t in weights} == {id(norm.weight), id(norm.bias)}


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3))
        self.cache, self.table = {}, None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(3).type_as(x)
            self.cache["bias"] = self.weight * 2
        return x + self.table + self.cache["bias"]


def test_caches_in_a_module_are_left_as_they_were():
    module = Caching()
    traced(module, torch.randn(3))
    assert module.table is None and module.cache == {}


def test_traced_tensor_left_in_a_global_cache_becomes_real():
    @functools.cache
    def table(n):
        return torch.arange(n) * 2

    traced(lambda x: x + table(3), torch.randn(3))
    assert type(table(3)) is torch.Tensor and table(3).tolist() == [0, 2, 4]


@pytest.mark.parametrize("start", [None, torch.zeros(3)])
def test_attribute_that_carries_state_is_refused(start):
    class Running(nn.Module):
        def forward(self, x):
            self.total = x * 1 if self.total is None else self.total + x
            return self.total

    module = Running()
    module.total = start
    with pytest.raises(Untraceable, match="'total'"):
        traced(module, torch.randn(3))
    assert module.total is start


def test_variable_that_carries_state_is_refused():
    start = total = torch.zeros(3)

    def step(x):
        nonlocal total
        total = total + x
        return total

    with pytest.raises(Untraceable, match="'total'"):
        traced(step, torch.randn(3))
    assert total is start
