"""Building a capture again from its record, without the program."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import Any

import torch

from firesteel.capture.assembly import Assembly
from firesteel.capture.handles import Handle, Held
from firesteel.capture.operators import describe, leaves, map_leaves
from firesteel.capture.record import ADOPT, FUNCTION, GUARD, INPUT, Record, Ref, Step
from firesteel.capture.result import Capture
from firesteel.ir.calls import Named
from firesteel.ir.index import SMALLEST_SYMBOL, Formula, Index, terms, with_sizes
from firesteel.ir.scalar import TRUE, Scalar
from firesteel.ir.signature import Container, Pattern, Plain, Signature, Size
from firesteel.pytorch.eager import CPU, operator_named, to_torch


def replay(
    record: Record,
    signature: Signature,
    inputs: Sequence[torch.Tensor],
    strict: bool = False,
    device: torch.device = CPU,
    watch: Callable[[int, int, Handle], None] = lambda *_: None,
) -> Capture:
    """The capture that `record` describes. The default dtype must be the record's.

    `inputs` are read only if an operator that had a rule now has none, to find the shape of its result.
    `watch` gets each tensor that a step gives, after the position of the step and the number of the tensor.
    """
    with Assembly() as assembly:
        assembly.recorder.devices.meet(device)
        assembly.recorder.builder.hints.update(record.hints)
        assembly.recorder.builder.conditions.update(dict.fromkeys(signature.conditions))
        handles: dict[int | None, Handle] = {}
        try:
            for at, step in enumerate(record.steps):
                if step.operator == INPUT:
                    result = _input(assembly, record, inputs, step.args[0])
                elif step.operator == FUNCTION:
                    assembly.recorder.steps.append(step)
                    continue
                else:
                    result = _perform(assembly, step, handles)
                for number, x in zip(step.results, leaves(result), strict=False):
                    handles[number] = x.handle if isinstance(x, Held) else x
                    if number is not None:
                        watch(at, number, handles[number])
        finally:
            assembly.recorder.flow.examples.restore_generator()
        outputs = [handles[number] for number in record.outputs]
        return assembly.finish(signature, outputs, strict)


def _input(assembly: Assembly, record: Record, inputs: Sequence[torch.Tensor], position: int) -> Handle:
    spec = record.inputs[position]
    if spec.anchor is None:
        assembly.add_input(spec, inputs[position])
    elif spec.anchor[0] == position:
        group = [at for at, other in enumerate(record.inputs) if other.anchor and other.anchor[0] == position]
        assembly.add_overlapping([record.inputs[at] for at in group], [inputs[at] for at in group])
    return assembly.handles[position]


def _perform(assembly: Assembly, step: Step, handles: Mapping[int | None, Handle]) -> Any:
    def argument(x: Any) -> Any:
        if isinstance(x, Ref):
            return Held(handles[x.number]) if x.item else handles[x.number]
        return to_torch(x) if isinstance(x, Named) else x

    recorder, args = assembly.recorder, map_leaves(argument, step.args)
    recorder.place, recorder.grad = step.origin, step.grad
    if step.operator in (GUARD, ADOPT):
        return (recorder.guard if step.operator == GUARD else recorder.adopt)(*args)
    kwargs = {name: map_leaves(argument, x) for name, x in step.kwargs}
    return recorder.apply(describe(operator_named(step.operator)), args, kwargs, layouts=step.layouts)


def without_solved_symbols(capture: Capture, strict: bool) -> Capture:
    """`capture` without the symbols that its conditions tie to a number or to another symbol."""
    record, signature = capture.record, capture.signature
    known = _solved(signature.conditions)
    if record is None or not known:
        return capture

    def size(x: Any) -> Any:
        return with_sizes(x, known)

    def sizes(x: Any) -> Any:
        return map_leaves(size, x)

    def pattern(x: Pattern) -> Pattern:
        if isinstance(x, Size):
            return Size(value) if isinstance(value := size(x.value), Formula) else Plain(value)
        return replace(x, children=tuple(map(pattern, x.children))) if isinstance(x, Container) else x

    specs = tuple(replace(spec, shape=sizes(spec.shape), strides=sizes(spec.strides)) for spec in record.inputs)
    steps = [x._replace(args=sizes(x.args), kwargs=sizes(x.kwargs), layouts=sizes(x.layouts)) for x in record.steps]
    hints = tuple(hint for hint in record.hints if hint[0] not in known)
    signature = replace(
        signature,
        args=tuple(map(pattern, signature.args)),
        kwargs=tuple((name, pattern(x)) for name, x in signature.kwargs),
        inputs=specs,
        conditions=tuple(condition for condition in sizes(signature.conditions) if condition is not TRUE),
        result=pattern(signature.result),
        guards=tuple(x._replace(expected=pattern(x.expected)) for x in signature.guards),
        effects=tuple(x._replace(operands=tuple(map(pattern, x.operands))) for x in signature.effects),
    )
    record = record._replace(inputs=specs, steps=tuple(steps), hints=hints)
    return replace(replay(record, signature, capture.inputs, strict, capture.device), grad_mode=capture.grad_mode)


def _solved(conditions: Sequence[Scalar]) -> dict[Formula, Index]:
    """The symbols to which the conditions leave one value, or that equal another."""
    bounds: dict[Formula, tuple[float, float]] = {}
    ordered: dict[tuple[Formula, Formula], None] = {}  # the first is at least the second
    pending = list(conditions)
    while pending:
        condition = pending.pop()
        pending += condition.args if condition.op == "and" else ()
        scales, constant = terms(condition.args[0]) if condition.op == "nonnegative" else ({}, 0)
        if any(term.op != "symbol" for term in scales):
            continue
        if len(scales) == 1:
            ((symbol, scale),) = scales.items()
            low, high = bounds.get(symbol, (SMALLEST_SYMBOL, inf))
            bounds[symbol] = (
                (max(low, -(constant // scale)), high) if scale > 0 else (low, min(high, constant // -scale))
            )
        elif len(scales) == 2 and constant == 0 and sum(scales.values()) == 0:
            smaller, larger = sorted(scales, key=scales.__getitem__)
            ordered[larger, smaller] = None
    known: dict[Formula, Index] = {symbol: int(low) for symbol, (low, high) in bounds.items() if low == high}
    for a, b in ordered:
        left, right = known.get(a, a), known.get(b, b)
        if (b, a) in ordered and left != right:
            old, new = (left, right) if isinstance(left, Formula) else (right, left)
            assert isinstance(old, Formula)
            known = {symbol: new if value is old else value for symbol, value in known.items()} | {old: new}
    return known
