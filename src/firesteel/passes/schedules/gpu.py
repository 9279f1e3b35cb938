"""A GPU's schedules. For each kernel there is a list of those worth measuring, with the best guess first."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from firesteel.ir import dtypes
from firesteel.ir.cost import Hints, ceil, guess, points
from firesteel.ir.cubin import ALIGNMENT
from firesteel.ir.dtypes import F32, HALVES
from firesteel.ir.grid import (
    FLASH,
    LIBRARY,
    PRODUCTS,
    SMALLEST_DOT,
    allows_tf32,
    block_count,
    count_of,
    covering,
    narrowest,
    turns,
)
from firesteel.ir.index import stride_along
from firesteel.ir.kernel import GPU_ALGORITHMS, Kernel, Schedule
from firesteel.ir.lanes import TYPICAL_SIZE
from firesteel.ir.library import library_call
from firesteel.ir.node import walk
from firesteel.ir.scalar import Scalar
from firesteel.ir.target import LIBRARIES, Target
from firesteel.ir.tiling import Contraction, attention_of, contraction_of, weight_load
from firesteel.passes.schedules.contractions import column_axis
from firesteel.passes.schedules.gpu_loops import WARP, loop_candidates, map_schedule

WIDEST_HEAD = 256
SUMS_A_THREAD = 64  # more would not leave an epilogue enough registers
WORTH_LIBRARY = 1 << 24  # multiply-adds


def gpu_schedule(kernel: Kernel, target: Target, hints: Hints) -> Schedule:
    return next(_candidates(kernel, target, hints))


def gpu_candidates(kernel: Kernel, target: Target, hints: Hints | None = None) -> list[Schedule]:
    return list(dict.fromkeys(_candidates(kernel, target, hints or _typical(kernel))))


def is_gpu_schedule(kernel: Kernel, schedule: Schedule, target: Target) -> bool:
    """Whether a recorded schedule is one that this release could have chosen."""
    sizes = schedule.rows, schedule.lanes, schedule.warps, schedule.depth_block or 1
    if schedule.algorithm not in GPU_ALGORITHMS or schedule.stages < 1 or any(n < 1 or n & n - 1 for n in sizes):
        return False
    return _outline(schedule) in map(_outline, gpu_candidates(kernel, target))


def _outline(schedule: Schedule) -> Schedule:
    """The schedule without its sizes, which depend on the example's."""
    return replace(schedule, rows=1, lanes=1, depth_block=0, warps=1, stages=1)


def _typical(kernel: Kernel) -> Hints:
    return dict.fromkeys(kernel.symbols, TYPICAL_SIZE)


def _candidates(kernel: Kernel, target: Target, hints: Hints) -> Iterator[Schedule]:
    anchor = kernel.anchor
    if anchor is not None and not kernel.ordered:
        if anchor.op == "dot":
            return _contraction(kernel, target, hints)
        if anchor.op == "attention" and (tiled := list(_flash(kernel, target))):
            return iter(tiled)
    return loop_candidates(kernel, target, hints)


def _contraction(kernel: Kernel, target: Target, hints: Hints) -> Iterator[Schedule]:
    plain, axis = loop_candidates(kernel, target, hints), column_axis(kernel, hints)
    if axis is None:
        yield from plain
        return
    dot = contraction_of(kernel, axis)
    tiled = _products(kernel, axis, target, hints) if dot.node.dtype == F32 else []
    library = []
    if target.has(LIBRARIES) and library_call(kernel, axis, target):
        library = [replace(map_schedule(kernel, target, hints), algorithm=LIBRARY, vector_axis=axis)]
    # Tensor cores gain nothing on a vector, or on a sum of a few terms.
    if not tiled or dot.row_count == 1 or dot.depth_count in range(8):
        large = points([*kernel.axes, *dot.depth], hints) >= WORTH_LIBRARY
        yield from [*library, *plain, *tiled[:2]] if large and not tiled else [*plain, *library, *tiled[:2]]
    elif _suits_library(kernel, dot, tiled[0], target, hints):
        yield from [*library, *tiled]
    else:
        yield from [tiled[0], *library, *tiled[1:]]


def _suits_library(kernel: Kernel, dot: Contraction, best: Schedule, target: Target, hints: Hints) -> bool:
    """Whether the library wins: the template has no tensor cores for exact float32, and gives a sum to one block."""
    if points([*kernel.axes, *dot.depth], hints) < WORTH_LIBRARY:
        return False
    exact = narrowest(dot.left, dot.right)[0].dtype == F32 and not allows_tf32(dot.node)
    return exact or (4 * guess(block_count(kernel, best), hints) < target.threads and points(dot.depth, hints) > 4096)


