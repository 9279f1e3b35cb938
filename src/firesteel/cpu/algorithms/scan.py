"""A running total. The scanned axis is innermost, and the stores read the total from a register or from scratch memory.

Floats are added and multiplied in eager's order. Any other total is exact in any grouping, so its own axis may go
across the lanes.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from firesteel.cpu.arithmetic import IN_MEMORY, combine
from firesteel.cpu.memory import pointer_to
from firesteel.cpu.nest import LoopNest, best_vector_axis, instructions
from firesteel.cpu.point import Point
from firesteel.cpu.schedule import Blocks
from firesteel.cpu.stores import emit_stores
from firesteel.cpu.tiles import put
from firesteel.ir import scalar
from firesteel.ir.cost import points
from firesteel.ir.dtypes import FLOATS
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Formula, Index, stride_along
from firesteel.ir.kernel import Kernel, Store, stores_reading
from firesteel.ir.lanes import fitted, lanes_for, planned_size, step_cost
from firesteel.ir.node import walk
from firesteel.ir.scalar import BINDERS, Scalar
from firesteel.ir.schedule import Problem
from firesteel.ir.tiling import loop_order, running_axis

LONG_ROW = 32  # the processor overlaps shorter rows by itself
BYTES_AHEAD = 512  # of a prefetch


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
        total = scalar.load(buffer, node.dtype, address)
        stores, streams = stores_reading(kernel, total), _streams(kernel, along)
        is_in_memory = _needs_memory(stores, total)
        for rows in self.stacks(point, kernel, outer, outer[-1] if self.rows > 1 else None):
            if vector is along:
                self._emit_by_vectors(rows[0], kernel, along, buffer)
                continue
            totals = [rows[0].vector(scalar.identity(combiner, node.dtype))] * len(rows)
            for at in point.frame.steps(along.extent, carried=totals):
                for i, row in enumerate(rows):
                    inner = row.at({along: at, variable: at})
                    totals[i] = combine(point.code, combiner, node.dtype, totals[i], inner.value(body))
                    if is_in_memory:
                        inner.store(buffer, address, totals[i])
                    emit_stores(inner.knowing(total, totals[i]), stores)
                    for stream, place in streams if len(rows) > 1 else ():
                        pointer = pointer_to(inner, stream, IN_MEMORY[kernel.buffers[stream]], inner.bound(place))
                        point.code.prefetch(point.code.offset(pointer, "i8", BYTES_AHEAD), 1)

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


def _needs_memory(stores: Sequence[Store], total: Scalar) -> bool:
    """Whether `total` is read in an index, a guard or a reduction, which do not see the value in its register."""
    nodes = walk([part for store in stores for part in (store.value, store.when, store.address)])
    return total in walk([x for x in nodes if x.op in BINDERS or x.op in ("guard", "indirect")])


def _streams(kernel: Kernel, along: Formula) -> list[tuple[int, Index]]:
    """A buffer and an address for each that a row walks through. The processor prefetches several rows badly."""
    assert kernel.anchor is not None
    _, body, _, variable = kernel.anchor.args
    loads = [node.args for node in walk([body], lambda node: node.op not in BINDERS) if node.op == "load"]
    places = [(*load, variable) for load in loads] + [(store.buffer, store.address, along) for store in kernel.stores]
    plain = [(buffer, at) for buffer, at, axis in places if stride_along(at, axis) == 1 and not at.loads]
    return list(dict(plain).items())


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
    size = planned_size(outer[-1], hints)
    most = min(4, size, max(1, points(outer[:-1], hints) * size // target.threads))
    return min(range(most, 0, -1), key=lambda rows: size // rows + size % rows)
