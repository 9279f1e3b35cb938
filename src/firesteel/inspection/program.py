"""Compiles a program and keeps the output of every stage, which an ordinary compile discards."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from firesteel.backends import backend_of
from firesteel.driver.interpreter import compile_settings
from firesteel.driver.options import Options
from firesteel.driver.pipeline import TracedVariant, building, fallback_for, trace_variant
from firesteel.driver.report import Ledger
from firesteel.ir.graph import Call
from firesteel.ir.plan import Invoke, Launch, Plan
from firesteel.passes.lowering import Lowered
from firesteel.runtime.variant import Span, Variant
from firesteel.runtime.weights import Weights
from firesteel.tune.choices import Choices
from firesteel.tune.source import tuned_schedules


class Stopwatch(Ledger):
    """A ledger that also keeps when each stage ran."""

    def __init__(self) -> None:
        super().__init__()
        self.spans: list[Span] = []

    @contextmanager
    def stage(self, name: str, within: str | None = None) -> Iterator[None]:
        begin = time.monotonic_ns()
        with super().stage(name, within):
            yield
        self.spans.append(Span(name, None, begin, time.monotonic_ns()))


class ProgramPart(NamedTuple):
    """A launch of a kernel, or a call to PyTorch."""

    number: int  # in the order of running; the commands show it
    position: int  # in the plan's steps
    step: Launch | Invoke
    source: Lowered | Call

    @property
    def operators(self) -> list[str]:
        """Each with its line, in the program's order."""
        if isinstance(self.source, Call):
            return [f"{self.source.call.operator} ({self.source.call.origin})"]
        parts = sorted(self.source.parts, key=lambda value: value.number)
        return list(dict.fromkeys(value.origin for value in parts if value.origin))

    @property
    def origin(self) -> str:
        """Its main operator."""
        return self.operators[0] if isinstance(self.source, Call) else self.source.origin or "copy"


class Program(NamedTuple):
    traced: TracedVariant
    stages: Mapping[str, Any]  # what each stage made
    plan: Plan
    pieces: list[ProgramPart]
    stopwatch: Stopwatch

    def algorithm(self, piece: ProgramPart) -> str:
        return self.plan.kernels[piece.step.kernel][1].algorithm if isinstance(piece.step, Launch) else "PyTorch"


def plan_program(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], options: Options
) -> Program:
    """The plan of a first call, with fixed sizes. A plan from the cache would lack its kernels' expressions."""
    stopwatch, stages = Stopwatch(), dict[str, Any]()
    with compile_settings():
        traced = trace_variant(
            model, args, kwargs, options, stopwatch, schedules=tuned_schedules, symbolic=lambda *_: False
        )
        stages["capture"] = traced.capture.record
        with stopwatch.stage("lower"):
            stages["graph"] = traced.capture.lower()
        with stopwatch.stage("optimize"):
            plan = _plan(traced, stages)
            if retry := fallback_for(plan, traced):
                traced, plan = retry, _plan(retry, stages)
            stages["plan"] = plan
    steps = [(at, step) for at, step in enumerate(plan.steps) if isinstance(step, Launch | Invoke)]
    pairs = enumerate(zip(steps, stages["merging"], strict=True))
    return Program(
        traced, stages, plan, [ProgramPart(number, *step, source) for number, (step, source) in pairs], stopwatch
    )


def _plan(traced: TracedVariant, stages: dict[str, Any]) -> Plan:
    target = (choices := Choices()).adjusted(traced.capture.fingerprint, traced.target)
    return backend_of(target).plan(stages["graph"], choices, stages.__setitem__)


def timed_variant(program: Program, options: Options) -> Variant:
    capture, plan, stage = program.traced.capture, program.plan, program.stopwatch.stage
    with compile_settings():
        with stage("build"), building(plan, program.traced.target) as built:
            entry, *images = built()
        with stage("prepare"):
            weights = Weights(plan)
            weights.prepare(capture.inputs)
        with stage("load"):
            return Variant(
                plan, capture.signature, images, entry, capture.inputs,
                freeze=options.freeze, weights=weights, modes=program.traced.modes, timed=True,
            )  # fmt: skip
