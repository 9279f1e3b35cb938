import collections
import gc
import subprocess
import sys
import weakref

import pytest
import torch
from support import assert_matches_eager
from torch import nn
from tracing import traced

from firesteel.capture.replay import replay
from firesteel.ir.printing import graph_text
from firesteel.ir.signature import Plain, Tensor

Pair = collections.namedtuple("Pair", "left right")


def test_containers_keep_their_types():
    def function(pair, table):
        return Pair(pair.right + 1, [table["a"], None]), collections.OrderedDict(top=pair.left.max(0))

    assert_matches_eager(function, Pair(torch.randn(3), torch.randn(2)), {"a": torch.randn(1), "b": "text"})


def test_tensor_passed_twice_is_one_input():
    x = torch.randn(3)
    signature = traced(lambda a, b: a is b, x, x).signature
    assert (signature.args, signature.result) == ((Tensor(0), Tensor(0)), Plain(True))


def test_tracing_leaves_every_object_as_it_was():
    class Everything(nn.Module):
        calls = 0

        def forward(self, x, log, table):
            Everything.calls += 1
            self.total, self.new = self.total + x, x
            del self.doomed
            log.append(table.pop("first"))
            table["last"] = self.norm(x.add_(1))
            self.recent.append(x)

    module, x, log, table = Everything(), torch.ones(4, 3), [0], {"first": 1, "second": 2}
    module.doomed, module.total, module.norm = 1, x * 2, nn.BatchNorm1d(3)
    module.recent = collections.deque([1, 2], maxlen=2)
    before = list(vars(module).items())
    traced(module, x, log, table)
    assert [(name, id(value)) for name, value in vars(module).items()] == [(name, id(value)) for name, value in before]
    assert (Everything.calls, log, list(table), list(module.recent)) == (0, [0], ["first", "second"], [1, 2])
    assert x.eq(1).all() and x._version == 0 and module.norm.running_mean.eq(0).all()


def test_fingerprint_tells_programs_apart_but_not_their_data():
    functions = [lambda x: x + 1, lambda x: x + 1.0, lambda x: x + 2, lambda x: x - 1, lambda x: (x + 1).t()]
    prints = [traced(function, torch.ones(2, 2, dtype=torch.int64)).fingerprint for function in functions]
    assert len(set(prints)) == len(functions)
    assert traced(lambda y: y + 1, torch.zeros(2, 2, dtype=torch.int64)).fingerprint == prints[0]
    assert traced(functions[0], torch.ones(2, 3, dtype=torch.int64)).fingerprint != prints[0]


@pytest.mark.parametrize("symbolic", [False, True])
def test_record_replays_into_the_same_graph(symbolic):
    layer = nn.Linear(3, 3)

    def function(x):
        x[0] = torch.linalg.eigvalsh(x.t() @ x)
        return layer(x).half() * x.max().item() if x.sum() > 0 else x, torch.rand_like(x)

    first = traced(function, torch.rand(5, 3), symbolic=symbolic)
    again = replay(first.record, first.signature, [torch.empty(0)] * len(first.inputs))
    assert (again.fingerprint, again.signature, again.fallbacks) == (
        first.fingerprint,
        first.signature,
        first.fallbacks,
    )
    assert graph_text(again.lower()) == graph_text(first.lower())


def test_autocast_casts_as_in_eager():
    layer = nn.Linear(8, 8)

    def function(x):
        y = layer(x)
        return y, torch.einsum("ij,kj->ik", x, x), y + x, nn.functional.mse_loss(y, x)

    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert_matches_eager(function, torch.randn(4, 8), rtol=0.02, atol=0.02)


def test_tracing_works_under_inference_mode():
    layer = nn.Linear(3, 3)
    with torch.inference_mode():
        assert_matches_eager(lambda x: (x @ layer.weight.t()).unsqueeze_(0), torch.randn(2, 3))


def test_example_is_freed_with_the_capture():
    x = torch.randn(4, 3)
    example = weakref.ref(x)
    gc.disable()
    try:
        lower = traced(lambda x: torch.linalg.qr(x.flatten().reshape(4, 3)).R.relu_() * x[0, 0].item(), x).lower
        del x
        assert example() is None and lower().nodes
    finally:
        gc.enable()


def test_tracing_imports_neither_dynamo_nor_sympy():
    script = """
import sys, torch
from firesteel.capture.trace import capture
layer = torch.nn.TransformerEncoderLayer(8, 2, 16).eval()
def function(x):
    y = layer(x) * x.shape[0] ** -0.5 * x.sum().item() ** 2
    return y if y.sum() > 0 else torch.rand_like(y)
capture(function, (torch.randn(5, 3, 8),), {}, symbolic=lambda *_: True).lower()
print(sorted({"sympy", "torch._dynamo"} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
