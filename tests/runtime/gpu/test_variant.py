"""The guards and steps of a GPU's variant, with its kernels in Triton's interpreter."""

import subprocess
import sys
import types
from collections import namedtuple

import pytest
import torch
from support import assert_calls_match, assert_same
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import firesteel
from firesteel.driver import host
from firesteel.errors import FallbackWarning, UnsupportedError
from firesteel.ir.target import TF32_CONV, TF32_MATMUL
from firesteel.runtime.gpu.settings import settings_as_features

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("error::firesteel.errors.FallbackWarning")
Pair = namedtuple("Pair", "first second")


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("FIRESTEEL_TARGET", "cuda")


@pytest.fixture
def precision():
    """Puts the TF32 settings back."""
    yield
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = False, True
    torch.backends.cuda.matmul.fp32_precision = torch.backends.fp32_precision = "none"


def double(x):
    return x * 2


def add_into(total, x):
    return total.add_(x)


def layers():
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU()).eval()
    model[1].running_mean.normal_()
    return model


def assert_variants(program, calls, count, **options):
    fast = firesteel.compile(program, **{"strict": True, "dynamic": False} | options)
    for args in (*calls, *calls):
        assert_calls_match(fast, program, *args)
    assert fast.report().variants == count


def test_each_form_of_a_tensor_has_its_variant():
    x = torch.randn(4, 4)
    forms = [x, x.t(), x.double(), x[:3], x[None], x[:1].expand(4, 4), torch.randn(17)[1:].view(4, 4), nn.Parameter(x)]
    assert_variants(double, [(form,) for form in forms], 6)


def test_a_stride_along_a_size_of_one_is_not_compared():
    assert_variants(double, [(torch.randn(1, 4),), (torch.randn(4, 1).t(),)], 1)


def test_plain_values_are_compared_by_type_and_bits():
    x = torch.ones(4)
    assert_variants(lambda x, k: 1 / (x * k), [(x, k) for k in (0.0, -0.0, 0, False, float("nan"))], 4)


def test_containers_and_their_keys_are_compared():
    def program(items):
        a, b = items.values() if isinstance(items, dict) else items
        return {"pair": Pair(a - b, [b, None]), 3: type(items).__name__}

    a, b = torch.randn(4), torch.randn(4)
    forms = [(a, b), [a, b], Pair(a, b), {"a": a, "b": b}, {"b": a, "a": b}]
    assert_variants(program, [(form,) for form in forms], 5)


def test_keywords_are_compared():
    fast, a, b = firesteel.compile(lambda a, b: a - b), torch.randn(4), torch.randn(4)
    assert_same([fast(a, b), fast(a=a, b=b), fast(b=a, a=b), fast(a, b=b)], [a - b, a - b, b - a, a - b])


def test_whether_two_arguments_are_one_is_compared():
    a, b = torch.randn(4), torch.randn(4)
    assert_variants(lambda a, b: a + 1 if a is b else a - b, [(a, b), (a, a)], 2)


def test_overlap_with_a_written_argument_is_compared():
    def program(total, x):
        total.mul_(2)
        return x + 1

    x = torch.randn(24)
    assert_variants(program, [(x[:8], x[8:16]), (x[:8], x[4:12]), (x[:8], x[1:9]), (x[3:11], x[4:12])], 3)


def test_symbolic_sizes_and_their_conditions():
    def program(x, count):
        return (x.sum(1) + count if x.shape[0] > 4 else x * count), x.shape[0] // 2 + count % 3

    calls = [(torch.randn(rows, columns), rows + 20) for rows, columns in ((5, 7), (9, 33), (3, 7), (2, 6))]
    assert_variants(program, calls, 2, dynamic=True)


def test_sizes_that_were_equal_must_be_equal():
    calls = [(torch.randn(a), torch.randn(b)) for a, b in ((5, 5), (6, 6), (5, 1))]
    assert_variants(torch.add, calls, 2, dynamic=True)


def test_an_empty_tensor_launches_nothing():
    assert_variants(lambda x: (x * 2, x.sum(0)), [(torch.randn(0, 3),)], 1)


