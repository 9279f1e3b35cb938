"""Running products and convolutions on 8-bit integers.

A weight gets one scale for each output. Activations become unsigned codes, in a map that fusion joins to whatever
makes them. Their scale is found at run time, for each row, unless calibration has fixed one for each channel. Sums are
exact, and the scales and the correction for the codes' zero fall into the epilogue.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from firesteel.ir import scalar
from firesteel.ir.calls import EagerCall, Named, Window
from firesteel.ir.cost import ceil, points
from firesteel.ir.dtypes import F32, FLOATS, HALVES, I8, I32, U8, DType
from firesteel.ir.graph import (
    Concat,
    Graph,
    GraphNode,
    Map,
    Precomputed,
    Value,
    constant_values,
    overwritten_by,
    reads_in,
    unused_numbers,
)
from firesteel.ir.index import (
    Formula,
    Index,
    Shape,
    axes_in,
    axes_of,
    ceildiv,
    dense_strides,
    offset_of,
    stride_along,
    terms,
    var,
)
from firesteel.ir.node import free_in, rewrite, substitute
from firesteel.ir.quantized import QUANTIZE_COLUMNS, STEP, VECTOR, StoredWeight
from firesteel.ir.scalar import TRUE, Scalar
from firesteel.passes.weight_names import summary_of

FEWEST_TERMS, MOST_TERMS = 16, 1 << 16  # of a sum; more could overflow 32 bits
FEWEST_COLUMNS = 8
SMALLEST_TABLE = 1 << 10  # elements
# A channel that outgrows its examples is clipped if scales are fixed, so those leave room to spare.
HEADROOM = 1.25
FAINTEST, FAINTEST_FIXED = 1 / 64, 1 / 4  # a channel's step, over the largest one's
_WHOLE = 1.5 * 2**23  # a small number that is added to this is rounded, and lies in the low bits of the sum
_SMALLEST = 1e-35


class Layer(NamedTuple):
    name: str  # of its weight
    ranges: tuple[float, ...] | None  # the largest size that each input channel has had


# For a node, its weight and the offset of the part that it reads. None leaves the node as it is.
LayerOf = Callable[[Map, Value, int], Layer | None]


class _Product(NamedTuple):
    """The sum over `depth` of `source`, or zero unless `inside` holds, times `weight`."""

    source: Scalar
    inside: Scalar
    weight: Scalar
    columns: tuple[Formula, ...]  # the axes that the weight depends on
    depth: tuple[Formula, ...]


class _Codes(NamedTuple):
    """A value is `(codes - zero) * steps[channel] * scales[row]`."""

    codes: Value
    zero: int
    steps: Value | None
    scales: Value | None
    row_axes: tuple[int, ...]


def multiply_as_integers(graph: Graph, layer_of: LayerOf) -> tuple[Graph, list[StoredWeight]]:
    rewriter = _Rewriter(graph, layer_of)
    for node in graph.nodes:
        rewriter.add(node)
    summary = [summary_of(weight, name, 8, parts) for (weight, name), parts in rewriter.stored.items()]
    return replace(graph, nodes=tuple(rewriter.nodes), recipes=tuple(rewriter.recipes)), summary


def is_convolution(node: Map) -> bool:
    return "conv" in node.result.origin.partition(" ")[0]


def _unwidened(x: Scalar) -> Scalar:
    return x.args[0] if x.op == "cast" and x.args[0].dtype in HALVES else x


def _centred(made: _Codes, coords: Shape) -> Scalar:
    whole = made.codes.read(coords).to(I32)
    return (whole - made.zero if made.zero else whole).to(F32)


def _address(read: Scalar) -> Index:
    return offset_of(read.args[1:], read.args[0].strides)


def _product_in(node: Map, constant: set[Value]) -> _Product | None:
    """A dot, or the sum of a depthwise convolution."""
    body = node.body
    is_depthwise = body.op == "reduce" and body.args[0] == "add" and body.args[1].op == "mul" and is_convolution(node)
    if not (body.op == "dot" or is_depthwise) or body.dtype != F32:
        return None
    depth, factors = body.bound, body.args[1].args if is_depthwise else body.args[:2]
    for source, weight in (factors, factors[::-1]):
        is_padded = source.op == "guard" and source.otherwise is scalar.const(0, F32)
        inside, source = source.args[:2] if is_padded else (TRUE, source)
        source, weight = _unwidened(source), _unwidened(weight)
        if not (source.op == weight.op == "read" and weight.args[0] in constant and source.args[0] not in constant):
            continue
        columns = axes_in(node.result.shape, weight.free)
        strides = [stride_along(_address(weight), x) for x in (*columns, *depth)]
        if weight.symbolic or not all(isinstance(x, int) and x > 0 for x in strides) or depth[-1] not in source.free:
            continue
        is_large = FEWEST_TERMS <= points(depth, {}) <= MOST_TERMS
        if is_depthwise or (is_large and points(set(columns) - source.free, {}) >= FEWEST_COLUMNS):
            return _Product(source, inside, weight, columns, depth)
    return None


def _is_lookup(node: Map, constant: set[Value]) -> bool:
    """Whether it is a large embedding. Any other table, such as one of masks, may need its exact values."""
    body = node.body
    if not node.result.origin.startswith("aten.embedding"):
        return False
    if body.op != "read" or len(body.args) != 3 or body.args[0] not in constant or body.dtype not in (F32, *HALVES):
        return False
    table, row, at = body.args
    is_whole = isinstance(at, Formula) and at.op == "var" and at.extent == table.shape[1]
    return is_whole and isinstance(row, Formula) and row.loads and table.shape[0] * table.shape[1] >= SMALLEST_TABLE


class _Rewriter:
    def __init__(self, graph: Graph, layer_of: LayerOf) -> None:
        self.layer_of = layer_of
        self.stored: dict[tuple[Value, str], dict[Value, None]] = {}  # for each weight, what is made of it
        self.constant, self.numbers = constant_values(graph), unused_numbers(graph)
        self.nodes: list[GraphNode] = []
        self.recipes = list(graph.recipes)
        self.positive: set[Value] = set()  # known to hold no negative number
        self.changing = {old for node in graph.nodes for old, _ in overwritten_by(node)}  # as between a loop's turns
        self.known: dict[Any, Any] = {}  # what several products share
        self.fixed: dict[Value, tuple[_Codes, int]] = {}  # the values whose codes have fixed steps, by channel axis
        self.like: Value  # the result that is being replaced

    def add(self, node: GraphNode) -> None:
        if isinstance(node, Map):
            self.like, product = node.result, _product_in(node, self.constant)
            if product and (layer := self.layer_of(node, product.weight.args[0], terms(_address(product.weight))[1])):
                node = (self.integer_form if node.body.op == "dot" else self.depthwise_form)(node, product, layer)
            elif _is_lookup(node, self.constant) and (layer := self.layer_of(node, node.body.args[0], 0)):
                node = self.lookup_form(node, layer)
            elif node.body.op != "dot" and not node.result.loop:
                node = replace(node, body=self.reading_codes(node.body))
            self.note_sign(node.result, self.is_positive(node.body))
        elif isinstance(node, Concat):
            self.note_sign(node.result, self.positive.issuperset(node.pieces))
        self.nodes.append(node)

    def note_sign(self, value: Value, is_positive: bool) -> None:
        if is_positive and value not in self.changing:
            self.positive.add(value)

    def is_positive(self, x: Scalar) -> bool:
        if x.dtype not in FLOATS:  # an integer may wrap round
            return x.dtype == U8
        if x.op == "read":
            return x.args[0] in self.positive
        if x.op == "const":
            return x.value >= 0
        if x.op == "where" and x.args[0].op == "lt" and x.args[0].args == (x.args[2], x.args[1]):  # a lower bound
            return self.is_positive(x.args[1]) or self.is_positive(x.args[2])
        if x.op == "reduce" and x.args[0] == "max" and x.args[1].op == "guard":  # a window holds more than padding
            return self.is_positive(x.args[1].args[1])
        if x.op in ("cast", "where", "guard", "min", "max", "add", "mul", "div", "reduce"):
            operands = x.args[1:2] if x.op == "reduce" else x.args[x.op in ("where", "guard") :]
            return (any if x.op == "max" else all)(map(self.is_positive, operands))
        return x.op in ("abs", "sigmoid", "exp")

    def reading_codes(self, body: Scalar) -> Scalar:
        """A residual connection takes its value from the codes, so that no float copy is stored."""
        done = {}
        for read in reads_in([body]) if self.fixed and body.op in ("add", "cast") else ():
            if read.args[0] in self.fixed and read.args[1:] == axes_of(self.like.shape):
                made, channel = self.fixed[read.args[0]]
                assert made.steps is not None
                value = _centred(made, read.args[1:]) * made.steps.read([read.args[1 + channel]])
                done[read] = value.to(read.dtype)
        return rewrite(body, done, lambda node: node.loads) if done else body

    # New values

    def value(self, dtype: DType, shape: Shape) -> Value:
        return replace(self.like, number=next(self.numbers), dtype=dtype, shape=shape, strides=dense_strides(shape))

    def computed(self, shape: Shape, body: Scalar, innermost: int | None = None, stored: bool = False) -> Value:
        self.nodes.append(Map(result := self.value(body.dtype, shape), body, innermost, stored=stored))
        return result

    def prepared(
        self, operator: str, args: tuple[Any, ...], *forms: tuple[DType, Shape], origin: str = ""
    ) -> list[Value]:
        if (operator, args) not in self.known:
            made = self.known[operator, args] = [replace(self.value(*form), loop=None) for form in forms]
            results = tuple(Window(x.number, x.dtype, x.shape, x.strides, whole=True) for x in made)
            self.recipes.append(EagerCall(operator, args, (), results, origin=origin))
            self.nodes += map(Precomputed, made)
        return self.known[operator, args]

    def vector(self, numbers: tuple[float, ...]) -> Value:
        return self.prepared(VECTOR, (numbers,), (F32, (len(numbers),)))[0]

    # Products

    def integer_form(self, node: Map, product: _Product, layer: Layer) -> Map:
        """The node as an epilogue, after the maps that it needs."""
        source, inside, _, columns, depth = product
        (*taps, last), ranges = depth, layer.ranges
        channels = [axis for axis, coord in enumerate(source.args[1:]) if last in free_in(coord)]
        is_image = is_convolution(node) and len(channels) == 1 and stride_along(source.args[1 + channels[0]], last) == 1
        if not is_image:
            if inside is not TRUE:
                return node
            source = self.as_rows(source, depth)
            channels = [len(source.args) - 2]
        value, coords, channel = source.args[0], source.args[1:], channels[0]
        wider = var(str(last), padded := ceil(int(last.high) + 1, STEP) * STEP)
        if wider is not last and coords[channel] is not last:
            return node
        is_linear = all(stride_along(coords[channel], x) is not None for x in (*columns, *depth))
        if ranges is not None and not (len(ranges) == value.shape[channel] and is_linear):
            ranges = None
        row_axes = tuple(axis for axis, coord in enumerate(coords) if free_in(coord).isdisjoint(depth))
        width = padded if wider is not last else value.shape[channel]
        is_fixed = is_image and ranges is not None
        made = self.codes_of(value, channel, width, None if is_fixed else row_axes, ranges)

        codes, scales, offsets = self.weights_of(product, layer, made, coords[channel])
        left = scalar.guard(inside, made.codes.read([substitute(x, {last: wider}) for x in coords]).to(I32), made.zero)
        total = scalar.dot(left, codes.read((*columns, *taps, wider)).to(I32), *taps, wider)
        whole = self.computed(node.result.shape, total, node.innermost).read(axes_of(node.result.shape))
        result = (whole + offsets.read(columns) if made.zero else whole).to(F32) * scales.read(columns)
        if made.scales:
            result = result * made.scales.read([coords[axis] for axis in made.row_axes])
        return replace(node, body=result)

    def depthwise_form(self, node: Map, product: _Product, layer: Layer) -> Map:
        """Only with fixed scales: finding them would take longer than the sum. Floats add such integers exactly."""
        source, inside, _, columns, depth = product
        value, coords, ranges = source.args[0], source.args[1:], layer.ranges
        if ranges is None or len(columns) != 1 or columns[0] not in coords or len(ranges) != columns[0].extent:
            return node
        made = self.codes_of(value, coords.index(columns[0]), len(ranges), None, ranges)
        codes, scales, _ = self.weights_of(product, layer, made, columns[0])
        shape = tuple(x.extent for x in (*depth, *columns))
        moved = Window(codes.number, I8, shape, (*codes.strides[1:], codes.strides[0]))
        (taps,) = self.prepared("aten.to.dtype", (moved, Named("dtype", F32)), (F32, shape))
        left = scalar.guard(inside, _centred(made, coords), 0)
        total = scalar.reduce("add", left * taps.read((*depth, *columns)), *depth)
        whole = self.computed(node.result.shape, total, node.innermost).read(axes_of(node.result.shape))
        return replace(node, body=whole * scales.read(columns))

    def lookup_form(self, node: Map, layer: Layer) -> Map:
        table, row, at = node.body.args
        codes, scales, _ = self.quantized(table, layer, Window(table.number, table.dtype, table.shape, table.strides))
        return replace(node, body=(codes.read((row, at)).to(F32) * scales.read([row])).to(node.result.dtype))

    def weights_of(self, product: _Product, layer: Layer, made: _Codes, channel: Index) -> list[Value]:
        """The codes, scales and offsets, with the steps of `made` multiplied in."""
        variables = (*product.columns, *product.depth)

        def window(value: Value, address: Index) -> Window:
            strides: Any = tuple(stride_along(address, x) for x in variables)
            return Window(value.number, value.dtype, tuple(x.extent for x in variables), strides, terms(address)[1])

        weight, factors = product.weight.args[0], window(made.steps, channel) if made.steps else None
        part = window(weight, _address(product.weight))
        return self.quantized(weight, layer, part, factors, len(product.depth), made.zero)

    def quantized(
        self,
        weight: Value,
        layer: Layer,
        part: Window,
        factors: Window | None = None,
        depth_axes: int = 1,
        zero: int = 0,
    ) -> list[Value]:
        (*others, last), kept = part.shape, part.shape[:-depth_axes]
        forms = (I8, (*others, ceildiv(last, STEP) * STEP)), (F32, kept), (I32, kept)
        made = self.prepared(QUANTIZE_COLUMNS, (part, factors, depth_axes, zero), *forms, origin=layer.name)
        self.stored.setdefault((weight, layer.name), {}).update(dict.fromkeys(made[:2]))
        return made

    def as_rows(self, source: Scalar, depth: tuple[Formula, ...]) -> Scalar:
        """The same read, of a value that has just the product's rows and depth."""
        variables = (*axes_in(self.like.shape, source.free), *depth)
        shape = tuple(x.extent for x in variables)
        body = substitute(source, dict(zip(variables, axes_of(shape), strict=True)))
        if (key := (body, self.like.loop)) not in self.known:
            self.known[key] = self.computed(shape, body)
            self.note_sign(self.known[key], self.is_positive(body))
        return self.known[key].read(variables)

    def codes_of(
        self, value: Value, channel: int, width: Index, row_axes: tuple[int, ...] | None,
        ranges: tuple[float, ...] | None,
    ) -> _Codes:  # fmt: skip
        """The channels are padded to `width`. With `ranges`, the root of each one's size moves into the weights.

        With no `row_axes`, the ranges also fix the scale.
        """
        key = value, channel, width, row_axes, ranges, self.like.loop
        if key in self.known:
            return self.known[key]
        zero, shape = 0 if value in self.positive else 128, (*value.shape[:channel], width, *value.shape[channel + 1 :])
        top, axes, steps, inverses = 255 - zero, axes_of(shape), None, None
        if ranges is not None:
            largest = max(*ranges, _SMALLEST)
            step, faintest = (HEADROOM * largest / top, FAINTEST_FIXED) if row_axes is None else (1, FAINTEST)
            sizes = [max((x / largest) ** 0.5, faintest) * step for x in ranges]
            steps, inverses = self.vector(tuple(sizes)), self.vector(tuple(1 / x for x in sizes))

        def element(coords: Shape) -> Scalar:
            x = value.read(coords).to(F32)
            x = x * inverses.read([coords[channel]]) if inverses else x
            return scalar.guard(scalar.inside(coords[channel], value.shape[channel]), x, 0)

        scales = None
        if row_axes is None:
            rounded = scalar.clamp(element(axes), -zero, top) + (_WHOLE + zero)
        else:
            scales = self.row_scales(value.shape, row_axes, element, top)
            inverse = self.computed(scales.shape, 1 / scales.read(axes_of(scales.shape)))
            rounded = scalar.fma(element(axes), inverse.read([axes[axis] for axis in row_axes]), _WHOLE + zero)
        codes = self.computed(shape, scalar.bitcast(rounded, I32).to(U8), channel, stored=True)
        made = self.known[key] = _Codes(codes, zero, steps, scales, row_axes or ())
        if row_axes is None and not self.like.loop:
            self.fixed[value] = made, channel
        return made

    def row_scales(
        self, shape: Shape, row_axes: tuple[int, ...], element: Callable[[Shape], Scalar], top: int
    ) -> Value:
        """As integers, the sizes of floats are in order, with NaN above them all."""
        rows = tuple(shape[axis] for axis in row_axes)
        outer: Iterator[Index] = iter(axes_of(rows))
        coords = tuple(next(outer) if axis in row_axes else var(f"r{axis}", size) for axis, size in enumerate(shape))
        inner = [x for axis, x in enumerate(coords) if axis not in row_axes]
        largest = self.computed(rows, scalar.reduce("max", scalar.bitcast(abs(element(coords)), I32), *inner))
        size = scalar.bitcast(largest.read(axes_of(rows)), F32)
        return self.computed(rows, scalar.maximum(size, _SMALLEST) * (1 / top))
