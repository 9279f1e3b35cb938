"""Threads, forks, loaders and interrupts, as a user meets them."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_calls_match, assert_same, threads

import firesteel
from firesteel import forks

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")


def large(x):
    """Enough work to be shared between threads."""
    return (x.sin() * 2).softmax(-1)


def test_eight_threads_call_one_model_at_varying_shapes(compile_with):
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.LayerNorm(256)).eval()
    fast, start = compile_with(model), threading.Barrier(8)

    @torch.no_grad()
    def work(at):
        inputs = [torch.randn(200 + 8 * step + at, 256) for step in range(6)]
        start.wait()
        return [(x, fast(x)) for x in inputs]

    with threads(2), ThreadPoolExecutor(8) as pool, torch.no_grad():
        for results in list(pool.map(work, range(8))):
            for x, y in results:
                assert_same(y, model(x))


def test_thread_count_may_change_after_compiling(compile_with):
    fast, x = compile_with(large), torch.randn(512, 512)
    for count in 2, 1, 3, 4 * os.cpu_count():
        with threads(count):
            assert_calls_match(fast, large, x)


@pytest.mark.parametrize("known", [True, False])
def test_forked_child_calls_and_compiles_after_threads_were_used(compile_with, known):
    fast, x = compile_with(large), torch.randn(512, 512)
    other = x if known else x.double()
    want = large(other).numpy()

    def child():
        sys.exit(int(abs(fast(other).numpy() - want).max() > 1e-5))

    with threads(2):
        fast(x)
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


def test_a_fork_waits_for_a_thread_that_nests_the_locks_and_the_child_finds_them_free():
    holding, finished = threading.Event(), threading.Event()

    def work():
        with forks.PREPARING_WEIGHTS:
            holding.set()
            time.sleep(0.2)  # the fork begins meanwhile
            with forks.CHANGING_LIMITS, forks.INTERNING:
                finished.set()

    def child():
        with ThreadPoolExecutor(1) as other:
            sys.exit(not (finished.is_set() and other.submit(work).result(30) is None))

    threading.Thread(target=work, daemon=True).start()
    holding.wait()
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_data_loader_workers_compile_a_transform(compile_with):
    def collate(batch):
        return fast(torch.stack(batch))

    fast, data = compile_with(large), torch.randn(8, 33)
    loader = torch.utils.data.DataLoader(
        list(data), batch_size=2, num_workers=2, collate_fn=collate, multiprocessing_context="fork", timeout=120
    )
    assert_same(torch.cat(list(loader)), large(data))


def test_calls_move_in_and_out_of_inference_mode(compile_with):
    def program(x):
        return x.add_(1) * 2

    fast = compile_with(program)
    for inference in True, False, True:
        with torch.inference_mode(inference):
            x = torch.zeros(3)
            y = fast(x)
        assert (x.tolist(), y.tolist(), y.is_inference()) == ([1] * 3, [2] * 3, inference)


def test_interrupt_while_tracing_leaves_the_function_usable():
    interrupts = [KeyboardInterrupt]

    def program(x):
        y = x + 1
        if interrupts:
            raise interrupts[0]
        return y

    fast = firesteel.compile(program, strict=True)
    with pytest.raises(KeyboardInterrupt):
        fast(torch.ones(3))
    interrupts.clear()
    assert sys.gettrace() is None
    assert_calls_match(fast, program, torch.ones(3))


INTERRUPTED = """
import os, signal, psutil, torch, firesteel
from firesteel.build import Batch

def interrupted(batch, result=Batch.result):
    print(*[child.pid for child in psutil.Process().children()], flush=True)
    os.kill(os.getpid(), signal.SIGINT)
    return result(batch)

Batch.result = interrupted
firesteel.compile(lambda x: (x @ x).softmax(0), (torch.randn(64, 64),))
"""


def test_ctrl_c_during_a_build_leaves_no_worker(tmp_path):
    import psutil

    environment = {**os.environ, "FIRESTEEL_CACHE_DIR": str(tmp_path)}
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + INTERRUPTED
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stderr.count("Traceback") == 1 and "KeyboardInterrupt" in done.stderr
    workers = [int(pid) for pid in done.stdout.split()]
    assert workers
    assert not [pid for pid in workers if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]


NOTEBOOK = """
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
shell.run_cell("import torch, firesteel; x = torch.randn(5)").raise_error()
for factor in 2, 3:
    shell.run_cell(f"def f(x): return x.cos() * {factor}").raise_error()
    for fast in "firesteel.compile(f)", "torch.compile(f, backend='firesteel')":
        shell.run_cell(f"torch.testing.assert_close({fast}(x), f(x))").raise_error()
shell.run_cell("firesteel.backend_report()")
"""


def test_notebook_cells_redefine_a_function(tmp_path):
    pytest.importorskip("IPython")
    environment = {**os.environ, "IPYTHONDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", NOTEBOOK], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "variants" in done.stdout
