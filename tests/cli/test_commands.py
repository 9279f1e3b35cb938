import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from firesteel.build import cache
from firesteel.cli import COMMANDS, main

MODELS = """
import torch

def linear(batch=3):
    print("chatter")
    return torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU()).eval(), torch.randn(batch, 8)

def writes():
    return (lambda x, by: x.mul_(by) + 1), {"x": torch.randn(5), "by": 0.5}

def factors():
    return (lambda x: torch.linalg.qr(x).R * 2), (torch.randn(4, 4),)

def misshapen():
    return torch.nn.Linear(8, 4), (torch.randn(3, 7),)

def no_inputs():
    return torch.nn.Linear(8, 4)

def raises():
    raise RuntimeError("first line\\nsecond line")
"""


@pytest.fixture
def firesteel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "models.py").write_text(MODELS)
    (tmp_path / "broken.py").write_text("def (")
    return lambda line: CliRunner().invoke(main, line.split(), catch_exceptions=False)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_an_example_and_json(firesteel, name):
    text = firesteel(f"{name} --help").stdout
    assert "Example" in text and f"firesteel {name}" in text and "--json" in text


def test_help_does_not_wait_for_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "firesteel", "--help"], capture_output=True, text=True, check=True
    )
    assert "Usage: firesteel" in done.stdout and " torch\n" not in done.stderr


def test_run_prints_time_latency_difference_and_the_report(firesteel):
    result = firesteel("run models.py:linear --seconds 0")
    assert result.exit_code == 0
    for row in ("float32[3, 8]", "first call", "latency", "eager", "difference", "kernels", "fallbacks"):
        assert row in result.stdout


@pytest.mark.parametrize(
    ("line", "inputs"),
    [
        ("models.py:linear --batch 2 --dtype float64", "float64[2, 8]"),
        ("models.py:linear --backend", "float32[3, 8]"),
        ("models.py:writes", "x=float32[5], by=0.5"),
    ],
)
def test_run_prints_json_and_nothing_else(firesteel, line, inputs):
    facts = json.loads(firesteel(f"run {line} --strict --seconds 0 --json").stdout)
    assert facts["inputs"] == inputs and facts["difference"] < 1e-5
    assert min(facts["first_call_seconds"], facts["latency_seconds"], facts["eager_seconds"]) > 0
    assert facts["report"]["kernels"] >= 1 and facts["report"]["fallbacks"] == []


def test_a_fallback_is_listed_and_fails_a_strict_run(firesteel):
    assert "linalg_qr" in firesteel("run models.py:factors --seconds 0").stdout
    result = firesteel("run models.py:factors --strict")
    assert result.exit_code == 1 and "linalg_qr" in result.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.py:linear", "no file absent.py"),
        ("run models.py", "Name the function"),
        ("run models.py:absent", "no function 'absent'"),
        ("run broken.py:f", "SyntaxError"),
        ("run models.py:raises", "at line 21: RuntimeError: first line"),
        ("run models.py:no_inputs", "must return (model, inputs)"),
        ("run models.py:misshapen", "fails in eager PyTorch on inputs float32[3, 7]"),
        ("run models.py:linear --length 4", "--length does not apply"),
        ("run --shape 3x0x2", "not positive sizes"),
        ("run --batch 0", "--batch"),
        ("run --seconds nan", "--seconds"),
        ("run --target sse", "Choose from"),
        ("walk", "No such command"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(firesteel, line, message):
    result = firesteel(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr and result.stderr.count("\n") == 1


def test_cache_shows_and_clears(firesteel, tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / "cache"))
    cache.store(cache.key_of("entry"), b"data")
    assert str(tmp_path / "cache") in firesteel("cache").stdout
    assert json.loads(firesteel("cache --json").stdout)["entries"] == 1
    cleared = json.loads(firesteel("cache --clear --json").stdout)
    assert (cleared["removed"], cleared["entries"], cleared["bytes"]) == (1, 0, 0)
    monkeypatch.setenv("FIRESTEEL_CACHE_MB", "lots")
    assert firesteel("cache").exit_code == 2
