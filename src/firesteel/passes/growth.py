"""Turning `cat([input, new])` into writes to the end of memory that already holds the input."""

from collections import Counter
from dataclasses import replace

from firesteel.ir import dtypes
from firesteel.ir.calls import Window
from firesteel.ir.cost import Hints, guess, volume
from firesteel.ir.graph import (
    Call,
    Concat,
    Graph,
    GraphNode,
    Input,
    Value,
    Write,
    operands_of,
    overwritten_by,
    unused_numbers,
)
from firesteel.ir.index import Formula, Index, axes_of, dense_strides, symbol
from firesteel.ir.plan import Grown

LONGEST_STEP = 256  # by which a capacity rises
STEP_BYTES = 16 << 20  # wide rows take shorter steps
SKEW = 16  # a power of two would put all rows in the same cache sets
LONG_WINDOW = 8  # times what is added to it; a shorter one is as quickly copied


def grow_inputs(graph: Graph) -> Graph:
    """It takes a concatenation that alone reads its first piece, and of which one output is the whole or the end."""
    inputs = {node.result: node for node in graph.nodes if isinstance(node, Input) and not node.weight}
    readers = Counter(value for node in graph.nodes for value in operands_of(node))
    exposed = {value for node in graph.nodes if isinstance(node, Call) for value in node.operands}
    exposed.update(old for node in graph.nodes for old, _ in overwritten_by(node))
    windows, returned = {x.source: x for x in graph.outputs}, Counter(x.source for x in graph.outputs)
    numbers, hints = unused_numbers(graph), dict(graph.hints)
    pitches: dict[Index, Formula] = {}  # by capacity
    replacements: dict[Value, list[GraphNode]] = {}
    for node in graph.nodes:
        if not isinstance(node, Concat):
            continue
        old, whole, axis = node.pieces[0], node.result, node.axis
        is_private = old in inputs and readers[old] == 1 and not returned[old.number] and whole not in exposed
        if not (is_private and returned[whole.number] == 1 and _suits(node, windows[whole.number], hints)):
            continue
        capacity = _capacity(whole, axis, hints)
        pitch = pitches.setdefault(capacity, symbol(f"pitch{len(pitches)}"))
        hints[pitch] = guess(capacity, hints)
        strides = dense_strides((*whole.shape[:axis], pitch, *whole.shape[axis + 1 :]))
        base = replace(whole, number=next(numbers), strides=strides)
        grown = Grown(inputs[old].position, axis, whole.shape, strides, pitch, capacity)
        replacements[old], replacements[whole] = [replace(inputs[old], result=base, grown=grown)], []
        start = old.shape[axis]
        for count, piece in enumerate(node.pieces[1:], 2):
            result = whole if count == len(node.pieces) else replace(base, number=next(numbers))
            axes = axes_of(piece.shape)
            coords = (*axes[:axis], axes[axis] + start, *axes[axis + 1 :])
            replacements[whole].append(Write(result, base, piece.shape, coords, piece.read(axes)))
            base, start = result, start + piece.shape[axis]
    nodes = [[x] if isinstance(x, Call) else replacements.get(x.result, [x]) for x in graph.nodes]
    return replace(graph, nodes=tuple(node for group in nodes for node in group), hints=hints)


def _suits(node: Concat, window: Window, hints: Hints) -> bool:
    """Whether the output ends where the whole does, and a later call could append to it."""
    whole, axis = node.result, node.axis
    length, kept = whole.shape[axis], node.pieces[0].shape[axis]
    if len(node.pieces) < 2 or whole.loop or whole.paired or window.neg or whole.strides != dense_strides(whole.shape):
        return False
    if (window.dtype, window.strides) != (whole.dtype, whole.strides) or 0 in window.shape:
        return False
    start = length - window.shape[axis]
    if window.shape != (*whole.shape[:axis], length - start, *whole.shape[axis + 1 :]):
        return False
    repeats = isinstance(kept, Formula) or (start != 0 and kept >= LONG_WINDOW * guess(length - kept, hints))
    return repeats and window.offset == start * whole.strides[axis]


def _capacity(whole: Value, axis: int, hints: Hints) -> Index:
    """At least a step beyond the length, as a window of a fixed length slides into that."""
    row = volume((*whole.shape[:axis], *whole.shape[axis + 1 :]), hints) * dtypes.BYTES[whole.dtype]
    step = max(1, min(LONGEST_STEP, STEP_BYTES // row))
    return (whole.shape[axis] // step + 2) * step + SKEW * (step == LONGEST_STEP)
