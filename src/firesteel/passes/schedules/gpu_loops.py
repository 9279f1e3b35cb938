"""A GPU's schedules for kernels that use no tensor cores."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from firesteel.ir.cost import Hints, operations, points
from firesteel.ir.dtypes import BF16
from firesteel.ir.grid import ATOMIC, IN_ORDER, RUNNING, SQUARES, TILES, count_of, covering, split_axes
from firesteel.ir.index import Formula, stride_along
from firesteel.ir.kernel import Kernel, Schedule
from firesteel.ir.lanes import TYPICAL_SIZE
from firesteel.ir.node import walk
from firesteel.ir.scalar import BINDERS, Scalar
from firesteel.ir.target import DETERMINISTIC, INTERPRETED, Target
from firesteel.ir.tiling import crossing_loads, running_axis

WARP = 32  # threads
TILE = 1024  # points; with four warps, each thread moves 16 bytes of float16 at a time
LONGEST_ROW = 4096  # the longest row that one tile takes whole
SHORT_SUM = 64  # terms that one thread adds up alone, if there are results enough for all threads


def loop_candidates(kernel: Kernel, target: Target, hints: Hints) -> Iterator[Schedule]:
    best = _loop_schedule(kernel, target, hints)
    yield best
    for rows, lanes, warps in ((2, 1, 1), (0.5, 1, 1), (2, 1, 2), (1, 1, 0.5), (0.25, 1, 1), (1, 0.5, 1), (4, 1, 2)):
        sizes = (max(1, int(size)) for size in (best.rows * rows, best.lanes * lanes, min(best.warps * warps, 16)))
        yield replace(best, **dict(zip(("rows", "lanes", "warps"), sizes, strict=True)))  # type: ignore[arg-type]


def _loop_schedule(kernel: Kernel, target: Target, hints: Hints) -> Schedule:
    if kernel.ordered and not _may_collide_at_once(kernel, target):
        outer, _ = split_axes(kernel, Schedule(IN_ORDER))
        return _sized(Schedule(IN_ORDER), outer, 1, 4 * WARP, target, hints)
    if not kernel.ordered and (along := running_axis(kernel)) is not None:
        outer, _ = split_axes(kernel, Schedule(RUNNING))
        lanes = _lanes([along], TILE // 2 if along is kernel.axes[-1] else 16, hints)
        return _sized(Schedule(RUNNING), outer, lanes, TILE // 2, target, hints)
    sums = [node for node in walk(kernel.expressions) if node.op in BINDERS]
    if not sums:
        return _transposing(kernel, target, hints) or map_schedule(kernel, target, hints)
    cut = min(range(len(kernel.axes), -1, -1), key=lambda cut: _time(kernel, sums, cut, target, hints))
    outer, inner = kernel.axes[:cut], kernel.axes[cut:]
    longest = max([inner, *(node.bound for node in sums)], key=lambda loops: points(loops, hints))
    most, fewest_rows = LONGEST_ROW if isinstance(count_of(longest), int) else TILE, 1
    if not inner and outer and _runs_along(sums, outer[-1]):  # neighbouring results read neighbouring elements
        plenty = points(outer, hints) >= target.threads * 4 * WARP
        most, fewest_rows = 1 if plenty and points(longest, hints) <= SHORT_SUM else 2 * WARP, 16
    lanes = _lanes(longest, most, hints)
    return _sized(Schedule(TILES, task_axes=cut), outer, lanes, _tile(kernel), target, hints, fewest_rows)


def map_schedule(kernel: Kernel, target: Target, hints: Hints) -> Schedule:
    return _sized(Schedule(TILES, task_axes=len(kernel.axes)), kernel.axes, 1, _tile(kernel), target, hints)


def _transposing(kernel: Kernel, target: Target, hints: Hints) -> Schedule | None:
    """A tile is contiguous one way for its loads, and the other way for its stores."""
    row, _ = crossing_loads(kernel)
    if row is None or kernel.ordered:
        return None
    cut = kernel.axes.index(row) + 1
    lanes = _lanes(kernel.axes[cut:], WARP, hints)
    return _sized(Schedule(SQUARES, task_axes=cut), kernel.axes[:cut], lanes, _tile(kernel), target, hints, WARP)


def _may_collide_at_once(kernel: Kernel, target: Target) -> bool:
    """As in eager, writes to one address land in any order, unless PyTorch is set to be deterministic."""
    lacking = target.has(INTERPRETED) and BF16 in kernel.buffers  # the interpreter has no such atomic sum
    return not (lacking or target.has(DETERMINISTIC)) and all(
        store.combiner is None or store.value.dtype in ATOMIC.get(store.combiner, ()) for store in kernel.stores
    )


def _time(kernel: Kernel, sums: Sequence[Scalar], cut: int, target: Target, hints: Hints) -> float:
    """Estimated time with the first `cut` axes spread over blocks. Each of their points repeats the sums it needs."""
    outer, inner = set(kernel.axes[:cut]), points(kernel.axes[cut:], hints)
    shared = [node.free.isdisjoint(kernel.axes[cut:]) for node in sums]
    work = inner + sum(
        points(node.bound, hints) * (1 if once else inner) for node, once in zip(sums, shared, strict=True)
    )
    return work * max(1, points(outer, hints) / target.threads) * (1 if all(shared) else 2)


def _runs_along(sums: Sequence[Scalar], axis: Formula) -> bool:
    loads = [node for node in walk(sums) if node.op == "load" and axis in node.free]
    return any(stride_along(load.args[1], axis) in (1, 2) for load in loads)


def _lanes(loops: Sequence[Formula], most: int, hints: Hints) -> int:
    count = count_of(loops)
    return covering(count if isinstance(count, int) else max(points(loops, hints), TYPICAL_SIZE), most)


def _tile(kernel: Kernel) -> int:
    """Points per tile: fewer for a long expression, which needs more registers for each point."""
    nodes = walk(kernel.expressions)
    size = sum(map(operations, nodes)) + 8 * sum(node.op == "load" for node in nodes)
    return TILE if size < 100 else TILE // 2 if size < 200 else TILE // 8


def _sized(
    schedule: Schedule, outer: Sequence[Formula], lanes: int, tile: int, target: Target, hints: Hints, fewest: int = 1
) -> Schedule:
    """As many rows as fill a tile, or fewer if there would not be a block for each multiprocessor."""
    rows = covering(count_of(outer), max(1, tile // lanes))
    while rows * lanes > 4 * WARP and rows > fewest and points(outer, hints) < rows * target.threads:
        rows //= 2
    size = rows * lanes
    return replace(schedule, rows=rows, lanes=lanes, warps=max(1, min(size // WARP, max(4, size * 4 // tile), 16)))
