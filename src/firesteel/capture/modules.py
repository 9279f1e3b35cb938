"""The state of modules: what a variant relies on, and what tracing must leave as it found it."""

import enum
import functools
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from firesteel.capture.operators import leaves
from firesteel.ir.signature import LENGTH
from firesteel.torch_private import MODULE_HOOKS, MODULE_TABLES

Entry = tuple[dict[Any, Any], Any, Any]
_ABSENT = object()
# PyTorch's own layers in these files behave alike in training, unless their `forward` names the flag.
_MODELESS = frozenset(
    kind.__module__
    for kind in (nn.ReLU, nn.Sequential, nn.Conv2d, nn.Flatten, nn.Linear, nn.LayerNorm, nn.MaxPool2d, nn.Embedding)
)
_SETTINGS = (type(None), int, float, complex, str, tuple, enum.Enum, torch.dtype, FunctionType, BuiltinFunctionType)
_SEARCHED = 256  # a longer dict or list is taken for data, and not searched for modules or tensors


@functools.cache
def _bookkeeping() -> frozenset[str]:
    return frozenset(vars(nn.Module()))


class Modules:
    """Watches the modules that a program reaches."""

    def __init__(self, programs: list[Any]) -> None:
        self.seen: dict[int, nn.Module] = {}
        self.ran: dict[int, nn.Module] = {}
        self.roots: set[int] = set()
        self.saved: dict[int, tuple[Any, Any]] = {}  # each dict or list, with a copy from before the trace
        self.bindings: list[tuple[Any, Any, Any]] = []  # tensors and modules outside modules: holder, key, object
        self.assigned: set[tuple[int, Any]] = set()  # what the program itself sets: the id of a table, and a key
        self._reach(programs)

    def _reach(self, programs: list[Any]) -> None:
        """Find the modules and tensors that the programs name, since they may use modules without calling them."""
        pending, visited = [(x, True) for x in programs], set()
        while pending:
            x, named = pending.pop()
            if id(x) in visited:
                continue
            visited.add(id(x))
            if isinstance(x, nn.Module):
                self.add_root(x)
            elif isinstance(x, functools.partial):
                pending += [(part, True) for part in (x.func, *x.args, *x.keywords.values())]
            elif isinstance(x, MethodType):
                pending += [(x.__self__, True), (x.__func__, True)]
            elif named:
                for holder, key, found in _bindings_in(x):
                    if isinstance(found, (nn.Module, torch.Tensor)):
                        self.bindings.append((holder, key, found))
                    pending.append((found, isinstance(x, FunctionType) or isinstance(found, FunctionType)))

    def add_root(self, root: nn.Module) -> None:
        self.roots.add(id(root))
        self.ran[id(root)] = root
        pending = [root]
        while pending:
            module = pending.pop()
            if id(module) in self.seen:
                continue
            self.seen[id(module)] = module
            attributes = vars(module)
            tables = [attributes, *[attributes[name] for name in MODULE_TABLES]]
            others = [attributes[name] for name in attributes.keys() - _bookkeeping()]
            for table in tables + [x for x in others if type(x) in (dict, list)]:
                if type(table) is list or isinstance(table, dict):
                    self.saved[id(table)] = table, table.copy()
            pending += module.children()

    @contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.get_ident()

        def note(module: nn.Module, args: Any) -> None:
            if threading.get_ident() == thread:
                if id(module) not in self.seen:
                    self.add_root(module)
                self.ran[id(module)] = module

        with nn.modules.module.register_module_forward_pre_hook(note):
            yield

    def restore(self, was_read: Callable[[Any], bool], varies: Callable[[Any], bool]) -> str | None:
        """Undo every assignment. Returns the name of an attribute that carries tensors from call to call, if any."""
        carried = None
        for table, before in self.saved.values():
            is_list = type(table) is list
            now, then = (dict(enumerate(table)), dict(enumerate(before))) if is_list else (table, before)
            if len(now) == len(then) and all(now.get(key, _ABSENT) is old for key, old in then.items()):
                continue
            for key in {*now, *then}:
                old, new = then.get(key), now.get(key)
                if old is not new:
                    self.assigned.add((id(table), key))
                changed = [*map(id, _contents(old))] != [*map(id, _contents(new))]
                if changed and (any(map(was_read, _contents(old))) or any(map(varies, _contents(new)))):
                    carried = carried or str(key)
            table.clear()
            table.extend(before) if is_list else table.update(before)
        for holder, key, old in self.bindings:
            if was_read(old) and _rebind(holder, key, old):
                carried = carried or str(key)
        return carried

    def state(self, used: Collection[int]) -> tuple[Entry, ...]:
        """What must stay as it is. `used` has the id of each tensor that the program read from outside."""
        entries = [x for x in self.bindings if type(x[0]) is dict and (id(x[2]) in used or id(x[2]) in self.ran)]
        needed = set(self.ran)
        for module in self._children_first():
            attributes, ran = vars(module), id(module) in self.ran
            parameters, buffers, children = (attributes[name] for name in MODULE_TABLES)
            others = [attributes[name] for name in attributes.keys() - _bookkeeping()]
            own = [
                (table, key, x)
                for table in (parameters, buffers, attributes, *[x for x in others if type(x) is dict])
                if isinstance(table, dict)
                for key, x in table.items()
                if id(x) in used or (ran and x is None and table is parameters)
            ]
            if isinstance(children, dict):
                own += [(children, key, child) for key, child in children.items() if id(child) in needed]
            if own and isinstance(module, (nn.Sequential, nn.ModuleList)) and str(len(children)) not in children:
                own.append((children, str(len(children)), None))
            if id(module) in self.roots or ((ran or own) and _may_read_training(module)):
                own.append((attributes, "training", module.training))
            if ran:
                own += [(attributes[name], *hook) for name in MODULE_HOOKS for hook in attributes[name].items()]
            if (ran or own) and not isinstance(module, torch.fx.GraphModule):
                own += self._settings(attributes)
                own += [(attributes[name], LENGTH, len(attributes[name])) for name in MODULE_HOOKS if ran]
            if own:
                needed.add(id(module))
            entries += own
        return tuple(entries)

    def _settings(self, attributes: dict[str, Any]) -> list[Entry]:
        """A module's plain attributes, but for those that the program sets, such as a counter or a cache."""
        return [
            (attributes, name, x)
            for name, x in attributes.items()
            if name not in _bookkeeping() and isinstance(x, _SETTINGS) and (id(attributes), name) not in self.assigned
        ]

    def _children_first(self) -> list[nn.Module]:
        order, visited = [], set()
        pending = [(module, False) for module in self.seen.values()]
        while pending:
            module, done = pending.pop()
            if done:
                order.append(module)
            elif id(module) not in visited and id(module) in self.seen:
                visited.add(id(module))
                pending += [(module, True), *[(child, False) for child in module.children()]]
        return order


