"""A real scheduler and real workers. Each is told 127.0.0.1: left to itself, Dask probes for a public route."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace

import pytest
from click.testing import CliRunner
from loopback import DASK

from firesteel.cli import main
from firesteel.cpu.algorithms import Attention, Loops
from firesteel.driver.host import resolve_target
from firesteel.ir.dtypes import F32
from firesteel.ir.index import var
from firesteel.ir.kernel import Kernel, Store
from firesteel.ir.scalar import load
from firesteel.tune import worker_tasks
from firesteel.tune.cluster import ClusterError, ClusterExecutor
from firesteel.tune.database import Database, cpu_model
from firesteel.tune.trials import Trial

distributed = pytest.importorskip("distributed")

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
TARGET = resolve_target(None, 1)
MODEL = "import torch\ndef build():\n    return torch.nn.Linear(96, 64).eval(), torch.randn(24, 96)\n"


def doubling(size, lanes):
    at = var("i", size)
    kernel = Kernel((at,), (Store(1, at, load(0, F32, at) * 2),), (F32, F32))
    return Trial(kernel, (), TARGET, Loops(lanes, vector_axis=0), Loops(4, vector_axis=0))


def eventually(condition):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A client of the scheduler. The tests share two workers, and the last kills one."""
    folder, processes = tmp_path_factory.mktemp("dask"), []
    announcement = folder / "scheduler.json"

    def start(*words):
        settings = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(folder), "TMPDIR": str(folder)}
        processes.append(subprocess.Popen([sys.executable, "-c", DASK, *words, *LOOPBACK], cwd=folder, env=settings))

    def announced():
        assert processes[0].poll() is None
        return announcement.exists() and announcement.read_text().endswith("}")

    try:
        start("scheduler", "--port", "0", "--scheduler-file", announcement)
        eventually(announced)
        address = json.loads(announcement.read_text())["address"]
        assert address.startswith("tcp://127.0.0.1:")
        for _ in range(2):
            start("worker", address, "--nthreads", "1", "--no-nanny")
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=300)
            yield client
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture
def executor(cluster):
    with closing(ClusterExecutor(cluster.scheduler.address, patience=60)) as executor:
        yield executor


def tasks_during(cluster, work):
    """What `work` returns, and the name, worker, start and end of each task that it ran."""
    with distributed.get_task_stream(cluster) as stream:
        result = work()
    spans = [(task, span) for task in stream.data for span in task["startstops"] if span["action"] == "compute"]
    return result, [(task["key"].split("-")[0], task["worker"], span["start"], span["stop"]) for task, span in spans]


def test_a_closed_port_is_a_clear_error():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ClusterError, match=r"Cannot reach a Dask scheduler at tcp://127\.0\.0\.1"):
            ClusterExecutor(f"tcp://127.0.0.1:{closed.getsockname()[1]}", patience=0.3)


@pytest.mark.parametrize("address", ["", " ", "inproc://", "http://127.0.0.1:1"])
def test_an_address_that_names_no_scheduler_never_reaches_dask(address, monkeypatch):
    monkeypatch.setattr(distributed, "Client", lambda *args, **kwargs: pytest.fail("Dask was asked"))
    with pytest.raises(ClusterError, match="is not a scheduler's address"):
        ClusterExecutor(address)


def test_another_release_is_a_clear_error(cluster, monkeypatch):
    monkeypatch.setattr(worker_tasks, "release", lambda: "firesteel 0.0.1")
    result = CliRunner().invoke(main, ["tune", "--cluster", cluster.scheduler.address, "no_such_file.py:build"])
    assert result.exit_code == 1 and "this machine has firesteel 0.0.1" in result.stderr


