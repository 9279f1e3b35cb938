import os
import platform
import re
from contextlib import closing
from random import Random

import pytest
import torch
import torch.nn.functional as F
from quantizing import Tied, words
from torch import nn
from tuning import linear_task, only_task

from firesteel.build import cache
from firesteel.cpu.algorithms import Attention
from firesteel.cpu.emit import emit_kernel
from firesteel.driver.options import resolve_options
from firesteel.inspection.program import plan_program
from firesteel.ir.image import Image
from firesteel.tune.builder import build
from firesteel.tune.operands import MARGIN, Operands
from firesteel.tune.runner import LocalExecutor, Runner
from firesteel.tune.search import random_picks
from firesteel.tune.session import tasks_of
from firesteel.tune.trials import Outcome, Trial, time_ratio

SAMPLES = int(os.environ.get("TUNING_SAMPLES", "4"))
X86 = platform.machine() == "x86_64"
TRAP = Image(b"\x0f\x0b" if X86 else bytes(4), 0)
SPIN = Image(b"\xeb\xfe" if X86 else b"\0\0\0\x14", 0)
RETURN = Image(b"\xc3" if X86 else b"\xc0\x03\x5f\xd6", 0)


def image(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


PROGRAMS = {
    "linear": lambda: (nn.Sequential(nn.Linear(130, 70), nn.Tanh()), torch.randn(37, 130)),
    "bfloat16": lambda: (nn.Linear(132, 70).bfloat16(), torch.randn(19, 132).bfloat16()),
    "product": lambda: (lambda a, b: a @ b.mT, torch.randn(2, 21, 70), torch.randn(2, 45, 70)),
    "3x3": lambda: (nn.Sequential(nn.ReLU(), nn.Conv2d(24, 40, 3, padding=1)), image(1, 24, 11, 13)),
    "depthwise": lambda: (nn.Conv2d(40, 40, 3, padding=1, groups=40), image(1, 40, 13, 13)),
    "attention": lambda: (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        *torch.randn(3, 1, 2, 50, 24),
    ),
    "softmax": lambda: (lambda x: x.softmax(1), torch.randn(9, 50, 7)),
    "logarithm": lambda: (torch.log, torch.rand(30, 70)),
    "transposing": lambda: (lambda x: x.t().contiguous(), torch.randn(70, 90)),
    "resizing": lambda: (nn.Upsample(scale_factor=2, mode="bilinear"), torch.randn(1, 3, 37, 60)),
    "lookup": lambda: (nn.Embedding(50, 40), torch.randint(50, (3, 11))),
}


@pytest.fixture(scope="module")
def executor():
    with closing(LocalExecutor()) as made:
        yield made


@pytest.mark.parametrize("name", PROGRAMS)
def test_random_schedules_build_and_agree_with_the_default(name, executor):
    task = only_task(*PROGRAMS[name]())
    trials = [task.trial(schedule) for schedule in random_picks(task.space, {}, SAMPLES, Random(0))]
    assert len(trials) >= 4
    for trial, outcome in executor.measure(trials):
        assert outcome.status == "ok" and outcome.seconds > 0 < outcome.reference_seconds, (trial.schedule, outcome)


def test_quantised_kernels_get_whole_buffers_and_only_integer_schedules(executor):
    options = resolve_options({"quantize": "int4"})
    with torch.no_grad():
        program = plan_program(Tied(words=2000, hidden=1000), (words(9),), {}, options)
    graph, target = program.stages["graph"], program.traced.target
    tasks = [x for x in tasks_of(graph, program.plan, target) if "uint8" in x.space.kernel.buffers]
    lengths = {x.result.shape[0] for x in graph.nodes if x.result.dtype == "uint8"}
    for kernel in (task.space.kernel for task in tasks):
        operands, at = Operands(kernel, {}, positive=False), kernel.buffers.index("uint8")
        assert len(operands.tensors[at]) - operands.starts[at] - MARGIN + 1 in lengths
    trials = [
        x.trial(pick)
        for x in tasks
        if x.space.kernel.anchor is not None
        for pick in random_picks(x.space, {}, 2, Random(0))
    ]
    assert len(tasks) == 4 and {trial.schedule.algorithm for trial in trials} == {"quantized"}
    assert all(outcome.status == "ok" for _, outcome in executor.measure(trials))


@pytest.mark.parametrize("name", ["linear", "product", "3x3", "attention", "transposing"])
def test_the_declared_scratch_memory_covers_what_the_emitter_takes(name):
    space = only_task(*PROGRAMS[name]()).space
    for schedule in [x for x in random_picks(space, {}, 12, Random(1)) if x.algorithm != "loops"][:6]:
        blocks = re.findall(r"alloca float, i64 (\d+)", emit_kernel(space.kernel, schedule, space.target))
        assert 0 < 4 * sum(map(int, blocks)) <= schedule.scratch_bytes(space.kernel) + 1024, schedule


def test_candidates_that_fail_are_named_and_the_rest_are_still_measured():
    trial = linear_task().baseline
    (good,) = build([trial])
    images = [good._replace(candidate=code) for code in (RETURN, SPIN, TRAP)]
    with closing(Runner(hang_seconds=0.2)) as runner:
        outcomes = runner.run([trial] * 4, [*images, good])
        pid = runner.pid
        finals = runner.compare([trial] * 2, [images[0], good])
        assert runner.pid == pid
    assert [outcome.status for outcome in outcomes] == ["wrong", "hung", "crashed", "ok"]
    assert [outcome.status for outcome in finals] == ["wrong", "ok"]
    assert "differ" in outcomes[0].message and "signal" in outcomes[2].message


def test_a_kernel_that_is_slightly_off_is_wrong(executor):
    right, off = (only_task(lambda x, by=by: x * by, torch.randn(40, 40)).baseline for by in (1e-6, 1.01e-6))
    ours, theirs = build([right, off])
    assert executor.runner.run([right], [ours._replace(candidate=theirs.candidate)])[0].status == "wrong"


def test_a_schedule_that_no_emitter_takes_is_unbuildable(executor):
    task = linear_task()
    ((_, outcome),) = executor.measure([task.trial(Attention())])
    assert outcome.status == "unbuildable" and outcome.seconds is None


def test_candidates_stay_out_of_the_disk_cache():
    task = linear_task()
    build([task.baseline])
    before = sorted(os.walk(cache.directory()))
    assert all(x.candidate for x in build([task.trial(s) for s in random_picks(task.space, {}, 2, Random(2))]))
    assert sorted(os.walk(cache.directory())) == before


def test_trials_and_outcomes_survive_json():
    trial, outcome = linear_task().baseline, Outcome(1e-3, "ok", "", 2e-3)
    assert (Trial.from_json(trial.to_json()), Outcome.from_json(outcome.to_json())) == (trial, outcome)


def test_neither_drift_nor_an_interrupted_reference_flatters_a_candidate():
    assert time_ratio([(0.9, 1), (1.8, 2), (1.35, 1.5)]) == pytest.approx(0.9)
    assert time_ratio([(1.5, 1), (1.5, 9), (1.5, 7)]) == 1.5
    assert time_ratio([(1, 2), (2, 2), (2, 2)]) == 1
