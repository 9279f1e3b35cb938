import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_eager, assert_same
from torch import nn

import firesteel

aten = torch.ops.aten


def vectors(channels):
    """A running mean and variance, a weight and a bias."""
    return torch.randn(channels), torch.rand(channels) + 0.5, torch.randn(channels), torch.randn(channels)


def test_running_statistics_in_every_layout():
    mean, variance, weight, bias = vectors(19)

    def norms(x):
        layouts = x, x.to(memory_format=torch.channels_last), x[:, :, 0, 0], x.mT
        return [F.batch_norm(y, mean, variance, weight, bias) for y in layouts], F.batch_norm(x, mean, variance)

    assert_matches_eager(norms, torch.randn(2, 19, 3, 5))


@pytest.mark.parametrize("norm", [F.batch_norm, F.instance_norm])
def test_training_updates_the_running_statistics(norm):
    assert_matches_eager(lambda *operands: norm(*operands, True, 0.3), torch.randn(4, 5, 3, 7), *vectors(5))


def test_a_module_in_training_follows_eager_over_several_calls():
    ours, theirs = nn.BatchNorm1d(6), nn.BatchNorm1d(6)
    compiled = firesteel.compile(ours, strict=True)
    for x in torch.randn(3, 9, 6):
        assert_same(compiled(x), theirs(x).detach())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("training", [False, True])
def test_gradients(training):
    def both_ways(grad, x, mean, variance, weight, bias):
        forward = aten._native_batch_norm_legit_functional(x, weight, bias, mean, variance, training, 0.1, 1e-5)
        statistics = (mean, variance, *forward[1:3])
        return forward, aten.native_batch_norm_backward(grad, x, weight, *statistics, training, 1e-5, [True] * 3)

    assert_matches_eager(both_ways, torch.randn(4, 5, 9), torch.randn(4, 5, 9), *vectors(5))