def test_a_negative_view_is_not_taken_for_its_memory():
    fast, x = firesteel.compile(double), torch.randn(4)
    fast(x)
    with pytest.warns(FallbackWarning):
        assert_same(fast(torch._neg_view(x)), -2 * x)


def test_a_tensor_that_has_lost_its_memory_is_not_read():
    fast, x = firesteel.compile(double), torch.randn(64)
    fast(x)
    x.untyped_storage().resize_(16)
    assert fast._variants[0].variant.matcher.match((x,), {}) is None


def test_an_argument_that_requires_grad_gets_its_gradient():
    fast, x = firesteel.compile(double, strict=True), torch.randn(4, requires_grad=True)
    fast(x.detach())
    fast(x).sum().backward()
    assert x.grad.tolist() == [2] * 4 and fast.report().variants == 1


def test_python_state_is_guarded_and_written():
    state = types.SimpleNamespace(scale=2.0, total=torch.zeros(4), log=[], negate=False)

    def program(x):
        state.total = state.total + x * state.scale
        state.scale += 1
        state.log.append(len(state.log))
        return -state.total if state.negate else state.total

    fast = firesteel.compile(program, strict=True)
    assert [fast(torch.ones(4))[0].item() for state.negate in (False, False, True, False)] == [2, 5, -9, 14]
    assert (state.scale, state.log, fast.report().variants) == (6, [0, 1, 2, 3], 2)


def test_a_dispatch_mode_sees_each_operator():
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(str(operator))
            return operator(*args, **kwargs or {})

    fast, x, seen = firesteel.compile(double), torch.randn(4), []
    fast(x)
    with pytest.warns(FallbackWarning, match="TorchDispatchMode"), Seen():
        fast(x)
    assert seen == ["aten.mul.Tensor"]


def test_dynamo_does_not_trace_into_a_variant(compile_with_backend):
    inner = firesteel.compile(double)
    inner(torch.randn(8))
    outer = compile_with_backend(lambda x: inner(x + 1) - 1)
    for size in (8, 8, 9):
        assert_calls_match(outer, lambda x: double(x + 1) - 1, torch.randn(size))


def test_autocast_and_the_training_flag_are_compared():
    model, x = layers(), torch.randn(4, 16)
    fast = firesteel.compile(model, strict=True)
    fast(x)
    with torch.autocast("cpu", torch.float16):
        assert_calls_match(fast, model, x, rtol=1e-2, atol=1e-2)
    assert_calls_match(fast, model.train(), x)
    assert fast.report().variants == 3


@torch.no_grad()
def test_changed_and_replaced_weights_are_seen(compile_with):
    model, x = layers(), torch.randn(4, 16)
    fast = compile_with(model, strict=True)
    changes = [
        lambda: None,
        lambda: model[0].weight[1, 1].add_(5),
        lambda: model[1].running_var[5].add_(5),
        lambda: model[1].weight.data.neg_(),
        lambda: setattr(model[1].bias, "data", torch.randn(32)),
        lambda: setattr(model[0].weight, "data", model[0].weight.data.view(16, 32).t()),
        lambda: setattr(model[0], "weight", nn.Parameter(torch.randn(32, 16))),
    ]
    for change in changes:
        change()
        assert_same(fast(x), model(x))


@torch.no_grad()
def test_sparse_writes_that_move_no_version_are_seen(compile_with):
    model, x = layers(), torch.randn(4, 16)
    fast, view, negate = (
        compile_with(model, strict=True),
        model[1].running_var.numpy(),
        firesteel.compile(lambda x: x.neg_()),
    )
    changes = [
        lambda: None,
        lambda: model[1].weight.data[5].add_(5),
        lambda: view[7:8].fill(9),
        lambda: negate(model[1].weight.data[5:6]),
    ]
    for change in changes * 2:
        change()
        assert_same(fast(x), model(x))


@torch.no_grad()
def test_frozen_weights_are_read_again_on_request():
    model, x = layers(), torch.randn(4, 16)
    fast = firesteel.compile(model, freeze=True)
    before = fast(x)
    model[1].running_var.add_(5)
    assert_same(fast(x), before)
    fast.refresh()
    assert_same(fast(x), model(x))


