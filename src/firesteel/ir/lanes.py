"""What it costs to lay a loop across the lanes of a vector."""

from collections.abc import Sequence
from typing import Any

from firesteel.ir import dtypes
from firesteel.ir.cost import operations
from firesteel.ir.index import Formula, Index, stride_along
from firesteel.ir.node import walk
from firesteel.ir.scalar import Scalar

LONGEST_SHUFFLED_STRIDE = 4  # beyond it, lanes are gathered one by one
TYPICAL_SIZE = 256  # of a symbolic extent


def lanes_for(expressions: Sequence[Any], vector_bytes: int) -> int:
    """How many elements make a vector. Floats decide, since integers beside them are mostly indices."""
    kinds = {node.dtype for node in walk(expressions) if node.dtype != "index"}
    return vector_bytes // max([4, *(dtypes.BYTES[kind] for kind in kinds & dtypes.FLOATS or kinds)])


def fitted(lanes: int, extent: Index) -> int:
    """No more lanes than a short loop fills."""
    return min(lanes, 1 << (extent - 1).bit_length()) if isinstance(extent, int) else lanes


def access_cost(address: Index, variable: Formula | None, lanes: int) -> float:
    stride = 0 if variable is None else stride_along(address, variable)
    if stride in (0, 1):
        return 1
    if isinstance(stride, int) and -1 <= stride <= LONGEST_SHUFFLED_STRIDE:
        return 2 * abs(stride)
    return 5 * lanes + 4


def step_cost(nodes: Sequence[Any], variable: Formula | None, lanes: int) -> float:
    return sum(access_cost(n.args[1], variable, lanes) if n.op == "load" else operations(n) for n in nodes)


def across_lanes(node: Scalar, vector_bytes: int) -> tuple[Formula | None, int, float]:
    """For a reduction to one number: its best variable to vectorise, the lanes, and the instructions in all."""
    operands = node.args[:2] if node.op == "dot" else node.args[1:2]
    nodes, widest = walk(operands), lanes_for(operands, vector_bytes)
    extents = [v.extent if isinstance(v.extent, int) else TYPICAL_SIZE for v in node.bound]
    steps = 1
    for extent in extents:
        steps *= extent
    best: tuple[Formula | None, int, float] = (None, 1, steps * (step_cost(nodes, None, 1) + 1))
    for variable, extent in zip(node.bound, extents, strict=True):
        lanes = fitted(widest, variable.extent)
        cost = steps // extent * -(-extent // lanes) * (step_cost(nodes, variable, lanes) + 1) + 2 * lanes.bit_length()
        if cost <= best[2]:
            best = (variable, lanes, cost)
    return best
