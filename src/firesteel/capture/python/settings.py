"""What a call depends on beside objects: PyTorch's settings, context variables, and the order of its keywords."""

import contextvars
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import torch

from firesteel.capture.python import values
from firesteel.capture.python.entry import Entry
from firesteel.capture.python.heap import Heap
from firesteel.capture.result import Untraceable
from firesteel.ir.access import ABSENT, is_same
from firesteel.ir.signature import Guard, Plain, Same
from firesteel.pytorch import torch_private


class TorchSettings:
    def __init__(self, heap: Heap, keywords: Collection[str]) -> None:
        self.heap, self.keywords = heap, frozenset(keywords) if len(keywords) > 1 else frozenset()
        self.has_mapping = False  # whether the program has had its keywords as a dict
        self.ordered = False
        self.locks: dict[Any, int] = {}  # how often each has been acquired and not released
        self._read: dict[tuple[Any, ...], str] = {}  # a getter and its arguments, with the line that calls it
        self._changed: dict[tuple[Any, ...], tuple[Any, Any, str]] = {}  # likewise, with the setter and the old value
        self._seen: dict[contextvars.ContextVar[Any], Any] = {}
        self._variables: dict[contextvars.ContextVar[Any], Any] = {}  # those that are set, with their old values

    def in_torch(self) -> bool:
        """Whether the code that is running is PyTorch's own."""
        return self.heap.frame is not None and self.heap.frame.f_globals.get("__name__", "").startswith("torch.")

    def _has_keywords(self, x: Any) -> bool:
        return issubclass(type(x), dict) and sum(dict.__contains__(x, name) for name in self.keywords) > 1

    def note_arguments(self, given: Iterable[Any]) -> None:
        """The user's code has been given these. Named parameters keep no order."""
        self.has_mapping = any(map(self._has_keywords, given))

    def note_order(self, items: Iterable[Any], depth: int = 3) -> None:
        """The program iterates over `items`. Note if one is its `**kwargs`, is derived from them, or holds them."""
        for x in items if self.has_mapping and depth else ():
            self.ordered |= self._has_keywords(x)
            if type(x) in (tuple, list, dict) and not self.ordered:
                self.note_order(x.values() if type(x) is dict else x, depth - 1)

    def lock(self, lock: Any, method: str) -> None:
        """Count acquires and releases. A variant can neither leave a lock held nor depend on who holds it."""
        if method == "locked" or (method == "release" and not self.locks.get(lock)):
            raise Untraceable("the program depends on whether a lock is taken")
        self.locks[lock] = self.locks.get(lock, 0) + (method == "acquire") - (method == "release")

    def read_grad_mode(self) -> None:
        self._read.setdefault((torch.is_grad_enabled,), self.heap.line())

    def model(self, function: Any, arguments: list[Any]) -> Any:
        """For a function of PyTorch's. `NotImplemented` if it neither gets nor sets a setting."""
        if not all(map(values.is_value, arguments)):
            return NotImplemented
        if torch_private.is_getter(function):
            self._read.setdefault((function, *arguments), self.heap.line())
        elif (getter := torch_private.getter_for(function)) is not None:
            key = (getter, *arguments[:-1])
            try:
                self._changed.setdefault(key, (function, getter(*arguments[:-1]), self.heap.line()))
            except TypeError:
                raise Untraceable(f"the program changes a setting of PyTorch's with {function.__name__}") from None
            self._read.setdefault(key, self.heap.line())
        else:
            return NotImplemented
        return None

    def variable(self, entry: Entry, method: str) -> Any:
        """A method of a context variable. Returns what `get` must give instead, or `ABSENT`.

        The program runs in a copy of the context.
        """
        variable = entry.value
        old = variable.get(ABSENT)
        if method == "set":
            self._variables.setdefault(variable, old)
        if method != "get" or self._variables.get(variable, old) is not old:
            return ABSENT
        if variable not in self._seen:
            operands, get = (entry.source, Same(ABSENT)), contextvars.ContextVar.get
            self._seen[variable] = self.heap.observe(entry, method, get, operands, old, variable.name, True)
            if old is ABSENT and not values.is_value(default := contextvars.Context().run(_default, variable)):
                self.heap.pin(default, variable.name)
        return self._seen[variable]

    def restore(self, context: contextvars.Context) -> Untraceable | None:
        """Put back what the program has left changed, which no variant can repeat."""
        refusal = None
        for (getter, *arguments), (setter, old, line) in self._changed.items():
            if not is_same(getter(*arguments), old):
                setter(*arguments, old)
                refusal = Untraceable(f"the program changes a setting of PyTorch's with {setter.__name__} ({line})")
        for variable, old in self._variables.items():
            if context.get(variable, ABSENT) is not old:
                refusal = Untraceable(f"the program sets the context variable {variable.name}")
        for lock, count in self.locks.items():
            for _ in range(count):
                refusal = Untraceable("the program leaves a lock taken")
                with suppress(RuntimeError):  # it had only tried to take it
                    lock.release()
        return refusal

    def guards(self) -> list[Guard]:
        """Call it once the trace has put its own settings back."""
        guards = []
        for (getter, *arguments), line in self._read.items():
            try:
                value = getter(*arguments)
            except RuntimeError:  # it has asked about the trace's own modes
                continue
            if values.is_value(value) or values.is_value_tuple(value):
                name = "grad mode" if getter is torch.is_grad_enabled else f"torch's {getter.__name__.lstrip('_')}()"
                expected = Same(value) if type(value) is bool else Plain(value)
                guards.append(Guard(getter, tuple(map(Plain, arguments)), expected, name, line))
        return guards


def _default(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return None