def test_a_write_moves_the_version_and_spares_inference_tensors():
    fast, total, x = firesteel.compile(add_into), torch.zeros(4), torch.ones(4)
    assert fast(total, x) is total and total._version > 0
    with torch.inference_mode():
        fast(total := torch.zeros(4), x)
    with pytest.raises(RuntimeError, match="inference tensor outside InferenceMode"):
        fast(total, x)
    assert_same(total, x)


def test_a_write_leaves_a_lazy_clone_alone():
    fast, total = firesteel.compile(add_into), torch.zeros(4)
    fast(torch.zeros(4), torch.ones(4))
    assert_same([fast(torch._lazy_clone(total), torch.ones(4)), total], [torch.ones(4), torch.zeros(4)])


def test_pytorch_runs_an_operator_between_kernels():
    def program(x):
        values, vectors = torch.linalg.eigh(x + x.t())
        return values * 2 + vectors.abs().sum(), values.sum().item()

    fast = firesteel.compile(program)
    for _ in range(2):
        assert_calls_match(fast, program, torch.randn(5, 5))
    assert len(fast.report().fallbacks) == 1 and not fast.report().eager_calls


def test_a_branch_that_misses_puts_its_random_numbers_back():
    def program(x):
        y = x + torch.rand(4)
        return y + 1 if y.sum() > 0 else y - 1

    assert_variants(program, [(torch.ones(4),), (-torch.ones(4),)], 2, strict=False)


def test_a_failed_check_keeps_earlier_writes_to_a_misaligned_argument():
    def program(total, at):
        return total.add_(1)[at]

    fast, total = firesteel.compile(program), torch.zeros(5)[1:]
    with pytest.raises(IndexError, match="7"):
        fast(total, torch.tensor([7]))
    assert total.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("setting", "features"),
    [
        ("torch.backends.cuda.matmul.allow_tf32 = True", (TF32_MATMUL, TF32_CONV)),
        ("torch.set_float32_matmul_precision('high')", (TF32_MATMUL, TF32_CONV)),
        ("torch.backends.cuda.matmul.fp32_precision = 'tf32'", (TF32_MATMUL, TF32_CONV)),
        ("torch.backends.cudnn.allow_tf32 = False", ()),
        ("torch.backends.cudnn.conv.fp32_precision = 'ieee'", ()),
    ],
)
def test_tf32_follows_pytorchs_settings(precision, setting, features):
    fast, x = firesteel.compile(double), torch.randn(4)
    fast(x)
    exec(setting)
    fast(x)
    assert settings_as_features() == features and fast.report().variants == 2
    assert "tf32" in fast.report().recompiles[0]


def test_the_interpreter_rounds_to_the_nearest_bfloat16():
    x = torch.cat([torch.randn(500), torch.tensor([1.00390625, 1.01171875, 3.4e38, 1e-40, float("nan")])])
    assert_same(firesteel.compile(lambda x: x.bfloat16(), strict=True)(x), x.bfloat16(), rtol=0, atol=0)


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(UnsupportedError, match=r"(?s)these are on the CPU.*TRITON_INTERPRET=1"):
        firesteel.compile(double)(torch.randn(4))


@pytest.mark.parametrize(("version", "cause"), [(None, "it is not installed"), ("3.5.1", "this is Triton 3.5.1")])
def test_a_missing_or_old_triton_names_the_extra(monkeypatch, version, cause):
    monkeypatch.setattr(host, "_triton_version", lambda: version)
    with pytest.raises(UnsupportedError, match=rf"(?s)Triton 3\.6 or later, and {cause}.*firesteel\[cuda\]"):
        firesteel.compile(double)(torch.randn(4))


def test_nothing_needs_llvm(tmp_path, monkeypatch):
    (tmp_path / "llvmlite.py").write_text("raise ImportError('there is no llvmlite')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / "cache"))
    script = "import firesteel, torch; print(firesteel.compile(torch.neg, strict=True)(torch.ones(2)).tolist())"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=600)
    assert done.stdout == "[-1.0, -1.0]\n", done.stderr
