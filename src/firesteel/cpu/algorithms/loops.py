"""Kernels that are a plain nest of loops, one of them vectorised: maps, reductions and scatters."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from firesteel.cpu.nest import LoopNest, best_vector_axis
from firesteel.cpu.point import Point
from firesteel.cpu.schedule import Choices
from firesteel.cpu.stores import emit_stores
from firesteel.ir.cost import ceil, operations, points
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Formula
from firesteel.ir.kernel import Kernel
from firesteel.ir.lanes import access_cost, lanes_for, planned_size
from firesteel.ir.loop import TURN
from firesteel.ir.node import walk
from firesteel.ir.scalar import BINDERS
from firesteel.ir.schedule import Problem

WORTH_INTERLEAVING = 50_000  # instructions
CACHED_BYTES = 4 << 20  # the widest strips of columns pay only in a sum that reads more


@frozen
class Loops(LoopNest):
    algorithm: ClassVar[str] = "loops"

    @classmethod
    def default(cls, problem: Problem) -> Self:
        work, vector_axis, lanes = vectorised(problem)
        return cls(vector_axis=vector_axis, lanes=lanes).spread(problem, work)

    def choices(self, problem: Problem) -> Choices:
        kernel = problem.kernel
        return {} if kernel.ordered else self.nest_choices(problem) | {"vector_axis": range(-1, len(kernel.axes))}

    def repaired(self, problem: Problem) -> Self:
        return self.filled(problem.kernel)

    def emit(self, point: Point, kernel: Kernel, scratch: Mapping[Any, int]) -> None:
        for inner in self.points(point, kernel, kernel.axes):
            emit_stores(inner, kernel.stores)


def vectorised(problem: Problem) -> tuple[float, int, int]:
    """As `best_vector_axis`, with the lanes of several vectors where that pays."""
    (kernel, target, _), (work, vector_axis, lanes) = problem, best_vector_axis(problem)
    is_hot = work > WORTH_INTERLEAVING or TURN in kernel.symbols
    if is_hot and lanes == lanes_for(kernel.expressions, target.vector_bytes):
        lanes *= _interleaving(problem, kernel.axes[vector_axis], lanes)
    return work, vector_axis, lanes


def _interleaving(problem: Problem, axis: Formula, lanes: int) -> int:
    """How many vectors to take at once. One long chain of operations leaves most of the processor idle."""
    kernel, target, hints = problem
    nodes = walk(kernel.expressions)
    loads = [node for node in nodes if node.op == "load"]
    factors: tuple[int, ...] = (4, 2, 1) if target.registers >= 32 else (2, 1)
    if binders := [node for node in nodes if node.op in BINDERS]:
        # A sum down columns also reads more of each row of memory that it visits.
        tall = all(axis in node.free and points(node.bound, hints) >= 64 for node in binders)
        if not tall or any(access_cost(load.args[1], axis, lanes) > 1 for load in loads):
            return 1
        results = points(kernel.axes, hints)
        terms = results * max(points(node.bound, hints) for node in binders)
        is_large = terms * target.vector_bytes // lanes > CACHED_BYTES
        factors = tuple(f for f in (8, 4, 2, 1)[not is_large :] if f == 1 or results >= f * lanes * target.threads)
    elif sum(map(operations, nodes)) < 12 * len(loads) + 12:
        return 1
    size = planned_size(axis, hints)
    return next(factor for factor in factors if ceil(size, lanes * factor) * factor <= 1.1 * ceil(size, lanes))
