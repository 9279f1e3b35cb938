"""Predicts a schedule's time over the default's. One model serves all kernels, so each teaches the rest."""

from collections.abc import Sequence
from math import log, log2
from typing import Any

import numpy

from firesteel.errors import FiresteelError
from firesteel.ir.cost import ceil, guess, points
from firesteel.ir.schedule import Schedule
from firesteel.tune.space import Space

_FEWEST_SAMPLES = 8
_SLOWEST = 3.0  # ranking slower schedules would waste the trees' capacity
_TREES = 60
_SETTINGS = {
    "objective": "regression",
    "learning_rate": 0.15,
    "num_leaves": 24,
    "min_data_in_leaf": 2,
    "min_data_in_bin": 1,
    "max_bin": 63,
    "feature_fraction": 0.6,
    "num_threads": 1,
    "force_col_wise": True,
    "verbosity": -1,
}


class CostModel:
    def __init__(self, seed: int = 0) -> None:
        try:
            import lightgbm
        except (ImportError, OSError) as error:
            raise FiresteelError(
                f'search_space=2 needs LightGBM ({error}).\nRun pip install "firesteel[tune]", or use search_space=1.'
            ) from None
        self._library, self._seed = lightgbm, seed
        self._rows: list[dict[str, float]] = []
        self._columns: list[str] = []  # of the booster
        self._labels: list[float] = []
        self._booster: Any = None
        self._learnt = 0

    def add(self, space: Space, schedule: Schedule, ratio: float) -> None:
        """`ratio` is infinite for a candidate that failed."""
        self._rows.append(_rows(space, [schedule])[0])
        self._labels.append(log(min(ratio, _SLOWEST)))

    def predict(self, space: Space, schedules: Sequence[Schedule]) -> list[float]:
        """Lower is faster. Until there is something to learn from, all are equal."""
        if len(self._labels) >= max(_FEWEST_SAMPLES, 1.03 * self._learnt):
            labels = numpy.array(self._labels)
            self._columns = sorted({name for row in self._rows for name in row})
            # It matters most to rank the fast ones.
            data = self._library.Dataset(self._table(self._rows), labels, weight=numpy.exp(-labels))
            self._booster = self._library.train(_SETTINGS | {"seed": self._seed}, data, _TREES)
            self._learnt = len(labels)
        if self._booster is None or not schedules:
            return [0.0] * len(schedules)
        return self._booster.predict(self._table(_rows(space, schedules)), num_threads=1).tolist()

    def _table(self, rows: Sequence[dict[str, float]]) -> Any:
        return numpy.array([[row.get(name, 0.0) for name in self._columns] for row in rows], numpy.float32)


def _rows(space: Space, schedules: Sequence[Schedule]) -> list[dict[str, float]]:
    """For each schedule: its features, how they differ from the default's, and the kernel's."""
    kernel, default = space.kernel, _features(space, space.default)
    facts = {"buffers": len(kernel.buffers), "points": points(kernel.axes, space.hints)}
    facts |= {"innermost": points(kernel.axes[-1:], space.hints)}
    return [
        own | {f"{name} gained": x - default.get(name, 0.0) for name, x in own.items()} | facts
        for own in (_features(space, schedule) for schedule in schedules)
    ]


def _features(space: Space, schedule: Any) -> dict[str, float]:
    kernel, threads = space.kernel, space.target.threads
    tasks = guess(schedule.task_count(kernel), space.hints)
    features = {name: x for name in schedule.__match_args__ if not isinstance(x := getattr(schedule, name), str)}
    features |= {f"is {schedule.algorithm}": 1, "tasks": tasks, "scratch": schedule.scratch_bytes(kernel)}
    features["waiting"] = ceil(tasks, threads if schedule.parallel else 1) * threads / tasks  # 1 if no thread idles
    return {name: log2(x + 2) for name, x in (features | schedule.features(space.problem)).items()}
