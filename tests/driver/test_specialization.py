from argparse import Namespace

import pytest
import torch
from support import assert_same

import firesteel
from firesteel.driver import recompilation


class Scaled(torch.nn.Module):
    def forward(self, x, mode="plain"):
        return x * 2 if self.training or x.sum() > 0 else x + 1


def test_the_report_says_why_each_further_variant_was_compiled():
    model, x = Scaled().eval(), torch.ones(4)
    fast = firesteel.compile(model)
    fast(x)
    assert fast.report().recompiles == ()
    fast(-x)
    fast(x.double())
    fast(x, mode="other")
    model.train()
    fast(x)
    branch, *others = fast.report().recompiles
    assert "a branch on a tensor's value" in branch and branch in repr(fast.report())
    assert others[0].startswith("argument 'x' has dtype float64, not float32 (test_specialization.py:22, in ")
    assert others[1].startswith("the call has 1 positional arguments and the keywords ['mode'], where ")
    assert others[2] == "Scaled.training is True, not False (test_specialization.py:13, in Scaled.forward)"


def test_a_report_with_nothing_compiled_says_why():
    fast = firesteel.compile(lambda x: torch.from_numpy(x.numpy()))
    assert "Nothing has been compiled: it has not been called" in repr(fast.report())
    with pytest.warns(firesteel.FallbackWarning):
        fast(torch.ones(2))
    assert fast.report().notes[0].startswith("Nothing has been compiled: the program converts a tensor to NumPy")


def test_a_new_size_that_equals_a_changing_one_is_symbolic_at_once():
    def extend(x, state):
        state.rows = x if state.rows is None else torch.cat([state.rows, x])
        return state.rows.sum(0)

    fast, ours, eagers = firesteel.compile(extend, strict=True), Namespace(rows=None), Namespace(rows=None)
    for rows in (4, 1, 1, 1):  # the width equals the first length by chance
        x = torch.randn(rows, 4)
        torch.testing.assert_close(fast(x, ours), extend(x, eagers))
    assert fast.report().variants == 2


def test_a_stride_that_has_changed_is_symbolic():
    def look(state):
        return state.x * 2, state.x.stride(0), state.x.is_contiguous()

    fast = firesteel.compile(look, strict=True)
    for width in (6, 7, 30, 11, 4):
        state = Namespace(x=torch.randn(2, 3, width)[..., :4])
        assert_same(fast(state), look(state))
    assert fast.report().variants == 3  # the last is contiguous


def test_the_limit_counts_each_form_of_call_and_all_together(monkeypatch):
    monkeypatch.setattr(recompilation, "VARIANT_LIMIT", 2)
    monkeypatch.setattr(recompilation, "OVERALL_LIMIT", 4)
    fast = firesteel.compile(lambda x, label: (x + 1, label), strict=True)
    for shape, limit in (((3, 3), 2), ((1, 3), 4)):
        fast(torch.ones(shape), "a")
        fast(torch.ones(shape), "b")
        with pytest.raises(firesteel.UnsupportedError, match=f"limit of {limit} variants"):
            fast(torch.ones(shape), "c")
    with pytest.raises(firesteel.UnsupportedError, match="limit of 4 variants"):
        fast(torch.ones(3, 1), "a")
