"""A compiled module: an instance of a subclass of the original's class, whose attributes are the original's own."""

import copy
import functools
import types
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import fx, nn

from firesteel.api import generation
from firesteel.api.compiled import Compiled
from firesteel.api.hot import HotFunctions
from firesteel.driver.options import Options
from firesteel.driver.tracing import inline, is_traced
from firesteel.ir.access import native_base
from firesteel.pytorch import roomy, torch_private

_OWN_METHODS = ("report", "refresh", "wait", "save", "export")


class CompiledModule:
    """What a compiled module has beside the original's methods."""

    __slots__ = ()
    _firesteel: "_Whole"
    __wrapped__: Any

    def __init_subclass__(cls) -> None:
        """The original's class is not told, as it may keep a registry of its subclasses."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        kind: Any = cls.__bases__[1] if isinstance(cls, _Mirror) else cls
        return kind.__new__(kind, *args, **kwargs)

    def __del__(self) -> None:
        """The state is the original's to finalize. The class lasts until a collection, and must not keep the code."""
        call = vars(type(self)).get("__call__")
        if call is not None and ((owner := call.__func__._owner()) is None or owner is self):
            type.__delattr__(type(self), "__call__")

    # The original has the last word on attributes: it holds the slots, and its class may have been replaced.

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        _follow(self)
        return _apply(getattr, self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _apply(setattr, self.__wrapped__, name, value)
        _follow(self)

    def __delattr__(self, name: str) -> None:
        _apply(delattr, self.__wrapped__, name)

    # As properties, these come before an attribute of the original's that has the same name.

    report = property(attrgetter("_firesteel.report"))
    refresh = property(attrgetter("_firesteel.refresh"))
    wait = property(attrgetter("_firesteel.wait"))

    save = property(lambda self: _called(self).save)
    export = property(lambda self: _called(self).export)

    # A copy has a copy of the original and the same options, and compiles for itself.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return compile_module, (self.__wrapped__, self._firesteel._options)

    def __copy__(self) -> Any:
        return compile_module(copy.copy(self.__wrapped__), self._firesteel._options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return compile_module(copy.deepcopy(self.__wrapped__, memo), self._firesteel._options)

    def _replicate_for_data_parallel(self) -> Any:
        return self.__wrapped__._replicate_for_data_parallel()


class _Mirror(type):
    """Code that uses `type(self)` means the original's class: to make another, or to keep something there."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[1](*args, **kwargs)

    def __getattribute__(cls, name: str) -> Any:
        """Through the class, `__call__` takes the module first."""
        member = super().__getattribute__(name)
        return vars(cls).get(name, member) if name == "__call__" else member

    def __setattr__(cls, name: str, value: Any) -> None:
        if "__call__" in vars(cls):
            _apply(setattr, cls.__bases__[1], name, value)
        else:  # the original's metaclass is still setting it up
            super().__setattr__(name, value)

    def __delattr__(cls, name: str) -> None:
        _apply(delattr, cls.__bases__[1], name)


class _Call(staticmethod):  # type: ignore[type-arg]
    """As `__call__`, it leads to native code with no Python frame between. Dynamo calls it as a function."""

    def __call__(self, module: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
        return _apply(module.__wrapped__ if is_traced() else module._firesteel, *args, **kwargs)


class _Whole(Compiled):
    """The calls of a compiled module, with their hooks."""

    _owner: "weakref.ref[Any]"
    _loop: generation.Loop

    @property
    def func(self) -> Any:
        """Dynamo looks through a `partial` to this, and cannot follow native code."""
        return self._program

    def _answer(self, generation: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (owner := self._owner()) is not None:
            _follow(owner)
            if torch_private.in_fx_trace():  # it knows a child by identity, and has not met the original
                return nn.Module.__call__(owner, *args, **kwargs)
        return super()._answer(generation, args, kwargs)


def compile_module(module: nn.Module, options: Options) -> Any:
    kind = type(module)
    metaclass = type(type(kind).__name__, (_Mirror, type(kind)), {})
    members = {"__slots__": ("_firesteel", "__wrapped__"), **_members(kind)}
    subclass: Any = metaclass(kind.__name__, (CompiledModule, kind), members)
    made, whole = native_base(kind).__new__(subclass), _Whole(module, options)
    whole._owner, whole._loop = weakref.ref(made), generation.Loop(HotFunctions(whole._options, whole._ledger))
    type.__setattr__(subclass, "__call__", _Call(whole))
    for name, value in (("__dict__", vars(module)), ("_firesteel", whole), ("__wrapped__", module)):
        object.__setattr__(made, name, value)
    return made


def _called(module: CompiledModule) -> Compiled:
    """`forward` has variants of its own, as it runs no hooks."""
    whole = module._firesteel
    forward = whole._modules.programs.get((id(module.__wrapped__), type(module.__wrapped__).forward))
    return forward if forward and not (whole._variants or whole._building) else whole


def _follow(module: CompiledModule) -> None:
    """`parametrize` and lazy modules replace a module's class. Each compiled module has a subclass to itself."""
    if is_traced():
        return
    subclass, kind = type(module), type(module.__wrapped__)
    if (former := subclass.__bases__[1]) is not kind:
        for name in _members(former).keys() & vars(subclass).keys() - _members(kind).keys():
            type.__delattr__(subclass, name)
        for name, x in {"__bases__": (CompiledModule, kind), "__name__": kind.__name__, **_members(kind)}.items():
            type.__setattr__(subclass, name, x)


def _members(kind: type) -> dict[str, Any]:
    members: dict[str, Any] = {"__doc__": kind.__doc__, "__module__": kind.__module__}
    members["__qualname__"] = kind.__qualname__
    inherited = {name: x for base in reversed(kind.__mro__) for name, x in vars(base).items()}
    for name, function in inherited.items():
        if type(function) is types.FunctionType and name == "forward":
            members[name] = functools.wraps(function)(_forward_method())
        elif type(function) is types.FunctionType and not (
            name[0] == "_" or name in _OWN_METHODS or hasattr(nn.Module, name)
        ):
            members[name] = functools.wraps(function)(_method(name))
        if generation.is_hook(name, function):
            members[name] = functools.wraps(function)(_hook(name, members.get(name)))
    return members


def _apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Our tracer does not look into our own frames, so it must be shown what they do for the program."""
    return inline(function, args, kwargs) if is_traced() else function(*args, **kwargs)


def _function_of(original: nn.Module, name: str) -> Any:
    return _apply(getattr, _apply(type, original), name)


def _forward_method() -> Callable[..., Any]:
    def forward(self: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
        original = self.__wrapped__
        function = _function_of(original, "forward")
        if is_traced() or torch_private.in_fx_trace():
            return _apply(function, original, *args, **kwargs)
        return self._firesteel._modules.program(original, function)(*args, **kwargs)

    return forward


def _hook(name: str, public: Callable[..., Any] | None) -> Callable[..., Any]:
    """A method through which a generation loop's own steps can be compiled. `public` is what it would otherwise be."""

    def hook(self: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
        original = self.__wrapped__
        function = _function_of(original, name)
        if not is_traced() and (faster := self._firesteel._loop.replacement(name, function)):
            return faster(self, original, *args, **kwargs)
        return public(self, *args, **kwargs) if public else _apply(function, self, *args, **kwargs)

    return hook


def _method(name: str) -> Callable[..., Any]:
    """It runs as Python, and the modules that it calls are compiled, this one among them."""

    def method(self: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
        original = self.__wrapped__
        function = _function_of(original, name)
        if is_traced():
            return inline(function, (original, *args), kwargs)
        if torch_private.in_fx_trace():
            return function(self, *args, **kwargs)
        _follow(self)
        # The method may mean the original's own `save` or the like. A graph module reads and rewrites its `__call__`.
        hides = isinstance(original, fx.GraphModule) or any(hasattr(original, own) for own in _OWN_METHODS)
        with self._firesteel._modules.compiled(), roomy.allowed():
            result = function(original if hides else self, *args, **kwargs)
        return self if result is original else result

    return method
