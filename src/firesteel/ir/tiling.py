"""What follows from a kernel and its schedule: the roles of its axes, its tasks and its packed weights."""

from typing import NamedTuple

from firesteel.ir.dtypes import DType
from firesteel.ir.index import Formula, Index, ceildiv, product, stride_along, terms
from firesteel.ir.kernel import GPU_ALGORITHMS, Kernel, Packing, Schedule
from firesteel.ir.node import free_in, substitute, walk
from firesteel.ir.scalar import BINDERS, Scalar, const, guard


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


def is_3x3(conv: Contraction) -> bool:
    """Whether this is a convolution with a 3x3 filter at stride 1, whose last two rows are the image's axes."""
    if len(conv.depth) != 3 or len(conv.rows) < 2 or (conv.depth[0].extent, conv.depth[1].extent) != (3, 3):
        return False
    (down, across, _), (y, x) = conv.depth, conv.rows[-2:]
    return substitute(conv.left, {down: 0, across: 0, y: y + down, x: x + across}) is conv.left


def weight_load(kernel: Kernel, dot: Contraction) -> Scalar | None:
    """The load of the right operand, if it is of a weight that can be repacked."""
    load = dot.right
    for wrapper in ("tf32", "cast"):
        load = load.args[0] if load.op == wrapper else load
    if load.op != "load" or load.args[0] not in kernel.weights or load.symbolic:
        return None
    strides = [stride_along(load.args[1], axis) for axis in (*dot.batch, *dot.depth, dot.column)]
    if not all(isinstance(stride, int) and stride > 0 for stride in strides):
        return None
    others = [node for node in walk(kernel.expressions) if node.op == "load" and node.args[0] == load.args[0]]
    return load if len(others) == 1 else None


def as_half(operand: Scalar, dtype: DType) -> Scalar | None:
    """The value of the 16-bit `dtype` that `operand` was widened from, or None."""
    if operand.op == "guard" and operand.otherwise is const(0, operand.dtype):
        inner = as_half(operand.args[1], dtype)
        return None if inner is None else guard(operand.args[0], inner, 0)
    return operand.args[0] if operand.op == "cast" and operand.args[0].dtype == dtype else None


def packings_for(kernel: Kernel, schedule: Schedule) -> dict[int, Packing]:
    if not schedule.packed:
        return {}
    dot = contraction_of(kernel, schedule.vector_axis)
    load = weight_load(kernel, dot)
    assert load is not None
    buffer, address = load.args
    axes = (*dot.batch, *dot.depth, dot.column)
    strides, offset = terms(address)
    shape = tuple(int(axis.high) + 1 for axis in axes)
    panel = 1 if schedule.algorithm in GPU_ALGORITHMS else schedule.lanes * schedule.vectors
    dtype = dot.node.dtype if schedule.winograd else load.dtype
    steps = tuple(strides[axis] for axis in axes)
    return {buffer: Packing(shape, steps, offset, len(dot.batch), panel, dtype, schedule.winograd, schedule.paired)}


def tile_rows(dot: Contraction, schedule: Schedule) -> tuple[Index, ...]:
    """The extents over which the rows of register tiles run. For Winograd, a row is a patch of the image."""
    extents = tuple(axis.extent for axis in dot.rows)
    if schedule.winograd:
        return (*extents[:-2], *(ceildiv(extent, schedule.winograd) for extent in extents[-2:]))
    return extents


def tile_counts(dot: Contraction, schedule: Schedule) -> tuple[Index, Index]:
    rows = product(tile_rows(dot, schedule))
    return ceildiv(rows, schedule.rows), ceildiv(dot.column.extent, schedule.lanes * schedule.vectors)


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


def task_grid(kernel: Kernel, schedule: Schedule) -> tuple[Index, ...]:
    """The extents of the loops that are spread over tasks."""
    if schedule.algorithm in ("matmul", "winograd"):
        dot = contraction_of(kernel, schedule.vector_axis)
        row_tiles, column_tiles = tile_counts(dot, schedule)
        blocks = ceildiv(row_tiles, schedule.row_block), ceildiv(column_tiles, schedule.column_block)
        return (*(axis.extent for axis in dot.batch), *(blocks[::-1] if schedule.columns_first else blocks))
    if schedule.algorithm == "attention":
        parts = attention_of(kernel)
        assert parts is not None
        queries = schedule.lanes * schedule.vectors * schedule.row_block
        return (*(axis.extent for axis in parts.batch), ceildiv(parts.query.extent, queries))
    spread = loop_order(kernel)[: schedule.task_axes]
    return tuple(ceildiv(axis.extent, step_along(kernel, schedule, axis)) for axis in spread)


def step_along(kernel: Kernel, schedule: Schedule, axis: Formula) -> int:
    """How many points of `axis` one turn of its loop takes."""
    at = kernel.axes.index(axis)
    if schedule.algorithm == "window" and at == schedule.vector_axis - 1:
        return schedule.rows
    if schedule.algorithm == "transposing" and at != schedule.vector_axis:
        return schedule.rows if axis is crossing_loads(kernel)[0] else 1
    return schedule.lanes * schedule.vectors if at == schedule.vector_axis else 1
