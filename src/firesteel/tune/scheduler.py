"""Spends the trials where the model spends its time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import inf

from firesteel.ir.schedule import Schedule
from firesteel.tune.space import Space
from firesteel.tune.trials import Outcome, Trial

BATCH = 8  # trials of one kernel in a round
MOST_TRIALS = {1: 32, 2: 512}  # of one kernel, by search space
_PATIENCE = 128  # trials without a gain, after which a kernel is left alone
_SMALLEST_GAIN = 0.01
_SMALLEST_SHARE = 0.001  # of the model's time


@dataclass(eq=False)
class Task:
    """The tuning of one distinct kernel."""

    space: Space
    baseline: Trial  # of the default schedule
    origin: str
    uses: int
    seconds: float = 0.0  # of one use under the default schedule; 0 if that could not be measured
    ratios: dict[Schedule, float] = field(default_factory=dict)  # each candidate's time over the default's
    stale: int = 0  # trials since the last gain
    finished: bool = False

    @property
    def best_ratio(self) -> float:
        return min(1.0, min(self.ratios.values(), default=1.0))

    @property
    def model_seconds(self) -> float:
        return self.uses * self.seconds * self.best_ratio

    def trial(self, schedule: Schedule) -> Trial:
        return replace(self.baseline, schedule=schedule)

    def note(self, schedule: Schedule, outcome: Outcome) -> None:
        ratio = self.ratio_of(outcome)
        self.stale = 0 if ratio < self.best_ratio - _SMALLEST_GAIN else self.stale + 1
        self.ratios[schedule] = ratio

    def ratio_of(self, outcome: Outcome) -> float:
        if outcome.status != "ok" or not outcome.seconds:
            return inf
        return outcome.seconds / (outcome.reference_seconds or self.seconds)

    def leaders(self, count: int, below: float = 1 - _SMALLEST_GAIN) -> list[Schedule]:
        """The fastest of the candidates whose time over the default's is `below` that."""
        better = [schedule for schedule, ratio in self.ratios.items() if ratio < below]
        return sorted(better, key=self.ratios.__getitem__)[:count]


def next_tasks(tasks: Sequence[Task], count: int, search_space: int) -> list[Task]:
    """The kernels in which a trial promises the most: slow ones, seldom tried, that have gained of late."""
    floor = _SMALLEST_SHARE * sum(task.model_seconds for task in tasks)
    waiting = [
        task
        for task in tasks
        if not task.finished
        and task.model_seconds > floor
        and len(task.ratios) < MOST_TRIALS[search_space]
        and task.stale < _PATIENCE
    ]
    return sorted(waiting, key=lambda task: (len(task.ratios) + task.stale + BATCH) / task.model_seconds)[:count]
