"""Detaches a variant from Python state, by fixing what its guards read at the current values."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from firesteel.driver.compilation import Compilation, Source
from firesteel.errors import UnsupportedError
from firesteel.ir import access
from firesteel.ir.signature import (
    Container,
    Effect,
    Guard,
    Known,
    Object,
    Pattern,
    Plain,
    Same,
    Signature,
    Size,
    Tensor,
    parts_of,
)
from firesteel.pytorch.history import give_history

_FLAGS = (Plain("requires_grad"), Plain("is_leaf"))
_WRITES = (access.set_item, access.set_field, access.extend, access.fill)


def frozen(compilation: Compilation, refusal: str) -> Source | None:
    """None if its guards do not hold now. The grad mode does not count, since a saved program records no gradients."""
    source, signature = compilation.source, _without_autograd(compilation.source.signature, refusal)
    state, differences = compilation.matcher.state()
    if any(not (x.guard and x.guard.operation is torch.is_grad_enabled) for x in differences):
        return None

    def is_state(x: Pattern) -> bool:
        if type(x) is Tensor:
            return x.position in state.names
        return type(x) in (Same, Plain) or (type(x) is Known and x.register in state.registers)

    def writes_state(x: Effect) -> bool:
        """An effect's tensors are outputs, and so no state."""
        return x.operation in _WRITES and type(x.operands[0]) is not Tensor and is_state(x.operands[0])

    def fixed(x: Any) -> Pattern:
        if type(x) is Container:
            return replace(x, children=tuple(map(fixed, x.children)))
        return Same(state.registers[x.register]) if type(x) is Known and is_state(x) else x

    guards = []
    for guard in signature.guards:
        if all(map(is_state, guard.operands)):
            if type(guard.expected) is Size:
                size = guard.operation(*map(state.operand, guard.operands))
                guards.append(guard._replace(operation=access.itself, operands=(Plain(size),), place=None))
        elif guard.operation is access.are_apart:  # frozen state cannot alias an argument
            objects = [x for x in guard.operands[3:] if not is_state(x)]
            count = sum(not is_state(x) for x in guard.operands[3:][: guard.operands[2].value])  # type: ignore[union-attr,index]
            guards.append(guard._replace(operands=(*[Plain(frozenset())] * 2, Plain(count), *objects)))
        elif guard.operation is not operator.is_ or not any(map(is_state, guard.operands)):
            guards.append(guard._replace(operands=tuple(map(fixed, guard.operands)), expected=fixed(guard.expected)))
    effects = _needed([x for x in signature.effects if not writes_state(x)], source)
    if carried := _carried_into(source, effects):
        raise UnsupportedError(
            f"{refusal}: it carries {carried.name} from call to call in Python ({carried.line}).\n"
            "Keep that in a tensor and write it in place. If only the first call changes it, call it once more first."
        )
    effects = [x._replace(operands=tuple(map(fixed, x.operands))) for x in effects]
    signature = replace(
        signature, guards=tuple(guards), effects=tuple(effects), result=fixed(signature.result),
        carried=frozenset(), lock=None, repeats_errors=False,
    )  # fmt: skip
    inputs = tuple(state.inputs[at] if at in state.names else x for at, x in enumerate(source.inputs))
    return source._replace(signature=signature, inputs=inputs)


def _without_autograd(signature: Signature, refusal: str) -> Signature:
    """The derivatives that a program computes are among its steps. Its results get no history and no flags."""
    if (history := signature.history) is None:
        return signature
    if history.updates or any(_is_of_field(x, access.set_field, [Plain("data")]) for x in signature.effects):
        raise UnsupportedError(
            f"{refusal}: it updates weights, and a saved program is for inference.\n"
            "Compile and save the model instead. To resume training, keep its state_dict() and the optimizer's."
        )
    guards = [x for x in signature.guards if history.is_read or not _is_of_field(x, access.field_of, _FLAGS)]
    effects = [
        x
        for x in signature.effects
        if x.operation is not give_history and not _is_of_field(x, access.set_field, _FLAGS)
    ]
    return replace(signature, guards=tuple(guards), effects=tuple(effects), history=None)


def _is_of_field(x: Guard | Effect, operation: Any, names: Sequence[Plain]) -> bool:
    """Whether it applies `operation` to one of these fields of a tensor."""
    if x.operation is not operation or x.operands[1] not in names:
        return False
    return type(owner := x.operands[0]) is Tensor or (type(owner) is Same and isinstance(owner.value, torch.Tensor))


def _registers(patterns: Any) -> set[int]:
    return {x.register for x in parts_of(patterns) if type(x) in (Known, Object, Container)} - {None}  # type: ignore[union-attr,return-value]


def _needed(effects: list[Effect], source: Source) -> list[Effect]:
    """The effects that reach the result or an argument. The others only made objects for Python state to hold."""
    signature, count = source.signature, -1
    made = {x.register for x in effects}
    live = _registers([signature.result, *signature.expectations()])
    while count < len(live):
        count = len(live)
        for effect in effects:
            if effect.register in live or (effect.register is None and _registers(effect.operands[:1]) <= live):
                live |= _registers(effect.operands) & made
    return [x for x in effects if x.register in live or (x.register is None and _registers(x.operands[:1]) <= live)]


def _carried_into(source: Source, effects: list[Effect]) -> Guard | None:
    """A guard on state that one call changes and the next depends on. A counter that nothing uses is ignored."""
    signature = source.signature
    tainted: dict[int, Guard] = {}
    for guard in signature.guards:
        origins = [tainted[x] for x in _registers(guard.operands) if x in tainted]
        if origin := guard if guard.place in signature.carried else next(iter(origins), None):
            if type(guard.expected) is not Object:
                return origin
            tainted[guard.expected.register] = origin
    used = _registers([signature.result, *[x for effect in effects for x in effect.operands]])
    return next((tainted[x] for x in used if x in tainted), None)
