"""What the algorithms that are a plain nest of loops share: one axis across the lanes, and the outer ones in tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

from firesteel.cpu.point import Point
from firesteel.cpu.schedule import WORTH_THREADS, Choices, CpuSchedule, grown, may_grow
from firesteel.ir.cost import ceil, enclosing, points, volume
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Formula, Index, ceildiv, least, most
from firesteel.ir.kernel import Kernel
from firesteel.ir.lanes import access_cost, across_lanes, fitted, lanes_for, planned_size, step_cost
from firesteel.ir.node import walk
from firesteel.ir.scalar import BINDERS
from firesteel.ir.schedule import Problem
from firesteel.ir.tiling import loop_order, running_axis

TASKS_A_THREAD = 16  # so that threads get nearly equal shares


@frozen
class LoopNest(CpuSchedule):
    vector_axis: int = -1  # the position in `Kernel.axes` of the axis across the lanes, if any
    task_axes: int = 0  # how many of the outer loops are spread over tasks

    def step(self, kernel: Kernel, axis: Formula) -> int:
        """How many points of `axis` one turn of its loop takes."""
        return self.lanes if kernel.axes.index(axis) == self.vector_axis else 1

    def task_grid(self, kernel: Kernel) -> tuple[Index, ...]:
        return tuple(ceildiv(axis.extent, self.step(kernel, axis)) for axis in loop_order(kernel)[: self.task_axes])

    def spread(self, problem: Problem, work: float) -> Self:
        """With enough loops in tasks, if `work` instructions are worth threads or may come to be."""
        (kernel, target, hints), schedule = problem, self
        planned = volume((planned_size(axis, hints) for axis in kernel.axes), hints)
        # `work` is that of the planned sizes. With several symbolic axes, the example's may be far less.
        is_tiny = 16 * work * points(kernel.axes, hints) < planned * WORTH_THREADS
        large = work >= WORTH_THREADS * (1 if not kernel.symbols else 0.25) and not is_tiny
        if target.threads == 1 or not (large or may_grow(kernel)):
            return schedule
        fewest = 0 if large else int(WORTH_THREADS * planned / work)
        larger, sequential = grown(kernel, hints, fewest), {*kernel.ordered, running_axis(kernel)}
        for count, axis in enumerate(loop_order(kernel) if self.anchor else kernel.axes, 1):
            if axis in sequential:
                break
            schedule = replace(schedule, task_axes=count, parallel=True, fewest_points=fewest)
            tasks = volume(schedule.task_grid(kernel), larger)
            if tasks >= TASKS_A_THREAD * target.threads or (tasks % target.threads == 0 and not kernel.symbols):
                break
        return schedule

    def nest_choices(self, problem: Problem) -> Choices:
        kernel, target, _ = problem
        widest = lanes_for(kernel.expressions, target.vector_bytes)
        task_axes = range(not self.thread_choices(problem), len(kernel.axes) + 1) if target.threads > 1 else ()
        return {"task_axes": task_axes, "lanes": [max(1, widest * halves // 2) for halves in (1, 2, 4, 8)]}

    def filled(self, kernel: Kernel) -> Self:
        """With no more lanes than the vector axis fills."""
        lanes = 1 if self.vector_axis < 0 else fitted(self.lanes, kernel.axes[self.vector_axis].extent)
        return replace(self, lanes=lanes, parallel=self.task_axes > 0)

    def points(self, point: Point, kernel: Kernel, axes: Sequence[Formula]) -> Iterator[Point]:
        """The loops over `axes`, of which the first few cover only this call's tasks."""
        return (only for (only,) in self.stacks(point, kernel, axes, None))

    def stacks(
        self, point: Point, kernel: Kernel, axes: Sequence[Formula], row: Formula | None
    ) -> Iterator[list[Point]]:
        """As `points`, with all the points of a step along `row` together. Any that are left over come singly."""
        frame, grid = point.frame, self.task_grid(kernel)
        vector = kernel.axes[self.vector_axis] if self.vector_axis >= 0 else None

        def nest(outer: Point, counters: tuple[Index, ...], rows: int) -> Iterator[list[Point]]:
            if len(counters) == len(axes):
                yield [outer, *(outer.at({row: outer.bindings[row] + at}) for at in range(1, rows) if row is not None)]
                return
            axis = axes[len(counters)]
            step = self.step(kernel, axis)
            count, whole = ceildiv(axis.extent, step), axis.extent // step
            first, stop = frame.share(grid, counters) if len(counters) < len(grid) else (0, count)
            if axis is vector:
                for inner in outer.sweep(axis, step, first, stop):
                    yield from nest(inner, (*counters, inner.bindings[axis] // step), rows)
            elif axis is row and count != whole:
                for at in frame.steps(whole, first, least(stop, whole)) if whole != 0 else ():
                    yield from nest(outer.at({axis: at * step}), (*counters, at), step)
                for at in frame.steps(axis.extent, most(first, whole) * step, least(stop * step, axis.extent)):
                    yield from nest(outer.at({axis: at}), (*counters, whole), 1)
            else:
                for at in frame.steps(count, first, stop):
                    start = at * step if axis.extent % step == 0 else least(at * step, axis.extent - step)
                    yield from nest(outer.at({axis: start}), (*counters, at), step if axis is row else rows)

        return nest(point, (), 1)


def best_vector_axis(problem: Problem) -> tuple[float, int, int]:
    """The kernel's instructions with the best axis across the lanes; that axis, or -1 for none; and the lanes."""
    kernel, target, _ = problem
    widest, sequential = lanes_for(kernel.expressions, target.vector_bytes), {*kernel.ordered, running_axis(kernel)}
    options = [(at, fitted(widest, axis.extent)) for at, axis in enumerate(kernel.axes) if axis not in sequential]
    return min((instructions(problem, *option), *option) for option in [(-1, 1), *options])


def instructions(problem: Problem, vector_axis: int, lanes: int) -> float:
    kernel, target, hints = problem
    vector = kernel.axes[vector_axis] if vector_axis >= 0 else None

    def turns(loops: tuple[Formula, ...]) -> int:
        sizes = [planned_size(axis, hints) for axis in loops]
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
            cost = across_lanes(node, target.vector_bytes, hints)[2]
        total += turns(enclosing(kernel.axes, node.free)) * cost
    return total
