"""Which way each weight is quantised.

One scale for each output lets a product run at the integer instructions' full rate. Scales for groups of 32 are more
accurate, which 4 bits need, and so does a language model, whose activations have large outliers.
"""

from collections.abc import Sequence
from dataclasses import replace

from firesteel.ir.graph import Graph, GraphNode, Map, Value, operands_of
from firesteel.ir.quantized import Calibration
from firesteel.passes.grouped_weights import predicts_tokens, read_in_groups
from firesteel.passes.held_columns import read_held_codes
from firesteel.passes.integer_products import Layer, is_convolution, multiply_as_integers
from firesteel.passes.weight_names import is_matrix, summary_of, weight_sources


def quantize(graph: Graph, bits: int, names: Sequence[str], calibration: Calibration) -> Graph:
    """`names` has one for each input."""
    sources, ranges = weight_sources(graph), dict(calibration.ranges)
    weights = {value: " + ".join(names[at] for at in positions) for value, positions in sources.items()}
    in_float = {position for position, _ in calibration.in_float}
    wanted = {value: name for value, name in weights.items() if in_float.isdisjoint(sources[value])}
    in_groups = bits < 8 or predicts_tokens(graph, weights)

    def layer_of(node: Map, weight: Value, offset: int) -> Layer | None:
        if weight not in wanted or (in_groups and not is_convolution(node)):
            return None
        return Layer(wanted[weight], ranges.get((sources[weight][0], offset)) if len(sources[weight]) == 1 else None)

    graph, by_column = multiply_as_integers(graph, layer_of)
    graph, by_group = read_in_groups(read_held_codes(graph), bits, wanted, names)
    nodes, read = _without_unread(graph)
    left = [summary_of(x, name, None, [x]) for x, name in weights.items() if x in read and is_matrix(x)]
    return replace(graph, nodes=nodes, stored_weights=(*by_column, *by_group, *left))


def _without_unread(graph: Graph) -> tuple[tuple[GraphNode, ...], set[Value]]:
    """The nodes without the maps that gave float weights, and the values that are still read."""
    returned, read, kept = {window.source for window in graph.outputs}, set[Value](), []
    for node in reversed(graph.nodes):
        if not isinstance(node, Map) or node.result in read or node.result.number in returned:
            read.update(operands_of(node))
            kept.append(node)
    return tuple(kept[::-1]), read
