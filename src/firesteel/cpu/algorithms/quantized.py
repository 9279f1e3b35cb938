"""Products with a quantised weight, as integers.

A task first rotates its rows and rounds them to bytes, group by group. For each group, a register tile then sums the
products of bytes exactly, and adds them to its floats with the scales of the row and the column. With one row the
weights come from memory as several streams, which a core fetches faster than one.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

from firesteel.cpu.arithmetic import cast
from firesteel.cpu.code import Reg, constant
from firesteel.cpu.contraction import TiledContraction
from firesteel.cpu.integer_dots import GroupOperands, group_sums
from firesteel.cpu.memory import pointer_to
from firesteel.cpu.point import Point
from firesteel.cpu.rounding import rounded_group
from firesteel.cpu.schedule import BLOCK_BYTES, BOTH, Blocks, Choices
from firesteel.cpu.tiles import TileRange, get, put, streams_for, tile_heights
from firesteel.ir import scalar
from firesteel.ir.cost import ceil, divisors, guess, points
from firesteel.ir.dtypes import BF16, F32, I8, I32
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Index, least
from firesteel.ir.kernel import Kernel
from firesteel.ir.quantized import GROUP, PANEL, STEP, QuantizedWeight
from firesteel.ir.schedule import Problem
from firesteel.ir.target import Target
from firesteel.ir.tiling import Contraction, contraction_of

WORTH_SHARING = 32 << 10  # products
ROUNDING = 100  # the time that it takes to round a row, in columns


@frozen
class Quantized(TiledContraction):
    algorithm: ClassVar[str] = "quantized"

    @classmethod
    def default(cls, problem: Problem) -> Self | None:
        kernel, target, hints = problem
        if (axis := _column_axis(kernel)) is None:
            return None
        dot, lanes = contraction_of(kernel, axis), target.vector_bytes // 4
        parallel = target.threads > 1 and points([*kernel.axes, *dot.depth], hints) >= WORTH_SHARING
        threads, width = target.threads if parallel else 1, ceil(guess(dot.column.extent, hints), lanes)
        height, vectors = (6, 2) if target.registers >= 32 else (4, 2)
        if isinstance(dot.row_count, int):
            height = ceil(dot.row_count, ceil(dot.row_count, height))
        if height <= 2:
            vectors = streams_for(width, threads, target.registers // 4 // height + 2 * (target.registers < 32))
        return cls(lanes, parallel, 0, axis, height, min(vectors, width), prefetch=True)._in_tasks(problem, threads)

    def _in_tasks(self, problem: Problem, threads: int) -> Self:
        """Tasks that share rows each round them, and tasks that share columns each fetch the weights."""
        dot, (row_tiles, column_tiles) = self.contraction(problem.kernel), self.tiles(problem)
        tallest = max(1, BLOCK_BYTES // (self.rows * GROUP * _weight(dot).groups))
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
        groups = _weight(self.contraction(kernel)).groups
        count = self.row_block * self.rows * groups
        blocks = {"row": (F32, groups * GROUP), "bytes": (I8, count * GROUP), "scales": (F32, count)}
        return blocks | {"offsets": (I32, count), "sums": (F32, self.rows * self.panel)}

    def fma_count(self, kernel: Kernel, defined: int) -> tuple[int, float]:
        return defined, STEP

    def suits(self, kernel: Kernel, target: Target) -> bool:
        return self.vector_axis == _column_axis(kernel) and self.lanes == target.vector_bytes // 4

    def choices(self, problem: Problem) -> Choices:
        return self.tile_choices(problem) | {"unroll": (), "prefetch": BOTH}

    def repaired(self, problem: Problem) -> Self | None:
        return self.within_limits(problem)

    def emit(self, point: Point, kernel: Kernel, scratch: Mapping[Any, int]) -> None:
        _QuantizedEmitter(point, kernel, self, scratch).emit(point)


def _weight(dot: Contraction) -> QuantizedWeight:
    return QuantizedWeight(*dot.right.args)


def _column_axis(kernel: Kernel) -> int | None:
    """The axis that runs through whole panels of the weight."""
    assert kernel.anchor is not None
    left, right = kernel.anchor.args[:2]
    for at, axis in enumerate(kernel.axes) if right.op == "dequantized" else ():
        if axis in right.free - left.free and (QuantizedWeight(*right.args).column - axis) % PANEL == 0:
            return at
    return None


class _QuantizedEmitter:
    def __init__(self, point: Point, kernel: Kernel, schedule: Quantized, scratch: Mapping[Any, int]) -> None:
        self.frame, self.code, self.kernel, self.schedule = point.frame, point.code, kernel, schedule
        self.dot, self.scratch = schedule.contraction(kernel), scratch
        self.weight, self.zero = _weight(self.dot), constant(0, "float", schedule.lanes)

    def emit(self, point: Point) -> None:
        frame, schedule, height = self.frame, self.schedule, self.schedule.rows
        row_tiles, column_tiles = schedule.tile_counts(self.dot)
        for task, rows, columns in schedule.task_blocks(point, self.kernel):
            self.round_rows(task, rows)
            for column_tile in frame.steps(column_tiles, columns.start, columns.start + columns.length):
                for tile in frame.steps(schedule.row_block, 0, rows.length):
                    number = frame.named(rows.start + tile, row_tiles)
                    for _, count in tile_heights(task, self.dot.row_count, height, number):
                        for at, total in enumerate(self.multiply(task, tile, count, column_tile)):
                            put(task, self.scratch["sums"], at * schedule.lanes, total)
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
                for start, codes in zip(starts, made.codes, strict=True):
                    put(task, scratch["bytes"], place * GROUP + start, codes)
                put(task, scratch["scales"], place, made.scale)
                put(task, scratch["offsets"], place, code.binary("mul", made.total, -self.weight.zero))

    def multiply(self, task: Point, tile: Index, height: int, column_tile: Index) -> list[Reg]:
        """A vector past the last column repeats the last one."""
        code, schedule, weight, extent = self.code, self.schedule, self.weight, self.dot.column.extent
        lanes, vectors = schedule.lanes, schedule.vectors
        numbers = [column_tile * vectors + j for j in range(vectors)]
        if extent % schedule.panel != 0:
            numbers = [least(number, (extent - 1) // lanes) for number in numbers]
        columns = [task.at({self.dot.column: number * lanes}).bound(weight.column) for number in numbers]
        totals, together = [self.zero] * (height * vectors), vectors if height > 2 else 1
        for group in self.frame.steps(weight.groups, carried=totals):
            places = [self.place(tile, group, i) for i in range(height)]
            if schedule.prefetch:
                self.prefetch(task, tile, columns, group)
            for start in range(0, vectors, together):
                part = columns[start : start + together]
                sums = iter(group_sums(code, self.frame.target, self.operands(task, places, part, group)))
                loads = (scalar.load(weight.scales.args[0], BF16, weight.scale_address(x, group)) for x in part)
                like = constant(0, "i16", lanes)
                scales = [cast(code, get(task, *load.args, like), BF16, F32) for load in loads]
                for i, place in enumerate(places):
                    row = get(task, self.scratch["scales"], place, constant(0, "float"))
                    for at, scale in enumerate(scales, i * vectors + start):
                        whole = code.convert("sitofp", next(sums), "float")
                        totals[at] = code.intrinsic("fma", code.binary("fmul", whole, row), scale, totals[at])
        return totals

    def operands(self, task: Point, places: list[Index], columns: list[Index], group: Index) -> GroupOperands:
        code, weight, lanes = self.code, self.weight, self.schedule.lanes

        def line(number: int) -> list[Reg]:
            code.fence()
            like = constant(0, "i8", STEP * lanes)
            return [get(task, weight.codes.args[0], weight.line_address(x, group, number), like) for x in columns]

        def step(number: int) -> Iterator[Reg]:
            for place in places:
                word = code.load(pointer_to(task, self.scratch["bytes"], "i8", place * GROUP + number * STEP), "i32")
                yield code.reinterpret(code.splat(word, lanes), "i8")

        def offsets() -> list[Reg]:
            words = [get(task, self.scratch["offsets"], place, constant(0, "i32")) for place in places]
            return [code.splat(word, lanes) for word in words for _ in columns]

        return GroupOperands(weight.bits, line, step, offsets)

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
