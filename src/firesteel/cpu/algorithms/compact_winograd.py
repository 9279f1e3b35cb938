"""Winograd's F(4,3) on filters that are not transformed ahead, for small images with many channels.

Transformed filters are four times as large, and with few patches to use them on, fetching them takes longer than
multiplying. Here a register tile is one line of six positions by a few patches, and each step transforms the nine
taps in registers. The rows of the filter's matrix are scaled to start with 1, and the sums are scaled back.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from firesteel.cpu.algorithms.winograd import Winograd, WinogradEmitter
from firesteel.cpu.code import Reg
from firesteel.cpu.memory import pointer_to
from firesteel.cpu.point import Point
from firesteel.cpu.schedule import Choices
from firesteel.cpu.tiles import TileRange, flat, get, prefetch_share, put, tile_heights
from firesteel.ir import scalar
from firesteel.ir.dtypes import F32
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Index, ceildiv, never_negative, product
from firesteel.ir.kernel import Kernel, Packing
from firesteel.ir.scalar import Scalar
from firesteel.ir.schedule import Problem
from firesteel.ir.target import Target
from firesteel.ir.tiling import weight_packing
from firesteel.ir.winograd import FILTER

SIZE, SIDE, TAPS = 4, 6, 9
_SCALES = [next(filter(None, row)) for row in FILTER[SIZE]]
_POINTS = [row[1] / scale for row, scale in zip(FILTER[SIZE], _SCALES, strict=True)]  # of interpolation, or 0


@frozen
class CompactWinograd(Winograd):
    algorithm: ClassVar[str] = "compact_winograd"
    sizes: ClassVar[Sequence[int]] = (SIZE,)

    depth_block: int = 64  # channels whose taps stay in L1 for all the lines and tiles

    @classmethod
    def default(cls, problem: Problem) -> Self | None:
        cycles, best = min(cls.estimates(problem), key=lambda pair: pair[0], default=(0, None))
        return best if best and all(cycles < other for other, _ in Winograd.estimates(problem)) else None

    def heights(self, problem: Problem, patches: int) -> Sequence[int]:
        kernel, target, _ = problem
        return [min(patches, 4)] if self.suits(kernel, target) else []

    def step_cycles(self, height: int) -> float:
        return self.vectors * (height + 10 / SIDE + 0.4) / height / 2

    def filter_size(self) -> int:
        return TAPS

    def packings(self, kernel: Kernel) -> dict[int, Packing]:
        """The taps of a channel lie together."""
        conv = self.contraction(kernel)
        down, across, channel = conv.depth
        return weight_packing(kernel, conv._replace(depth=(channel, down, across)), panel=self.lanes, dtype=F32)

    def suits(self, kernel: Kernel, target: Target) -> bool:
        """Columns of zeros would make a pixel's outputs look too small to trust."""
        is_whole = self.contraction(kernel).column.extent % self.panel == 0
        return self.winograd == SIZE and is_whole and target.registers >= 32 and Winograd.suits(self, kernel, target)

    def choices(self, problem: Problem) -> Choices:
        return self.tile_choices(problem) | {"rows": range(2, 5), "unroll": (), "depth_block": (16, 32, 48, 64)}

    def repaired(self, problem: Problem) -> Self | None:
        fits = self.suits(problem.kernel, problem.target)
        return replace(self, rows=min(self.rows, 4), unroll=1).within_limits(problem) if fits else None

    def emit(self, point: Point, kernel: Kernel, scratch: Mapping[Any, int]) -> None:
        _CompactEmitter(point, kernel, self, scratch).emit(point)


