"""Products of a few rows with a large matrix whose columns are contiguous: a decoder's `nn.Linear`, and its keys.

Each element of the matrix is used once for each row, so memory sets the pace, and a packed copy would gain nothing.
The lanes run along the sum, several columns are read at once, and a vector's worth of sums are folded together.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

from firesteel.cpu.arithmetic import ELEMENTS, IN_MEMORY
from firesteel.cpu.code import Code, Reg, constant
from firesteel.cpu.contraction import TiledContraction
from firesteel.cpu.dots import add_products
from firesteel.cpu.memory import pointer_to
from firesteel.cpu.point import Point
from firesteel.cpu.schedule import BOTH, Blocks, Choices, may_grow
from firesteel.cpu.tiles import LINE_BYTES, get, put
from firesteel.ir.cost import ceil, points
from firesteel.ir.dtypes import BYTES, FLOATS
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Index, ceildiv, least, stride_along
from firesteel.ir.kernel import Kernel
from firesteel.ir.scalar import Scalar
from firesteel.ir.schedule import Problem
from firesteel.ir.target import Target
from firesteel.ir.tiling import Contraction, contraction_of, stored_right, weight_load

MOST_ROWS = 8
SMALLEST_WEIGHT = 1 << 16  # elements; a smaller one stays in cache, where a packed copy is quicker
WORTH_SHARING = 64 << 10  # bytes of the matrix
TASK_BYTES = 32 << 10


@frozen
class Matvec(TiledContraction):
    """A tile has all the rows, and one vector of columns."""

    algorithm: ClassVar[str] = "matvec"

    streams: int = 1  # columns that are read at once; it divides the lanes

    @classmethod
    def default(cls, problem: Problem) -> Self | None:
        kernel, target, hints = problem
        options = [(at, contraction_of(kernel, at)) for at in range(len(kernel.axes))]
        if not (options := [(at, dot) for at, dot in options if _is_suitable(dot, target)]):
            return None
        axis, dot = max(options, key=lambda option: points([option[1].column], hints))
        elements = points([*dot.batch, dot.column, *dot.depth], hints)
        if elements < SMALLEST_WEIGHT and weight_load(kernel, dot) is not None:
            return None
        rows, size = points(dot.rows, hints), BYTES[stored_right(dot).dtype]
        lanes = target.vector_bytes // BYTES[dot.node.dtype]
        streams = min(lanes, 8, 1 << ((target.registers - 2) // (rows + 1)).bit_length() - 1)
        large, column_bytes = elements * size >= WORTH_SHARING, points(dot.depth, hints) * size
        parallel = target.threads > 1 and (large or may_grow(kernel))
        fewest = rows * WORTH_SHARING // column_bytes if parallel and may_grow(kernel) else 0
        schedule = cls(lanes, parallel, fewest, axis, rows, prefetch=True, streams=streams)
        return replace(schedule, column_block=ceil(TASK_BYTES, lanes * column_bytes))

    def blocks(self, kernel: Kernel) -> Blocks:
        dtype = self.contraction(kernel).node.dtype
        return {"parts": (dtype, self.rows * self.lanes * self.lanes), "sums": (dtype, self.rows * self.lanes)}

    def suits(self, kernel: Kernel, target: Target) -> bool:
        dot = self.contraction(kernel)
        is_whole = (self.rows, self.vectors) == (dot.row_count, 1) and self.lanes % self.streams == 0
        return _is_suitable(dot, target) and is_whole

    def choices(self, problem: Problem) -> Choices:
        streams = [n for n in (1, 2, 4, 8, 16) if n <= self.lanes and n * self.rows < problem.target.registers]
        return {"streams": streams, "prefetch": BOTH, "column_block": self.tile_choices(problem)["column_block"]}

    def emit(self, point: Point, kernel: Kernel, scratch: Mapping[Any, int]) -> None:
        frame, dot, lanes = point.frame, self.contraction(kernel), self.lanes
        zero, tiles = constant(0, ELEMENTS[dot.node.dtype], lanes), self.tile_counts(dot)[1]
        for task, _, columns in self.task_blocks(point, kernel):
            for tile in frame.steps(tiles, columns.start, columns.start + columns.length):
                for part in frame.steps(lanes // self.streams):
                    places = [at * (lanes // self.streams) + part for at in range(self.streams)]
                    sums = iter(self._partial_sums(task, dot, [tile * lanes + place for place in places], zero))
                    for row in range(self.rows):
                        for place in places:
                            put(task, scratch["parts"], (row * lanes + place) * lanes, next(sums))
                for i in frame.steps(self.rows):
                    parts = [get(task, scratch["parts"], (i * lanes + at) * lanes, zero) for at in range(lanes)]
                    put(task, scratch["sums"], i * lanes, _totals(point.code, parts))
                self.finish_tile(task, kernel, 0, tile, scratch["sums"], 0)

    def _partial_sums(self, task: Point, dot: Contraction, columns: list[Index], zero: Reg) -> list[Reg]:
        """For each row and column, a vector whose lanes add up to the result. Columns past the last repeat it."""
        frame, code, lanes, (depth,), matrix = task.frame, task.code, self.lanes, dot.depth, stored_right(dot)
        if dot.column.extent % lanes != 0:
            columns = [frame.named(least(x, dot.column.extent - 1), dot.column.extent) for x in columns]
        rows = [self.row_at(task, dot, i) for i in range(self.rows)]
        sums, run = [zero] * (self.rows * len(columns)), max(1, LINE_BYTES // BYTES[matrix.dtype] // lanes)

        def add(start: Index, whole: bool) -> None:
            def factor(point: Point, operand: Scalar) -> Reg:
                x = (inner := point.across(depth, start, lanes, whole)).vector(operand)
                return x if inner.tail is None else code.select(inner.tail, x, 0)

            vectors = [factor(task.at({dot.column: x}), dot.right) for x in columns]
            add_products(code, sums, (factor(row, dot.left) for row in rows), vectors)

        lines = depth.extent // (run * lanes)
        for line in frame.steps(lines, carried=sums):
            for column in columns if self.prefetch else ():
                ahead = task.at({dot.column: column + lanes, depth: line * run * lanes}).bound(matrix.args[1])
                code.prefetch(pointer_to(task, matrix.args[0], IN_MEMORY[matrix.dtype], ahead), 1)
            for at in range(run):
                add((line * run + at) * lanes, whole=True)
        count = ceildiv(depth.extent, lanes)
        for vector in frame.steps(count, lines * run, count, sums):
            add(vector * lanes, whole=False)
        return sums


def _is_suitable(dot: Contraction, target: Target) -> bool:
    matrix, rows, lanes = stored_right(dot), dot.row_count, target.vector_bytes // BYTES[dot.node.dtype]
    if dot.column not in dot.right.free - dot.left.free or matrix.op != "load" or len(dot.depth) != 1:
        return False
    if dot.node.dtype not in FLOATS:
        return False
    is_tall = dot.depth[0].high + 1 >= 2 * lanes and dot.column.high + 1 >= lanes
    is_linear = stride_along(matrix.args[1], dot.depth[0]) == 1 and stride_along(matrix.args[1], dot.column) is not None
    is_near = dot.left.op != "load" or stride_along(dot.left.args[1], dot.depth[0]) in (0, 1)
    return isinstance(rows, int) and rows <= MOST_ROWS and is_tall and is_linear and is_near


def _totals(code: Code, vectors: list[Reg]) -> Reg:
    """The total of each vector's lanes, as one vector. Each round adds halves, and leaves half as many vectors."""
    lanes = len(vectors)
    while (gap := len(vectors) // 2) > 0:
        kept = [at + (lanes if at & gap else 0) for at in range(lanes)]
        crossed = [(at ^ gap) + (lanes if at & gap else 0) for at in range(lanes)]
        pairs = zip(vectors[:gap], vectors[gap:], strict=True)
        vectors = [code.binary("fadd", code.shuffle(a, b, kept), code.shuffle(a, b, crossed)) for a, b in pairs]
    return vectors[0]
