"""What the algorithms for matrix products share: register tiles of rows by vectors of columns, in blocks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Self

from firesteel.cpu.point import Point
from firesteel.cpu.schedule import BOTH, SCRATCH_BYTES, Choices, CpuSchedule
from firesteel.cpu.stores import emit_stores
from firesteel.cpu.tiles import TileRange, even_part, most_rows, panel_vectors
from firesteel.ir import scalar
from firesteel.ir.cost import ceil, guess, points, volume
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Index, ceildiv, least, product, unflatten
from firesteel.ir.kernel import Kernel, stores_reading
from firesteel.ir.lanes import fitted
from firesteel.ir.schedule import Problem
from firesteel.ir.tiling import Contraction, contraction_of

_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)  # tasks for each thread


@frozen
class TiledContraction(CpuSchedule):
    anchor: ClassVar[str] = "dot"
    tile_fields: ClassVar[tuple[str, ...]] = ("rows", "vectors")

    vector_axis: int = -1  # the position of the column in `Kernel.axes`
    rows: int = 1  # of a register tile
    vectors: int = 1  # in each of its rows
    row_block: int = 1  # tiles of rows in one task
    column_block: int = 1  # tiles of columns in one task
    columns_first: bool = False  # whether neighbouring tasks share columns rather than rows
    prefetch: bool = False
    unroll: int = 1  # the most steps of the sum in one turn of its innermost loop

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors

    def contraction(self, kernel: Kernel) -> Contraction:
        return contraction_of(kernel, self.vector_axis)

    def row_extents(self, dot: Contraction) -> tuple[Index, ...]:
        """What the rows of register tiles run over."""
        return tuple(axis.extent for axis in dot.rows)

    def tile_counts(self, dot: Contraction) -> tuple[Index, Index]:
        return ceildiv(product(self.row_extents(dot)), self.rows), ceildiv(dot.column.extent, self.panel)

    def task_grid(self, kernel: Kernel) -> tuple[Index, ...]:
        dot = self.contraction(kernel)
        row_tiles, column_tiles = self.tile_counts(dot)
        blocks = ceildiv(row_tiles, self.row_block), ceildiv(column_tiles, self.column_block)
        return (*(axis.extent for axis in dot.batch), *(blocks[::-1] if self.columns_first else blocks))

    def task_blocks(self, point: Point, kernel: Kernel) -> Iterator[tuple[Point, TileRange, TileRange]]:
        """Each task, with its row tiles and its column tiles."""
        frame, gemm, grid = point.frame, self.contraction(kernel), self.task_grid(kernel)
        order = -1 if self.columns_first else 1
        for *batch, first, second in frame.tasks(grid):
            spans = []
            sizes = self.row_block, self.column_block
            for tiles, blocks, block, most in zip(
                self.tile_counts(gemm), grid[-2:][::order], (first, second)[::order], sizes, strict=True
            ):
                start, stop = even_part(tiles, blocks, block)
                count = stop - start
                spans.append(TileRange(gemm.column, frame.named(start, tiles), frame.named(count, most + 1), most))
            yield point.at(dict(zip(gemm.batch, batch, strict=True))), spans[0], spans[1]

    @staticmethod
    def row_at(point: Point, dot: Contraction, row: Index) -> Point:
        return point.at(dict(zip(dot.rows, unflatten(row, [axis.extent for axis in dot.rows]), strict=True)))

    def finish_tile(self, task: Point, kernel: Kernel, first: Index, column_tile: Index, sums: int, at: Index) -> None:
        """The epilogue of the tile whose rows start at `first`, and whose results lie in buffer `sums` from `at`."""
        dot, frame, height = self.contraction(kernel), task.frame, self.rows
        count = height if dot.row_count % height == 0 else least(height, dot.row_count - first)
        for i in frame.steps(height, 0, count):
            row = self.row_at(task, dot, frame.named(first + i, dot.row_count) if len(dot.rows) > 1 else first + i)
            result = scalar.load(sums, dot.node.dtype, at + i * self.panel + dot.column % self.panel)
            stores = stores_reading(kernel, result)
            for point in panel_vectors(row, dot.column, column_tile, self.lanes, self.vectors):
                emit_stores(point, stores)

    # Searching

    def tiles(self, problem: Problem) -> tuple[int, int]:
        """How many tiles of rows and of columns there are in the example."""
        rows, columns = self.tile_counts(self.contraction(problem.kernel))
        return guess(rows, problem.hints), guess(columns, problem.hints)

    def tile_choices(self, problem: Problem) -> Choices:
        """A block gives all threads equally many tasks, or holds all the tiles."""
        dot, threads = self.contraction(problem.kernel), problem.target.threads
        rows, columns = (sorted({n, *(ceil(n, parts * threads) for parts in _PARTS)}) for n in self.tiles(problem))
        widest = min(ceil(guess(dot.column.extent, problem.hints), self.lanes), max(8, self.vectors))
        return {
            "row_block": rows,
            "column_block": columns,
            "rows": range(1, fitted(14, dot.row_count) + 1),
            "vectors": range(1, widest + 1),
            "columns_first": BOTH,
            "unroll": (1, 2, 4),
            "parallel": self.thread_choices(problem),
        }

    def changed(self, problem: Problem, **fields: Any) -> Self:
        """With another tile, the work is still cut into as many tasks."""
        new = replace(self, **fields)
        if fields.keys().isdisjoint(self.tile_fields):
            return new
        (rows, columns), (new_rows, new_columns) = self.tiles(problem), new.tiles(problem)
        row_block = ceil(new_rows, ceil(rows, self.row_block))
        return replace(new, row_block=row_block, column_block=ceil(new_columns, ceil(columns, self.column_block)))

    def within_limits(self, problem: Problem) -> Self:
        """With a tile that fits the registers, and equal blocks that fit scratch memory."""
        kernel, target, _ = problem
        height = min(self.rows, most_rows(target, self.vectors))
        if not kernel.symbols:
            height = min(height, replace(self, rows=1).tiles(problem)[0])
        return (self.changed(problem, rows=height) if height != self.rows else self).with_even_blocks(problem)

    def with_even_blocks(self, problem: Problem) -> Self:
        (kernel, target, _), new = problem, self
        rows, columns = new.tiles(problem)
        while new.row_block > 1 and new.scratch_bytes(kernel) > SCRATCH_BYTES:
            parts = ceil(ceil(rows, new.row_block * 3 // 4), target.threads) * target.threads
            new = replace(new, row_block=min(new.row_block - 1, ceil(rows, parts)))
        if kernel.symbols:
            return new
        row_parts, column_parts = ceil(rows, new.row_block), ceil(columns, new.column_block)
        new = replace(new, columns_first=new.columns_first and min(row_parts, column_parts) > 1)
        return replace(new, row_block=ceil(rows, row_parts), column_block=ceil(columns, column_parts))

    def tile_features(self, problem: Problem, steps: int, block_steps: int) -> dict[str, float]:
        """A tile's sum has `steps`, which it does `block_steps` at a time."""
        dot, hints, sums = self.contraction(problem.kernel), problem.hints, self.rows * self.vectors
        (row_tiles, column_tiles), columns = self.tiles(problem), guess(dot.column.extent, hints)
        rows, height = volume(self.row_extents(dot), hints), self.row_block * self.rows
        row_parts, column_parts = ceil(row_tiles, self.row_block), ceil(column_tiles, self.column_block)
        return {
            "row count": rows,
            "column count": columns,
            "depth": points(dot.depth, hints),
            "taps": points(dot.depth[:-1], hints),
            "sums": sums,
            "sums a load": sums / (self.rows + self.vectors),
            "sums of the last tile": rows % self.rows * self.vectors or sums,
            "row parts": row_parts,
            "column parts": column_parts,
            "unevenness": row_parts * height / rows * column_parts * self.column_block * self.panel / columns,
            "padding": column_tiles * self.panel / columns,
            "cycles": rows * steps * column_tiles * max(sums, 8) / self.rows,
            "right block": block_steps * self.panel,
            "left block": height * steps,
            "right traffic": row_parts * steps * columns,
            "left traffic": column_parts * steps * rows,
        }
