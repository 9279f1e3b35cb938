"""A compiled function or method, as `firesteel.compile` makes it."""

import functools
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from firesteel.capture.result import Untraceable
from firesteel.driver.dispatch import Dispatcher
from firesteel.driver.interception import Lease, intercepting
from firesteel.driver.options import Options
from firesteel.driver.pipeline import TracedVariant, trace_variant
from firesteel.driver.platforms import refuse
from firesteel.driver.report import Ledger, Report
from firesteel.driver.specialization import Invocation, obstacle_in_modes
from firesteel.driver.tracing import is_traced
from firesteel.pytorch import torch_private
from firesteel.tune.source import tuned_schedules

_UNUSED = "it has not been called, other than from another program while that was traced"


class Compiled(Dispatcher):
    """A compiled program. Call it as you would the original, which is `__wrapped__`."""

    _STEP_DOWN_NOTE = " Any modules that it calls are still compiled."

    def __init__(self, program: Callable[..., Any], options: Options, ledger: Ledger | None = None) -> None:
        if options.calibration and ledger is None:  # what is compiled on its behalf shares its ledger, and this
            whole = weakref.proxy(self)
            options = replace(options, calibration=options.calibration.of(lambda: whole._callable()))
        super().__init__(program, options, ledger or Ledger(_UNUSED))
        self._methods: dict[int, Method] = {}  # as a method, it has variants for each instance
        self._modules: Any = Modules(options, self._ledger)
        functools.update_wrapper(self, program, updated=())

    def report(self) -> Report:
        """What has been compiled so far."""
        return self._ledger.report()

    def _parts(self) -> list["Compiled"]:
        """Itself, and what has been compiled on its behalf."""
        own = self._modules.programs.values() if type(self._modules) is Modules else ()
        return [self, *own, *[part for method in list(self._methods.values()) for part in method._parts()]]

    def refresh(self) -> None:
        """Read the weights anew, after a change to those that `freeze=True` has promised to stay."""
        for part in self._parts():
            if (building := part._building) is not None:
                building.stale = True
            for compilation in part._variants:
                compilation.variant.refresh()

    def wait(self) -> None:
        """Return once no code is being built in the background."""
        for part in self._parts():
            if (building := part._building) is not None:
                building.wait()
                part._adopt(building)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the variants and their weights to one file, which `firesteel.load` opens without the model."""
        refuse(self._obstacle_in_host)
        from firesteel.api.saving import variants_to_save
        from firesteel.saved.saving import save

        save(path, self._name(), variants_to_save(self), self._options)

    def export(
        self, folder: str | os.PathLike[str], name: str = "model", targets: Sequence[str] | None = None,
        threads: int | None = None,
    ) -> dict[str, Path]:  # fmt: skip
        """Write a shared library, its C header, its weights and a loader for NumPy, none of which needs PyTorch.

        `targets` are the CPUs to build for, by default this one. `threads` is the count that the schedules are made
        for, by default PyTorch's. The result has the path of each file.
        """
        refuse(self._obstacle_in_host)
        from firesteel.api.exporting import export_compiled

        return export_compiled(self, folder, name, targets, threads)

    def _trace(
        self, call: Invocation, ledger: Ledger | None = None, outcomes: Sequence[bool] | None = None
    ) -> TracedVariant:
        if obstacle := obstacle_in_modes():
            refusal = Untraceable(obstacle)
            refusal.stops_modules = True
            raise refusal
        specializer = self._specializer
        with intercepting(None):
            return trace_variant(
                call.program, call.args, call.kwargs, self._options, ledger or self._ledger, schedules=tuned_schedules,
                symbolic=functools.partial(specializer.is_symbolic, call),
                changing=specializer.changing, outcomes=outcomes,
            )  # fmt: skip

    def _step_down(self, call: Invocation) -> Any:
        with self._modules.compiled(but=call.program):
            return call.program(*call.args, **call.kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or not hasattr(type(self._program), "__get__"):
            return self
        method = self._methods.get(id(instance))
        if method is None:
            forget = functools.partial(_forget, weakref.ref(self), id(instance))
            method = self._methods.setdefault(id(instance), Method(self._program, self._options, instance, forget))
        bound = _Bound(method)
        bound.__self__ = instance
        return bound

    def __reduce__(self) -> Any:
        """A copy has the program and the options, and compiles for itself."""
        home = sys.modules.get(self.__module__)
        if getattr(home, self._name(), None) is self:
            return self._name()
        return Compiled, (self._callable(), self._options)

    def __repr__(self) -> str:
        return f"<firesteel.compile of {self._name()}>"


class Method(Compiled):
    """The variants of a method for one instance. `forget` is called when that goes."""

    def __init__(
        self, function: Any, options: Options, instance: Any, forget: Any = None, modules: "Modules | None" = None
    ) -> None:
        super().__init__(function, options, modules.ledger if modules else None)
        self._instance = weakref.ref(instance, forget)
        self._modules = self._modules if modules is None else weakref.proxy(modules)

    def _callable(self) -> Callable[..., Any]:
        instance = self._instance()
        return self._program.__get__(instance, type(instance))

    def _name(self) -> str:
        return type(self._instance()).__name__ if self._program is torch_private.call_module else super()._name()


def _forget(owner: "weakref.ref[Compiled]", key: int, _: object) -> None:
    if (unbound := owner()) is not None:
        del unbound._methods[key]


class Modules:
    """The modules that a program calls while it runs as Python, each compiled on its own."""

    def __init__(self, options: Options, ledger: Ledger) -> None:
        self.options, self.ledger = options, ledger
        self.programs: dict[Any, Method] = {}  # by a module's id, and the function of its that is compiled
        self._lease: Lease | None = None
        self._transient: set[type] = set()  # classes of which an instance has gone, as one made for each call does
        self._seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    @contextmanager
    def compiled(self, but: Any = None) -> Iterator[None]:
        self._lease = self._lease or Lease.take()
        with intercepting(functools.partial(self._choose, but, [])):
            yield

    def _choose(self, running: Any, new: list[int], module: nn.Module) -> Method | None:
        if module is running or is_traced():
            return None
        if (program := self.programs.get((id(module), torch_private.call_module))) is not None:
            return program
        if type(module) in self._transient and (id(module) in new or id(module) not in self._seen):
            self._seen[id(module)] = module  # it is compiled if it lasts until another call
            new.append(id(module))
            return None
        return self.program(module, torch_private.call_module)

    def program(self, module: nn.Module, function: types.FunctionType | Any) -> Method:
        key = id(module), function
        if key not in self.programs:
            forget = functools.partial(_forget_module, weakref.ref(self), key, type(module))
            self.programs.setdefault(key, Method(function, self.options, module, forget, self))
        return self.programs[key]


def _forget_module(owner: "weakref.ref[Modules]", key: Any, kind: type, _: object) -> None:
    if (modules := owner()) is not None:
        modules.programs.pop(key, None)
        modules._transient.add(kind)


class _Bound(functools.partial[Any]):
    """A compiled method that keeps its instance alive, as a bound method does."""

    __self__: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name)

    @property
    def __wrapped__(self) -> Any:
        return self.func._callable()  # type: ignore[attr-defined]

    def __reduce__(self) -> Any:
        return getattr, (self.__self__, self.__name__)
