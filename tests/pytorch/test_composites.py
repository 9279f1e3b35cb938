"""The parts of an operator, compiled, against the operator itself."""

import pytest
import torch
from support import assert_calls_match, assert_same
from torch.utils._python_dispatch import TorchDispatchMode

import firesteel
from firesteel.pytorch.composites import parts_of

aten = torch.ops.aten


def tensors(dtype=torch.float32):
    return [(torch.rand(shape) + 0.1).to(dtype) for shape in [(3, 5), (), (40,)]]


class InParts(TorchDispatchMode):
    opened = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        parts = parts_of(func)
        self.opened += parts is not None
        return (parts or func)(*args, **(kwargs or {}))


def test_operators_on_lists():
    def program(a, b):
        torch._foreach_addcdiv_(a, b, b, [1.5, -2, 3])
        return a, torch._foreach_norm(a, 2)

    a, b = tensors(), tensors()
    want = program([x.clone() for x in a], b)
    with InParts() as mode:
        got = program(a, b)
    assert mode.opened == 2
    assert_same(got, want)


ADAM = {"beta1": 0.8, "beta2": 0.9, "eps": 1e-3}
SGD = {"dampening": 0.2, "nesterov": False, "is_first_step": False, "momentum": 0.9}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "lists", "settings"),
    [
        ("adam", "xxxx-s", ADAM | {"amsgrad": False}),
        ("adamw", "xxxxxs", ADAM | {"amsgrad": True, "maximize": True}),
        ("adagrad", "xxxs", {"lr_decay": 0.1, "eps": 1e-3}),
        ("sgd", "xxx", SGD),
        ("sgd", "xxx", SGD | {"nesterov": True, "is_first_step": True}),
        ("sgd", "xx-", SGD | {"momentum": 0.0}),
    ],
)
def test_fused_optimizers(name, lists, settings, dtype):
    overload = getattr(aten, f"_fused_{name}_").default
    parts, settings = parts_of(overload), {"lr": 0.1, "weight_decay": 0.3, "maximize": False} | settings
    given = [{"x": tensors(dtype), "-": [], "s": [torch.tensor(n + 1.0) for n in range(3)]}[kind] for kind in lists]
    compiled = firesteel.compile(lambda *lists: parts(*lists, **settings), strict=True)
    assert_calls_match(compiled, lambda *lists: overload(*lists, **settings), *given)
