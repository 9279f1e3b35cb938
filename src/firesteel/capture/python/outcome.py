"""A call's result and writes, as the patterns and effects that rebuild them."""

import copy
import functools
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy
import torch

from firesteel.capture.python import values
from firesteel.capture.python.entry import Entry, Field, copy_of
from firesteel.capture.python.heap import Heap
from firesteel.capture.python.objects import LENGTH
from firesteel.capture.python.scalars import concrete, scalar_of
from firesteel.capture.result import Untraceable
from firesteel.capture.symbols import node_of
from firesteel.ir import access
from firesteel.ir.access import ABSENT
from firesteel.ir.signature import Container, Effect, Known, Pattern, Plain, Same
from firesteel.pytorch import containers

_COPIED_BASES = (object, dict, OrderedDict, defaultdict, list, deque, set, types.SimpleNamespace, types.CellType)
_CONSTANT_HOMES = ("inspect", "logging", "typing")


class Effects:
    """`output` gives the pattern of a tensor, a size or a number from a tensor."""

    def __init__(self, heap: Heap, output: Callable[[Any], Pattern], made_code: Collection[int]) -> None:
        self.heap, self.output, self.made_code = heap, output, made_code
        self.effects: list[Effect] = []
        self.writes = False
        self.dicts: list[Any] = []  # that the program has made and leaves behind
        self.rewritten: list[tuple[Entry, Any, Any]] = []  # what it both reads and changes: where, and the new value
        self._made: dict[int, tuple[Any, Pattern | None]] = {}
        self._shared: set[int] = set()

    def describe(self, result: Any) -> Pattern:
        """Describe the result and the writes, starting over whenever an object turns out to occur twice."""
        while True:
            self.effects, self.rewritten, self._made, shared = [], [], {}, len(self._shared)
            pattern = self.pattern(result, is_result=True)
            changed = [entry for entry in list(self.heap.entries.values()) if self._write(entry)]
            if len(self._shared) == shared:
                self._require_apart(changed)
                self.writes = bool(changed)
                return pattern

    def unpinned(self) -> set[Hashable]:
        """The places that a variant should not be bound to, as each of its calls puts something new there."""
        return {
            guard.place
            for entry, key, new in self.rewritten
            if (guard := entry.read[key]) and type(guard.expected) in (Same, Plain)
            if _is_alike(guard.expected.value, new)  # type: ignore[union-attr]
        }

    def keeps(self, x: Any) -> bool:
        """Whether the call leaves behind this object, which the program has made."""
        return id(x) in self._made

    def call(self, function: Any, *arguments: Any) -> None:
        """One more effect, after those of the program's own writes."""
        self._do(function, *map(self.pattern, arguments))

    def assign(self, x: torch.Tensor, name: str, value: Any) -> None:
        self.call(access.set_field, x, name, value)

    def _do(self, operation: Any, *operands: Pattern) -> None:
        self.effects.append(Effect(operation, operands))

    def _make(self, x: Any, operation: Any, *operands: Pattern) -> Pattern:
        self.effects.append(Effect(operation, operands, register := self.heap.register(None)))
        self._made[id(x)] = x, Known(register)
        return Known(register)

    # Values

    def pattern(self, x: Any, is_result: bool = False) -> Pattern:
        kind = type(x)
        if scalar := scalar_of(x):
            return scalar.pattern()
        if values.is_value(x):
            return Same(x) if x is ABSENT else Plain(x)
        entry = self.heap.entries.get(id(x))
        if issubclass(kind, torch.Tensor) and entry is not None and type(entry.source) is Same and not is_result:
            return entry.source
        if issubclass(kind, torch.Tensor) or node_of(x):
            return self.output(x)
        if entry is not None:
            return entry.source
        if id(x) in self._made:
            self._shared.add(id(x)) if self._made[id(x)][1] is None else None
            return self._made[id(x)][1] or Plain(None)
        parts = None if id(x) in self._shared else containers.parts_of(x)
        if parts is None:
            return self._object(x)
        if not issubclass(kind, tuple):
            self._made[id(x)] = x, None
        if isinstance(x, dict):
            self.dicts.append(x)
        keys = concrete(parts[1])
        if kind is dict and not all(values.is_value(key) or values.is_value_tuple(key) for key in keys):
            return self._object(x)
        children = tuple([self.pattern(child, is_result) for child in parts[0]])
        return Container(kind, children, keys, attributes=_attributes_beside(x, keys, parts[0]))

    def _all(self, items: Any) -> Pattern:
        return Container(tuple, tuple(map(self.pattern, items)))

    def _object(self, x: Any) -> Pattern:
        """Something that the program has made, and that is not simply a container."""
        kind, base = type(x), access.native_base(type(x))
        if kind is types.FunctionType and id(x.__code__) in self.made_code:
            return self._function(x)
        if kind is types.MethodType:
            return self._make(x, types.MethodType, self.pattern(x.__func__), self.pattern(x.__self__))
        if kind is slice:
            return self._make(x, slice, *map(self.pattern, (x.start, x.stop, x.step)))
        if kind is functools.partial:
            return self._make(x, access.new_partial, self._all((x.func, *x.args)), self.pattern(dict(x.keywords)))
        if kind is weakref.ref and x.__callback__ is None and x() is not None:
            return self._make(x, weakref.ref, self.pattern(x()))
        if isinstance(x, values.BUFFERS) and not self._shares_memory(x):
            return self._make(x, copy.copy, Same(x))
        if issubclass(kind, tuple):
            made = self._make(x, access.new_object, Same(kind), self._all(x))
        elif isinstance(x, BaseException) and x.__traceback__ is None:
            made = self._make(x, access.new_object, Same(kind), *map(self.pattern, x.args))
        elif base in _COPIED_BASES and not kind.__module__.startswith(_CONSTANT_HOMES):
            if isinstance(x, torch.nn.Module) and id(x) not in self.heap.made:
                return Same(x)
            setting = [x.maxlen] if base is deque else [x.default_factory] if base is defaultdict else []
            made = self._make(x, access.new_object, Same(kind), *map(self.pattern, setting))
            if isinstance(x, values.CONTAINERS):
                self.dicts.append(x)
                self._do(access.fill, made, self._all(copy_of(x)))
        elif callable(x) or base.__module__ == "torch" or kind.__module__.startswith(_CONSTANT_HOMES):
            if type(getattr(x, "__self__", None)) in _COPIED_BASES or isinstance(x, torch.Generator):
                raise Untraceable(f"the program leaves behind a new {kind.__name__}, which cannot be made again")
            return Plain(x)
        elif isinstance(x, types.ModuleType):
            return Same(x)
        else:
            raise Untraceable(f"the program leaves behind a new {kind.__name__}, which cannot be made again")
        self._attributes(x, made)
        return made

    def _attributes(self, x: Any, made: Pattern) -> None:
        for name in ("cell_contents",) if type(x) is types.CellType else values.slots_of(type(x)):
            if (value := access.field_of(x, name)) is not ABSENT:
                self._do(access.set_field, made, Plain(name), self.pattern(value))
        if type(x).__dictoffset__ and (table := access.attributes_of(x)):
            self._do(access.set_attributes, made, Plain(tuple(table)), self._all(table.values()))

    def _function(self, x: types.FunctionType) -> Pattern:
        cells = x.__closure__ or ()
        model = access.new_function(x, tuple([types.CellType() for _ in cells]))
        empty = [cell for cell in cells if id(cell) not in self.heap.entries and id(cell) not in self._made]
        for cell in empty:  # they are filled last, as one may hold the function
            self._make(cell, access.new_object, Same(types.CellType))
        made = self._make(x, access.new_function, Same(model), self._all(cells))
        for cell in empty:
            self._attributes(cell, self.pattern(cell))
        for name in ("__defaults__", "__kwdefaults__"):
            if value := getattr(x, name):
                self._do(access.set_field, made, Plain(name), self.pattern(value))
        self._attributes(x, made)
        return made

    def _shares_memory(self, x: Any) -> bool:
        if not isinstance(x, numpy.ndarray):
            return False
        others = [entry.value for entry in self.heap.entries.values() if isinstance(entry.value, numpy.ndarray)]
        return x.dtype.hasobject or any(numpy.may_share_memory(x, other) for other in others)

    # Writes

    def _write(self, entry: Entry) -> bool:
        """Returns whether the object has been written."""
        if not (entry.written or entry.whole or entry.deferred or entry.appended is not None):
            return False
        x, count, changed = entry.value, len(self.effects), entry.has_changed()
        keys = list(entry.written)
        if changed and isinstance(x, values.BUFFERS):
            raise Untraceable(f"the program writes to {entry.name}, which is no tensor")
        if changed and isinstance(x, dict):
            before, now = dict(entry.before), dict(copy_of(x))
            others = [key for key in before | now if before.get(key, ABSENT) is not now.get(key, ABSENT)]
            kept = [key for key in before if key in now]
            if list(now)[: len(kept)] == kept or entry.owner is not None:
                keys = [key for key in dict.fromkeys([*now, *keys, *others]) if key in entry.written or key in others]
                changed = False
            else:
                self._note(entry, [(key, entry.get(key)) for key in others])
        elif changed and not isinstance(x, set):
            pairs = enumerate(zip(entry.before, copy_of(x), strict=False))
            self._note(entry, [(at, new) for at, (old, new) in pairs if old is not new])
        if changed:
            self._do(access.fill, entry.source, self._all(copy_of(x)))
            keys = [key for key in keys if type(key) is Field]
        elif entry.appended is not None and (added := access.items_of(x)[entry.appended :]):
            self._do(access.extend, entry.source, self._all(added))
            self._note(entry, [(LENGTH, access.length_of(x))])
        self._note(entry, [(key, entry.get(key)) for key in keys])
        for key in keys:
            value = self.pattern(entry.get(key))
            if entry.owner is not None or type(key) is Field:
                self._do(
                    access.set_field, Same(entry.owner) if entry.owner else self.pattern(x), Plain(str(key)), value
                )
            else:
                self._do(access.set_item, entry.source, self.pattern(key), value)
        for operation, *operands in entry.deferred:
            self._do(operation, entry.source, *map(self.pattern, operands))
        return len(self.effects) > count

    def _note(self, entry: Entry, changes: list[tuple[Any, Any]]) -> None:
        for key, new in changes:
            guard = entry.read.get(key)
            if guard and not (type(guard.expected) in (Same, Plain) and _is_unchanged(guard.expected, new)):
                self.rewritten.append((entry, key, new))

    def _require_apart(self, changed: list[Entry]) -> None:
        """Guard that written objects alias in a later call exactly as they did in the trace."""
        kinds = {type(entry.value) for entry in changed}
        alike = [entry for entry in self.heap.entries.values() if type(entry.value) in kinds]
        written = {*map(id, changed)}
        unpinned = sorted((x for x in alike if type(x.source) is Known), key=lambda x: id(x) not in written)
        if not unpinned or len(alike) == 1:
            return
        fixed = [entry for entry in alike if type(entry.source) is Same]
        constants = (
            frozenset([id(entry.value) for entry in fixed]),
            frozenset([id(entry.value) for entry in fixed if id(entry) in written]),
            sum(id(entry) in written for entry in unpinned),
        )
        if not access.are_apart(*constants, *map(self.heap.original, unpinned)):
            raise Untraceable("the program changes a container that it is given under two names")
        operands = (*map(Same, constants), *[entry.source for entry in unpinned])
        self.heap.guard(access.are_apart, operands, Same(True), "whether the objects that it changes are distinct")


