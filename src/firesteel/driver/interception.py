"""Sending the calls of modules elsewhere, while a program that cannot be compiled whole runs as Python."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from firesteel.pytorch.torch_private import MODULE_INTERCEPTOR

Choose = Callable[[nn.Module], Any]  # gives what to call for a module, or None for the module itself


class _ThreadState(threading.local):
    choose: Choose | None = None


_this_thread = _ThreadState()


class _Interceptor:
    """Installed on `nn.Module` for as long as some program needs it, since changing a class slows its subclasses."""

    def __get__(self, module: nn.Module | None, owner: type) -> Any:
        if module is None or torch.compiler.is_dynamo_compiling() or _this_thread.choose is None:
            return None
        return _this_thread.choose(module)


class Lease:
    """Modules can be intercepted for as long as one of these lives."""

    _current: "weakref.ref[Lease] | None" = None
    _lock = threading.RLock()

    @classmethod
    def take(cls) -> "Lease":
        with cls._lock:
            lease = cls._current() if cls._current else None
            if lease is None:
                cls._current = weakref.ref(lease := cls(), cls._end)
                setattr(nn.Module, MODULE_INTERCEPTOR, _Interceptor())
            return lease

    @classmethod
    def _end(cls, ended: Any) -> None:
        with cls._lock:
            if cls._current is ended:
                setattr(nn.Module, MODULE_INTERCEPTOR, None)


@contextmanager
def intercepting(choose: Choose | None) -> Iterator[None]:
    """Intercept module calls in this thread only. It has no effect without a `Lease`."""
    outer, _this_thread.choose = _this_thread.choose, choose
    try:
        yield
    finally:
        _this_thread.choose = outer
