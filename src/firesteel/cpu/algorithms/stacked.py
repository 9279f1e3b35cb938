"""Plain loops that take several rows at each vector, where much of the work is the same in every row.

Resizing an image is such a case: each row finds the same source columns and weights.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from firesteel.cpu.algorithms.loops import WORTH_INTERLEAVING, vectorised
from firesteel.cpu.nest import LoopNest
from firesteel.cpu.point import Point
from firesteel.cpu.schedule import Choices
from firesteel.cpu.stores import emit_stores
from firesteel.ir.cost import operations
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Formula
from firesteel.ir.kernel import Kernel
from firesteel.ir.lanes import lanes_for, planned_size
from firesteel.ir.node import walk
from firesteel.ir.scalar import BINDERS
from firesteel.ir.schedule import Problem
from firesteel.ir.target import Target

FEWEST_SHARED = 10  # operations
MOST_COPIED = 100  # operations and loads, in all the rows


@frozen
class Stacked(LoopNest):
    """The innermost axis is the vector axis, and the rows lie along the one before it."""

    algorithm: ClassVar[str] = "stacked"

    rows: int = 1

    @classmethod
    def default(cls, problem: Problem) -> Self | None:
        kernel, target, hints = problem
        if not _is_map_of_rows(kernel):
            return None
        *_, row, column = kernel.axes
        varying = [node for node in walk(kernel.expressions) if column in node.free]
        shared = sum(operations(node) for node in varying if row not in node.free)
        own = sum(operations(node) + (node.op == "load") for node in varying if row in node.free)
        if shared < max(FEWEST_SHARED, own // 2):
            return None
        work, vector_axis, _ = vectorised(problem)
        rows = next(n for n in (4, 2, 1) if n == 1 or (n * own <= MOST_COPIED and 2 * n <= planned_size(row, hints)))
        if rows == 1 or work < WORTH_INTERLEAVING or kernel.axes[vector_axis] is not column or vector_axis < 0:
            return None
        lanes = lanes_for(kernel.expressions, target.vector_bytes)
        return cls(vector_axis=vector_axis, lanes=lanes, rows=rows).filled(kernel).spread(problem, work)

    def suits(self, kernel: Kernel, target: Target) -> bool:
        return _is_map_of_rows(kernel) and self.vector_axis == len(kernel.axes) - 1

    def step(self, kernel: Kernel, axis: Formula) -> int:
        return self.rows if axis is kernel.axes[-2] else LoopNest.step(self, kernel, axis)

    def choices(self, problem: Problem) -> Choices:
        return self.nest_choices(problem) | {"rows": (2, 3, 4, 6)}

    def repaired(self, problem: Problem) -> Self:
        return self.filled(problem.kernel)

    def emit(self, point: Point, kernel: Kernel, scratch: Mapping[Any, int]) -> None:
        for rows in self.stacks(point, kernel, kernel.axes, kernel.axes[-2]):
            for row in rows:
                emit_stores(row, kernel.stores)


def _is_map_of_rows(kernel: Kernel) -> bool:
    return len(kernel.axes) > 1 and not kernel.ordered and not any(x.op in BINDERS for x in walk(kernel.expressions))
