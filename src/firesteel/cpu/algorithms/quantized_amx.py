"""Products of many rows with a quantised weight on AMX.

Each group has scales of its own, so its sums cannot stay in a tile. Three pairs of groups are under way at
once: the tiles store one and multiply the next, while vector code scales the one before, exactly as `Quantized` does.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, Self

from firesteel.cpu.algorithms.quantized import Quantized, QuantizedEmitter, weight_of
from firesteel.cpu.amx import ROW_BYTES, TILE_ROWS, configuration
from firesteel.cpu.amx_model import tile_unit
from firesteel.cpu.code import Reg, constant
from firesteel.cpu.integer_dots import for_unsigned_codes
from firesteel.cpu.memory import pointer_to
from firesteel.cpu.point import Point
from firesteel.cpu.schedule import Blocks, Choices
from firesteel.cpu.tiles import get
from firesteel.ir.cost import ceil, points
from firesteel.ir.dtypes import BYTES, I32
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Index, least
from firesteel.ir.kernel import Kernel
from firesteel.ir.quantized import GROUP, LINE, PANEL, STEP
from firesteel.ir.schedule import Problem
from firesteel.ir.target import AMX_INT8, Target

HEIGHT, WIDTH = 12, 2 * PANEL  # the most whose floats stay in registers
SUMS, LEFT, RIGHT = (
    ((0, 1), (2, 3)),
    (4, 5),
    (6, 7),
)  # the numbers of the tiles; each group of a pair has its sums and its left
WAITING = 4  # groups whose sums are in scratch memory

FEWEST_ROWS = 2 * HEIGHT  # with fewer, fetching the weights takes about as long as VNNI's products
FEWEST_PRODUCTS = 1 << 20
GROUPS = range(8, 1025)  # enough to pay for the first ones, which nothing overlaps; few enough for the stack


@frozen
class QuantizedAmx(Quantized):
    algorithm: ClassVar[str] = "quantized_amx"
    tile_fields: ClassVar[tuple[str, ...]] = ("rows",)

    @classmethod
    def default(cls, problem: Problem) -> Self | None:
        kernel, target, hints = problem
        if not target.has(AMX_INT8) or (plain := Quantized.default(problem)) is None:
            return None
        dot = plain.contraction(kernel)
        weight, rows, columns = weight_of(dot), points(dot.rows, hints), points([dot.column], hints)
        is_large = points([*kernel.axes, *dot.depth], hints) >= FEWEST_PRODUCTS
        if rows < FEWEST_ROWS or columns < WIDTH or weight.groups not in GROUPS or not is_large:
            return None
        height = ceil(rows, ceil(rows, HEIGHT)) if isinstance(dot.row_count, int) else HEIGHT
        tile = plain.vector_axis, height, WIDTH // plain.lanes
        return cls(plain.lanes, plain.parallel, 0, *tile, prefetch=True, unpacked=weight.bits == 4).in_tasks(problem)

    def blocks(self, kernel: Kernel) -> Blocks:
        return {**Quantized.blocks(self, kernel), "products": (I32, WAITING * self.rows * WIDTH)}

    def fma_count(self, kernel: Kernel, defined: int) -> tuple[int, float]:
        return defined, GROUP / 3  # the three vector instructions that scale a group set the pace

    def suits(self, kernel: Kernel, target: Target) -> bool:
        if not (target.has(AMX_INT8) and Quantized.suits(self, kernel, target)):
            return False
        has_bytes = self.unpacked or weight_of(self.contraction(kernel)).bits == 8
        return has_bytes and self.rows <= TILE_ROWS and self.panel == WIDTH

    def choices(self, problem: Problem) -> Choices:
        return Quantized.choices(self, problem) | {"rows": range(8, TILE_ROWS + 1), "vectors": (), "unpacked": ()}

    def repaired(self, problem: Problem) -> Self | None:
        return self.with_even_blocks(problem)

    def emit(self, point: Point, kernel: Kernel, scratch: Mapping[Any, int]) -> None:
        assert self.suits(kernel, point.frame.target), "the schedule does not suit the kernel"
        _TileEmitter(point, kernel, self, scratch).emit(point)


class _TileEmitter(QuantizedEmitter):
    """A short tile still multiplies all the rows of a full one. Nobody reads the sums of the others."""

    def __init__(self, point: Point, kernel: Kernel, schedule: QuantizedAmx, scratch: Mapping[Any, int]) -> None:
        super().__init__(point, kernel, schedule, scratch)
        self.unit, self.together = tile_unit(self.code, self.frame.target), schedule.vectors
        self.instruction = self.instruction._replace(encoded=partial(for_unsigned_codes, self.weight.bits))

    def emit(self, point: Point) -> None:
        height = self.schedule.rows
        self.unit.configure(
            configuration([(height, ROW_BYTES)] * 4 + [(height, GROUP)] * 2 + [(GROUP // STEP, LINE)] * 2)
        )
        super().emit(point)
        self.unit.release()

    def sums_in_registers(self, height: int) -> int:
        return 1

    def groups(self, task: Point, tile: Index, columns: list[Index], carried: list[Reg]) -> Iterator[Index]:
        count, pairs = self.weight.groups, ceil(self.weight.groups, 2)
        self.start(task, tile, columns, 0)
        self.advance(task, tile, columns, 0)
        for pair in self.frame.steps(pairs, carried=carried):
            with self.code.when(task.nonnegative(pairs - 2 - pair)):
                self.advance(task, tile, columns, pair + 1)
            yield from self.frame.steps(count, 2 * pair, least(2 * pair + 2, count), carried)

    def advance(self, task: Point, tile: Index, columns: list[Index], pair: Index) -> None:
        """Store the sums of this pair, and start on the next."""
        for group, tiles in enumerate(SUMS):
            for panel, sums in enumerate(tiles):
                place = self.product_place(2 * pair + group, 0, panel * PANEL)
                corner = pointer_to(task, self.scratch["products"], "i32", place)
                self.unit.store(sums, corner, constant(WIDTH * BYTES[I32]))
        with self.code.when(task.nonnegative(self.weight.groups - 1 - 2 * (pair + 1))):
            self.start(task, tile, columns, pair + 1)

    def start(self, task: Point, tile: Index, columns: list[Index], pair: Index) -> None:
        """A last group without a partner is multiplied twice."""
        for at, (tiles, left) in enumerate(zip(SUMS, LEFT, strict=True)):
            group = least(2 * pair + at, self.weight.groups - 1)
            rows = pointer_to(task, self.scratch["bytes", 0], "i8", self.place(tile, group, 0) * GROUP)
            self.unit.load(left, rows, constant(GROUP))
            for panel, (sums, right) in enumerate(zip(tiles, RIGHT, strict=True)):
                self.unit.zero(sums)
                self.unit.load(right, *self.codes(task, columns, group, panel))
                self.unit.multiply_bytes(sums, left, right, signed_left=True)

    def codes(self, task: Point, columns: list[Index], group: Index, panel: int) -> tuple[Reg, Reg]:
        """Where a panel's lines start, and the bytes between them."""
        vector, weight = panel * PANEL // self.schedule.lanes, self.weight
        if self.schedule.unpacked:
            start = pointer_to(task, self.scratch["codes"], "i8", self.unpacked_place(group, 0, vector))
            return start, constant(WIDTH * STEP)
        address = weight.line_address(columns[vector] // PANEL * PANEL, group, 0)
        return pointer_to(task, weight.codes.args[0], "i8", address), constant(LINE)

    def product_place(self, group: Index, row: int, column: int) -> Index:
        return (group % WAITING * self.schedule.rows + row) * WIDTH + column

    def sums(self, task: Point, places: list[Index], columns: dict[int, Index], group: Index) -> Iterator[Reg]:
        lanes, offsets = self.schedule.lanes, self.offsets(task, places, len(columns))
        for row in range(len(places)):
            for vector in columns:
                place = self.product_place(group, row, vector * lanes)
                product = get(task, self.scratch["products"], place, constant(0, "i32", lanes))
                yield self.code.binary("add", next(offsets), product)
