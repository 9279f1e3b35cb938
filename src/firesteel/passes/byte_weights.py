"""Products with weights that the program itself holds as 8-bit integers. Their results do not change."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from firesteel.ir import scalar
from firesteel.ir.calls import EagerCall, Named, Window
from firesteel.ir.cost import ceil
from firesteel.ir.dtypes import F32, FLOATS, HALVES, I8, I32, U8, DType
from firesteel.ir.graph import Graph, GraphNode, Map, Precomputed, Value, constant_values, unused_numbers
from firesteel.ir.index import (
    Formula,
    Index,
    Shape,
    axes_in,
    axes_of,
    dense_strides,
    offset_of,
    stride_along,
    terms,
    var,
)
from firesteel.ir.node import substitute
from firesteel.ir.quantized import STEP
from firesteel.ir.scalar import Scalar

_CONVERSIONS = ("aten.to.", "aten._to_copy.", "aten.type_as.")
_ZERO = 128  # what a signed byte gains as it becomes unsigned


def keep_bytes(graph: Graph) -> Graph:
    if not any(isinstance(x, Window) and x.dtype == I8 for call in graph.recipes for x in call.args) and not any(
        value.dtype == I8 for value in constant_values(graph)
    ):
        return graph
    rewriter = _Rewriter(graph)
    for node in graph.nodes:
        if isinstance(node, Map) and node.body.op == "reduce" and node.body.dtype == I32:
            node = rewriter.integer_form(node)
        elif isinstance(node, Map) and node.body.op == "dot" and node.body.dtype == F32:
            node = rewriter.widening_form(node)
        rewriter.nodes.append(node)
    return replace(graph, nodes=tuple(rewriter.nodes), recipes=tuple(rewriter.recipes))


def _read_in(x: Scalar, dtypes: Any) -> Scalar:
    """The read that `x` converts from one of `dtypes`, or else `x`."""
    return x.args[0] if x.op == "cast" and x.args[0].op == "read" and x.args[0].dtype in dtypes else x


def _part(source: Window, coords: Shape, variables: tuple[Formula, ...]) -> Window | None:
    """The elements at `coords`, with an axis for each variable. The source is broadcast."""
    strides = [stride * (size != 1) for size, stride in zip(source.shape, source.strides, strict=True)]
    address: Index = offset_of(coords[len(coords) - len(strides) :], strides, source.offset)
    steps, offset = terms(address)
    shape, along = tuple(x.extent for x in variables), tuple(stride_along(address, x) for x in variables)
    if not steps.keys() <= set(variables) or not all(isinstance(x, int) and x >= 0 for x in (*shape, *along)):
        return None
    return Window(source.source, source.dtype, shape, along, offset)  # type: ignore[arg-type]


def _whole(value: Value) -> Window:
    return Window(value.number, value.dtype, value.shape, value.strides, whole=True)


def _unconverted(window: Window, makers: Mapping[int, EagerCall]) -> Window | None:
    """The same view of the bytes that its floats were converted from."""
    call = makers.get(window.source)
    if call is None or not call.operator.startswith(_CONVERSIONS) or window.dtype not in FLOATS:
        return None
    source, result = call.args[0], call.results[0]
    if source.dtype != I8 or result is None or (source.strides, window.dtype) != (result.strides, result.dtype):
        return None
    return Window(source.source, I8, window.shape, window.strides, window.offset + source.offset)


def _factors(weight: Value, makers: Mapping[int, EagerCall]) -> tuple[Window, Window | None] | None:
    """The codes and the scales, if any, of a weight that is `codes.to(float) * scales`."""
    if codes := _unconverted(_whole(weight), makers):
        return codes, None
    call = makers.get(weight.number)
    # A 16-bit product would round each weight.
    if call and call.operator == "aten.mul.Tensor" and weight.dtype == F32:
        for first, scales in (call.args, call.args[::-1]) if all(type(x) is Window for x in call.args) else ():
            if scales.dtype == F32 and (codes := _unconverted(first, makers) or (first.dtype == I8 and first)):
                return codes, scales
    return None


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.constant, self.numbers = constant_values(graph), unused_numbers(graph)
        self.makers = {x.source: call for call in graph.recipes for x in call.results if x}
        self.nodes: list[GraphNode] = []
        self.recipes = list(graph.recipes)

    def value(self, like: Value, dtype: DType, shape: Shape) -> Value:
        return replace(like, number=next(self.numbers), dtype=dtype, shape=shape, strides=dense_strides(shape))

    def prepared(self, result: Value, operator: str, *args: Any, **kwargs: Any) -> Value:
        self.nodes.append(Precomputed(result := replace(result, loop=None)))
        self.recipes.append(EagerCall(operator, args, tuple(kwargs.items()), (_whole(result),)))
        return result

    def copied(self, like: Value, part: Window) -> Value:
        return self.prepared(self.value(like, part.dtype, part.shape), "aten.contiguous.default", part)

    def computed(self, node: Map, body: Scalar) -> Scalar:
        """`body` as a value of its own, which the node then reads."""
        self.nodes.append(Map(made := self.value(node.result, body.dtype, node.result.shape), body, node.innermost))
        return made.read(axes_of(made.shape))

    def integer_form(self, node: Map) -> Map:
        """A sum of products of bytes, for the instructions that take unsigned activations in steps of four."""
        body, like = node.body, node.result
        if body.args[0] != "add" or body.args[1].op != "mul" or len(body.bound) != 1:
            return node
        reads = [_read_in(x, (I8, U8)) for x in body.args[1].args]
        if not all(x.op == "read" and x.dtype in (I8, U8) for x in reads):
            return node
        source, weight = sorted(reads, key=lambda x: x.args[0] in self.constant)
        (depth,), rows, columns = body.bound, axes_in(like.shape, source.free), axes_in(like.shape, weight.free)
        if weight.args[0] not in self.constant or weight.dtype != I8 or not set(columns) - set(rows):
            return node
        if not (part := _part(_whole(weight.args[0]), weight.args[1:], (*columns, depth))) or not part.shape[-1]:
            return node
        length = int(depth.high) + 1
        wider = var(str(depth), width := ceil(length, STEP) * STEP)
        padded = self.value(like, I8, (*part.shape[:-1], width))
        codes = self.prepared(padded, "aten.constant_pad_nd.default", part, (0, width - length))

        zero, shape = _ZERO * (source.dtype == I8), (*(x.extent for x in rows), width)
        *outer, at = axes_of(shape)
        moved = substitute(source, dict(zip((*rows, depth), (*outer, at), strict=True)))
        unsigned = scalar.guard(scalar.inside(at, length), (moved.to(I32) + zero).to(U8), 0)
        self.nodes.append(Map(left := self.value(like, U8, shape), unsigned, len(rows), stored=True))
        total = scalar.dot(left.read((*rows, wider)).to(I32), codes.read((*columns, wider)).to(I32), wider)
        if not zero:
            return replace(node, body=total)
        sums = self.value(like, I32, part.shape[:-1])
        sums = self.prepared(sums, "aten.sum.dim_IntList", part, (-1,), dtype=Named("dtype", I32))
        return replace(node, body=self.computed(node, total) - sums.read(columns) * zero)

    def widening_form(self, node: Map) -> Map:
        """A product of floats that converts each code as it reads it. A scale for each output follows the sum."""
        body, like = node.body, node.result
        for other, factor in (body.args[:2], body.args[1::-1]):
            weight = _read_in(factor, HALVES)
            if weight.op != "read" or weight.args[0] not in self.constant:
                continue
            if (found := _factors(weight.args[0], self.makers)) is None:
                continue
            columns = axes_in(like.shape, weight.free)
            codes = _part(found[0], weight.args[1:], variables := (*columns, *body.bound))
            scales = found[1] and _part(found[1], weight.args[1:], columns)
            if codes and (scales or not found[1]):
                total = scalar.dot(other, self.copied(like, codes).read(variables).to(F32), *body.bound)
                if scales:
                    total = self.computed(node, total) * self.copied(like, scales).read(columns)
                return replace(node, body=total)
        return node
