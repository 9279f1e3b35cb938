"""The last comparison: finalists run inside the whole program, whose caches no single kernel's timing can imitate."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple, TypeAlias

import torch

from firesteel.backends import backend_of
from firesteel.capture.result import Capture
from firesteel.driver.host import resolve_target
from firesteel.driver.pipeline import may_run
from firesteel.errors import BuildError
from firesteel.ir.graph import Graph
from firesteel.ir.image import Image, Job
from firesteel.ir.kernel import Kernel
from firesteel.ir.plan import Invoke, Launch, Plan
from firesteel.ir.schedule import Schedule
from firesteel.ir.signature import Container, Size, Tensor
from firesteel.ir.target import Target
from firesteel.runtime.variant import Variant
from firesteel.tune.builder import build_uncached, entry_point
from firesteel.tune.trials import time_ratio

Schedules: TypeAlias = Mapping[Kernel, Schedule]

_FEWEST_TURNS, _FEWEST_ROUNDS, _MOST_ROUNDS = 2, 5, 100
_BAND_PERCENTS = (0, 20, 35, 60, 100)
_CONFIRMING = 0.2  # of the time, for all the winners together
_KERNEL_GAIN, _MODEL_GAIN = 0.99, 0.997  # the ratios that count as faster
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}  # of the norm


class ModelVerdict(NamedTuple):
    winners: dict[Kernel, tuple[Schedule, float]]  # each with its time over that of the schedule that it replaces
    note: str
    seconds: tuple[float, float] | None = None  # of a whole call, before and after


def can_run(plan: Plan, target: Target) -> bool:
    """Not for another machine, and not where calling the program many times might have effects of its own."""
    if target.is_gpu:  # its runtime does not time single launches
        return False
    host = resolve_target(None, torch.get_num_threads())
    calls = [step.call.operator for step in plan.steps if isinstance(step, Invoke)]
    if target.triple != host.triple or target.vector_bytes > host.vector_bytes:
        return False
    settings = {"winograd": target.winograd, "band_percent": target.band_percent}
    same = replace(resolve_target(target.name, host.threads), **settings) == target  # type: ignore[arg-type]
    return same and all(name.startswith("aten.") for name in calls) and may_run(plan, target)


def judge(
    graph: Graph,
    traced: Capture,
    target: Target,
    base: Schedules,
    finalists: Mapping[Kernel, Sequence[Schedule]],
    seconds: float,
) -> ModelVerdict | None:
    """Which finalists to keep in the place of `base`. None if the program rejects its own example."""
    deadline = time.monotonic() + seconds
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        example = _Example(graph, traced, target)
        before = example.program(base)
        try:
            expected = example.results(before)
        except Exception:
            return None
        # In each turn every kernel tries its next finalist against its best so far, all in one program.
        winners: dict[Kernel, tuple[Schedule, float]] = {}
        best, after = dict(base), before
        turns, last = max(map(len, finalists.values())), deadline - _CONFIRMING * seconds
        for at in range(turns):
            if at >= _FEWEST_TURNS and time.monotonic() > last:
                break
            team = {kernel: ranked[at] for kernel, ranked in finalists.items() if at < len(ranked)}
            rounds = example.rounds([after, example.program(best | team)], (last - time.monotonic()) / (turns - at))
            for kernel, schedule in team.items():
                if (ratio := time_ratio([(new[kernel], old[kernel]) for old, new in rounds])) < _KERNEL_GAIN:
                    winners[kernel] = schedule, ratio * winners.get(kernel, (None, 1.0))[1]
            if (improved := best | {kernel: schedule for kernel, (schedule, _) in winners.items()}) != best:
                best, after = improved, example.program(improved)
        if not winners:
            return ModelVerdict({}, "No finalist was faster inside the model.")
        if not example.agrees(after, expected):
            return ModelVerdict({}, "The tuned model's results differed from the default's.")
        rounds = example.rounds([before, after], deadline - time.monotonic())
    whole, ratio = median(row[0][None] for row in rounds), median(row[1][None] / row[0][None] for row in rounds)
    if ratio > _MODEL_GAIN:
        return ModelVerdict({}, "The whole model was no faster with the finalists.", (whole, whole))
    return ModelVerdict(winners, "Confirmed in the whole model.", (whole, whole * ratio))


def best_bands(graph: Graph, traced: Capture, target: Target, seconds: float) -> Target:
    """The target with the size of bands under which the whole program is fastest, with default schedules."""
    options: dict[tuple[tuple[Kernel, Schedule], ...], Target] = {}
    for percent in (target.band_percent, *_BAND_PERCENTS):
        option = replace(target, band_percent=percent)
        options.setdefault(backend_of(option).plan(graph).kernels, option)
    if len(options) == 1:
        return target
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        example = _Example(graph, traced, target)
        programs = [example.program(dict(kernels), option) for kernels, option in options.items()]
        try:
            rounds = example.rounds(programs, seconds)
        except Exception:  # the program rejects its own example
            return target
    ratios = [time_ratio([(row[at][None], row[0][None]) for row in rounds]) for at in range(len(programs))]
    return list(options.values())[ratios.index(min(ratios))] if min(ratios) < _KERNEL_GAIN else target


class _Program(NamedTuple):
    plan: Plan
    variant: Variant


class _Example:
    """Runs the traced call under any schedules. What the program writes is a copy, and is put back for each run."""

    def __init__(self, graph: Graph, traced: Capture, target: Target) -> None:
        self._graph, self._traced, self._target = graph, traced, target
        self._images: dict[tuple[Kernel, Schedule], Image] = {}
        self._inputs: list[torch.Tensor] = []
        self._copies: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._random_state = torch.get_rng_state()

    def program(self, schedules: Schedules, target: Target | None = None) -> _Program:
        plan = backend_of(target or self._target).plan(self._graph, lambda problem: schedules[problem.kernel])
        self._build([pair for pair in plan.kernels if pair not in self._images])
        if not self._inputs:
            written = [self._traced.inputs[position].untyped_storage() for position in plan.written]
            self._copies = {storage: storage.clone() for storage in written}
            self._inputs = [self._stand_in(x) for x in self._traced.inputs]
        signature = replace(
            self._traced.signature,
            args=(*map(Tensor, range(len(self._inputs))), *map(Size, self._graph.hints)),
            kwargs=(),
            guards=(),
            effects=(),
            result=Container(tuple, tuple(map(Tensor, range(len(plan.outputs))))),
        )
        images = [self._images[pair] for pair in plan.kernels]
        return _Program(plan, Variant(plan, signature, images, entry_point(), self._inputs, trusted=True))

    def results(self, program: _Program) -> list[torch.Tensor]:
        self._reset()
        outputs = program.variant.function(*self._inputs, *self._graph.hints.values())
        return [x.clone() for x in (*outputs, *(self._inputs[position] for position in program.plan.written))]

    def agrees(self, program: _Program, expected: Sequence[torch.Tensor]) -> bool:
        try:
            actual = self.results(program)
        except Exception:  # such as a branch flipped by rounding
            return False
        plan = program.plan
        types = {getattr(torch, dtype) for kernel, _ in plan.kernels for dtype in kernel.buffers}
        tolerance = max(_TOLERANCES.get(dtype, 0.0) for dtype in types)
        return all(_is_close(a, b, tolerance) for a, b in zip(actual, expected, strict=True))

    def rounds(self, programs: Sequence[_Program], seconds: float) -> list[list[dict[Kernel | None, float]]]:
        """For each round and program, the seconds in each kernel, and under None those of the whole call."""
        deadline, rows = time.monotonic() + seconds, []  # type: ignore[var-annotated]
        while len(rows) < _FEWEST_ROUNDS or (len(rows) < _MOST_ROUNDS and time.monotonic() < deadline):
            order = -1 if len(rows) % 2 else 1
            rows.append([self._profile(program) for program in programs[::order]][::order])
        return rows

    def _profile(self, program: _Program) -> dict[Kernel | None, float]:
        arguments, plan = (*self._inputs, *self._graph.hints.values()), program.plan
        self._reset()
        program.variant.function(*arguments)  # the caches are then as this program leaves them
        self._reset()
        start = time.perf_counter()
        spans = program.variant.profile(*arguments)
        seconds: dict[Kernel | None, float] = defaultdict(lambda: 1e-9, {None: time.perf_counter() - start})
        for at, span in spans.items():
            if isinstance(step := plan.steps[at], Launch):
                seconds[plan.kernels[step.kernel][0]] += span
        return seconds

    def _build(self, pairs: Sequence[tuple[Kernel, Schedule]]) -> None:
        for pair, image in zip(pairs, build_uncached([Job(self._target, *pair) for pair in pairs]), strict=True):
            if isinstance(image, str):
                raise BuildError(f"Could not build a kernel for tuning's last comparison: {image}")
            self._images[pair] = image

    def _stand_in(self, x: torch.Tensor) -> torch.Tensor:
        if (copy := self._copies.get(x.untyped_storage())) is None:
            return x
        return torch.empty(0, dtype=x.dtype, device="cpu").set_(copy, x.storage_offset(), x.shape, x.stride())

    def _reset(self) -> None:
        torch.set_rng_state(self._random_state)
        for original, copy in self._copies.items():
            copy.copy_(original)


def _is_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    if not actual.is_floating_point():
        return torch.equal(actual, expected)
    finite = expected.isfinite()
    a, b = actual.double().where(finite, 0), expected.double().where(finite, 0)
    return torch.equal(actual.isfinite(), finite) and bool((a - b).norm() <= tolerance * b.norm())
