"""Matrix products and convolutions, as register tiles of rows by vectors of columns.

A task takes a block of row tiles through a block of column tiles. The right operand is read from
its packed form, from a copy of a panel, or in place. The left one is read in place,
element by element, so a convolution needs no patch matrix; if it takes work to compute, a task
first does that for its rows. Sums go through scratch memory to a loop that applies the epilogue.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import gcd
from typing import Any, ClassVar, Self

from firesteel.cpu.arithmetic import ELEMENTS, IN_MEMORY
from firesteel.cpu.code import Reg, constant
from firesteel.cpu.contraction import TiledContraction
from firesteel.cpu.dots import add_products
from firesteel.cpu.memory import pointer_to
from firesteel.cpu.point import Point
from firesteel.cpu.schedule import BLOCK_BYTES, BOTH, WORTH_THREADS, Blocks, Choices, grown, may_grow
from firesteel.cpu.stores import emit_stores
from firesteel.cpu.tiles import (
    TileRange,
    copy_block,
    flat,
    get,
    most_rows,
    prefetch_share,
    put,
    tile_heights,
    unroll_factor,
    unrolled,
)
from firesteel.ir import dtypes, scalar
from firesteel.ir.cost import ceil, divisors, guess, operations, points
from firesteel.ir.dtypes import I16, I32, U8
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Formula, Index, ceildiv, high, least, product, stride_along, var
from firesteel.ir.kernel import Kernel, Packing, indices_in, walk_as_one
from firesteel.ir.lanes import fitted
from firesteel.ir.node import walk
from firesteel.ir.scalar import BINDERS, Scalar, const
from firesteel.ir.schedule import Problem
from firesteel.ir.target import DOTS, FMA, Dot, Target
from firesteel.ir.tiling import (
    Contraction,
    before_widening,
    column_axis,
    contraction_of,
    is_paired,
    weight_load,
    weight_packing,
)

Step = dict[Formula, Index]  # the indices of one step of a sum

LARGEST_UNPACKED = 4096  # elements of a weight that is read in place
WORTH_PACKING = 1 << 20  # multiply-adds, from which even a small weight is packed
WORTH_SHARING = 128 << 10  # bytes of weights, which two cores fetch sooner than one
SHORT_EPILOGUE = 12  # operations
SMALL_BLOCK = 24  # rows
DEPTH_BLOCK_BYTES = 256 << 10  # of the right operand, between updates of the partial sums


@frozen
class Matmul(TiledContraction):
    algorithm: ClassVar[str] = "matmul"

    depth_block: int = 0  # steps of the sum between visits to its partial result; 0 for all
    packed: bool = False  # whether the weight is stored as the tiles read it
    stage_left: bool = False  # whether a task first computes its rows of the left operand
    stage_right: bool = False  # whether each panel of the right operand is first copied
    in_registers: bool = False  # whether the epilogue is repeated for each of a tile's registers
    instruction: str = FMA.name  # a key of `DOTS`

    @classmethod
    def default(cls, problem: Problem, largest_unpacked: int = LARGEST_UNPACKED) -> Self | None:
        """None where plain loops do better, because a tile would have nothing to reuse."""
        kernel, target, hints = problem
        if (vector_axis := column_axis(kernel, hints)) is None:
            return None
        dot = contraction_of(kernel, vector_axis)
        rows, columns, depth = guess(dot.row_count, hints), guess(dot.column.extent, hints), points(dot.depth, hints)
        batch = points(dot.batch, hints)
        is_reused = rows * depth * columns > WORTH_PACKING or dot.node.dtype == I32
        packed = weight_load(kernel, dot) is not None and (batch * depth * columns > largest_unpacked or is_reused)
        along_memory = all(stride_along(index, dot.column) in (0, 1) for index in indices_in([dot.right]))
        if not packed and dot.row_count in (1, 2) and not along_memory:
            return None
        size = dtypes.BYTES[dot.node.dtype]
        lanes = fitted(target.vector_bytes // size, dot.column.extent)
        instruction = max(_instructions(kernel, dot, target, lanes, packed), key=lambda x: x.rate)
        is_padded = dot.left.op == "guard"
        height, vectors = _register_tile(target, dot.row_count, ceil(columns, lanes), is_padded, instruction.spare)
        if dot.row_count == 1 and not packed:  # long runs of each row of the right operand
            vectors = max(1, min(target.registers // 2, columns // lanes // target.threads))
        inner_static = all(isinstance(axis.extent, int) for axis in dot.depth[1:])
        step_bytes = points(dot.depth[1:], hints) * lanes * vectors * size
        is_small = rows <= 2 * height or depth * columns <= LARGEST_UNPACKED
        in_place = along_memory and _is_plain(dot.right, widened=True) and is_small
        stage_right = not packed and not in_place and inner_static and step_bytes <= BLOCK_BYTES
        left = _left_operand(dot, instruction)
        adjacent = instruction.depth == 1 or all(stride_along(x, dot.depth[-1]) in (0, 1) for x in indices_in([left]))
        can_stage_left = isinstance(dot.depth_count, int) and height * depth * size <= BLOCK_BYTES * instruction.depth
        depth_block = _depth_block(dot, step_bytes // instruction.depth, stage_right, rows > height)
        is_streamed = packed and batch * depth * columns * size > WORTH_SHARING
        is_streamed |= in_place and not isinstance(dot.depth_count, int) and rows <= height  # a decoder's values
        large = is_streamed or points(kernel.axes, hints) * depth > WORTH_THREADS * lanes
        parallel = target.threads > 1 and (large or may_grow(kernel))
        schedule = cls(
            vector_axis=vector_axis,
            lanes=lanes,
            rows=height,
            vectors=vectors,
            depth_block=depth_block + (-depth_block % instruction.depth if len(dot.depth) == 1 else 0),
            instruction=instruction.name,
            packed=packed,
            stage_left=can_stage_left and not (adjacent and _is_plain(left)),
            stage_right=stage_right,
            prefetch=packed and rows > height,
            parallel=parallel,
            fewest_points=ceil(WORTH_THREADS * lanes, depth) if parallel and not large else 0,
            unroll=unroll_factor(points(kernel.axes, hints) * depth // lanes, vectors),
        )
        schedule = replace(
            schedule, in_registers=schedule._may_finish_in_registers(kernel) and _is_short(kernel, depth)
        )
        return schedule._in_tasks(problem._replace(hints=grown(kernel, hints, schedule.fewest_points)))

    def _in_tasks(self, problem: Problem) -> Self:
        """Cut the tiles into tasks so that threads get equal shares and move the least memory."""
        kernel, target, hints = problem
        dot, (row_tiles, column_tiles) = self.contraction(kernel), self.tiles(problem)
        size, depth, batch = self.operand_bytes(dot), points(dot.depth, hints), points(dot.batch, hints)
        panel, threads = self.panel, target.threads if self.parallel else 1
        tile_bytes = self.rows * guess(dot.depth[-1].extent, hints) * size  # of the left operand; taps share theirs
        right_bytes = depth * column_tiles * panel * size
        # Rows stay in cache while the columns stream through; weights that do not fit should be streamed few times.
        tallest = target.l2_bytes * (1 if right_bytes < target.l2_bytes // 2 else 8) // 4 // tile_bytes
        if self.stage_left:
            tallest = min(tallest, BLOCK_BYTES // (self.rows * depth * size))
        if self.depth_block:
            tallest = min(tallest, BLOCK_BYTES // (self.rows * panel * dtypes.BYTES[dot.node.dtype]))
        tallest = max(1, tallest)
        # Small weights stay in cache anyway, so then each row is read and written once, from end to end.
        shortest = max(1, SMALL_BLOCK // self.rows)
        if self.packed and right_bytes <= target.l2_bytes // 4 and batch * row_tiles >= 8 * shortest * threads:
            return replace(self, row_block=min(shortest, tallest), column_block=column_tiles, prefetch=False)
        options = []
        for row_parts in {ceil(ceil(row_tiles, tallest), step) * step for step in divisors(threads)}:
            for column_parts in divisors(threads):
                row_block, column_block = ceil(row_tiles, row_parts), ceil(column_tiles, column_parts)
                blocks = ceil(row_tiles, row_block), ceil(column_tiles, column_block)
                tasks = batch * blocks[0] * blocks[1]
                height = ceil(guess(dot.row_count, hints), blocks[0]) if blocks[0] > threads else row_block * self.rows
                products = height * column_block * self.vectors * depth / 2 / DOTS[self.instruction].rate
                left = row_block * tile_bytes / (4 if self.stage_left else 12 if column_parts == 1 else 8)
                right = (
                    column_block
                    * panel
                    * depth
                    * size
                    / (8 if self.stage_right or right_bytes > target.l2_bytes else 32)
                )
                options.append((ceil(tasks, threads) * (products + left + right), row_block, column_block))
        _, row_block, column_block = min(options)
        if not isinstance(dot.row_count, int) and row_block == row_tiles:
            row_block = max(row_block, min(tallest, 64))
        return replace(
            self, row_block=row_block, column_block=column_block, columns_first=right_bytes > row_tiles * tile_bytes
        )

    def operand_bytes(self, dot: Contraction) -> int:
        return dtypes.BYTES[dot.node.dtype] // DOTS[self.instruction].depth

    def _may_finish_in_registers(self, kernel: Kernel) -> bool:
        """Each row must be in one tile only, and the epilogue must take the sum at the point where it is."""
        dot = self.contraction(kernel)
        nodes = walk(kernel.expressions, lambda node: node is not dot.node)
        hidden = walk([x for x in nodes if x.op in ("guard", "indirect", *BINDERS) and x is not dot.node])
        return not self.depth_block and isinstance(dot.row_count, int) and dot.node not in hidden

    def packings(self, kernel: Kernel) -> dict[int, Packing]:
        if not self.packed:
            return {}
        return weight_packing(kernel, self.contraction(kernel), panel=self.panel, group=DOTS[self.instruction].depth)

    def blocks(self, kernel: Kernel) -> Blocks:
        """Between blocks of depth, the sums of all the task's rows wait."""
        dot, block_rows = self.contraction(kernel), self.row_block * self.rows
        is_whole = not self.depth_block or ceildiv(dot.depth[0].extent, self.depth_block) == 1
        blocks: Any = {"sums": (dot.node.dtype, (self.rows if is_whole else block_rows) * self.panel)}
        if self.stage_left:
            pitch = ceildiv(dot.depth_count, self.lanes) * self.lanes
            blocks["left"] = _left_operand(dot, DOTS[self.instruction]).dtype, block_rows * pitch
        if self.stage_right and not self.packed:
            steps = self.steps_at_once(dot) * product(axis.extent for axis in dot.depth[1:])
            blocks["right"] = dot.node.dtype, (steps + self.lanes) * self.panel
        return blocks

    def steps_at_once(self, dot: Contraction) -> Index:
        """Of the first axis of the sum."""
        return int(min(self.depth_block, high(dot.depth[0].extent))) or dot.depth[0].extent

    def fma_count(self, kernel: Kernel, defined: int) -> tuple[int, float]:
        return defined, DOTS[self.instruction].rate

    def suits(self, kernel: Kernel, target: Target) -> bool:
        usable = _instructions(kernel, self.contraction(kernel), target, self.lanes, self.packed)
        return self.instruction in (x.name for x in usable) and (
            not self.in_registers or self._may_finish_in_registers(kernel)
        )

    def choices(self, problem: Problem) -> Choices:
        dot = self.contraction(problem.kernel)
        depth = guess(dot.depth[0].extent, problem.hints)
        blocks = {ceil(depth, parts) for parts in (2, 3, 4, 6, 8, 12) if len(dot.depth) > 1 or depth >= 32 * parts}
        return self.tile_choices(problem) | {
            "depth_block": sorted({0, self.depth_block, *blocks}),
            "in_registers": BOTH,
            "stage_left": BOTH if isinstance(dot.depth_count, int) else (),
            "stage_right": () if self.packed else BOTH,
            "instruction": [
                x.name for x in _instructions(problem.kernel, dot, problem.target, self.lanes, self.packed)
            ],
            "prefetch": BOTH if self.packed else (),
        }

    def repaired(self, problem: Problem) -> Self | None:
        """A block of depth holds whole turns of the innermost loop."""
        depth, block = self.contraction(problem.kernel).depth, self.depth_block
        first, last, turn = depth[0].extent, depth[-1].extent, DOTS[self.instruction].depth * self.unroll
        if len(depth) == 1:
            block += -block % turn
        if isinstance(first, int) and block >= first:
            block = 0
        if self.stage_right and not all(isinstance(axis.extent, int) for axis in depth[bool(block) :]):
            return None
        even = isinstance(last, int) and last % turn == 0 and (len(depth) > 1 or not block or last % block == 0)
        new = replace(self, depth_block=block, unroll=self.unroll if even else 1)
        new = replace(new, in_registers=new.in_registers and new._may_finish_in_registers(problem.kernel))
        return new.within_limits(problem)

    def features(self, problem: Problem) -> dict[str, float]:
        depth, hints = self.contraction(problem.kernel).depth, problem.hints
        steps = points(depth, hints)
        features = self.tile_features(problem, steps, self.depth_block * points(depth[1:], hints) or steps)
        return features | {"rate": DOTS[self.instruction].rate}

    def emit(self, point: Point, kernel: Kernel, scratch: Mapping[Any, int]) -> None:
        _MatmulEmitter(point, kernel, self, scratch).emit(point)


