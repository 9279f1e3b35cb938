"""Loops that read an operand against its memory order: it is first transposed in blocks, in registers."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from firesteel.cpu.point import Point
from firesteel.cpu.schedule import WORTH_THREADS, Blocks, Choices, CpuSchedule
from firesteel.cpu.stores import emit_stores
from firesteel.cpu.tiles import TileRange, copy_block
from firesteel.ir import scalar
from firesteel.ir.cost import ceil, points
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Index, ceildiv, least
from firesteel.ir.kernel import Kernel, stores_with
from firesteel.ir.lanes import lanes_for, planned_size
from firesteel.ir.schedule import Problem
from firesteel.ir.tiling import crossing_loads, reductions_in

MOST_TRANSPOSED = 4  # operands of one kernel


@frozen
class Transposing(CpuSchedule):
    algorithm: ClassVar[str] = "transposing"
    tile_fields: ClassVar[tuple[str, ...]] = ("rows", "vectors")

    rows: int = 1  # of a block
    vectors: int = 1  # in each of its rows

    @classmethod
    def default(cls, problem: Problem) -> Self | None:
        kernel, target, hints = problem
        (row, loads), size = crossing_loads(kernel), points(kernel.axes, hints)
        if row is None or kernel.anchor is not None or kernel.ordered or reductions_in(kernel):
            return None
        lanes = lanes_for(kernel.expressions, target.vector_bytes)
        height, width = planned_size(row, hints), planned_size(kernel.axes[-1], hints)
        if len(loads) > MOST_TRANSPOSED or size < 8 * lanes * lanes or min(height, width) < lanes * 3 // 4:
            return None
        rows, vectors = min(2, ceil(height, lanes)) * lanes, min(4, ceil(width, lanes))
        return cls(lanes, parallel=target.threads > 1 and size > 2 * WORTH_THREADS, rows=rows, vectors=vectors)

    def task_grid(self, kernel: Kernel) -> tuple[Index, ...]:
        steps = {crossing_loads(kernel)[0]: self.rows, kernel.axes[-1]: self.lanes * self.vectors}
        return tuple(ceildiv(axis.extent, steps.get(axis, 1)) for axis in kernel.axes)

    def blocks(self, kernel: Kernel) -> Blocks:
        return {load: (load.dtype, self.rows * self.lanes * self.vectors) for load in crossing_loads(kernel)[1]}

    def choices(self, problem: Problem) -> Choices:
        rows = [self.lanes * count for count in (1, 2, 4)]
        return {"parallel": self.thread_choices(problem), "rows": rows, "vectors": (1, 2, 3, 4, 8)}

    def emit(self, point: Point, kernel: Kernel, scratch: Mapping[Any, int]) -> None:
        frame, row, column, panel = point.frame, crossing_loads(kernel)[0], kernel.axes[-1], self.lanes * self.vectors
        assert row is not None
        for counters in frame.tasks(self.task_grid(kernel)):
            at = dict(zip(kernel.axes, counters, strict=True))
            rows, tile = TileRange.within(row, at.pop(row) * self.rows, self.rows), at.pop(column)
            task, columns = point.at(at), TileRange.within(column, tile * panel, panel)
            is_whole = task.nonnegative(least(rows.length - rows.most, columns.length - panel))
            with point.code.when(is_whole):  # it needs no masks
                whole = rows._replace(length=rows.most), columns._replace(length=panel)
                self.emit_block(task.at({}), kernel, scratch, *whole)
            if (rows.length, columns.length) != (rows.most, panel):
                with point.code.when(point.code.binary("xor", is_whole, 1)):
                    self.emit_block(task.at({}), kernel, scratch, rows, columns)

    def emit_block(
        self, task: Point, kernel: Kernel, scratch: Mapping[Any, int], rows: TileRange, columns: TileRange
    ) -> None:
        frame, column, lanes = task.frame, columns.variable, self.lanes
        for load, buffer in scratch.items():
            copy_block(task, load, rows, columns, lanes, buffer, 0)
        for i in frame.steps(rows.most, 0, rows.length):
            place, line = i * columns.most + column - columns.start, task.at({rows.variable: rows.start + i})
            stores = stores_with(kernel, {x: scalar.load(buffer, x.dtype, place) for x, buffer in scratch.items()})
            for at in frame.steps(self.vectors, 0, ceildiv(columns.length, lanes)):
                emit_stores(line.across(column, columns.start + at * lanes, lanes, columns.length % lanes == 0), stores)
