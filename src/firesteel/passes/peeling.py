"""Merging a stencil's kernels whose loops differ by a few iterations, by peeling those off the longer one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from firesteel.ir.cost import Hints, points
from firesteel.ir.graph import Call
from firesteel.ir.index import Formula, var
from firesteel.ir.kernel import rebuilt, transformed
from firesteel.ir.node import walk
from firesteel.ir.scalar import BINDERS
from firesteel.passes.lowering import Lowered
from firesteel.passes.merging import merge_kernels

MOST_PEELED = 2
WORTH_PEELING = 1 << 16  # points; smaller kernels find their operands in the cache anyway


def merge_uneven(work: Sequence[Lowered | Call], hints: Hints) -> list[Lowered | Call]:
    merged: list[Lowered | Call] = []
    for step in work:
        last = merged[-1] if merged else None
        plain = (
            isinstance(last, Lowered)
            and isinstance(step, Lowered)
            and _is_plain(last, hints)
            and _is_plain(step, hints)
        )
        joined = next(_joined(last, step), None) if plain else None  # type: ignore[arg-type]
        merged[len(merged) - bool(joined) :] = joined or [step]
    return merged


def _is_plain(step: Lowered, hints: Hints) -> bool:
    kernel = step.kernel
    large = points(kernel.axes, hints) >= WORTH_PEELING
    return large and not kernel.ordered and not any(node.op in BINDERS for node in walk(kernel.expressions))


def _joined(first: Lowered, second: Lowered) -> Iterator[list[Lowered | Call]]:
    if len(first.kernel.axes) != len(second.kernel.axes):
        return
    uneven = [(a, b) for a, b in zip(first.kernel.axes, second.kernel.axes, strict=True) if a.extent != b.extent]
    extra = uneven[0][0].extent - uneven[0][1].extent if len(uneven) == 1 else None
    if not isinstance(extra, int) or abs(extra) > MOST_PEELED:
        return
    longer, axis = (first, uneven[0][0]) if extra > 0 else (second, uneven[0][1])
    owners = {owner for step in (first, second) for owner, _ in step.arguments if owner}
    for start in range(abs(extra) + 1):
        length = axis.extent - abs(extra)
        main = _part(longer, axis, start, length)
        ends = [_part(longer, axis, *end) for end in ((0, start), (start + length, abs(extra) - start)) if end[1]]
        together = merge_kernels([main, second] if extra > 0 else [first, main], owners)
        if len(together) == 1:
            yield [*ends, *together] if extra > 0 else [*together, *ends]


def _part(step: Lowered, axis: Formula, start: Formula | int, length: Formula | int) -> Lowered:
    new, kernel = var(str(axis), length), step.kernel
    axes = tuple(each for each in (new if old is axis else old for old in kernel.axes) if isinstance(each, Formula))
    return step._replace(kernel=replace(kernel, axes=axes, stores=transformed(kernel, rebuilt, {axis: new + start})))