def _instructions(kernel: Kernel, dot: Contraction, target: Target, lanes: int, packed: bool) -> list[Dot]:
    """Those that can do the product. One that takes several steps at once needs a weight that is packed for it."""

    def takes(x: Dot) -> bool:
        if x.operands is None:
            return True
        if x.saturates and not is_paired(kernel, dot):
            return False
        kinds = (dot.left, x.operands), (dot.right, x.weights or x.operands)
        narrow = all(before_widening(*kind) is not None for kind in kinds) and (dot.node.dtype == I32) == bool(
            x.weights
        )
        return narrow and packed and lanes >= x.fewest_lanes and dot.depth[-1].extent % x.depth == 0

    return list(filter(takes, target.dots))


def _is_short(kernel: Kernel, depth: int) -> bool:
    """Whether the epilogue is worth a copy for each register: it is cheap to compile, and the sum is brief."""
    nodes = walk(kernel.expressions, lambda node: node.op != "dot")
    return depth <= 512 and sum(map(operations, nodes)) + len(kernel.stores) <= SHORT_EPILOGUE


def _left_operand(dot: Contraction, instruction: Dot) -> Scalar:
    left = dot.left if instruction.operands is None else before_widening(dot.left, instruction.operands)
    assert left is not None
    if instruction.signed:
        return left ^ 128
    return left.to(I16) if left.dtype == U8 and instruction.depth == 2 else left  # a step's operands fill 32 bits