def test_a_worker_without_firesteel_is_a_clear_error(cluster, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def describe(): ...")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(worker_tasks, "describe", __import__("only_here").describe)
    with pytest.raises(ClusterError, match=r"has no usable firesteel \(.*No module named 'only_here'"):
        ClusterExecutor(cluster.scheduler.address)


def test_the_target_comes_from_the_workers_unless_they_have_ours(executor):
    assert executor.target(TARGET) == TARGET
    assert executor.target(replace(TARGET, tune="another"), threads=1) == TARGET
    address = min(executor.workers)
    executor.workers[address] = executor.workers[address]._replace(targets=(other := replace(TARGET, tune="other"),))
    assert executor.target(TARGET, cpu="other ") == other
    with pytest.raises(ClusterError, match=r"2 kinds of CPU\. Give --cpu"):
        executor.target(None)


def test_one_host_does_one_thing_at_a_time(cluster, executor):
    trials = [doubling(size, lanes) for size in range(100, 106) for lanes in (2, 8, 16)]
    results, tasks = tasks_during(cluster, lambda: list(executor.measure(trials)))
    assert len(executor.workers) == 2 and len({worker.host for worker in executor.workers.values()}) == 1
    assert sorted(trials.index(trial) for trial, _ in results) == list(range(len(trials)))
    assert all(outcome.status == "ok" and outcome.seconds > 0 for _, outcome in results)
    assert [name for name, *_ in sorted(tasks, key=lambda task: task[2])] == ["build", "run"] * 2


def test_any_cpu_builds_and_only_the_targets_measures(cluster, executor):
    builder, measurer = sorted(executor.workers)
    executor.workers[builder] = executor.workers[builder]._replace(host="elsewhere", targets=())
    broken = replace(doubling(100, 8), schedule=Attention())
    outcomes, tasks = tasks_during(cluster, lambda: executor.compare([doubling(100, 8), broken, doubling(100, 16)]))
    assert [outcome.status for outcome in outcomes] == ["ok", "unbuildable", "ok"]
    assert [task[:2] for task in tasks] == [("build", builder), ("run", measurer)]


def test_a_cpu_that_no_worker_has_is_a_clear_error(executor):
    executor.patience = 0
    with pytest.raises(ClusterError, match="no worker with CPU another"):
        executor.compare([replace(doubling(100, 8), target=replace(TARGET, tune="another"))])


def test_the_command_tunes_for_the_workers_cpu(cluster, tmp_path, monkeypatch):
    remote = replace(TARGET, tune="", l2_bytes=TARGET.l2_bytes // 2)
    monkeypatch.setattr("firesteel.tune.cluster.ClusterWorker.can_measure", lambda *_: True)
    monkeypatch.setattr(ClusterExecutor, "target", lambda *_: remote)
    (tmp_path / "model.py").write_text(MODEL)
    words = [f"{tmp_path}/model.py:build", "--cluster", cluster.scheduler.address, "--database", tmp_path / "db"]
    result, tasks = tasks_during(cluster, lambda: CliRunner().invoke(main, ["tune", "--budget", "2", *map(str, words)]))
    assert result.exit_code == 0, result.output
    (holdings,) = Database(tmp_path / "db").holdings()
    assert holdings.cpu == cpu_model(remote) and holdings.trials > 0 and "run" in [task[0] for task in tasks]


def test_the_work_of_a_killed_worker_goes_to_the_other(cluster, executor, monkeypatch):
    pids, submit, killed = cluster.run(os.getpid), executor._client.submit, []

    def killing_the_first_to_measure(task, *args, workers, **kwargs):
        future = submit(task, *args, workers=workers, **kwargs)
        if task is worker_tasks.run and not killed:
            eventually(future.done)  # the hardest moment: the result is announced, and goes with the worker
            os.kill(pids[workers[0]], 9)
            killed.extend(workers)
        return future

    monkeypatch.setattr(executor._client, "submit", killing_the_first_to_measure)
    trials = [doubling(size, lanes) for size in range(100, 106) for lanes in (2, 8, 16)]
    results = list(executor.measure(trials))
    assert sorted(trials.index(trial) for trial, outcome in results if outcome.seconds) == list(range(len(trials)))
    assert killed and set(executor.workers) == set(pids) - set(killed)
