import sys
from dataclasses import replace

import pytest
import torch
from support import assert_calls_match
from torch import nn
from tuning import FormulaExecutor, made_up_ratio

import firesteel
from firesteel.backends import backend_of
from firesteel.capture.trace import capture
from firesteel.driver.host import resolve_target
from firesteel.driver.options import resolve_options
from firesteel.tune import session, whole_model
from firesteel.tune.database import Database
from firesteel.tune.runner import LocalExecutor
from firesteel.tune.session import tune_program


@pytest.fixture(autouse=True)
def own_database(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_DATABASE", str(tmp_path / "tuning.sqlite"))


def tuned(executor, **settings):
    return tune_program(nn.Linear(128, 192), (torch.randn(96, 128),), search_space=1, executor=executor, **settings)


def test_the_winner_is_recorded_and_the_history_only_falls():
    executor, stages = FormulaExecutor(), []
    result = tuned(executor, progress=lambda progress: stages.append(progress.stage))
    (row,), trial = result.kernels, executor.measured[0]
    assert made_up_ratio(row.best_schedule) == min(made_up_ratio(x.schedule) for x in executor.measured)
    assert row.best_seconds < row.default_seconds and row.trials == result.trials == 32
    assert Database().chosen(trial.kernel, trial.target) == row.best_schedule
    latencies = [seconds for _, seconds in result.history]
    assert latencies == sorted(latencies, reverse=True) and latencies[-1] == pytest.approx(row.best_seconds)
    assert list(dict.fromkeys(stages)) == ["measuring", "searching", "confirming"]


def test_a_rerun_after_ctrl_c_measures_no_candidate_twice():
    first, second = FormulaExecutor(interrupt_at=12), FormulaExecutor()
    with pytest.raises(KeyboardInterrupt):
        tuned(first)
    result = tuned(second)
    before, after = ({trial.schedule for trial in x.measured[1:]} for x in (first, second))
    assert len(before) == 11 and after and not before & after and result.kernels[0].trials == len(before | after)


def test_a_candidate_that_fails_never_wins():
    result = tuned(FormulaExecutor(fails=lambda schedule: True))
    assert result.kernels[0].best_schedule == result.kernels[0].default_schedule
    assert result.failures == {"wrong": result.trials}


def test_a_spent_budget_starts_no_trial():
    assert tuned(FormulaExecutor(), budget_seconds=1e-9).trials == 0


def test_only_the_full_search_needs_lightgbm(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    assert tuned(FormulaExecutor()).trials
    with pytest.raises(firesteel.FiresteelError, match=r"firesteel\[tune\]"):
        firesteel.compile(torch.sin, (torch.randn(99),), search_space=2)


def test_bad_settings_are_named(monkeypatch):
    with pytest.raises(ValueError, match="search_space=True"):
        firesteel.compile(torch.sin, search_space=True)
    monkeypatch.setenv("FIRESTEEL_SEARCH_SPACE", "1")
    assert resolve_options({}).search_space == 1
    monkeypatch.setenv("FIRESTEEL_TUNING_SECONDS", "soon")
    with pytest.raises(ValueError, match="FIRESTEEL_TUNING_SECONDS=soon"):
        tuned(FormulaExecutor())


def test_the_whole_model_picks_the_faster_schedule_and_leaves_no_trace(monkeypatch):
    def program(x, count):
        count += 1
        return (x * 2).sin() + torch.rand(1)

    def made_up_profile(self, program):
        times = {kernel: float(schedule.lanes) for kernel, schedule in program.plan.kernels}
        real(self, program)
        return {**times, None: sum(times.values())}

    real, count, target = whole_model._Example._profile, torch.zeros(1), resolve_target(None, 1)
    monkeypatch.setattr(whole_model._Example, "_profile", made_up_profile)
    traced = capture(program, (torch.randn(500), count), {}, symbolic=lambda leaf, *_: leaf == 0)
    graph, state = traced.lower(), torch.get_rng_state()
    base = dict(backend_of(target).plan(graph).kernels)
    kernel = max(base, key=lambda kernel: base[kernel].lanes)
    slower, faster = (replace(base[kernel], lanes=lanes) for lanes in (2 * base[kernel].lanes, 2))
    assert not whole_model.judge(graph, traced, target, base, {kernel: [slower]}, 0).winners
    assert whole_model.judge(graph, traced, target, base, {kernel: [slower, faster]}, 0).winners[kernel][0] == faster
    assert count == 0 and torch.equal(state, torch.get_rng_state())


def test_the_option_tunes_once_through_each_entry_point(compile_with, monkeypatch):
    class Hasty(LocalExecutor):
        """Measures for real, and finds every candidate promising."""

        def compare(self, trials):
            return [replace(x, seconds=x.reference_seconds / 2) for x in super().compare(trials)]

        def measure(self, trials):
            for trial, outcome in super().measure(trials[:2]):
                statuses.append(outcome.status)
                yield trial, replace(outcome, seconds=outcome.reference_seconds / 2)

    statuses, model, x = [], nn.Sequential(nn.Linear(96, 80), nn.ReLU()), torch.randn(24, 96)
    monkeypatch.setattr(session, "LocalExecutor", Hasty)
    monkeypatch.setitem(session.MOST_TRIALS, 1, 2)
    assert_calls_match(compile_with(model, search_space=1, dynamic=True), model, x)
    assert statuses == ["ok"] * 3
    torch.compiler.reset()
    monkeypatch.setattr(session, "tune", None)
    assert_calls_match(compile_with(model, search_space=1, dynamic=True), model, x)
