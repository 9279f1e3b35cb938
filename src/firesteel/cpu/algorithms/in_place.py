"""Products that read a large right operand in place, where each of its columns is contiguous, as in `nn.Linear`.

So there is no packed copy to make, to hold or to keep fresh. The product is computed transposed: the right operand
is broadcast element by element, and the lanes run across rows of the left one, which a task first transposes. Each
group of columns is transposed back for the epilogue. A right operand of 16 bits is widened one tile at a time.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from firesteel.cpu.arithmetic import ELEMENTS, IN_MEMORY
from firesteel.cpu.code import constant
from firesteel.cpu.dots import add_products
from firesteel.cpu.memory import pointer_to
from firesteel.cpu.point import Point
from firesteel.cpu.schedule import SCRATCH_BYTES, WORTH_THREADS, Blocks, Choices, CpuSchedule
from firesteel.cpu.stores import emit_stores
from firesteel.cpu.tiles import (
    LINE_BYTES,
    TileRange,
    copy_block,
    even_part,
    get,
    most_rows,
    put,
    unroll_factor,
    unrolled,
)
from firesteel.ir import scalar
from firesteel.ir.cost import ceil, divisors, guess, points
from firesteel.ir.dtypes import BYTES, FLOATS
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Formula, Index, ceildiv, least, stride_along, unflatten, var
from firesteel.ir.kernel import Kernel, indices_in, stores_reading
from firesteel.ir.node import substitute
from firesteel.ir.scalar import Scalar
from firesteel.ir.schedule import Problem
from firesteel.ir.target import Target
from firesteel.ir.tiling import Contraction, column_axis, contraction_of, stored_right

GROUP = 48  # columns that are transposed back together: whole tiles and whole vectors
SMALLEST = 1 << 19  # elements of the right operand; a smaller one's copy costs little
TRANSPOSING = 10  # the cost of transposing a vector, in multiply-adds
MOST_OVERHEAD = 0.045  # over a packed product's time
TALLEST = 256  # rows of a task
FEWEST_SYMBOLIC = 128  # rows in the example; a count that varies below this leaves too many lanes empty


@frozen
class InPlace(CpuSchedule):
    algorithm: ClassVar[str] = "in_place"
    anchor: ClassVar[str] = "dot"
    tile_fields: ClassVar[tuple[str, ...]] = ("columns", "vectors")

    vector_axis: int = -1  # the position of the column in `Kernel.axes`
    columns: int = 1  # of a register tile; it divides `GROUP`
    vectors: int = 1  # of rows in a register tile, which make a panel
    row_block: int = 1  # panels in one task
    column_parts: int = 1  # tasks for each block of rows
    depth_parts: int = 1  # blocks of the sum
    unroll: int = 1

    @classmethod
    def default(cls, problem: Problem) -> Self | None:
        overhead, best = min(cls._estimates(problem), key=lambda pair: pair[0], default=(0, None))
        return best if overhead <= MOST_OVERHEAD else None

    @classmethod
    def seeds(cls, problem: Problem) -> Sequence[Self]:
        return [x for overhead, x in sorted(cls._estimates(problem), key=lambda pair: pair[0])[:1] if overhead < 0.2]

    @classmethod
    def _estimates(cls, problem: Problem) -> Iterator[tuple[float, Self]]:
        """Schedules, each with the share of time that it adds by transposing, padding and idle threads."""
        kernel, target, hints = problem
        if (axis := column_axis(kernel, hints)) is None or not _is_suitable(dot := contraction_of(kernel, axis)):
            return
        rows, columns, depth = _sizes(dot)
        if columns * depth < SMALLEST or any(x.operands == stored_right(dot).dtype for x in target.dots):
            return  # an instruction for narrow operands is faster, and needs them packed
        is_fixed = isinstance(rows, int)
        if not is_fixed and guess(rows, hints) < FEWEST_SYMBOLIC:
            return
        rows = rows if is_fixed else TALLEST
        lanes, batch = target.vector_bytes // BYTES[dot.node.dtype], points(dot.batch, hints)
        products = batch * rows * columns * depth // lanes
        threads = target.threads if products > WORTH_THREADS else 1
        room = min(target.l2_bytes * 2 // 5, SCRATCH_BYTES // 2) // BYTES[dot.node.dtype]  # for each large block
        tiles = [(6, 4), (8, 3), (12, 2)] if target.registers >= 32 else [(6, 2), (4, 3)]
        for preference, (height, vectors) in enumerate(tiles):
            panels = ceil(rows, lanes * vectors)
            for row_block in range(1, min(panels, TALLEST // (lanes * vectors)) + 1):
                block, row_parts = row_block * lanes * vectors, ceil(panels, row_block)
                depth_parts = ceil(depth * block, room)
                fewest = ceil(columns * block, room) if depth_parts > 1 else 1
                for parts in {ceil(fewest, step) * step for step in (divisors(threads) if is_fixed else [threads])}:
                    width = ceil(ceil(columns, lanes), parts) * lanes
                    done = ceil(batch * row_parts * parts, threads) * threads * block * ceil(width, height) * height
                    extra = TRANSPOSING / width + (TRANSPOSING + 4 * depth_parts - 4) / depth + 1 / block
                    schedule = cls(lanes, threads > 1, 0, axis, height, vectors, row_block, parts, depth_parts)
                    overhead = done / (batch * rows * columns) * (1 + extra) - 1 - 1 / 128 + 0.002 * preference
                    yield overhead, replace(schedule, unroll=unroll_factor(products))

    @property
    def block(self) -> int:
        """The rows of one task."""
        return self.row_block * self.lanes * self.vectors

    def task_grid(self, kernel: Kernel) -> tuple[Index, ...]:
        dot = contraction_of(kernel, self.vector_axis)
        return *(axis.extent for axis in dot.batch), ceildiv(dot.row_count, self.block), self.column_parts

    def extents(self, dot: Contraction) -> tuple[int, int]:
        """The most columns of a task, and the most steps of a block of the sum."""
        _, columns, depth = _sizes(dot)
        return ceil(ceil(columns, self.lanes), self.column_parts) * self.lanes, ceil(depth, 16 * self.depth_parts) * 16

    def blocks(self, kernel: Kernel) -> Blocks:
        """Between blocks of depth, the sums of all the task's columns wait."""
        dot = contraction_of(kernel, self.vector_axis)
        width, steps = self.extents(dot)
        waiting = ceil(width, GROUP) * GROUP if self.depth_parts > 1 else GROUP
        lengths = {"left": steps * self.block, "sums": waiting * self.block, "results": self.lanes * GROUP}
        if dot.right.op == "cast":
            lengths["right"] = self.columns * steps
        return {name: (dot.node.dtype, length) for name, length in lengths.items()}

    def suits(self, kernel: Kernel, target: Target) -> bool:
        return _is_suitable(contraction_of(kernel, self.vector_axis)) and GROUP % self.columns == 0

    def choices(self, problem: Problem) -> Choices:
        depth = _sizes(contraction_of(problem.kernel, self.vector_axis))[2]
        return {
            "columns": (4, 6, 8, 12),
            "vectors": range(1, 7),
            "row_block": range(1, min(16, self._panels(problem)) + 1),
            "column_parts": sorted({1, *(problem.target.threads * parts for parts in (1, 2, 3, 4, 8))}),
            "depth_parts": [parts for parts in (1, 2, 3, 4, 6, 8, 12, 16) if depth >= 64 * parts],
            "unroll": (1, 2, 4),
        }

    def repaired(self, problem: Problem) -> Self | None:
        if self.columns > most_rows(problem.target, self.vectors):
            return None
        panels = self._panels(problem)
        return self if problem.kernel.symbols else replace(self, row_block=ceil(panels, ceil(panels, self.row_block)))

    def _panels(self, problem: Problem) -> int:
        rows = guess(contraction_of(problem.kernel, self.vector_axis).row_count, problem.hints)
        return ceil(rows, self.lanes * self.vectors)

    def emit(self, point: Point, kernel: Kernel, scratch: Mapping[Any, int]) -> None:
        _InPlaceEmitter(point, kernel, self, scratch).emit(point)


