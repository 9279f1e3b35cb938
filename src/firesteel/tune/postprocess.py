"""Repairs a candidate to fit the emitters' limits, or rejects it. Schedules that give the same code become equal."""

from collections.abc import Callable
from dataclasses import replace

from firesteel.ir.cost import ceil, points, volume
from firesteel.ir.dtypes import BYTES
from firesteel.ir.index import low
from firesteel.ir.kernel import Schedule
from firesteel.ir.lanes import fitted
from firesteel.ir.node import walk
from firesteel.ir.tiling import attention_of, crossing_loads, task_grid
from firesteel.tune.space import Space

STACK_BYTES = 832 << 10  # of blocks, which with the spills then stay under 1 MB


def postprocess(space: Space, schedule: Schedule) -> Schedule | None:
    for step in _STEPS[space.family]:
        if (repaired := step(space, schedule)) is None:
            return None
        schedule = repaired
    return schedule if stack_bytes(space, schedule) <= STACK_BYTES else None


def stack_bytes(space: Space, schedule: Schedule) -> int:
    """An upper bound on the bytes that the emitter puts on the stack."""
    contraction, panel, hints = space.contraction, schedule.lanes * schedule.vectors, space.hints
    if schedule.algorithm == "transposing":
        return sum(BYTES[load.dtype] for load in crossing_loads(space.kernel)[1]) * schedule.rows * panel
    if schedule.algorithm == "attention" and (parts := attention_of(space.kernel)):
        padding = schedule.lanes * (schedule.column_block + 2)
        row = points(parts.product.bound, hints) + points([parts.feature], hints) + padding
        masks = sum(BYTES[x.dtype] for x in walk(parts.node.args[:1]) if x.op == "load" and parts.query in x.free)
        keys, size = schedule.depth_block + schedule.lanes + schedule.rows, BYTES[parts.node.dtype]
        return (keys + (panel + schedule.rows) * schedule.row_block) * row * size + keys * panel * (size + masks)
    if contraction is None:
        return 0
    block_rows, depth = schedule.row_block * schedule.rows, points(contraction.depth, hints)
    if schedule.winograd:
        channels = ceil(points(contraction.depth[2:], hints), schedule.lanes) * schedule.lanes
        count = block_rows * ((schedule.winograd + 2) ** 2 * (channels + panel) + 2 * schedule.lanes)
        count += (schedule.winograd + 2) ** 2 * channels + schedule.lanes  # a patch that is summed directly
    else:
        count = (block_rows if schedule.depth_block else schedule.rows) * panel
        count += schedule.stage_left * block_rows * (depth + schedule.lanes)
        steps = schedule.depth_block * points(contraction.depth[1:], hints) or depth
        count += schedule.stage_right * (steps + schedule.lanes) * panel
    return count * BYTES[contraction.node.dtype]


def _one_algorithm(space: Space, schedule: Schedule) -> Schedule:
    if schedule.winograd:
        return replace(schedule, algorithm="winograd", paired=False, depth_block=0, stage_left=False)
    return replace(schedule, algorithm="matmul")


def _most_rows(space: Space, vectors: int) -> int:
    """Beside the sums, a step holds one row of the right operand and one number of the left."""
    return max(1, (space.target.registers - 1 - vectors) // vectors)


def _tile_in_registers(space: Space, schedule: Schedule) -> Schedule:
    rows = min(schedule.rows, _most_rows(space, schedule.vectors))
    if not space.kernel.symbols:
        rows = min(rows, space.tiles(replace(schedule, rows=1))[0])
    return schedule if rows == schedule.rows else space.changed(schedule, rows=rows)


def _whole_depth_steps(space: Space, schedule: Schedule) -> Schedule | None:
    assert space.contraction is not None
    depth, block, stride = space.contraction.depth, schedule.depth_block, 1 + schedule.paired
    first, last = depth[0].extent, depth[-1].extent
    if len(depth) == 1:
        block += -block % (stride * schedule.unroll)
    if isinstance(first, int) and block >= first:
        block = 0
    static = all(isinstance(axis.extent, int) for axis in depth[bool(block) :])
    if schedule.stage_right and not static:
        return None
    even = isinstance(last, int) and last % (stride * schedule.unroll) == 0
    even = even and (len(depth) > 1 or not block or last % block == 0)
    return replace(schedule, depth_block=block, unroll=schedule.unroll if even else 1)


def _blocks_on_the_stack(space: Space, schedule: Schedule) -> Schedule:
    rows, threads = space.tiles(schedule)[0], space.target.threads
    while schedule.row_block > 1 and stack_bytes(space, schedule) > STACK_BYTES:
        parts = ceil(ceil(rows, schedule.row_block * 3 // 4), threads) * threads
        schedule = replace(schedule, row_block=min(schedule.row_block - 1, ceil(rows, parts)))
    return schedule


def _even_blocks(space: Space, schedule: Schedule) -> Schedule:
    if space.kernel.symbols:
        return schedule
    rows, columns = space.tiles(schedule)
    row_parts, column_parts = ceil(rows, schedule.row_block), ceil(columns, schedule.column_block)
    order = schedule.columns_first if min(row_parts, column_parts) > 1 else space.default.columns_first
    return replace(
        schedule, row_block=ceil(rows, row_parts), column_block=ceil(columns, column_parts), columns_first=order
    )


def _attention_tile(space: Space, schedule: Schedule) -> Schedule:
    parts = attention_of(space.kernel)
    assert parts is not None
    keys, block = parts.node.key.extent, schedule.depth_block
    rows = min(schedule.rows, _most_rows(space, max(schedule.vectors, schedule.column_block)))
    return replace(schedule, rows=rows, depth_block=ceil(keys, ceil(keys, block)) if isinstance(keys, int) else block)


def _filled_lanes(space: Space, schedule: Schedule) -> Schedule:
    at = schedule.vector_axis
    lanes = 1 if at < 0 else fitted(schedule.lanes, space.kernel.axes[at].extent)
    return replace(schedule, lanes=lanes, parallel=schedule.task_axes > 0)


def _window_fits(space: Space, schedule: Schedule) -> Schedule | None:
    """A last, short run overlaps the one before it, so its points are done twice."""
    kernel, rows = space.kernel, schedule.rows
    if rows == 1:
        return replace(schedule, algorithm="loops")
    extent, written = kernel.axes[schedule.vector_axis - 1].extent, {store.buffer for store in kernel.stores}
    rereads = any(node.op == "load" and node.args[0] in written for node in walk(kernel.expressions))
    repeatable = not rereads and all(store.combiner is None for store in kernel.stores)
    registers = rows * ceil(schedule.lanes, space.default.lanes)
    fits = rows <= low(extent) and registers <= space.target.registers // 2 and (repeatable or extent % rows == 0)
    return replace(schedule, algorithm="window") if fits else None


def _work_for_threads(space: Space, schedule: Schedule) -> Schedule | None:
    idle = schedule.parallel and volume(task_grid(space.kernel, schedule), space.hints) == 1
    return None if idle and not space.kernel.symbols else schedule


_STEPS: dict[str, tuple[Callable[[Space, Schedule], Schedule | None], ...]] = {
    "contraction": (
        _one_algorithm,
        _tile_in_registers,
        _whole_depth_steps,
        _blocks_on_the_stack,
        _even_blocks,
        _work_for_threads,
    ),
    "attention": (_attention_tile, _work_for_threads),
    "transposing": (_work_for_threads,),
    "loops": (_filled_lanes, _work_for_threads),
    "window": (_filled_lanes, _window_fits, _work_for_threads),
}
