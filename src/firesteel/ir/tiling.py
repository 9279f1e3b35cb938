"""The roles of a kernel's axes and operands, as the algorithms of every backend see them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from firesteel.ir.cost import Hints, guess
from firesteel.ir.dtypes import BF16, F16, FLOATS, U8, DType
from firesteel.ir.index import Formula, Index, product, stride_along, terms
from firesteel.ir.kernel import Kernel, Packing
from firesteel.ir.node import free_in, substitute, walk
from firesteel.ir.scalar import BINDERS, Scalar, guard


class Contraction(NamedTuple):
    """For each point of `batch`, a matrix product: `left` spans the rows and `right` the column."""

    node: Scalar
    left: Scalar
    right: Scalar
    batch: tuple[Formula, ...]
    rows: tuple[Formula, ...]
    column: Formula
    depth: tuple[Formula, ...]

    @property
    def row_count(self) -> Index:
        return product(axis.extent for axis in self.rows)

    @property
    def depth_count(self) -> Index:
        return product(axis.extent for axis in self.depth)


class AttentionParts(NamedTuple):
    node: Scalar
    product: Scalar  # the dot of a query and a key
    queries: Scalar
    keys: Scalar
    batch: tuple[Formula, ...]
    query: Formula
    feature: Formula


def contraction_of(kernel: Kernel, vector_axis: int) -> Contraction:
    node, column = kernel.anchor, kernel.axes[vector_axis]
    assert node is not None
    left, right = node.args[:2] if column in node.args[1].free else node.args[1::-1]
    rows = tuple(axis for axis in kernel.axes if axis not in right.free)
    batch = tuple(axis for axis in kernel.axes if axis in right.free and axis is not column)
    return Contraction(node, left, right, batch, rows, column, node.bound)


def attention_of(kernel: Kernel) -> AttentionParts | None:
    """None if the kernel has no axis of queries or of features to tile."""
    node = kernel.anchor
    assert node is not None
    score, value, count, _, key = node.args
    products = [part for part in walk([score]) if part.op == "dot"]
    if len(products) != 1 or len(products[0].bound) != 1:
        return None
    queries, keys = sorted(products[0].args[:2], key=lambda operand: key in operand.free)
    asking = [axis for axis in kernel.axes if axis in queries.free and axis not in keys.free | value.free]
    features = [axis for axis in kernel.axes if axis in value.free and axis not in score.free | free_in(count)]
    if key in queries.free or not asking or not features:
        return None
    query = max(asking, key=lambda axis: (axis in free_in(count), axis.high))
    if not all(isinstance(axis.extent, int) for axis in (features[-1], *products[0].bound)):
        return None
    batch = tuple(axis for axis in kernel.axes if axis is not query and axis is not features[-1])
    return AttentionParts(node, products[0], queries, keys, batch, query, features[-1])


def column_axis(kernel: Kernel, hints: Hints) -> int | None:
    """An axis that only one operand has: a weight's if there is one, and else the innermost.

    With a short sum, it matters more that the results are stored as whole vectors.
    """
    assert kernel.anchor is not None
    a, b = kernel.anchor.args[:2]
    options = [at for at, axis in enumerate(kernel.axes) if (axis in a.free) != (axis in b.free)]

    def merit(at: int) -> tuple[bool, bool, int]:
        wide = guess(kernel.axes[at].extent, hints) >= 8
        dot = contraction_of(kernel, at)
        is_long = guess(dot.depth_count, hints) >= 8 or dot.node.dtype not in FLOATS
        return wide, is_long and weight_load(kernel, dot) is not None, at

    return max(options, key=merit, default=None)


def weight_load(kernel: Kernel, dot: Contraction) -> Scalar | None:
    """The load of the right operand, if it is of a weight that can be repacked."""
    load = dot.right
    for wrapper in ("tf32", "cast"):
        load = load.args[0] if load.op == wrapper else load
    if load.op != "load" or load.args[0] not in kernel.weights or load.symbolic:
        return None
    strides = [stride_along(load.args[1], axis) for axis in (*dot.batch, *dot.depth, dot.column)]
    if not all(isinstance(stride, int) and stride for stride in strides) or strides[-1] < 0:  # type: ignore[operator]
        return None
    others = [node for node in walk(kernel.expressions) if node.op == "load" and node.args[0] == load.args[0]]
    return load if len(others) == 1 else None


def is_3x3(conv: Contraction) -> bool:
    """Whether this is a convolution with a 3x3 filter at stride 1, whose last two rows are the image's axes."""
    if len(conv.depth) != 3 or len(conv.rows) < 2 or (conv.depth[0].extent, conv.depth[1].extent) != (3, 3):
        return False
    (down, across, _), (y, x) = conv.depth, conv.rows[-2:]
    return substitute(conv.left, {down: 0, across: 0, y: y + down, x: x + across}) is conv.left


