"""Splitting a long reduction with few results into two steps, so that threads can share the first."""

from dataclasses import replace

from firesteel.ir import scalar
from firesteel.ir.cost import Hints, guess, points, volume
from firesteel.ir.dtypes import HALVES
from firesteel.ir.graph import Graph, GraphNode, Map, unused_numbers
from firesteel.ir.index import Formula, Index, axes_of, dense_strides, var
from firesteel.ir.node import rewrite, substitute, walk
from firesteel.ir.scalar import BINDERS, Scalar
from firesteel.ir.target import Target

SHORTEST_SPLIT = 1 << 17  # terms in all
PARTS = 64


def split_reductions(graph: Graph, target: Target) -> Graph:
    if target.threads == 1:
        return graph
    numbers = unused_numbers(graph)
    nodes: list[GraphNode] = []
    for node in graph.nodes:
        if isinstance(node, Map) and (reduction := _long_reduction(node, target, graph.hints)) is not None:
            shape, (combiner, *_) = node.result.shape, reduction.args
            count, partial = _part(reduction, len(shape), graph.hints)
            wider = (*shape, count)
            parts = replace(
                node.result, number=next(numbers), dtype=reduction.dtype, shape=wider, strides=dense_strides(wider)
            )
            part = var("part", count)
            total = scalar.reduce(combiner, parts.read((*axes_of(shape), part)), part)
            nodes.append(Map(parts, partial, stored=True))
            node = replace(node, body=rewrite(node.body, {reduction: total}, lambda part: part.loads))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _long_reduction(node: Map, target: Target, hints: Hints) -> Scalar | None:
    results = volume(node.result.shape, hints)
    if results >= target.threads:
        return None
    nodes = walk([node.body], lambda part: part.loads)
    binders = [part for part in nodes if part.op in BINDERS]
    if len(binders) != 1 or binders[0].op != "reduce" or binders[0].dtype in HALVES:
        return None
    if any(part.op == "guard" and binders[0] in walk([part]) for part in nodes):
        return None
    return binders[0] if results * points(binders[0].bound, hints) >= SHORTEST_SPLIT else None


def _part(node: Scalar, axis: int, hints: Hints) -> tuple[Index, Scalar]:
    """The number of parts, and the partial result, indexed by the new last `axis`."""
    combiner, body = node.args[:2]
    longest = max(node.bound, key=lambda v: guess(v.extent, hints))
    cut: Formula = next((v for v in node.bound if guess(v.extent, hints) >= PARTS), longest)
    others = [variable for variable in node.bound if variable is not cut]
    if cut is not node.bound[-1] or guess(cut.extent, hints) < PARTS * PARTS:
        return cut.extent, scalar.reduce(combiner, substitute(body, {cut: var(f"i{axis}", cut.extent)}), *others)
    # Parts of whole vectors; the last ones may reach past the end.
    length = (cut.extent + 16 * PARTS - 1) // (16 * PARTS) * 16
    inner = var(str(cut), length)
    position = var(f"i{axis}", PARTS) * length + inner
    term = scalar.guard(
        scalar.inside(position, cut.extent), substitute(body, {cut: position}), scalar.identity(combiner, node.dtype)
    )
    return PARTS, scalar.reduce(combiner, term, *others, inner)
