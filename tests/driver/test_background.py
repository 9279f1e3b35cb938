import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import patch

import psutil
import pytest
import torch
from support import assert_calls_match, assert_same
from torch import nn

import firesteel
from firesteel.build.workers import Limits, Pool, shared_pool
from firesteel.driver import exclusion, pipeline
from firesteel.driver.throttle import Throttle


def report_of(fast):
    return fast.report() if hasattr(fast, "report") else firesteel.backend_report()


def join_builds():
    for thread in threading.enumerate():
        if thread.name == "firesteel-background":
            thread.join()


def small_model():
    return nn.Sequential(nn.Linear(64, 96), nn.BatchNorm1d(96), nn.GELU()).eval()


@pytest.fixture
def release(monkeypatch):
    """Builds stop before they prepare the weights, until this is called."""
    go, prepare = threading.Event(), pipeline._are_as_traced

    def release():
        go.set()
        join_builds()

    monkeypatch.setattr(pipeline, "_are_as_traced", lambda *args: go.wait() and prepare(*args))
    yield release
    release()


def test_calls_run_in_pytorch_until_the_code_is_ready(compile_with, release):
    settings = sys.getswitchinterval(), sys.getrecursionlimit(), gc.get_threshold()
    model, x = small_model(), torch.randn(2, 64)
    fast = compile_with(model, background=True, strict=True)
    for _ in range(3):
        assert_calls_match(fast, model, x)
    assert (report_of(fast).eager_calls, report_of(fast).variants) == (3, 0)
    release()
    assert_calls_match(fast, model, x)
    assert (report_of(fast).eager_calls, report_of(fast).variants) == (3, 1)
    assert (sys.getswitchinterval(), sys.getrecursionlimit(), gc.get_threshold()) == settings


@pytest.mark.parametrize("change", [lambda model: model[0].weight.data.mul_(2), nn.Module.double, nn.Module.train])
@pytest.mark.parametrize("prepared", [False, True])
def test_a_change_during_the_build_is_noticed(release, change, prepared):
    model, x = small_model(), torch.randn(4, 64)
    fast = firesteel.compile(model, (x,), background=True)
    if prepared:
        release()
    change(model)
    release()
    for _ in range(2):
        assert_calls_match(fast, model, x.to(model[0].weight.dtype))
        fast.wait()


def test_refresh_during_the_build_reaches_frozen_weights():
    model, x = small_model(), torch.randn(2, 64)
    fast = firesteel.compile(model, (x,), background=True, freeze=True)
    join_builds()
    model[0].weight.data[5, 7] += 3
    fast.refresh()
    assert_calls_match(fast, model, x)
    assert fast.report().eager_calls == 0


def test_writes_and_draws_happen_once_and_autocast_is_that_of_the_call():
    def program(x):
        return x.add_(1) @ x + torch.rand(1)

    fast = firesteel.compile(program, background=True)
    with torch.autocast("cpu"):
        for _ in range(2):
            assert_calls_match(fast, program, torch.eye(4))
            fast.wait()
    assert fast.report().eager_calls == 1


def test_results_require_grad_before_or_after_the_switch():
    fast = firesteel.compile(small_model(), background=True)
    for _ in range(2):
        assert fast(torch.randn(2, 64)).requires_grad and torch.is_grad_enabled()
        fast.wait()


def test_training_gives_eagers_gradients_before_and_after_the_switch(compile_with_backend):
    model, x = nn.Linear(8, 4), torch.randn(3, 8)
    fast = compile_with_backend(model, background=True)
    for _ in range(2):
        assert_same(*(torch.autograd.grad(f(x).square().sum(), list(model.parameters())) for f in (fast, model)))
        join_builds()
    assert (firesteel.backend_report().variants, firesteel.backend_report().eager_calls) == (2, 2)


@pytest.mark.filterwarnings("error::firesteel.FallbackWarning")
@pytest.mark.parametrize("strict", [False, True])
def test_an_error_of_the_build_surfaces_once_at_a_later_call(compile_with, monkeypatch, strict):
    def fail(*args):
        raise firesteel.BuildError("no luck")

    monkeypatch.setattr(pipeline, "_are_as_traced", fail)
    model, x = small_model(), torch.randn(2, 64)
    fast = compile_with(model, background=True, strict=strict)
    assert_calls_match(fast, model, x)
    join_builds()
    expected = pytest.raises(firesteel.BuildError) if strict else pytest.warns(firesteel.FallbackWarning, match="luck")
    with expected:
        assert_calls_match(fast, model, x)
    assert_calls_match(fast, model, x)
    join_builds()


def test_tracing_never_overlaps_an_eager_call():
    running, overlaps, pause = [], [], threading.Event()

    class Spy:
        def __init__(self, x):
            self.x = x

        def __del__(self):  # which a trace neither follows nor undoes
            running.append(type(self.x))
            pause.wait(0.005)
            overlaps.append(len(set(running)) > 1)
            running.remove(type(self.x))

    def program(x):
        Spy(x)
        return x.sin()

    def work(size):
        while fast.report().variants < 3:
            assert_calls_match(fast, torch.sin, torch.randn(size))

    fast = firesteel.compile(program, background=True, dynamic=False)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, (3, 4, 5)))
    assert overlaps and not any(overlaps)


def test_dropping_the_program_frees_it_and_its_example(release):
    model, x = small_model(), torch.randn(2, 64)
    fast = firesteel.compile(model, (x,), background=True)
    example, program, weight = weakref.ref(x), weakref.ref(fast), weakref.ref(model[0].weight)
    del x, fast, model
    assert example() is None and program() is None
    release()
    assert weight() is None


def test_exiting_during_a_build_is_quiet():
    script = (
        "import torch, firesteel\n"
        "fast = firesteel.compile(torch.nn.Conv2d(32, 32, 3), background=True)\n"
        "fast(torch.randn(1, 32, 19, 23))\n"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_build_pauses_while_a_call_runs_and_not_while_it_is_waited_for():
    urgent, progress = [], []

    def work():
        with Throttle(lambda: bool(urgent)) as throttle:
            throttle.enlist()
            while "done" not in urgent:
                progress[:] = [is_running()]

    def is_running():
        return True

    pauses = threading.Semaphore(0)
    with patch.object(shared_pool(), "paused", lambda but: pauses.release() or nullcontext()):
        (thread := threading.Thread(target=work)).start()
        assert not pauses.acquire(timeout=0.1)
        with exclusion.python_call():
            assert pauses.acquire(timeout=60) and pauses.acquire(timeout=60)
            urgent.append("waited for")
            while pauses.acquire(timeout=0.2):
                pass
        urgent.append("done")
        thread.join()
    assert progress


def test_paused_workers_are_stopped_and_then_go_on():
    pool = Pool(Limits(workers=1, idle_seconds=60))
    pool.start(1)
    workers = [psutil.Process(pid) for pid in pool.pids]
    with pool.paused(but=0):
        while any(worker.status() != psutil.STATUS_STOPPED for worker in workers):
            pass
    assert workers and all(worker.status() != psutil.STATUS_STOPPED for worker in workers)
    pool.stop()
