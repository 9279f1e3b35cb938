"""Rewrites a variant to hold the codes of its quantised weights, and not the floats that they were made from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import torch

from firesteel.capture.handles import Handle
from firesteel.capture.operators import describe, leaves, map_leaves
from firesteel.capture.record import ADOPT, FUNCTION, GUARD, INPUT, Ref, Step
from firesteel.capture.replay import replay
from firesteel.driver.compilation import Source
from firesteel.driver.options import Options
from firesteel.driver.quantization import quantized
from firesteel.ir.calls import EagerCall, Named
from firesteel.ir.graph import Graph, Input, Value, operands_of, results_of
from firesteel.ir.plan import Prepared
from firesteel.ir.quantized import DEQUANTIZE, DEQUANTIZE_COLUMNS, QUANTIZE, QUANTIZE_COLUMNS, Calibration, depth_last
from firesteel.ir.signature import Container, InputSpec, Pattern, Tensor, parts_of
from firesteel.passes.held_columns import parts_by_column
from firesteel.passes.weight_names import weight_sources
from firesteel.pytorch.eager import dtype_name, operator_named, sources_of
from firesteel.runtime.preparation import prepare
from firesteel.runtime.watches import look_at
from firesteel.runtime.weights import preparing, reads_beyond
from firesteel.saved.examples import examples_of


def holding_codes(source: Source, options: Options, alive: list[Any]) -> Source:
    """It has no code yet. Variants share their codes for as long as what this adds to `alive` lasts."""
    makers: dict[int, tuple[int, int]] = {}  # for each value, the first step that gives all of it, and as which tensor

    def note(step: int, number: int, handle: Handle) -> None:
        if handle.view.steps is None:
            makers.setdefault(handle.cell.value.number, (step, number))

    capture = replay(source.record, source.signature, examples_of(source), watch=note)
    graph = quantized(capture, options, source.names, source.calibration).lower()
    values = {value.number: value for node in graph.nodes for value in results_of(node)}
    recipes = {number: calls for number, calls in _only_quantized(graph).items() if number in makers}
    wanted = [x.source for calls in recipes.values() for call in calls for x in call.results if x]
    made = _prepared([number for number in wanted if number in values], graph, source, alive)
    specs, inputs, names = list(source.signature.inputs), list(source.inputs), list(source.names)
    numbers = count(1 + max(x or 0 for step in source.record.steps for x in (0, *step.results)))
    parts, origins = {call.results: part for call, part in parts_by_column(graph)}, weight_sources(graph)
    calibration = source.calibration or Calibration()
    ranges, added = list(calibration.ranges), dict[int, list[tuple[int, list[Step]]]]()
    for number, calls in recipes.items():
        value, steps, earlier = values[number], [], None
        if len(origins[value]) == 1:  # its ranges move to the input that now stands for it
            ranges += [((len(specs), offset), x) for (at, offset), x in calibration.ranges if [at] == origins[value]]
        for call in calls:
            operands = []
            for x in (made.get(result.source) for result in call.results if result):
                operands.append(None if x is None else Ref(new := next(numbers)))
                if x is not None:
                    steps.append(Step(INPUT, (len(specs),), (), (new,)))
                    specs.append(InputSpec(dtype_name(x.dtype), tuple(x.shape), x.stride(), weight=True))
                    inputs.append(x)
                    names.append(call.origin)
            layout, dtype, new = (value.shape, value.strides), Named("dtype", value.dtype), next(numbers)
            if call.operator == QUANTIZE:
                args = *operands, call.args[1], *layout, _depth_axis(value, call), dtype
                steps.append(Step(DEQUANTIZE, args, (), (new,), origin=call.origin))
            else:
                args = earlier, *operands, *layout, dtype, *parts[call.results]
                steps.append(Step(DEQUANTIZE_COLUMNS, args, (), (new,), ((value.dtype, *layout),), call.origin))
            earlier = Ref(new)
        after, old = makers[number]
        added.setdefault(after, []).append((old, steps))
    record = source.record._replace(inputs=tuple(specs), steps=tuple(_spliced(source.record.steps, added)))
    source = source._replace(
        signature=replace(source.signature, inputs=record.inputs), record=record, inputs=tuple(inputs),
        names=tuple(names), calibration=replace(calibration, ranges=tuple(ranges)),
    )  # fmt: skip
    return _pruned(source)


def _only_quantized(graph: Graph) -> dict[int, list[EagerCall]]:
    """The recipes that quantise each value which nothing else needs: one in groups, or any number by column."""
    readers: dict[int, list[EagerCall]] = {}
    for call in graph.recipes:
        for number in sources_of(call):
            readers.setdefault(number, []).append(call)
    read = {x.number for node in graph.nodes for x in operands_of(node)} | {x.source for x in graph.outputs}
    return {
        number: calls
        for number, calls in readers.items()
        if number not in read
        and ([x.operator for x in calls] == [QUANTIZE] or {x.operator for x in calls} == {QUANTIZE_COLUMNS})
        and calls[0].args[0].source == number
    }


def _depth_axis(value: Value, call: EagerCall) -> int:
    window = call.args[0]
    forms = [(depth_last(value.shape, at, 1), depth_last(value.strides, at, 0)) for at in range(len(value.shape))]
    return forms.index((window.shape, window.strides))


def _prepared(wanted: Sequence[int], graph: Graph, source: Source, alive: list[Any]) -> dict[int, torch.Tensor]:
    """The very buffers that the program runs on, unless its weights have changed since."""
    read = {number for call in graph.recipes for number in sources_of(call)}
    positions = {x.result.number: x.position for x in graph.nodes if isinstance(x, Input) and x.result.number in read}
    with preparing():
        seen, weights = look_at([source.inputs[at] for at in positions.values()], reads_beyond(graph.recipes))
        stamps = {number: x.stamp for number, x in zip(positions, seen, strict=True)}
        pieces = prepare([*map(Prepared, wanted)], graph.recipes, dict(zip(positions, weights, strict=True)), stamps)
    alive += seen, pieces
    return {number: piece.tensor for number, piece in zip(wanted, pieces, strict=True)}


def _spliced(steps: Sequence[Step], added: Mapping[int, list[tuple[int, list[Step]]]]) -> Iterator[Step]:
    """After a step, `added` has further ones, whose last result takes the place of an earlier tensor."""
    renamed: dict[int, Any] = {}

    def argument(x: Any) -> Any:
        return x._replace(number=renamed.get(x.number, x.number)) if type(x) is Ref else x

    for at, step in enumerate(steps):
        if step.operator != FUNCTION:
            yield step._replace(args=map_leaves(argument, step.args), kwargs=map_leaves(argument, step.kwargs))
        for old, further in added.get(at, ()):
            yield from further
            renamed[old] = further[-1].results[0]


def _pruned(source: Source) -> Source:
    """Without the weights that nothing needs, and the work on them."""
    signature, record = source.signature, source.record
    patterns = [*signature.expectations(), *[x for guard in signature.guards for x in guard.operands]]
    named = {x.position for x in parts_of(patterns) if type(x) is Tensor}
    constant, optional = set[int | None](), []
    for step in record.steps:
        if step.operator == INPUT:
            spec = record.inputs[step.args[0]]
            optional.append(spec.weight and spec.anchor is None and step.args[0] not in named)
        else:
            optional.append(_is_pure(step) and constant.issuperset(_operands(step)))
        constant.update(step.results if optional[-1] else ())
    live, steps = set[int | None](record.outputs), []
    for step, is_optional in zip(record.steps[::-1], optional[::-1], strict=True):
        if not is_optional or not live.isdisjoint(step.results):
            live.update(_operands(step))
            steps.append(step)
    steps.reverse()
    return _with_inputs_in_order(source._replace(record=record._replace(steps=tuple(steps)), code=None))


def _operands(step: Step) -> list[int]:
    return [x.number for x in leaves((step.args, step.kwargs)) if type(x) is Ref]


def _is_pure(step: Step) -> bool:
    if step.operator in (GUARD, ADOPT, DEQUANTIZE):
        return step.operator == DEQUANTIZE
    operator = describe(operator_named(step.operator))
    writes = operator.writes or operator.written(step.args, dict(step.kwargs))
    return operator.builtin and not (writes or operator.random or operator.effect)


def _with_inputs_in_order(source: Source) -> Source:
    """Only those that a step gives, numbered as the steps come."""
    signature, record = source.signature, source.record
    kept = [step.args[0] for step in record.steps if step.operator == INPUT]
    moved = {old: new for new, old in enumerate(kept)}

    def pattern(x: Pattern) -> Pattern:
        if type(x) is Container:
            return replace(x, children=tuple(map(pattern, x.children)))
        return Tensor(moved[x.position]) if type(x) is Tensor else x

    specs = tuple(
        replace(x, anchor=x.anchor and (moved[x.anchor[0]], x.anchor[1])) for x in (record.inputs[at] for at in kept)
    )
    guards = [x._replace(operands=(*map(pattern, x.operands),), expected=pattern(x.expected)) for x in signature.guards]
    signature = replace(
        signature, args=tuple(map(pattern, signature.args)), inputs=specs, guards=tuple(guards),
        kwargs=tuple((name, pattern(x)) for name, x in signature.kwargs),
    )  # fmt: skip
    steps = tuple(x._replace(args=(moved[x.args[0]],)) if x.operator == INPUT else x for x in record.steps)
    known = source.calibration or Calibration()
    ranges = tuple(((moved[at], offset), x) for (at, offset), x in known.ranges if at in moved)
    in_float = tuple((moved[at], offset) for at, offset in known.in_float if at in moved)
    return source._replace(
        signature=signature, record=record._replace(inputs=specs, steps=steps),
        calibration=replace(known, ranges=ranges, in_float=in_float),
        inputs=tuple(source.inputs[at] for at in kept), names=tuple(source.names[at] for at in kept),
    )  # fmt: skip
