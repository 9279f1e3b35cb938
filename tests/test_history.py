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
    assert others == [
        "the dtype of argument 'x' is float64, and was float32",
        "the value of argument 'mode' is 'other', and was absent",
        "a module's 'training' is True, and was False",
    ]
