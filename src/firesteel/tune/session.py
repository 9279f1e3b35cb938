"""Tuning one program: measure its kernels, search within the budget, and confirm the winners."""

import gc
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from math import inf, prod
from random import Random
from typing import Any, NamedTuple

import torch

from firesteel.backends import backend_of
from firesteel.capture.result import Capture
from firesteel.errors import UnsupportedError
from firesteel.ir.cost import guess, volume
from firesteel.ir.dtypes import BYTES
from firesteel.ir.graph import Graph, Input
from firesteel.ir.kernel import Kernel
from firesteel.ir.loop import with_turn
from firesteel.ir.plan import Launch, Plan, Prepared
from firesteel.ir.schedule import Problem, Schedule
from firesteel.ir.target import INTERPRETED, Target
from firesteel.runtime.packing import packed_shape
from firesteel.tune import search, whole_model
from firesteel.tune.cost_model import CostModel
from firesteel.tune.database import Database
from firesteel.tune.runner import LocalExecutor
from firesteel.tune.scheduler import BATCH, MOST_TRIALS, Task, next_tasks
from firesteel.tune.space import Space
from firesteel.tune.trials import Executor, Outcome, Trial

BUDGET_SECONDS = {1: 60.0, 2: 200.0}  # by search space
GPU_BUDGET_SECONDS = {1: 180.0, 2: 900.0}  # Triton takes about a second to build a candidate
_SEARCH_ENDS, _FINALS_END = 0.55, 0.62  # as shares of the budget; the rest is for the whole model
_BANDING = 0.03  # of the budget, for timing sizes of bands
_KERNELS_A_ROUND = 4  # unless the executor has a `width` that asks for more trials at once
_FINALISTS, _IN_THE_MODEL = 4, 10
_NEAR_TIE = 1.04  # such a candidate may still win where other kernels have used the caches
_BORROWED = 3
_CLEAR_GAIN = 0.97  # what a finalist must reach where the whole model cannot be run


class KernelResult(NamedTuple):
    origin: str
    uses: int
    default_seconds: float  # of one use; 0 if it was not measured
    best_seconds: float
    default_schedule: Schedule
    best_schedule: Schedule
    trials: int


class Progress(NamedTuple):
    stage: str  # "measuring", "searching" or "confirming"
    trials: int
    elapsed_seconds: float
    budget_seconds: float
    default_seconds: float  # the model's latency, as the sum over its kernels
    best_seconds: float


class TuningResult(NamedTuple):
    kernels: tuple[KernelResult, ...]  # the costliest first
    history: tuple[tuple[int, float], ...]  # the trials so far, and the model's estimated latency
    trials: int  # measured in this run
    failures: dict[str, int]  # how many of those had each status but "ok"
    seconds: float  # that tuning took
    model_seconds: tuple[float, float] | None  # of a whole call before and after, if it was run
    note: str  # what the last comparison found


def tune_program(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: Target | str | None = None,
    search_space: int = 2,
    quantize: str | None = None,
    **settings: Any,
) -> TuningResult:
    """Tune `model` at the sizes of `inputs`. The settings are those of `tune`."""
    from firesteel.capture.trace import capture
    from firesteel.driver.host import target_for
    from firesteel.driver.interpreter import compile_settings
    from firesteel.driver.options import Options
    from firesteel.driver.quantization import input_names, quantized

    with torch.no_grad(), compile_settings():
        traced = capture(model, tuple(inputs), kwargs or {}, symbolic=lambda *_: False)
        traced = quantized(traced, options := Options(quantize=quantize), input_names(traced))
        if not isinstance(target, Target):
            target = target_for(replace(options, target=target), traced.device)
        return tune(traced.lower(), traced, target, search_space=search_space, **settings)