def _is_plain(operand: Scalar, widened: bool = False) -> bool:
    """Whether reading an element costs one instruction, or if `widened` perhaps also a cast."""
    if operand.op == "guard":
        return operand.otherwise is const(0, operand.dtype) and _is_plain(operand.args[1], widened)
    return (operand.args[0] if widened and operand.op == "cast" else operand).op == "load"


def _register_tile(target: Target, rows: Index, vectors_in_all: int, is_padded: bool, spare: int) -> tuple[int, int]:
    """The rows and the vectors of a tile. Under padding, or at a symbolic end, each row needs a pointer register."""
    tallest = 14 if isinstance(rows, int) and not is_padded else 8
    tiles = [(6, 4), (8, 3), (14, 2), (5, 5), (14, 1)] if target.registers >= 32 else [(6, 2), (4, 3), (10, 1)]
    tiles = [(min(height, tallest, most_rows(target, vectors, spare)), vectors) for height, vectors in tiles]
    count = rows if isinstance(rows, int) else 120  # a multiple of each height
    if isinstance(rows, int):
        tiles = [(ceil(rows, ceil(rows, height)), vectors) for height, vectors in tiles]

    def step(height: int, vectors: int) -> float:
        return max(height * vectors, 1.2 * (height + vectors), 8) + 0.15 * (height + vectors) if height else 0

    def time(tile: tuple[int, int]) -> float:
        height, vectors = tile
        return ceil(vectors_in_all, vectors) * (count // height * step(*tile) + step(count % height, vectors))

    return min(tiles, key=time)


def _depth_block(dot: Contraction, step_bytes: int, staged: bool, reused: bool) -> int:
    extent = dot.depth[0].extent
    most = max(1, (BLOCK_BYTES // 2 if staged else DEPTH_BLOCK_BYTES) // step_bytes)
    if not isinstance(extent, int):
        return min(most, 256) if staged else 0
    return 0 if extent <= most or not (staged or reused) else ceil(extent, ceil(extent, most))


class _MatmulEmitter:
    def __init__(self, point: Point, kernel: Kernel, schedule: Matmul, scratch: Mapping[Any, int]) -> None:
        self.frame, self.code, self.kernel, self.schedule = point.frame, point.code, kernel, schedule
        self.gemm = gemm = schedule.contraction(kernel)
        self.dtype, self.panel, self.instruction = gemm.node.dtype, schedule.panel, DOTS[schedule.instruction]
        self.zero = constant(0, ELEMENTS[self.dtype], schedule.lanes)
        self.row_tiles, self.column_tiles = schedule.tile_counts(gemm)
        self.block_rows = schedule.row_block * schedule.rows
        self.depth_blocks = ceildiv(gemm.depth[0].extent, schedule.depth_block) if schedule.depth_block else 1
        self.inner_depth = product(axis.extent for axis in gemm.depth[1:])
        self.scratch, self.sums = scratch, scratch["sums"]
        self.row = var("row", self.block_rows + 1)  # within the task
        self.offsets: list[Reg] = []  # what each vector of a row's sums lacks
        self.source = self.left = _left_operand(gemm, self.instruction)

    def emit(self, point: Point) -> None:
        frame, schedule, first = self.frame, self.schedule, self.gemm.depth[0]
        for task, rows, columns in schedule.task_blocks(point, self.kernel):
            if schedule.stage_left:
                self.left = self.staged_left(task, rows)
            for column_tile in frame.steps(self.column_tiles, columns.start, columns.start + columns.length):
                for block in frame.steps(self.depth_blocks):
                    size: Any = schedule.steps_at_once(self.gemm)
                    depth = TileRange.within(first, block * size, size)
                    right = self.right_operand(task, column_tile, depth)
                    if self.instruction.signed:
                        self.offsets = self.offsets_of(task, column_tile, depth, right)
                    for tile in frame.steps(schedule.row_block, 0, rows.length):
                        self.tile(task, rows, tile, column_tile, depth, right)

    def staged_left(self, task: Point, rows: TileRange) -> Scalar:
        gemm, first = self.gemm, rows.start * self.schedule.rows
        *outer, inner = gemm.depth
        filling = gcd(self.schedule.lanes * self.instruction.depth, int(inner.high) + 1)  # narrow elements, and no tail
        lanes = max(fitted(self.schedule.lanes, inner.extent), filling)
        pitch = ceildiv(gemm.depth_count, self.schedule.lanes) * self.schedule.lanes
        buffer = self.scratch["left"]
        count = least(rows.length * self.schedule.rows, gemm.row_count - first)
        for row in self.frame.steps(self.block_rows, 0, count):
            line = self.schedule.row_at(task, self.gemm, self.frame.named(first + row, gemm.row_count))
            for taps in line.nest(outer):
                for point in taps.sweep(inner, lanes):
                    point.store(buffer, row * pitch + flat(gemm.depth), point.value(self.source))
        return scalar.load(buffer, self.source.dtype, self.row * pitch + flat(gemm.depth))

    def right_operand(self, task: Point, column_tile: Index, depth: TileRange) -> Scalar:
        gemm, panel = self.gemm, self.panel
        if self.schedule.packed:
            load = weight_load(self.kernel, gemm)
            assert load is not None
            address = self.packed_start(column_tile) + flat(gemm.depth) * panel + gemm.column % panel
            return scalar.load(load.args[0], load.dtype, address).to(self.dtype)
        if not self.schedule.stage_right:
            return gemm.right
        lanes, (*outer, inner) = self.schedule.lanes, gemm.depth
        buffer, start = self.scratch["right"], column_tile * panel
        width = panel if gemm.column.extent % panel == 0 else least(panel, gemm.column.extent - start)
        columns, step = TileRange(gemm.column, start, width, panel), flat(gemm.depth) - depth.start * self.inner_depth
        if not outer:
            copy_block(task, gemm.right, depth, columns, lanes, buffer, 0)
        for at in self.frame.steps(depth.most, 0, depth.length if outer else 0):
            for point in task.at({depth.variable: depth.start + at}).nest(outer[1:]):
                whole = TileRange(inner, 0, inner.extent, inner.extent)  # type: ignore[arg-type]
                copy_block(point, gemm.right, whole, columns, lanes, buffer, point.bound(step - inner) * panel)
        return scalar.load(buffer, self.dtype, step * panel + gemm.column % panel)

    def offsets_of(self, task: Point, column_tile: Index, depth: TileRange, right: Scalar) -> list[Reg]:
        """128 times the sum of each column, since that was taken from each element of the rows."""
        sums, lanes = [self.zero] * self.schedule.vectors, self.schedule.lanes
        starts = [column_tile * self.panel + j * lanes for j in range(len(sums))]
        for step, _ in self.depth_steps(task, depth, right, sums, 1):
            columns = self.groups_of(task.at(step), right.args[0], starts)
            add_products(self.code, sums, [constant(1, "i8")], columns, self.instruction)
        return [self.code.binary("mul", x, 128) for x in sums]

    def packed_start(self, column_tile: Index) -> Index:
        return (flat(self.gemm.batch) * self.column_tiles + column_tile) * self.gemm.depth_count * self.panel

    def tile(
        self, task: Point, rows: TileRange, tile: Index, column_tile: Index, depth: TileRange, right: Scalar
    ) -> None:
        code, height = self.code, self.schedule.rows
        number = self.frame.named(rows.start + tile, self.row_tiles)
        first, sums = number * height, 0 if self.depth_blocks == 1 else tile * height * self.panel
        for start, count in tile_heights(task, self.gemm.row_count, height, number):
            totals = self.multiply(task, start, tile, count, column_tile, depth, right, sums)
            if self.schedule.in_registers:
                self.finish_in_registers(task, start, column_tile, totals)
                continue
            for at, total in enumerate(totals):
                put(task, self.sums, sums + at * self.schedule.lanes, total)
        if self.schedule.in_registers:
            return
        if self.depth_blocks == 1:
            self.schedule.finish_tile(task, self.kernel, first, column_tile, self.sums, sums)
        else:
            with code.when(task.nonnegative(depth.start + depth.most - depth.variable.extent)):
                self.schedule.finish_tile(task, self.kernel, first, column_tile, self.sums, sums)

    def multiply(
        self,
        task: Point,
        first: Index,
        tile: Index,
        height: int,
        column_tile: Index,
        depth: TileRange,
        right: Scalar,
        at: Index,
    ) -> list[Reg]:
        gemm, schedule, lanes = self.gemm, self.schedule, self.schedule.lanes
        rows = []
        for i in range(height):
            row = first + i if isinstance(gemm.row_count, int) else least(first + i, gemm.row_count - 1)
            local = {self.row: tile * schedule.rows + row - first}
            rows.append(task.at(local) if schedule.stage_left else self.schedule.row_at(task, self.gemm, row))  # type: ignore[arg-type]
        padded = right is not gemm.right or gemm.column.extent % self.panel == 0
        starts = [column_tile * self.panel + j * lanes for j in range(schedule.vectors)]
        if not padded and any(stride_along(index, gemm.column) is None for index in indices_in([right])):
            # Lanes may share one load, which no mask covers, so a vector past the edge repeats the last one.
            starts = [least(start // lanes, (gemm.column.extent - 1) // lanes) * lanes for start in starts]
        columns = [task.across(gemm.column, start, lanes, padded) for start in starts]
        places = [at + i * self.panel + j * lanes for i in range(height) for j in range(schedule.vectors)]
        sums = [self.zero] * len(places)
        if self.depth_blocks != 1:
            begun = task.nonnegative(depth.start - 1)
            start = pointer_to(task, self.sums, self.zero.element, at, begun, height * self.panel)
            sums = [get(task, self.frame.buffer_at(start), place - at, self.zero) for place in places]
        if self.offsets:
            sums = [self.code.binary("add", *pair) for pair in zip(sums, self.offsets * height, strict=True)]
        unroll = schedule.unroll if height == schedule.rows else 1  # one short tile is not worth the code
        for step, begun_steps in self.depth_steps(task, depth, right, sums, unroll):
            if schedule.prefetch and begun_steps:
                self.prefetch(task.at(step), tile, column_tile, depth, begun_steps)
            if self.instruction.depth > 1:
                self.add_groups(sums, rows, task.at(step), right.args[0], starts)
            else:
                vectors = [column.at(step).vector(right) for column in columns]
                add_products(self.code, sums, (row.at(step).value(self.left) for row in rows), vectors)
        return sums

    def groups_of(self, step: Point, load: Scalar, starts: list[Index]) -> list[Reg]:
        """A packed weight's vectors for one instruction."""
        group, (buffer, address) = self.instruction.depth, load.args
        first = step.at({self.gemm.column: starts[0]}).bound(address)
        like = constant(0, IN_MEMORY[load.dtype], group * self.schedule.lanes)
        return [get(step, buffer, first + group * (start - starts[0]), like) for start in starts]

    def add_groups(self, sums: list[Reg], rows: list[Point], step: Point, load: Scalar, starts: list[Index]) -> None:
        """Several steps of the sum in one instruction."""
        inner, group, columns = self.gemm.depth[-1], self.instruction.depth, self.groups_of(step, load, starts)

        def group_in(row: Point) -> Reg:
            if not self.schedule.stage_left:
                return row.across(inner, step.bindings[inner], group, whole=True).value(self.left)
            buffer, element = self.left.args[0], IN_MEMORY[self.left.dtype]
            word = self.code.load(pointer_to(row, buffer, element, row.bound(self.left.args[1])), "i32")
            return self.code.reinterpret(word, element)  # on Arm, LLVM would widen and narrow a vector of four bytes

        add_products(self.code, sums, (group_in(row.at(step.bindings)) for row in rows), columns, self.instruction)

    def finish_in_registers(self, task: Point, first: Index, column_tile: Index, totals: list[Reg]) -> None:
        column, lanes, vectors = self.gemm.column, self.schedule.lanes, self.schedule.vectors
        for j in range(vectors):
            start = column_tile * self.panel + j * lanes
            with self.code.when(task.nonnegative(column.extent - 1 - start)):
                columns = task.across(column, start, lanes, column.extent % lanes == 0)
                for i, total in enumerate(totals[j::vectors]):
                    emit_stores(
                        self.schedule.row_at(columns, self.gemm, first + i).knowing(self.gemm.node, total),
                        self.kernel.stores,
                    )

    def depth_steps(
        self, task: Point, depth: TileRange, right: Scalar, sums: list[Reg], unroll: int
    ) -> Iterator[tuple[Step, int]]:
        """The loops of the sum. Neighbours that both operands walk through as one become one."""
        indices, loops = indices_in([self.left, right]), [(depth.variable, depth.most, depth.start, depth.length)]
        step: Step = {}
        for inner in self.gemm.depth[1:]:
            outer, most, start, count = loops[-1]
            if walk_as_one(outer, inner, indices):
                step[outer] = 0
                loops[-1] = (inner, most * inner.extent, start * inner.extent, count * inner.extent)  # type: ignore[assignment]
            else:
                loops.append((inner, inner.extent, 0, inner.extent))  # type: ignore[arg-type]

        def nest(level: int, outer: Step, length: int = 0) -> Iterator[tuple[Step, int]]:
            if level == len(loops):
                yield outer, length
                return
            variable, most, start, count = loops[level]
            by = (unroll, sums, self.instruction.depth) if level == len(loops) - 1 else (1, sums, 1)
            for at, turn in unrolled(task, most, count, *by):
                yield from nest(level + 1, outer | {variable: start + at}, turn)

        return nest(0, step)

    def prefetch(self, point: Point, tile: Index, column_tile: Index, depth: TileRange, length: int) -> None:
        load = weight_load(self.kernel, self.gemm)
        assert load is not None
        done, steps = depth.start * self.inner_depth, depth.length * self.inner_depth
        following = self.packed_start(column_tile) + (done + steps) * self.panel
        step = tile * steps + flat(self.gemm.depth) - done
        prefetch_share(point, load.args[0], load.dtype, following, step, self.panel, self.schedule.row_block, length)
