"""The direct entry point, `firesteel.compile`."""

import functools
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, overload

import torch

from firesteel.capture.result import Untraceable
from firesteel.dispatch import Dispatcher
from firesteel.errors import FiresteelError, UnsupportedError
from firesteel.history import Call
from firesteel.options import Options, resolve_options
from firesteel.pipeline import Traced, trace_variant
from firesteel.report import Ledger, Report
from firesteel.torch_private import in_dispatch_mode


@overload
def compile(model: Callable[..., Any], inputs: tuple[Any, ...] | None = None, **options: Any) -> "Compiled": ...
@overload
def compile(**options: Any) -> Callable[[Callable[..., Any]], "Compiled"]: ...
def compile(model: Any = None, inputs: Any = None, **options: Any) -> Any:
    """Compile a function, module or method for inference. Also a decorator, with or without options.

    With `inputs`, a tuple of example arguments, it compiles now; otherwise at the first call. The
    options are `dynamic`, `strict`, `freeze`, `background`, `winograd`, `search_space` and `target`.
    """
    resolved = resolve_options(options)
    if model is None:
        return functools.partial(compile, inputs=inputs, **options)
    if not callable(model):
        raise TypeError(f"firesteel.compile takes a function or a module, not a {type(model).__name__}.")
    if inputs is not None and not isinstance(inputs, (tuple, list)):
        raise TypeError(f"inputs must be a tuple of example arguments, such as (x,), not a {type(inputs).__name__}.")
    compiled = Compiled(model._callable() if isinstance(model, Compiled) else model, resolved)
    if inputs is not None:
        compiled._precompile(tuple(inputs))
    return compiled


class Compiled(Dispatcher):
    """A compiled program. Call it as you would the original, which is `__wrapped__`."""

    def __init__(self, program: Callable[..., Any], options: Options) -> None:
        super().__init__(program, options, Ledger())
        self._methods: dict[int, _Method] = {}  # as a method, it has variants for each instance
        functools.update_wrapper(self, program, updated=())

    def report(self) -> Report:
        """What has been compiled so far."""
        return self._ledger.report()

    def refresh(self) -> None:
        """Read the weights anew, after a change that the checks of a call cannot see."""
        if (building := self._building) is not None:
            building.stale = True
        for compilation in self._variants:
            compilation.variant.refresh()
        for method in list(self._methods.values()):
            method.refresh()

    def wait(self) -> None:
        """Return once no code is being built in the background."""
        if (building := self._building) is not None:
            building.wait()
            self._adopt(building)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the variants and their weights to one file, which `firesteel.load` opens without the model."""
        from firesteel.saved.saving import save

        self.wait()
        sources = [x.source for x in self._variants if x.source is not None and x.is_current()]
        if sources:
            return save(path, self._name(), sources, self._options)
        if self._variants:
            reason = "its modules have changed since it was compiled. Call it once more, and then save it."
        else:
            advice = " ".join(self._ledger.fallbacks) or "Call it first, or give firesteel.compile example inputs."
            reason = f"nothing has been compiled yet. {advice}"
        raise FiresteelError(f"{self._name()} cannot be saved: {reason}")

    def _describe(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        call = super()._describe(args, kwargs)
        if torch.is_grad_enabled():
            for key, group in call.groups.items():
                if any(isinstance(x, torch.Tensor) and x.requires_grad for x in group):
                    raise UnsupportedError(
                        f"In a call of {self._name()}, {call.name(key)} requires grad, and firesteel.compile "
                        'is for inference.\nUse torch.compile(model, backend="firesteel") to train, or detach it.'
                    )
        return call

    def _trace(self, call: Call) -> Traced:
        if in_dispatch_mode():
            raise Untraceable("a TorchDispatchMode is active, and must see each operator")
        symbolic = functools.partial(self._history.is_symbolic, call)
        return trace_variant(call.program, call.args, call.kwargs, self._options, self._ledger, symbolic=symbolic)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or not hasattr(type(self._program), "__get__"):
            return self
        method = self._methods.get(id(instance))
        if method is None:
            method = self._methods.setdefault(id(instance), _Method(self, instance))
        bound = _Bound(method)
        bound.__self__ = instance
        return bound

    def __reduce__(self) -> Any:
        """A copy has the program and the options, and compiles for itself."""
        home = sys.modules.get(self.__module__)
        if getattr(home, self._name(), None) is self:
            return self._name()
        return Compiled, (self._callable(), self._options)

    def __getattr__(self, name: str) -> NoReturn:
        original = vars(self).get("_program")
        advice = f" The original has one: use __wrapped__.{name}." * hasattr(original, name)
        raise AttributeError(f"A compiled program has no attribute {name!r}.{advice}")

    def __repr__(self) -> str:
        return f"<firesteel.compile of {self._name()}>"


class _Method(Compiled):
    """The variants of a method for one instance. They go when the instance does."""

    def __init__(self, unbound: Compiled, instance: Any) -> None:
        super().__init__(unbound._program, unbound._options)
        self._instance = weakref.ref(instance, functools.partial(_forget, weakref.ref(unbound), id(instance)))

    def _callable(self) -> Callable[..., Any]:
        instance = self._instance()
        return self._program.__get__(instance, type(instance))


def _forget(owner: "weakref.ref[Compiled]", key: int, _: object) -> None:
    if (unbound := owner()) is not None:
        del unbound._methods[key]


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