def _attributes_beside(x: Any, keys: Any, children: Sequence[Any]) -> tuple[tuple[str, Plain | int], ...] | None:
    """As `Container` has them. None unless these and the children are all that `x` holds."""
    kind = type(x)
    if access.native_base(kind) not in (dict, OrderedDict) or not kind.__dictoffset__ or values.slots_of(kind):
        return None
    names, table = access.items_of(x), access.attributes_of(x)
    if type(keys) not in (list, tuple) or not all(type(key) is str for key in (*keys, *names)) or tuple(keys) != names:
        return None
    if [id(access.item_at(x, name)) for name in names] != [*map(id, children)]:
        return None
    positions = {id(child): at for at, child in enumerate(children)}
    if not all(id(value) in positions or type(value) in values.INERT - {slice} for value in table.values()):
        return None
    return tuple([(name, positions.get(id(value), Plain(value))) for name, value in table.items()])


def _is_unchanged(expected: Any, new: Any) -> bool:
    return new is expected.value or (type(expected) is Plain and values.is_value(new) and new == expected.value)


def _is_alike(old: Any, new: Any) -> bool:
    if values.is_number(old):
        return values.is_number(new) or node_of(new) is not None
    if isinstance(old, torch.Tensor):
        return isinstance(new, torch.Tensor) and not values.has_identity(old)
    return type(old) is type(new) and not values.is_value(old) and not values.has_identity(old)
