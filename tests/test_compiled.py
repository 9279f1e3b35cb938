"""The direct entry point."""

import collections
import copy
import gc
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_calls_match, assert_matches_eager, assert_same
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import firesteel
from firesteel.driver.interpreter import compile_settings
from firesteel.driver.recompilation import VARIANT_LIMIT

pytestmark = pytest.mark.filterwarnings("error::firesteel.FallbackWarning")
Pair = collections.namedtuple("Pair", "low high")


def wave(x):
    return x.sin() + 1


@firesteel.compile
def decorated(x):
    """A docstring."""
    return x.sin() + 1


def through_numpy(x):
    return torch.from_numpy(x.numpy() * 2)


def small_model():
    return nn.Sequential(nn.Linear(64, 96), nn.Dropout(0.0), nn.Tanh()).eval()


class Scaler(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor
        self.bias = nn.Parameter(torch.randn(8))

    @firesteel.compile(strict=True)
    def forward(self, x):
        return x * self.factor + self.bias


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


def test_decorator_keeps_the_name_and_docstring():
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "A docstring.")
    assert_calls_match(decorated, wave, torch.randn(8))


def test_examples_compile_at_once_and_stay_unchanged():
    x = torch.ones(8)
    compiled = firesteel.compile(lambda x: x.add_(1), (x,))
    assert compiled.report().variants == 1 and x.tolist() == [1] * 8
    compiled(x)
    assert compiled.report().variants == 1 and x.tolist() == [2] * 8


@pytest.mark.parametrize("arguments", [(3,), (wave, torch.ones(2))])
def test_wrong_kind_of_argument_is_refused(arguments):
    with pytest.raises(TypeError, match=r"not a (int|Tensor)"):
        firesteel.compile(*arguments)


def test_containers_keywords_and_plain_values_pass_through():
    def f(pair, *, extras, name):
        return {"name": name, "range": Pair(pair.low - extras["by"][0], pair.high * extras["by"][1])}

    compiled = firesteel.compile(f, strict=True)
    for name in ("a", "b", "a"):
        pair, extras = Pair(torch.randn(8), torch.randn(8)), {"by": [torch.randn(8), 2.5]}
        assert_same(compiled(pair, extras=extras, name=name), f(pair, extras=extras, name=name))
    assert compiled.report().variants == 2


def test_text_is_printed_once_for_each_variant(capsys):
    compiled = firesteel.compile(lambda x: print(x.dtype) or wave(x))
    for dtype in (torch.float32, torch.float64) * 2:
        compiled(torch.ones(8, dtype=dtype))
    assert capsys.readouterr().out == "torch.float32\ntorch.float64\n"


def test_steady_call_runs_no_python_frame():
    compiled, inputs = firesteel.compile(wave), [torch.randn(8), torch.randn(8).double()]
    for x in inputs:
        compiled(x)
    events = []
    sys.setprofile(lambda frame, event, _: events.append(frame.f_code.co_name) if event == "call" else None)
    try:
        for x in inputs:
            compiled(x)
    finally:
        sys.setprofile(None)
    assert events == []


@pytest.mark.parametrize(("dynamic", "variants"), [(None, 2), (True, 1), (False, 3)])
def test_dynamic_decides_when_a_size_becomes_symbolic(dynamic, variants):
    compiled = firesteel.compile(wave, dynamic=dynamic, strict=True)
    for size in (8, 9, 10, 8):
        assert_calls_match(compiled, wave, torch.randn(size))
    assert compiled.report().variants == variants


def test_changing_int_becomes_symbolic():
    def f(x, n):
        return x * n

    compiled = firesteel.compile(f, strict=True)
    for n in range(3, 9):
        assert_calls_match(compiled, f, torch.randn(8), n)
    assert compiled.report().variants == 2


def test_marked_axis_alone_is_symbolic_from_the_start():
    x = torch.randn(4, 8)
    torch._dynamo.mark_dynamic(x, 0)
    compiled = firesteel.compile(wave, (x,))
    assert_calls_match(compiled, wave, torch.randn(7, 8))
    assert compiled.report().variants == 1
    assert_calls_match(compiled, wave, torch.randn(7, 5))
    assert compiled.report().variants == 2


