"""The objects that a program finds rather than makes, with a guard for each thing that it reads in them.

An object is *pinned* if the variant is bound to that very one. Otherwise each call finds its own by the same reads, and
keeps it in a register: so it is with arguments, and with what lies in a place that keeps changing.
"""

import copy
import functools
import operator
import sys
import threading
import types
from collections import deque
from collections.abc import Collection, Hashable, Iterable
from typing import Any, Protocol

import numpy
import torch

from firesteel.capture.origin import line_of
from firesteel.capture.python import values
from firesteel.capture.python.entry import CONTENTS, Entry, Field, copy_of
from firesteel.capture.python.values import BUFFERS, INERT
from firesteel.capture.result import Untraceable
from firesteel.ir import access
from firesteel.ir.access import ABSENT
from firesteel.ir.signature import Container, Guard, Known, Object, Pattern, Plain, Same
from firesteel.torch_private import MODULE_TABLES

# The fields through which C code reaches other objects on a program's behalf.
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinFunctionType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
}
_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_ABSENT = Same(ABSENT)
_plain_name = functools.lru_cache(4096)(Plain)
# What can be read of an object beside its items and fields.
LENGTH, _TRUTH, _CLASS, _ATTRIBUTES, _STARTED = (Field(f"<{name}>") for name in ("len", "bool", "type", "vars", "call"))


class Inputs(Protocol):
    """What the heap needs of the trace."""

    def supply(self, x: torch.Tensor, name: str, place: Hashable, replaceable: bool) -> tuple[Pattern, torch.Tensor]:
        """Make the tensor an input that each call finds anew. Also gives what the program must see in its stead."""

    def use(self, x: torch.Tensor) -> None:
        """The program may look at the tensor's sizes or dtype."""

    def scalar(self, register: int, example: Any, name: str) -> Any:
        """What stands for the number in a register."""

    def is_stand_in(self, x: Any) -> bool: ...


