import csv
import json
from contextlib import closing

import psutil
import pytest
import torch
from click.testing import CliRunner

from firesteel.bench import engines, results
from firesteel.bench.models import Workload
from firesteel.bench.runner import EngineRunner, Settings
from firesteel.cli import main

PYTORCH_COLUMNS = (
    "dev,name,batch_size,speedup,abs_latency,compilation_latency,compression_ratio,eager_peak_mem,dynamo_peak_mem,"
    "calls_captured,unique_graphs,graph_breaks,unique_graph_breaks,autograd_captures,autograd_compiles,"
)

MODELS = """
import os, time, torch
from firesteel.bench import engines

def stored(workload, dynamic):
    answer = workload.model(*workload.args)
    return lambda: answer

engines._ENGINES |= {
    "crashes": lambda *_: os._exit(7),
    "hangs": lambda *_: time.sleep(3600),
    "stored": stored,
}

def writes(batch=1):
    print("chatter")
    return (lambda x: x.neg_() * 2), (torch.randn(batch, 4),)
"""


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models.py").write_text(MODELS)
    return lambda line: CliRunner().invoke(main, ["bench", *line.split()], catch_exceptions=False)


def test_every_engine_and_model_gets_a_row_whatever_becomes_of_the_others(bench, monkeypatch, tmp_path):
    monkeypatch.setattr("firesteel.bench.engines.why_unavailable", lambda *_: None)
    before = set(psutil.Process().children())
    done = bench(
        "models.py:writes absent.py:f --engines crashes,firesteel_direct,stored --batch 3 --dtype float64 --dynamic "
        "--threads 1 --seconds 0.01 --warm --csv out.csv --json"
    )
    assert done.exit_code == 1
    text = (tmp_path / "out.csv").read_text()
    assert text.startswith(PYTORCH_COLUMNS)
    crashed, ours, stored, *absent = rows = list(csv.DictReader(text.splitlines()))
    assert [row["accuracy"] for row in json.loads(done.stdout)["rows"]] == [row["accuracy"] for row in rows]
    assert crashed["accuracy"].startswith("fail_to_run: the process died (exit status 7)")
    assert stored["accuracy"].startswith("fail_accuracy") and not stored["abs_latency"]
    assert [row["accuracy"] for row in absent] == ["model_fail_to_load: There is no file absent.py."] * 3
    setting = [ours[name] for name in ("accuracy", "batch_size", "dtype", "dynamic", "threads", "unique_graphs")]
    assert setting == ["pass", "3", "float64", "True", "1", "1"]
    assert float(ours["latency_low"]) <= float(ours["abs_latency"]) <= float(ours["latency_high"])
    assert float(ours["speedup"]) == pytest.approx(float(ours["eager_latency"]) / float(ours["abs_latency"]), 1e-4)
    assert float(ours["warm_latency"]) > 0 and float(ours["dynamo_peak_mem"]) > 0.01
    assert set(psutil.Process().children()) <= before

    monkeypatch.setattr(results, "benchmark", lambda *_: json.loads(done.stdout)["rows"])
    table = bench("models.py:writes --warm").stdout
    assert "warm start" in table and "models.py:writes, stored: fail_accuracy" in table
    saved = bench("--from out.csv")
    assert saved.exit_code == 1 and "warm start" in saved.stdout and "stored: fail_accuracy" in saved.stdout


def test_symbolic_sizes_are_measured_beside_fixed_ones_and_drawn(bench, tmp_path):
    done = bench("models.py:writes --engines firesteel_direct,firesteel_dynamic --seconds 0.01 --plot out.png --json")
    rows = json.loads(done.stdout)["rows"]
    assert [(row["accuracy"], row["dynamic"], row["eager_calls"]) for row in rows] == [
        ("pass", False, 0),
        ("pass", True, 0),
    ]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_the_dynamic_engine_serves_another_size_with_one_variant():
    call = engines.prepare("firesteel_dynamic", Workload("", lambda x: x + 1, (torch.ones(3),), {}), dynamic=False)
    call(), call.func(torch.ones(5))
    assert engines.counts("firesteel_dynamic", call)["unique_graphs"] == 1


def test_an_engine_that_hangs_is_killed(bench, tmp_path):
    with closing(EngineRunner("models.py:writes", "hangs", Settings(), str(tmp_path))) as runner:
        runner.load()
        runner._timeout = 0.01
        runner.first_call()
        assert runner.failure.status == "timeout"
        assert runner._process.returncode is not None


def test_the_suite_is_listed(bench):
    assert "lennard_jones" in bench("--list").stdout
    assert json.loads(bench("--list --json").stdout)["language"] == ["bert", "gpt2"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Name a model"),
        ("bert --engines steam", "no engine 'steam'"),
        ("bert --engines eager", "always measured"),
        ("bert --seconds nan", "not a finite number"),
        ("bert --engines firesteel --csv absent/out.csv", "Cannot write"),
        ("bert --plot out.txt", "does not end in .png, .svg, .pdf"),
        ("bert --plot absent/out.svg", "not a folder"),
        ("bert --engines backend:eager --plot out.svg", "none of firesteel's"),
        ("bert --from out.csv", "MODEL does not apply"),
        ("--from out.csv --threads 1", "--threads does not apply"),
        ("--from absent.csv", "Cannot read absent.csv"),
    ],
)
def test_bad_input_is_one_line(bench, line, message):
    done = bench(line)
    assert done.exit_code == 2 and message in done.stderr and done.stderr.count("\n") == 1


def test_an_int8_engine_passes_by_its_rms_error(bench, tmp_path):
    (tmp_path / "wide.py").write_text("import torch\nbuild = lambda: (torch.nn.Linear(512, 512), torch.randn(32, 512))")
    done = bench("wide.py:build --engines firesteel_int8 --turns 6 --seconds 0.01 --json")
    (row,) = json.loads(done.stdout)["rows"]
    assert row["accuracy"] == "pass" and 1e-3 < row["error"] < 0.03 and row["fallbacks"] == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [("bert --export --train", "--train does not apply with --export"), ("bert --runs 2", "without --survey")],
)
def test_an_option_of_another_mode_is_refused(bench, line, cause):
    done = bench(line)
    assert done.exit_code == 2 and cause in done.stderr
