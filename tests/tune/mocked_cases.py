"""Tuning, measuring and the commands on CUDA tensors. `test_mocked.py` runs these with a mock of a GPU."""

import json
import sys
from multiprocessing import Pipe

import mock_cuda
import pytest
import torch
from click.testing import CliRunner
from tuning import only_task

from firesteel.bench import worker
from firesteel.bench.runner import Settings
from firesteel.cli import main
from firesteel.driver.host import resolve_gpu
from firesteel.runtime.gpu.devices import gpu_at
from firesteel.tune import builder, session
from firesteel.tune.gpu_timing import GpuBench
from firesteel.tune.trials import Outcome

GPU = torch.device("cuda:0")
MODELS = """\
import torch

def on_cpu():
    return torch.nn.Linear(16, 24), torch.randn(20, 16)

def on_gpu():
    return tuple(part.to("cuda:1") for part in on_cpu())
"""


class TimedEvent(mock_cuda.Event):
    """Each replay of a graph takes 0.25 ms."""

    def __init__(self, enable_timing=False):
        self.replays = None

    def record(self, stream=None):
        super().record(stream or mock_cuda.current_stream())
        self.replays = len(mock_cuda.replays)

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return 0.25 * (end.replays - self.replays)


@pytest.fixture(autouse=True)
def setting(monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("FIRESTEEL_DATABASE", str(tmp_path / "tuning.sqlite"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: mock_cuda.properties.name)
    monkeypatch.setattr(torch.Tensor, "__deepcopy__", lambda x, memo: x.clone())  # the mock has no storages to copy
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nets.py").write_text(MODELS)


def firesteel(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def test_a_template_and_the_library_are_checked_and_timed_between_events(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Event", TimedEvent)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, stream: mock_cuda.capturing(graph))
    task = only_task(torch.nn.Linear(16, 24).half(), torch.randn(20, 16).half(), target=resolve_gpu(GPU))
    schedules = task.space.listed[:2]
    assert schedules[0].algorithm == "library"
    built = builder.build([task.trial(schedule) for schedule in schedules])
    bench = GpuBench(gpu_at(GPU), task.baseline, built[0].reference, 600)
    outcomes = bench.measure(schedules, [x.candidate for x in built], 1)
    assert [x.status for x in outcomes] == ["ok", "ok"]
    assert outcomes[0].seconds == pytest.approx(0.25e-3 / bench._launches)


@pytest.mark.parametrize("model", ["nets.py:on_gpu", "nets.py:on_cpu --target cuda"])
def test_run_and_explain_compile_for_the_gpu(model):
    facts = json.loads(firesteel(f"run {model} --seconds 0 --json").stdout)
    assert facts["gpu"] == "Mock A100 (sm_80)" and facts["difference"] < 1e-3
    assert facts["report"]["kernels"] == 1 and not facts["report"]["eager_calls"]
    assert "tl.dot" in firesteel(f"explain {model} --assembly 0").stdout


def test_tune_measures_on_the_models_own_gpu(monkeypatch):
    devices = []

    class Executor:
        def __init__(self, device):
            devices.append(device)

        def measure(self, trials):
            return [(trial, Outcome(1.0, "ok", "", 1.0)) for trial in trials]

        def close(self):
            pass

    monkeypatch.setattr(session, "LocalExecutor", Executor)
    text = firesteel("tune nets.py:on_gpu").stdout
    assert devices == ["cuda:1"] and "Mock A100 sm_80" in text and "108 multiprocessors" in text


@pytest.mark.parametrize(("line", "words"), [("profile", "Only a CPU's"), ("run --target avx2", "are on cuda:1")])
def test_cuda_tensors_are_refused_where_a_cpu_is_needed(line, words):
    if "avx2" in line and not torch.cpu.get_capabilities().get("avx2"):
        words = "cannot run"
    done = firesteel(f"{line} nets.py:on_gpu")
    assert done.exit_code == 2 and words in done.stderr


def test_a_benchmarks_worker_reports_the_gpu_and_waits_for_it(monkeypatch):
    waits, (ours, theirs) = [], Pipe()
    monkeypatch.setattr(torch.cuda, "synchronize", waits.append)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 123)
    for name in ("empty_cache", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    job = Settings(device="cuda")._asdict() | {"model": "nets.py:on_cpu", "engine": "firesteel_space_0"}
    for request in (job, True, True, 1e-6, None):
        ours.send(request)
    with torch.enable_grad():  # which it turns off
        worker._serve(theirs)
    loaded, first, checked, turn = (ours.recv() for _ in range(4))
    assert (loaded["dev"], loaded["cpu"], first["peak_bytes"]) == ("cuda", "Mock A100", 123)
    assert checked["error"] < checked["tolerance"] and not checked["eager_calls"] and turn["seconds"] > 0
    assert waits == [GPU] * 5  # after loading, and after each of the four calls
