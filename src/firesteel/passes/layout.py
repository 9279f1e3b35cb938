"""Choosing the strides of each value.

A value that the caller or PyTorch sees keeps eager's strides. Any other follows its operator's preference
or its main operand, so that one convolution's result stays channels-last up to the next one.
"""

from collections.abc import Sequence

from firesteel.ir.cost import Hints, guess, volume
from firesteel.ir.graph import Call, Concat, Graph, Map, Value, overwritten_by, reads_in, results_of
from firesteel.ir.index import Formula, Shape, axes_of, dense_strides, stride_along
from firesteel.ir.node import free_in
from firesteel.ir.scalar import ANCHORS, Scalar

Order = tuple[int, ...]  # axes, from the outermost in


def visible_values(graph: Graph) -> set[Value]:
    """The values whose memory is a tensor's: outputs, PyTorch's operands, and what is overwritten into them."""
    returned = {window.source for window in graph.outputs}
    visible: set[Value] = set()
    for node in reversed(graph.nodes):
        visible.update(value for value in results_of(node) if value.number in returned)
        if isinstance(node, Call):
            visible.update(node.operands)
        visible.update(old for old, new in overwritten_by(node) if new in visible or isinstance(node, Call))
    return visible


def order_of(shape: Shape, strides: Shape, hints: Hints) -> Order:
    """The axes that are longer than 1, by falling stride."""
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    return tuple(sorted(axes, key=lambda axis: -guess(strides[axis], hints)))


def choose_layouts(graph: Graph, visible: set[Value]) -> dict[Value, Shape]:
    strides: dict[Value, Shape] = {}
    wished: set[Value] = set()  # values whose layout derives from an operator's preference
    for node in graph.nodes:
        for value in results_of(node):
            strides[value] = value.strides
        for old, new in overwritten_by(node):
            strides[new] = strides[old]
        if not isinstance(node, (Map, Concat)) or node.result in visible:
            continue
        value = node.result
        order = order_of(value.shape, value.strides, graph.hints)
        if isinstance(node, Concat):
            piece = max(node.pieces, key=lambda piece: (piece in wished, volume(piece.shape, graph.hints)))
            order = _inherited(piece.read(axes_of(piece.shape)), piece.shape, order, strides, graph.hints)
            wished.update([value] * (piece in wished))
        elif node.innermost is not None:
            order = _with_innermost(node.innermost, len(value.shape))
            wished.add(value)
        elif len(order) > 1 and node.body.op not in ANCHORS and (reads := reads_in([node.body])):
            axes = frozenset(axes_of(value.shape))
            read = max(reads, key=lambda read: (len(read.free & axes), read.args[0] in wished))
            order = _inherited(read, value.shape, order, strides, graph.hints)
            wished.update([value] * (read.args[0] in wished))
        rest = [axis for axis in range(len(value.shape)) if axis not in order]
        strides[value] = dense_strides(value.shape, [*rest, *order])
    return strides


def _with_innermost(axis: int, rank: int) -> Order:
    """Channels last: the batch, the axes after `axis`, and then those up to it."""
    first = min(axis, 1)
    return (*range(first), *range(axis + 1, rank), *range(first, axis + 1))


def _inherited(read: Scalar, shape: Shape, eager: Order, strides: dict[Value, Shape], hints: Hints) -> Order:
    """The order in which `read` walks through memory, unless eager's has the same innermost axis."""
    axes = axes_of(shape)
    steps = {axis: _step(read, axes[axis], strides[read.args[0]], hints) for axis in eager}
    moving = iter(sorted((axis for axis in eager if steps[axis]), key=lambda axis: -steps[axis]))
    order = tuple(next(moving) if steps[axis] else axis for axis in eager)
    return eager if order[-1:] == eager[-1:] else order


def _step(read: Scalar, variable: Formula | int, strides: Sequence[Formula | int], hints: Hints) -> int:
    steps = []
    for coord, stride in zip(read.args[1:], strides, strict=True):
        if variable in free_in(coord):
            along = stride_along(coord, variable)
            steps.append(abs(guess(stride, hints) * (1 if along is None else guess(along, hints))))
    return min(steps, default=0)
