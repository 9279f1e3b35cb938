"""One object from outside a call: what the program has read of it and done to it, and how to undo that."""

from collections.abc import Hashable, Sequence
from typing import Any

from firesteel.capture.python.values import BUFFERS, INERT
from firesteel.ir import access
from firesteel.ir.access import ABSENT
from firesteel.ir.signature import Guard, Pattern


class Field(str):
    """As a key, an attribute that lies in the object itself. It equals no key of a dict."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return type(other) is Field and str.__eq__(self, other)


CONTENTS, GRAD = Field("cell_contents"), Field("grad")


def copy_of(x: Any) -> tuple[Any, ...]:
    """What a container holds, in the form that `access.fill` takes."""
    keys = access.items_of(x)
    return tuple([(key, dict.__getitem__(x, key)) for key in keys]) if isinstance(x, dict) else keys


class Entry:
    style = "[]"  # how its items are named: "[]", "." for attributes, or "" for variables
    owner: type | None = None  # the class whose dict it is
    copied = False  # whether it is the trace's copy of a container among the arguments
    attributes: "Entry | None" = None
    length: Any = None
    whole = False  # whether all that it holds has been read
    before: Any = None  # if so, a copy from that moment. Later changes are found by comparing.
    appended: int | None = None  # its length before the first append
    # Writes that have not been made yet, as an operation of `access` and its other operands. Making one would need
    # the value of a key that keeps changing, or push an item out of a deque.
    deferred: "Sequence[tuple[Any, ...]]" = ()

    def __init__(self, value: Any, source: Pattern, name: str, place: Hashable, pinned: bool, rooted: bool) -> None:
        self.value, self.source, self.name, self.place = value, source, name, place
        self.pinned = pinned  # whether what it holds is pinned, unless that keeps changing
        self.rooted = rooted  # whether it is reached from an argument
        self.read: dict[Any, Guard | None] = {}  # by key, index or field
        self.present: dict[Any, str] = {}  # keys that only have to be there, each with the line that asks
        self.written: dict[Any, Any] = {}  # the old value of each key or field
        self.replaced: dict[Any, tuple[Any, Any]] = {}  # by key: a value, and the stand-in that is there for now

    def name_of(self, key: Any) -> str:
        if self.style == "[]" or type(key) is not str:
            return f"{self.name}[{key!r}]" if type(key) in INERT else f"an item of {self.name}"
        return f"{self.name}.{key}" if self.style else key

    def get(self, key: Any) -> Any:
        x = self.value
        if type(key) is Field:
            return access.field_of(x, str(key))
        if isinstance(x, dict):
            return dict.get(x, key, ABSENT)
        return access.item_at(x, key) if key < access.length_of(x) else ABSENT

    def put(self, key: Any, value: Any) -> None:
        x = self.value
        if self.owner is not None:
            access.set_field(self.owner, key, value)
        elif type(key) is Field:
            access.set_field(x, str(key), value)
        else:
            access.set_item(x, key, value)

    def replace(self, key: Any, stand_in: Any) -> None:
        self.replaced[key] = self.get(key), stand_in
        self.put(key, stand_in)

    def has_changed(self) -> bool:
        """Whether it differs from `before`."""
        if not self.whole:
            return False
        if isinstance(self.value, BUFFERS):
            return not access.is_same(access.bytes_of(self.value), access.bytes_of(self.before))
        now, before = copy_of(self.value), self.before
        if isinstance(self.value, dict):
            now, before = (tuple([part for pair in pairs for part in pair]) for pairs in (now, before))
        return [*map(id, now)] != [*map(id, before)]

    def undo(self) -> None:
        """Leave the object as the trace found it."""
        x = self.value
        if self.has_changed():
            if isinstance(x, BUFFERS):
                self.value[... if hasattr(x, "dtype") else slice(None)] = self.before
            elif not isinstance(x, dict) or not self._restore_items():
                access.fill(x, self.before)
        while self.appended is not None and access.length_of(x) > self.appended:
            access.native_base(type(x)).pop(x)
        for key, old in self.written.items():
            self.put(key, old)
        for key, (old, stand_in) in self.replaced.items():
            if self.get(key) is stand_in:
                self.put(key, old)

    def _restore_items(self) -> bool:
        """Key by key, since other threads may be reading. Says whether that has restored the order too."""
        before = dict(self.before)
        for key in {**dict.fromkeys(access.items_of(self.value)), **before}:
            if self.get(key) is not before.get(key, ABSENT):
                self.put(key, before.get(key, ABSENT))
        return self.owner is not None or access.items_of(self.value) == tuple(before)
