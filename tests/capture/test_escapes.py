import contextlib
import copy

import pytest
import torch
from support import assert_matches_eager
from tracing import traced

from firesteel.capture.result import Untraceable

weight = torch.randn(100)


def swallows_the_refusal(x):
    with contextlib.suppress(Exception):
        x.numpy()
    return x + 1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.numpy(), "NumPy"),
        (lambda x: x + float(weight.numpy()[0]), "NumPy"),
        (lambda x: weight.tolist(), "tolist"),
        (lambda x: f"{x[0]:.2f}", "prints a tensor"),
        (print, "prints a tensor"),
        (lambda x: x.data_ptr(), "memory of a tensor"),
        (lambda x: setattr(x, "data", x + 1), "`data`"),
        (lambda x: x.requires_grad_().register_hook(print), "register_hook"),
        (lambda x: copy.deepcopy(x.requires_grad_()), "deep copy"),
        (swallows_the_refusal, r"NumPy \(test_escapes.py"),
    ],
)
def test_escape_from_the_dispatcher_is_refused(function, reason):
    with pytest.raises(Untraceable, match=reason):
        traced(function, torch.randn(3))


def test_deep_copy_owns_its_memory():
    assert_matches_eager(lambda x: copy.deepcopy(x).add_(1), torch.randn(3))


def test_constant_becomes_a_plain_list():
    assert_matches_eager(lambda x: x.split((torch.arange(2) + 1).tolist()), torch.randn(3))


def test_vmap_is_traced_through():
    assert_matches_eager(torch.vmap(lambda row: row.dot(row)), torch.randn(4, 3))


def test_profiler_labels_are_harmless():
    def function(x):
        with torch.profiler.record_function("part"):
            return x + 1

    assert_matches_eager(function, torch.randn(3))
