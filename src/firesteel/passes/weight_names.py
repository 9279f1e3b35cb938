"""Which values are weights, and what the report says of each."""

from collections.abc import Iterable
from math import prod

from firesteel.ir.calls import windows_in
from firesteel.ir.dtypes import BYTES, FLOATS
from firesteel.ir.graph import Graph, Input, Value, constant_values
from firesteel.ir.quantized import DEQUANTIZE_COLUMNS, StoredWeight


def weight_sources(graph: Graph) -> dict[Value, list[int]]:
    """The positions of the input matrices that each comes from. A table made from none, as of angles, is no weight."""
    inputs = [x for x in graph.nodes if isinstance(x, Input)]
    sources = {x.result.number: {x.position} if is_matrix(x.result) else set() for x in inputs}
    positions = {x.result.number: x.position for x in inputs}
    for call in graph.recipes:
        operands = set[int]().union(*(sources[x.source] for x in windows_in((call.args, call.kwargs))))
        if call.operator == DEQUANTIZE_COLUMNS and call.args[0] is None:  # its first codes stand for it
            operands = {positions[call.args[1].source]}
        elif call.operator == DEQUANTIZE_COLUMNS:
            operands = sources[call.args[0].source]
        sources.update((x.source, operands) for x in call.results if x)
        sources.update((new, operands) for _, new in call.written)
    constant = sorted(constant_values(graph), key=lambda x: x.number)
    return {x: sorted(sources[x.number]) for x in constant if sources[x.number] and not x.paired}


def is_matrix(value: Value) -> bool:
    return value.dtype in FLOATS and not value.paired and sum(size != 1 for size in value.shape) > 1


def summary_of(value: Value, name: str, bits: int | None, parts: Iterable[Value]) -> StoredWeight:
    def size(x: Value) -> int:
        return prod(x.shape) * BYTES[x.dtype]  # type: ignore[return-value]

    return StoredWeight(name, value.shape, bits, size(value), sum(map(size, parts)))  # type: ignore[arg-type]
