"""Kernels to tune, and an executor whose timings are a formula."""

from math import log2

import torch
from plans import graph_of

from firesteel.backends import backend_of
from firesteel.driver.host import resolve_target
from firesteel.tune.session import tasks_of
from firesteel.tune.trials import Outcome


def only_task(function, *args, target=None):
    """The last kernel of a program that has an anchor, or else its last."""
    graph, target = graph_of(function, *args), target or resolve_target(None, 2)
    tasks = tasks_of(graph, backend_of(target).plan(graph), target)
    return ([task for task in tasks if task.space.kernel.anchor is not None] or tasks)[-1]


def linear_task(rows=96, depth=128, columns=192, target=None):
    return only_task(torch.nn.Linear(depth, columns), torch.randn(rows, depth), target=target)


def made_up_ratio(schedule):
    """Fastest at a corner of the space that no default is in."""
    distances = abs(schedule.rows - 3) / 8, abs(schedule.vectors - 2) / 4, abs(log2(schedule.row_block) - 1) / 8
    return 0.5 + sum(distances) + 0.1 * (schedule.prefetch + (schedule.unroll != 2) + schedule.stage_left)


class FormulaExecutor:
    """`interrupt_at` is the number of trials after which the user presses Ctrl-C."""

    def __init__(self, interrupt_at=None, fails=lambda schedule: False):
        self.measured, self.interrupt_at, self.fails = [], interrupt_at, fails

    def measure(self, trials):
        for trial in trials:
            if len(self.measured) == self.interrupt_at:
                raise KeyboardInterrupt
            self.measured.append(trial)
            yield trial, self.compare([trial])[0]

    def compare(self, trials):
        return [
            Outcome(None, "wrong", "made up")
            if trial.schedule != trial.reference and self.fails(trial.schedule)
            else Outcome(made_up_ratio(trial.schedule), "ok", "", made_up_ratio(trial.reference))
            for trial in trials
        ]

    def close(self):
        pass
