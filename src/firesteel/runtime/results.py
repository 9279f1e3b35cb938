"""The end of a program: apply its effects and build its result, from the plan's outputs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import torch

from firesteel.ir import access
from firesteel.ir.bytecode import Op
from firesteel.ir.calls import Window
from firesteel.ir.index import Formula
from firesteel.ir.plan import Grown, Owned, Plan
from firesteel.ir.signature import Container, Known, NumberOutput, Pattern, Plain, Same, Signature, Size, Tensor
from firesteel.pytorch import containers, eager, torch_private
from firesteel.runtime.arguments import Arguments
from firesteel.runtime.assembler import Assembler
from firesteel.runtime.direct import direct
from firesteel.runtime.steps import Steps, symbols_of


def outputs_of(code: Assembler, plan: Plan, steps: Steps) -> list[int]:
    uses = Counter(window.source for window in plan.outputs)
    return [_output(code, plan, steps, window, is_alone=uses[window.source] == 1) for window in plan.outputs]


def return_result(code: Assembler, signature: Signature, outputs: Sequence[int], arguments: Arguments) -> None:
    registers = dict(arguments.registers)
    for effect, patterns, register in signature.effects:
        operation, operands = direct(effect, patterns, arguments.kinds)
        made = code.apply(operation, *[_build(code, outputs, registers, x) for x in operands])
        if register is not None:
            registers[register] = made
    code.emit(Op.RETURN, _build(code, outputs, registers, signature.result))


def _build(code: Assembler, outputs: Sequence[int], registers: Mapping[int, int], pattern: Pattern) -> int:
    if isinstance(pattern, Tensor):
        return outputs[pattern.position]
    if isinstance(pattern, NumberOutput):
        return code.apply(torch.Tensor.item, outputs[pattern.position])
    if isinstance(pattern, Size):
        return code.boxed_size(pattern.value)
    if isinstance(pattern, (Plain, Same)):
        return code.constant(pattern.value)
    if isinstance(pattern, Known):
        return registers[pattern.register]
    assert isinstance(pattern, Container)
    return _contain(code, pattern, [_build(code, outputs, registers, child) for child in pattern.children])


def _output(code: Assembler, plan: Plan, steps: Steps, window: Window, is_alone: bool) -> int:
    source, buffer = steps.tensors[window.source], plan.buffers[window.source]
    if window.whole or isinstance(buffer, Grown):
        return source
    is_plain = isinstance(buffer, Owned) and buffer.dtype == window.dtype and not (window.conj or window.neg)
    if window.source in steps.allocated and is_plain:
        shape, strides = code.boxed_shape(window.shape), code.boxed_shape(window.strides)
        # Nobody else has the source, so autograd need not know of a view. That is several times quicker.
        view = torch_private.reinterpret if is_alone else torch.Tensor.as_strided
        return code.apply(view, source, shape, strides, code.boxed_size(window.offset))
    symbols = symbols_of(window)
    return code.apply(partial(_view, window, symbols), source, *map(code.boxed_size, symbols))


def _view(window: Window, symbols: Sequence[Formula], source: torch.Tensor, *sizes: int) -> torch.Tensor:
    return eager.view_of(source, window, dict(zip(symbols, sizes, strict=True)))


def _contain(code: Assembler, pattern: Container, children: Sequence[int]) -> int:
    kind = pattern.kind
    if kind is dict and all(type(key) is str for key in pattern.keys):
        return code.apply(dict, *children, keywords=tuple(pattern.keys))
    if pattern.attributes is not None:
        base = access.native_base(kind)
        made = code.apply(base.__new__, code.constant(kind))
        for key, child in zip(pattern.keys, children, strict=True):
            code.apply(base.__setitem__, made, code.constant(key), child)
        table = code.apply(base.__getattribute__, made, code.constant("__dict__"))
        for name, x in pattern.attributes:
            value = code.constant(x.value) if isinstance(x, Plain) else children[x]
            code.apply(dict.__setitem__, table, code.constant(name), value)
        return made
    items = code.tuple_of(children)
    if kind is tuple:
        return items
    if issubclass(kind, tuple) and hasattr(kind, "_make"):  # a named tuple
        return code.apply(tuple.__new__, code.constant(kind), items)
    if kind is list or issubclass(kind, tuple):
        return code.apply(kind, items)
    return code.apply(partial(containers.assembled, kind, pattern.keys), items)