def _bindings_in(x: Any) -> list[tuple[Any, Any, Any]]:
    """What a function names, or a container or a plain object holds."""
    if isinstance(x, FunctionType):
        if (x.__module__ or "").partition(".")[0] in ("torch", "firesteel") and not hasattr(x, "__wrapped__"):
            return []
        found = [(x.__globals__, name, x.__globals__[name]) for name in x.__code__.co_names if name in x.__globals__]
        found = [entry for entry in found if not isinstance(entry[2], FunctionType) or entry[2].__globals__ is entry[0]]
        cells = []
        for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is empty
                cells.append((cell, name, cell.cell_contents))
        return [*found, *cells]
    if type(x) not in (dict, list, tuple):
        x = {} if isinstance(x, (type, ModuleType, torch.Tensor)) else getattr(x, "__dict__", {})
    pairs = x.items() if type(x) is dict else enumerate(x) if type(x) in (list, tuple) else ()
    return [(x, key, value) for key, value in pairs] if len(x) <= _SEARCHED else []


def _rebind(holder: Any, key: Any, old: Any) -> bool:
    """Put `old` back, and say whether something else had taken its place."""
    if isinstance(holder, CellType):
        now, holder.cell_contents = holder.cell_contents, old
        return now is not old
    now = holder.get(key) if type(holder) is dict else holder[key] if key < len(holder) else None
    if now is not old and (type(holder) is dict or key < len(holder)):
        holder[key] = old
    return now is not old


def _contents(x: Any) -> list[Any]:
    return leaves(list(x.values()) if type(x) is dict else x)


def _may_read_training(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__module__ not in _MODELESS or "training" in kind.forward.__code__.co_names
