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
from firesteel.cpu.point import Point
from firesteel.cpu.schedule import Choices
from firesteel.cpu.tiles import TileRange, flat, get, prefetch_share, put, tile_heights
from firesteel.ir import scalar
from firesteel.ir.dtypes import F32
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Index, product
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
        return self.tile_choices(problem) | {"rows": range(2, 5), "unroll": ()}

    def repaired(self, problem: Problem) -> Self | None:
        fits = self.suits(problem.kernel, problem.target)
        return replace(self, rows=min(self.rows, 4), unroll=1).within_limits(problem) if fits else None

    def emit(self, point: Point, kernel: Kernel, scratch: Mapping[Any, int]) -> None:
        _CompactEmitter(point, kernel, self, scratch).emit(point)


class _CompactEmitter(WinogradEmitter):
    def first_tap(self, vector: Index) -> Index:
        """Where the filters of a vector of columns start."""
        vectors = self.conv.column.extent // self.schedule.lanes
        return (flat(self.conv.batch) * vectors + vector) * self.channel.extent * TAPS * self.schedule.lanes

    def multiply_all(self, task: Point, rows: TileRange, column_tile: Index) -> None:
        frame, schedule = self.frame, self.schedule
        for vector in frame.steps(schedule.vectors):
            start = task.bound(self.first_tap(column_tile * schedule.vectors + vector))
            for line, is_outer in self.lines():
                for tile in frame.steps(rows.most, 0, rows.length):
                    for _, height in tile_heights(task, product(self.grid), schedule.rows, rows.start + tile):
                        self.multiply_line(task.at({}), start, vector, line, is_outer, tile, height)

    def lines(self) -> Iterator[tuple[Index, bool]]:
        """The first and the last line each take one row of taps as it is, and so get code of their own."""
        yield from ((1 + at, False) for at in self.frame.steps(SIDE - 2))
        yield from ((at * (SIDE - 1), True) for at in self.frame.steps(2))

    def multiply_line(
        self, task: Point, start: Index, vector: Index, line: Index, is_outer: bool, tile: Index, height: int
    ) -> None:
        code, schedule, lanes, depth = self.code, self.schedule, self.schedule.lanes, self.channel.extent
        patches = [tile * schedule.rows + i for i in range(height)]
        point = task.vector(_picked(line, _POINTS))
        sums, passes = [self.zero] * (SIDE * height), (SIDE - 2) * schedule.row_block

        def taps(k: Index, row: Index) -> list[Reg]:
            return [get(task, self.weights, start + (k * TAPS + row * 3 + j) * lanes, self.zero) for j in range(3)]

        for k in self.frame.steps(depth, carried=sums):
            if is_outer:
                a, b, c = taps(k, line // (SIDE - 1) * 2)
            else:
                step, following = ((line - 1) * schedule.row_block + tile) * depth + k, start + depth * TAPS * lanes
                prefetch_share(task, self.weights, F32, following, step, TAPS * lanes, passes)
                columns = zip(*(taps(k, row) for row in range(3)), strict=True)
                a, b, c = (code.intrinsic("fma", code.intrinsic("fma", z, point, y), point, x) for x, y, z in columns)
            for j in (0, SIDE - 1, *range(1, SIDE - 1)):
                p = _POINTS[j]
                even = code.intrinsic("fma", c, p * p, a) if p else c if j else a
                weight = code.intrinsic("fma", b, p, even) if p else even
                for i, patch in enumerate(patches):
                    at = patch * self.input_pitch + (line * SIDE + j) * self.channels + k
                    x = task.value(scalar.load(self.inputs, F32, at))
                    sums[j * height + i] = code.intrinsic("fma", x, weight, sums[j * height + i])
        for j, scale in enumerate(_SCALES):
            factor = task.value(_picked(line, _SCALES) * scale)
            for i, patch in enumerate(patches):
                at = patch * self.output_pitch + (line * SIDE + j) * self.panel + vector * lanes
                put(task, self.outputs, at, code.binary("fmul", sums[j * height + i], factor))

    def original_weight(self, column_tile: Index) -> Scalar:
        (down, across, channel), column, lanes = self.conv.depth, self.conv.column, self.schedule.lanes
        start = self.first_tap(column_tile * self.schedule.vectors + column // lanes)
        return scalar.load(self.weights, F32, start + (channel * TAPS + down * 3 + across) * lanes + column % lanes)


def _picked(at: Index, numbers: Sequence[float]) -> Scalar:
    result = scalar.const(numbers[0], F32)
    for position, number in enumerate(numbers[1:], 1):
        result = scalar.where(scalar.nonnegative(at - position), number, result)
    return result
