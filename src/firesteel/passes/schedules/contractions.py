"""Schedules for matrix products, convolutions and attention: tiles fit the registers, and blocks the caches."""

from dataclasses import replace

from firesteel.ir import dtypes
from firesteel.ir.cost import Hints, ceil, divisors, guess, points
from firesteel.ir.dtypes import BF16
from firesteel.ir.index import stride_along
from firesteel.ir.kernel import Kernel, Schedule, indices_in
from firesteel.ir.lanes import TYPICAL_SIZE, fitted
from firesteel.ir.scalar import Scalar, const
from firesteel.ir.target import Target
from firesteel.ir.tiling import (
    AttentionParts,
    Contraction,
    as_half,
    attention_of,
    contraction_of,
    tile_counts,
    weight_load,
)
from firesteel.passes.schedules.loops import grown, may_grow
from firesteel.passes.schedules.winograd import winograd_schedule

LARGEST_UNPACKED = 4096  # elements of a weight that is read in place, so that any change to it is seen
WORTH_THREADS = 16_000  # vector multiply-adds
STACK_BYTES = 192 << 10  # for any one block on the stack
DEPTH_BLOCK_BYTES = 256 << 10  # of the right operand, between updates of the partial sums
KEY_BLOCK = 256
QUERY_BLOCKS = 8  # the most per task


