"""The first part of a program: match the call's arguments and its surroundings against the signature."""

import struct
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from firesteel import torch_private
from firesteel.eager import dtype_name
from firesteel.errors import UnsupportedError
from firesteel.ir import machine
from firesteel.ir.index import Formula, Index
from firesteel.ir.machine import Op
from firesteel.ir.signature import LENGTH, Container, Modes, Pattern, Plain, Signature, Size, Tensor
from firesteel.runtime.assembler import BYTE, C_INT, Assembler
from firesteel.runtime.layout import dtype_code

State = Sequence[tuple[dict[Any, Any], Any, Any]]

_PY_EQ = 2
_DICT_TAGS = sys.version_info < (3, 13)  # later, setting an attribute may leave its dict's tag as it was


class Arguments:
    """`tensors` has the slot of each input that an argument supplies; `sizes` those of the ints, unchecked."""

    def __init__(self, code: Assembler, signature: Signature) -> None:
        self._code = code
        self.tensors: dict[int, int] = {}
        self.sizes: list[tuple[int, Index]] = []
        code.require(machine.ARG_COUNT, code.number(len(signature.args)))
        names = tuple(name for name, _ in signature.kwargs)
        if names:
            with code.when(machine.KEYWORDS, code.zero):
                code.miss()
            self._require_equal(machine.KEYWORDS, names)
        else:
            with code.when(machine.KEYWORDS, code.zero, equal=False):
                self._require_length(machine.KEYWORDS, 0)
        for at, pattern in enumerate((*signature.args, *(pattern for _, pattern in signature.kwargs))):
            self._match(code.load(machine.ARGS, 8 * at), pattern)

    def _match(self, value: int, pattern: Pattern) -> None:
        code = self._code
        if isinstance(pattern, Tensor):
            if self.tensors.setdefault(pattern.position, value) != value:
                code.require(value, self.tensors[pattern.position])
        elif isinstance(pattern, Size) and isinstance(pattern.value, Formula):
            self._require_type(value, int)
            overflow = code.slot()
            place = code.compute(Op.ADD, machine.FRAME, code.number(8 * overflow))
            self.sizes.append((code.native("PyLong_AsLongLongAndOverflow", value, place), pattern.value))
            code.require(overflow, code.zero)
        elif isinstance(pattern, (Size, Plain)):
            self._match_plain(value, pattern.value)
        else:
            assert isinstance(pattern, Container)
            self._require_type(value, pattern.kind)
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
            else:
                self._require_equal(value, expected)

    def _items(self, value: int, pattern: Container) -> int:
        """The children as a tuple, which keeps them alive whatever becomes of the container."""
        code = self._code
        if issubclass(pattern.kind, tuple):
            return value
        if pattern.kind is list:
            return code.apply(tuple, value)
        if pattern.kind is dict:
            self._require_equal(code.apply(tuple, value), tuple(pattern.keys))
            return code.apply(tuple, code.apply(dict.values, value))
        items = code.apply(partial(_children, registered(pattern.kind).flatten_fn, pattern.keys), value)
        self._require_type(items, tuple)
        return items

    def _require_type(self, value: int, kind: type) -> None:
        self._code.require(self._code.load(value, 8 * machine.TYPE_WORD), self._code.constant(kind))

    def _require_length(self, items: int, length: int) -> None:
        self._code.require(self._code.load(items, 8 * machine.LENGTH_WORD), self._code.number(length))

    def _require_equal(self, value: int, expected: Any) -> None:
        code = self._code
        equal = code.native("PyObject_RichCompareBool", value, code.constant(expected), code.number(_PY_EQ), mask=C_INT)
        code.require(equal, code.number(1))


def registered(kind: type) -> Any:
    node = torch_private.pytree_node(kind)
    if node is None:
        raise UnsupportedError(f"{kind.__qualname__} is not registered as a pytree node. Import its library first.")
    return node


def _children(flatten: Any, context: Any, container: Any) -> tuple[Any, ...] | None:
    children, found = flatten(container)
    return tuple(children) if found == context else None


def current_modes(device: str = "cpu") -> Modes:
    autocast = dtype_name(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None
    return Modes(dtype_name(torch.get_default_dtype()), autocast, torch_private.forward_grad_state()[2])


def check_modes(code: Assembler, modes: Modes) -> None:
    """The default dtype and autocast must be as `modes` says, and no dispatch mode may be waiting for operators."""
    code.require(code.native(torch_private.DISPATCH_MODES_SYMBOL), code.zero)
    expected = {
        torch_private.DEFAULT_DTYPE_SYMBOL: dtype_code(getattr(torch, modes.default_dtype)),
        torch_private.AUTOCAST_SYMBOL: int(modes.autocast is not None),
    }
    if modes.autocast is not None:
        expected[torch_private.AUTOCAST_DTYPE_SYMBOL] = dtype_code(getattr(torch, modes.autocast))
    for symbol, value in expected.items():
        code.require(code.native(symbol, mask=BYTE), code.number(value))


def check_state(code: Assembler, state: State) -> None:
    tables: dict[int, list[int]] = {}
    lengths: dict[int, int] = {}
    for table, key, expected in state:
        if key is LENGTH:
            lengths[code.address_of(table)] = expected
            tables.setdefault(code.address_of(table), [])
        elif isinstance(table, dict):
            tables.setdefault(code.address_of(table), []).extend((code.address_of(key), code.address_of(expected)))
        else:
            code.require(code.apply(table.get, code.constant(key)), code.constant(expected))
    if not tables:
        return
    records, end = [], 4 + 5 * len(tables)
    for address, entries in tables.items():
        records += [address, -1, end, len(entries) // 2, lengths.get(address, -1)]
        end += len(entries)
    code.emit(Op.STATE, end, 0 if _DICT_TAGS else -1, len(tables), *records)
    for entries in tables.values():
        code.emit(*entries)