class Heap:
    def __init__(self, inputs: Inputs, changing: Collection[Hashable], scalars: bool) -> None:
        self.inputs, self.changing = inputs, changing
        self.scalars = scalars  # whether a number may become a run-time scalar
        self.entries: dict[int, Entry] = {}
        self.guards: list[Guard] = []
        self.originals: dict[int, Any] = {}  # what each register holds in this call
        self.made: dict[int, Any] = {}  # modules that the program has made itself
        self.is_open = True  # until the trace ends
        self.frame: types.FrameType | None = None  # that is reading
        self.settled: set[tuple[int, str]] = set()  # attributes, by the id of an entry's object, that have been read
        self._located: tuple[Any, int, str] = None, 0, ""
        self._unopened: list[Entry] = []
        self._lookups: dict[tuple[type, str], Any] = {}

    # Guards

    def register(self, value: Any) -> int:
        self.originals[number := len(self.originals)] = value
        return number

    def original(self, entry: Entry) -> Any:
        """The caller's object, of which the entry's may be a copy."""
        return self.originals[entry.source.register] if type(entry.source) is Known else entry.value

    def guard(
        self, operation: Any, operands: tuple[Pattern, ...], expected: Pattern, name: str, place: Hashable = None
    ) -> Guard:
        guard = tuple.__new__(Guard, (operation, operands, expected, name, self.line(), place))
        self.guards.append(guard)
        return guard

    def line(self) -> str:
        """The user's line that is reading."""
        frame = self.frame or sys._getframe(1)
        if frame is not self._located[0] or frame.f_lasti != self._located[1]:
            self._located = frame, frame.f_lasti, line_of(frame)
        return self._located[2]

    def pin(self, value: Any, name: str) -> Entry:
        entry = self.entries.get(id(value))
        if entry is None:
            self.open(entry := self.enter(value, Same(value), name, id(value), pinned=True))
        elif type(entry.source) is not Same:
            self.guard(access.itself, (entry.source,), Same(value), entry.name)
        return entry

    def enter(
        self, value: Any, source: Pattern, name: str, place: Hashable, pinned: bool, rooted: bool = False
    ) -> Entry:
        self.entries[id(value)] = entry = Entry(value, source, name, place, pinned, rooted)
        return entry

    def open_new(self) -> None:
        """Follow `describe` with this, once the guard that finds the objects has been added."""
        while self._unopened:
            self.open(self._unopened.pop())

    def open(self, entry: Entry) -> None:
        """Take in what C code would reach through the object."""
        value = entry.value
        for name in _PARTS.get(type(value), ()):
            part = getattr(value, name)
            if type(entry.source) is not Same:
                self.field(entry, Field(name), replaceable=False)
            elif type(part) is tuple:
                self._pin_all(part, entry.name)
            elif not values.is_value(part):
                self.pin(part, type(part).__name__ if name == "__self__" else entry.name)
        if type(value) is types.MappingProxyType:
            self.pin(access.behind(value), entry.name)

    def _pin_all(self, items: tuple[Any, ...], name: str) -> None:
        for at, x in enumerate(items):
            if issubclass(type(x), tuple):
                self._pin_all(x, f"{name}[{at}]")
            elif not values.is_value(x):
                self.pin(x, f"{name}[{at}]")

    def describe(
        self, x: Any, name: str, place: Hashable, holder: Entry, replaceable: bool, changes: bool = False
    ) -> tuple[Pattern, Any]:
        """What a later call must find in this place, and what the program must see there now."""
        kind, changes = type(x), changes or place in self.changing
        if changes and replaceable and self.scalars and values.is_number(x):
            register = self.register(x)
            return Object(kind, register), self.inputs.scalar(register, x, name)
        if values.is_value(x):
            return (Same(x) if x is None or kind is bool or x is ABSENT else Plain(x)), x
        entry = self.entries.get(id(x))
        pinned = (holder.pinned and not changes) or values.has_identity(x)
        if issubclass(kind, torch.Tensor) and (not pinned if entry is None else type(entry.source) is not Same):
            return self.inputs.supply(x, name, place, replaceable)
        if entry is not None:
            return entry.source, x
        if issubclass(kind, tuple):
            if pinned:
                self._pin_all(x, name)
                return (Plain(x) if values.is_value_tuple(x) else Same(x)), x
            parts = [
                self.describe(part, f"{name}[{at}]", (place, at), holder, replaceable, changes)
                for at, part in enumerate(x)
            ]
            same = all(seen is part for (_, seen), part in zip(parts, x, strict=True))
            seen = x if same else access.new_object(kind, [seen for _, seen in parts])
            return Container(kind, tuple([pattern for pattern, _ in parts])), seen
        if pinned:
            return self.pin(x, name).source, x
        register = self.register(x)
        self._unopened.append(self.enter(x, Known(register), name, place, pinned=False, rooted=holder.rooted))
        return Object(kind, register), x

    def observe(
        self, holder: Entry, key: Any, operation: Any, operands: tuple[Pattern, ...], x: Any, name: str,
        replaceable: bool = False,
    ) -> Any:  # fmt: skip
        """Guard one read of `holder` that has given `x`. Returns what the program must see."""
        place = holder.place, key
        expected, seen = self.describe(x, name, place, holder, replaceable)
        holder.read[key] = self.guard(operation, operands, expected, name, place)
        if self._unopened:
            self.open_new()
        return seen

    def _read(self, entry: Entry, key: Any, operation: Any, operands: Any, name: str, replaceable: bool = True) -> None:
        x = entry.get(key)
        if type(x) in INERT or not self.inputs.is_stand_in(
            x
        ):  # which can lie only in a class that the program has made
            seen = self.observe(entry, key, operation, (entry.source, *operands), x, name, replaceable)
            if seen is not x:
                entry.replace(key, seen)

    def operand(self, x: Any) -> Pattern:
        """A key or another argument of a guard's operation."""
        if self.inputs.is_stand_in(x):
            raise Untraceable("the program looks something up by a tensor's identity")
        entry = self.entries.get(id(x))
        return Plain(x) if entry is None else entry.source

    # Containers

    def find(self, x: Any) -> Entry | None:
        """The entry of an object, unless the program has made it. Modules and classes need no way to be known by."""
        entry = self.entries.get(id(x))
        if entry is None:
            kind = type(x)
            if kind is types.MappingProxyType:
                return self.find(access.behind(x))
            if issubclass(kind, (type, types.ModuleType)):
                return self.pin(x, x.__name__)
            if issubclass(kind, torch.nn.Module) and id(x) not in self.made:
                if MODULE_TABLES[0] in access.attributes_of(x):
                    return self.pin(x, kind.__name__)
                self.made[id(x)] = x  # its constructor has yet to run
        return entry

    def item(self, entry: Entry, key: Any) -> None:
        """One item of a dict."""
        if key not in entry.read and key not in entry.written and not entry.whole:
            operand = _plain_name(key) if type(key) is str else self.operand(key)
            if not dict.__contains__(entry.value, key):  # most reads are of this kind, so it has a short way
                operands, place = (entry.source, operand, _ABSENT), (entry.place, key)
                entry.read[key] = self.guard(dict.get, operands, _ABSENT, entry.name_of(key), place)
                return
            self._read(entry, key, dict.get, (operand, _ABSENT), entry.name_of(key))
            if entry.style == "." and key in MODULE_TABLES and (table := self.entries.get(id(entry.get(key)))):
                table.name, table.style = entry.name, "."

    def member(self, entry: Entry, key: Any) -> None:
        """Whether a dict or a set has `key`."""
        if entry.whole or key in entry.read or key in entry.written:
            return
        if not isinstance(entry.value, dict):
            found = access.has_member(entry.value, key)
            name = f"whether {entry.name} has {key!r}" if type(key) in INERT else f"what {entry.name} has"
            entry.read[key] = self.guard(access.has_member, (entry.source, self.operand(key)), Same(found), name)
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
            if at in entry.replaced:  # by its other index, which only the length ties to this one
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
        elif not entry.whole and _TRUTH not in entry.read:
            filled = access.length_of(entry.value) if entry.appended is None else entry.appended
            name = f"whether {entry.name} has items"
            entry.read[_TRUTH] = self.guard(access.is_filled, (entry.source,), Same(filled > 0), name)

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
                self._read(entry, at, access.item_at, (Plain(at),), entry.name_of(at))

    def everything(self, items: Iterable[Any], attributes: bool = False, seen: set[int] | None = None) -> None:
        """All that C code can reach from `items` through containers. With `attributes`, it may read those too."""
        for x in items:
            kind = type(x)
            if kind in INERT:
                continue
            if issubclass(kind, torch.Tensor):
                self.inputs.use(x)
                continue
            entry = self.entries.get(id(x)) or (self.find(x) if kind is types.MappingProxyType else None)
            inside: list[Any] = []
            if entry is not None:
                self.require_known(entry)
                self.contents(entry)
                x, kind = entry.value, type(entry.value)
            if issubclass(kind, dict):
                inside += dict.values(x)
            elif issubclass(kind, (tuple, list, deque)):
                inside += access.items_of(x)
            if (attributes or kind is types.SimpleNamespace) and not issubclass(kind, (type, types.ModuleType)):
                inside += self._all_attributes(x, entry)
            if inside and id(x) not in (seen := set() if seen is None else seen):
                seen.add(id(x))
                self.everything(inside, attributes, seen)

    def _all_attributes(self, x: Any, entry: Entry | None) -> list[Any]:
        slots = values.slots_of(type(x))
        for name in slots:
            self.attribute(x, name)
        if entry is not None and type(x).__dictoffset__:
            self.contents(self.attributes(entry))
        table = access.attributes_of(x) if type(x).__dictoffset__ else {}
        return [*table.values(), *[access.field_of(x, name) for name in slots]]

    def require_known(self, entry: Entry) -> None:
        """C code is about to use the object, so it must hold no state that a guard cannot see."""
        x = entry.value
        base = access.native_base(type(x))
        if hasattr(base, "__next__") or base is memoryview or (base is numpy.ndarray and x.dtype.hasobject):
            raise Untraceable(f"the program uses {entry.name}, a {type(x).__name__} whose state cannot be followed")

    # Attributes

    def class_attribute(self, kind: type, name: str, after: type | None = None) -> Any:
        """What the class, or the first of its bases that has it, holds under `name`."""
        if after is None and (known := self._lookups.get((kind, name), self)) is not self:
            return known
        found: Any = ABSENT
        for base in kind.__mro__[kind.__mro__.index(after) + 1 if after in kind.__mro__ else 0 :]:
            if access.is_mutable_class(base):
                self.item(self.attributes(self.pin(base, base.__name__)), name)
            if (found := type.__getattribute__(base, "__dict__").get(name, ABSENT)) is not ABSENT:
                break
        if after is None:
            self._lookups[kind, name] = found
        return found

    def attributes(self, entry: Entry) -> Entry:
        """The entry of the dict that holds an object's attributes."""
        if entry.attributes is None:
            x = entry.value
            table = access.attributes_of(x)
            known = id(table) in self.entries
            if issubclass(type(x), (type, types.ModuleType)):
                self.pin(table, entry.name)
            else:
                holder = entry
                if isinstance(x, threading.local):  # each thread has a dict of its own
                    holder = Entry(x, entry.source, entry.name, entry.place, False, entry.rooted)
                self.observe(
                    holder, _ATTRIBUTES, access.attributes_of, (entry.source,), table, f"{entry.name}.__dict__"
                )
            entry.attributes = found = self.entries[id(table)]
            if not known:
                found.name, found.style = entry.name, "."
                found.owner = x if issubclass(type(x), type) else None
        return entry.attributes

    def attribute(self, x: Any, name: str) -> None:
        kind = type(x)
        if kind is super:
            if (instance := x.__self__) is not None:
                found = self.class_attribute(x.__self_class__, name, x.__thisclass__)
                if type(found) in _FIELDS and (entry := self.find(instance)):
                    self.field(entry, Field(name))
            return
        found = self.class_attribute(kind, name)
        entry = self.find(x)
        if entry is None or (entry.copied and name != "__dict__"):
            return
        self.settled.add((id(x), name))
        if issubclass(kind, type):
            self.class_attribute(x, name)
            if name == "__dict__":
                self.attributes(entry)
            return
        self.class_of(entry)
        if name == "__dict__":
            if found is not ABSENT or isinstance(x, threading.local):
                self.attributes(entry)
        elif issubclass(kind, BUFFERS):
            self.contents(entry)
        elif type(found) in _FIELDS:
            if name != "__class__":
                self.field(entry, Field(name), replaceable=type(found) is types.MemberDescriptorType)
        elif self._has_attributes(x) and not hasattr(type(found), "__set__"):
            self.item(self.attributes(entry), name)

    def class_of(self, entry: Entry) -> None:
        x = entry.value
        if _CLASS not in entry.read and type(entry.source) is Same and access.is_mutable_class(type(x)):
            entry.read[_CLASS] = self.guard(type, (entry.source,), Same(type(x)), f"the class of {entry.name}")

    def _has_attributes(self, x: Any) -> bool:
        return type(x).__dictoffset__ != 0 or isinstance(x, threading.local)

    def field(self, entry: Entry, key: Field, replaceable: bool = True) -> None:
        if key not in entry.read and key not in entry.written:
            x, again = entry.get(key), entry.get(key)
            if x is not again and not (values.is_value(x) or values.is_value_tuple(x)):
                raise Untraceable(f"the program reads {entry.name}.{key}, which is another object each time")
            name = entry.name if key == CONTENTS else f"{entry.name}.{key}"
            replaceable = replaceable and (key == CONTENTS or access.is_mutable_class(type(entry.value)))
            self._read(entry, key, access.field_of, (Plain(str(key)),), name, replaceable)

    def function(self, function: types.FunctionType, may_change: bool) -> None:
        """A function that the program did not make is starting."""
        entry = self.pin(function, function.__qualname__)
        if _STARTED in entry.read:
            return
        entry.read[_STARTED] = None
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self.pin(cell, name)
        if not may_change:
            return
        self.field(entry, Field("__code__"), replaceable=False)
        if function.__defaults__:
            self.field(entry, Field("__defaults__"), replaceable=False)
        if defaults := function.__kwdefaults__:
            self.field(entry, Field("__kwdefaults__"), replaceable=False)
            table = self.entries[id(defaults)]
            for key in defaults.keys() - table.read.keys():  # they have been passed already, so none can be replaced
                self._read(table, key, dict.get, (Plain(key), _ABSENT), table.name_of(key), replaceable=False)

    # Writes

    def write(self, entry: Entry, key: Any, deleting: bool = False) -> None:
        """The program is about to set or delete an item of a dict, or a field."""
        if deleting:
            self.field(entry, key) if type(key) is Field else self.contents(entry)
        if key not in entry.written and (type(key) is Field or not entry.whole):
            self.operand(key)
            entry.written[key] = entry.get(key)
        if entry.owner is not None:
            self._lookups.clear()
            self.settled.clear()

    def append(self, entry: Entry) -> None:
        """The program is about to add to the end of a list or a deque, which need not read what is there."""
        if getattr(entry.value, "maxlen", None) is not None:
            self.contents(entry)
        elif not entry.whole and entry.appended is None:
            entry.appended = access.length_of(entry.value)

    def set_attribute(self, x: Any, name: str, deleting: bool = False) -> None:
        found = self.class_attribute(type(x), name)
        entry = self.find(x)
        if entry is None:
            return
        self.class_of(entry)
        if type(found) is types.MemberDescriptorType or (type(x) is types.CellType and name == "cell_contents"):
            self.write(entry, Field(name), deleting)
        elif type(found) is types.GetSetDescriptorType:
            raise Untraceable(f"the program assigns to {entry.name}.{name}")
        elif self._has_attributes(x) and not hasattr(type(found), "__set__"):
            self.write(self.attributes(entry), name, deleting)

    def undo(self) -> None:
        for entry in self.entries.values():
            if entry.whole or entry.written or entry.replaced or entry.appended is not None:
                entry.undo()

    def close(self) -> None:
        guards = self.guards
        vars(self).clear()
        self.guards, self.is_open = guards, False

    def count_writes(self) -> int:
        changed = [x for x in self.entries.values() if x.written or x.appended is not None or x.has_changed()]
        return sum(1 + len(x.written) + (x.appended is not None and access.length_of(x.value)) for x in changed)

    def finish(self) -> None:
        for entry in self.entries.values():
            for key, line in entry.present.items():
                if key not in entry.read:
                    operands, name = (entry.source, self.operand(key)), f"whether there is {entry.name_of(key)}"
                    self.guards.append(Guard(access.has_member, operands, Same(True), name, line))
