"""Weights that a saved program holds only as the codes which `integer_products.py` once asked for."""

from dataclasses import replace
from typing import Any

from firesteel.ir.calls import EagerCall, Window, map_windows
from firesteel.ir.graph import Graph, GraphNode, Input, Precomputed
from firesteel.ir.quantized import DEQUANTIZE_COLUMNS, QUANTIZE_COLUMNS, VECTOR


def parts_by_column(graph: Graph) -> list[tuple[EagerCall, tuple[Any, ...]]]:
    """Each recipe that quantises by column, with the last arguments of the step that undoes it."""
    vectors = {x.source: call.args[0] for call in graph.recipes if call.operator == VECTOR for x in call.results if x}
    found = []
    for call in graph.recipes:
        if call.operator == QUANTIZE_COLUMNS:
            part, factors, _, zero = call.args
            steps = (vectors[factors.source], factors.strides, factors.offset) if factors else (None, (), 0)
            found.append((call, (part.shape, part.strides, part.offset, zero, *steps)))
    return found


def read_held_codes(graph: Graph) -> Graph:
    """Take the inputs that hold a part's codes, rather than turn them into floats and quantise those again."""
    held: dict[int, dict[tuple[Any, ...], tuple[Window, ...]]] = {}  # by the weight, then by the part
    for call in graph.recipes:
        if call.operator == DEQUANTIZE_COLUMNS and call.results[0]:
            earlier, operands, part = call.args[0], call.args[1:4], call.args[7:]
            held[call.results[0].source] = (held[earlier.source] if earlier else {}) | {part: operands}
    moved: dict[int, int] = {}  # for each such input, the result of a recipe that it becomes
    for call, part in parts_by_column(graph) if held else ():
        pairs = list(zip(held.get(call.args[0].source, {}).get(part, ()), call.results, strict=False))
        if all(new and (old.dtype, old.shape, old.strides) == (new.dtype, new.shape, new.strides) for old, new in pairs):
            moved.update((old.source, new.source) for old, new in pairs if new)
    if not moved:
        return graph
    given = set(moved.values())
    values = {x.result.number: x.result for x in graph.nodes if isinstance(x, Precomputed)}
    nodes: list[GraphNode] = [
        replace(x, result=values[moved[x.result.number]]) if isinstance(x, Input) and x.result.number in moved else x
        for x in graph.nodes
        if not (isinstance(x, Precomputed) and x.result.number in given)
    ]
    recipes = [
        replace(call, args=map_windows(call.args, lambda x: replace(x, source=moved.get(x.source, x.source))))
        for call in graph.recipes
        if not any(x and x.source in given for x in call.results)
    ]
    return replace(graph, nodes=tuple(nodes), recipes=tuple(recipes))
