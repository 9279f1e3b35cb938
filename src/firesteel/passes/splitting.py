"""Splitting a long reduction with few results into two steps, so that threads can share the first."""

from collections.abc import Collection
from dataclasses import replace
from math import gcd

from firesteel.ir import scalar
from firesteel.ir.cost import Hints, ceil, guess, points, volume
from firesteel.ir.dtypes import HALVES
from firesteel.ir.graph import Graph, GraphNode, Map, Value, reads_in, unused_numbers
from firesteel.ir.index import Formula, Index, Shape, axes_of, dense_strides, offset_of, stride_along, var
from firesteel.ir.node import rewrite, substitute, walk
from firesteel.ir.scalar import BINDERS, Scalar
from firesteel.ir.target import LIBRARIES, Target

SHORTEST_SPLIT = 1 << 17  # terms in all
FEWEST_TERMS = 256  # of one result in one part
PARTS = 64
SIDE_BY_SIDE = 64  # results that one task takes, where they lie next to each other in what they read
BUSY = 0.8  # the share of the time for which threads must have work


def split_reductions(graph: Graph, target: Target, weights: Collection[Value]) -> Graph:
    if target.threads == 1:
        return graph
    numbers = unused_numbers(graph)
    nodes: list[GraphNode] = []
    for node in graph.nodes:
        if isinstance(node, Map) and (found := _reduction_to_split(node, target, graph.hints, weights)):
            reduction, shape = found[0], node.result.shape
            combiner = "add" if reduction.op == "dot" else reduction.args[0]
            count, partial = _part(*found, shape, graph.hints)
            wider = (count, *shape)
            parts = replace(
                node.result, number=next(numbers), dtype=reduction.dtype, shape=wider, strides=dense_strides(wider)
            )
            part = var("part", count)
            total = scalar.reduce(combiner, parts.read((part, *axes_of(shape))), part)
            nodes.append(Map(parts, partial, stored=True))
            node = replace(node, body=rewrite(node.body, {reduction: total}, lambda part: part.loads))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _reduction_to_split(
    node: Map, target: Target, hints: Hints, weights: Collection[Value]
) -> tuple[Scalar, int] | None:
    """With its number of parts."""
    if not target.is_gpu and (parts := _parts_for_threads(node, target.threads, hints)) > 1:
        return node.body, parts
    reduction = _long_reduction(node, target, hints, weights)
    return None if reduction is None else (reduction, PARTS)


def _parts_for_threads(node: Map, threads: int, hints: Hints) -> int:
    """For a few vectors times a few matrices of growing depth, as a decoder's values are: how many parts of each
    matrix give all threads equally much to read."""
    body, shape = node.body, node.result.shape
    if body.op != "dot" or len(body.bound) != 1 or isinstance(body.bound[0].extent, int) or shape[-2:-1] != (1,):
        return 1
    reads = reads_in(body.args[1:2])
    if len(reads) != 1 or not all(isinstance(size, int) for size in shape):
        return 1
    matrices = volume(reads[0].args[0].shape, hints) // max(1, points(body.bound, hints) * guess(shape[-1], hints))
    return threads // gcd(matrices, threads) if 0 < matrices < BUSY * ceil(matrices, threads) * threads else 1


def _long_reduction(node: Map, target: Target, hints: Hints, weights: Collection[Value]) -> Scalar | None:
    results = volume(node.result.shape, hints)
    if not 0 < results < target.threads * SIDE_BY_SIDE * 4:
        return None
    nodes = walk([node.body], lambda part: part.loads)
    binders = [part for part in nodes if part.op in BINDERS]
    if len(binders) != 1 or (reduction := binders[0]).op not in ("reduce", "dot") or reduction.dtype in HALVES:
        return None
    terms = points(reduction.bound, hints)
    if results * terms < SHORTEST_SPLIT or terms < PARTS * FEWEST_TERMS:
        return None
    if any(part.op == "guard" and reduction in walk([part]) for part in nodes):
        return None
    if reduction.op == "dot" and (target.has(LIBRARIES) or any(x.args[0] in weights for x in reads_in([reduction]))):
        return None  # in parts, it could be neither a library's call nor packed
    tasks = ceil(results, _results_a_task(node, reduction, hints))
    return reduction if tasks < BUSY * ceil(tasks, target.threads) * target.threads else None


def _results_a_task(node: Map, reduction: Scalar, hints: Hints) -> int:
    """A product's results share a register tile, and a sum's share vectors if they read neighbours."""
    if reduction.op == "dot":
        return 6 * SIDE_BY_SIDE
    for read in reads_in([reduction]):
        address = offset_of(read.args[1:], read.args[0].strides)
        for axis in axes_of(node.result.shape):
            if isinstance(axis, Formula) and stride_along(address, axis) == 1:
                return min(guess(axis.extent, hints), SIDE_BY_SIDE)
    return 1


def _part(node: Scalar, parts: int, shape: Shape, hints: Hints) -> tuple[Index, Scalar]:
    """The number of parts, and the partial result, whose first axis counts them."""
    longest = max(node.bound, key=lambda v: guess(v.extent, hints))
    cut: Formula = next((v for v in node.bound if guess(v.extent, hints) >= PARTS), longest)
    others = [variable for variable in node.bound if variable is not cut]
    if guess(cut.extent, hints) < PARTS * PARTS and others:
        count, position, inner = cut.extent, var("i0", cut.extent), []
    else:  # parts of whole vectors; the last ones may reach past the end
        length = (cut.extent + 16 * parts - 1) // (16 * parts) * 16
        count, inner = parts, [var(str(cut), length)]
        position = var("i0", parts) * length + inner[0]
    moved = {old: new for old, new in zip(axes_of(shape), axes_of((count, *shape))[1:], strict=True) if old != 0}
    inside = scalar.inside(position, cut.extent)

    def term(x: Scalar, otherwise: Scalar | int) -> Scalar:
        return scalar.guard(inside, substitute(x, {**moved, cut: position}), otherwise)

    if node.op == "dot":
        return count, scalar.dot(term(node.args[0], 0), term(node.args[1], 0), *others, *inner)
    combiner, body = node.args[:2]
    return count, scalar.reduce(combiner, term(body, scalar.identity(combiner, node.dtype)), *others, *inner)
