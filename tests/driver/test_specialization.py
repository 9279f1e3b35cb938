import pytest
import torch

import firesteel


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
    assert others[0].startswith("argument 'x' has dtype float64, not float32 (test_specialization.py:18, in ")
    assert others[1].startswith("the call has 1 positional arguments and the keywords ['mode'], where ")
    assert others[2] == "Scaled.training is True, not False (test_specialization.py:9, in Scaled.forward)"


def test_a_report_with_nothing_compiled_says_why():
    fast = firesteel.compile(lambda x: torch.from_numpy(x.numpy()))
    assert "Nothing has been compiled: it has not been called" in repr(fast.report())
    with pytest.warns(firesteel.FallbackWarning):
        fast(torch.ones(2))
    assert fast.report().notes[0].startswith("Nothing has been compiled: the program converts a tensor to NumPy")
