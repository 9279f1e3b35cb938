"""Making writes safe to do in place."""

from dataclasses import replace

from firesteel.ir.calls import Window, map_windows
from firesteel.ir.graph import (
    Call,
    Graph,
    GraphNode,
    Map,
    Precomputed,
    Value,
    Write,
    reads_in,
    unused_numbers,
)
from firesteel.ir.index import (
    Formula,
    Index,
    axes_of,
    by_variable,
    dense_strides,
    exact_quotient,
    extreme,
    never_negative,
    offset_of,
)
from firesteel.ir.node import free_in, rewrite
from firesteel.ir.scalar import Scalar


def isolate_writes(graph: Graph) -> Graph:
    """Copy what a write must not see changing, and precomputed values before they are written or returned."""
    numbers = unused_numbers(graph)
    constant = {node.result.number: node.result for node in graph.nodes if isinstance(node, Precomputed)}
    nodes: list[GraphNode] = []

    def copied(value: Value) -> Value:
        copy = replace(value, number=next(numbers))
        nodes.append(Map(copy, value.read(axes_of(value.shape)), stored=True))
        return copy

    def spilled(body: Scalar, write: Write) -> Scalar:
        value = replace(
            write.result, number=next(numbers), dtype=body.dtype, shape=write.shape, strides=dense_strides(write.shape)
        )
        nodes.append(Map(value, body, stored=True))
        return value.read(axes_of(write.shape))

    for node in graph.nodes:
        if isinstance(node, Write) and node.base.number in constant:
            node = replace(node, base=copied(node.base))
        elif isinstance(node, Write):
            if any(read.args[0] is node.base for read in reads_in(node.coords)):
                node = replace(node, coords=_reading(node.coords, node.base, copied(node.base)))
            if not all(is_safe_read(read, node) for read in reads_in([node.body])):
                node = replace(node, body=spilled(node.body, node))
        elif isinstance(node, Call):
            node = _with_operands(node, {old: copied(old) for old, _ in node.written if old.number in constant})
        nodes.append(node)
    returned = dict.fromkeys(window.source for window in graph.outputs if window.source in constant)
    renamed = {number: copied(constant[number]).number for number in returned}
    outputs = tuple(_renamed(window, renamed) for window in graph.outputs)
    return replace(graph, nodes=tuple(nodes), outputs=outputs)


def _reading(coords: tuple[Index, ...], old: Value, new: Value) -> tuple[Index, ...]:
    done = {read: new.read(read.args[1:]) for read in reads_in(coords) if read.args[0] is old}
    return tuple(rewrite(coord, done, lambda node: node.loads) for coord in coords)


def _renamed(window: Window, numbers: dict[int, int]) -> Window:
    return replace(window, source=numbers.get(window.source, window.source))


def _with_operands(node: Call, copies: dict[Value, Value]) -> Call:
    if not copies:
        return node
    numbers = {old.number: new.number for old, new in copies.items()}
    args, kwargs = map_windows((node.call.args, node.call.kwargs), lambda window: _renamed(window, numbers))
    written = tuple((numbers.get(old, old), new) for old, new in node.call.written)
    return Call(
        replace(node.call, args=args, kwargs=kwargs, written=written),
        tuple(copies.get(value, value) for value in node.operands),
        node.results,
        tuple((copies.get(old, old), new) for old, new in node.written),
    )


def is_safe_read(read: Scalar, write: Write) -> bool:
    """Whether `read` is safe during `write`: it reads other memory, or only the element being written."""
    return read.args[0] is not write.base or (read.args[1:] == write.coords and not colliding_axes(write))


def changes_nothing(write: Write) -> bool:
    """Whether `write` stores each element onto itself, as the last step of `x[i] += y` does."""
    return write.combiner is None and write.body is write.base.read(write.coords)


def colliding_axes(write: Write) -> tuple[Formula, ...]:
    """The axes along which two points might write one element."""
    distinct: set[Index] = set()
    axes = [axis for axis in axes_of(write.shape) if isinstance(axis, Formula)]
    for index in write.coords:
        distinct |= _recoverable(index)
    if not distinct.issuperset(axes):
        distinct |= _recoverable(offset_of(write.coords, write.base.strides))
    return tuple(axis for axis in axes if axis not in distinct)


def _recoverable(index: Index) -> set[Index]:
    """The variables whose values can be recovered from the value of `index`, like digits from a number."""
    parts = {part: stride for part, stride in by_variable(index).items() if free_in(part)}
    variables: set[Index] = set()
    for part, stride in parts.items():
        if not isinstance(part, Formula) or part.op != "var":
            continue
        step = stride if never_negative(stride) else -stride
        others = ((other, s) for other, s in parts.items() if other is not part)
        finer = sum(other * s for other, s in others if exact_quotient(s, step * part.extent) is None)
        top, bottom = extreme(finer, True), extreme(finer, False)
        if top is not None and bottom is not None and never_negative(step - 1 - (top - bottom)):
            variables.add(part)
    return variables
