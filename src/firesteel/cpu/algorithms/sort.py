"""Sorting along an axis. Keys that cannot reach the wanted positions are dropped first, and the rest are sorted."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from firesteel.cpu.arithmetic import ELEMENTS
from firesteel.cpu.code import Reg, constant, constants
from firesteel.cpu.nest import LoopNest, instructions
from firesteel.cpu.ordering import Entries, Ordering
from firesteel.cpu.point import Point
from firesteel.cpu.stores import emit_stores
from firesteel.cpu.tiles import get, put
from firesteel.ir import scalar
from firesteel.ir.cost import points
from firesteel.ir.decomposition import sort_key
from firesteel.ir.dtypes import BYTES, I32, I64
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Index, ceildiv
from firesteel.ir.kernel import Kernel, stores_reading
from firesteel.ir.lanes import fitted
from firesteel.ir.scalar import Scalar
from firesteel.ir.schedule import Problem
from firesteel.ir.tiling import loop_order, running_axis

RANKED_VECTORS = 8  # up to this many vectors of keys, comparing each pair beats a radix sort


@frozen
class Sort(LoopNest):
    algorithm: ClassVar[str] = "sort"
    anchor: ClassVar[str] = "sort"

    @classmethod
    def default(cls, problem: Problem) -> Self | None:
        kernel, _, hints = problem
        node, along = kernel.anchor, running_axis(kernel)
        assert node is not None
        if not node.free <= set(kernel.axes):
            return None
        reading = points([*(axis for axis in kernel.axes if axis is not along), *node.bound], hints)
        return cls().spread(problem, instructions(problem, -1, 1) + reading)

    def emit(self, point: Point, kernel: Kernel, scratch: Mapping[Any, int]) -> None:
        node, along = kernel.anchor, running_axis(kernel)
        assert node is not None
        emitter = _SortEmitter(point, node)
        for line in self.points(point, kernel, [axis for axis in loop_order(kernel) if axis is not along]):
            if along is None:
                emit_stores(line, stores_reading(kernel, emitter.select(line)))
                continue
            stores = stores_reading(kernel, scalar.load(emitter.sort(line, along.extent), I64, along))
            for inner in line.nest([along]):
                emit_stores(inner, stores)
        point.code.call(point.code.imported("free"), "void", emitter.memory)


class _SortEmitter:
    def __init__(self, point: Point, node: Scalar) -> None:
        self.frame, self.code, self.node = frame, code, _ = point.frame, point.code, node
        descending, key, _, self.variable = node.args
        dtype, self.size = I64 if BYTES[key.dtype] == 8 else I32, self.variable.extent
        self.key, self.count = sort_key(key, descending, dtype), frame.integer(self.size)
        self.lanes = fitted(frame.target.vector_bytes // BYTES[dtype], self.size)
        self.few = RANKED_VECTORS * frame.target.vector_bytes // BYTES[dtype]
        self.ordering = Ordering(code, ELEMENTS[dtype], self.lanes)
        self.highest = constant(self.ordering.highest, ELEMENTS[dtype], self.lanes)
        room = (ceildiv(self.size, 16) + 1) * 16
        self.memory = code.call(code.imported("malloc"), "ptr", frame.integer(2 * room * (8 + BYTES[dtype])))
        starts = (0, 8, 16, 16 + BYTES[dtype])
        places, sorted_places, keys, spare_keys = (
            code.offset(self.memory, "i8", frame.integer(room * at)) for at in starts
        )
        self.entries, self.spare = Entries(keys, places), Entries(spare_keys, sorted_places)
        self.keys, self.places, self.result = map(frame.buffer_at, (keys, places, sorted_places))

    def sort(self, line: Point, wanted: Index) -> int:
        """The buffer that then holds the places of the first `wanted` elements."""
        code, ordering, count = self.code, self.ordering, self.count
        filters = wanted != self.size and self.variable.high >= 2 * self.lanes
        self.read(line, with_places=not filters)
        if filters:
            count = ordering.keep_best(self.entries, count, self.frame.integer(wanted), self.limit(line, wanted))
        if self.variable.high < self.few:
            ordering.sort_by_rank(self.entries, count, self.spare.places)
        elif isinstance(self.size, int) and not filters:
            ordering.sort_by_digits(self.entries, self.spare, count)
        else:
            with code.when(code.compare("sle", count, self.few)):
                ordering.sort_by_rank(self.entries, count, self.spare.places)
            with code.when(code.compare("sgt", count, self.few)):
                ordering.sort_by_digits(self.entries, self.spare, count)
        return self.result

    def select(self, line: Point) -> Scalar:
        """The place of the one element that is wanted."""
        count, rank = self.count, line.integer(line.bound(self.node.position))
        if self.node.position == 0:
            self.sort(line, 1)
        else:
            self.read(line, with_places=True)
            if self.variable.high >= self.few // 2:
                count, rank = self.ordering.narrow(self.entries, count, rank, self.few // 2)
            self.ordering.sort_by_rank(self.entries, count, self.spare.places)
        return scalar.from_index(self.frame.variable(self.ordering.place_at(self.spare, rank), self.size))

    def read(self, line: Point, with_places: bool) -> None:
        """Store the keys. The last vector is padded with the highest."""
        for inner in line.sweep(self.variable, self.lanes):
            assert inner.lane is not None
            start, keys = inner.bindings[self.variable] - inner.lane, inner.vector(self.key)
            put(
                line, self.keys, start, keys if inner.tail is None else self.code.select(inner.tail, keys, self.highest)
            )
            if with_places:
                places = self.code.binary("add", constants(range(self.lanes), "i64"), self.frame.integer(start))
                put(line, self.places, start, places)

    def limit(self, line: Point, wanted: Index) -> Reg:
        """A key that the first `wanted` do not exceed: the largest of the minima of at least as many groups.

        The groups interleave, so that the limit is as tight for a sorted row as for a random one.
        """
        code, frame, lanes = self.code, self.frame, self.lanes
        vectors, columns = ceildiv(self.size, lanes), ceildiv(wanted, lanes)
        limit = [constant(-1 - self.ordering.highest, self.highest.element, fitted(lanes, wanted))]
        for column in frame.steps(columns, carried=limit):
            least = [self.highest]
            for row in frame.steps(vectors, 0, ceildiv(vectors - column, columns), least):
                keys = get(line, self.keys, (row * columns + column) * lanes, self.highest)
                least[0] = code.intrinsic("smin", least[0], keys)
            limit[0] = code.intrinsic("smax", limit[0], self.ordering.folded("smin", least[0], limit[0].lanes))
        return self.ordering.folded("smax", limit[0])
