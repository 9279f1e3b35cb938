"""Reading and writing the items of lists, dicts, sets and deques, with no more guards than that takes."""

import copy
import functools
import operator
import types
from collections import deque
from typing import Any

from firesteel.capture.python.entry import Entry, Field, copy_of
from firesteel.capture.python.objects import ABSENCE, LENGTH, TRUTH, Objects
from firesteel.capture.python.scalars import concrete
from firesteel.capture.python.values import BUFFERS, INERT
from firesteel.ir import access
from firesteel.ir.access import ABSENT
from firesteel.ir.signature import Plain, Same
from firesteel.pytorch.torch_private import MODULE_TABLES

_plain_name = functools.lru_cache(4096)(Plain)


class Items(Objects):
    def container(self, x: Any) -> Entry | None:
        """The entry that holds the items of `x`, with all that the program has put there."""
        entry = self.entries.get(id(access.behind(x) if type(x) is types.MappingProxyType else x))
        if entry is not None and entry.deferred:
            deferred, entry.deferred = entry.deferred, ()
            for operation, *operands in deferred:
                if operation is access.set_item:
                    operands[0] = concrete(operands[0])
                self.write(entry, operands[0]) if isinstance(entry.value, dict) else self.contents(entry)
                operation(entry.value, *operands)
        return entry

    def item(self, entry: Entry, key: Any) -> None:
        """One item of a dict."""
        if key not in entry.read and key not in entry.written and not entry.whole:
            operand = _plain_name(key) if type(key) is str else self.operand(key)
            if not dict.__contains__(entry.value, key):  # most reads are of this kind, so it has a short way
                operands, place = (entry.source, operand, ABSENCE), (entry.place, key)
                entry.read[key] = self.guard(dict.get, operands, ABSENCE, entry.name_of(key), place)
                return
            self.read(entry, key, dict.get, (operand, ABSENCE), entry.name_of(key))
            if entry.style == "." and key in MODULE_TABLES and (table := self.entries.get(id(entry.get(key)))):
                table.name, table.style = entry.name, "."

    def member(self, entry: Entry, key: Any) -> None:
        """Whether a dict or a set has `key`."""
        if entry.whole or key in entry.read or key in entry.written:
            return
        if not isinstance(entry.value, dict):
            present = access.has_member(entry.value, key)
            name = f"whether {entry.name} has {key!r}" if type(key) in INERT else f"what {entry.name} has"
            entry.read[key] = self.guard(access.has_member, (entry.source, self.operand(key)), Same(present), name)
        elif dict.__contains__(entry.value, key):
            entry.present.setdefault(key, self.line())
        else:
            self.item(entry, key)

    def index(self, entry: Entry, index: int) -> None:
        """One item of a list or a deque."""
        length = access.length_of(entry.value)
        first = length if entry.appended is None else entry.appended
        if entry.whole or not -length <= index < first:
            self.contents(entry)
        elif (at := index % length) < first and (key := index if index >= 0 else at - first) not in entry.read:
            if at in entry.replaced:  # replaced under its other index, so guard the length that links them
                operator.index(self.length(entry))
                return
            x, operands = entry.get(at), (entry.source, Plain(key))
            if (seen := self.observe(entry, key, access.item_at, operands, x, entry.name_of(key), True)) is not x:
                entry.replace(at, seen)

    def length(self, entry: Entry) -> Any:
        """How many items a container has, which may be a run-time scalar."""
        if entry.written:
            self.contents(entry)
        now = access.length_of(entry.value)
        if entry.whole:
            return now
        first = now if entry.appended is None else entry.appended
        if LENGTH not in entry.read:
            name = f"the length of {entry.name}"
            entry.length = self.observe(entry, LENGTH, access.length_of, (entry.source,), first, name, True)
        return entry.length + (now - first) if now != first else entry.length

    def truth(self, entry: Entry) -> None:
        if entry.written:
            self.contents(entry)
        elif not entry.whole and TRUTH not in entry.read:
            filled = access.length_of(entry.value) if entry.appended is None else entry.appended
            name = f"whether {entry.name} has items"
            entry.read[TRUTH] = self.guard(access.is_filled, (entry.source,), Same(filled > 0), name)

    def contents(self, entry: Entry) -> None:
        """All the items of a container. From here on, C code may do with it what it likes."""
        x = entry.value
        if entry.whole:
            return
        if isinstance(x, BUFFERS):
            entry.whole, entry.before = True, copy.copy(x)
            self.guard(access.bytes_of, (entry.source,), Plain(access.bytes_of(x)), f"the contents of {entry.name}")
            return
        if isinstance(x, set):
            self.guard(frozenset, (entry.source,), Plain(frozenset(access.items_of(x))), f"the items of {entry.name}")
            self.pin_all(access.items_of(x), entry.name)
        elif isinstance(x, dict):
            self._all_items(entry)
        elif isinstance(x, (list, deque)):
            self._all_elements(entry)
        else:
            return
        entry.whole, entry.before = True, copy_of(x)

    def _all_items(self, entry: Entry) -> None:
        x, written = entry.value, entry.written
        keys = tuple([key for key in access.items_of(x) if written.get(key) is not ABSENT])
        self.guard(access.items_of, (entry.source,), Plain(keys), f"the keys of {entry.name}")
        self.pin_all(keys, f"{entry.name}.keys()")
        for key in keys:
            self.item(entry, key)

    def _all_elements(self, entry: Entry) -> None:
        x = entry.value
        count = access.length_of(x) if entry.appended is None else entry.appended
        self.guard(access.length_of, (entry.source,), Plain(count), f"the length of {entry.name}")
        if isinstance(x, deque):
            self.field(entry, Field("maxlen"), replaceable=False)
        for at in range(count):
            if at not in entry.read and at not in entry.replaced:
                self.read(entry, at, access.item_at, (Plain(at),), entry.name_of(at))

    def write(self, entry: Entry, key: Any, deleting: bool = False) -> None:
        """The program is about to set or delete an item of a dict, or a field."""
        if deleting:
            self.field(entry, key) if type(key) is Field else self.contents(entry)
        if key not in entry.written and (type(key) is Field or not entry.whole):
            self.operand(key)
            entry.written[key] = entry.get(key)

    def defer(self, entry: Entry, operation: Any, *operands: Any) -> None:
        entry.deferred = [*entry.deferred, (operation, *operands)]

    def append(self, entry: Entry) -> None:
        """The program is about to add to the end of a list or a deque, which need not read what is there."""
        if getattr(entry.value, "maxlen", None) is not None:
            self.contents(entry)
        elif not entry.whole and entry.appended is None:
            entry.appended = access.length_of(entry.value)
