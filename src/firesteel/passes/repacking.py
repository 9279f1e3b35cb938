"""Packing a filter at each call, where it changes between calls as in training.

Beside a convolution over many pixels that costs little, and the kernel can then be Winograd's.
"""

from dataclasses import replace
from math import prod

from firesteel.ir import scalar
from firesteel.ir.cost import Hints, ceil, guess
from firesteel.ir.dtypes import F32
from firesteel.ir.graph import Value
from firesteel.ir.index import Formula, Index, dense_strides, offset_of, var
from firesteel.ir.kernel import Kernel, Packing, Store
from firesteel.ir.scalar import Scalar
from firesteel.ir.tiling import column_axis, contraction_of, is_3x3
from firesteel.ir.winograd import FILTER
from firesteel.passes.lowering import Argument, Lowered

FEWEST_PIXELS = 512


def with_packable_filter(kernel: Kernel, hints: Hints) -> Kernel:
    anchor = kernel.anchor
    if anchor is None or anchor.op != "dot" or len(anchor.bound) != 3 or kernel.ordered:
        return kernel
    if (axis := column_axis(kernel, hints)) is None:
        return kernel
    conv = contraction_of(kernel, axis)
    if conv.right.op != "load" or conv.right.dtype != F32 or conv.right.args[0] in kernel.weights:
        return kernel
    is_written = any(store.buffer == conv.right.args[0] for store in kernel.stores)
    if is_written or guess(conv.row_count, hints) < FEWEST_PIXELS or not is_3x3(conv):
        return kernel
    return replace(kernel, weights=(*kernel.weights, conv.right.args[0]))


def packing_kernel(source: Argument, packing: Packing, number: int, origin: str) -> Lowered:
    """What `runtime/packing.py` does ahead of the calls. Its last argument is the packed filter, a new value."""
    assert packing.dtype == F32 and packing.group == 1 and not packing.depth_multiple
    (*others, columns), first, panel = packing.shape, packing.batch_axes, packing.panel
    tile, lane = var("tile", ceil(columns, panel)), var("lane", panel)
    coords = [var(f"i{at}", size) for at, size in enumerate(others)]
    side = packing.winograd + 2
    sizes = [*others[:first], ceil(columns, panel), *others[first:], panel]
    if packing.winograd:
        sizes[first + 1 : first + 3] = side, side
        coords[first : first + 2] = 0, 0

    def moved(down: int, across: int) -> list[Index]:
        return [x + {first: down, first + 1: across}.get(at, 0) for at, x in enumerate(coords)]

    def tap(down: int, across: int) -> Scalar:
        column = tile * panel + lane
        column = column % columns if packing.winograd else column
        address = offset_of([*moved(down, across), column], packing.strides) + packing.offset
        return scalar.guard(scalar.inside(column, columns), scalar.load(0, F32, address), 0)

    def store(down: int, across: int, value: Scalar) -> Store:
        place = moved(down, across)
        return Store(1, offset_of([*place[:first], tile, *place[first:], lane], dense_strides(sizes)), value)

    stores = [store(0, 0, tap(0, 0))]
    if packing.winograd:
        rows = [[_combined(row, [tap(i, j) for i in range(3)]) for j in range(3)] for row in FILTER[packing.winograd]]
        stores = [
            store(i, j, _combined(row, rows[i])) for i in range(side) for j, row in enumerate(FILTER[packing.winograd])
        ]
    axes = tuple(x for x in (*coords[:first], tile, *coords[first:], lane) if isinstance(x, Formula))
    packed = Value(number, F32, (prod(sizes),), (1,), origin)
    return Lowered(Kernel(axes, tuple(stores), (F32, F32)), [source, (packed, 0)], None, origin, (packed,))


def _combined(factors: tuple[float, ...], terms: list[Scalar]) -> Scalar:
    first, *rest = (x if factor == 1 else x * factor for factor, x in zip(factors, terms, strict=True) if factor)
    return sum(rest, first)