def contraction_schedule(kernel: Kernel, target: Target, hints: Hints) -> Schedule | None:
    """A tiled schedule, or None where plain loops do better because a tile would have nothing to reuse."""
    vector_axis = column_axis(kernel, hints)
    if vector_axis is None:
        return None
    dot = contraction_of(kernel, vector_axis)
    rows, columns, depth = guess(dot.row_count, hints), guess(dot.column.extent, hints), points(dot.depth, hints)
    packed = weight_load(kernel, dot) is not None and points(dot.batch, hints) * depth * columns > LARGEST_UNPACKED
    along_memory = all(stride_along(index, dot.column) in (0, 1) for index in indices_in([dot.right]))
    if not packed and dot.row_count in (1, 2) and not along_memory:
        return None
    size = dtypes.BYTES[dot.node.dtype]
    lanes = fitted(target.vector_bytes // size, dot.column.extent)
    height, vectors = register_tile(target, ceil(columns, lanes), _is_guarded(dot.left))
    if isinstance(dot.row_count, int):
        height = ceil(rows, ceil(rows, height))
    if dot.row_count == 1 and not packed:  # long runs of each row of the right operand
        vectors = max(1, min(target.registers // 2, columns // lanes // target.threads))
    inner_static = all(isinstance(axis.extent, int) for axis in dot.depth[1:])
    step_bytes = points(dot.depth[1:], hints) * lanes * vectors * size
    in_place = along_memory and dot.right.op == "load" and (rows <= 2 * height or depth * columns <= LARGEST_UNPACKED)
    stage_right = not packed and not in_place and inner_static and step_bytes <= STACK_BYTES
    can_stage_left = isinstance(dot.depth_count, int) and height * depth * size <= STACK_BYTES
    narrow = _paired_operand(dot, target) if packed and lanes >= 4 else None
    stage_left = can_stage_left and not _is_plain(dot.left)
    if narrow is not None:
        adjacent = all(stride_along(index, dot.depth[-1]) in (0, 1) for index in indices_in([narrow]))
        stage_left, step_bytes = can_stage_left and not (adjacent and _is_plain(narrow)), step_bytes // 2
    depth_block = _depth_block(dot, step_bytes, stage_right, rows > height)
    large = points(kernel.axes, hints) * depth > WORTH_THREADS * lanes
    parallel = target.threads > 1 and (large or may_grow(kernel))
    schedule = Schedule(
        "matmul",
        vector_axis,
        lanes,
        height,
        vectors,
        depth_block=depth_block + (depth_block % 2 if narrow is not None and len(dot.depth) == 1 else 0),
        paired=narrow is not None,
        packed=packed,
        stage_left=stage_left,
        stage_right=stage_right,
        prefetch=packed,
        parallel=parallel,
        fewest_points=ceil(WORTH_THREADS * lanes, depth) if parallel and not large else 0,
        unroll=_unrolling(target, points(kernel.axes, hints) * depth // lanes),
    )
    hints = grown(kernel, hints, schedule.fewest_points)
    return winograd_schedule(schedule, dot, target, hints) or _with_blocks(schedule, dot, target, hints)


def _unrolling(target: Target, products: int) -> int:
    """The unroll factor. With 16 registers a tile is small, and loop overhead is a fifth of the instructions."""
    return 4 if target.registers < 32 and products > WORTH_THREADS else 1


def column_axis(kernel: Kernel, hints: Hints) -> int | None:
    """An axis that only one operand has: a weight's if there is one, and else the innermost."""
    assert kernel.anchor is not None
    a, b = kernel.anchor.args[:2]
    options = [at for at, axis in enumerate(kernel.axes) if (axis in a.free) != (axis in b.free)]

    def merit(at: int) -> tuple[bool, bool, int]:
        wide = guess(kernel.axes[at].extent, hints) >= 8
        return wide, weight_load(kernel, contraction_of(kernel, at)) is not None, at

    return max(options, key=merit, default=None)


def _paired_operand(dot: Contraction, target: Target) -> Scalar | None:
    """The left operand in bfloat16, if the machine can multiply such pairs."""
    usable = "+avx512bf16" in target.features and dot.depth[-1].extent % 2 == 0
    return as_half(dot.left, BF16) if usable and as_half(dot.right, BF16) is not None else None


def _is_guarded(operand: Scalar) -> bool:
    return operand.op == "guard"


def _is_plain(operand: Scalar) -> bool:
    """Whether reading an element costs one instruction."""
    if _is_guarded(operand):
        return operand.otherwise is const(0, operand.dtype) and _is_plain(operand.args[1])
    return operand.op == "load"


def register_tile(target: Target, vectors_in_all: int, few_rows: bool) -> tuple[int, int]:
    """The rows and the vectors of a tile. Each row may need a pointer register of its own."""
    tiles = [(6, 4), (8, 3), (12, 2), (12, 1)] if target.registers >= 32 else [(6, 2), (4, 3), (10, 1)]
    if few_rows:
        tiles = [(min(height, 8), vectors) for height, vectors in tiles]

    def time(tile: tuple[int, int]) -> float:
        height, vectors = tile
        products = height * vectors
        return ceil(vectors_in_all, vectors) * (max(products, height + vectors, 8) + 0.15 * (height + vectors)) / height

    return min(tiles, key=time)


def _depth_block(dot: Contraction, step_bytes: int, staged: bool, reused: bool) -> int:
    extent = dot.depth[0].extent
    most = max(1, (STACK_BYTES // 2 if staged else DEPTH_BLOCK_BYTES) // step_bytes)
    if not isinstance(extent, int):
        return min(most, 256) if staged else 0
    return 0 if extent <= most or not (staged or reused) else ceil(extent, ceil(extent, most))


def _with_blocks(schedule: Schedule, dot: Contraction, target: Target, hints: Hints) -> Schedule:
    """Cut the tiles into tasks so that threads get equal shares and move the least memory."""
    row_tiles, column_tiles = (guess(count, hints) for count in tile_counts(dot, schedule))
    size, depth, batch = dtypes.BYTES[dot.node.dtype], points(dot.depth, hints), points(dot.batch, hints)
    panel, threads = schedule.lanes * schedule.vectors, target.threads if schedule.parallel else 1
    tile_bytes = schedule.rows * guess(dot.depth[-1].extent, hints) * size  # of the left operand; taps share theirs
    right_bytes = depth * column_tiles * panel * size
    # Rows stay in cache while the columns stream through; weights that do not fit should be streamed few times.
    tallest = target.l2_bytes * (1 if right_bytes < target.l2_bytes // 2 else 8) // 4 // tile_bytes
    if schedule.stage_left:
        tallest = min(tallest, STACK_BYTES // (schedule.rows * depth * size))
    if schedule.depth_block:
        tallest = min(tallest, STACK_BYTES // (schedule.rows * panel * size))
    tallest = max(1, tallest)
    options = []
    for row_parts in {ceil(ceil(row_tiles, tallest), step) * step for step in divisors(threads)}:
        for column_parts in divisors(threads):
            row_block, column_block = ceil(row_tiles, row_parts), ceil(column_tiles, column_parts)
            blocks = ceil(row_tiles, row_block), ceil(column_tiles, column_block)
            tasks = batch * blocks[0] * blocks[1]
            height = ceil(guess(dot.row_count, hints), blocks[0]) if blocks[0] > threads else row_block * schedule.rows
            products = height * column_block * schedule.vectors * depth / 2
            left = row_block * tile_bytes / (4 if schedule.stage_left else 12)
            right = (
                column_block
                * panel
                * depth
                * size
                / (8 if schedule.stage_right or right_bytes > target.l2_bytes else 32)
            )
            options.append((ceil(tasks, threads) * (products + left + right), row_block, column_block))
    _, row_block, column_block = min(options)
    if not isinstance(dot.row_count, int) and row_block == row_tiles:
        row_block = max(row_block, min(tallest, 64))
    return replace(
        schedule, row_block=row_block, column_block=column_block, columns_first=right_bytes > row_tiles * tile_bytes
    )


def attention_schedule(kernel: Kernel, target: Target, hints: Hints) -> Schedule | None:
    parts = attention_of(kernel)
    if parts is None:
        return None
    size = dtypes.BYTES[parts.node.dtype]
    lanes, widest = target.vector_bytes // size, 4 if target.registers >= 32 else 2
    needed = ceil(guess(parts.query.extent, hints), lanes) if isinstance(parts.query.extent, int) else widest
    vectors = min(range(widest, 0, -1), key=lambda count: ceil(needed, count) * (max(count, 2) + 0.4))
    key, (depth,) = parts.node.key, parts.product.bound
    row_bytes = (max(points([depth], hints), points([parts.feature], hints)) + lanes) * size
    if row_bytes * lanes * vectors > STACK_BYTES:
        return None
    key_block = min(KEY_BLOCK, STACK_BYTES // 2 // row_bytes)
    if isinstance(key.extent, int):
        key_block = ceil(key.extent, ceil(key.extent, key_block))
    large = points([*kernel.axes, key], hints) * 2 > WORTH_THREADS * lanes
    parallel = target.threads > 1 and (large or may_grow(kernel))
    fewest = ceil(WORTH_THREADS * lanes, 2 * max(guess(key.extent, hints), TYPICAL_SIZE)) * (parallel and not large)
    rows = 4 if vectors == 4 else 6
    unroll = _unrolling(target, points([*kernel.axes, key], hints) // lanes)
    tallest = min(QUERY_BLOCKS, STACK_BYTES // (2 * row_bytes * lanes * vectors))
    row_block = _query_blocks(parts, lanes * vectors, tallest, target.threads if parallel else 1, hints)
    schedule = Schedule("attention", -1, lanes, rows, vectors, row_block, widest, key_block, unroll=unroll)
    return replace(schedule, parallel=parallel, fewest_points=fewest)


def _query_blocks(parts: AttentionParts, width: int, tallest: int, threads: int, hints: Hints) -> int:
    """How many query blocks share a task's copy of the keys and values. The copy costs about as much as 8 queries."""
    length = parts.query.extent
    blocks = ceil(length if isinstance(length, int) else max(guess(length, hints), TYPICAL_SIZE), width)

    def time(each: int) -> int:
        return ceil(points(parts.batch, hints) * ceil(blocks, each), threads) * (each * width + 8)

    return min(range(1, max(1, tallest) + 1), key=time)
