"""Schedules for plain loops: which axis goes across the lanes, and which are spread over threads."""

from dataclasses import replace

from firesteel.ir.cost import Hints, ceil, guess, operations, points, volume
from firesteel.ir.index import Formula
from firesteel.ir.kernel import Kernel, Schedule
from firesteel.ir.lanes import TYPICAL_SIZE, access_cost, across_lanes, fitted, lanes_for, step_cost
from firesteel.ir.node import walk
from firesteel.ir.scalar import BINDERS
from firesteel.ir.target import Target
from firesteel.ir.tiling import loop_order, running_axis, task_grid
from firesteel.passes.groups import enclosing

WORTH_THREADS = 16_000  # instructions
WORTH_INTERLEAVING = 50_000
TASKS_A_THREAD = 16  # so that shares differ by little


def loop_schedule(kernel: Kernel, target: Target, hints: Hints) -> Schedule:
    along, anchor = running_axis(kernel), kernel.anchor
    algorithm = "loops" if along is None or anchor is None or kernel.ordered else anchor.op
    widest = lanes_for(kernel.expressions, target.vector_bytes)
    sequential = {*kernel.ordered, along}
    options = [(-1, 1)]
    if algorithm != "sort":
        options += [(at, fitted(widest, axis.extent)) for at, axis in enumerate(kernel.axes) if axis not in sequential]
    work, vector_axis, lanes = min((_instructions(kernel, target, hints, *option), *option) for option in options)
    if algorithm == "loops" and lanes == widest and work > WORTH_INTERLEAVING:
        lanes *= _interleaving(kernel, target, _size(kernel.axes[vector_axis], hints), lanes)
    schedule = Schedule(algorithm, vector_axis, lanes)
    if target.threads == 1 or work < WORTH_THREADS * (1 if not kernel.symbols else 0.25):
        return schedule
    for count, axis in enumerate(loop_order(kernel) if algorithm != "loops" else kernel.axes, 1):
        if axis in sequential:
            break
        schedule = replace(schedule, task_axes=count, parallel=True)
        tasks = volume(task_grid(kernel, schedule), hints)
        if tasks >= TASKS_A_THREAD * target.threads or (tasks % target.threads == 0 and not kernel.symbols):
            break
    return schedule


def _interleaving(kernel: Kernel, target: Target, size: int, lanes: int) -> int:
    """How many vectors to take at once. One long chain of operations leaves most of the processor idle."""
    nodes = walk(kernel.expressions)
    if (
        any(node.op in BINDERS for node in nodes)
        or sum(map(operations, nodes)) < 12 * sum(n.op == "load" for n in nodes) + 12
    ):
        return 1
    factors = (4, 2, 1) if target.registers >= 32 else (2, 1)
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
    """A symbolic size that is small in the example may well grow."""
    size = guess(axis.extent, hints)
    return size if isinstance(axis.extent, int) else max(size, min(4 * size, TYPICAL_SIZE))
