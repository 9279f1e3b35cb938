"""The graph: a list of nodes in program order, each defining values that never change."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from itertools import count
from typing import TypeAlias

from firesteel.ir.calls import EagerCall, Failure, Window
from firesteel.ir.dtypes import COMPLEX_OF, DType
from firesteel.ir.frozen import distinct, frozen
from firesteel.ir.index import Formula, Index, Shape, axes_of
from firesteel.ir.loop import Loop
from firesteel.ir.node import walk
from firesteel.ir.plan import Grown
from firesteel.ir.quantized import StoredWeight
from firesteel.ir.scalar import Scalar, make


@distinct
class Value:
    """An array. `strides` are eager's; a value that no one outside sees may be stored otherwise."""

    number: int
    dtype: DType
    shape: Shape
    strides: Shape
    origin: str = ""  # the operator and the user's line
    loop: Loop | None = None  # the loop that computes it on each iteration
    paired: bool = False  # whether PyTorch sees complex numbers, whose two parts lie along the last axis

    @property
    def tensor_layout(self) -> tuple[DType, Shape, Shape]:
        """The dtype, shape and strides of the tensor that holds it."""
        if not self.paired:
            return self.dtype, self.shape, self.strides
        return COMPLEX_OF[self.dtype], self.shape[:-1], tuple(stride // 2 for stride in self.strides[:-1])

    def read(self, coords: Sequence[Index]) -> Scalar:
        return make("read", self.dtype, self, *coords)

    def __repr__(self) -> str:
        return f"v{self.number}"


@frozen
class Input:
    """The caller's tensor at `position`. A `weight` seldom changes, so it may be repacked."""

    result: Value
    position: int
    weight: bool
    grown: Grown | None = None  # if so, the value is that buffer, of which the tensor is the beginning


@frozen
class Precomputed:
    """A value that depends on weights alone. Eager PyTorch computes it from `Graph.recipes`."""

    result: Value


@frozen
class Map:
    """Each element is `body`, over `axes_of(result.shape)`."""

    result: Value
    body: Scalar
    innermost: int | None = None  # the axis along which it should be contiguous
    stored: bool = False  # whether to keep it in memory rather than compute it where it is read


@frozen
class Write:
    """`base`, with `body` put at `coords` for each point of `axes_of(shape)`.

    It works in place: no later node reads `base`. Points that meet at one place take effect in
    row-major order, and `combiner` joins each with what is there.
    """

    result: Value
    base: Value
    shape: Shape
    coords: Shape
    body: Scalar
    combiner: str | None = None


@frozen
class Concat:
    result: Value
    axis: int
    pieces: tuple[Value, ...]


@frozen
class Check:
    """The call stops with `failure` unless `holds` is true all over `result.shape`. Nothing reads it."""

    result: Value
    holds: Scalar
    detail: Scalar  # an int64 for the message
    failure: Failure


@frozen
class Call:
    """An operator that PyTorch runs. Each pair in `written` is a value and what it becomes."""

    call: EagerCall
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    written: tuple[tuple[Value, Value], ...]


GraphNode: TypeAlias = Input | Precomputed | Map | Write | Concat | Check | Call


@frozen
class Graph:
    nodes: tuple[GraphNode, ...]
    outputs: tuple[Window, ...]  # each names a value by its number
    recipes: tuple[EagerCall, ...] = ()
    hints: Mapping[Formula, int] = field(default_factory=dict)  # each symbol's value in the example
    stored_weights: tuple[StoredWeight, ...] = ()  # what quantising did with each


def results_of(node: GraphNode) -> tuple[Value, ...]:
    if isinstance(node, Call):
        return node.results + tuple(new for _, new in node.written)
    return (node.result,)


def overwritten_by(node: GraphNode) -> tuple[tuple[Value, Value], ...]:
    """Each value whose memory the node takes over, with the value that then lives there."""
    if isinstance(node, Write):
        return ((node.base, node.result),)
    return node.written if isinstance(node, Call) else ()


def constant_values(graph: Graph) -> set[Value]:
    """The weights, and what is computed from them ahead of the calls."""
    constant = {x.result for x in graph.nodes if isinstance(x, Precomputed) or (isinstance(x, Input) and x.weight)}
    return constant - {old for node in graph.nodes for old, _ in overwritten_by(node)}


def domain_of(node: Map | Write | Check) -> Shape:
    return node.shape if isinstance(node, Write) else node.result.shape


def expressions_of(node: GraphNode) -> tuple[Scalar | Index, ...]:
    if isinstance(node, Map):
        return (node.body,)
    if isinstance(node, Write):
        return (node.body, *node.coords)
    return (node.holds, node.detail) if isinstance(node, Check) else ()


def reads_in(expressions: Sequence[Scalar | Index]) -> list[Scalar]:
    return [node for node in walk(expressions, lambda node: node.loads) if node.op == "read"]


def operands_of(node: GraphNode) -> Iterator[Value]:
    if isinstance(node, Write):
        yield node.base
    elif isinstance(node, Concat):
        yield from node.pieces
    elif isinstance(node, Call):
        yield from node.operands
    for read in reads_in(expressions_of(node)):
        yield read.args[0]


def copy_of(source: Value, result: Value) -> Map:
    return Map(result, source.read(axes_of(source.shape)))


def unused_numbers(graph: Graph) -> Iterator[int]:
    return count(1 + max((value.number for node in graph.nodes for value in results_of(node)), default=0))
