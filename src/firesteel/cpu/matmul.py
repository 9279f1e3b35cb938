"""Matrix products and convolutions, as register tiles of rows by vectors of columns.

A task takes a block of row tiles through a block of column tiles. The right operand is read from
its packed form, from a panel copied to the stack, or in place. The left one is read in place,
element by element, so a convolution needs no patch matrix; if it takes work to compute, a task
first does that for its rows. Sums go through the stack to a loop that applies the epilogue.
"""

from collections.abc import Iterator

from firesteel.cpu.arithmetic import ELEMENTS
from firesteel.cpu.code import Reg, constant
from firesteel.cpu.loops import emit_stores
from firesteel.cpu.memory import pointer_to
from firesteel.cpu.point import Point
from firesteel.cpu.tiles import (
    TileRange,
    add_paired_products,
    add_products,
    copy_block,
    flat,
    get,
    panel_vectors,
    prefetch_share,
    put,
    task_blocks,
    tile_heights,
    unrolled,
)
from firesteel.ir import scalar
from firesteel.ir.dtypes import BF16
from firesteel.ir.index import Formula, Index, ceildiv, high, least, product, stride_along, unflatten, var
from firesteel.ir.kernel import Kernel, Schedule, indices_in, stores_reading, walk_as_one
from firesteel.ir.lanes import fitted
from firesteel.ir.scalar import Scalar
from firesteel.ir.tiling import as_half, contraction_of, tile_counts, weight_load

Step = dict[Formula, Index]  # the indices of one step of a sum


def emit_matmul(point: Point, kernel: Kernel, schedule: Schedule) -> None:
    _Matmul(point, kernel, schedule).emit(point)


