"""Schedules for plain loops: which axis goes across the lanes, and which are spread over threads."""

from dataclasses import replace

from firesteel.ir.cost import Hints, ceil, guess, operations, points, volume
from firesteel.ir.dtypes import HALVES
from firesteel.ir.index import Formula, low, symbols_in
from firesteel.ir.kernel import Kernel, Schedule
from firesteel.ir.lanes import TYPICAL_SIZE, access_cost, across_lanes, fitted, lanes_for, step_cost
from firesteel.ir.loop import TURN
from firesteel.ir.node import walk
from firesteel.ir.scalar import BINDERS
from firesteel.ir.target import Target
from firesteel.ir.tiling import crossing_loads, loop_order, reductions_in, running_axis, task_grid
from firesteel.passes.groups import enclosing

WORTH_THREADS = 16_000  # instructions
WORTH_INTERLEAVING = 50_000
MOST_TURNED = 4  # operands of one kernel
TASKS_A_THREAD = 16  # so that threads get nearly equal shares


def loop_schedule(kernel: Kernel, target: Target, hints: Hints) -> Schedule:
    along, anchor = running_axis(kernel), kernel.anchor
    algorithm = "loops" if along is None or anchor is None or kernel.ordered else anchor.op
    widest = lanes_for(kernel.expressions, target.vector_bytes)
    sequential = {*kernel.ordered, along}
    options = [(-1, 1)]
    if algorithm != "sort":
        options += [(at, fitted(widest, axis.extent)) for at, axis in enumerate(kernel.axes) if axis not in sequential]
    work, vector_axis, lanes = min((_instructions(kernel, target, hints, *option), *option) for option in options)
    if anchor is None and (turned := _transposing(kernel, target, hints, widest)):
        return turned
    if algorithm == "loops" and lanes == widest and (work > WORTH_INTERLEAVING or TURN in kernel.symbols):
        lanes *= _interleaving(kernel, target, hints, kernel.axes[vector_axis], lanes)
    schedule = Schedule(algorithm, vector_axis, lanes)
    if anchor is None and lanes <= widest and (rows := _window_rows(kernel, target, vector_axis)) > 1:
        schedule = replace(schedule, algorithm="window", rows=rows)
    large = work >= WORTH_THREADS * (1 if not kernel.symbols else 0.25)
    if target.threads == 1 or not (large or may_grow(kernel)):
        return schedule
    fewest = 0 if large else int(WORTH_THREADS * volume((_size(axis, hints) for axis in kernel.axes), hints) / work)
    larger = grown(kernel, hints, fewest)
    for count, axis in enumerate(loop_order(kernel) if algorithm != "loops" else kernel.axes, 1):
        if axis in sequential:
            break
        schedule = replace(schedule, task_axes=count, parallel=True, fewest_points=fewest)
        tasks = volume(task_grid(kernel, schedule), larger)
        if tasks >= TASKS_A_THREAD * target.threads or (tasks % target.threads == 0 and not kernel.symbols):
            break
    return schedule


def may_grow(kernel: Kernel) -> bool:
    """Whether a later call may be large enough for threads, even if the example is not."""
    return any(isinstance(axis.extent, Formula) for axis in kernel.axes)


def grown(kernel: Kernel, hints: Hints, fewest_points: int) -> Hints:
    """`hints` scaled up until the kernel is just worth threads, so that its tasks are cut for those sizes."""
    for _ in range(fewest_points.bit_length()):
        if points(kernel.axes, hints) < fewest_points:
            hints = {**hints} | {symbol: 2 * hints[symbol] for symbol in symbols_in(kernel.axes)}
    return hints


def _transposing(kernel: Kernel, target: Target, hints: Hints, lanes: int) -> Schedule | None:
    row, loads = crossing_loads(kernel)
    size = points(kernel.axes, hints)
    if row is None or kernel.ordered or reductions_in(kernel) or len(loads) > MOST_TURNED or size < 8 * lanes * lanes:
        return None
    if min(_size(row, hints), _size(kernel.axes[-1], hints)) < lanes * 3 // 4:
        return None
    rows, vectors = (min(most, ceil(_size(axis, hints), lanes)) for most, axis in ((2, row), (4, kernel.axes[-1])))
    parallel, axes = target.threads > 1 and size > 2 * WORTH_THREADS, len(kernel.axes)
    return Schedule("transposing", axes - 1, lanes, rows * lanes, vectors, task_axes=axes, parallel=parallel)


