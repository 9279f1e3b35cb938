import pytest
import torch
from support import assert_calls_match, assert_matches_eager
from tracing import traced

import firesteel
from firesteel.capture.result import Untraceable
from firesteel.errors import UnsupportedError

notes = []
library = torch.library.Library("capture_tests", "DEF")
library.define("note(Tensor x) -> ()")
library.impl("note", lambda x: notes.append(x.sum().item()), "CPU")
library.define("bump(Tensor(a!) x) -> Tensor")
library.impl("bump", lambda x: x.add_(1) * 2, "CPU")
library.impl("bump", torch.empty_like, "Meta")
custom = torch.ops.capture_tests


def factor(x):
    return torch.linalg.qr(x.sin()).R + 1


def test_operator_without_a_rule_is_listed_with_its_line():
    (fallback,) = traced(factor, torch.randn(4, 3)).fallbacks
    line = factor.__code__.co_firstlineno + 1
    assert str(fallback) == f"aten.linalg_qr (test_fallback.py:{line}, in factor)"


def test_strict_refuses_an_operator_without_a_rule():
    with pytest.raises(UnsupportedError, match=r"aten.linalg_qr \(test_fallback.py:\d+, in factor\) has no kernel"):
        traced(factor, torch.randn(4, 3), strict=True)


@pytest.mark.parametrize(
    "function",
    [
        factor,
        lambda x: torch.view_as_real(torch.view_as_complex(x + 1).conj() * 2j).sum(-1),
        lambda x: torch.fft.rfft(x).abs(),
        lambda x: custom.bump(x[1]) + x,
        lambda x: torch.nn.functional.dropout(x, 0.5) + torch.rand_like(x) + torch.randn(2),
        lambda x: (torch.rand(3), x.normal_())[1],
        lambda x: x + 1 if torch.allclose(x, x * 2) else x - 1,
    ],
)
def test_calls_to_pytorch_match_eager(function):
    x = torch.randn(4, 2)
    assert_calls_match(assert_matches_eager(function, x, strict=False), function, x)


def test_tracing_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    traced(lambda x: x + torch.rand(3), torch.zeros(3))
    assert torch.equal(torch.get_rng_state(), before)


def test_effects_happen_once_a_call_and_in_order():
    def function(x):
        custom.note(x)
        custom.note(x.add_(1))

    notes.clear()
    firesteel.compile(function)(torch.zeros(2))
    assert notes == [0, 2]


def test_shape_error_is_eagers_and_names_the_line():
    with pytest.raises(RuntimeError, match="cannot be multiplied") as caught:
        traced(lambda x: x @ x, torch.randn(2, 3))
    assert "test_fallback.py" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.nonzero(), "depends on the data"),
        (lambda x: x[x > 0], "depends on the data"),
        (lambda x: torch.where(x > 0), "depends on the data"),
        (lambda x: x.unique(), "depends on the data"),
        (lambda x: x.to_sparse(), "dense tensor"),
        (lambda x: x.to("meta"), "device meta"),
        (lambda x: (torch.manual_seed(5), x + torch.rand(2))[1], "random generator"),
        (lambda x: torch.rand(2, generator=torch.Generator()), "Generator"),
        (lambda x: (custom.note(x), bool(x.sum() > 0)), "has an effect"),
        (lambda x: (x.view(torch.uint8), x.add_(1)), "shared with a view"),
    ],
)
def test_what_no_graph_can_hold_is_refused(function, reason):
    with pytest.raises(Untraceable, match=reason):
        traced(function, torch.randn(4, 2))
