"""Products and convolutions in bfloat16 or bytes on AMX: four tiles of sums make a block of 32 x 32 outputs.

The axes of the sum count as one, padded with zeros to whole tiles. The right operand is packed, or a task copies
each panel. The left one is read in place, or a task copies its rows. A block's sums go to scratch memory, and its
epilogue runs a few rows at a time between the next block's products, so that the vector and tile units work at once.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, ClassVar, Self

from firesteel.cpu.amx import ROW_BYTES, TILE_ROWS, configuration
from firesteel.cpu.amx_model import tile_unit
from firesteel.cpu.arithmetic import IN_MEMORY
from firesteel.cpu.code import Reg, constant, constants
from firesteel.cpu.contraction import TiledContraction
from firesteel.cpu.memory import pointer_to
from firesteel.cpu.point import Point
from firesteel.cpu.schedule import BOTH, SCRATCH_BYTES, Blocks, Choices, grown, may_grow
from firesteel.cpu.stores import emit_stores
from firesteel.cpu.tiles import TileRange, copy_block, flat, get, panel_vectors, prefetch_share, put
from firesteel.ir import scalar
from firesteel.ir.cost import ceil, divisors, guess, points
from firesteel.ir.dtypes import BF16, BYTES, F32, I32, DType
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Formula, Index, ceildiv, least, most, product, stride_along, unflatten, var
from firesteel.ir.kernel import Kernel, Packing, indices_in, stores_reading, walk_as_one
from firesteel.ir.lanes import fitted
from firesteel.ir.node import substitute
from firesteel.ir.scalar import Scalar
from firesteel.ir.schedule import Problem
from firesteel.ir.target import AMX, AMX_BYTES, Dot, Target
from firesteel.ir.tiling import Contraction, before_widening, column_axis, contraction_of, weight_load, weight_packing

HALF = AMX.rows  # a tile's rows or columns of sums
SIDE = 2 * HALF
SUMS, LEFT, RIGHT = ((0, 1), (2, 3)), (4, 5), (6, 7)  # the numbers of the tiles

FEWEST_PRODUCTS = 1 << 17  # below this, configuring and copying cost what the tiles save
WORTH_THREADS = 1 << 21  # products
DEEPEST = 1 << 15  # a copy of one block's rows, and of its columns, must fit the stack
STEP_CYCLES = 80  # four products of 16 cycles, and the wait for their operands
COPY_CYCLES, SHARED_CYCLES, MEMORY_CYCLES = 3, 5, 9  # to copy a cache line; to fetch it from L3, and from memory


@frozen
class Amx(TiledContraction):
    algorithm: ClassVar[str] = "amx"
    tile_fields: ClassVar[tuple[str, ...]] = ("halo",)

    packed: bool = False
    stage_left: bool = False  # whether a task copies all its rows of the left operand, and not just a last few
    # For a convolution of stride 1: the rows are the pixels of the padded image, each copied once and not once a tap.
    # A tap is then a fixed number of rows further on. The sums of pixels in the padding are dropped.
    halo: bool = False
    stream: bool = False  # whether the operand that changes from block to block bypasses L1

    @classmethod
    def default(cls, problem: Problem) -> Self | None:
        """None where tiles would be mostly padding, or the product is too small to pay for them."""
        kernel, target, hints = problem
        if not (target.has(AMX.feature) or target.has(AMX_BYTES.feature)):
            return None
        if (vector_axis := column_axis(kernel, hints)) is None:
            return None
        if not _can_multiply(kernel, dot := contraction_of(kernel, vector_axis), target):
            return None
        depth, packed = _depth(dot), weight_load(kernel, dot) is not None
        products, grows = points(kernel.axes, hints) * depth, may_grow(kernel)
        few_rows = isinstance(dot.row_count, int) and dot.row_count < (4 if packed else HALF)
        is_narrow = depth < _step(dot) // 2 or guess(dot.column.extent, hints) < HALF
        if few_rows or is_narrow or (products < FEWEST_PRODUCTS and not grows):
            return None
        parallel, lanes = target.threads > 1 and (products > WORTH_THREADS or grows), target.vector_bytes // BYTES[F32]
        schedule = cls(
            vector_axis=vector_axis,
            lanes=lanes,
            rows=SIDE,
            vectors=SIDE // lanes,
            packed=packed,
            prefetch=packed,
            stage_left=_row_stride(dot) is None,
            parallel=parallel,
            fewest_points=ceil(WORTH_THREADS, depth) if parallel and products <= WORTH_THREADS else 0,
        )
        problem = problem._replace(hints=grown(kernel, hints, schedule.fewest_points))
        forms = [schedule, *[replace(schedule, stage_left=True, halo=True)] * _slides(dot)]
        return min((option for form in forms for option in form._blockings(problem)), key=lambda pair: pair[0])[1]

    def _blockings(self, problem: Problem) -> Iterator[tuple[float, Self]]:
        """Ways to cut the work into tasks, with their cycles. A task's rows stay in L2 while the columns pass."""
        kernel, target, hints = problem
        dot, threads = self.contraction(kernel), target.threads if self.parallel else 1
        row_tiles, column_tiles = (max(1, count) for count in self.tiles(problem))
        steps, (extra, width) = _steps(dot), self.left_shape(dot)
        row_lines = width // _step(dot)
        room = min(target.l2_bytes // 2, SCRATCH_BYTES * 3 // 4) if self.stage_left else target.l2_bytes // 2
        tallest = max(1, min(16, (room // (row_lines * ROW_BYTES) - extra) // SIDE))
        panel_fits = steps * SIDE * ROW_BYTES <= target.l1_bytes * 3 // 4
        for row_parts in sorted({ceil(ceil(row_tiles, tallest), step) * step for step in divisors(threads)}):
            for column_parts in divisors(threads):
                row_block, column_block = ceil(row_tiles, row_parts), ceil(column_tiles, column_parts)
                parts = ceil(row_tiles, row_block), ceil(column_tiles, column_block)
                turns = ceil(max(1, points(dot.batch, hints)) * parts[0] * parts[1], threads)
                height = row_block if turns == 1 else row_tiles / parts[0]
                products = height * column_block * steps * STEP_CYCLES
                left = (height * SIDE + extra) * row_lines * (COPY_CYCLES if self.stage_left else 1)
                lines = column_block * steps * SIDE
                again = 0 if lines * ROW_BYTES < target.l2_bytes // 2 else lines * SHARED_CYCLES
                if self.packed:
                    cycles = max(products, lines * MEMORY_CYCLES) + (turns - 1) * max(products, again)
                else:
                    cycles = turns * (products + 2 * lines * COPY_CYCLES)
                if not isinstance(dot.row_count, int) and row_block == row_tiles:
                    row_block = tallest
                blocks = replace(self, row_block=row_block, column_block=column_block, columns_first=parts[1] > 1)
                yield cycles + turns * left, replace(blocks, stream=panel_fits and min(row_block, row_tiles) > 2)

    def row_extents(self, dot: Contraction) -> tuple[Index, ...]:
        if not self.halo:
            return tuple(axis.extent for axis in dot.rows)
        return (most(product(_padded_image(dot)) - self.left_shape(dot)[0], 0),)

    def left_shape(self, dot: Contraction) -> tuple[int, int]:
        """Of a copy of the left operand: how many rows it has beyond those of the sums, and the elements in each."""
        if not self.halo:
            return 0, _steps(dot) * _step(dot)
        down, across, channels = (int(axis.high) + 1 for axis in dot.depth)
        return (down - 1) * (int(dot.rows[-1].high) + across) + across - 1, channels

    def pitch(self, dot: Contraction) -> int:
        """Between copied rows: an odd number of cache lines, so that a tile's rows fall in different sets."""
        return (self.left_shape(dot)[1] // _step(dot) | 1) * _step(dot)

    def packings(self, kernel: Kernel) -> dict[int, Packing]:
        if not self.packed:
            return {}
        dot = self.contraction(kernel)
        return weight_packing(kernel, dot, panel=HALF, group=_step(dot) // TILE_ROWS, depth_multiple=_step(dot))

    def blocks(self, kernel: Kernel) -> Blocks:
        dot = self.contraction(kernel)
        blocks: Any = {"sums": (dot.node.dtype, SIDE * SIDE)}
        narrow = _operands(dot)[0]
        if self.stage_left:
            blocks["left"] = narrow, (self.row_block * SIDE + self.left_shape(dot)[0]) * self.pitch(dot)
        elif dot.row_count % HALF != 0:
            blocks["left"] = narrow, SIDE * self.pitch(dot)
        if not self.packed:
            blocks["right"] = BF16, _steps(dot) * _step(dot) * SIDE
        return blocks

    def fma_count(self, kernel: Kernel, defined: int) -> tuple[int, float]:
        return defined, _instruction(self.contraction(kernel)).rate

    def suits(self, kernel: Kernel, target: Target) -> bool:
        dot = self.contraction(kernel)
        if not (self.rows == self.panel == SIDE and _can_multiply(kernel, dot, target)):
            return False
        left_fits = self.stage_left and _slides(dot) if self.halo else self.stage_left or _row_stride(dot) is not None
        return left_fits and self.packed == (weight_load(kernel, dot) is not None)

    def choices(self, problem: Problem) -> Choices:
        dot, shared = self.contraction(problem.kernel), self.tile_choices(problem)
        return {name: shared[name] for name in ("row_block", "column_block", "columns_first", "parallel")} | {
            "stage_left": () if _row_stride(dot) is None else BOTH,
            "halo": BOTH if _slides(dot) else (),
            "stream": BOTH,
            "prefetch": BOTH if self.packed else (),
        }

    def repaired(self, problem: Problem) -> Self | None:
        return replace(self, stage_left=self.stage_left or self.halo).with_even_blocks(problem)

    def features(self, problem: Problem) -> dict[str, float]:
        dot = self.contraction(problem.kernel)
        return self.tile_features(problem, _depth(dot), _depth(dot)) | {"rate": _instruction(dot).rate}

    def emit(self, point: Point, kernel: Kernel, scratch: Mapping[Any, int]) -> None:
        assert self.suits(kernel, point.frame.target), "the schedule does not suit the kernel"
        _AmxEmitter(point, kernel, self, scratch).emit(point)


def _instruction(dot: Contraction) -> Dot:
    return AMX_BYTES if dot.node.dtype == I32 else AMX


def _operands(dot: Contraction) -> tuple[DType, DType]:
    """The types of the left and the right one in a tile."""
    instruction = _instruction(dot)
    assert instruction.operands is not None
    return instruction.operands, instruction.weights or instruction.operands


def _can_multiply(kernel: Kernel, dot: Contraction, target: Target) -> bool:
    if not target.has(_instruction(dot).feature):
        return False
    if None in map(before_widening, (dot.left, dot.right), _operands(dot)):
        return False
    if not dot.rows or not isinstance(dot.depth_count, int):
        return False
    if weight_load(kernel, dot) is not None:
        return dot.depth_count <= DEEPEST
    return _instruction(dot) is AMX and len(dot.depth) == 1 and dot.depth_count <= DEEPEST // 2


def _depth(dot: Contraction) -> int:
    assert isinstance(dot.depth_count, int)
    return dot.depth_count


def _step(dot: Contraction) -> int:
    """The terms that one instruction adds to each sum. They fill a row of a tile."""
    return _instruction(dot).depth


def _steps(dot: Contraction) -> int:
    return ceil(_depth(dot), _step(dot))


def _narrow(dot: Contraction) -> tuple[Scalar, Scalar]:
    left, right = map(before_widening, (dot.left, dot.right), _operands(dot))
    assert left is not None and right is not None
    return left, right


def _row_stride(dot: Contraction) -> Index | None:
    """Between the rows of a left operand that tiles can load in place."""
    left = _narrow(dot)[0]
    if left.op != "load" or _depth(dot) % _step(dot) or stride_along(left.args[1], dot.depth[-1]) != 1:
        return None
    if not all(walk_as_one(*pair, left.args[1:]) for axes in (dot.rows, dot.depth) for pair in pairwise(axes)):
        return None
    return stride_along(left.args[1], dot.rows[-1])


def _slides(dot: Contraction) -> bool:
    """Whether it is a convolution in which the next tap reads what the next pixel does, both down and across."""
    if len(dot.depth) != 3 or len(dot.rows) < 2 or dot.depth[2].extent % _step(dot) != 0:
        return False
    pairs = list(zip(dot.rows[-2:], dot.depth, strict=False))
    strides = [(stride_along(x, pixel), stride_along(x, tap)) for x in indices_in([dot.left]) for pixel, tap in pairs]
    is_static = all(isinstance(pixel.extent, int) for pixel, _ in pairs)
    return is_static and all(isinstance(a, int) and a == b for a, b in strides)


def _padded_image(dot: Contraction) -> tuple[Index, ...]:
    *outer, height, width = (axis.extent for axis in dot.rows)
    return *outer, height + dot.depth[0].extent - 1, width + dot.depth[1].extent - 1


def _in_long_runs(source: Scalar, depth: Sequence[Formula]) -> tuple[Scalar, tuple[Formula, ...]]:
    """With the innermost axes of the sum made one where they are walked as one, as a row of an RGB window is."""
    *outer, inner = depth
    while outer and walk_as_one(outer[-1], inner, indices_in([source])):
        run = var(f"run{len(outer)}", outer[-1].extent * inner.extent)
        assert isinstance(run, Formula)
        source, inner = substitute(source, {outer.pop(): 0, inner: run}), run
    return source, (*outer, inner)


class _AmxEmitter:
    def __init__(self, point: Point, kernel: Kernel, schedule: Amx, scratch: Mapping[Any, int]) -> None:
        self.frame, self.code, self.kernel, self.schedule = point.frame, point.code, kernel, schedule
        self.unit = tile_unit(self.code, point.frame.target)
        self.gemm = gemm = schedule.contraction(kernel)
        self.scratch, (self.left, self.right) = scratch, _narrow(gemm)
        self.element, self.is_float = IN_MEMORY[self.left.dtype], _instruction(gemm) is AMX
        self.row_count = product(schedule.row_extents(gemm))
        self.row_tiles, self.column_tiles = schedule.tile_counts(gemm)
        self.step, self.steps, self.pitch = _step(gemm), _steps(gemm), schedule.pitch(gemm)
        self.lanes = schedule.lanes * BYTES[F32] // BYTES[self.left.dtype]  # of an operand
        # The block whose epilogue is still to run: its count of rows, its tiles of rows and of columns, and its batch.
        self.waiting_extents = (SIDE + 1, self.row_tiles, self.column_tiles, *(axis.extent for axis in gemm.batch))
        self.waiting = self.code.allocate("i64", len(self.waiting_extents))

    def emit(self, point: Point) -> None:
        frame, schedule = self.frame, self.schedule
        self.unit.configure(configuration([(TILE_ROWS, ROW_BYTES)] * 8))  # other libraries leave shapes of their own
        self.set_waiting([0] * len(self.waiting_extents))
        for task, rows, columns in schedule.task_blocks(point, self.kernel):
            self.copy_left(task, rows)
            for column_tile in frame.steps(self.column_tiles, columns.start, columns.start + columns.length):
                if not schedule.packed:
                    self.copy_right(task, column_tile)
                for tile in frame.steps(schedule.row_block, 0, rows.length):
                    self.multiply(task, frame.named(rows.start + tile, self.row_tiles), tile, column_tile)
        self.unit.release()
        count, *block = self.get_waiting()
        with self.code.when(point.nonnegative(count - 1)):
            self.finish(point, block, 0, count)

    def set_waiting(self, values: Sequence[Index]) -> None:
        for at, value in enumerate(values):
            self.code.store(self.code.offset(self.waiting, "i64", at), self.frame.integer(value))

    def get_waiting(self) -> list[Index]:
        code, extents = self.code, enumerate(self.waiting_extents)
        return [self.frame.variable(code.load(code.offset(self.waiting, "i64", at), "i64"), n) for at, n in extents]

    # Copying operands

    def copy_left(self, task: Point, rows: TileRange) -> None:
        """Rows past the last are left as they are: they reach only sums that nobody reads."""
        schedule, frame = self.schedule, self.frame
        if "left" not in self.scratch:
            return
        extra, width = schedule.left_shape(self.gemm)
        first = rows.start * SIDE if schedule.stage_left else self.row_count // SIDE * SIDE
        height = schedule.row_block * SIDE + extra if schedule.stage_left else SIDE
        count = least((rows.start + rows.length) * SIDE, self.row_count) + extra - first
        with self.code.when(task.nonnegative(count - 1)):
            span = TileRange(self.gemm.rows[-1], first, frame.named(count, height + 1), height)
            (self.copy_pixels if schedule.halo else self.copy_rows)(task.at({}), span)
            if self.is_float and (rest := _depth(self.gemm) % self.step):  # zero weights would not cancel a stale NaN
                goal, kept = self.scratch["left"], constants([-1] * rest + [0] * (self.step - rest), "i16")
                for row in frame.steps(height, 0, span.length):
                    end = row * self.pitch + width - self.step
                    put(task, goal, end, self.code.binary("and", get(task, goal, end, kept), kept))

    def copy_rows(self, task: Point, span: TileRange) -> None:
        gemm, goal = self.gemm, self.scratch["left"]
        source, depth = _in_long_runs(self.left, gemm.depth)
        if len(gemm.rows) == len(depth) == 1:
            copy_block(task, source, span, TileRange(depth[0], 0, depth[0].extent, self.pitch), self.lanes, goal, 0)
            return
        for row in self.frame.steps(span.most, 0, span.length):
            coords = unflatten(self.frame.named(span.start + row, gemm.row_count), [x.extent for x in gemm.rows])
            for taps in task.at(dict(zip(gemm.rows, coords, strict=True))).nest(depth[:-1]):
                for point in taps.sweep(depth[-1], fitted(self.lanes, depth[-1].extent)):
                    point.store(goal, row * self.pitch + flat(depth), point.value(source))

    def copy_pixels(self, task: Point, span: TileRange) -> None:
        gemm, frame, image = self.gemm, self.frame, _padded_image(self.gemm)
        for row in frame.steps(span.most, 0, span.length):
            place = dict(zip(gemm.rows, unflatten(frame.named(span.start + row, product(image)), image), strict=True))
            for pixel, tap in zip(gemm.rows[-2:], gemm.depth, strict=False):  # any output and tap that read this pixel
                nearest = frame.named(least(place[pixel], pixel.extent - 1), pixel.extent)
                place |= {pixel: nearest, tap: frame.named(place[pixel] - nearest, tap.extent)}
            for point in task.at(place).sweep(gemm.depth[2], self.lanes):
                point.store(self.scratch["left"], row * self.pitch + gemm.depth[2], point.value(self.left))

    def copy_right(self, task: Point, column_tile: Index) -> None:
        """A pair of steps becomes a row of the first tile, and then one of the second."""
        gemm, goal, depth, zeros = self.gemm, self.scratch["right"], _depth(self.gemm), constant(0, "i16", SIDE)
        start, extent = column_tile * SIDE, gemm.column.extent
        columns = TileRange(gemm.column, start, SIDE if extent % SIDE == 0 else least(SIDE, extent - start), SIDE)
        copy_block(task, self.right, TileRange(gemm.depth[0], 0, depth, depth), columns, self.lanes, goal, 0)
        for step in self.frame.steps(self.steps * self.step, depth):
            put(task, goal, step * SIDE, zeros)
        for pair in self.frame.steps(ceil(depth, 2)):
            even, odd = (get(task, goal, (2 * pair + at) * SIDE, zeros) for at in range(2))
            for half in range(2):
                picks = [half * HALF + at // 2 + at % 2 * SIDE for at in range(SIDE)]
                put(task, goal, (2 * pair + half) * SIDE, self.code.shuffle(even, odd, picks))

    # Multiplying

    def left_rows(self, task: Point, row_tile: Index, tile: Index) -> tuple[Reg, Reg]:
        """Where a block's rows start, and the bytes between them."""
        gemm, code, pitch = self.gemm, self.code, constant(self.pitch * BYTES[self.left.dtype])
        if self.schedule.stage_left:
            return pointer_to(task, self.scratch["left"], self.element, tile * SIDE * self.pitch), pitch
        (buffer, address), stride = self.left.args, _row_stride(gemm)
        assert stride is not None
        corner = task.at(dict.fromkeys((*gemm.rows, *gemm.depth), 0)).bound(address) + row_tile * SIDE * stride
        start, step = (
            pointer_to(task, buffer, self.element, corner),
            task.integer(task.bound(stride) * BYTES[self.left.dtype]),
        )
        if "left" not in self.scratch:
            return start, step
        whole, copy = (
            task.nonnegative(self.row_count - (row_tile + 1) * SIDE),
            self.frame.pointers[self.scratch["left"]],
        )
        return code.select(whole, start, copy), code.select(whole, step, pitch)

    def packed_start(self, panel: Index) -> Index:
        return (flat(self.gemm.batch) * ceildiv(self.gemm.column.extent, HALF) + panel) * self.steps * self.step * HALF

    def right_tiles(self, task: Point, column_tile: Index, step: Index) -> list[tuple[Reg, Reg]]:
        if not self.schedule.packed:
            starts = [pointer_to(task, self.scratch["right"], "i16", (step * self.step + j) * SIDE) for j in range(2)]
            return [(start, constant(2 * ROW_BYTES)) for start in starts]
        last = ceildiv(self.gemm.column.extent, HALF) - 1  # with an odd number of panels, it is used twice
        places = [self.packed_start(least(2 * column_tile + j, last)) + step * self.step * HALF for j in range(2)]
        return [
            (pointer_to(task, self.right.args[0], self.element, task.bound(x)), constant(ROW_BYTES)) for x in places
        ]

    def depth_steps(self) -> Iterator[tuple[Index, Index]]:
        """Each step of the sum, with where it lies in a row of the left operand."""
        if not self.schedule.halo:
            yield from ((step, step * self.step) for step in self.frame.steps(self.steps))
            return
        down, across, channels = (axis.extent for axis in self.gemm.depth)
        for y, x, part in self.frame.nest([down, across, channels // self.step]):
            pixel = y * _padded_image(self.gemm)[-1] + x
            yield (y * across + x) * (channels // self.step) + part, pixel * self.pitch + part * self.step

    def multiply(self, task: Point, row_tile: Index, tile: Index, column_tile: Index) -> None:
        code, unit, schedule = self.code, self.unit, self.schedule
        count = least(SIDE, self.row_count - row_tile * SIDE)
        upper, stride = self.left_rows(task, row_tile, tile)
        lower = code.offset(upper, "i8", code.binary("mul", stride, HALF))
        stream_left, stream_right = (schedule.stream and x for x in (schedule.row_block > 1, schedule.row_block == 1))
        (waiting, *block), share = self.get_waiting(), ceil(SIDE, self.steps)
        multiply = unit.multiply if self.is_float else unit.multiply_bytes
        for sums in (*SUMS[0], *SUMS[1]):
            unit.zero(sums)
        for step, offset in self.depth_steps():
            unit.load(LEFT[0], code.offset(upper, self.element, task.integer(offset)), stride, stream_left)
            for sums, right, place in zip(SUMS[0], RIGHT, self.right_tiles(task, column_tile, step), strict=True):
                unit.load(right, *place, stream_right)
                multiply(sums, LEFT[0], right)
            with code.when(task.nonnegative(count - HALF - 1)):
                unit.load(LEFT[1], code.offset(lower, self.element, task.integer(offset)), stride, stream_left)
                for sums, right in zip(SUMS[1], RIGHT, strict=True):
                    multiply(sums, LEFT[1], right)
            if schedule.prefetch and schedule.packed:
                following, turn = self.packed_start(2 * column_tile + 2), tile * self.steps + step
                prefetch_share(
                    task, self.right.args[0], self.right.dtype, following, turn, SIDE * self.step, schedule.row_block
                )
            self.finish(task, block, step * share, least((step + 1) * share, waiting))
        for i, pair in enumerate(SUMS):
            for j, sums in enumerate(pair):
                corner = pointer_to(task, self.scratch["sums"], IN_MEMORY[self.gemm.node.dtype], (i * SIDE + j) * HALF)
                unit.store(sums, corner, constant(SIDE * BYTES[F32]))
        self.set_waiting([count, row_tile, column_tile, *map(task.bound, self.gemm.batch)])

    def finish(self, point: Point, block: Sequence[Index], start: Index, stop: Index) -> None:
        """The epilogue of some rows of the block whose sums are in scratch memory."""
        gemm, schedule, (row_tile, column_tile, *batch) = self.gemm, self.schedule, block
        point = point.at(dict(zip(gemm.batch, batch, strict=True)))
        for i in self.frame.steps(SIDE, start, stop):
            result = scalar.load(self.scratch["sums"], gemm.node.dtype, i * SIDE + gemm.column % SIDE)
            for row in self.output_row(point, row_tile * SIDE + i):
                for inner in panel_vectors(row, gemm.column, column_tile, schedule.lanes, schedule.vectors):
                    emit_stores(inner, stores_reading(self.kernel, result))

    def output_row(self, point: Point, row: Index) -> Iterator[Point]:
        """The point of a row of sums, under a branch if that may lie in the padding."""
        axes, frame = self.gemm.rows, self.frame
        shape = _padded_image(self.gemm) if self.schedule.halo else [axis.extent for axis in axes]
        place = dict(zip(axes, unflatten(frame.named(row, product(shape)), shape), strict=True))
        if not self.schedule.halo:
            yield point.at(place)
            return
        inside = [point.nonnegative(axis.extent - 1 - place[axis]) for axis in axes[-2:]]
        with self.code.when(self.code.binary("and", *inside)):
            yield point.at(place | {axis: frame.named(place[axis], axis.extent) for axis in axes[-2:]})
