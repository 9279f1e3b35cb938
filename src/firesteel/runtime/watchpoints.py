"""Guards on objects that are the same in every call, as words of memory that stay as they are while the guards hold.

A model has thousands of such guards. A word that has changed only means that its guards must be looked at again.
"""

import sys
import types
from array import array
from collections import OrderedDict, deque
from collections.abc import Sequence
from itertools import chain
from typing import Any

from firesteel.ir import access
from firesteel.ir.access import ABSENT
from firesteel.ir.bytecode import DICT_TAG_WORD, ITEMS_WORD, LENGTH_WORD, TYPE_WORD, WATCH_BLOCK
from firesteel.ir.signature import Guard, Plain, is_fixed
from firesteel.pytorch.torch_private import TENSOR_HOOKS, TensorBase
from firesteel.runtime.snapshots import all_hold

Words = list[tuple[int, int]]  # addresses, each with what it holds

DICT_TAGS = sys.version_info < (3, 13)  # later, setting an attribute may leave its dict's tag as it was
_NEVER = -1  # what no watched word holds
_MANAGED_DICT_WORD = -3
_FILLER = ()  # whose words never change
_OF_LISTS = (access.item_at, access.length_of, access.is_filled)
_memory: Any = access.ADDRESS_SPACE.cast("q")


def matching_values(guards: Sequence[Any]) -> list[Any] | None:
    """Evaluate guards that are all `is_fixed`: what each one's operation gives, or None if one of them fails."""
    values = []
    try:
        for guard in guards:
            values.append(guard.operation(*[x.value for x in guard.operands]))
            if not matches(guard.expected, values[-1]):
                return None
    except Exception:
        return None
    return values


def matches(expected: Any, value: Any) -> bool:
    return value is expected.value or (type(expected) is Plain and access.is_same(value, expected.value))


def _word(x: Any, at: int) -> tuple[int, int]:
    return id(x) + 8 * at, _memory[(id(x) >> 3) + at]


