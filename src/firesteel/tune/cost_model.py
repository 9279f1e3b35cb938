"""Predicts a schedule's time over the default's. One model serves all kernels, so each teaches the rest."""

from collections.abc import Sequence
from math import log
from typing import Any

import numpy

from firesteel.errors import FiresteelError
from firesteel.ir.cost import ceil, guess, points, volume
from firesteel.ir.kernel import Schedule
from firesteel.ir.tiling import task_grid, tile_rows
from firesteel.tune.postprocess import stack_bytes
from firesteel.tune.space import Space

_FAMILIES = ("contraction", "attention", "transposing", "loops", "window")
_FIELDS = [name for name in Schedule.__dataclass_fields__ if name != "algorithm"]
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
                f"search_space=2 needs LightGBM ({error}).\nInstall firesteel[tune], or use search_space=1."
            ) from None
        self._library, self._seed = lightgbm, seed
        self._rows: list[Any] = []
        self._labels: list[float] = []
        self._booster: Any = None
        self._learnt = 0

    def add(self, space: Space, schedule: Schedule, ratio: float) -> None:
        """`ratio` is infinite for a candidate that failed."""
        self._rows.append(_table(space, [schedule])[0])
        self._labels.append(log(min(ratio, _SLOWEST)))

    def predict(self, space: Space, schedules: Sequence[Schedule]) -> list[float]:
        """Lower is faster. Until there is something to learn from, all are equal."""
        if len(self._labels) >= max(_FEWEST_SAMPLES, 1.03 * self._learnt):
            labels = numpy.array(self._labels)
            # It matters most to rank the fast ones.
            data = self._library.Dataset(numpy.array(self._rows), labels, weight=numpy.exp(-labels))
            self._booster = self._library.train(_SETTINGS | {"seed": self._seed}, data, _TREES)
            self._learnt = len(labels)
        if self._booster is None or not schedules:
            return [0.0] * len(schedules)
        return self._booster.predict(_table(space, schedules), num_threads=1).tolist()


def _table(space: Space, schedules: Sequence[Schedule]) -> Any:
    """A row for each schedule: its features, how they differ from the default's, and the kernel's."""
    own = numpy.log2(numpy.array([_features(space, x) for x in (space.default, *schedules)], numpy.float32) + 2)
    kernel, contraction = space.kernel, space.contraction
    parts = (
        (contraction.rows, [contraction.column], contraction.depth, contraction.depth[:-1])
        if contraction
        else (kernel.axes[-1:], (), (), ())
    )
    facts = [
        _FAMILIES.index(space.family),
        len(kernel.buffers),
        *(points(p, space.hints) for p in (kernel.axes, *parts)),
    ]
    return numpy.hstack([own[1:], own[1:] - own[0], numpy.tile(numpy.array(facts, numpy.float32), (len(schedules), 1))])


def _features(space: Space, schedule: Schedule) -> list[float]:
    hints, contraction, threads = space.hints, space.contraction, space.target.threads if schedule.parallel else 1
    tasks, sums = volume(task_grid(space.kernel, schedule), hints), schedule.rows * schedule.vectors
    waiting = ceil(tasks, threads) * space.target.threads / tasks  # 1 when every thread is busy throughout
    features = [getattr(schedule, name) for name in _FIELDS]
    features += [tasks, waiting, sums, sums / (schedule.rows + schedule.vectors), stack_bytes(space, schedule)]
    if contraction is None:
        return features + [0] * 10
    (row_tiles, column_tiles), panel = space.tiles(schedule), schedule.lanes * schedule.vectors
    rows, columns = volume(tile_rows(contraction, schedule), hints), guess(contraction.column.extent, hints)
    row_parts, column_parts = ceil(row_tiles, schedule.row_block), ceil(column_tiles, schedule.column_block)
    depth = points(contraction.depth, hints)
    steps = depth // 9 * (schedule.winograd + 2) ** 2 if schedule.winograd else depth
    block_steps = schedule.depth_block * points(contraction.depth[1:], hints) or steps
    evenness = (row_parts * schedule.row_block * schedule.rows / rows) * (
        column_parts * schedule.column_block * panel / columns
    )
    return [
        *features,
        row_parts,
        column_parts,
        evenness,
        column_tiles * panel / columns,
        rows % schedule.rows * schedule.vectors or sums,  # the sums of the last tile
        rows * steps * column_tiles * max(sums, 8) / schedule.rows * waiting,  # about the cycles of the products
        block_steps * panel,  # what stays in the cache while the rows pass
        schedule.row_block * schedule.rows * steps,  # and while the columns do
        row_parts * steps * columns,  # the traffic of each operand
        column_parts * steps * rows,
    ]
