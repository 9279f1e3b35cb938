"""The state of modules: what a variant relies on, and what tracing must leave as it found it."""

import functools
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from firesteel.capture.operators import leaves
from firesteel.torch_private import MODULE_HOOKS, MODULE_TABLES

Entry = tuple[dict[Any, Any], Any, Any]
_ABSENT = object()
# PyTorch's own layers in these files behave alike in training, unless their `forward` names the flag.
_MODELESS = frozenset(
    f"torch.nn.modules.{name}"
    for name in ["activation", "container", "conv", "flatten", "linear", "normalization", "padding", "pooling", "sparse", "upsampling"]
)


@functools.cache
def _bookkeeping() -> frozenset[str]:
    return frozenset(vars(nn.Module()))


class Modules:
    """Watches the modules that a program reaches."""

    def __init__(self, function: Any) -> None:
        self.seen: dict[int, nn.Module] = {}
        self.ran: dict[int, nn.Module] = {}
        self.roots: set[int] = set()
        self.saved: dict[int, tuple[Any, Any]] = {}  # each dict or list, with a copy from before the trace
        self.globals: list[Entry] = []
        self._reach(function)

    def _reach(self, function: Any) -> None:
        """Find the modules that `function` names, since it may use them without calling them."""
        pending, visited = [function], set()
        while pending:
            x = pending.pop()
            if id(x) in visited:
                continue
            visited.add(id(x))
            if isinstance(x, nn.Module):
                self.add_root(x)
            elif isinstance(x, functools.partial):
                pending += [x.func, *x.args, *x.keywords.values()]
            elif hasattr(x, "__func__"):
                pending += [x.__self__, x.__func__]
            elif hasattr(x, "__code__") and hasattr(x, "__globals__"):
                for name in x.__code__.co_names:
                    if isinstance(found := x.__globals__.get(name), (nn.Module, torch.Tensor)):
                        self.globals.append((x.__globals__, name, found))
                        pending.append(found)
                for cell in x.__closure__ or ():
                    with suppress(ValueError):
                        pending.append(cell.cell_contents)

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
                if new is not old and (any(map(was_read, _contents(old))) or any(map(varies, _contents(new)))):
                    if [*map(id, _contents(old))] != [*map(id, _contents(new))]:
                        carried = carried or str(key)
            table.clear()
            table.extend(before) if is_list else table.update(before)
        return carried

    def state(self, used: Collection[int]) -> tuple[Entry, ...]:
        """What must stay as it is. `used` has the id of each tensor that the program read from outside."""
        entries = [entry for entry in self.globals if id(entry[2]) in used or id(entry[2]) in self.seen]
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
            if id(module) in self.roots or ((ran or own) and _may_read_training(type(module))):
                own.append((attributes, "training", module.training))
            if ran:
                own += [(attributes[name], *hook) for name in MODULE_HOOKS for hook in attributes[name].items()]
            if own:
                needed.add(id(module))
            entries += own
        return tuple(entries)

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


def _contents(x: Any) -> list[Any]:
    return leaves(list(x.values()) if type(x) is dict else x)


@functools.lru_cache(maxsize=256)
def _may_read_training(kind: Any) -> bool:
    return kind.__module__ not in _MODELESS or "training" in kind.forward.__code__.co_names