def _window_rows(kernel: Kernel, target: Target, vector_axis: int) -> int:
    """How many neighbours along the axis just outside the vector axis to sum together, if they share a load."""
    nodes = reductions_in(kernel)
    if len(nodes) != 1 or kernel.ordered or vector_axis < 1 or nodes[0].dtype in HALVES:
        return 1
    axis, loads = kernel.axes[vector_axis - 1], [node for node in walk(nodes) if node.op == "load"]
    unguarded = nodes[0] in walk(kernel.expressions, lambda node: node.op != "guard")
    if not unguarded or not {axis, kernel.axes[vector_axis]} <= nodes[0].free or all(axis in x.free for x in loads):
        return 1
    written = {store.buffer for store in kernel.stores}
    repeatable = all(store.combiner is None for store in kernel.stores) and not any(
        node.op == "load" and node.args[0] in written for node in walk(kernel.expressions)
    )
    most = int(min(8 if target.registers >= 32 else 5, max(1, low(axis.extent))))
    options = [rows for rows in range(1, most + 1) if repeatable or axis.extent % rows == 0]
    size = axis.extent if isinstance(axis.extent, int) else TYPICAL_SIZE
    return min(options, key=lambda rows: ceil(size, rows) * (rows + 2))


def _interleaving(kernel: Kernel, target: Target, hints: Hints, axis: Formula, lanes: int) -> int:
    """How many vectors to take at once. One long chain of operations leaves most of the processor idle."""
    nodes = walk(kernel.expressions)
    loads = [node for node in nodes if node.op == "load"]
    factors: tuple[int, ...] = (4, 2, 1) if target.registers >= 32 else (2, 1)
    if binders := [node for node in nodes if node.op in BINDERS]:
        # A sum down columns also reads more of each row of memory that it visits.
        tall = all(axis in node.free and points(node.bound, hints) >= 64 for node in binders)
        if not tall or any(access_cost(load.args[1], axis, lanes) > 1 for load in loads):
            return 1
        factors = tuple(f for f in (8, 4, 2, 1) if f == 1 or points(kernel.axes, hints) >= f * lanes * target.threads)
    elif sum(map(operations, nodes)) < 12 * len(loads) + 12:
        return 1
    size = _size(axis, hints)
    return next(factor for factor in factors if ceil(size, lanes * factor) * factor <= 1.1 * ceil(size, lanes))


def _instructions(kernel: Kernel, target: Target, hints: Hints, vector_axis: int, lanes: int) -> float:
    vector = kernel.axes[vector_axis] if vector_axis >= 0 else None

    def turns(loops: tuple[Formula, ...]) -> int:
        sizes = [_size(axis, hints) for axis in loops]
        return volume(
            (ceil(size, lanes) if axis is vector else size for axis, size in zip(loops, sizes, strict=True)), hints
        )

    outside = walk(kernel.expressions, lambda node: node.op not in BINDERS)
    step = step_cost(outside, vector, lanes) + sum(access_cost(store.address, vector, lanes) for store in kernel.stores)
    total = turns(kernel.axes) * (step + 1)
    for node in walk(kernel.expressions):
        if node.op not in BINDERS:
            continue
        if node.op in ("scan", "sort"):
            cost = step_cost(walk([node]), vector, lanes) + (100 if node.op == "sort" else 4)
        elif vector in node.free or node.op == "attention":
            cost = points(node.bound, hints) * (step_cost(walk([node]), vector, lanes) + 1)
        else:
            cost = across_lanes(node, target.vector_bytes)[2]
        total += turns(enclosing(kernel.axes, node.free)) * cost
    return total


def _size(axis: Formula, hints: Hints) -> int:
    """The extent to plan for. A symbolic size that is small in the example is assumed to grow."""
    size = guess(axis.extent, hints)
    return size if isinstance(axis.extent, int) else max(size, min(4 * size, TYPICAL_SIZE))
