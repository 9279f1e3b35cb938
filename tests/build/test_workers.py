"""Real worker processes and real LLVM, with an emitter that does what the name of a job's target says."""

import ctypes
import errno
import io
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch

from firesteel import BuildError
from firesteel.build import HeadStart, batch, build, cache, start_workers, submit, workers
from firesteel.driver.host import resolve_target
from firesteel.ir.image import Job
from firesteel.runtime.loader import load

EMITTER = """
import os, resource, time
import firesteel.build.codegen

def module_text(job, kept=[]):
    action, number = job.target.name.strip(), job.target.threads
    with open(LOG, "a+") as log:
        print(os.getpid(), number, file=log)
        log.seek(0)
        first = len(log.readlines()) == 1
    if action == "crash" or (action == "crash once" and first):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.write(2, b"last words")
        os.abort()
    if action == "hang" or (action == "hang once" and first):
        time.sleep(600)
    if action == "raise":
        raise ZeroDivisionError("in the emitter")
    if action == "slow":
        time.sleep(0.4)
    if action == "leak":
        kept.append(b"x" * (60 << 20))
    return f"define i64 @f() nounwind {{ ret i64 {number} }}", "f"

firesteel.build.codegen.module_text = module_text
"""


class Bench:
    def __init__(self, log, monkeypatch):
        self.log, self.monkeypatch, self.pools = log, monkeypatch, []
        self.setup = f"LOG = {str(log)!r}\n{EMITTER}"
        log.touch()

    def pool(self, **limits):
        self.pools.append(workers.Pool(workers.Limits(**{"workers": 1} | limits), self.setup))
        self.monkeypatch.setattr(workers, "_pool", self.pools[-1])
        return self.pools[-1]

    def attempts(self):
        """The worker and the number of each job that was started."""
        return [tuple(map(int, line.split())) for line in self.log.read_text().splitlines()]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / "cache"))
    made = Bench(tmp_path / "log", monkeypatch)
    yield made
    for pool in made.pools:
        pool.stop()


def job(number, action="return"):
    return Job(replace(resolve_target(None, number), name=action))


def results(images):
    loaded = load(images)
    return [ctypes.CFUNCTYPE(ctypes.c_int64)(address)() for address in loaded.addresses]


def built(*jobs):
    return results(build(jobs, [f"kernel {each.target.threads}" for each in jobs]))


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_equal_jobs_are_built_once_and_the_biggest_first(bench):
    bench.pool()
    assert built(job(1), job(2, "return" + " " * 50), job(1)) == [1, 2, 1]
    assert [number for _, number in bench.attempts()] == [2, 1]


def test_a_batch_takes_over_jobs_that_had_a_head_start_and_the_rest_are_stopped(bench):
    bench.pool()
    begun = HeadStart()
    begun.add(job(1))
    eventually(lambda: len(bench.attempts()) == 1)
    begun.add(job(2, "hang"))
    eventually(lambda: len(bench.attempts()) == 2)
    wanted = submit([job(3), job(1)], ["third", "first"], begun)
    begun.close()
    assert results(wanted.result()) == [3, 1]
    assert [number for _, number in bench.attempts()] == [1, 2, 3]


def test_the_cache_spares_workers_and_a_damaged_entry_is_rebuilt(bench, tmp_path):
    bench.pool()
    built(job(1))
    second = bench.pool()
    assert submit([job(1)], ["kernel"]).misses == 0
    assert built(job(1)) == [1] and second.pids == []
    (entry,) = (tmp_path / "cache" / "entries").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    assert built(job(1)) == built(job(1)) == [1] and len(bench.attempts()) == 2


@pytest.mark.parametrize("field", ["cpu", "features", "tune", "triple"])
def test_code_for_another_cpu_is_not_taken_from_the_cache(bench, field):
    bench.pool()
    built(job(1))
    pending = submit([job(1), Job(replace(job(1).target, **{field: "other"}))], ["same", "other"])
    pending.cancel()
    assert pending.misses == 1


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_only_loses_caching(bench, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    bench.pool()
    monkeypatch.setattr(os, "replace", refuse)
    assert built(job(1)) == built(job(1)) == [1]
    assert len(bench.attempts()) == 2 and cache.usage().entries == 0


def test_eight_threads_share_the_workers(bench):
    pool = bench.pool(workers=2)
    wanted = [list(range(first, first + 60)) for first in range(8)]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda numbers: built(*map(job, numbers)), wanted)) == wanted
    assert len(pool.pids) == 2 and cache.usage().entries == 67


def test_an_exception_in_the_emitter_is_reported_without_a_retry(bench):
    bench.pool()
    with pytest.raises(BuildError, match=r"(?s)kernel 7.*Traceback.*ZeroDivisionError: in the emitter"):
        built(job(7, "raise"))
    assert len(bench.attempts()) == 1 and built(job(1)) == [1]


def test_a_crash_costs_one_retry(bench):
    bench.pool()
    assert built(job(7, "crash once")) == [7]
    with pytest.raises(BuildError, match=r"(?s)kernel 8.*signal 6.*last words"):
        built(job(8, "crash"))
    assert [number for _, number in bench.attempts()] == [7, 7, 8, 8]
    assert built(job(1)) == [1]


