"""Products of many rows with a quantised weight on AMX.

Each group has scales of its own, so its sums cannot stay in a tile. Three groups are under way at once: the tiles
multiply one and store another, while vector code scales the one before, exactly as `Quantized` does.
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
SUMS, LEFT, RIGHT = ((0, 1), (2, 3)), (4, 5), (6, 7)  # the numbers of the tiles; groups take turns at the first two

FEWEST_ROWS = 2 * HEIGHT  # with fewer, fetching the weights takes about as long as VNNI's products
FEWEST_PRODUCTS = 1 << 20
GROUPS = range(8, 1025)  # enough to pay for the two that nothing overlaps, and few enough for the stack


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
        return {**Quantized.blocks(self, kernel), "products": (I32, len(SUMS) * self.rows * WIDTH)}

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


def _turn(group: Index) -> int:
    turn = group % 2
    assert isinstance(turn, int)
    return turn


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
        """Two in each turn of the loop, since the numbers of tiles are part of the instructions."""
        count = self.weight.groups
        self.start(task, tile, columns, 0)
        self.start(task, tile, columns, 1)
        self.store(task, 0)
        for pair in self.frame.steps(count // 2, carried=carried):
            for group in (2 * pair, 2 * pair + 1):
                self.store(task, group + 1)
                self.start(task, tile, columns, group + 2)
                yield group
        if count % 2:
            yield count - 1

    def start(self, task: Point, tile: Index, columns: list[Index], group: Index) -> None:
        """A group past the last repeats it, which keeps branches out of the loop."""
        unit, turn, group = self.unit, _turn(group), least(group, self.weight.groups - 1)
        rows = pointer_to(task, self.scratch["bytes", 0], "i8", self.place(tile, group, 0) * GROUP)
        unit.load(LEFT[turn], rows, constant(GROUP))
        for panel, (sums, right) in enumerate(zip(SUMS[turn], RIGHT, strict=True)):
            unit.zero(sums)
            unit.load(right, *self.codes(task, columns, group, panel))
            unit.multiply_bytes(sums, LEFT[turn], right)

    def store(self, task: Point, group: Index) -> None:
        for panel, sums in enumerate(SUMS[_turn(group)]):
            corner = pointer_to(task, self.scratch["products"], "i32", self.product_place(group, 0, panel * PANEL))
            self.unit.store(sums, corner, constant(WIDTH * BYTES[I32]))

    def codes(self, task: Point, columns: list[Index], group: Index, panel: int) -> tuple[Reg, Reg]:
        """Where a panel's lines start, and the bytes between them."""
        vector, weight = panel * PANEL // self.schedule.lanes, self.weight
        if self.schedule.unpacked:
            start = pointer_to(task, self.scratch["codes"], "i8", self.unpacked_place(group, 0, vector))
            return start, constant(WIDTH * STEP)
        address = weight.line_address(columns[vector] // PANEL * PANEL, group, 0)
        return pointer_to(task, weight.codes.args[0], "i8", address), constant(LINE)

    def product_place(self, group: Index, row: int, column: int) -> Index:
        return (_turn(group) * self.schedule.rows + row) * WIDTH + column

    def sums(self, task: Point, places: list[Index], columns: dict[int, Index], group: Index) -> Iterator[Reg]:
        lanes, offsets = self.schedule.lanes, self.offsets(task, places, len(columns))
        for row in range(len(places)):
            for vector in columns:
                place = self.product_place(group, row, vector * lanes)
                product = get(task, self.scratch["products"], place, constant(0, "i32", lanes))
                yield self.code.binary("add", next(offsets), product)
