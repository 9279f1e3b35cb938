"""A running total. The scanned axis is innermost, and the total waits in scratch memory for the stores to read it."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from firesteel.cpu.arithmetic import combine
from firesteel.cpu.nest import LoopNest, best_vector_axis
from firesteel.cpu.point import Point
from firesteel.cpu.schedule import Blocks
from firesteel.cpu.stores import emit_stores
from firesteel.ir import scalar
from firesteel.ir.frozen import frozen
from firesteel.ir.kernel import Kernel, stores_reading
from firesteel.ir.schedule import Problem
from firesteel.ir.tiling import loop_order, running_axis


@frozen
class Scan(LoopNest):
    algorithm: ClassVar[str] = "scan"
    anchor: ClassVar[str] = "scan"

    @classmethod
    def default(cls, problem: Problem) -> Self | None:
        if running_axis(problem.kernel) is None:
            return None
        work, vector_axis, lanes = best_vector_axis(problem)
        return cls(vector_axis=vector_axis, lanes=lanes).spread(problem, work)

    def blocks(self, kernel: Kernel) -> Blocks:
        assert kernel.anchor is not None
        return {"total": (kernel.anchor.dtype, self.lanes)}

    def emit(self, point: Point, kernel: Kernel, scratch: Mapping[Any, int]) -> None:
        node, (*outer, along), buffer = kernel.anchor, loop_order(kernel), scratch["total"]
        assert node is not None
        combiner, body, _, variable = node.args
        address = kernel.axes[self.vector_axis] % self.lanes if self.vector_axis >= 0 else 0
        stores = stores_reading(kernel, scalar.load(buffer, node.dtype, address))
        for line in self.points(point, kernel, outer):
            total = [line.vector(scalar.identity(combiner, node.dtype))]
            for at in point.frame.steps(along.extent, carried=total):
                inner = line.at({along: at, variable: at})
                total[0] = combine(point.code, combiner, node.dtype, total[0], inner.value(body))
                inner.store(buffer, address, total[0])
                emit_stores(inner, stores)
