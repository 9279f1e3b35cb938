"""A new algorithm is one class and one entry in a list. A new dot instruction is one row and one function."""

from dataclasses import replace
from random import Random
from typing import ClassVar

import pytest
import torch
from plans import algorithms, graph_of
from tuning import only_task

from firesteel.backends import backend_of
from firesteel.capture.trace import capture
from firesteel.cpu import algorithms as listed
from firesteel.cpu import dots
from firesteel.cpu.schedule import CpuSchedule
from firesteel.cpu.stores import emit_stores
from firesteel.driver.host import resolve_target
from firesteel.ir import serial
from firesteel.ir.frozen import frozen
from firesteel.ir.image import Job
from firesteel.ir.target import AMX, DOTS, Dot
from firesteel.ir.verify import verified_job
from firesteel.runtime.variant import Variant
from firesteel.tune import search
from firesteel.tune.database import Database


def run_here(program, x, target):
    """Built in this process, since a worker would not see what a test has added."""
    backend = backend_of(target)
    traced = capture(program, (x,), {}, symbolic=lambda *_: False, strict=True)
    plan = backend.plan(traced.lower())
    entry, *images = map(backend.build, [*backend.runtime_jobs(), *(Job(target, *pair) for pair in plan.kernels)])
    return Variant(plan, traced.signature, images, entry, traced.inputs).function(x), plan


@frozen
class Backwards(CpuSchedule):
    algorithm: ClassVar[str] = "backwards"

    run: int = 1  # points in a task

    @classmethod
    def default(cls, problem):
        return cls(run=5) if len(problem.kernel.axes) == 1 and problem.kernel.axes[0].extent == 100 else None

    def task_grid(self, kernel):
        return (100 // self.run,)

    def choices(self, problem):
        return {"run": (2, 5, 10)}

    def emit(self, point, kernel, scratch):
        for (task,) in point.frame.tasks(self.task_grid(kernel)):
            for at in point.frame.steps(self.run):
                emit_stores(point.at({kernel.axes[0]: 99 - task * self.run - at}), kernel.stores)


def test_an_algorithm_is_planned_built_searched_recorded_and_served(monkeypatch, tmp_path, no_grad):
    monkeypatch.setattr(listed, "ALGORITHMS", (Backwards, *listed.ALGORITHMS))
    x, target = torch.randn(100), resolve_target(None, 2)
    result, plan = run_here(torch.neg, x, target)
    assert torch.equal(result, -x) and algorithms(plan) == ["backwards"]

    space, database = only_task(torch.neg, x).space, Database(tmp_path / "db")
    picks = search.random_picks(space, {}, 50, Random(0))
    assert Backwards(run=10) in picks and "loops" in {pick.algorithm for pick in picks}
    database.choose(space.kernel, target, Backwards(run=10))
    assert database.chosen(space.kernel, target) == Backwards(run=10)
    job = Job(target, *plan.kernels[0])
    assert verified_job(serial.dumps(job), listed.ALGORITHMS) == job


def pairs_by_shifting(code, total, row, column):
    row, column = (code.reinterpret(x, "i32") for x in (row, column))
    for half in (lambda x: code.binary("shl", x, 16), lambda x: code.binary("and", x, -1 << 16)):
        total = code.intrinsic("fma", *(code.reinterpret(half(x), "float") for x in (row, column)), total)
    return total


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(lambda: torch.nn.Linear(202, 70), (13, 202)), (lambda: torch.nn.Conv2d(24, 40, 3, 2, 1), (2, 24, 9, 11))],
)
def test_a_dot_instruction_is_chosen_packed_for_and_emitted(layer, shape, monkeypatch, no_grad):
    monkeypatch.setitem(DOTS, "shifts", Dot("shifts", "", "bfloat16", depth=2, rate=3))
    monkeypatch.setitem(dots.EMITTERS, "shifts", pairs_by_shifting)
    model, x, target = layer().bfloat16(), torch.randn(shape).bfloat16(), resolve_target(None, 2).without(AMX.feature)
    result, plan = run_here(model, x, replace(target, winograd=False))
    assert [x.instruction for _, x in plan.kernels if x.algorithm == "matmul"] == ["shifts"]
    torch.testing.assert_close(result, model(x), rtol=2e-2, atol=1e-2)
    plan = backend_of(target).plan(graph_of(model.float(), x.float()))
    assert [x.instruction for _, x in plan.kernels if x.algorithm == "matmul"] == ["fma"]
