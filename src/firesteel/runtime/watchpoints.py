"""Guards on objects that are the same in every call, as words of memory that stay as they are while the guards hold.

A model has thousands of such guards. A word that has changed only means that its guards must be looked at again.
"""

import ctypes
import operator
import sys
import types
from array import array
from collections import OrderedDict, deque
from collections.abc import Sequence
from itertools import chain
from typing import Any

from firesteel.ir import access
from firesteel.ir.access import ABSENT
from firesteel.ir.machine import DICT_TAG_WORD, ITEMS_WORD, LENGTH_WORD, TYPE_WORD
from firesteel.ir.signature import Guard, Plain, is_fixed

Words = list[tuple[int, int]]  # addresses, each with what it holds. Each proves that the next can be read.

DICT_TAGS = sys.version_info < (3, 13)  # later, setting an attribute may leave its dict's tag as it was
_NEVER = -1  # what no watched word holds
_MANAGED_DICT_WORD = -3
_memory: Any = memoryview((ctypes.c_char * (1 << 60)).from_address(0)).cast("B").cast("q")


def holds(guard: Guard) -> bool:
    """For one that `is_fixed`."""
    try:
        return matches(guard.expected, guard.operation(*[x.value for x in guard.operands]))  # type: ignore[union-attr]
    except Exception:
        return False


def matches(expected: Any, value: Any) -> bool:
    return value is expected.value or (type(expected) is Plain and access.is_same(value, expected.value))


def _word(x: Any, at: int) -> tuple[int, int]:
    return id(x) + 8 * at, _memory[(id(x) >> 3) + at]


class Watchpoints:
    """`pairs` and `lookups` are what `Op.WATCH` reads. `others` are the guards that each call must evaluate."""

    def __init__(self, guards: Sequence[Guard]) -> None:
        self.others: list[Guard] = []
        self._groups: list[tuple[int, list[Guard]]] = []  # for each pair: the first pair of its group, and its guards
        self._kept: dict[int, Any] = {}  # by first pair, the objects whose addresses are compared
        self._tables: dict[int, array[int]] = {}  # by pair, for a dict: its address, a count, and the entries
        words: Words = []
        by_dict: dict[int, list[Guard]] = {}
        for guard in guards:
            if not is_fixed(guard):
                self.others.append(guard)
            elif guard.operation is dict.get:
                by_dict.setdefault(id(guard.operands[0].value), []).append(guard)  # type: ignore[union-attr]
            elif found := self._words(guard, len(words)):
                self._groups += [(len(words), [guard])] * len(found)
                words += found
            else:
                self.others.append(guard)
        for address, group in by_dict.items():
            self._tables[len(words)] = array("q", [address, len(group), *self._entries(group, len(words))])
            self._groups.append((len(words), group))
            words.append((address + 8 * DICT_TAG_WORD, _NEVER))
        self.pairs = array("q", chain.from_iterable(words))
        self.lookups = array("q", bytes(8 * len(words)))
        for at, table in self._tables.items():
            self.lookups[at] = table.buffer_info()[0]
        self._indices = [address >> 3 for address, _ in words]
        # Things may have changed since the trace, as during a build in the background.
        for at in {first for first, _ in self._groups}.difference(self._tables):
            if not holds(self._groups[at][1][0]):
                self.pairs[2 * at + 1] = _NEVER

    def _entries(self, group: list[Guard], first: int, now: bool = False) -> list[int]:
        """Each key, its value or 0, and whether an equal value will do."""
        operands: Any = [guard.operands for guard in group]
        expected: Any = [guard.expected for guard in group]
        found = [dict.get(x[0].value, x[1].value, ABSENT) for x in operands] if now else [x.value for x in expected]
        self._kept[first] = found
        return [
            word
            for (_, key, _), pattern, value in zip(operands, expected, found, strict=True)
            for word in (id(key.value), 0 if value is ABSENT else id(value), type(pattern) is Plain)
        ]

    def _words(self, guard: Guard, first: int) -> Words:
        """None at all if no words stand for the guard."""
        if not guard.operands:
            return []
        operands: Any = guard.operands
        operation, x, key = guard.operation, operands[0].value, operands[-1].value
        if operation is type:
            return [_word(x, TYPE_WORD)]
        if operation in (access.length_of, access.is_filled) and isinstance(x, (dict, list, deque)):
            return [_word(x, LENGTH_WORD)]
        if operation is access.attributes_of:
            offset = type(x).__dictoffset__
            word = _word(x, offset // 8 if offset > 0 else _MANAGED_DICT_WORD) if offset else (0, 0)
            return [word] if word[1] == id(guard.expected.value) else []  # type: ignore[union-attr]
        if operation in (access.items_of, access.has_member) and isinstance(x, dict) and DICT_TAGS:
            reorders = operation is access.items_of and isinstance(x, OrderedDict) and len(x) > 1
            return [] if reorders else [_word(x, DICT_TAG_WORD)]
        if operation is access.item_at and isinstance(x, list) and -len(x) <= key < len(x):
            self._kept[first] = item = access.item_at(x, key)
            length, items = _word(x, LENGTH_WORD), _word(x, ITEMS_WORD)
            return [length, items, (items[1] + 8 * (key % length[1]), id(item))]
        if operation is access.field_of and _is_stored(x, key):
            self._kept[first] = value = access.field_of(x, key)
            inside = [_word(x, at) for at in range(2, type(x).__basicsize__ // 8)]
            return [word for word in inside if word[1] == id(value)]
        return []

    def rearm(self, at: int) -> bool:
        """A word has changed. If its guards still hold, watch the words as they are now."""
        first, group = self._groups[at]
        if first in self._tables:
            tag = _memory[self._indices[first]]
            if not all(map(holds, group)):
                return False
            self._tables[first][2:] = array("q", self._entries(group, first, now=True))
            words = [(self.pairs[2 * first], tag if DICT_TAGS else _NEVER)]
        else:
            self.pairs[2 * first + 1] = _NEVER  # the objects that it compared with are let go
            words = self._words(group[0], first)
            if not holds(group[0]) or len(words) != sum(x[0] == first for x in self._groups[first : first + 8]):
                return False
        self.pairs[2 * first : 2 * (first + len(words))] = array("q", chain.from_iterable(words))
        self._indices[first : first + len(words)] = [address >> 3 for address, _ in words]
        return True

    def hold(self) -> bool:
        """What `Op.WATCH` does, in Python."""
        if all(map(operator.eq, map(_memory.__getitem__, self._indices), self.pairs[1::2])):
            return True
        return all(
            _memory[self._indices[at]] == self.pairs[2 * at + 1] or self.rearm(at) for at in range(len(self._groups))
        )


def _is_stored(x: Any, name: str) -> bool:
    """Whether the field is a plain reference inside the object."""
    if type(x) in (types.CellType, types.FunctionType):
        return name in ("cell_contents", "__code__", "__defaults__", "__kwdefaults__")
    return access.is_mutable_class(type(x)) and type(getattr(type(x), name, None)) is types.MemberDescriptorType
