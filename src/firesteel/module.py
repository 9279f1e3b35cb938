"""A compiled module: an instance of a subclass of the original's class, whose attributes are the original's own."""

import functools
import os
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from firesteel.compiled import Compiled
from firesteel.dispatch import inline, is_traced
from firesteel.ir.access import native_base
from firesteel.options import Options
from firesteel.report import Report

_OWN_METHODS = ("report", "refresh", "wait", "save")
_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()  # by the id of the original's class


class CompiledModule:
    """What a compiled module has beside the original's methods."""

    __slots__ = ()
    _firesteel: Compiled

    def __init_subclass__(cls) -> None:
        """The original's class is not told, as it may keep a registry of its subclasses."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Code that makes another `type(self)`, as a slice of a `Sequential` does, gets an ordinary one."""
        return cls.__bases__[1](*args, **kwargs)

    @property
    def __wrapped__(self) -> Any:
        return self._firesteel._program

    # As properties, these come before an attribute of the original's that has the same name.

    @property
    def report(self) -> Callable[[], Report]:
        return self._firesteel.report

    @property
    def refresh(self) -> Callable[[], None]:
        return self._firesteel.refresh

    @property
    def wait(self) -> Callable[[], None]:
        return self._firesteel.wait

    @property
    def save(self) -> Callable[[str | os.PathLike[str]], None]:
        """`forward` has variants of its own, as it runs no hooks."""
        whole = self._firesteel
        forward = whole._modules.programs.get((id(self.__wrapped__), type(self.__wrapped__).forward))
        return (forward if forward and not (whole._variants or whole._building) else whole).save

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy has the module and the options, and compiles for itself."""
        return compile_module, (self.__wrapped__, self._firesteel._options)

    def _replicate_for_data_parallel(self) -> Any:
        return self.__wrapped__._replicate_for_data_parallel()


def compile_module(module: nn.Module, options: Options) -> Any:
    kind = type(module)
    if (subclass := _classes.get(id(kind))) is None:
        subclass = _classes[id(kind)] = _subclass_of(kind)
    made = native_base(kind).__new__(subclass)
    compiled = Compiled(module, options)
    for name, value in (("__dict__", vars(module)), ("_firesteel", compiled), ("__call__", compiled)):
        object.__setattr__(made, name, value)
    return made


def _subclass_of(kind: type) -> type:
    """`__call__` is a slot, so that a call reaches native code with no Python frame between."""
    members: dict[str, Any] = {"__slots__": ("__call__", "_firesteel"), "__doc__": kind.__doc__}
    members |= {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    inherited = {name: x for base in reversed(kind.__mro__) for name, x in vars(base).items()}
    for name, function in inherited.items():
        if type(function) is types.FunctionType and name == "forward":
            members[name] = functools.wraps(function)(_forward_method())
        elif type(function) is types.FunctionType and not (
            name[0] == "_" or name in _OWN_METHODS or hasattr(nn.Module, name)
        ):
            members[name] = functools.wraps(function)(_method(name))
    return type(kind)(kind.__name__, (CompiledModule, kind), members)


def _forward_method() -> Callable[..., Any]:
    def forward(self: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
        original = self.__wrapped__
        function = type(original).forward
        if is_traced():
            return inline(function, (original, *args), kwargs)
        return self._firesteel._modules.program(original, function)(*args, **kwargs)

    return forward


def _method(name: str) -> Callable[..., Any]:
    """It runs as Python, and the modules that it calls are compiled, this one among them."""

    def method(self: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
        original = self.__wrapped__
        function = getattr(type(original), name)
        if is_traced():
            return inline(function, (original, *args), kwargs)
        hides = any(hasattr(original, own) for own in _OWN_METHODS)  # then the method may mean the original's
        with self._firesteel._modules.compiled():
            result = function(original if hides else self, *args, **kwargs)
        return self if result is original else result

    return method
