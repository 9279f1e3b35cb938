"""Products with a quantised weight, as integers.

A task first rotates its rows and rounds them to bytes, group by group. For each group, a register tile then sums the
products of bytes exactly, and adds them to its floats with the scales of the row and the column. With one row the
weights come from memory as several streams, which a core fetches faster than one.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar, Self

from firesteel.cpu.arithmetic import cast
from firesteel.cpu.code import Reg, constant
from firesteel.cpu.contraction import TiledContraction
from firesteel.cpu.integer_dots import GroupOperands, Steps, halves, integer_dot
from firesteel.cpu.memory import pointer_to
from firesteel.cpu.point import Point
from firesteel.cpu.rounding import WHOLE, WHOLE_BITS, rounded_group
from firesteel.cpu.schedule import BLOCK_BYTES, BOTH, Blocks, Choices
from firesteel.cpu.tiles import TileRange, get, put, streams_for, tile_heights
from firesteel.ir.cost import ceil, divisors, guess, points
from firesteel.ir.dtypes import BF16, F32, I8, I32
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Index, least
from firesteel.ir.kernel import Kernel
from firesteel.ir.quantized import GROUP, PANEL, STEP, QuantizedWeight
from firesteel.ir.schedule import Problem
from firesteel.ir.target import SDOT, Target
from firesteel.ir.tiling import Contraction, contraction_of

WORTH_SHARING = 32 << 10  # products
ROUNDING = 100  # the time that it takes to round a row, in columns
WORTH_UNPACKING = 4  # tiles of rows


@frozen
class Quantized(TiledContraction):
    algorithm: ClassVar[str] = "quantized"

    unpacked: bool = False  # whether codes of 4 bits become bytes once for all of a task's rows, and not in each tile

    @classmethod
    def default(cls, problem: Problem) -> Self | None:
        kernel, target, hints = problem
        if (axis := _column_axis(kernel)) is None:
            return None
        dot, lanes = contraction_of(kernel, axis), target.vector_bytes // 4
        parallel = target.threads > 1 and points([*kernel.axes, *dot.depth], hints) >= WORTH_SHARING
        threads, width = target.threads if parallel else 1, ceil(guess(dot.column.extent, hints), lanes)
        height, vectors = (4, 2) if target.registers < 32 else (4, 4) if target.has(SDOT) else (6, 2)
        if isinstance(dot.row_count, int):
            height = ceil(dot.row_count, ceil(dot.row_count, height))
        if height <= 2:
            vectors = streams_for(width, threads, target.registers // 4 // height + 2 * (target.registers < 32))
        schedule = cls(lanes, parallel, 0, axis, height, min(vectors, width), prefetch=True).in_tasks(problem)
        is_tall = min(schedule.row_block, schedule.tiles(problem)[0]) >= WORTH_UNPACKING
        return replace(schedule, unpacked=is_tall and weight_of(dot).bits == 4)

    def in_tasks(self, problem: Problem) -> Self:
        """Tasks that share rows each round them, and tasks that share columns each fetch the weights."""
        dot, (row_tiles, column_tiles) = self.contraction(problem.kernel), self.tiles(problem)
        threads = problem.target.threads if self.parallel else 1
        tallest = max(1, BLOCK_BYTES // (self.rows * GROUP * weight_of(dot).groups))
        if not isinstance(dot.row_count, int):  # a later call may have few rows, and should still use each thread
            return replace(self, row_block=min(tallest, 12), column_block=ceil(column_tiles, threads))
        options = []
        for row_parts in {ceil(ceil(row_tiles, tallest), step) * step for step in divisors(threads)}:
            for column_parts in divisors(threads):
                row_block, column_block = ceil(row_tiles, row_parts), ceil(column_tiles, column_parts)
                tasks = points(dot.batch, problem.hints) * ceil(row_tiles, row_block) * ceil(column_tiles, column_block)
                rows, columns = row_block * self.rows, column_block * self.panel
                options.append(
                    (ceil(tasks, threads) * (rows * (columns + ROUNDING) + 8 * columns), row_block, column_block)
                )
        _, row_block, column_block = min(options)
        return replace(self, row_block=row_block, column_block=column_block)

    def blocks(self, kernel: Kernel) -> Blocks:
        weight = weight_of(self.contraction(kernel))
        count, depth = self.row_block * self.rows * weight.groups, weight.groups * GROUP
        blocks: Any = {"row": (F32, depth), "scales": (F32, count), "offsets": (I32, count)}
        blocks |= {("bytes", plane): (I8, count * GROUP) for plane in range(2 if weight.bits == 8 else 1)}
        if self.unpacked:
            blocks["codes"] = I8, depth * self.panel
        return {**blocks, "sums": (F32, self.rows * self.panel)}

    def fma_count(self, kernel: Kernel, defined: int) -> tuple[int, float]:
        return defined, STEP

    def suits(self, kernel: Kernel, target: Target) -> bool:
        if self.vector_axis != _column_axis(kernel) or self.lanes != target.vector_bytes // 4:
            return False
        return not self.unpacked or weight_of(self.contraction(kernel)).bits == 4

    def choices(self, problem: Problem) -> Choices:
        unpacked = BOTH if weight_of(self.contraction(problem.kernel)).bits == 4 else ()
        return self.tile_choices(problem) | {"unroll": (), "prefetch": BOTH, "unpacked": unpacked}

    def repaired(self, problem: Problem) -> Self | None:
        return self.within_limits(problem)

    def emit(self, point: Point, kernel: Kernel, scratch: Mapping[Any, int]) -> None:
        QuantizedEmitter(point, kernel, self, scratch).emit(point)


def weight_of(dot: Contraction) -> QuantizedWeight:
    return QuantizedWeight(*dot.right.args)


def _column_axis(kernel: Kernel) -> int | None:
    """The axis that runs through whole panels of the weight."""
    assert kernel.anchor is not None
    left, right = kernel.anchor.args[:2]
    for at, axis in enumerate(kernel.axes) if right.op == "dequantized" else ():
        if axis in right.free - left.free and (QuantizedWeight(*right.args).column - axis) % PANEL == 0:
            return at
    return None


class QuantizedEmitter:
    def __init__(self, point: Point, kernel: Kernel, schedule: Quantized, scratch: Mapping[Any, int]) -> None:
        self.frame, self.code, self.kernel, self.schedule = point.frame, point.code, kernel, schedule
        self.dot, self.scratch = schedule.contraction(kernel), scratch
        self.weight, self.zero = weight_of(self.dot), constant(0, "float", schedule.lanes)
        self.instruction = integer_dot(self.frame.target, self.weight.bits)
        # The vectors of columns that are summed at once, and so share the loads of a row.
        self.together = min(schedule.vectors, self.frame.target.registers // (8 if schedule.rows <= 2 else 4))

    def emit(self, point: Point) -> None:
        frame, schedule, height = self.frame, self.schedule, self.schedule.rows
        row_tiles, column_tiles = schedule.tile_counts(self.dot)
        for task, rows, columns in schedule.task_blocks(point, self.kernel):
            self.round_rows(task, rows)
            for column_tile in frame.steps(column_tiles, columns.start, columns.start + columns.length):
                starts = self.column_starts(task, column_tile)
                if schedule.unpacked:
                    self.unpack(task, starts)
                for tile in frame.steps(schedule.row_block, 0, rows.length):
                    number = frame.named(rows.start + tile, row_tiles)
                    for _, count in tile_heights(task, self.dot.row_count, height, number):
                        self.multiply(task, tile, count, starts)
                    schedule.finish_tile(task, self.kernel, number * height, column_tile, self.scratch["sums"], 0)

    def place(self, tile: Index, group: Index, row: Index) -> Index:
        """Of a group of a row. A tile reads its own in order."""
        return (tile * self.weight.groups + group) * self.schedule.rows + row

    def round_rows(self, task: Point, rows: TileRange) -> None:
        """With a symbolic count, the last tile also multiplies rows that do not exist. They repeat the last one."""
        frame, code, dot, scratch = self.frame, self.code, self.dot, self.scratch
        lanes, height, groups, (*outer, inner) = self.schedule.lanes, self.schedule.rows, self.weight.groups, dot.depth
        starts, first = range(0, GROUP, lanes), rows.start * height
        for start in starts if dot.depth_count % GROUP else ():
            put(task, scratch["row"], (groups - 1) * GROUP + start, self.zero)
        count = rows.length * height
        count = least(count, dot.row_count - first) if isinstance(dot.row_count, int) else count
        for row in frame.steps(rows.most * height, 0, count):
            line = self.schedule.row_at(task, dot, frame.named(least(first + row, dot.row_count - 1), dot.row_count))
            for point in (point for part in line.nest(outer) for point in part.sweep(inner, lanes)):
                point.store(scratch["row"], self.weight.position, point.value(dot.left))
            for group in frame.steps(groups):
                made = rounded_group(code, [get(task, scratch["row"], group * GROUP + at, self.zero) for at in starts])
                place = self.place(row // height, group, row % height)
                planes, offset = self.instruction.encoded(code, made.values)
                for plane, vectors in enumerate(planes):
                    for start, x in zip(starts, vectors, strict=True):
                        put(task, scratch["bytes", plane], place * GROUP + start, code.convert("trunc", x, "i8"))
                put(task, scratch["scales"], place, made.scale)
                put(task, scratch["offsets"], place, code.binary("add", offset, WHOLE_BITS))

    # Reading the codes

    def column_starts(self, task: Point, column_tile: Index) -> list[Index]:
        """The weight's column for each vector of a tile. A vector past the last column repeats the last one."""
        lanes, vectors, extent = self.schedule.lanes, self.schedule.vectors, self.dot.column.extent
        numbers = [column_tile * vectors + j for j in range(vectors)]
        if extent % self.schedule.panel != 0:
            numbers = [least(number, (extent - 1) // lanes) for number in numbers]
        return [task.at({self.dot.column: number * lanes}).bound(self.weight.column) for number in numbers]

    def stored_steps(self, task: Point, columns: Collection[Index], group: Index) -> Steps:
        weight, like = self.weight, constant(0, "i8", STEP * self.schedule.lanes)
        for line in range(weight.bits):
            self.code.fence()
            vectors = [get(task, weight.codes.args[0], weight.line_address(x, group, line), like) for x in columns]
            if weight.bits == 8:
                yield line, vectors
            else:
                for half in range(2):
                    yield line + half * weight.bits, [halves(self.code, x)[half] for x in vectors]

    def unpacked_place(self, group: Index, step: int, vector: int) -> Index:
        return (group * GROUP + step * STEP) * self.schedule.panel + vector * self.schedule.lanes * STEP

    def unpack(self, task: Point, columns: list[Index]) -> None:
        for group in self.frame.steps(self.weight.groups):
            for step, vectors in self.stored_steps(task, columns, group):
                for at, vector in enumerate(vectors):
                    put(task, self.scratch["codes"], self.unpacked_place(group, step, at), vector)

    def unpacked_steps(self, task: Point, vectors: Collection[int], group: Index) -> Steps:
        like = constant(0, "i8", STEP * self.schedule.lanes)
        for step in range(GROUP // STEP):
            self.code.fence()
            yield step, [get(task, self.scratch["codes"], self.unpacked_place(group, step, at), like) for at in vectors]

    # Multiplying

    def multiply(self, task: Point, tile: Index, height: int, columns: list[Index]) -> None:
        """Leaves a tile's results in scratch memory. They also wait there between groups, if registers are short."""
        code, lanes, vectors, results = self.code, self.schedule.lanes, len(columns), self.scratch["sums"]
        needed = height * vectors + self.sums_in_registers(height) + 2 * self.together + 2
        totals = [self.zero] * (height * vectors) if needed <= self.frame.target.registers else []
        for at in () if totals else range(height * vectors):
            put(task, results, at * lanes, self.zero)
        for group in self.groups(task, tile, columns, totals):
            if self.schedule.prefetch:
                self.prefetch(task, tile, columns, group)
            places = [self.place(tile, group, i) for i in range(height)]
            for start in range(0, vectors, self.together):
                part = dict(enumerate(columns[start : start + self.together], start))
                sums = self.sums(task, places, part, group)
                scales = [self.column_scales(task, x, group) for x in part.values()]
                for i, place in enumerate(places):
                    row = get(task, self.scratch["scales"], place, constant(0, "float"))
                    for at, scale in enumerate(scales, i * vectors + start):
                        # With its offset, a sum has the bits of itself plus WHOLE, which saves converting it.
                        excess = code.binary("fmul", scale, -WHOLE)  # exact, since a scale has 8 bits
                        term = code.intrinsic("fma", code.reinterpret(next(sums), "float"), scale, excess)
                        if totals:
                            totals[at] = code.intrinsic("fma", term, row, totals[at])
                        else:
                            before = get(task, results, at * lanes, self.zero)
                            put(task, results, at * lanes, code.intrinsic("fma", term, row, before))
        for at, total in enumerate(totals):
            put(task, results, at * lanes, total)

    def sums_in_registers(self, height: int) -> int:
        return height * self.together

    def groups(self, task: Point, tile: Index, columns: list[Index], carried: list[Reg]) -> Iterator[Index]:
        return self.frame.steps(self.weight.groups, carried=carried)

    def column_scales(self, task: Point, column: Index, group: Index) -> Reg:
        buffer, like = self.weight.scales.args[0], constant(0, "i16", self.schedule.lanes)
        return cast(self.code, get(task, buffer, self.weight.scale_address(column, group), like), BF16, F32)

    def offsets(self, task: Point, places: list[Index], vectors: int) -> Iterator[Reg]:
        for place in places:
            word = get(task, self.scratch["offsets"], place, constant(0, "i32"))
            yield from [self.code.splat(word, self.schedule.lanes)] * vectors

    def sums(self, task: Point, places: list[Index], columns: dict[int, Index], group: Index) -> Iterator[Reg]:
        """Of one group, row by row, and with the offsets. `columns` go by the numbers of their vectors."""
        code, run = self.code, self.instruction.steps_a_load

        @cache
        def words(plane: int, address: Index) -> Reg:
            return code.load(pointer_to(task, self.scratch["bytes", plane], "i8", address), "i32", run)

        def rows(step: int, plane: int) -> Iterator[Reg]:
            for place in places:
                word = code.lane(words(plane, place * GROUP + step // run * run * STEP), step % run)
                yield code.reinterpret(code.splat(word, self.schedule.lanes), "i8")

        if self.schedule.unpacked:
            steps = self.unpacked_steps(task, columns, group)
        else:
            steps = self.stored_steps(task, columns.values(), group)
        return self.instruction.sums(code, GroupOperands(steps, rows, lambda: self.offsets(task, places, len(columns))))

    def prefetch(self, task: Point, tile: Index, columns: list[Index], group: Index) -> None:
        """This tile's share of the next columns' codes and scales."""
        weight, schedule = self.weight, self.schedule
        panels = ceil(schedule.panel, PANEL)
        if schedule.row_block == 1:
            following = [x + panels * PANEL for x in columns[:: max(1, PANEL // schedule.lanes)]]
            lines = [weight.line_address(x, group, line) for x in following for line in range(weight.bits)]
            scales = [weight.scale_address(x, group) for x in following]
        else:
            first, step = columns[0] + panels * PANEL, tile * weight.groups + group
            share = ceil(panels * weight.bits, schedule.row_block)
            lines = [weight.line_address(first, 0, step * share + line) for line in range(share)]
            scales = [weight.scale_address(first, step * ceil(panels, schedule.row_block))]
        for buffer, element, addresses in ((weight.codes.args[0], "i8", lines), (weight.scales.args[0], "i16", scales)):
            for address in addresses:
                self.code.prefetch(pointer_to(task, buffer, element, address), 1 if schedule.row_block == 1 else 2)
