"""The objects that a program finds rather than makes, and the guards by which a later call finds them again.

An object is *pinned* if the variant is bound to that very one. Otherwise each call finds its own by the same reads, and
keeps it in a register: so it is with arguments, and with what lies in a place that keeps changing.
"""

import functools
import sys
import types
from collections.abc import Collection, Hashable, Iterable
from typing import Any, Protocol

import torch

from firesteel.capture.origin import line_of
from firesteel.capture.python import values
from firesteel.capture.python.entry import CONTENTS, GRAD, Entry, Field
from firesteel.capture.python.values import INERT
from firesteel.capture.result import Untraceable
from firesteel.ir import access
from firesteel.ir.access import ABSENT
from firesteel.ir.signature import Container, Guard, Known, Object, Pattern, Plain, Same

# The fields through which C code reaches other objects on a program's behalf.
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinFunctionType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
}
ABSENCE = Same(ABSENT)
# What can be read of an object beside its items and fields.
LENGTH, TRUTH, CLASS, ATTRIBUTES, STARTED = (Field(f"<{name}>") for name in ("len", "bool", "type", "vars", "call"))


class TensorInputs(Protocol):
    """The part of the trace that the heap needs."""

    def supply(self, x: torch.Tensor, name: str, place: Hashable, replaceable: bool) -> tuple[Pattern, torch.Tensor]:
        """Make the tensor an input that each call looks up. Returns its pattern and the program's stand-in for it."""

    def use(self, x: torch.Tensor) -> None:
        """The program may look at the tensor's sizes or dtype."""

    def scalar(self, register: int, example: Any, name: str) -> Any:
        """The stand-in for the number in a register."""

    def is_stand_in(self, x: Any) -> bool: ...


class Objects:
    def __init__(self, inputs: TensorInputs, changing: Collection[Hashable], scalars: bool) -> None:
        self.inputs, self.changing = inputs, changing
        self.scalars = scalars  # whether a number may become a run-time scalar
        self.entries: dict[int, Entry] = {}
        self.guards: list[Guard] = []
        self.originals: dict[int, Any] = {}  # what each register holds in this call
        self.is_open = True  # until the trace ends
        self.frame: types.FrameType | None = None  # the frame that is reading
        self._located: tuple[Any, int, str] = None, 0, ""
        self._unopened: list[Entry] = []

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
        """Guard or pin the objects that C code could reach through this one."""
        value = entry.value
        for name in _PARTS.get(type(value), ()):
            part = getattr(value, name)
            if type(entry.source) is not Same:
                self.field(entry, Field(name), replaceable=False)
            elif type(part) is tuple:
                self.pin_all(part, entry.name)
            elif not values.is_value(part):
                self.pin(part, type(part).__name__ if name == "__self__" else entry.name)
        if type(value) is types.MappingProxyType:
            self.pin(access.behind(value), entry.name)
        elif type(value) is types.FunctionType and type(entry.source) is not Same:
            entry.read[STARTED] = None
            where = (entry.source, Plain("__globals__"))
            self.guard(access.field_of, where, Same(value.__globals__), f"the module of {entry.name}")
            for name in ("__code__", "__closure__", "__defaults__", "__kwdefaults__"):
                self.field(entry, Field(name), replaceable=name == "__defaults__")
            self.keyword_defaults(value, replaceable=True)

    def pin_all(self, items: Iterable[Any], name: str) -> None:
        """Objects that a guard has already settled, as the items of a tuple or the keys of a dict."""
        for at, x in enumerate(items):
            kind = type(x)
            if kind in INERT:
                continue
            if issubclass(kind, (tuple, frozenset)):
                self.pin_all(x, f"{name}[{at}]")
            if kind.__dictoffset__ or not (values.is_value(x) or issubclass(kind, tuple)):
                self.pin(x, f"{name}[{at}]")

    def describe(
        self, x: Any, name: str, place: Hashable, holder: Entry, replaceable: bool, changes: bool = False
    ) -> tuple[Pattern, Any]:
        """The pattern that a later call must match in this place, and the value that the program sees there now."""
        kind, changes = type(x), changes or place in self.changing
        if changes and replaceable and self.scalars and values.is_number(x):
            register = self.register(x)
            return Object(kind, register, x), self.inputs.scalar(register, x, name)
        if kind not in INERT and kind.__dictoffset__ and (values.is_value(x) or issubclass(kind, tuple)):
            self.pin_all([x], name)  # its attributes may change
            return Same(x), x
        if values.is_value(x):
            self.pin_all(x if kind is frozenset else (), name)
            return (Same(x) if x is None or kind is bool or x is ABSENT else Plain(x)), x
        entry = self.entries.get(id(x))
        pinned = (holder.pinned and not changes) or values.has_identity(x)
        if issubclass(kind, torch.Tensor) and (not pinned if entry is None else type(entry.source) is not Same):
            return self.inputs.supply(x, name, place, replaceable)
        if entry is not None:
            return entry.source, x
        if issubclass(kind, tuple):
            if pinned:
                self.pin_all(x, name)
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
        expected, seen = self.describe(x, name, place, holder, replaceable, changes=key is GRAD)
        holder.read[key] = self.guard(operation, operands, expected, name, place)
        if self._unopened:
            self.open_new()
        return seen

    def read(self, entry: Entry, key: Any, operation: Any, operands: Any, name: str, replaceable: bool = True) -> None:
        x = entry.get(key)
        # A stand-in can lie there only in a class that the program has made.
        if type(x) in INERT or not self.inputs.is_stand_in(x):
            seen = self.observe(entry, key, operation, (entry.source, *operands), x, name, replaceable)
            if seen is not x:
                entry.replace(key, seen)

    def operand(self, x: Any) -> Pattern:
        """A key or another argument of a guard's operation."""
        if self.inputs.is_stand_in(x):
            raise Untraceable("the program looks something up by a tensor's identity")
        entry = self.entries.get(id(x))
        return Plain(x) if entry is None else entry.source

    def field(self, entry: Entry, key: Field, replaceable: bool = True) -> None:
        if key not in entry.read and key not in entry.written:
            x, again = entry.get(key), entry.get(key)
            if x is not again and not (values.is_value(x) or values.is_value_tuple(x)):
                raise Untraceable(f"the program reads {entry.name}.{key}, which is another object each time")
            name = entry.name if key == CONTENTS else f"{entry.name}.{key}"
            kind = type(entry.value)
            replaceable &= kind in (types.CellType, types.FunctionType) or access.is_mutable_class(kind)
            self.read(entry, key, access.field_of, (Plain(str(key)),), name, replaceable)

    def keyword_defaults(self, function: types.FunctionType, replaceable: bool) -> None:
        if table := self.entries.get(id(function.__kwdefaults__)):
            for key in [key for key in table.value if key not in table.read]:
                self.read(table, key, dict.get, (Plain(key), ABSENCE), table.name_of(key), replaceable)
