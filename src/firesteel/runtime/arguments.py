"""The first part of a program: match the call's arguments and its surroundings against the signature."""

import operator
import struct
from array import array
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import torch

from firesteel.ir import access, bytecode
from firesteel.ir.bytecode import Op
from firesteel.ir.index import SMALLEST_SYMBOL, Formula, Index
from firesteel.ir.signature import (
    Container,
    Guard,
    Known,
    Modes,
    Object,
    Pattern,
    Plain,
    Same,
    Signature,
    Size,
    Tensor,
    is_fixed,
)
from firesteel.pytorch import containers, roomy, torch_private
from firesteel.runtime import watchpoints
from firesteel.runtime.assembler import BYTE, C_INT, WHOLE, Assembler
from firesteel.runtime.direct import direct
from firesteel.runtime.layout import dtype_code
from firesteel.runtime.native import function_address

_PY_EQ = 2
_MANY_GUARDS = 100
# These mean the same whatever has become of the fixed objects, so they may come before the guards on those.
_LOOKUPS = (
    dict.get,
    operator.call,
    access.itself,
    access.attributes_of,
    access.item_at,
    access.length_of,
    access.is_filled,
)


class Arguments:
    """Holds slots: `tensors` for the inputs that a call supplies, `sizes` for its ints (unchecked), and `registers`.

    A call passes through the variants in turn, so what most often tells them apart is looked at first: the arguments,
    and the objects and tensors that they hold.
    """

    def __init__(
        self, code: Assembler, signature: Signature, examples: Sequence[torch.Tensor], more: Sequence[Guard] = ()
    ) -> None:
        self._code, self._signature, self._examples = code, signature, examples
        self._previewed: set[Any] = set()
        self.kinds: dict[int, type] = {}  # of the objects in the registers
        self.tensors: dict[int, int] = {}
        self.sizes: list[tuple[int, Index]] = []
        self.registers: dict[int, int] = {}
        count = len(signature.args)
        code.require(bytecode.ARG_COUNT, code.number(count))
        keywords = self._keywords(signature)
        for at, pattern in enumerate(signature.args):
            self._match(code.load(bytecode.ARGS, 8 * at), pattern)
        for value, (_, pattern) in zip(keywords, signature.kwargs, strict=True):
            self._match(value, pattern)
        watched = watchpoints.Watchpoints([*signature.guards, *more])
        early = [*takewhile(lambda x: x.operation in _LOOKUPS, (x for x in watched.others if not is_fixed(x)))]
        for guard in early:
            self._check(guard)
        self._watch(watched)
        done = {*map(id, early)}
        for guard in watched.others:
            if id(guard) not in done:
                self._check(guard)

    def _check(self, guard: Guard) -> None:
        function, operands = direct(guard.operation, guard.operands, self.kinds, guard.expected)
        slots = [self._operand(x) for x in operands]
        self._match(slots[0] if function is access.itself else self._code.ask(function, *slots), guard.expected)

    def _preview(self, position: int) -> None:
        """Miss now for a wrong size, rather than after many guards. `Inputs` makes the whole check, after them all."""
        code, spec = self._code, self._signature.inputs[position]
        if len(self._signature.guards) < _MANY_GUARDS or spec.shape in self._previewed:
            return
        self._previewed.add(spec.shape)
        kind = code.load(self.tensors[position], 8 * bytecode.TYPE_WORD)
        with code.when(kind, code.constant(roomy.Roomy), equal=False):
            self._require_sizes(position)

    def _require_sizes(self, position: int) -> None:
        code, spec = self._code, self._signature.inputs[position]
        dtype, sizes = getattr(torch, spec.dtype), [code.slot() for _ in spec.shape]
        code.emit(Op.TENSOR, code.slot(bytecode.TENSOR_SLOTS), self.tensors[position])
        code.emit(code.address_of(type(self._examples[position])), dtype_code(dtype), dtype.itemsize, len(sizes))
        for slot in (*sizes, *[code.ignored] * len(sizes)):
            code.emit(slot, slot)
        for slot, size in zip(sizes, spec.shape, strict=True):
            if isinstance(size, int):
                code.require(slot, code.number(size))
            elif size.op == "symbol":
                code.require_at_least(slot, code.number(SMALLEST_SYMBOL))

    def _keywords(self, signature: Signature) -> list[int]:
        code, names, first = self._code, tuple(name for name, _ in signature.kwargs), 8 * len(signature.args)
        if not names:
            with code.when(bytecode.KEYWORDS, code.zero, equal=False):
                self._require_length(bytecode.KEYWORDS, 0)
            return []
        with code.when(bytecode.KEYWORDS, code.zero):
            code.miss()
        self._require_length(bytecode.KEYWORDS, len(names))
        slots = [code.load(bytecode.ARGS, first + 8 * at) for at in range(len(names))]
        with code.when(self._equal(bytecode.KEYWORDS, names), code.number(1), equal=False):
            if signature.ordered or len(names) == 1:
                code.miss()
            else:
                offsets = code.load(code.ask(partial(_offsets, names), bytecode.KEYWORDS), 8 * bytecode.ITEMS_WORD)
                for at, slot in enumerate(slots):
                    code.load(code.compute(Op.ADD, bytecode.ARGS, code.load(offsets, 8 * at)), first, into=slot)
        return slots

    def _watch(self, watched: watchpoints.Watchpoints) -> None:
        code, start = self._code, len(self._code.words)
        if watched.lookups:
            tables = code.address_of_words(watched.pairs), code.address_of_words(watched.lookups)
            code.emit(
                Op.WATCH,
                changed := code.slot(),
                len(watched.lookups) // bytecode.WATCH_BLOCK,
                *tables,
                0 if watchpoints.DICT_TAGS else -1,
                *(at // bytecode.WATCH_BLOCK for at in (watched.twins.start, watched.twins.stop)),
            )
            with code.when(changed, code.number(-1), equal=False):
                code.require(holds := code.apply(watched.rearm, boxed := code.box(changed)), code.constant(True))
                code.drop(holds)
                code.drop(boxed)
                code.jump_back(start)

    def _operand(self, pattern: Any) -> int:
        if isinstance(pattern, Tensor):
            return self.tensors[pattern.position]
        return self.registers[pattern.register] if isinstance(pattern, Known) else self._code.constant(pattern.value)

    def _match(self, value: int, pattern: Pattern) -> None:
        code = self._code
        if isinstance(pattern, Tensor):
            if self.tensors.setdefault(pattern.position, value) != value:
                code.require(value, self.tensors[pattern.position])
            self._preview(pattern.position)
        elif isinstance(pattern, Size) and isinstance(pattern.value, Formula):
            self._require_type(value, int)
            overflow = code.slot()
            place = code.compute(Op.ADD, bytecode.FRAME, code.number(8 * overflow))
            self.sizes.append((code.native("PyLong_AsLongLongAndOverflow", value, place), pattern.value))
            code.require(overflow, code.zero)
        elif isinstance(pattern, (Size, Plain)):
            self._match_plain(value, pattern.value)
        elif isinstance(pattern, (Same, Known)):
            code.require(value, self._operand(pattern))
        else:
            assert isinstance(pattern, (Object, Container))
            self._require_type(value, pattern.kind)
            if pattern.register is not None:
                self.registers[pattern.register], self.kinds[pattern.register] = value, pattern.kind
            if isinstance(pattern, Container):
                items = self._items(value, pattern)
                self._require_length(items, len(pattern.children))
                for at, child in enumerate(pattern.children):
                    self._match(code.tuple_item(items, at), child)

    def _match_plain(self, value: int, expected: Any) -> None:
        code = self._code
        with code.when(value, code.constant(expected), equal=False):
            self._require_type(value, type(expected))
            if isinstance(expected, (float, complex)):
                parts = (expected,) if isinstance(expected, float) else (expected.real, expected.imag)
                for at, part in enumerate(parts):
                    (bits,) = struct.unpack("q", struct.pack("d", part))
                    code.require(code.load(value, object.__basicsize__ + 8 * at), code.number(bits))
            elif isinstance(expected, tuple) and not all(type(part) is str for part in expected):
                code.require(code.ask(access.is_same, value, code.constant(expected)), code.constant(True))
            else:
                code.require(self._equal(value, expected), code.number(1))

    def _items(self, value: int, pattern: Container) -> int:
        """The children as a tuple, which keeps them alive whatever becomes of the container."""
        code = self._code
        if issubclass(pattern.kind, tuple):
            return value
        if pattern.kind is list:
            return code.apply(tuple, value)
        if pattern.kind is dict:
            code.require(self._equal(code.apply(tuple, value), tuple(pattern.keys)), code.number(1))
            return code.apply(tuple, code.apply(dict.values, value))
        items = code.apply(partial(containers.children_of, pattern.kind, pattern.keys), value)
        self._require_type(items, tuple)
        return items

    def _require_type(self, value: int, kind: type) -> None:
        self._code.require(self._code.load(value, 8 * bytecode.TYPE_WORD), self._code.constant(kind))

    def _require_length(self, items: int, length: int) -> None:
        self._code.require(self._code.load(items, 8 * bytecode.LENGTH_WORD), self._code.number(length))

    def _equal(self, value: int, expected: Any) -> int:
        code = self._code
        return code.native("PyObject_RichCompareBool", value, code.constant(expected), code.number(_PY_EQ), mask=C_INT)


def _offsets(names: tuple[str, ...], given: tuple[str, ...]) -> "array[int]":
    """Where each keyword's value lies among those that are given, in bytes."""
    return array("q", [8 * given.index(name) for name in names])


def check_modes(code: Assembler, modes: Modes) -> list[Guard]:
    """No dispatch mode or JIT tracer may be waiting for operators. Returns the guards that complete the check."""
    expected = [
        (torch_private.DISPATCH_MODES_SYMBOL, 0, WHOLE, 0),
        (torch_private.KEY_INCLUDED_SYMBOL, torch_private.JIT_TRACER_KEY, BYTE, 0),
        (torch_private.DEFAULT_DTYPE_SYMBOL, 0, BYTE, dtype_code(getattr(torch, modes.default_dtype))),
        (torch_private.AUTOCAST_SYMBOL, 0, BYTE, modes.autocast is not None),
    ]
    if modes.function_modes is not None:
        expected.append((torch_private.FUNCTION_MODES_SYMBOL, 0, WHOLE, modes.function_modes))
    if modes.autocast is not None:
        expected.append((torch_private.AUTOCAST_DTYPE_SYMBOL, 0, BYTE, dtype_code(getattr(torch, modes.autocast))))
    code.emit(Op.EXPECT, len(expected))
    for symbol, *rest in expected:
        code.emit(function_address(symbol), *rest)
    table, level = torch_private.dual_level()
    return [Guard(dict.get, (Same(table), Plain(level), Same(access.ABSENT)), Plain(modes.dual_level))]