class _Matmul:
    def __init__(self, point: Point, kernel: Kernel, schedule: Schedule) -> None:
        self.frame, self.code, self.kernel, self.schedule = point.frame, point.code, kernel, schedule
        self.gemm = gemm = contraction_of(kernel, schedule.vector_axis)
        self.dtype, self.panel = gemm.node.dtype, schedule.lanes * schedule.vectors
        self.zero = constant(0, ELEMENTS[self.dtype], schedule.lanes)
        self.row_tiles, self.column_tiles = tile_counts(gemm, schedule)
        self.block_rows = schedule.row_block * schedule.rows
        self.depth_blocks = ceildiv(gemm.depth[0].extent, schedule.depth_block) if schedule.depth_block else 1
        self.inner_depth = product(axis.extent for axis in gemm.depth[1:])
        # Between blocks of depth, the sums of all the task's rows wait on the stack.
        self.sums = self.frame.scratch(
            self.dtype, (schedule.rows if self.depth_blocks == 1 else self.block_rows) * self.panel
        )
        self.row = var("row", self.block_rows + 1)  # within the task
        narrow = as_half(gemm.left, BF16) if schedule.paired else None
        self.source = self.left = gemm.left if narrow is None else narrow
        self.stride = 2 if schedule.paired else 1  # of the innermost loop of the sum

    def emit(self, point: Point) -> None:
        frame, schedule, first = self.frame, self.schedule, self.gemm.depth[0]
        for task, rows, columns in task_blocks(point, self.kernel, schedule):
            if schedule.stage_left:
                self.left = self.staged_left(task, rows)
            for column_tile in frame.steps(self.column_tiles, columns.start, columns.start + columns.length):
                for block in frame.steps(self.depth_blocks):
                    size = int(min(schedule.depth_block, high(first.extent))) or first.extent
                    count = size if first.extent % size == 0 else least(size, first.extent - block * size)
                    depth = TileRange(first, block * size, count, size)  # type: ignore[arg-type]
                    right = self.right_operand(task, column_tile, depth)
                    for tile in frame.steps(schedule.row_block, 0, rows.length):
                        self.tile(task, rows, tile, column_tile, depth, right)

    def row_at(self, point: Point, row: Index) -> Point:
        coords = unflatten(row, [axis.extent for axis in self.gemm.rows])
        return point.at(dict(zip(self.gemm.rows, coords, strict=True)))

    def staged_left(self, task: Point, rows: TileRange) -> Scalar:
        gemm, first = self.gemm, rows.start * self.schedule.rows
        *outer, inner = gemm.depth
        lanes = fitted(self.schedule.lanes, inner.extent)
        pitch = ceildiv(gemm.depth_count, self.schedule.lanes) * self.schedule.lanes
        buffer = self.frame.scratch(self.source.dtype, self.block_rows * pitch)  # type: ignore[arg-type]
        count = least(rows.length * self.schedule.rows, gemm.row_count - first)
        for row in self.frame.steps(self.block_rows, 0, count):
            line = self.row_at(task, self.frame.named(first + row, gemm.row_count))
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
        buffer = self.frame.scratch(self.dtype, (depth.most * self.inner_depth + lanes) * panel)  # type: ignore[arg-type]
        start = column_tile * panel
        width = panel if gemm.column.extent % panel == 0 else least(panel, gemm.column.extent - start)
        columns, step = TileRange(gemm.column, start, width, panel), flat(gemm.depth) - depth.start * self.inner_depth
        if not outer:
            copy_block(task, gemm.right, depth, columns, lanes, buffer, 0)
        for at in self.frame.steps(depth.most, 0, depth.length if outer else 0):
            for point in task.at({depth.variable: depth.start + at}).nest(outer[1:]):
                whole = TileRange(inner, 0, inner.extent, inner.extent)  # type: ignore[arg-type]
                copy_block(point, gemm.right, whole, columns, lanes, buffer, point.bound(step - inner) * panel)
        return scalar.load(buffer, self.dtype, step * panel + gemm.column % panel)

    def packed_start(self, column_tile: Index) -> Index:
        return (flat(self.gemm.batch) * self.column_tiles + column_tile) * self.gemm.depth_count * self.panel

    def tile(
        self, task: Point, rows: TileRange, tile: Index, column_tile: Index, depth: TileRange, right: Scalar
    ) -> None:
        code, height = self.code, self.schedule.rows
        number = self.frame.named(rows.start + tile, self.row_tiles)
        first, sums = number * height, 0 if self.depth_blocks == 1 else tile * height * self.panel
        for start, count in tile_heights(task, self.gemm.row_count, height, number):
            self.multiply(task, start, tile, count, column_tile, depth, right, sums)
        if self.depth_blocks == 1:
            self.finish(task, first, column_tile, sums)
        else:
            with code.when(task.nonnegative(depth.start + depth.most - depth.variable.extent)):
                self.finish(task, first, column_tile, sums)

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
    ) -> None:
        gemm, schedule, lanes = self.gemm, self.schedule, self.schedule.lanes
        rows = []
        for i in range(height):
            row = first + i if isinstance(gemm.row_count, int) else least(first + i, gemm.row_count - 1)
            local = {self.row: tile * schedule.rows + row - first}
            rows.append(task.at(local) if schedule.stage_left else self.row_at(task, row))  # type: ignore[arg-type]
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
        unroll = schedule.unroll if height == schedule.rows else 1  # one short tile is not worth the code
        for step, begun_steps in self.depth_steps(task, depth, right, sums, unroll):
            if schedule.prefetch and begun_steps:
                self.prefetch(task.at(step), tile, column_tile, depth, begun_steps)
            if schedule.paired:
                self.add_pairs(sums, rows, task.at(step), right.args[0], starts)
            else:
                vectors = [column.at(step).vector(right) for column in columns]
                add_products(self.code, sums, (row.at(step).value(self.left) for row in rows), vectors)
        for place, total in zip(places, sums, strict=True):
            put(task, self.sums, place, total)

    def add_pairs(self, sums: list[Reg], rows: list[Point], step: Point, load: Scalar, starts: list[Index]) -> None:
        inner, lanes, (buffer, address) = self.gemm.depth[-1], self.schedule.lanes, load.args
        first, like = step.at({self.gemm.column: starts[0]}).bound(address), constant(0, "i16", 2 * lanes)
        columns = [get(step, buffer, first + 2 * (start - starts[0]), like) for start in starts]
        pairs = (row.at(step.bindings).across(inner, step.bindings[inner], 2, whole=True) for row in rows)
        add_paired_products(self.code, sums, (pair.value(self.left) for pair in pairs), columns)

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
            by = (unroll, sums, self.stride) if level == len(loops) - 1 else (1, sums, 1)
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

    def finish(self, task: Point, first: Index, column_tile: Index, at: Index) -> None:
        gemm, frame, height = self.gemm, self.frame, self.schedule.rows
        count = height if gemm.row_count % height == 0 else least(height, gemm.row_count - first)
        for i in frame.steps(height, 0, count):
            row = self.row_at(task, frame.named(first + i, gemm.row_count) if len(gemm.rows) > 1 else first + i)
            result = scalar.load(self.sums, self.dtype, at + i * self.panel + gemm.column % self.panel)
            stores = stores_reading(self.kernel, result)
            for point in panel_vectors(row, gemm.column, column_tile, self.schedule):
                emit_stores(point, stores)