class _CompactEmitter(WinogradEmitter):
    schedule: CompactWinograd

    def first_tap(self, vector: Index) -> Index:
        """Where the filters of a vector of columns start."""
        vectors = self.conv.column.extent // self.schedule.lanes
        return (flat(self.conv.batch) * vectors + vector) * self.channel.extent * TAPS * self.schedule.lanes

    def multiply_all(self, task: Point, rows: TileRange, column_tile: Index) -> None:
        frame, schedule = self.frame, self.schedule
        for vector in frame.steps(schedule.vectors):
            start = task.bound(self.first_tap(column_tile * schedule.vectors + vector))
            for block in frame.steps(ceildiv(self.channel.extent, schedule.depth_block)):
                channels = TileRange.within(self.channel, block * schedule.depth_block, schedule.depth_block)
                for line, turn in self.lines():
                    for tile in frame.steps(rows.most, 0, rows.length):
                        for _, height in tile_heights(task, product(self.grid), schedule.rows, rows.start + tile):
                            self.multiply_line(task.at({}), start, vector, channels, line, turn, tile, height)

    def lines(self) -> Iterator[tuple[Index, Index]]:
        """Each with its turn. The first and the last take one row of taps as it is, and so get code of their own."""
        yield from ((1 + at, at) for at in self.frame.steps(SIDE - 2))
        yield from ((at * (SIDE - 1), SIDE - 2 + at) for at in self.frame.steps(2))

    def multiply_line(
        self, task: Point, start: Index, vector: Index, channels: TileRange, line: Index, turn: Index, tile: Index,
        height: int,
    ) -> None:  # fmt: skip
        code, schedule, lanes, size = self.code, self.schedule, self.schedule.lanes, channels.most
        point = task.vector(_picked(line, _POINTS))
        first = tile * schedule.rows * self.output_pitch + line * SIDE * self.panel + vector * lanes
        places = [i * self.output_pitch + j * self.panel for j in range(SIDE) for i in range(height)]
        kept = task.vector(scalar.nonnegative(channels.start - 1))
        sums = [code.select(kept, get(task, self.outputs, first + place, self.zero), 0.0) for place in places]

        def taps(k: Index, row: Index) -> list[Reg]:
            return [get(task, self.weights, start + (k * TAPS + row * 3 + j) * lanes, self.zero) for j in range(3)]

        # A pointer of its own, as x86 splits a multiply-add in two if its address has an index register.
        at = tile * schedule.rows * self.input_pitch + line * SIDE * self.channels + channels.start
        sums.append(pointer_to(task, self.inputs, "float", at))
        for step in self.frame.steps(size, 0, channels.length, sums):
            inputs, sums[-1] = self.frame.buffer_at(sums[-1]), code.offset(sums[-1], "float", 1)
            k, following = channels.start + step, start + (channels.start + size) * TAPS * lanes
            share = (turn * schedule.row_block + tile) * size + step
            prefetch_share(task, self.weights, F32, following, share, TAPS * lanes, SIDE * schedule.row_block)
            if never_negative(turn - (SIDE - 2)):
                a, b, c = taps(k, line // (SIDE - 1) * 2)
            else:
                columns = zip(*(taps(k, row) for row in range(3)), strict=True)
                a, b, c = (code.intrinsic("fma", code.intrinsic("fma", z, point, y), point, x) for x, y, z in columns)
            for j in (0, SIDE - 1, *range(1, SIDE - 1)):
                p = _POINTS[j]
                even = code.intrinsic("fma", c, p * p, a) if p else c if j else a
                weight = code.intrinsic("fma", b, p, even) if p else even
                for i in range(height):
                    x = task.value(scalar.load(inputs, F32, i * self.input_pitch + j * self.channels))
                    sums[j * height + i] = code.intrinsic("fma", x, weight, sums[j * height + i])
        is_last = scalar.nonnegative(channels.start + size - self.channel.extent)
        factors = [task.value(scalar.where(is_last, _picked(line, _SCALES) * scale, 1)) for scale in _SCALES]
        for at, (place, total) in enumerate(zip(places, sums, strict=False)):
            put(task, self.outputs, first + place, code.binary("fmul", total, factors[at // height]))

    def original_weight(self, column_tile: Index) -> Scalar:
        (down, across, channel), column, lanes = self.conv.depth, self.conv.column, self.schedule.lanes
        start = self.first_tap(column_tile * self.schedule.vectors + column // lanes)
        return scalar.load(self.weights, F32, start + (channel * TAPS + down * 3 + across) * lanes + column % lanes)


def _picked(at: Index, numbers: Sequence[float]) -> Scalar:
    result = scalar.const(numbers[0], F32)
    for position, number in enumerate(numbers[1:], 1):
        result = scalar.where(scalar.nonnegative(at - position), number, result)
    return result
