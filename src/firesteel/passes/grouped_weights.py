"""Reading the weights of matrix products and embeddings from copies that are quantised in groups."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from firesteel.ir import scalar
from firesteel.ir.calls import EagerCall, Window
from firesteel.ir.cost import Hints, points
from firesteel.ir.dtypes import BF16, F32, HALVES, U8, DType
from firesteel.ir.graph import (
    Graph,
    GraphNode,
    Input,
    Map,
    Precomputed,
    Value,
    operands_of,
    overwritten_by,
    results_of,
    unused_numbers,
)
from firesteel.ir.index import Formula, Index, axes_of, dense_strides, high, low
from firesteel.ir.node import free_in, substitute
from firesteel.ir.quantized import GROUP, PANEL, QUANTIZE, Matrices, QuantizedWeight, StoredWeight, depth_last
from firesteel.ir.scalar import Scalar
from firesteel.passes.weight_names import summary_of

NARROW = 8  # inputs for each output: such a layer, as a router is, has few weights and each counts for much
VOCABULARY = 1 << 13  # outputs
MOST_WASTE = 4  # columns that a product may compute for each one that is wanted


class _Use(NamedTuple):
    """A read of `value`, whose axis `along` runs over the depth."""

    value: Value
    along: int
    coords: tuple[Index, ...]  # the matrix, the column and the depth
    other: Scalar | None  # the other factor of a product; None for a lookup of rows

    @property
    def sizes(self) -> Matrices:
        return Matrices.of(self.value.shape, self.along)


class _Stored(NamedTuple):
    bits: int
    codes: Value
    scales: Value
    balance: Value | None

    @property
    def values(self) -> list[Value]:
        return [self.codes, self.scales, *[self.balance] * (self.balance is not None)]  # type: ignore[list-item]


def read_in_groups(
    graph: Graph, bits: int, weights: Mapping[Value, str], names: Sequence[str]
) -> tuple[Graph, list[StoredWeight]]:
    """Embeddings, output layers and narrow layers keep 8 bits, since their errors reach the result most directly.

    `weights` are those that may be quantised, with their names. `names` has one for each input.
    """
    stored = dict(_already_stored(graph))
    given = {value for value, _ in stored}
    positions = {x.result: x.position for x in graph.nodes if isinstance(x, Input)}
    weights = {**weights} | {value: names[positions[made.codes]] for (value, _), made in stored.items()}
    uses = _uses(graph, weights)
    uses = {at: use for at, use in uses.items() if use.value not in given or (use.value, use.along) in stored}
    sensitive = {uses[result].value for result in _last_products(graph, uses)}
    sensitive |= {use.value for use in uses.values() if use.other is None}
    nodes: list[GraphNode] = []
    recipes, numbers = list(graph.recipes), unused_numbers(graph)
    for node in graph.nodes:
        if not isinstance(node, Map) or (use := uses.get(node.result)) is None:
            nodes.append(node)
            continue
        if (key := (use.value, use.along)) not in stored:
            own = 8 if use.value in sensitive or use.sizes.columns * NARROW <= use.sizes.depth else bits
            stored[key], recipe = _quantized(use, own, weights[use.value], numbers)
            nodes += map(Precomputed, stored[key].values)
            recipes.append(recipe)
        nodes += _rewritten(node, use, stored[key], numbers)
    summary = [summary_of(value, weights[value], made.bits, made.values) for (value, _), made in stored.items()]
    return replace(graph, nodes=tuple(nodes), recipes=tuple(recipes)), summary


def predicts_tokens(graph: Graph, weights: Mapping[Value, str]) -> bool:
    """Whether it ends in a product that is wider than its input, as one over a vocabulary is, after an embedding."""
    uses = _uses(graph, {**weights} | {value: "" for (value, _), _ in _already_stored(graph)})
    is_wide = any(uses[x].sizes.columns > uses[x].sizes.depth for x in _last_products(graph, uses))
    return is_wide and any(use.other is None or use.sizes.columns >= VOCABULARY for use in uses.values())


def _already_stored(graph: Graph) -> Iterator[tuple[tuple[Value, int], _Stored]]:
    """The weights of a saved program, which `ops/quantized.py` defines from their codes."""
    for node in graph.nodes:
        if isinstance(node, Map) and len(node.result.shape) in (2, 3):
            body = node.body.args[0] if node.body.op == "cast" else node.body
            element, *factors = sorted(body.args if body.op == "mul" else [body], key=lambda x: x.op != "dequantized")
            if element.op == "dequantized":
                weight = QuantizedWeight(*element.args)
                codes, scales, balance, *_ = *(x.args[0] for x in (weight.codes, weight.scales, *factors)), None
                along = axes_of(node.result.shape).index(weight.position)
                yield (node.result, along), _Stored(weight.bits, codes, scales, balance)  # type: ignore[arg-type]


def _uses(graph: Graph, weights: Mapping[Value, str]) -> dict[Value, _Use]:
    """By the result of the map that makes each."""
    changing = {old for node in graph.nodes for old, _ in overwritten_by(node)}
    picks: dict[Value, Map] = {}  # matrices that are picked from a stack, as a mixture's experts are
    uses: dict[Value, _Use] = {}

    def source(operand: Scalar) -> Scalar:
        read = operand.args[0] if operand.op == "cast" and operand.args[0].dtype in HALVES else operand
        if read.op == "read" and (pick := picks.get(read.args[0])):
            axes = zip(axes_of(pick.result.shape), read.args[1:], strict=True)
            return substitute(pick.body, {axis: at for axis, at in axes if isinstance(axis, Formula)})
        return read

    for node in (node for node in graph.nodes if isinstance(node, Map)):
        body, options = node.body, []
        if body.op == "dot" and body.dtype == F32 and len(body.bound) == 1:
            options = [_use(source(body.args[1 - at]), weights, body.bound[0], body.args[at]) for at in (0, 1)]
        elif body.op == "read" and body.args[0] in weights and len(body.args) > 2 and _is_looked_up(body.args[1]):
            if len(body.args) == 3:
                options = [_use(body, weights, axis, None) for axis in axes_of(node.result.shape)[-1:]]
            elif node.result.loop is None and changing.isdisjoint([node.result, *operands_of(node)]):
                picks[node.result] = node
        if use := next((use for use in options if use and _is_fast(use, graph.hints)), None):
            uses[node.result] = use
    # Any other table, such as one of masks or of angles, may need its exact values.
    learnt = {use.value for at, use in uses.items() if use.other is not None or at.origin.startswith("aten.embedding")}
    return {at: use for at, use in uses.items() if use.value in learnt}


def _is_looked_up(coord: Index) -> bool:
    return isinstance(coord, Formula) and bool(coord.loads)


def _use(read: Scalar, weights: Mapping[Value, str], depth: Index, other: Scalar | None) -> _Use | None:
    if read.op != "read" or read.args[0] not in weights or read.dtype not in (F32, *HALVES):
        return None
    value, coords = read.args[0], read.args[1:]
    along = [axis for axis, coord in enumerate(coords) if depth in free_in(coord)]
    if len(coords) not in (2, 3) or len(along) != 1 or coords[along[0]] is not depth:
        return None
    use = _Use(value, along[0], depth_last(coords, along[0], 0), other)
    return use if use.sizes.columns >= PANEL and use.sizes.depth == depth.extent >= GROUP else None  # type: ignore[union-attr]


def _is_fast(use: _Use, hints: Hints) -> bool:
    """Whether the integer kernels can take it. Any other product would rotate each weight back, one by one."""
    if use.other is None or _runs_through_panels(use):
        return True
    matrix, column, _ = use.coords
    axes = free_in(column)
    if not axes or axes & (use.other.free | free_in(matrix)) or _is_looked_up(column):
        return False
    return len(_covering(use)) <= MOST_WASTE * points(axes, hints)


def _runs_through_panels(use: _Use) -> bool:
    assert use.other is not None
    matrix, column, _ = use.coords
    own = free_in(column) - use.other.free - free_in(matrix)
    return any(axis not in free_in(column - axis) and (column - axis) % PANEL == 0 for axis in own)


def _covering(use: _Use) -> range:
    """The columns from the start of a panel that include all those of a use."""
    column = use.coords[1]
    return range(int(max(low(column), 0)) // PANEL * PANEL, int(min(high(column) + 1, use.sizes.columns)))


def _last_products(graph: Graph, uses: dict[Value, _Use]) -> Iterator[Value]:
    """Those from which no other product follows, unless it is the only one."""
    feeding: set[Value] = set()
    for node in reversed(graph.nodes) if len(uses) > 1 else ():
        is_product = isinstance(node, Map) and node.result in uses
        if is_product and not feeding.intersection(results_of(node)):
            yield results_of(node)[0]
        if is_product or feeding.intersection(results_of(node)):
            feeding.update(operands_of(node))


def _quantized(use: _Use, bits: int, name: str, numbers: Iterator[int]) -> tuple[_Stored, EagerCall]:
    def row(dtype: DType, length: int) -> Value:
        return Value(next(numbers), dtype, (length,), (1,), name)

    codes, scales = use.sizes.lengths(bits)
    made = row(U8, codes), row(BF16, scales), row(F32, use.sizes.depth)
    source = Window(use.value.number, use.value.dtype, tuple(use.sizes), depth_last(use.value.strides, use.along, 0))
    results = tuple(Window(x.number, x.dtype, x.shape, x.strides, whole=True) for x in made)
    balanced = bits < 8  # it moves error from the weights to the activations, which have 8 bits
    recipe = EagerCall(QUANTIZE, (source, bits, balanced), (), results, origin=name)
    return _Stored(bits, made[0], made[1], made[2] if balanced else None), recipe


def _rewritten(node: Map, use: _Use, stored: _Stored, numbers: Iterator[int]) -> list[Map]:
    matrix, column, at = use.coords

    def element(matrix: Index, column: Index) -> Scalar:
        return use.sizes.element(stored.codes.read([0]), stored.scales.read([0]), stored.bits, (matrix, column, at))

    def balanced(x: Scalar) -> Scalar:
        return x * stored.balance.read([at]) if stored.balance else x

    if use.other is None:
        return [replace(node, body=balanced(element(matrix, column)).to(node.result.dtype))]
    if _runs_through_panels(use):
        return [replace(node, body=scalar.dot(balanced(use.other), element(matrix, column), at))]
    # Compute whole panels, and pick the columns from those.
    columns, axes = _covering(use), axes_of(node.result.shape)
    kept = [axis for axis in axes if isinstance(axis, Formula) and axis not in free_in(column)]
    shape = (*(axis.extent for axis in kept), len(columns))
    *moved, own = axes_of(shape)
    renamed = dict(zip(kept, moved, strict=True))
    left = balanced(substitute(use.other, renamed))
    product = scalar.dot(left, element(substitute(matrix, renamed), own + columns.start), at)
    wider = replace(node.result, number=next(numbers), shape=shape, strides=dense_strides(shape))
    return [Map(wider, product, stored=True), replace(node, body=wider.read([*kept, column - columns.start]))]