def _sizes(dot: Contraction) -> Any:
    return dot.row_count, dot.column.extent, dot.depth_count


def _is_suitable(dot: Contraction) -> bool:
    right = stored_right(dot)
    if dot.node.dtype not in FLOATS:
        return False
    if len(dot.depth) != 1 or right.op != "load" or not all(isinstance(size, int) for size in _sizes(dot)[1:]):
        return False
    address, (depth,) = right.args[1], dot.depth
    is_linear = stride_along(address, depth) == 1 and isinstance(stride_along(address, dot.column), int)
    return is_linear and dot.row_count != 1 and all(stride_along(x, depth) in (0, 1) for x in indices_in([dot.left]))


class _InPlaceEmitter:
    def __init__(self, point: Point, kernel: Kernel, schedule: InPlace, scratch: Mapping[Any, int]) -> None:
        self.frame, self.code, self.kernel, self.schedule = point.frame, point.code, kernel, schedule
        self.dot = dot = contraction_of(kernel, schedule.vector_axis)
        self.dtype, self.panel, (self.depth,) = dot.node.dtype, schedule.lanes * schedule.vectors, dot.depth
        self.zero = constant(0, ELEMENTS[self.dtype], schedule.lanes)
        self.width, self.steps = schedule.extents(dot)
        self.left, self.sums, self.results = scratch["left"], scratch["sums"], scratch["results"]
        self.widened = scratch.get("right")
        self.is_even = dot.column.extent % (GROUP * schedule.column_parts) == 0
        self.row: Any = var("row", dot.row_count)
        self.coords = dict(zip(dot.rows, unflatten(self.row, [axis.extent for axis in dot.rows]), strict=True))

    def emit(self, point: Point) -> None:
        frame, schedule, lanes, column = self.frame, self.schedule, self.schedule.lanes, self.dot.column
        vectors, blocks = ceildiv(column.extent, lanes), ceil(_sizes(self.dot)[2], self.steps)
        for *batch, row_part, part in frame.tasks(schedule.task_grid(self.kernel)):
            task = point.at(dict(zip(self.dot.batch, batch, strict=True)))
            rows = TileRange.within(self.row, row_part * schedule.block, schedule.block)
            start, stop = even_part(vectors, schedule.column_parts, part)
            first, count = frame.named(start, vectors) * lanes, frame.named(stop - start, self.width // lanes + 1)
            for block in frame.steps(blocks):
                depth = TileRange.within(self.depth, block * self.steps, self.steps)
                self.stage(task, rows, depth)
                for group in frame.steps(ceil(self.width, GROUP), 0, ceildiv(count * lanes, GROUP)):
                    length = GROUP if self.is_even else least(GROUP, count * lanes - group * GROUP)
                    columns = TileRange(column, first + group * GROUP, length, GROUP)
                    at = group * GROUP * schedule.block if schedule.depth_parts > 1 else 0
                    for tile in frame.steps(GROUP // schedule.columns, 0, ceildiv(length, schedule.columns)):
                        corner, place = (
                            columns.start + tile * schedule.columns,
                            tile * schedule.columns * schedule.block,
                        )
                        weights = self.weights(task, corner, depth)
                        for panel in self.panels(rows):
                            for height in self.heights(task, rows, panel):
                                self.multiply(task, weights, corner, panel, height, depth, at + place)
                    with self.code.when(task.nonnegative(block + 1 - blocks)):
                        self.finish(task.at({}), rows, columns, at)

    def panels(self, rows: TileRange) -> Iterator[Index]:
        return self.frame.steps(self.schedule.row_block, 0, ceildiv(rows.length, self.panel))

    def heights(self, task: Point, rows: TileRange, panel: Index) -> Iterator[int]:
        """The vectors of a panel. Where the rows are symbolic, each count has code of its own."""
        lanes, vectors = self.schedule.lanes, self.schedule.vectors
        if isinstance(self.dot.row_count, int):
            yield vectors
            return
        count = task.integer(least(ceildiv(rows.length, lanes) - panel * vectors, vectors))
        for height in range(1, vectors + 1):
            with self.code.when(self.code.compare("eq", count, height)):
                yield height

    def weights(self, task: Point, first: Index, depth: TileRange) -> list[tuple[Point, Scalar]]:
        """Each column of a tile, with what reads it. Columns past the last repeat it."""
        column, lanes, numbers = self.dot.column, self.schedule.lanes, range(self.schedule.columns)

        def point_of(i: Index) -> Point:
            return task.at({column: first + i if self.is_even else least(first + i, column.extent - 1)})

        if self.widened is None:
            return [(point_of(i), self.dot.right) for i in numbers]
        start = depth.start // lanes
        for i in self.frame.steps(len(numbers)):
            for point in point_of(i).sweep(self.depth, lanes, start, start + ceildiv(depth.length, lanes)):
                point.store(self.widened, i * self.steps + self.depth - depth.start, point.vector(self.dot.right))
        places = (i * self.steps + self.depth - depth.start for i in numbers)
        return [(task, scalar.load(self.widened, self.dtype, place)) for place in places]

    def stage(self, task: Point, rows: TileRange, depth: TileRange) -> None:
        """Rows past the last repeat it, as stale numbers might be subnormal, and so slow."""
        last = self.dot.row_count - 1
        for panel in self.panels(rows):
            place: Any = var("place", self.panel)
            row = least(rows.start + panel * self.panel + place, last)
            left = substitute(self.dot.left, {axis: substitute(x, {self.row: row}) for axis, x in self.coords.items()})
            whole = TileRange(place, 0, self.panel, self.panel)
            copy_block(task, left, depth, whole, self.schedule.lanes, self.left, panel * self.steps * self.panel)

    def multiply(
        self, task: Point, weights: list[tuple[Point, Scalar]], first: Index, panel: Index, height: int,
        depth: TileRange, at: Index,
    ) -> None:  # fmt: skip
        """One register tile, while its share of the next tile's columns is prefetched."""
        schedule, column, stored = self.schedule, self.dot.column, stored_right(self.dot)
        starts, line = range(0, height * schedule.lanes, schedule.lanes), LINE_BYTES // BYTES[self.dtype]
        places = [i * schedule.block + start for i in range(schedule.columns) for start in starts]
        sums, at = [self.zero] * len(places), at + panel * self.panel
        if schedule.depth_parts > 1:
            begun = task.nonnegative(depth.start - 1)
            earlier = pointer_to(task, self.sums, self.zero.element, at, begun, places[-1] + schedule.lanes)
            sums = [get(task, self.frame.buffer_at(earlier), place, self.zero) for place in places]
        for chunk in self.frame.steps(self.steps // line, 0, ceildiv(depth.length, line), sums):
            ahead = depth.start + (panel * self.steps + chunk * line) // schedule.row_block
            if not isinstance(self.dot.row_count, int):  # a task may have a single panel
                ahead = depth.start + chunk * line
            for i in range(schedule.columns):
                following = task.at({column: first + schedule.columns + i, self.depth: ahead}).bound(stored.args[1])
                self.code.prefetch(pointer_to(task, stored.args[0], IN_MEMORY[stored.dtype], following))
            count = line if self.depth.extent % line == 0 else least(line, depth.length - chunk * line)
            for within, _ in unrolled(task, line, count, schedule.unroll, sums):
                step = chunk * line + within
                rows = [get(task, self.left, (panel * self.steps + step) * self.panel + x, self.zero) for x in starts]
                factors = (point.at({self.depth: depth.start + step}).value(weight) for point, weight in weights)
                add_products(self.code, sums, factors, rows)
        for place, total in zip(places, sums, strict=True):
            put(task, self.sums, at + place, total)

    def finish(self, task: Point, rows: TileRange, columns: TileRange, at: Index) -> None:
        """A vector's worth of rows at a time."""
        frame, lanes, column, block = self.frame, self.schedule.lanes, self.dot.column, self.schedule.block
        down, across = var("down", lanes), var("across", GROUP)
        assert isinstance(down, Formula) and isinstance(across, Formula)
        spans = TileRange(down, 0, lanes, lanes), TileRange(across, 0, ceildiv(columns.length, lanes) * lanes, GROUP)
        for vector in frame.steps(block // lanes, 0, ceildiv(rows.length, lanes)):
            total = scalar.load(self.sums, self.dtype, at + across * block + vector * lanes + down)
            copy_block(task, total, *spans, lanes, self.results, 0)
            count = lanes if self.dot.row_count % lanes == 0 else least(lanes, rows.length - vector * lanes)
            for i in frame.steps(lanes, 0, count):
                row = frame.named(rows.start + vector * lanes + i, self.dot.row_count)
                line = task.at({axis: substitute(x, {self.row: row}) for axis, x in self.coords.items()})
                result = scalar.load(self.results, self.dtype, i * GROUP + column - columns.start)
                parts = GROUP // lanes
                # With no loop over a few vectors, what they load for every row alike is loaded once.
                is_short = columns.length == GROUP and parts < 4
                for part in range(parts) if is_short else frame.steps(parts, 0, ceildiv(columns.length, lanes)):
                    inner = line.across(column, columns.start + part * lanes, lanes, column.extent % lanes == 0)
                    emit_stores(inner, stores_reading(self.kernel, result))
