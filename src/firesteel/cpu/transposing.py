"""Loops that read an operand against its memory order: it is first transposed in blocks, in registers."""

from firesteel.cpu.loops import emit_stores
from firesteel.cpu.point import Point
from firesteel.cpu.tiles import TileRange, copy_block, panel_vectors
from firesteel.ir import scalar
from firesteel.ir.index import Formula, Index, least
from firesteel.ir.kernel import Kernel, Schedule, stores_with
from firesteel.ir.tiling import crossing_loads, task_grid


def emit_transposing(point: Point, kernel: Kernel, schedule: Schedule) -> None:
    frame, (row, loads), column = point.frame, crossing_loads(kernel), kernel.axes[-1]
    assert row is not None
    panel = schedule.lanes * schedule.vectors
    buffers = {load: frame.scratch(load.dtype, schedule.rows * panel) for load in loads}
    for counters in frame.tasks(task_grid(kernel, schedule)):
        at = dict(zip(kernel.axes, counters, strict=True))
        rows, tile = _span(row, at.pop(row), schedule.rows), at.pop(column)
        task = point.at(at)
        for load, buffer in buffers.items():
            copy_block(task, load, rows, _span(column, tile, panel), schedule.lanes, buffer, 0)
        for i in frame.steps(rows.most, 0, rows.length):
            turned = {
                load: scalar.load(buffer, load.dtype, i * panel + column % panel) for load, buffer in buffers.items()
            }
            for inner in panel_vectors(task.at({row: rows.start + i}), column, tile, schedule):
                emit_stores(inner, stores_with(kernel, turned))


def _span(axis: Formula, block: Index, size: int) -> TileRange:
    return TileRange(
        axis, block * size, size if axis.extent % size == 0 else least(size, axis.extent - block * size), size
    )
