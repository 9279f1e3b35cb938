import pytest
import torch
from support import assert_calls_match, assert_matches_eager
from tracing import node_kinds, traced

import firesteel


@pytest.fixture
def weight():
    return torch.nn.Parameter(torch.randn(4, 4))


def test_work_on_weights_alone_is_precomputed_even_without_a_rule(weight):
    def function(x):
        return x + torch.linalg.inv(weight * 2)

    assert node_kinds(function, torch.randn(4, 4), strict=True) == ["Precomputed", "Map"]
    assert_matches_eager(function, torch.randn(4, 4))


def test_weights_given_as_arguments_are_precomputed():
    arguments = torch.randn(4), torch.randn(4)
    assert node_kinds(lambda x, w: x + w.exp(), *arguments, weights=[1]) == ["Precomputed", "Map"]


def test_view_of_a_weight_is_read_in_place(weight):
    assert node_kinds(lambda x: x + weight.t()[0], torch.randn(4)) == ["Map"]


def test_creation_and_cheap_arithmetic_stay_maps():
    def function(x):
        return x + torch.arange(4) * 2 + torch.ones_like(x) * torch.tensor([0.5])

    assert set(node_kinds(function, torch.randn(4))) == {"Map"}
    assert len(traced(function, torch.randn(4)).inputs) == 1


def test_large_broadcast_of_a_weight_is_not_kept(weight):
    assert "Precomputed" not in node_kinds(lambda x: x + weight.expand(999, 4, 4).contiguous(), torch.randn(4))


def test_precomputed_value_is_copied_before_it_is_written_or_returned(weight):
    def function(x):
        doubled = weight * 2
        doubled[0] += x
        return doubled, weight.exp()

    x = torch.randn(4)
    compiled = assert_matches_eager(function, x)
    compiled(x)[1].zero_()
    assert_calls_match(compiled, function, x)


def test_buffer_that_is_written_later_is_not_precomputed():
    count = torch.zeros(3)

    def step(x):
        scale = count * 2
        count.add_(1)
        return x + scale

    assert "Precomputed" not in node_kinds(step, torch.zeros(3))
    compiled = firesteel.compile(step, strict=True)
    assert [compiled(torch.zeros(3))[0].item() for _ in range(3)] == [0, 2, 4]


def test_unused_values_and_recipes_are_dropped(weight):
    graph = traced(lambda x: (weight.exp(), x.sin(), x + 1)[2], torch.randn(4)).lower()
    assert [type(node).__name__ for node in graph.nodes] == ["Input", "Map"]
    assert graph.recipes == ()
