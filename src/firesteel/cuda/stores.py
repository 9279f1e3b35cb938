"""The stores of a kernel, over one tile of its points."""

from collections.abc import Sequence
from math import nan

from firesteel.cuda import arithmetic
from firesteel.cuda.code import Tile, TritonCode
from firesteel.cuda.frame import BlockFrame, BlockRange
from firesteel.ir.dtypes import FLOATS
from firesteel.ir.kernel import Store
from firesteel.ir.node import substituter
from firesteel.ir.scalar import TRUE


def emit_stores(frame: BlockFrame, span: BlockRange, stores: Sequence[Store], atomic: bool = False) -> None:
    """Emit `stores` over `span`. `atomic` means that several points may write one address."""
    code, bound, ready = frame.code, substituter(span.bindings), []
    for store in stores:
        mask = code.all_of([*span.limits, *([] if store.when is TRUE else [frame.value(bound(store.when))])])
        pointer = frame.pointer(store.buffer, bound(store.address), (), span.shape)
        ready.append((store.combiner, pointer, code.broadcast(frame.value(bound(store.value)), span.shape), mask))
    if len(stores) > 1:
        code.statement("tl.debug_barrier()")  # another thread may yet have to load what one of these overwrites
    for combiner, pointer, value, mask in ready:
        if combiner is not None and atomic:
            _combine_atomically(code, combiner, pointer, value, mask)
            continue
        if combiner is not None:
            value = arithmetic.combine(code, combiner, _present(code, pointer, value, mask), value)
        code.statement(f"tl.store({pointer}, {arithmetic.to_memory(code, value)}, {mask})")


def _present(code: TritonCode, pointer: Tile, like: Tile, mask: Tile | None) -> Tile:
    """Load the current contents of the memory at `pointer`."""
    loaded = code.assigned(f"tl.load({pointer}, {mask})", arithmetic.in_memory(like.dtype), like.shape)
    return arithmetic.cast(code, loaded, like.dtype)


def _combine_atomically(code: TritonCode, combiner: str, pointer: Tile, value: Tile, mask: Tile | None) -> None:
    if combiner != "add" and value.dtype in FLOATS:
        # These atomics compare bits. A NaN of the right sign beats every number, and a stored NaN is left alone.
        present = _present(code, pointer, value, mask)
        mask = code.all_of([code.binary(present, "==", present), *([] if mask is None else [mask])])
        winner = code.constant(nan if combiner == "max" else -nan, value.dtype)
        value = code.where(code.binary(value, "==", value), value, winner)
    code.statement(f'tl.atomic_{combiner}({pointer}, {value}, {mask}, sem="relaxed")')