class _Group:
    """Guards that are looked at together, and the pairs that stand for them."""

    __slots__ = ("guards", "kept", "lookup", "pairs")

    def __init__(self, guards: list[Any]) -> None:
        self.guards = guards
        self.pairs: list[int] = []
        self.kept: Any = None  # the objects whose addresses are compared
        self.lookup: array[int] | None = None  # for a dict's items: its address, a count, and the entries

    def words(self) -> tuple[Words, Words]:
        """The current words: those inside the object, and those readable only while the former are unchanged."""
        guard = self.guards[0]
        operation, x, key = guard.operation, guard.operands[0].value, guard.operands[-1].value
        if operation is dict.get:
            return [_word(x, DICT_TAG_WORD) if DICT_TAGS else (id(x) + 8 * TYPE_WORD, _NEVER)], []
        if operation is type:
            return [_word(x, TYPE_WORD)], []
        if isinstance(x, list) and operation in _OF_LISTS:
            return self._of_list(x)
        if operation in (access.length_of, access.is_filled) and isinstance(x, (dict, deque)):
            return [_word(x, LENGTH_WORD)], []
        if operation is access.attributes_of and (offset := type(x).__dictoffset__):
            word = _word(x, offset // 8 if offset > 0 else _MANAGED_DICT_WORD)
            return [word] * (word[1] == id(guard.expected.value)), []
        if operation in (access.items_of, access.has_member) and isinstance(x, dict) and DICT_TAGS:
            reorders = operation is access.items_of and isinstance(x, OrderedDict) and len(x) > 1
            return [_word(x, DICT_TAG_WORD)] * (not reorders), []
        if operation is access.field_of and key in TENSOR_HOOKS and issubclass(type(x), TensorBase):
            self.kept = access.field_of(x, key)  # None is a null pointer, so the word cannot be told by its value
            return [_word(x, at) for at in range(2, TensorBase.__basicsize__ // 8)], []
        if operation is access.field_of and _is_stored(x, key):
            self.kept = value = access.field_of(x, key)
            inside = [_word(x, at) for at in range(2, type(x).__basicsize__ // 8)]
            return [word for word in inside if word[1] == id(value)], []
        return [], []

    def _of_list(self, x: list[Any]) -> tuple[Words, Words]:
        indices = [guard.operands[1].value for guard in self.guards if guard.operation is access.item_at]
        length, items = _word(x, LENGTH_WORD), _word(x, ITEMS_WORD)
        if not all(-length[1] <= at < length[1] for at in indices):
            return [], []
        self.kept = [access.item_at(x, at) for at in indices]
        inside = {items[1] + 8 * (at % length[1]): id(item) for at, item in zip(indices, self.kept, strict=True)}
        return [length, items] if inside else [length], sorted(inside.items())

    def entries(self, values: list[Any]) -> list[int]:
        """Each key, its value or 0, and whether an equal value will do."""
        self.kept = values
        words: list[int] = []
        for guard, value in zip(self.guards, values, strict=True):
            words += id(guard.operands[1].value), 0 if value is ABSENT else id(value), type(guard.expected) is Plain
        return words


class Watchpoints:
    """`pairs` and `lookups` are what `Op.WATCH` reads. `others` are the guards that each call must evaluate."""

    def __init__(self, guards: Sequence[Guard]) -> None:
        self.others: list[Guard] = []
        by_holder: dict[int, list[Guard]] = {}
        # Each entry is a word and its group. Twins are neighbouring words, which one load reads. The sections are:
        # single words inside objects, twins inside objects, twins beyond them, and single words beyond them.
        sections: list[list[Any]] = [[], [], [], []]
        for guard in guards:
            holder = guard.operands[0].value if guard.operands and is_fixed(guard) else None  # type: ignore[union-attr]
            if holder is None:
                self.others.append(guard)
            elif guard.operation is dict.get or (isinstance(holder, list) and guard.operation in _OF_LISTS):
                by_holder.setdefault(id(holder), []).append(guard)
            else:
                self._add(_Group([guard]), sections)
        for shared in by_holder.values():
            self._add(_Group(shared), sections)
        filler = [(_word(_FILLER, at), None) for at in (TYPE_WORD, LENGTH_WORD)] * WATCH_BLOCK
        for section in sections:
            section += filler[: -len(section) % WATCH_BLOCK]
        watched = [*chain.from_iterable(sections)]
        self.twins = range(len(sections[0]), len(watched) - len(sections[-1]))
        self._groups: list[Any] = [group for _, group in watched]
        self.pairs = array("q", chain.from_iterable([word for word, _ in watched]))
        self.lookups = array("q", [x.lookup.buffer_info()[0] if x and x.lookup else 0 for x in self._groups])
        self._inside = 2 * len(sections[0] + sections[1])
        for at, group in enumerate(self._groups):
            if group:
                group.pairs.append(at)

    def _add(self, group: _Group, sections: list[list[Any]]) -> None:
        """No guard is taken on trust: things may have changed since the trace, as during a background build."""
        inside, beyond = group.words()
        if not inside:
            self.others += group.guards
            return
        if is_dict := group.guards[0].operation is dict.get:
            entries = group.entries([guard.expected.value for guard in group.guards])
            group.lookup = array("q", [id(group.guards[0].operands[0].value), len(group.guards), *entries])
        if is_dict or matching_values(group.guards) is None:
            inside[0] = inside[0][0], _NEVER
        if len(inside) == 1 and not beyond:  # nearly every group
            sections[0].append((inside[0], group))
            return
        for section, words in zip(sections, _by_section(inside, beyond), strict=True):
            section += [(word, group) for word in words]

    def rearm(self, at: int) -> bool:
        """A word has changed. If its guards still hold, watch the words as they are now."""
        group = self._groups[at]
        self.pairs[2 * group.pairs[0] + 1] = _NEVER  # the objects that it compared with are released
        sections = _by_section(*group.words())
        words, twins = [*chain.from_iterable(sections)], len(sections[1] + sections[2])
        if (values := matching_values(group.guards)) is None or len(words) != len(group.pairs):
            return False
        if twins != sum(pair in self.twins for pair in group.pairs):
            return False
        if group.lookup:
            group.lookup[2:] = array("q", group.entries(values))
        for pair, (address, word) in reversed([*zip(group.pairs, words, strict=True)]):
            self.pairs[2 * pair], self.pairs[2 * pair + 1] = address, word
        return True

    def hold(self) -> bool:
        """What `Op.WATCH` does, in Python."""
        pairs = memoryview(self.pairs)
        if all_hold(pairs[: self._inside]) and all_hold(pairs[self._inside :]):
            return True
        return all(_memory[pairs[2 * at] >> 3] == pairs[2 * at + 1] or self.rearm(at) for at in range(len(pairs) // 2))


def _by_section(inside: Words, beyond: Words) -> list[Words]:
    near, far = _leading_twins(inside), _leading_twins(beyond)
    return [inside[near:], inside[:near], beyond[:far], beyond[far:]]


def _leading_twins(words: Words) -> int:
    """How many of the first words can be read two at a time."""
    count = 0
    while count + 1 < len(words) and words[count][0] + 8 == words[count + 1][0]:
        count += 2
    return count


def _is_stored(x: Any, name: str) -> bool:
    """Whether the field is a plain reference inside the object."""
    if type(x) in (types.CellType, types.FunctionType):
        return name in ("cell_contents", "__code__", "__defaults__", "__kwdefaults__")
    return access.is_mutable_class(type(x)) and type(getattr(type(x), name, None)) is types.MemberDescriptorType
