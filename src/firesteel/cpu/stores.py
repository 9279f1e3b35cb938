"""A kernel's stores at one point of its loops."""

from collections.abc import Sequence

from firesteel.cpu.arithmetic import combine
from firesteel.cpu.code import Reg
from firesteel.cpu.memory import store_interleaved
from firesteel.cpu.point import Point
from firesteel.ir import scalar
from firesteel.ir.index import stride_along
from firesteel.ir.kernel import Store
from firesteel.ir.scalar import TRUE


def emit_stores(point: Point, stores: Sequence[Store]) -> None:
    code = point.code
    conditions = [point.value(store.when) for store in stores]
    values = [point.value(store.value) for store in stores]
    done = _store_interleaved(point, stores, values)
    for store, condition, value in zip(stores, conditions, values, strict=True):
        if done and store in done:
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