def tune(
    graph: Graph,
    traced: Capture | None,
    target: Target,
    *,
    search_space: int,
    budget_seconds: float | None = None,
    database: Database | None = None,
    executor: Executor | None = None,
    progress: Callable[[Progress], None] | None = None,
    seed: int = 0,
    skip_settled: bool = False,
) -> TuningResult:
    """Go on from what `database` holds. With `skip_settled`, kernels that were tuned before are left as they are.

    The last comparison runs the whole program on the inputs of `traced`, if there is one.
    """
    if search_space not in MOST_TRIALS:
        raise ValueError(f"search_space={search_space!r} is not valid for tuning. Choose 1 or 2.")
    budget = _budget(search_space, target) if budget_seconds is None else budget_seconds
    with ExitStack() as stack:
        stack.enter_context(_collecting_garbage())
        database = Database() if database is None else database
        if executor is None:
            executor = stack.enter_context(closing(LocalExecutor(_device_for(target, traced))))
        if traced is not None:
            started, target = time.monotonic(), database.with_chosen_bands(traced.fingerprint, target)
            if isinstance(executor, LocalExecutor) and whole_model.can_run(backend_of(target).plan(graph), target):
                before, target = target, whole_model.best_bands(graph, traced, target, _BANDING * budget)
                if target != before:
                    database.choose_bands(traced.fingerprint, target)
            budget = max(budget - (time.monotonic() - started), budget / 2)
        session = _Session(graph, target, search_space, budget, database, executor, progress, seed)
        return session.run(traced, skip_settled)


def _device_for(target: Target, traced: Capture | None) -> str | None:
    """Where a GPU's kernels are timed: on the program's own device if that is known, or else on one of its kind."""
    if not target.is_gpu:
        return None
    if target.has(INTERPRETED):
        return "cpu"
    if traced is not None and traced.device.type == "cuda":
        return str(traced.device)
    for index in range(torch.cuda.device_count()):
        if torch.cuda.get_device_name(index) == target.tune:
            return f"cuda:{index}"
    raise UnsupportedError(f"Tuning for {target.tune or target.cpu} needs such a GPU, and this machine has none.")


@contextmanager
def _collecting_garbage() -> Iterator[None]:
    """A compile turns the cycle collector off, which minutes of tuning cannot afford."""
    collecting = gc.isenabled()
    gc.enable()
    try:
        yield
    finally:
        if not collecting:
            gc.disable()


def _budget(search_space: int, target: Target) -> float:
    text = os.environ.get("FIRESTEEL_TUNING_SECONDS")
    try:
        seconds = float(text) if text else (GPU_BUDGET_SECONDS if target.is_gpu else BUDGET_SECONDS)[search_space]
    except ValueError:
        seconds = 0.0
    if not 0 < seconds < inf:
        raise ValueError(f"FIRESTEEL_TUNING_SECONDS={text} is not valid. Give a positive number of seconds.")
    return seconds


def tasks_of(graph: Graph, plan: Plan, target: Target) -> list[Task]:
    """One for each distinct kernel of the default plan."""
    hints, launches = with_turn(graph.hints), [step for step in plan.steps if isinstance(step, Launch)]
    uses, origins = Counter[int](), {step.kernel: step.origin for step in launches[::-1]}
    for step in launches:
        uses[step.kernel] += guess(step.loop.turns, hints) if step.loop else 1
    weights = [node.result for node in graph.nodes if isinstance(node, Input) and node.weight]
    packings = [buffer.packing for buffer in plan.buffers if isinstance(buffer, Prepared) and buffer.packing]
    weight_bytes = max(
        sum(volume(value.shape, hints) * BYTES.get(value.dtype, 8) for value in weights),
        sum(prod(packed_shape(packing)) * BYTES[packing.dtype] for packing in packings),
    )
    tasks, arena = [], guess(plan.arena_bytes, hints)
    for at, (kernel, default) in enumerate(plan.kernels):
        sizes = tuple(guess(symbol, hints) for symbol in kernel.symbols)
        baseline = Trial(kernel, sizes, target, default, default, weight_bytes, arena)
        tasks.append(Task(Space(Problem(kernel, target, hints), default), baseline, origins[at], uses[at]))
    return tasks


