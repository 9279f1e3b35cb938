"""Arguments that a variant takes, made up from its signature, since it keeps no real ones."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from firesteel.driver.compilation import Source
from firesteel.ir import access
from firesteel.ir.signature import Container, Known, Object, Pattern, Size, Tensor
from firesteel.pytorch.containers import assembled
from firesteel.pytorch.eager import shape_of, size_of


def examples_of(source: Source) -> list[torch.Tensor]:
    """Zeros for the arguments, laid out and overlapping as those of the example were."""
    specs, sizes, held = source.signature.inputs, dict(source.record.hints), source.held()
    layouts = [(shape_of(spec.shape, sizes), shape_of(spec.strides, sizes)) for spec in specs]
    places = [spec.anchor or (at, 0) for at, spec in enumerate(specs)]
    ends: dict[int, int] = {}
    for at, (x, (shape, strides), (first, skip)) in enumerate(zip(source.inputs, layouts, places, strict=True)):
        if at not in held or specs[at].anchor:
            span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
            ends[first] = max(ends.get(first, 0), skip // x.itemsize + span)
    rows: Mapping[int, torch.Tensor] = {at: source.inputs[at].new_zeros(end) for at, end in ends.items()}
    return [
        rows[first].as_strided(*layout, skip // x.itemsize) if first in rows else x
        for x, layout, (first, skip) in zip(source.inputs, layouts, places, strict=True)
    ]


def example_call(source: Source) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Made-up arguments, whose objects hold only what the guards read. `LookupError` if one cannot be made."""
    signature, tensors, registers = source.signature, examples_of(source), dict[int, Any]()

    def make(x: Pattern) -> Any:
        if isinstance(x, Tensor):
            return tensors[x.position]
        if isinstance(x, Size):
            return size_of(x.value, dict(source.record.hints))
        if isinstance(x, Known):
            return registers[x.register]
        if not isinstance(x, (Object, Container)):
            return x.value  # type: ignore[union-attr]
        made = _blank(x) if isinstance(x, Object) else assembled(x.kind, x.keys, [*map(make, x.children)])
        return made if x.register is None else registers.setdefault(x.register, made)

    args, kwargs = tuple(map(make, signature.args)), {name: make(x) for name, x in signature.kwargs}
    for operation, operands, expected, *_ in signature.guards:
        holder = registers.get(operands[0].register) if operands and isinstance(operands[0], Known) else None
        if holder is None:
            continue
        if operation is access.attributes_of and isinstance(expected, Object):
            registers[expected.register] = access.attributes_of(holder)
        elif operation in (dict.get, access.field_of):
            (access.set_item if operation is dict.get else access.set_field)(holder, make(operands[1]), make(expected))
        elif operation is access.items_of:
            access.fill(holder, tuple([(key, holder.get(key)) for key in make(expected)]))
        elif operation is access.length_of and isinstance(holder, (list, deque)):
            holder.extend([None] * (make(expected) - len(holder)))
        elif operation is access.item_at:
            holder[make(operands[1])] = make(expected)
    return args, kwargs


def _blank(x: Object) -> Any:
    if x.example is not None:
        return x.example
    if access.native_base(x.kind) is not object and not issubclass(x.kind, (dict, list)):
        raise LookupError(x.kind)
    return access.new_object(x.kind)
