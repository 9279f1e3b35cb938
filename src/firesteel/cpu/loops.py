"""Kernels that are a plain nest of loops, one of them vectorised: maps, reductions, scatters and scans."""

from collections.abc import Iterator, Sequence

from firesteel.cpu.arithmetic import combine
from firesteel.cpu.code import Reg
from firesteel.cpu.memory import store_interleaved
from firesteel.cpu.point import Point
from firesteel.cpu.reductions import side_by_side
from firesteel.ir import scalar
from firesteel.ir.index import Formula, Index, ceildiv, least, stride_along
from firesteel.ir.kernel import Kernel, Schedule, Store, stores_reading
from firesteel.ir.scalar import TRUE
from firesteel.ir.tiling import loop_order, reductions_in, step_along, task_grid


def emit_loops(point: Point, kernel: Kernel, schedule: Schedule) -> None:
    for inner in points_of(point, kernel, schedule, kernel.axes):
        emit_stores(inner, kernel.stores)


def emit_window(point: Point, kernel: Kernel, schedule: Schedule) -> None:
    """A sliding window, such as a depthwise convolution: neighbours along one axis are summed together.

    They share the weights and most of their inputs. A last, short run is moved back to overlap the one before it.
    """
    axis, (node,) = kernel.axes[schedule.vector_axis - 1], reductions_in(kernel)
    for first in points_of(point, kernel, schedule, kernel.axes):
        points = [first.at({axis: first.bindings[axis] + at}) for at in range(schedule.rows)]
        for inner, total in zip(points, side_by_side(points, node, schedule.lanes), strict=True):
            emit_stores(inner.knowing(node, total), kernel.stores)


def emit_scan(point: Point, kernel: Kernel, schedule: Schedule) -> None:
    """The scanned axis is innermost, and the running total waits on the stack for the stores to read it."""
    node, (*outer, along) = kernel.anchor, loop_order(kernel)
    assert node is not None
    combiner, body, _, variable = node.args
    buffer = point.frame.scratch(node.dtype, schedule.lanes)
    address = kernel.axes[schedule.vector_axis] % schedule.lanes if schedule.vector_axis >= 0 else 0
    stores = stores_reading(kernel, scalar.load(buffer, node.dtype, address))
    for line in points_of(point, kernel, schedule, outer):
        total = [line.vector(scalar.identity(combiner, node.dtype))]
        for at in point.frame.steps(along.extent, carried=total):
            inner = line.at({along: at, variable: at})
            total[0] = combine(point.code, combiner, node.dtype, total[0], inner.value(body))
            inner.store(buffer, address, total[0])
            emit_stores(inner, stores)


def points_of(point: Point, kernel: Kernel, schedule: Schedule, axes: Sequence[Formula]) -> Iterator[Point]:
    """The loops over `axes`, of which the first few cover only this call's tasks."""
    frame, grid = point.frame, task_grid(kernel, schedule)
    vector = kernel.axes[schedule.vector_axis] if schedule.vector_axis >= 0 else None

    def nest(outer: Point, counters: tuple[Index, ...]) -> Iterator[Point]:
        if len(counters) == len(axes):
            yield outer
            return
        axis = axes[len(counters)]
        step = step_along(kernel, schedule, axis)
        span = frame.share(grid, counters) if len(counters) < len(grid) else ()
        if axis is vector:
            for inner in outer.sweep(axis, step, *span):
                yield from nest(inner, (*counters, inner.bindings[axis] // step))
            return
        for at in frame.steps(ceildiv(axis.extent, step), *span):
            start = at * step if axis.extent % step == 0 else least(at * step, axis.extent - step)
            yield from nest(outer.at({axis: start}), (*counters, at))

    return nest(point, ())


def _store_interleaved(point: Point, stores: Sequence[Store], values: Sequence[Reg]) -> set[Store]:
    """Merge strided stores that together leave no gap into one store, and return those that were merged."""
    done: set[Store] = set()
    if point.lane is None or len(stores) < 2:
        return done
    plain = {
        (store.buffer, point.bound(store.address)): (store, value)
        for store, value in zip(stores, values, strict=True)
        if store.combiner is None and store.when is TRUE
    }
    for buffer, address in plain:
        count = stride_along(address, point.lane)
        run = [plain.get((buffer, address + at)) for at in range(count)] if count in (2, 4) else []
        fresh = [entry for entry in run if entry and entry[0] not in done]
        if fresh and len(fresh) == count:
            store_interleaved(point, buffer, address, [value for _, value in fresh])
            done.update(store for store, _ in fresh)
    return done


def emit_stores(point: Point, stores: Sequence[Store]) -> None:
    code = point.code
    conditions = [point.value(store.when) for store in stores]
    values = [point.value(store.value) for store in stores]
    done = _store_interleaved(point, stores, values)
    for store, condition, value in zip(stores, conditions, values, strict=True):
        if store in done:
            continue
        dtype = store.value.dtype
        if store.combiner is not None:
            value = combine(
                code, store.combiner, dtype, point.value(scalar.load(store.buffer, dtype, store.address)), value
            )
        if store.when is TRUE:
            point.store(store.buffer, store.address, value)
        else:
            with code.when(condition):
                point.at({}).store(store.buffer, store.address, value)
