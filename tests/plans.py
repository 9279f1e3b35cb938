"""Looking at the plan of a program, and running it under schedules other than the default."""

from dataclasses import replace

import pytest
import torch

from firesteel.backends import backend_of
from firesteel.capture.trace import capture
from firesteel.driver.host import resolve_target
from firesteel.ir.plan import Launch
from firesteel.ir.target import TARGETS


def _runs_here(name):
    try:
        resolve_target(name, 1)
    except Exception:
        return False
    return True


on_each_target = pytest.mark.parametrize("target", [name for name in TARGETS if name != "cuda" and _runs_here(name)])


def graph_of(function, *args):
    with torch.no_grad():
        return capture(function, args, {}, symbolic=lambda *_: False, strict=True).lower()


def plan_of(function, *args, target="avx512", threads=2):
    return backend_of(replace(TARGETS[target], threads=threads)).plan(graph_of(function, *args))


def launches(plan):
    return [step for step in plan.steps if isinstance(step, Launch)]


def algorithms(plan):
    return [plan.kernels[step.kernel][1].algorithm for step in launches(plan)]