def test_a_hang_ends_in_an_error_that_names_the_kernel(bench):
    pool = bench.pool(job_seconds=0.5)
    with pytest.raises(BuildError, match=r"kernel 7: two workers failed.*no answer in 0.5 s"):
        built(job(7, "hang"))
    assert pool.pids == [] and all(gone(pid) for pid, _ in bench.attempts())


def test_a_worker_may_be_killed_at_work_or_at_rest(bench):
    pool = bench.pool()
    pending = submit([job(7, "hang once")], ["kernel"])
    eventually(bench.attempts)
    os.kill(pool.pids[0], signal.SIGKILL)
    assert results(pending.result()) == [7]
    os.kill(pool.pids[0], signal.SIGKILL)
    assert built(job(8)) == [8]


def test_a_worker_that_cannot_start_is_an_error(bench, monkeypatch):
    bench.pool()
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    start_workers()
    with pytest.raises(BuildError, match=r"kernel 1: no worker process could be started.*/no/such/python"):
        built(job(1))


@pytest.mark.parametrize(("limits", "action"), [({"jobs": 2}, "return"), ({"resident_bytes": 110 << 20}, "leak")])
def test_workers_are_replaced_after_enough_jobs_or_memory(bench, limits, action):
    bench.pool(**limits)
    assert built(*(job(n, action) for n in range(4))) == [0, 1, 2, 3]
    pids = [pid for pid, _ in bench.attempts()]
    assert pids[0] != pids[-1] and gone(pids[0])


def test_a_worker_does_not_grow(bench):
    pool = bench.pool(jobs=10_000)
    built(*map(job, range(20)))
    worker = psutil.Process(pool.pids[0])
    before = worker.memory_info().rss
    built(*map(job, range(20, 420)))
    assert worker.memory_info().rss - before < 4 << 20


def test_idle_workers_exit_and_new_ones_come(bench):
    assert workers.Limits(1).idle_seconds < 10
    pool = bench.pool(idle_seconds=0.05)
    built(job(1))
    eventually(lambda: not pool.pids)
    assert gone(bench.attempts()[0][0]) and built(job(2)) == [2]


def test_an_interrupt_ends_the_busy_worker_and_drops_the_queue(bench):
    def interrupt(done, total):
        if bench.attempts():
            raise KeyboardInterrupt

    bench.pool()
    with pytest.raises(KeyboardInterrupt):
        build([job(1, "hang"), job(2, "hang")], ["first", "second"], interrupt)
    assert gone(bench.attempts()[0][0])
    assert built(job(3)) == [3] and len(bench.attempts()) == 2


def test_cancelling_spares_a_job_that_another_caller_wants(bench):
    bench.pool()
    first, second = (submit([job(1, "slow")], ["kernel"]) for _ in range(2))
    first.cancel()
    assert results(second.result()) == [1] and len(bench.attempts()) == 1


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_busy_worker_dies_with_its_parent(bench, ending):
    script = f"""
import dataclasses, signal
from firesteel.build import build, workers
from firesteel.ir.image import Job
from firesteel.ir.target import TARGETS
signal.signal(signal.SIGINT, signal.default_int_handler)
workers._pool = workers.Pool(workers.Limits(1), {bench.setup!r})
build([Job(dataclasses.replace(TARGETS["avx2"], name="hang"))], ["kernel"])
"""
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as parent:
        try:
            eventually(bench.attempts)
        finally:
            parent.send_signal(ending)
    eventually(lambda: gone(bench.attempts()[0][0]))


def test_a_daemonic_forked_child_builds_and_leaves_the_parents_workers_alone(bench, monkeypatch):
    class Builds(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, _):
            return [*built(job(2)), *results(pending.result())]

    pool = bench.pool()
    monkeypatch.setattr(workers, "_new_pool", lambda: workers.Pool(workers.Limits(1), bench.setup))
    pending = submit([job(1, "slow")], ["kernel"])
    pids = pool.pids
    loader = torch.utils.data.DataLoader(Builds(), None, num_workers=1, multiprocessing_context="fork", timeout=60)
    assert list(loader) == [[2, 1]]
    assert results(pending.result()) == [1] and built(job(3)) == [3] and pool.pids == pids


def test_a_worker_loads_llvm_and_not_torch(bench):
    pool = bench.pool()
    built(job(1))
    libraries = " ".join(mapping.path for mapping in psutil.Process(pool.pids[0]).memory_maps())
    assert "libllvmlite" in libraries and "libtorch" not in libraries


@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_build_shows_progress_on_a_terminal_only(bench, monkeypatch, terminal):
    class Stream(io.StringIO):
        def isatty(self):
            return terminal

    bench.pool()
    monkeypatch.setattr(batch, "QUIET_SECONDS", 0.0)
    monkeypatch.setattr(sys, "stderr", Stream())
    built(job(1, "slow"))
    assert ("firesteel: building" in sys.stderr.getvalue()) == terminal
