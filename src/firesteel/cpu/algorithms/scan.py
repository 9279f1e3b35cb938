"""A running total. The scanned axis is innermost, and the total waits in scratch memory for the stores to read it.

Floats are added and multiplied in eager's order. Any other total is exact in any grouping, so its own axis may go
across the lanes.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from firesteel.cpu.arithmetic import combine
from firesteel.cpu.nest import LoopNest, best_vector_axis, instructions
from firesteel.cpu.point import Point
from firesteel.cpu.schedule import Blocks
from firesteel.cpu.stores import emit_stores
from firesteel.cpu.tiles import put
from firesteel.ir import scalar
from firesteel.ir.cost import points
from firesteel.ir.dtypes import FLOATS
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Formula
from firesteel.ir.kernel import Kernel, stores_reading
from firesteel.ir.lanes import fitted, lanes_for, step_cost
from firesteel.ir.node import walk
from firesteel.ir.schedule import Problem
from firesteel.ir.tiling import loop_order, running_axis

LONG_ROW = 32  # the processor overlaps shorter rows by itself


@frozen
class Scan(LoopNest):
    algorithm: ClassVar[str] = "scan"
    anchor: ClassVar[str] = "scan"

    rows: int = 1  # totals that advance together, to hide the latency of each step

    @classmethod
    def default(cls, problem: Problem) -> Self | None:
        along = running_axis(problem.kernel)
        if along is None:
            return None
        work, vector_axis, lanes = min([best_vector_axis(problem), *_along_the_lanes(problem, along)])
        rows = _rows_together(problem) if vector_axis < 0 else 1
        return cls(vector_axis=vector_axis, lanes=lanes, rows=rows).spread(problem, work)

    def step(self, kernel: Kernel, axis: Formula) -> int:
        return self.rows if self.rows > 1 and axis is loop_order(kernel)[-2] else LoopNest.step(self, kernel, axis)

    def blocks(self, kernel: Kernel) -> Blocks:
        assert kernel.anchor is not None
        return {"total": (kernel.anchor.dtype, self.lanes)}

    def emit(self, point: Point, kernel: Kernel, scratch: Mapping[Any, int]) -> None:
        node, (*outer, along), buffer = kernel.anchor, loop_order(kernel), scratch["total"]
        assert node is not None
        combiner, body, _, variable = node.args
        vector = kernel.axes[self.vector_axis] if self.vector_axis >= 0 else None
        address = 0 if vector is None else vector % self.lanes
        stores = stores_reading(kernel, scalar.load(buffer, node.dtype, address))
        for line in self.points(point, kernel, outer):
            if vector is along:
                self._emit_by_vectors(line, kernel, along, buffer)
                continue
            rows = [line, *(line.at({outer[-1]: line.bindings[outer[-1]] + row}) for row in range(1, self.rows))]
            totals = [line.vector(scalar.identity(combiner, node.dtype))] * self.rows
            for at in point.frame.steps(along.extent, carried=totals):
                for i, row in enumerate(rows):
                    inner = row.at({along: at, variable: at})
                    totals[i] = combine(point.code, combiner, node.dtype, totals[i], inner.value(body))
                    inner.store(buffer, address, totals[i])
                    emit_stores(inner, stores)

    def _emit_by_vectors(self, line: Point, kernel: Kernel, along: Formula, buffer: int) -> None:
        """Each lane takes in the one 1, 2, 4, ... places before it, and then the last total of the vector before."""
        code, node, lanes = line.code, kernel.anchor, self.lanes
        assert node is not None
        combiner, body, _, variable = node.args
        identity = code.splat(line.value(scalar.identity(combiner, node.dtype)), lanes)
        put(line, buffer, 0, identity)
        for vector in line.sweep(along, lanes):
            inner = vector.at({variable: vector.bindings[along]})
            totals = inner.vector(body)
            for distance in (1 << level for level in range(lanes.bit_length() - 1)):
                earlier = code.shuffle(identity, totals, range(lanes - distance, 2 * lanes - distance))
                totals = combine(code, combiner, node.dtype, earlier, totals)
            before = inner.vector(scalar.load(buffer, node.dtype, lanes - 1))
            put(line, buffer, 0, combine(code, combiner, node.dtype, before, totals))
            emit_stores(inner, stores_reading(kernel, scalar.load(buffer, node.dtype, along % lanes)))


def _along_the_lanes(problem: Problem, along: Formula) -> list[tuple[float, int, int]]:
    """As `best_vector_axis`, for the scanned axis itself, if it can go across the lanes."""
    (kernel, target, hints), node = problem, problem.kernel.anchor
    assert node is not None
    combiner, body, _, variable = node.args
    if along in kernel.ordered or (node.dtype in FLOATS and combiner in ("add", "mul")):
        return []
    lanes, at = fitted(lanes_for(kernel.expressions, target.vector_bytes), along.extent), kernel.axes.index(along)
    step = step_cost(walk([body]), variable, lanes) + 2 * lanes.bit_length()
    return [(instructions(problem, at, lanes) + points(kernel.axes, hints) * step / lanes, at, lanes)]


def _rows_together(problem: Problem) -> int:
    kernel, target, hints = problem
    *outer, along = loop_order(kernel)
    if not outer or kernel.ordered or along.high < LONG_ROW:
        return 1
    most = points(outer, hints) // target.threads
    return next(rows for rows in (4, 3, 2, 1) if rows == 1 or (rows <= most and outer[-1].extent % rows == 0))
