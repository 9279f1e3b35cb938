"""A sliding window, such as a depthwise convolution: neighbours along one axis are summed together.

They share the weights and most of their inputs. A last, short run is moved back to overlap the one before it.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from firesteel.cpu.algorithms.loops import vectorised
from firesteel.cpu.nest import LoopNest
from firesteel.cpu.point import Point
from firesteel.cpu.reductions import side_by_side
from firesteel.cpu.schedule import Choices
from firesteel.cpu.stores import emit_stores
from firesteel.ir.cost import ceil
from firesteel.ir.dtypes import HALVES
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Formula, high, never_negative
from firesteel.ir.kernel import Kernel
from firesteel.ir.lanes import TYPICAL_SIZE, lanes_for
from firesteel.ir.node import walk
from firesteel.ir.schedule import Problem
from firesteel.ir.tiling import reductions_in


@frozen
class SlidingWindow(LoopNest):
    algorithm: ClassVar[str] = "window"
    tile_fields: ClassVar[tuple[str, ...]] = ("rows", "lanes")
    reuses_operands: ClassVar[bool] = False  # it may compute a point twice

    rows: int = 1  # the neighbours, along the axis just outside the vector axis

    @classmethod
    def default(cls, problem: Problem) -> Self | None:
        kernel, target, _ = problem
        if kernel.anchor is not None or kernel.ordered or len(kernel.axes) < 2 or len(reductions_in(kernel)) != 1:
            return None
        work, vector_axis, lanes = vectorised(problem)
        if lanes > lanes_for(kernel.expressions, target.vector_bytes) or not _shares_loads(kernel, vector_axis):
            return None
        extent = kernel.axes[vector_axis - 1].extent
        size, most = extent if isinstance(extent, int) else TYPICAL_SIZE, 8 if target.registers >= 32 else 5
        options = [1, *(rows for rows in range(2, most + 1) if _fits(kernel, vector_axis, rows))]
        rows = min(options, key=lambda rows: ceil(size, rows) * (rows + 2))
        return cls(vector_axis=vector_axis, lanes=lanes, rows=rows).spread(problem, work) if rows > 1 else None

    def step(self, kernel: Kernel, axis: Formula) -> int:
        return self.rows if axis is kernel.axes[self.vector_axis - 1] else LoopNest.step(self, kernel, axis)

    def choices(self, problem: Problem) -> Choices:
        return self.nest_choices(problem) | {"rows": range(2, 15)}

    def repaired(self, problem: Problem) -> Self | None:
        kernel, target, _ = problem
        schedule = self.filled(kernel)
        registers = self.rows * ceil(schedule.lanes, lanes_for(kernel.expressions, target.vector_bytes))
        return schedule if registers <= target.registers // 2 and _fits(kernel, self.vector_axis, self.rows) else None

    def emit(self, point: Point, kernel: Kernel, scratch: Mapping[Any, int]) -> None:
        axis, (node,) = kernel.axes[self.vector_axis - 1], reductions_in(kernel)
        for first in self.points(point, kernel, kernel.axes):
            has_run = first.nonnegative(axis.extent - self.rows)
            with point.code.when(has_run):
                points = [first.at({axis: first.bindings[axis] + at}) for at in range(self.rows)]
                for inner, total in zip(points, side_by_side(points, node, self.lanes), strict=True):
                    emit_stores(inner.knowing(node, total), kernel.stores)
            if not never_negative(axis.extent - self.rows):
                with point.code.when(point.code.binary("xor", has_run, 1)):
                    for inner in first.nest([axis]):
                        emit_stores(inner, kernel.stores)


def _shares_loads(kernel: Kernel, vector_axis: int) -> bool:
    (node,) = reductions_in(kernel)
    if vector_axis < 1 or node.dtype in HALVES or node not in walk(kernel.expressions, lambda x: x.op != "guard"):
        return False
    axis, loads = kernel.axes[vector_axis - 1], [part for part in walk([node]) if part.op == "load"]
    return {axis, kernel.axes[vector_axis]} <= node.free and not all(axis in load.free for load in loads)


def _fits(kernel: Kernel, vector_axis: int, rows: int) -> bool:
    """Runs may overlap only if doing a point twice is harmless."""
    extent, written = kernel.axes[vector_axis - 1].extent, {store.buffer for store in kernel.stores}
    rereads = any(node.op == "load" and node.args[0] in written for node in walk(kernel.expressions))
    repeatable = not rereads and all(store.combiner is None for store in kernel.stores)
    return rows <= high(extent) and (repeatable or extent % rows == 0)
