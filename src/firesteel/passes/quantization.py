"""Reading the weights of matrix products and embeddings from quantised copies."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from firesteel.ir import scalar
from firesteel.ir.calls import EagerCall, Window
from firesteel.ir.cost import ceil
from firesteel.ir.dtypes import BF16, F32, HALVES, U8, DType
from firesteel.ir.graph import (
    Graph,
    GraphNode,
    Map,
    Precomputed,
    Value,
    constant_values,
    operands_of,
    results_of,
    unused_numbers,
)
from firesteel.ir.index import Formula, Index, axes_of
from firesteel.ir.node import free_in
from firesteel.ir.quantized import GROUP, LINE, PANEL, QUANTIZE, QuantizedWeight
from firesteel.ir.scalar import Scalar

NARROW = 8  # inputs for each output: such a layer, as a router is, has few weights and each counts for much


class _Use(NamedTuple):
    """A read of `value`, whose axis `along` runs over the depth."""

    value: Value
    along: int
    coords: tuple[Index, ...]
    other: Scalar | None  # the other factor of a product; None for an embedding

    @property
    def axes(self) -> list[int]:
        """The matrix, if there are several, the column and the depth."""
        return [*(axis for axis in range(len(self.coords)) if axis != self.along), self.along]


class _Stored(NamedTuple):
    bits: int
    codes: Value
    scales: Value
    balance: Value | None


def quantize_weights(graph: Graph, bits: int) -> Graph:
    """Embeddings, output layers and narrow layers keep 8 bits, since their errors reach the result most directly."""
    constant, numbers = constant_values(graph), unused_numbers(graph)
    uses = {node.result: use for node in graph.nodes if isinstance(node, Map) and (use := _use(node, constant))}
    sensitive = {uses[result].value for result in _last_products(graph, uses)}
    sensitive |= {use.value for use in uses.values() if use.other is None}
    stored: dict[tuple[Value, int], _Stored] = {}
    nodes: list[GraphNode] = []
    recipes = list(graph.recipes)
    for node in graph.nodes:
        if isinstance(node, Map) and (use := uses.get(node.result)):
            if (key := (use.value, use.along)) not in stored:
                columns, depth = _sizes(use)[1:]
                own = 8 if use.value in sensitive or columns * NARROW <= depth else bits
                stored[key], recipe = _quantized(use, own, node.result.origin, numbers)
                nodes += [Precomputed(value) for value in stored[key][1:] if value]
                recipes.append(recipe)
            node = replace(node, body=_body(node, use, stored[key]))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes), recipes=tuple(recipes))


def _use(node: Map, constant: set[Value]) -> _Use | None:
    body = node.body
    if body.op == "dot" and body.dtype == F32 and len(body.bound) == 1:
        options = [(body.args[1 - at], body.bound[0], body.args[at]) for at in (0, 1)]
    elif body.op == "read" and len(body.args) == 3 and isinstance(row := body.args[1], Formula) and row.loads:
        options = [(body, axis, None) for axis in axes_of(node.result.shape)[-1:]]
    else:
        return None
    for operand, depth, other in options:
        read = operand.args[0] if operand.op == "cast" and operand.args[0].dtype in HALVES else operand
        if read.op != "read" or read.args[0] not in constant or read.dtype not in (F32, *HALVES):
            continue
        value, coords = read.args[0], read.args[1:]
        along = [axis for axis, coord in enumerate(coords) if depth in free_in(coord)]
        if len(coords) in (2, 3) and len(along) == 1 and coords[along[0]] is depth:
            use = _Use(value, along[0], coords, other)
            if _sizes(use)[1] >= PANEL and _sizes(use)[2] == depth.extent >= GROUP:
                return use
    return None


def _sizes(use: _Use) -> tuple[int, ...]:
    """The matrices, the columns and the depth."""
    return (1, *(use.value.shape[axis] for axis in use.axes))[-3:]  # type: ignore[return-value]


def _last_products(graph: Graph, uses: dict[Value, _Use]) -> Iterator[Value]:
    """Those from which no other product follows, unless it is the only one."""
    feeding: set[Value] = set()
    for node in reversed(graph.nodes) if len(uses) > 1 else ():
        is_product = isinstance(node, Map) and node.result in uses
        if is_product and not feeding.intersection(results_of(node)):
            yield results_of(node)[0]
        if is_product or feeding.intersection(results_of(node)):
            feeding.update(operands_of(node))


def _quantized(use: _Use, bits: int, origin: str, numbers: Iterator[int]) -> tuple[_Stored, EagerCall]:
    count, columns, depth = shape = _sizes(use)

    def row(dtype: DType, length: int) -> Value:
        return Value(next(numbers), dtype, (length,), (1,), origin)

    groups = count * ceil(columns, PANEL) * ceil(depth, GROUP)
    made = row(U8, groups * bits * LINE), row(BF16, groups * PANEL), row(F32, depth)
    strides = (0, *(use.value.strides[axis] for axis in use.axes))[-3:]
    source = Window(use.value.number, use.value.dtype, shape, strides)
    results = tuple(Window(x.number, x.dtype, x.shape, x.strides, whole=True) for x in made)
    balanced = bits < 8  # it moves error from the weights to the activations, which have 8 bits
    recipe = EagerCall(QUANTIZE, (source, bits, balanced), (), results, origin=origin)
    return _Stored(bits, made[0], made[1], made[2] if balanced else None), recipe


def _body(node: Map, use: _Use, stored: _Stored) -> Scalar:
    (_, columns, depth), (matrix, column, at) = _sizes(use), (0, *(use.coords[axis] for axis in use.axes))[-3:]
    firsts, column = (stored.codes.read([0]), stored.scales.read([0])), matrix * ceil(columns, PANEL) * PANEL + column
    element = QuantizedWeight(*firsts, stored.bits, ceil(depth, GROUP), column, at).element()
    if use.other is None:
        return element.to(node.result.dtype)
    return scalar.dot(use.other * stored.balance.read([at]) if stored.balance else use.other, element, at)
