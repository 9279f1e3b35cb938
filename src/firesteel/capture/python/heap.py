"""All that a program reads and writes outside the call: attributes, functions, and whatever C code can reach."""

import threading
import types
import weakref
from collections import deque
from collections.abc import Collection, Hashable, Iterable
from typing import Any

import torch

from firesteel.capture.python import values
from firesteel.capture.python.entry import Entry, Field
from firesteel.capture.python.items import Items
from firesteel.capture.python.objects import ATTRIBUTES, CLASS, STARTED, TensorInputs
from firesteel.capture.python.values import BUFFERS, INERT
from firesteel.capture.result import Untraceable
from firesteel.ir import access
from firesteel.ir.access import ABSENT
from firesteel.ir.signature import Guard, Same
from firesteel.pytorch.torch_private import MODULE_TABLES, is_wrapper

# CPython looks these up by itself. The first three matter even where a class lacks them.
_SPECIAL_METHODS = tuple(
    f"__{name}__"
    for name in """getattr bool len getattribute setattr delattr call getitem setitem delitem missing iter next contains
    enter exit eq ne lt le gt ge neg abs invert int float index add sub mul matmul truediv floordiv mod pow and or radd
    rsub rmul rmatmul rtruediv iadd isub imul get set""".split()
)
_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)


