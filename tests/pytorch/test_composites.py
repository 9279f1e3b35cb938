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


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="eager does not use oneDNN")
@pytest.mark.parametrize("options", [{}, {"bias": False, "bidirectional": True, "num_layers": 2, "batch_first": True}])
@pytest.mark.parametrize("used", [slice(0, 1), slice(2, 3), slice(0, 3)])
def test_an_lstm_and_its_gradients(options, used):
    lstm, x = torch.nn.LSTM(4, 6, **options), torch.randn(5, 5, 4, requires_grad=True)
    state = [torch.randn(4 if options else 1, 5, 6, requires_grad=True) for _ in range(2)]

    def both_passes():
        output, (hidden, cell) = lstm(x, state)
        loss = sum(y.sin().sum() for y in (output, hidden, cell)[used])
        return output, hidden, cell, torch.autograd.grad(loss, [x, *state, *lstm.parameters()])

    with InParts() as mode:
        got = both_passes()
    assert mode.opened >= 2
    assert_same(got, both_passes())
