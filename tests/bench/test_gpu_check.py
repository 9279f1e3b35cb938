"""`./gpu`, as far as it can be run without a GPU."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from firesteel.bench.measure import completed
from firesteel.bench.models import InputSizes, load_model
from firesteel.bench.result_file import COLUMNS
from firesteel.bench.runner import Settings
from firesteel.bench.suite import GROUPS
from tools import gpu_check

SCRIPT = Path(__file__).parents[2] / "gpu"
MODEL = "import torch\n\ndef build():\n    return (lambda x: x.relu() + 1), (torch.randn(4, 64).half(),)\n"


@pytest.fixture
def check(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return lambda *args: CliRunner().invoke(gpu_check.main, args, catch_exceptions=False)


def row(engine, latency, first_call, **changes):
    figures = {"abs_latency": latency, "compilation_latency": first_call, "fallbacks": [], "eager_calls": 0}
    figures["warm_latency"] = None
    return dict.fromkeys(COLUMNS, 1.0) | {"name": "net", "engine": engine, "accuracy": "pass"} | figures | changes


def test_without_a_gpu_the_script_says_so(tmp_path):
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([SCRIPT], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 2 and done.stdout == ""
    assert "Nothing was run" in done.stderr or "lacks triton" in done.stderr


def test_the_script_names_what_the_interpreter_lacks(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    done = subprocess.run([SCRIPT], env=os.environ | {"PYTHON": str(tmp_path / "bin/python")}, capture_output=True)
    assert done.returncode and b"lacks torch triton" in done.stderr


def test_missing_pytest_is_named(check, monkeypatch):
    monkeypatch.setitem(sys.modules, "pytest", None)
    done = check()
    assert done.exit_code == 2 and "need pytest" in done.stderr


@pytest.mark.parametrize(("claim", "status"), [("True", 0), ("False", 1)])
def test_the_benchmark_follows_the_tests_whatever_becomes_of_them(check, monkeypatch, tmp_path, claim, status):
    (tmp_path / "test_one.py").write_text(f"def test_one():\n    assert {claim}\n")
    monkeypatch.setattr(gpu_check, "TESTS", [str(tmp_path)])
    monkeypatch.setattr(gpu_check, "measure", lambda *_: [row("inductor", 2, 9), row("firesteel_space_0", 1, 1)])
    done = check()
    assert done.exit_code == status
    assert done.stdout.endswith(f"tests {'FAILED' if status else 'passed'}, benchmark passed\n")


@pytest.mark.parametrize(
    ("ours", "status", "words"),
    [
        (row("firesteel_space_0", 10, 20), 0, "first call 3.00x 3x met"),
        (row("firesteel_space_0", 10, 30), 1, "first call 2.00x 3x MISSED"),
        (row("firesteel_space_0", 12.5, 1), 1, "latency 0.80x 1x MISSED"),
        (row("firesteel_space_2", 8, 600), 0, "latency 1.25x 1x met"),
        (row("firesteel_space_0", 1, 1, eager_calls=1), 1, "PyTorch ran it instead"),
        (row("firesteel_space_0", None, None, accuracy="fail_accuracy: differs"), 1, "it failed"),
    ],
)
def test_the_verdict_follows_the_targets(check, monkeypatch, ours, status, words):
    monkeypatch.setattr(gpu_check, "measure", lambda *_: [row("inductor", 10, 60), ours])
    done = check("--only", "benchmark")
    assert done.exit_code == status and words in " ".join(done.stdout.split())


def test_no_target_is_met_when_inductor_fails(capsys):
    assert not gpu_check.report([row("inductor", None, None, accuracy="timeout: x"), row("firesteel_space_0", 1, 1)])
    assert "Inductor failed" in capsys.readouterr().out


def test_each_search_space_is_measured_from_an_empty_database(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "model.py").write_text(MODEL)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("FIRESTEEL_TARGET", "cuda")
    monkeypatch.setenv("FIRESTEEL_DATABASE", str(tmp_path / "users.sqlite"))
    monkeypatch.setattr(gpu_check, "SETTINGS", Settings(seconds=0.01, turns=6))
    monkeypatch.setattr(gpu_check, "RIVAL", "backend:eager")  # Inductor would need a C++ compiler
    gpu_check.measure([f"{tmp_path}/model.py:build"], (0, 2), tmp_path / "out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["engine"] for row in rows] == ["backend:eager", "firesteel_space_0", "firesteel_space_2"]
    assert {(row["accuracy"], row["dtype"], row["unique_graphs"]) for row in rows} == {("pass", "float16", "1")}
    assert not (tmp_path / "users.sqlite").exists()


@pytest.mark.parametrize("name", GROUPS["gpu"])
def test_the_models_are_float16_with_channels_last(name):
    workload = load_model(name, InputSizes(shape=(8, 8)), device="meta")
    (images,), weight = workload.args, next(workload.model.parameters())
    assert len(images) == 128 and name not in GROUPS["all"]
    for x in (images, weight):
        assert x.is_meta and x.dtype == torch.float16 and x.is_contiguous(memory_format=torch.channels_last)


def test_a_timed_call_waits_for_its_gpu(monkeypatch):
    events, device = [], torch.device("cuda", 1)
    monkeypatch.setattr(torch.cuda, "synchronize", events.append)
    assert completed(lambda: events.append("call") or 7, device)() == 7
    assert events == ["call", device]