def _products(kernel: Kernel, axis: int, target: Target, hints: Hints) -> list[Schedule]:
    dot = contraction_of(kernel, axis)
    left, right = narrowest(dot.left, dot.right)
    size, on_cores = dtypes.BYTES[left.dtype], left.dtype in HALVES or allows_tf32(dot.node)
    weight = weight_load(kernel, dot)
    packed = weight is not None and all(stride_along(weight.args[1], x) != 1 for x in (dot.depth[-1], dot.column))
    widest = 256 if on_cores else 64
    heights, widths, depths = (
        [n for n in (16, 32, 64, 128, 256) if n <= max(SMALLEST_DOT, covering(count_of(group), most))]
        for group, most in ((dot.rows, widest), ((dot.column,), widest), (dot.depth, 64 if on_cores else 16))
    )
    # A non-contiguous operand is fetched element by element, and each address takes registers.
    loads = [x for x in walk([left, right]) if x.op == "load" and x.free and not (packed and x is weight)]
    gathered = not all(_comes_in_runs(load, dot) for load in loads)
    options = []
    for rows, lanes, depth in product(heights, widths, depths):
        for warps in {max(4, rows * lanes // (WARP * most)) for most in (SUMS_A_THREAD, 2 * SUMS_A_THREAD)}:
            steps = guess(turns(dot.depth, depth), hints)
            stages = max(1, min(3 if depth * size >= 128 else 4, steps))
            schedule = Schedule(
                PRODUCTS, axis, lanes, rows, depth_block=depth, packed=packed, warps=warps, stages=stages
            )
            if warps <= 8 and stages * (rows + lanes) * depth * size <= target.l1_bytes * 7 // 8:
                fetched = (rows + lanes) * depth // (WARP * warps)
                tight = rows * lanes > WARP * warps * SUMS_A_THREAD or fetched > (24 if gathered else 192 // size)
                options.append((tight, _time(kernel, schedule, steps, size, target, hints), schedule))
    options.sort(key=lambda option: option[:2])
    roomy, others = ([schedule for kind, _, schedule in options if kind == wanted] for wanted in (False, True))
    return [*roomy[:3], *others[:2], *roomy[3:9], *others[2:5]]


def _comes_in_runs(load: Scalar, dot: Contraction) -> bool:
    """Whether `load` reads 16 aligned bytes at a time, along the sum or across it."""
    strides = {variable: stride_along(load.args[1], variable) for variable in load.free}
    along = [x for x in (*dot.rows[-1:], dot.depth[-1], dot.column) if strides.get(x) == 1][-1:]
    steps = [x.extent if x in along else stride for x, stride in strides.items()]
    return bool(along) and all(isinstance(n, int) and n * dtypes.BYTES[load.dtype] % ALIGNMENT == 0 for n in steps)


def _time(kernel: Kernel, schedule: Schedule, steps: int, size: int, target: Target, hints: Hints) -> float:
    """Estimated cycles: each step multiplies, fetches and waits, and blocks run in waves."""
    rows, lanes, depth = schedule.rows, schedule.lanes, schedule.depth_block
    step = rows * lanes * depth * size / 2048 + (rows + lanes) * depth * size / 64 + 60
    return ceil(guess(block_count(kernel, schedule), hints), target.threads) * (steps * step + rows * lanes / 16 + 200)


def _flash(kernel: Kernel, target: Target) -> Iterator[Schedule]:
    parts = attention_of(kernel)
    if parts is None or parts.node.dtype != F32:
        return
    head = max(SMALLEST_DOT, covering(parts.feature.extent), covering(parts.product.bound[0].extent))
    size = max(dtypes.BYTES[x.dtype] for x in (*narrowest(parts.queries, parts.keys), *narrowest(parts.node.args[1])))
    if size == 4 and not allows_tf32(parts.product):
        tiles = [(32, 32, 4), (32, 16, 4), (16, 16, 4)] if head <= 64 else [(16, 16, 8), (32, 16, 8)]
    elif head * size <= 128:
        tiles = [(64, 64, 4), (128, 64, 8), (128, 64, 4), (128, 128, 8), (64, 32, 4)]
    else:
        tiles = [(64, 32, 4), (128, 32, 8), (128, 64, 8)] if head * size <= 256 else [(32, 16, 4), (64, 16, 8)]
    for (rows, keys, warps), stages in product(tiles, (2, 3, 1)):
        rows = max(SMALLEST_DOT, covering(parts.query.extent, rows))
        keys = max(SMALLEST_DOT, covering(parts.node.key.extent, keys))
        needed = (rows * head + stages * keys * 2 * head) * size + (stages + 1) * rows * keys * 4
        if head <= WIDEST_HEAD and needed <= target.l1_bytes:
            yield Schedule(FLASH, rows=rows, depth_block=keys, warps=warps, stages=stages)