class Heap(Items):
    def __init__(self, inputs: TensorInputs, changing: Collection[Hashable], scalars: bool) -> None:
        super().__init__(inputs, changing, scalars)
        self.made: dict[int, Any] = {}  # modules that the program has made itself
        self.settled: set[tuple[int, str]] = set()  # attributes, by the id of an entry's object, that have been read
        self.numbers: dict[Hashable, Any] = {}  # the run-time scalars that have been computed, by how
        self._classes: set[type] = set()  # whose special methods have been read
        self._lookups: dict[tuple[type, str], Any] = {}

    def find(self, x: Any) -> Entry | None:
        """The entry of an object, unless the program has made it. Modules and classes are pinned on first sight."""
        entry = self.entries.get(id(x))
        if entry is None:
            kind = type(x)
            if issubclass(kind, (type, types.ModuleType)):
                return self.pin(x, x.__name__)
            if issubclass(kind, torch.nn.Module) and id(x) not in self.made:
                if MODULE_TABLES[0] in access.attributes_of(x):
                    return self.pin(x, kind.__name__)
                self.made[id(x)] = x  # its constructor has yet to run
        return entry

    def everything(self, items: Iterable[Any], attributes: bool = False, seen: set[int] | None = None) -> None:
        """All that C code can reach from `items` through containers. With `attributes`, it may read those too."""
        for x in items:
            kind = type(x)
            if kind in INERT:
                continue
            if issubclass(kind, torch.Tensor):
                self.tensor(x)
                continue
            entry = self.container(x)
            inside: list[Any] = []
            if entry is not None:
                self.require_known(entry, is_inside=seen is not None)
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

    def tensor(self, x: torch.Tensor) -> None:
        """The program may use it. A wrapper is no input: its attributes say what it is."""
        if not is_wrapper(type(x)):
            self.inputs.use(x)
        elif (entry := self.entries.get(id(x))) and entry.attributes is None:
            self.class_of(entry)
            self.everything(self._all_attributes(x, entry), attributes=True)

    def requires_grad(self, x: torch.Tensor) -> bool:
        if entry := self.entries.get(id(x)):
            self.field(entry, Field("requires_grad"), replaceable=False)
        return x.requires_grad

    def _all_attributes(self, x: Any, entry: Entry | None) -> list[Any]:
        if self.inputs.is_stand_in(x):
            return []
        slots = values.slots_of(type(x))
        for name in slots:
            self.attribute(x, name)
        if entry is not None and type(x).__dictoffset__:
            self.contents(self.attributes(entry))
        table = access.attributes_of(x) if type(x).__dictoffset__ else {}
        return [*table.values(), *[access.field_of(x, name) for name in slots]]

    def require_known(self, entry: Entry, is_inside: bool = False) -> None:
        """C code is about to use the object, so it must hold no state that a guard cannot see."""
        x = entry.value
        if values.hides_state(x, is_inside):
            raise Untraceable(f"the program uses {entry.name}, a {type(x).__name__} whose state cannot be followed")

    def class_attribute(self, kind: type, name: str, after: type | None = None) -> Any:
        """What the class, or the first of its bases that has it, holds under `name`."""
        if after is None and (known := self._lookups.get((kind, name), self)) is not self:
            return known
        value: Any = ABSENT
        for base in kind.__mro__[kind.__mro__.index(after) + 1 if after in kind.__mro__ else 0 :]:
            if access.is_mutable_class(base):
                self.item(self.attributes(self.pin(base, base.__name__)), name)
            if (value := type.__getattribute__(base, "__dict__").get(name, ABSENT)) is not ABSENT:
                break
        if after is None:
            self._lookups[kind, name] = value
        return value

    def special_methods(self, kind: type) -> None:
        if kind not in self._classes:
            self._classes.add(kind)
            if access.is_mutable_class(kind):
                present = {name for base in kind.__mro__ if access.is_mutable_class(base) for name in vars(base)}
                for name in (*_SPECIAL_METHODS[:3], *filter(present.__contains__, _SPECIAL_METHODS[3:])):
                    self.class_attribute(kind, name)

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
                self.observe(holder, ATTRIBUTES, access.attributes_of, (entry.source,), table, f"{entry.name}.__dict__")
            entry.attributes = dict_entry = self.entries[id(table)]
            if not known:
                dict_entry.name, dict_entry.style = entry.name, "."
                dict_entry.owner = x if issubclass(type(x), type) else None
        return entry.attributes

    def attribute(self, x: Any, name: str) -> None:
        kind = type(x)
        if kind is super:
            if (instance := x.__self__) is not None:
                descriptor = self.class_attribute(x.__self_class__, name, x.__thisclass__)
                if type(descriptor) in _FIELDS and (entry := self.find(instance)):
                    self.field(entry, Field(name))
            return
        descriptor = self.class_attribute(kind, name)
        self.special_methods(kind)
        entry = self.find(x)
        if entry is not None and kind in weakref.ProxyTypes:
            self.require_known(entry)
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
            if descriptor is not ABSENT or isinstance(x, threading.local):
                self.attributes(entry)
        elif issubclass(kind, BUFFERS):
            self.contents(entry)
        elif type(descriptor) in _FIELDS:
            if name != "__class__":
                self.field(entry, Field(name), replaceable=type(descriptor) is types.MemberDescriptorType)
        elif self._has_attributes(x) and not hasattr(type(descriptor), "__set__"):
            self.item(self.attributes(entry), name)

    def class_of(self, entry: Entry) -> None:
        x = entry.value
        if CLASS not in entry.read and type(entry.source) is Same and access.is_mutable_class(type(x)):
            entry.read[CLASS] = self.guard(type, (entry.source,), Same(type(x)), f"the class of {entry.name}")

    def _has_attributes(self, x: Any) -> bool:
        return type(x).__dictoffset__ != 0 or isinstance(x, threading.local)

    def function(self, function: types.FunctionType, may_change: bool) -> None:
        """A function that the program did not make is starting."""
        entry = self.entries.get(id(function)) or self.pin(function, function.__qualname__)
        if STARTED in entry.read:
            return
        entry.read[STARTED] = None
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self.pin(cell, name)
        if not may_change:
            return
        self.field(entry, Field("__code__"), replaceable=False)
        if function.__defaults__:
            self.field(entry, Field("__defaults__"), replaceable=False)
        if function.__kwdefaults__:
            self.field(entry, Field("__kwdefaults__"), replaceable=False)
            self.keyword_defaults(function, replaceable=False)  # they have been passed already

    def set_attribute(self, x: Any, name: str, deleting: bool = False) -> None:
        descriptor = self.class_attribute(type(x), name)
        entry = self.find(x)
        if entry is None:
            return
        if type(x) in weakref.ProxyTypes:
            self.require_known(entry)
        self.class_of(entry)
        if type(descriptor) is types.MemberDescriptorType or (type(x) is types.CellType and name == "cell_contents"):
            self.write(entry, Field(name), deleting)
        elif type(descriptor) is types.GetSetDescriptorType:
            raise Untraceable(f"the program assigns to {entry.name}.{name}")
        elif self._has_attributes(x) and not hasattr(type(descriptor), "__set__"):
            self.write(self.attributes(entry), name, deleting)
            if isinstance(x, type):
                self._lookups.clear()
                self.settled.clear()

    def undo(self) -> None:
        for entry in self.entries.values():
            if entry.whole or entry.written or entry.replaced or entry.appended is not None:
                entry.undo()

    def close(self) -> None:
        guards = self.guards
        vars(self).clear()
        self.guards, self.is_open = guards, False

    def pending(self) -> list[int]:
        """The ids of the objects now in the places that `undo` will restore."""
        return [id(x.get(key)) for x in self.entries.values() for key in (*x.written, *x.replaced)]

    def finish(self) -> None:
        for entry in self.entries.values():
            for key, line in entry.present.items():
                if key not in entry.read:
                    operands, name = (entry.source, self.operand(key)), f"whether there is {entry.name_of(key)}"
                    self.guards.append(Guard(access.has_member, operands, Same(True), name, line))

    def count_writes(self) -> int:
        """A number that grows with each write."""
        return sum(
            len(x.written) + len(x.deferred) + x.has_changed() + (x.appended is not None and 1 + len(x.value))
            for x in self.entries.values()
        )
