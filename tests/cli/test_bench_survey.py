import importlib.util
import json
import re
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from firesteel.bench.runner import Settings
from firesteel.bench.suite import SUITE
from firesteel.bench.survey import runs
from firesteel.bench.survey.sections import SECTIONS, Job
from firesteel.cli import main

SETTING = {"CPU": "A CPU", "threads": 2, "firesteel": "1.0", "torch": "2.0"}


@pytest.fixture
def survey(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()
    return lambda line: CliRunner().invoke(main, ["bench", "--survey", "out", *line.split()], catch_exceptions=False)


@pytest.fixture
def no_peers(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "onnxruntime" else find_spec(name))


def store(name, rows, **setting):
    Path("out", f"{name}.json").write_text(json.dumps({"setting": SETTING | setting, "rows": rows}))


def row(engine, latency, first_call=1.0, name="resnet50", **more):
    figures = {"abs_latency": latency, "compilation_latency": first_call, "eager_latency": 100.0}
    return {"name": name, "engine": engine, "accuracy": "pass"} | figures | more


def test_a_ratio_is_taken_within_each_run_against_its_best_peer(survey):
    for number, (ours, openvino, onnxruntime) in enumerate([(10, 20, 30), (20, 22, 30), (40, 70, 60)], 1):
        rows = [row("firesteel_direct", ours, 4.0), row("openvino", openvino, 2.0), row("onnxruntime", onnxruntime, 3)]
        store(f"inference-{number}", [*rows, row("firesteel_dynamic", 200), row("inductor", 1)])
    done = survey("--runs 0")
    assert done.exit_code == 0 and done.stdout == Path("out/tables.md").read_text()
    assert done.stdout.count("A CPU") == 1 and re.findall("^## .*", done.stdout, re.M) == ["## Inference"]
    assert "| 20.00 ms | openvino or onnxruntime | 22.00 ms | 1.50x (1.10 to 2.00) | 3 |" in done.stdout
    assert "| first call | resnet50 | firesteel_direct | 4.00 s | openvino | 2.00 s | **0.50x (0.50" in done.stdout
    assert "| bert | firesteel_direct | **no result** |" in done.stdout
    texts = set(re.findall(r">([^<]+)</text>", Path("out/summary.svg").read_text()))
    assert {"resnet50", "inference", "1.50x openvino", "0.50x openvino"} <= texts


def test_a_rate_meets_the_peer_of_its_own_precision_and_more_is_better(survey):
    name = SECTIONS["generation"].jobs[0].model
    rates = {"firesteel_int8": 90.0, "llama_q8_0": 60.0, "firesteel_int4": 100.0, "llama_q4_0": 125.0}
    rows = [{"name": name, "engine": engine, "accuracy": "pass", "decode": rate} for engine, rate in rates.items()]
    store("generation-1", [*rows, {"name": name, "engine": "llama_f32", "accuracy": "timeout: no answer"}])
    done = survey("--runs 0")
    assert "| firesteel_int8 | 90 tokens/s | llama_q8_0 | 60 tokens/s | 1.50x | 1 |" in done.stdout
    assert "| firesteel_int4 | 100 tokens/s | llama_q4_0 | 125 tokens/s | **0.80x** | 1 |" in done.stdout
    assert done.exit_code == 1 and "llama_f32: timeout: no answer (in 1 of 1 runs)" in done.stdout


def test_sections_alternate_and_a_second_command_continues(survey, monkeypatch):
    order = []

    def measure(section, threads, progress):
        order.append(section.title)
        if len(order) == 4:
            raise KeyboardInterrupt
        return [row("firesteel_direct", 1.0)]

    monkeypatch.setattr(runs, "measure", measure)
    assert survey("--runs 3 --only export,int8").exit_code == 130
    assert "## Int8" in Path("out/tables.md").read_text()
    assert survey("--runs 3 --only export,int8").exit_code == 0
    assert order == ["Export", "Int8", "Export", "Int8", "Int8", "Export", "Int8"]
    refused = survey("--runs 4 --threads 7")
    assert refused.exit_code == 2 and "which cannot be mixed with 7" in refused.stderr and len(order) == 7


@pytest.mark.skipif(not shutil.which("gcc"), reason="the timer is a C program")
def test_an_export_is_measured_from_c_and_its_missing_peer_is_named(survey, monkeypatch, no_peers):
    job = Job("lennard_jones", {"firesteel_export": ("onnxruntime_c",)}, Settings(turns=2, seconds=0.01))
    monkeypatch.setitem(SECTIONS, "export", SECTIONS["export"]._replace(jobs=(job,), plotted=()))
    done = survey("--runs 1 --only export --threads 1")
    assert done.exit_code == 0 and "onnxruntime_c: missing: onnxruntime needs onnxruntime" in done.stdout
    assert re.search(r"\| latency \| lennard_jones \| firesteel_export \| [\d.]+ us \| eager \|", done.stdout)
    assert re.search(r"\| library \| lennard_jones \| firesteel_export \| [\d.]+ MB \| none \|", done.stdout)
    ours, _ = json.loads(Path("out/export-1.json").read_text())["rows"]
    assert ours["error"] < 1e-5 and ours["threads"] == 1 and ours["first_answer_seconds"] > 0


@pytest.mark.parametrize("change", [{"CPU": "Another"}, {"threads": 1}, {"torch": "2.1"}, {"openvino": "2"}])
def test_runs_of_two_settings_are_not_mixed(survey, change):
    store("inference-1", [row("firesteel_direct", 1.0)], openvino="1")
    store("int8-1", [row("firesteel_int8", 1.0)], **change)
    done = survey("--runs 0")
    assert done.exit_code == 2 and f"was measured with {next(iter(change))}" in done.stderr


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--runs 0", "holds no run"),
        ("--only speed", "no section 'speed'"),
        ("bert", "MODEL does not apply with --survey"),
        ("--train", "--train does not apply with --survey"),
    ],
)
def test_a_wrong_request_names_its_cause(survey, line, cause):
    done = survey(line)
    assert done.exit_code == 2 and cause in done.stderr


@pytest.mark.parametrize("text", ["{", "[]", '{"setting": {}, "rows": [3]}'])
def test_a_damaged_run_is_named(survey, text):
    Path("out/export-2.json").write_text(text)
    done = survey("--runs 0")
    assert done.exit_code == 2 and "export-2.json cannot be read" in done.stderr


def test_the_sections_name_real_programs_and_plot_what_they_measure():
    for section in SECTIONS.values():
        assert all(job.model in SUITE or job.settings.generate for job in section.jobs)
        measured = {(job.model, engine) for job in section.jobs for engine in job.engines}
        assert {(model, engine) for _, model, engine in section.plotted} <= measured