def test_past_the_limit_one_warning_names_the_argument_and_calls_run_eagerly():
    compiled, x = firesteel.compile(lambda x, label: (wave(x), label)), torch.randn(8)
    with pytest.warns(firesteel.FallbackWarning, match="argument 'label' keeps changing") as warned:
        for label in map(str, range(VARIANT_LIMIT + 3)):
            assert_same(compiled(x, label), (wave(x), label))
    compiled(x, "0")
    report = compiled.report()
    assert (len(warned), report.variants, report.eager_calls) == (1, VARIANT_LIMIT, 3)


def test_untraceable_program_gives_eagers_result_with_one_warning():
    compiled = firesteel.compile(through_numpy)
    with pytest.warns(firesteel.FallbackWarning, match="through_numpy runs in PyTorch.*numpy") as warned:
        for size in (3, 4, 5):
            assert_calls_match(compiled, through_numpy, torch.randn(size))
    report = compiled.report()
    assert (len(warned), len(report.fallbacks), report.eager_calls, report.variants) == (1, 1, 3, 0)


def test_warning_points_at_the_caller():
    with pytest.warns(firesteel.FallbackWarning) as warned:
        firesteel.compile(through_numpy)(torch.randn(3))
    assert warned[0].filename == __file__


def test_strict_refuses_an_untraceable_program_every_time():
    compiled = firesteel.compile(through_numpy, strict=True)
    for _ in range(2):
        with pytest.raises(firesteel.UnsupportedError, match="numpy"):
            compiled(torch.randn(3))


def test_other_device_runs_in_pytorch_and_the_cpu_still_compiles():
    compiled = firesteel.compile(wave)
    with pytest.warns(firesteel.FallbackWarning, match="meta"):
        assert compiled(torch.empty(8, device="meta")).is_meta
    assert_calls_match(compiled, wave, torch.randn(8))
    assert compiled.report().variants == 1


def test_operator_without_a_rule_is_reported_or_refused():
    def f(x):
        return torch.linalg.qr(x + 1).R * 2

    (fallback,) = assert_matches_eager(f, torch.randn(4, 4), strict=False).report().fallbacks
    assert "linalg_qr" in fallback
    with pytest.raises(firesteel.UnsupportedError, match="linalg_qr"):
        firesteel.compile(f, (torch.randn(4, 4),), strict=True)


def test_programs_own_error_reaches_the_caller_and_restores_the_interpreter():
    def f(x):
        raise KeyError("mine")

    limit = sys.getrecursionlimit()
    with pytest.raises(KeyError, match="mine"):
        firesteel.compile(f)(torch.randn(8))
    assert gc.isenabled() and sys.getrecursionlimit() == limit


@pytest.mark.parametrize("user_freezes", [False, True])
def test_a_large_compile_leaves_no_work_for_the_young_collections(user_freezes, request):
    if user_freezes:
        gc.freeze()
        request.addfinalizer(gc.unfreeze)
    elif gc.get_freeze_count():
        pytest.skip("this Python starts with frozen objects")
    with compile_settings():
        made = [[] for _ in range(50_000)]
    assert bool(gc.get_freeze_count()) == user_freezes and gc.isenabled()
    assert user_freezes or not any(x is made for young in (0, 1) for x in gc.get_objects(young))


def test_training_flag_and_default_dtype_select_variants():
    class Moody(nn.Module):
        def forward(self, x):
            return x + torch.ones(8) if self.training else -x

    model = Moody()
    compiled = firesteel.compile(model, strict=True)
    for training in (True, False, True):
        assert_calls_match(compiled, model.train(training), torch.randn(8))
    torch.set_default_dtype(torch.float64)
    try:
        assert_calls_match(compiled, model, torch.randn(8, dtype=torch.float32))
    finally:
        torch.set_default_dtype(torch.float32)
    assert compiled.report().variants == 3


def test_replaced_weights_are_freed_and_never_reach_the_limit(no_cycle_collector):
    model, x = small_model(), torch.randn(2, 64)
    compiled = firesteel.compile(model, (x,), strict=True)
    first = weakref.ref(model[0].weight)
    for _ in range(VARIANT_LIMIT + 1):
        model[0].weight = nn.Parameter(torch.randn(96, 64))
        assert_calls_match(compiled, model, x)
    assert first() is None


def test_refresh_takes_up_a_change_to_frozen_weights():
    model, x = small_model(), torch.randn(2, 64)
    compiled = assert_matches_eager(model, x, freeze=True)
    model[0].weight.data[5, 7] += 3
    compiled.refresh()
    assert_calls_match(compiled, model, x)


