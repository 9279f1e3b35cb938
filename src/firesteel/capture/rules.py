"""Applying an operator by its rule, which adds to the graph. Views and writes become pure values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.capture import fallback, writes
from firesteel.capture.application import FILLS, Application
from firesteel.capture.dataflow import Dataflow
from firesteel.capture.handles import Handle
from firesteel.capture.operators import describe, functional_form, leaves, map_leaves
from firesteel.capture.result import Untraceable
from firesteel.ir import dtypes
from firesteel.ir.graph import Value
from firesteel.ops import builder
from firesteel.ops.array import Array, Number
from firesteel.ops.pairs import is_complex
from firesteel.ops.registry import Rule, find_complex_rule
from firesteel.pytorch.eager import dtype_name


def try_rule(
    flow: Dataflow, rule: Rule, application: Application, handles: list[Handle], written: list[Handle],
    device: torch.device,
) -> tuple[Any, Exception | None]:  # fmt: skip
    """The result as handles on `device`, or `NotImplemented` and why the rule did not take the call."""
    operator, count = application.operator, len(flow.applications)
    try:
        if written and operator.writes == operator.names[:1]:
            return _update(flow, rule, application, written[0]), None
        if written:
            builder.require(len({handle.cell for handle in written}) == len(written), "the written operands overlap")
        flow.builder.assigned.clear()
        result = _run(flow, rule, application, written)
    except (Untraceable, RecursionError):
        raise
    except Exception as fault:  # PyTorch gets the call, and raises if the arguments are to blame
        flow.forget(application.first, count)
        # A traceback would keep the program's frames, and so its tensors, alive.
        return NotImplemented, fault.with_traceback(None) if isinstance(fault, builder.Decline) else fault
    cells = {handle.cell.value: handle.cell for handle in handles}

    def handle_for(x: Any) -> Any:
        if type(x) is not Array:
            return x
        if operator.composite and handles and x is handles[0].view:
            return handles[0]  # as `to`, `contiguous` and `dropout` return their argument
        handle = flow.memory.handle(x, cells.get(x.value), device)
        cells[x.value] = handle.cell
        return handle

    return map_leaves(handle_for, result), None


def apply_within_rule(flow: Dataflow, place: str, overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An operator that a rule applies. It runs wholly on the device where the rule's own operator does."""
    operator, graph = describe(overload), flow.builder
    builder.require(not operator.writes, "a rule may apply only functional operators")
    args = map_leaves(_rule_form, args)
    kwargs = {name: map_leaves(_rule_form, x) for name, x in kwargs.items()}

    def begin() -> Application:
        application = Application(operator, args, kwargs, place, len(graph.values))
        if graph.gpu_program and not graph.on_gpu:
            application.move_to_host()
        return application

    target, graph.in_place = graph.in_place, None
    try:
        if rule := operator.rule():
            application, count = begin(), len(flow.applications)
            try:
                return _run(flow, rule, application)
            except builder.Decline:
                flow.forget(application.first, count)
        application = begin()
        known = all(x.value in flow.depends for x in application.operands)
        builder.require(known and not (operator.random or operator.is_view), f"{operator.family} has no rule")
        return fallback.add_call(flow, application)[0]
    finally:
        graph.in_place = target


def _run(flow: Dataflow, rule: Rule, application: Application, written: Sequence[Handle] = ()) -> Any:
    function = rule.function if rule.is_view else _for_dtypes(rule, application)
    result = function(*application.args, **application.kwargs)
    seen: set[Value] = set()

    def own(x: Any) -> Any:
        if type(x) is not Array:
            application.results.append(None)
            return x
        shared = x.value.number < application.first or x.value in seen
        if shared and (rule.is_view or (application.operator.composite and x is application.args[0])):
            application.results.append(None)
            return x
        if shared or (x.steps is not None and not writes.covers_value(x)):
            x = builder.copy(x, strides=x.strides)
        elif x.steps is not None:
            application.whole[x.value] = flow.builder.new_value(x.dtype, x.shape, x.strides)
        seen.add(x.value)
        application.results.append(x)
        return x

    result = map_leaves(own, result)
    for old, new in flow.builder.assigned if written else ():
        cell = next(handle.cell for handle in written if handle.view is old)
        flow.memory.write(cell, writes.store(old, new, cell.source is not None).value)
        application.written.append((old.value, cell.value))
    if seen or len(flow.builder.values) > application.first:
        if application.operator.family in FILLS:
            application.operands = [x.array for x in application.args if type(x) is Number]
        flow.add(application)
    return result


def _update(flow: Dataflow, rule: Rule, application: Application, target: Handle) -> Handle:
    """The in-place form of a rule."""
    old, cell = target.view, target.cell
    if application.operator.changes_layout:
        builder.require(rule.is_view)
        target.view = rule.function(*application.args, **application.kwargs)
        flow.memory.changes.append(target.number)
        return target
    function = _for_dtypes(rule, application)
    writes.require_writable(old, application.operands)
    # An operand in the same memory must be read before the write, so then the rule works on a copy.
    alone = sum(x.value is old.value for x in application.operands) == 1
    flow.builder.in_place = old if alone else None
    try:
        new = function(*application.args, **application.kwargs)
        updated = alone and flow.builder.in_place is None
    finally:
        flow.builder.in_place = None
    if not updated and new is not old:
        fresh = new.value.number >= application.first
        new = writes.store(old, new if fresh else builder.copy(new), cell.source is not None)
    if new.value is not old.value:
        application.written.append((old.value, new.value))
        flow.memory.write(cell, new.value)
    flow.add(application)
    return target


def _for_dtypes(rule: Rule, application: Application) -> Callable[..., Any]:
    """The rule's own function, or its counterpart if a complex number takes part."""
    operator, kwargs = application.operator, application.kwargs
    for x in application.operands:
        if not (x.dtype in dtypes.COMPUTABLE or x.is_complex) or x.value.dtype not in dtypes.COMPUTABLE:
            raise builder.Decline(f"no kernel computes in {x.value.dtype}")
    given = leaves((application.args, *kwargs.values()))
    if kwargs.get("dtype") not in dtypes.PART_OF and not any(map(is_complex, given)):
        return rule.function
    functional = functional_form(operator) if operator.writes else None
    function = find_complex_rule((functional or operator).name)
    if function is None:
        raise builder.Decline("no kernel computes it in complex numbers")
    return function


def _rule_form(x: Any) -> Any:
    return dtype_name(x) if type(x) is torch.dtype else x
