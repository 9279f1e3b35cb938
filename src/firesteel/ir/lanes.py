"""What it costs to lay a loop across the lanes of a vector."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from firesteel.ir import dtypes
from firesteel.ir.cost import Hints, ceil, guess, operations
from firesteel.ir.index import Formula, Index, factors, linear, stride_along, terms, var
from firesteel.ir.node import substitute, walk
from firesteel.ir.scalar import Scalar

WIDEST_SHUFFLE = 4  # vectors; lanes that lie further apart are gathered one by one
TYPICAL_SIZE = 256  # of a symbolic extent


def lanes_for(expressions: Sequence[Any], vector_bytes: int) -> int:
    """How many elements make a vector. Floats decide, since integers beside them are mostly indices."""
    kinds = {node.dtype for node in walk(expressions) if node.dtype != "index"}
    return vector_bytes // max([4, *(dtypes.BYTES[kind] for kind in kinds & dtypes.FLOATS or kinds)])


def fitted(lanes: int, extent: Index) -> int:
    """No more lanes than a short loop fills."""
    return min(lanes, 1 << (extent - 1).bit_length()) if isinstance(extent, int) else lanes


def planned_size(axis: Formula, hints: Hints | None) -> int:
    """The extent to plan for. A symbolic size that is small in the example is assumed to grow."""
    if isinstance(axis.extent, int):
        return axis.extent
    size = TYPICAL_SIZE if hints is None else guess(axis.extent, hints)
    return max(size, min(4 * size, TYPICAL_SIZE))


@lru_cache(maxsize=256)
def split_by_lane(address: Index, lane: Formula) -> tuple[Index, Index]:
    """The part of `address` that all lanes share, and the rest."""
    varying = linear((term, scale) for term, scale in terms(address)[0].items() if lane in term.free)
    return address - varying, varying


@lru_cache(maxsize=256)
def lane_offsets(varying: Index, lane: Formula) -> tuple[int, ...] | None:
    """Each lane's offset, if those are known and near enough for a few loads and a shuffle."""
    if isinstance(varying, int) or varying.free != {lane} or varying.symbolic or varying.loads:
        return None
    if varying.high - varying.low >= WIDEST_SHUFFLE * (lane.high + 1):
        return None
    return tuple(substitute(varying, {lane: at}) for at in range(int(lane.high) + 1))


def is_mostly_local(varying: Index, lane: Formula | None) -> bool:
    """Whether lanes are likely adjacent, as in a rolled, padded or enlarged image. Loaded indices never count."""
    parts = terms(varying)[0]
    computed = not any(node.op == "load" for node in walk([varying]))
    return computed and len(parts) == 1 and all(abs(c) == 1 and lane not in factors(term) for term, c in parts.items())


def access_cost(address: Index, variable: Formula | None, lanes: int) -> float:
    if variable is None or lanes == 1 or stride_along(address, variable) in (0, 1):
        return 1
    lane = var("lane", lanes)
    assert isinstance(lane, Formula)
    _, varying = split_by_lane(substitute(address, {variable: var("vector", 1 << 20) * lanes + lane}), lane)
    if varying in (0, lane):
        return 1
    offsets = lane_offsets(varying, lane)
    if offsets is None and is_mostly_local(varying, lane):
        return 16
    return 5 * lanes + 4 if offsets is None else 2 * ((max(offsets) - min(offsets)) // lanes + 1)


def step_cost(nodes: Sequence[Any], variable: Formula | None, lanes: int) -> float:
    return sum(access_cost(n.args[1], variable, lanes) if n.op == "load" else operations(n) for n in nodes)


def across_lanes(node: Scalar, vector_bytes: int, hints: Hints | None = None) -> tuple[Formula | None, int, float]:
    """For a reduction to one number: its best variable to vectorise, the lanes, and the instructions in all."""
    operands = node.args[:2] if node.op == "dot" else node.args[1:2]
    nodes, widest = walk(operands), lanes_for(operands, vector_bytes)
    extents = [planned_size(variable, hints) for variable in node.bound]
    steps = 1
    for extent in extents:
        steps *= extent
    best: tuple[Formula | None, int, float] = (None, 1, steps * (step_cost(nodes, None, 1) + 1))
    for variable, extent in zip(node.bound, extents, strict=True):
        lanes = fitted(widest, variable.extent)
        cost = steps // extent * ceil(extent, lanes) * (step_cost(nodes, variable, lanes) + 1) + 2 * lanes.bit_length()
        if cost <= best[2]:
            best = (variable, lanes, cost)
    return best