def test_compiled_function_is_inlined_into_another():
    inner, offset = firesteel.compile(wave, (torch.randn(8),)), torch.randn(8)
    outer = firesteel.compile(lambda x: inner(x) * inner(offset), strict=True)
    for _ in range(2):
        assert_calls_match(outer, lambda x: wave(x) * wave(offset), torch.randn(8))
        offset.add_(1)
    assert inner.report().variants == 1


def test_dispatch_mode_sees_the_operators():
    compiled, x = firesteel.compile(torch.mm), torch.randn(4, 4)
    compiled(x, x)
    with FlopCounterMode(display=False) as counter, pytest.warns(firesteel.FallbackWarning, match="DispatchMode"):
        compiled(x, x)
    assert_calls_match(compiled, torch.mm, x, x)
    assert (counter.get_total_flops(), compiled.report().eager_calls) == (128, 1)


def test_method_has_variants_for_each_instance():
    x, double, triple = torch.randn(8), Scaler(2), Scaler(3)
    for model in (double, triple, double, copy.deepcopy(triple)):
        assert_same(model(x), (x * model.factor + model.bias).detach())
    assert double.forward.report().variants == 1
    assert Scaler(4).forward(x).shape == x.shape


def test_methods_variants_go_with_the_instance(no_cycle_collector):
    model = Scaler(2)
    model(torch.randn(8))
    bias = weakref.ref(model.bias)
    del model
    assert bias() is None


def test_dropping_frees_everything_without_the_cycle_collector(no_cycle_collector):
    model, x = small_model(), torch.randn(2, 64)
    compiled = firesteel.compile(model, strict=True)
    compiled(x), compiled(torch.randn(3, 64))
    example = weakref.ref(x)
    del x
    assert example() is None
    watched = [weakref.ref(part) for part in (compiled, model, model[0].weight)]
    del compiled, model
    assert [reference() for reference in watched] == [None] * 3


def test_copies_compile_for_their_own_weights():
    x = torch.randn(2, 64)
    compiled = firesteel.compile(small_model(), (x,))
    for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        twin.__wrapped__[0].weight.data.neg_()
        assert_calls_match(twin, twin.__wrapped__, x)
    assert_calls_match(compiled, compiled.__wrapped__, x)
    assert copy.deepcopy(decorated) is decorated


@pytest.mark.parametrize("shared", [True, False])
def test_eight_threads_compile_and_call_at_once(shared):
    model, barrier = small_model(), threading.Barrier(8)
    compiled = firesteel.compile(model, strict=True)
    inputs = torch.randn(8, 20, 2, 64)

    def work(batches):
        mine = compiled if shared else firesteel.compile(model, strict=True)
        barrier.wait()
        return torch.stack([mine(x) for x in batches])

    with ThreadPoolExecutor(8) as pool:
        results = torch.stack(list(pool.map(work, inputs)))
    assert_same(results, model(inputs).detach())
    assert compiled.report().variants == int(shared)


def test_works_under_inference_mode():
    with torch.inference_mode():
        assert_matches_eager(small_model(), torch.randn(2, 64))


def test_report_counts_and_prints():
    report = assert_matches_eager(wave, torch.randn(8)).report()
    assert (report.kernels, report.variants, report.fallbacks) == (1, 1, ())
    assert report.compile_seconds == sum(report.stage_seconds.values()) > 0
    assert [line.split()[0] for line in str(report).splitlines()] == ["variants", "kernels", "compile", "fallbacks"]


def test_a_pickle_from_the_first_release_opens():
    stored = (
        b"cfiresteel.compiled\nCompiled\n(c__builtin__\ngetattr\n(ctorch._C\n_VariableFunctionsClass\nVrelu\ntR"
        b"ccopy_reg\n_reconstructor\n(cfiresteel.options\nOptions\nc__builtin__\nobject\nNtR(dVdynamic\nNsVstrict\n"
        b"I01\nsVfreeze\nI00\nsVtarget\nNsVwinograd\nI01\nsVsearch_space\nI0\nsVbackground\nI00\nsbtR."
    )
    fast = pickle.loads(stored)
    assert fast(torch.tensor([-1.0, 2.0])).tolist() == [0, 2] and fast.report().variants == 1
    module = pickle.loads(
        stored.replace(b"compiled\nCompiled", b"module\ncompile_module").replace(
            b"c__builtin__\ngetattr\n(ctorch._C\n_VariableFunctionsClass\nVrelu\ntR", b"ctorch.nn\nReLU\n(tR"
        )
    )
    assert isinstance(module, nn.Module) and module(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]
