"""Graph and kernel passes that a GPU needs. AMX needs the first too."""

from dataclasses import replace
from typing import Any

from firesteel.ir import dtypes, scalar
from firesteel.ir.cost import points
from firesteel.ir.cubin import ALIGNMENT
from firesteel.ir.decomposition import rank_of
from firesteel.ir.dtypes import F32, HALVES
from firesteel.ir.graph import Graph, GraphNode, Map, Value, constant_values, operands_of, unused_numbers
from firesteel.ir.index import (
    Formula,
    Index,
    axes_of,
    dense_strides,
    exact_quotient,
    indirect,
    offset_of,
    stride_along,
    terms,
)
from firesteel.ir.kernel import Kernel, rebuilt, stores_reading, transformed
from firesteel.ir.node import Node, substitute, walk
from firesteel.ir.scalar import Scalar
from firesteel.ir.target import TF32_CONV, TF32_MATMUL, Target
from firesteel.ir.tiling import narrowest, running_axis
from firesteel.passes.canonical import shifted, with_symbols
from firesteel.passes.layout import visible_values
from firesteel.passes.lowering import Argument

_ROWS_WORTH_A_COPY = 32


def choose_precisions(graph: Graph, target: Target) -> Graph:
    """Prepare operands for tensor cores: keep copies of 16-bit floats in 16 bits, and mark what may use TF32."""
    fixed = visible_values(graph) | {x for node in graph.nodes if not isinstance(node, Map) for x in operands_of(node)}
    narrowed: dict[Value, Value] = {}
    nodes: list[GraphNode] = []
    for node in graph.nodes:
        if isinstance(node, Map):
            is_convolution = "conv" in node.result.origin.partition(" ")[0]
            body = _with_precisions(node.body, narrowed, target.has(TF32_CONV if is_convolution else TF32_MATMUL))
            if node.stored and node.result not in fixed and body.dtype == F32 and narrowest(body)[0].dtype in HALVES:
                (body,) = narrowest(body)
                narrowed[node.result] = replace(node.result, dtype=body.dtype)
            node = replace(node, result=narrowed.get(node.result, node.result), body=body)
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _with_precisions(body: Scalar, narrowed: dict[Value, Value], tf32: bool) -> Scalar:
    done: dict[Any, Any] = {}
    for node in walk([body], lambda node: node.loads):
        args = [done.get(arg, arg) if isinstance(arg, Node) else arg for arg in node.args]
        if node.op == "read" and args[0] in narrowed:
            done[node] = narrowed[args[0]].read(args[1:]).to(node.dtype)
            continue
        if node.op == "dot" and tf32 and narrowest(*args[:2])[0].dtype == F32:
            args[0] = scalar.tf32(args[0])
        done[node] = rebuilt(node, args)
    return done.get(body, body)


def stage_filters(graph: Graph) -> Graph:
    """Copy a convolution's filters to where their channels are adjacent, so that tiles of them load in wide runs."""
    numbers, constant = unused_numbers(graph), constant_values(graph)
    nodes: list[GraphNode] = []
    for node in graph.nodes:
        if isinstance(node, Map) and node.body.op == "dot" and len(node.body.bound) > 1:
            left, right = node.body.args[:2]
            (narrow,), depth = narrowest(right), node.body.bound
            kept = [x for x in axes_of(node.result.shape) if isinstance(x, Formula) and x in right.free]
            rows = points(left.free.difference(right.free, depth), graph.hints)
            is_plain = narrow.op == "read" and (narrow.args[0] in constant or _stride(narrow, depth[-1]) == 1)
            if not is_plain and rows >= _ROWS_WORTH_A_COPY and not any(x.symbolic for x in (*kept, *depth)):
                shape = tuple(x.extent for x in (*kept, *depth))
                copy = Value(next(numbers), narrow.dtype, shape, dense_strides(shape), node.result.origin)
                moved = substitute(narrow, dict(zip((*kept, *depth), axes_of(shape), strict=True)))
                nodes.append(Map(copy := replace(copy, loop=node.result.loop), moved, len(shape) - 1, stored=True))
                node = replace(node, body=scalar.dot(left, copy.read((*kept, *depth)).to(right.dtype), *depth))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _stride(read: Scalar, variable: Formula) -> Index | None:
    return stride_along(offset_of(read.args[1:], read.args[0].strides), variable)


def adapted(kernel: Kernel, arguments: list[Argument]) -> tuple[Kernel, list[Argument]]:
    return _aligned(_sorted_by_rank(kernel), arguments)


def _sorted_by_rank(kernel: Kernel) -> Kernel:
    """A sort as a scatter: each element counts those that come before it, and goes to that place."""
    node, along = kernel.anchor, running_axis(kernel)
    if node is None or node.op != "sort" or along is None or kernel.ordered:
        return kernel
    descending, key, _, element = node.args
    rank = rank_of(descending, key, element)
    scatter = replace(kernel, stores=tuple(stores_reading(kernel, scalar.from_index(element))))
    stores = transformed(scatter, rebuilt, {along: indirect(rank, along.extent)})
    if along.extent != element.extent:
        stores = tuple(replace(store, when=store.when & (rank < along.extent)) for store in stores)
    return replace(kernel, axes=(*(axis for axis in kernel.axes if axis is not along), element), stores=stores)


def _aligned(kernel: Kernel, arguments: list[Argument]) -> tuple[Kernel, list[Argument]]:
    """Move the unaligned part of each buffer's offset into the kernel, so that the addresses passed are aligned."""
    excess = [
        _excess(offset, ALIGNMENT // dtypes.BYTES[dtype])
        for (_, offset), dtype in zip(arguments, kernel.buffers, strict=True)
    ]
    if all(part == 0 for part in excess):
        return kernel, arguments
    moved = [(owner, offset - part) for (owner, offset), part in zip(arguments, excess, strict=True)]
    return with_symbols(shifted(kernel, [-part for part in excess])), moved


def _excess(offset: Index, step: int) -> Index:
    constant = terms(offset)[1]
    return offset if exact_quotient(offset - constant, step) is None else constant % step
