"""How much arithmetic a launch does, and how much memory it touches."""

from collections import Counter, defaultdict
from math import prod
from typing import Any, NamedTuple

from firesteel.ir.cost import guess, points
from firesteel.ir.dtypes import BYTES, F32, F64
from firesteel.ir.index import Index, high, low
from firesteel.ir.kernel import Kernel
from firesteel.ir.node import free_in, substitute, walk
from firesteel.ir.plan import Launch, Plan, Prepared, Scratch
from firesteel.ir.quantized import loads_among
from firesteel.ir.scalar import Scalar
from firesteel.ir.schedule import Schedule


class Work(NamedTuple):
    flops: int  # two for each multiply-add in the definition of its sums of products
    real_flops: int  # of those, what is left after Winograd's algorithm or a causal mask
    peak_ratio: float  # a core's peak rate for these, relative to float32
    bytes: int  # each counted once
    weight_bytes: int  # of those, the weights'


def work_of(plan: Plan, launch: Launch) -> Work:
    """The plan's sizes must be fixed."""
    kernel, schedule = plan.kernels[launch.kernel]
    nodes = walk(kernel.expressions)
    flops, real, rate = _products(kernel, schedule, nodes)
    doubles = any(_sums_products(node) and node.dtype == F64 for node in nodes)
    places: Counter[Any] = Counter()
    weights = 0
    for number, size in _bytes_by_buffer(kernel, schedule, nodes).items():
        at, offset = launch.buffers[number]
        buffer = plan.buffers[at]
        place = (buffer if isinstance(buffer, Scratch) else at), offset  # a result may replace an operand
        places[place] = max(places[place], size)
        weights += size * (number in kernel.weights or isinstance(buffer, Prepared))
    ratio = 0.5 if doubles else rate
    turns = guess(launch.loop.turns, {}) if launch.loop else 1
    return Work(2 * flops * turns, 2 * real * turns, ratio, places.total(), weights)


def _products(kernel: Kernel, schedule: Schedule, nodes: list[Any]) -> tuple[int, int, float]:
    """The number of multiplications in the definition, the number actually needed, and their relative peak rate."""
    counts = {node: points({*node.free, *node.bound}, {}) for node in nodes if _sums_products(node)}
    anchor, defined = kernel.anchor, sum(counts.values())
    if anchor is not None and anchor.op == "attention":
        defined += points({*anchor.free, *anchor.bound}, {})
        return defined, round(defined * _visible_share(anchor)), 1.0
    needed, rate = schedule.fma_count(kernel, counts.get(anchor, 0))
    return defined, defined - counts.get(anchor, 0) + needed, rate


def _sums_products(node: Any) -> bool:
    if node.op == "reduce" and node.dtype in (F32, F64):
        return node.args[0] == "add" and node.args[1].op == "mul"
    return node.op == "dot"


def _visible_share(attention: Scalar) -> float:
    """How many of the pairs of a query and a key a causal mask leaves."""
    visible, keys = attention.visible, attention.key.extent
    if len(free_in(visible)) != 1:
        return min(1.0, high(visible) / keys)
    (query,) = free_in(visible)
    counts = [max(0, min(keys, high(substitute(visible, {query: at})))) for at in range(query.extent)]
    return sum(counts) / (len(counts) * keys)


def _bytes_by_buffer(kernel: Kernel, schedule: Schedule, nodes: list[Any]) -> dict[int, int]:
    addresses: dict[int, set[Index]] = defaultdict(set)
    for store in kernel.stores:
        addresses[store.buffer].add(store.address)
    for load in loads_among(nodes):
        addresses[load.args[0]].add(load.args[1])
    sizes = {}
    for number, accessed in addresses.items():
        # Windows overlap, so the span is the tighter bound there; for a slice or a gather, the count is.
        count = sum(points(free_in(address), {}) for address in accessed)
        span = max(map(high, accessed)) - min(map(low, accessed)) + 1
        sizes[number] = int(min(count, span)) * BYTES[kernel.buffers[number]]
    for number, packing in schedule.packings(kernel).items():
        growth = (packing.winograd + 2) ** 2 / 9 if packing.winograd else 1
        sizes[number] = round(prod(packing.shape) * growth) * BYTES[packing.dtype]
    return sizes
