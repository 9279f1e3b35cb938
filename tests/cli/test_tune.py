import functools
import json
import os
import pty
import select
import signal
import subprocess
import sys
import termios

import pytest
import torch
from click.testing import CliRunner

import firesteel
from firesteel.cli import main
from firesteel.driver import pipeline
from firesteel.tune.database import Database
from firesteel.tune.trials import Outcome

MODEL = """
import torch

def build():
    torch.manual_seed(0)
    return torch.nn.Linear(96, 64).eval(), {"input": torch.randn(24, 96)}
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_DATABASE", str(tmp_path / "tuning.sqlite"))
    (tmp_path / "model.py").write_text(MODEL)
    return f"{tmp_path}/model.py:build"


class ShortTilesWin:
    """Stands in for the clock, so that the winner is known. It remembers what it was asked."""

    def __init__(self):
        self.asked = []

    def measure(self, trials):
        self.asked += trials
        return zip(trials, self.compare(trials), strict=True)

    def compare(self, trials):
        return [Outcome(1e-6 * x.schedule.rows, reference_seconds=1e-6 * x.reference.rows) for x in trials]

    def close(self):
        pass


@pytest.fixture
def executor(monkeypatch):
    from firesteel.tune import session

    executor, tune = ShortTilesWin(), session.tune
    monkeypatch.setattr(session, "tune", lambda *args, **settings: tune(*args, **settings | {"executor": executor}))
    return executor


def tune(*words):
    return CliRunner().invoke(main, ["tune", "--search-space", "1", *map(str, words)])


def test_the_table_and_the_plot_show_the_gain(model, executor, tmp_path):
    result = tune(model, "--plot", tmp_path / "plot.svg")
    assert result.exit_code == 0, result.output
    heads, kernel = result.stdout.splitlines()[:2]
    assert heads.split() == ["kernel", "uses", "trials", "before", "after", "speed-up", "changes"]
    assert " rows=" in kernel and " us " in kernel and "all kernels" in result.stdout
    assert "latency of all kernels" in (tmp_path / "plot.svg").read_text()
    assert "trials," not in result.stderr  # no progress bar without a terminal


def test_a_quantised_compile_uses_what_was_tuned_with_quantize(model, executor, monkeypatch):
    (kernel,) = json.loads(tune(model, "--quantize", "int4", "--json").stdout)["kernels"]
    plans, build = [], pipeline.building
    monkeypatch.setattr(pipeline, "building", lambda plan, *rest: plans.append(plan) or build(plan, *rest))
    with torch.no_grad():
        firesteel.compile(torch.nn.Linear(96, 64), (torch.randn(24, 96),), quantize="int4")
    assert plans[0].kernels[0][1].rows == kernel["best_schedule"]["rows"] < kernel["default_schedule"]["rows"]
    assert "leave --cluster out" in tune(model, "--quantize", "int8", "--cluster", "tcp://127.0.0.1:1").stderr


def test_a_later_compile_uses_what_the_json_reports(model, executor, monkeypatch):
    (kernel,) = json.loads(tune(model, "--json").stdout)["kernels"]
    assert kernel["best_seconds"] < kernel["default_seconds"]
    plans, build = [], pipeline.building
    monkeypatch.setattr(pipeline, "building", lambda plan, *rest: plans.append(plan) or build(plan, *rest))
    linear, x = torch.nn.Linear(96, 64), torch.randn(24, 96)
    with torch.no_grad():
        torch.testing.assert_close(firesteel.compile(linear)(x), linear(x), rtol=1e-4, atol=1e-4)
    assert plans[0].kernels[0][1].rows == kernel["best_schedule"]["rows"] < kernel["default_schedule"]["rows"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_tuner_loses_nothing_and_the_next_resumes(model, executor, ending):
    terminal, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    command = [sys.executable, "-m", "firesteel", "tune", model, "--budget", "1h"]
    command += ["--threads", str(torch.get_num_threads())]
    listen = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits it ignored
    process, shown = subprocess.Popen(command, stderr=theirs, start_new_session=True, preexec_fn=listen), b""

    def watch():
        return os.read(terminal, 4096) if select.select([terminal], [], [], 0.02)[0] else b""

    try:
        while (measured := sum(x.trials for x in Database().holdings())) < 4 or b" trials, " not in shown:
            assert process.poll() is None, shown
            shown += watch()
        os.killpg(process.pid, ending)
        while (more := watch()) or process.poll() is None:
            shown += more
    finally:
        process.kill()
        process.wait()
        os.close(terminal)
        os.close(theirs)
    if ending == signal.SIGINT:
        assert process.returncode == 130 and b"resumes" in shown and b"Traceback" not in shown, shown
    (kept,) = Database().holdings()
    assert kept.trials >= measured and tune(model).exit_code == 0
    first = executor.asked[0]
    earlier = Database().trials(first.kernel, first.target)[: kept.trials]
    assert {outcome.status for _, outcome in earlier} == {"ok"}
    assert {schedule for schedule, _ in earlier} & {trial.schedule for trial in executor.asked} == {first.reference}


@pytest.mark.parametrize(
    "words",
    [
        ["--budget", "soon"],
        ["--budget", "0m"],
        ["--search-space", "3"],
        ["--plot", "plot.txt"],
        ["--plot", "no_such_folder/plot.png"],
        ["--database", "."],
        ["--cpu", "znver2"],
    ],
)
def test_a_wrong_option_is_one_line_and_starts_no_work(model, words):
    result = tune(model, *words)
    assert result.exit_code == 2 and len(result.stderr.splitlines()) == 1 and words[0] in result.stderr
    assert not os.path.exists(Database().path)
