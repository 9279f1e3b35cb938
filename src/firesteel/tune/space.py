"""The schedules that a kernel may have: the values of each field, and the ways from one schedule to another."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any

from firesteel.ir.cost import Hints, ceil, guess, volume
from firesteel.ir.dtypes import F32
from firesteel.ir.kernel import Kernel, Schedule
from firesteel.ir.lanes import fitted, lanes_for
from firesteel.ir.target import Target
from firesteel.ir.tiling import contraction_of, is_3x3, tile_rows
from firesteel.passes.schedules.gpu import gpu_candidates
from firesteel.passes.schedules.winograd import FEWEST_CHANNELS

Choices = dict[str, Sequence[Any]]

_BOTH = (False, True)
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
_TILE = ("winograd", "rows", "vectors", "lanes")


class Space:
    """What it gives may break an emitter's limits, so `postprocess` sees each schedule before it is built."""

    def __init__(self, kernel: Kernel, target: Target, hints: Hints, default: Schedule) -> None:
        self.kernel, self.target, self.hints, self.default = kernel, target, hints, default
        tiled = default.algorithm in ("matmul", "winograd")
        self.contraction = contraction_of(kernel, default.vector_axis) if tiled else None
        self.family = "contraction" if tiled else default.algorithm
        self._fixed = self._fixed_choices()
        self.listed: list[Schedule] = []  # a GPU's alternative schedules, used instead of the field choices
        if target.is_gpu:
            self.listed = [x for x in dict.fromkeys(gpu_candidates(kernel, target, hints)) if x != default]

    def choices(self, schedule: Schedule) -> Choices:
        """The fields that may change, with their values. Blocks count tiles, so theirs depend on `schedule`."""
        if self.contraction is None:
            return self._fixed
        rows, columns = self.tiles(schedule)
        blocks = {
            "row_block": _blocks(rows, self.target.threads),
            "column_block": _blocks(columns, self.target.threads),
        }
        return self._fixed | blocks

    def tiles(self, schedule: Schedule) -> tuple[int, int]:
        """How many tiles of rows and of columns a contraction has in the example."""
        assert self.contraction is not None
        rows = volume(tile_rows(self.contraction, schedule), self.hints)
        columns = guess(self.contraction.column.extent, self.hints)
        return ceil(rows, schedule.rows), ceil(columns, schedule.lanes * schedule.vectors)

    def sample(self, random: Random) -> Schedule:
        schedule = replace(self.default, **{name: random.choice(values) for name, values in self._fixed.items()})
        blocks = [item for item in self.choices(schedule).items() if item[0] not in self._fixed]
        return replace(schedule, **{name: random.choice(values) for name, values in blocks})

    def neighbours(self, schedule: Schedule) -> list[list[Schedule]]:
        """For each field, the schedules that differ in it, nearest first."""
        by_field = []
        for name, values in self.choices(schedule).items():
            now = getattr(schedule, name)
            others = sorted(set(values) - {now}, key=lambda value: (max(value, now) + 1) / (min(value, now) + 1.5))
            by_field.append([self.changed(schedule, **{name: value}) for value in others])
        return by_field

    def mutated(self, schedule: Schedule, random: Random) -> Schedule:
        for _ in range(random.choice((1, 1, 2, 3))):
            name, values = random.choice(list(self.choices(schedule).items()))
            schedule = self.changed(schedule, **{name: random.choice(values)})
        return schedule

    def crossed(self, a: Schedule, b: Schedule, random: Random) -> Schedule:
        """The fields of a register tile only make sense together, so they come from `a`."""
        names = [name for name in self.choices(a) if name not in _TILE and random.random() < 0.5]
        return replace(a, **{name: getattr(b, name) for name in names})

    def adopted(self, other: Schedule) -> Schedule:
        """The nearest thing to a schedule of another kernel."""
        choices = self.choices(self.default)
        shared = [name for name, values in choices.items() if getattr(other, name) in values or name not in self._fixed]
        return replace(self.default, **{name: getattr(other, name) for name in shared})

    def changed(self, schedule: Schedule, **fields: Any) -> Schedule:
        """With another tile, the work is still cut into as many tasks."""
        new = replace(schedule, **fields)
        if self.contraction is None or fields.keys().isdisjoint(_TILE):
            return new
        (rows, columns), (new_rows, new_columns) = self.tiles(schedule), self.tiles(new)
        row_block = ceil(new_rows, ceil(rows, schedule.row_block))
        return replace(new, row_block=row_block, column_block=ceil(new_columns, ceil(columns, schedule.column_block)))

    def _fixed_choices(self) -> Choices:
        default, kernel = self.default, self.kernel
        # A size that is small in the example may grow, and then needs its threads.
        threaded = _BOTH if self.target.threads > 1 and not (kernel.symbols and default.parallel) else ()
        choices: Choices = {"parallel": threaded}
        if self.contraction is not None:
            choices |= self._contraction_choices()
        elif default.algorithm == "attention":
            keys = sorted({16, 32, 64, 128, 256, 512, default.depth_block})
            choices |= {"rows": range(2, 9), "vectors": range(1, 7), "column_block": range(1, 7), "depth_block": keys}
            choices |= {"row_block": range(1, 9), "unroll": (1, 2, 4)}
        elif default.algorithm == "transposing":
            choices |= {"rows": [default.lanes * count for count in (1, 2, 4)], "vectors": (1, 2, 3, 4, 8)}
        elif default.algorithm in ("loops", "window") and not kernel.ordered:
            widest, axes = lanes_for(kernel.expressions, self.target.vector_bytes), len(kernel.axes)
            choices = {"task_axes": range(not threaded, axes + 1) if self.target.threads > 1 else ()}
            choices["lanes"] = [max(1, widest * halves // 2) for halves in (1, 2, 4, 8)]
            choices |= {"rows": range(1, 15)} if default.algorithm == "window" else {"vector_axis": range(-1, axes)}
        else:
            return {}
        return {name: values for name, values in choices.items() if len(values) > 1}

    def _contraction_choices(self) -> Choices:
        contraction, default, target = self.contraction, self.default, self.target
        assert contraction is not None
        columns, depth = guess(contraction.column.extent, self.hints), guess(contraction.depth[0].extent, self.hints)
        most_vectors = min(ceil(columns, default.lanes), max(8, default.vectors))
        winograd = target.winograd and default.packed and contraction.node.dtype == F32 and is_3x3(contraction)
        winograd = winograd and min(columns, guess(contraction.depth[2].extent, self.hints)) >= FEWEST_CHANNELS
        depth_blocks = {
            ceil(depth, parts) for parts in _PARTS[1:7] if len(contraction.depth) > 1 or depth >= 32 * parts
        }
        return {
            "winograd": (0, 2, 4) if winograd else (),
            "rows": range(1, fitted(14, contraction.row_count) + 1),
            "vectors": range(1, most_vectors + 1),
            "depth_block": sorted({0, default.depth_block, *depth_blocks}),
            "columns_first": _BOTH,
            "stage_left": _BOTH if isinstance(contraction.depth_count, int) else (),
            "stage_right": () if default.packed else _BOTH,
            "paired": _BOTH if default.paired else (),
            "prefetch": _BOTH if default.packed else (),
            "unroll": (1, 2, 4),
        }


def _blocks(tiles: int, threads: int) -> list[int]:
    """Block sizes that give all threads equally many tasks, plus one block of all the tiles."""
    return sorted({tiles, *(ceil(tiles, parts * threads) for parts in _PARTS)})
