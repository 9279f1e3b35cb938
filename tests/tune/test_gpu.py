"""Tuning for a GPU: on the device where there is one, and otherwise in Triton's interpreter."""

import sys
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from torch import nn
from tuning import only_task

import firesteel
from firesteel.cpu.algorithms import Matmul
from firesteel.cuda.algorithms import Flash
from firesteel.driver.host import resolve_gpu
from firesteel.ir.cubin import Cubin
from firesteel.ir.target import LIBRARIES, TARGETS, gpu_target
from firesteel.tune import builder
from firesteel.tune.database import Database
from firesteel.tune.runner import Runner
from firesteel.tune.session import tune_program
from firesteel.tune.trials import Outcome

pytest.importorskip("triton")

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
AMPERE = gpu_target(80, [LIBRARIES], model="Made-up A")


@pytest.fixture(autouse=True)
def setting(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_DATABASE", str(tmp_path / "tuning.sqlite"))
    monkeypatch.setenv("TRITON_INTERPRET", str(int(DEVICE == "cpu")))
    monkeypatch.setitem(sys.modules, "lightgbm", None)


@pytest.fixture(scope="module")
def runner():
    with closing(Runner(device=DEVICE)) as runner:
        yield runner


def linear(rows=20, depth=16, columns=24):
    return nn.Sequential(nn.Linear(depth, columns), nn.ReLU()).half(), torch.randn(rows, depth).half()


def convolution():
    model = nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()).eval().half()
    return model, torch.randn(1, 8, 3, 4).half().contiguous(memory_format=torch.channels_last)


def task_here(model, x):
    target = resolve_gpu(torch.device(DEVICE))
    if not target.has(LIBRARIES):
        target = replace(target, features=f"{target.features},{LIBRARIES}")
    return only_task(model, x, target=target)


class LaterIsFaster:
    """Each candidate beats those that were measured before it."""

    def __init__(self):
        self.seconds = {}

    def measure(self, trials):
        return zip(trials, self.compare(trials), strict=True)

    def compare(self, trials):
        return [Outcome(self.seconds.setdefault(x.schedule, 0.9 ** len(self.seconds)), "ok", "", 1.0) for x in trials]


def test_space_1_takes_the_first_few_and_space_2_goes_on_to_all():
    (model, x), executor = linear(4096, 512, 512), LaterIsFaster()
    space = only_task(model, x, target=AMPERE).space
    assert len(space.listed) > 3 and "library" in {schedule.algorithm for schedule in (space.default, *space.listed)}
    for search_space, wanted in ((1, space.listed[:3]), (2, space.listed)):
        result = tune_program(model, (x,), target=AMPERE, search_space=search_space, executor=executor)
        assert list(executor.seconds) == [space.default, *wanted]
        assert Database().chosen(space.kernel, AMPERE) == result.kernels[0].best_schedule == wanted[-1]


def test_a_choice_serves_only_its_own_kind_of_gpu():
    space, database = only_task(*linear(4096, 512, 512), target=AMPERE).space, Database()
    database.choose(space.kernel, AMPERE, space.listed[0])
    assert database.chosen(space.kernel, AMPERE) == space.listed[0]
    for other in (replace(AMPERE, cpu="sm_90"), replace(AMPERE, tune="Made-up B"), TARGETS["avx2"]):
        assert database.chosen(space.kernel, other) is None


@pytest.mark.parametrize("change", [None, {"rows": 48}, {"warps": 0}, {"rows": "64"}])
def test_a_recorded_schedule_that_means_nothing_here_is_ignored(change):
    space, database = only_task(*linear(), target=AMPERE).space, Database()
    database.choose(space.kernel, AMPERE, replace(space.default, **change) if change else Matmul())
    assert database.chosen(space.kernel, AMPERE) is None


def test_tuning_for_a_gpu_that_is_not_here_says_so():
    model, x = linear()
    with pytest.raises(firesteel.UnsupportedError, match="Made-up A needs such a GPU"):
        tune_program(model, (x,), target=AMPERE)


@pytest.mark.parametrize("program", [linear, convolution, lambda: (nn.Softmax(1), torch.randn(6, 90))])
def test_every_candidate_is_right_and_is_timed(runner, program):
    task = task_here(*program())
    trials = [task.trial(schedule) for schedule in task.space.listed]
    outcomes = runner.run(trials, builder.build(trials))
    assert trials
    for trial, outcome in zip(trials, outcomes, strict=True):
        assert outcome.status == "ok", f"{trial.schedule}: {outcome.message}"
    assert all(x.seconds > 0 and x.reference_seconds > 0 for x in outcomes)


def test_a_wrong_or_broken_candidate_costs_only_its_own_trial(runner):
    model, x = linear()
    trial, other = task_here(model, x).baseline, task_here(model[0], x).baseline
    right, without_relu = builder.build([trial, other])
    broken = replace(Cubin.of(right.candidate), source="1 / 0", binary=b"no cubin").image()
    images = [right._replace(candidate=without_relu.candidate), right._replace(candidate=broken), right]
    assert [outcome.status for outcome in runner.run([trial] * 3, images)] == ["wrong", "crashed", "ok"]


def test_candidates_that_do_not_build_or_fit_are_dropped():
    task = task_here(*linear())
    (built,) = builder.build([task.trial(Flash())])
    assert built.candidate is None and built.error

    (built,) = builder.build([replace(task.baseline, target=replace(task.baseline.target, l1_bytes=-1))])
    assert built.candidate is None and "shared memory" in built.error


def test_compiling_with_a_search_space_measures_once_and_matches_eager():
    model, x = (part.to(DEVICE) for part in linear())
    counts = []
    for _ in range(2):
        fast = firesteel.compile(model, target="cuda", search_space=2)
        with torch.no_grad():
            torch.testing.assert_close(fast(x), model(x), rtol=1e-2, atol=1e-2)
        assert not fast.report().fallbacks
        (holdings,) = Database().holdings()
        counts.append(holdings.trials)
    assert "sm_" in holdings.cpu and counts[0] == counts[1] > 1