def is_paired(kernel: Kernel, dot: Contraction) -> bool:
    """Whether steps 2n and 2n + 1 of the sum read a pair of one of `kernel.paired`."""
    if (load := weight_load(kernel, dot)) is None or load.args[0] not in kernel.paired:
        return False
    strides, offset = terms(load.args[1] - dot.depth[-1])
    return dot.depth[-1] not in strides and all(x % 2 == 0 for x in (offset, *strides.values()))


def stored_right(dot: Contraction) -> Scalar:
    """The right operand before it is converted."""
    return dot.right.args[0] if dot.right.op == "cast" else dot.right


def before_widening(operand: Scalar, dtype: DType) -> Scalar | None:
    """The value of `dtype` that `operand` was widened from, or None."""
    if operand.op == "guard" and operand.otherwise.op == "const":
        inner, number = before_widening(operand.args[1], dtype), operand.otherwise.value
        fits = number == 0 or (dtype == U8 and number in range(256))
        return guard(operand.args[0], inner, number) if inner is not None and fits else None
    return operand.args[0] if operand.op == "cast" and operand.args[0].dtype == dtype else None


def allows_tf32(dot: Scalar) -> bool:
    return any(operand.op == "tf32" for operand in dot.args[:2])


def uses_tf32(kernel: Kernel) -> bool:
    return any(node.op == "tf32" for node in walk(kernel.expressions))


def narrowest(*operands: Scalar) -> Sequence[Scalar]:
    """The factors of a product as they go into tensor cores: in 16 bits, if all are widened from one such type."""
    operands = tuple(operand.args[0] if operand.op == "tf32" else operand for operand in operands)
    for dtype in (F16, BF16):
        halves = [half for operand in operands if (half := before_widening(operand, dtype)) is not None]
        if len(halves) == len(operands):
            return halves
    return operands


def weight_packing(kernel: Kernel, dot: Contraction, **form: Any) -> dict[int, Packing]:
    """The packing of the right operand's buffer. `form` has the fields that the algorithm decides."""
    load = weight_load(kernel, dot)
    assert load is not None
    (buffer, address), axes = load.args, (*dot.batch, *dot.depth, dot.column)
    strides, offset = terms(address)
    shape, steps = tuple(int(axis.high) + 1 for axis in axes), tuple(strides[axis] for axis in axes)
    form.setdefault("dtype", load.dtype)
    return {buffer: Packing(shape, steps, offset, len(dot.batch), **form)}


def reductions_in(kernel: Kernel) -> list[Scalar]:
    return [node for node in walk(kernel.expressions) if node.op == "reduce"]


def crossing_loads(kernel: Kernel) -> tuple[Formula | None, list[Scalar]]:
    """The loads that jump along the innermost axis and are contiguous along one other, and that axis."""
    nodes = walk(kernel.expressions, lambda node: isinstance(node, Scalar) and node.op not in ("guard", *BINDERS))
    loads_by_axis: dict[Formula, list[Scalar]] = {}
    for node in nodes:
        if (
            node.op == "load"
            and kernel.axes
            and stride_along(node.args[1], kernel.axes[-1]) not in (None, 0, 1, -1, 2, 3, 4)
        ):
            for axis in kernel.axes[:-1]:
                if stride_along(node.args[1], axis) == 1:
                    loads_by_axis.setdefault(axis, []).append(node)
    return max(loads_by_axis.items(), key=lambda item: len(item[1]), default=(None, []))


def loop_order(kernel: Kernel) -> tuple[Formula, ...]:
    """The axes, with the one that a scan or a sort runs along moved innermost."""
    along = running_axis(kernel)
    return kernel.axes if along is None else (*(axis for axis in kernel.axes if axis is not along), along)


def running_axis(kernel: Kernel) -> Formula | None:
    anchor = kernel.anchor
    position = anchor.position if anchor is not None and anchor.op in ("scan", "sort") else None
    return position if position in kernel.axes and position not in anchor.args[1].free else None  # type: ignore[union-attr]
