import importlib.util
import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from firesteel.bench.result_file import COLUMNS, read_csv, write_csv
from firesteel.bench.standings import Margin, standings
from firesteel.cli import main


def row(name, engine, latency, first_call, eager=10.0, **changes):
    setting = {"dev": "cpu", "dtype": "float32", "dynamic": False, "cpu": "A CPU", "warm_latency": None}
    figures = {"abs_latency": latency, "compilation_latency": first_call, "eager_latency": eager}
    return (
        dict.fromkeys(COLUMNS, 1.0) | {"name": name, "engine": engine, "accuracy": "pass"} | setting | figures | changes
    )


RUN = [
    row("net", "inductor", 8.0, 30.0),
    row("net", "openvino", 4.0, 60.0),
    row("net", "onnxruntime", 0.1, 0.1, accuracy="fail_accuracy: differs"),
    row("net", "backend:eager", 11.0, 0.5),
    row("net", "firesteel_direct", 2.0, 1.5),
    row("net", "firesteel", 5.0, 3.0),
    row("tiny", "inductor", 20.0, 9.0),
    row("tiny", "firesteel_direct", 12.5, 1.0),
    row("tiny", "firesteel", None, None, accuracy="timeout: no answer"),
]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv("a.csv", RUN)
    write_csv("b.csv", [row("net", "firesteel_direct", 4.0, 1.0, threads=2)])
    return lambda line: CliRunner().invoke(main, ["bench", *line.split()], catch_exceptions=False)


def test_each_of_our_engines_meets_the_best_peer_that_passed():
    direct, backend, tiny, failed = standings({"a": RUN})
    assert (direct.latency, direct.first_call) == (Margin(2e-3, "openvino", 2.0), Margin(1.5, "inductor", 20.0))
    assert backend.latency.ratio == 0.8 and backend.warm_start is None
    assert tiny.latency[1:] == ("eager", 0.8)
    assert not failed.passed and failed.latency is None


def test_runs_are_kept_apart_and_named_by_what_differs():
    alone = [row("net", "firesteel", 5.0, 1.0)]
    found = standings({"a": RUN[:5], "b": alone, "c": [alone[0] | {"dtype": "bfloat16"}]})
    assert [(x.program, x.latency.peer) for x in found] == [
        ("net (float32, a)", "openvino"),
        ("net (float32, b)", "eager"),
        ("net (bfloat16)", "eager"),
    ]


def test_saved_runs_give_the_tables_and_the_same_small_plot_each_time(bench):
    done = bench("--from a.csv --from b.csv --plot one.svg")
    assert done.exit_code == 1  # a row failed
    assert re.search(r"net \(1 thread\) +firesteel +5.00 ms +0.80x +openvino +3.00 s +10x +inductor", done.stdout)
    assert "A CPU, threads: 2" in done.stdout and "tiny, firesteel: timeout" in done.stdout
    bench("--from a.csv --from b.csv --plot two.svg")
    svg = Path("one.svg").read_text()
    assert svg == Path("two.svg").read_text() and len(svg) < 40_000 and "<dc:date>" not in svg
    texts = set(re.findall(r">([^<]+)</text>", svg))
    assert {"net (2 threads)", "1x", "2.00x openvino", "0.80x eager", "20x inductor", "failed", "no peer"} <= texts


def test_a_run_survives_its_file_and_a_spreadsheet(bench):
    assert bench("--from b.csv --plot out.PDF").exit_code == 0 and Path("out.PDF").read_bytes().startswith(b"%PDF")
    assert [x["abs_latency"] for x in json.loads(bench("--from a.csv --json").stdout)["rows"]] == [
        x["abs_latency"] for x in RUN
    ]
    Path("c.csv").write_text(Path("a.csv").read_text().replace(",", ";").replace(".", ","), encoding="utf-8-sig")
    assert read_csv(Path("c.csv")) == read_csv(Path("a.csv"))


def test_the_first_format_is_read():
    assert read_csv(Path(__file__).parents[1] / "bench/comparison/results_1.csv")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no results"),
        ([row("net", "firesteel", "fast", 1.0)], "line 2: abs_latency is not a positive number"),
        ([row("net", "firesteel", 1.0, "1e999")], "line 2: compilation_latency is not a positive number"),
        ([row("net", "firesteel", 1.0, 1.0), row("net", "firesteel", 2.0, 1.0)], "line 3: a second result"),
        ([row("net", "inductor", 1.0, 1.0)], "none of firesteel's"),
    ],
)
def test_a_bad_file_is_one_line(bench, rows, message):
    write_csv("bad.csv", rows)
    done = bench("--from bad.csv --plot out.svg")
    assert done.exit_code == 2 and message in done.stderr and done.stderr.count("\n") == 1


def test_a_missing_extra_is_named_before_measuring(bench, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "matplotlib" else find_spec(name))
    done = bench("bert --plot out.svg")
    assert done.exit_code == 2 and 'pip install "firesteel[bench]"' in done.stderr
