"""Complex operands as pairs of real ones, so that no expression and no kernel has a complex type."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from firesteel.ir.dtypes import COMPLEX_OF, DType
from firesteel.ir.graph import GraphNode, Map, Value, Write, reads_in
from firesteel.ir.node import rewrite
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, require


def is_complex(x: Any) -> bool:
    return x.is_complex if type(x) is Array else type(x) is complex


def part_of(x: Any, which: int) -> Any:
    """The real (0) or the imaginary (1) part of an array or a number, which promotes as `x` does among reals."""
    if is_complex(x):
        return x.part(which) if type(x) is Array else (x.real, x.imag)[which]
    if not which:
        return x
    if type(x) is Array:
        return compute((), x.dtype, lambda: 0).viewed(x.shape, x.strides, lambda _: ())
    return 0.0 if type(x) is float else 0


def complex_type(part: DType) -> DType:
    require(part in COMPLEX_OF, f"no kernel computes in pairs of {part}")
    return COMPLEX_OF[part]


def reading_parts(node: GraphNode, parts: Mapping[Value, tuple[Value, ...]], stored: Collection[Value]) -> GraphNode:
    """`node`, reading each part of a complex value where it is computed, unless the value is among those `stored`."""
    if not parts or not isinstance(node, (Map, Write)):
        return node
    moved = {}
    for read in reads_in([node.body]):
        value, *coords = read.args
        if value in parts and value not in stored and isinstance(coords[-1], int):
            moved[read] = parts[value][coords[-1]].read(coords[:-1])
    return replace(node, body=rewrite(node.body, moved, lambda x: x.loads)) if moved else node
