"""Each command with the target cuda, in Triton's interpreter."""

import json
import sys

import pytest
import torch
from click.testing import CliRunner

from firesteel.cli import main
from firesteel.cli.explain import STAGES

pytest.importorskip("triton")

MODEL = """\
import torch

def build(batch=20):
    return torch.nn.Sequential(torch.nn.Linear(16, 24), torch.nn.ReLU()), torch.randn(batch, 16)
"""


@pytest.fixture
def firesteel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("FIRESTEEL_DATABASE", str(tmp_path / "tuning.sqlite"))
    (tmp_path / "net.py").write_text(MODEL)
    return lambda line: CliRunner().invoke(main, line.split(), catch_exceptions=False)


def refusal(done):
    assert done.exit_code == 2 and done.stderr.count("\n") == 1
    return done.stderr


@pytest.mark.parametrize("entry", ["", "--backend"])
def test_run_compares_with_eager(firesteel, entry):
    torch.compiler.reset()  # the backend's report covers the whole process
    facts = json.loads(firesteel(f"run net.py:build --target cuda --strict --seconds 0 --json {entry}").stdout)
    assert (facts["target"], facts["gpu"]) == ("cuda", "Triton's interpreter")
    assert facts["difference"] < 1e-3 and facts["report"]["kernels"] == 1


def test_explain_shows_schedules_stages_and_triton(firesteel, tmp_path):
    line = "explain net.py:build --target cuda"
    text = firesteel(f"{line} --graph fused.dot --then batch=8").stdout
    assert "0: products" in text and "cuda, Triton's interpreter" in text and "recompiles" in text
    assert "products" in (tmp_path / "fused.dot").read_text()
    source = firesteel(f"{line} --assembly 0").stdout
    assert "triton.jit" in source and "tl.dot" in source
    assert all(firesteel(f"{line} --ir {stage}").stdout for stage in STAGES)


def test_tune_fills_the_database(firesteel):
    done = firesteel("tune net.py:build --target cuda --search-space 1")
    assert done.exit_code == 0 and "sm_80+interpreted" in done.stdout
    assert "sm_80+interpreted" in firesteel("database").stdout


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("profile net.py:build --target cuda", "Only a CPU's kernels"),
        ("tune net.py:build --target cuda --cluster nowhere", "CPUs only"),
    ],
)
def test_what_is_for_cpus_only_is_refused(firesteel, line, words):
    assert words in refusal(firesteel(line))


def test_profile_refuses_a_gpu_that_no_flag_named(firesteel, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_TARGET", "cuda")
    assert "Only a CPU's kernels" in refusal(firesteel("profile net.py:build"))


@pytest.mark.parametrize(
    "line",
    [
        "run --target cuda",
        "explain --target cuda",
        "tune --target cuda",
        "bench --device cuda",
        "bisect a b --device cuda",
    ],
)
def test_a_missing_gpu_is_named_before_the_model_is_loaded(firesteel, monkeypatch, line):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "GPU" in refusal(firesteel(f"{line} absent.py:build"))