class _Session:
    def __init__(
        self,
        graph: Graph,
        target: Target,
        search_space: int,
        budget: float,
        database: Database,
        executor: Executor,
        progress: Callable[[Progress], None] | None,
        seed: int,
    ) -> None:
        self.started, self.budget, self.seed, self.random = time.monotonic(), budget, seed, Random(seed)
        self.graph, self.target, self.search_space = graph, target, search_space
        self.database, self.executor, self.progress = database, executor, progress
        self.plan = backend_of(target).plan(graph)
        self.tasks = {task.space.kernel: task for task in tasks_of(graph, self.plan, target)}
        self.model: CostModel | None = None
        self.statuses: Counter[str] = Counter()
        self.history: list[tuple[int, float]] = []

    def run(self, traced: Capture | None, skip_settled: bool) -> TuningResult:
        database, target = self.database, self.target
        tasks = [task for task in self.tasks.values() if task.space.listed or task.space.choices(task.space.default)]
        if skip_settled:
            tasks = [task for task in tasks if not database.is_settled(task.space.kernel, target, self.search_space)]
        if self.search_space == 2 and any(task.space.is_searched for task in tasks):
            self.model = CostModel(self.seed)
        self.resume(tasks)
        self.search([task for task in tasks if task.seconds])
        verdict = self.confirm(traced, tasks)
        for kernel in (task.space.kernel for task in tasks):
            database.choose(kernel, target, verdict.winners[kernel][0] if kernel in verdict.winners else None)
            database.settle(kernel, target, self.search_space)
        kernels = []
        for kernel, task in self.tasks.items():
            default, seconds = task.space.default, task.seconds
            best, ratio = verdict.winners.get(kernel, (database.chosen(kernel, target) or default, 1.0))
            kernels.append(
                KernelResult(task.origin, task.uses, seconds, seconds * ratio, default, best, len(task.ratios))
            )
        kernels.sort(key=lambda row: -row.uses * row.default_seconds)
        failures = {status: count for status, count in self.statuses.items() if status != "ok"}
        facts = self.statuses.total(), failures, time.monotonic() - self.started, verdict.seconds, verdict.note
        return TuningResult(tuple(kernels), tuple(self.history), *facts)

    def left(self, share: float) -> float:
        return self.started + share * self.budget - time.monotonic()

    def report(self, stage: str) -> None:
        best = sum(task.model_seconds for task in self.tasks.values())
        if stage == "searching":
            self.history.append((self.statuses.total(), best))
        if self.progress is not None:
            default, elapsed = sum(x.uses * x.seconds for x in self.tasks.values()), time.monotonic() - self.started
            self.progress(Progress(stage, self.statuses.total(), elapsed, self.budget, default, best))

    def resume(self, tasks: Sequence[Task]) -> None:
        """Time each kernel's default, and take up what earlier runs measured."""
        for trial, outcome in self.executor.measure([task.baseline for task in tasks]):
            task = self.tasks[trial.kernel]
            task.seconds = outcome.reference_seconds or outcome.seconds or 0.0
            self.database.add(trial.kernel, self.target, trial.schedule, outcome)
            self.report("measuring")
        for task in tasks:
            records = self.database.trials(task.space.kernel, self.target) if task.seconds else []
            for schedule, outcome in records:
                if schedule != task.space.default and task.ratios.get(schedule) != inf:
                    self.note(task, schedule, outcome)

    def note(self, task: Task, schedule: Schedule, outcome: Outcome) -> None:
        task.note(schedule, outcome)
        if self.model is not None:
            self.model.add(task.space, schedule, task.ratios[schedule])

    def record(self, task: Task, schedule: Schedule, outcome: Outcome) -> None:
        """Times are scaled to the moment when the default was measured, so that records can be compared."""
        if outcome.status == "ok":
            outcome = replace(outcome, seconds=task.ratio_of(outcome) * task.seconds, reference_seconds=task.seconds)
        self.database.add(task.space.kernel, self.target, schedule, outcome)
        self.note(task, schedule, outcome)

    def search(self, tasks: Sequence[Task]) -> None:
        count = max(_KERNELS_A_ROUND, getattr(self.executor, "width", 0) // BATCH)
        self.report("searching")
        while self.left(_SEARCH_ENDS) > 0 and (chosen := next_tasks(tasks, count, self.search_space)):
            trials = [task.trial(schedule) for task in chosen for schedule in self.propose(task)]
            for trial, outcome in self.executor.measure(trials):
                self.record(self.tasks[trial.kernel], trial.schedule, outcome)
                self.statuses[outcome.status] += 1
                self.report("searching")
                if self.left(_SEARCH_ENDS) < 0 and self.left(_FINALS_END) < 0.05 * self.budget:
                    break

    def propose(self, task: Task) -> list[Schedule]:
        space = task.space
        if not space.is_searched:
            schedules = search.listed(space, task.ratios, BATCH, self.search_space)
        elif self.model is None:
            schedules = search.nearby(space, task.ratios, BATCH, self.borrowed(task))
        else:
            schedules = search.evolved(space, task.ratios, BATCH, self.random, self.model, self.borrowed(task))
        task.finished = not schedules
        return schedules

    def borrowed(self, task: Task) -> list[Any]:
        """The leaders of the kernels that are most like this one."""

        def distance(other: Task) -> tuple[int, float]:
            a, b = ({(at, axis.extent) for at, axis in enumerate(x.space.kernel.axes)} for x in (task, other))
            return len(a ^ b), max(other.seconds / task.seconds, task.seconds / other.seconds)

        algorithm = task.space.default.algorithm
        alike = [x for x in self.tasks.values() if x.best_ratio < 1 and x.space.default.algorithm == algorithm]
        nearest = sorted((other for other in alike if other is not task), key=distance)[:_BORROWED]
        return [schedule for other in nearest for schedule in other.leaders(1)]

    def finalists(self, tasks: Sequence[Task], in_model: bool) -> dict[Kernel, list[Schedule]]:
        """The best of many noisy timings is biased low, so the leaders are timed again, more carefully."""
        finalists = {}
        for task in sorted(tasks, key=lambda task: task.uses * task.seconds * (task.best_ratio - 1)):
            leaders, earlier = task.leaders(_FINALISTS), self.database.chosen(task.space.kernel, self.target)
            if leaders and self.left(_FINALS_END) > 0:
                outcomes = self.executor.compare([task.trial(schedule) for schedule in leaders])
                for schedule, outcome in zip(leaders, outcomes, strict=True):
                    self.record(task, schedule, outcome)
                leaders = [schedule for schedule in task.leaders(len(task.ratios)) if schedule in leaders]
                self.report("confirming")
            kept = [earlier] if earlier is not None and task.ratios.get(earlier) != inf else []
            others = task.leaders(_IN_THE_MODEL, _NEAR_TIE) if in_model else []
            if leaders or kept or others:
                finalists[task.space.kernel] = list(dict.fromkeys(leaders[:1] + kept + leaders + others))[
                    :_IN_THE_MODEL
                ]
        return finalists

    def confirm(self, traced: Capture | None, tasks: Sequence[Task]) -> whole_model.ModelVerdict:
        is_local = isinstance(self.executor, LocalExecutor)
        in_model = bool(traced and is_local and whole_model.can_run(self.plan, self.target))
        finalists, tuned = self.finalists(tasks, in_model), set(tasks)
        if not finalists:
            return whole_model.ModelVerdict(
                {}, "No candidate beat its default." if tasks else "Nothing was left to tune."
            )
        if traced and in_model:
            base = {
                kernel: (None if task in tuned else self.database.chosen(kernel, self.target)) or task.space.default
                for kernel, task in self.tasks.items()
            }
            seconds = min(max(self.left(1), 0.05 * self.budget), 0.4 * self.budget)
            if verdict := whole_model.judge(self.graph, traced, self.target, base, finalists, seconds):
                return verdict
        best = {kernel: (first, self.tasks[kernel].ratios.get(first, 1.0)) for kernel, (first, *_) in finalists.items()}
        winners = {kernel: pair for kernel, pair in best.items() if pair[1] < _CLEAR_GAIN}
        why = "" if self.target.is_gpu else ", since the whole model could not be run here"
        return whole_model.ModelVerdict(winners, f"Confirmed kernel by kernel{why}.")
