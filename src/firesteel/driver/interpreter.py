"""The interpreter's settings while compiling."""

import contextvars
import ctypes
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from firesteel.forks import CHANGING_LIMITS

T = TypeVar("T")

_RECURSION_LIMIT = 20_000  # expressions are rewritten recursively
_MANY_OBJECTS = 20_000
_SMALL_STACK_BYTES, _LARGE_STACK_BYTES = 4 << 20, 16 << 20

_limits: dict[object, int] = {}  # for each compilation under way, the recursion limit from before the first


@contextmanager
def compile_settings(collect: bool = False) -> Iterator[None]:
    """Compiling makes many objects and little garbage, so the cycle collector would only cost time.

    `collect` keeps it on, which is needed while the user's code runs in another thread.
    """
    pausing, mine = gc.isenabled() and not collect, object()
    if pausing:
        gc.collect(1)  # so that the user's recent garbage does not grow old with the compile's objects
        gc.disable()
    with CHANGING_LIMITS:
        _limits[mine] = next(iter(_limits.values()), sys.getrecursionlimit())
        sys.setrecursionlimit(max(_limits[mine], _RECURSION_LIMIT))
    try:
        yield
        if pausing:
            _skip_young_collections()
    finally:
        with CHANGING_LIMITS:
            limit = _limits.pop(mine)
            if not _limits:
                sys.setrecursionlimit(limit)
        if pausing:
            gc.enable()


def _skip_young_collections() -> None:
    """Move a large compile's objects straight to the oldest generation.

    They live on, so looking them over would be in vain, and would soon set off a collection of the whole heap.
    """
    if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():  # what the user has frozen must stay so
        try:
            gc.freeze()
        finally:
            gc.unfreeze()


def on_a_large_stack(function: Callable[[], T]) -> T:
    """Call it in another thread if this one's stack could not take the recursion."""
    if threading.current_thread() is threading.main_thread() or _stack_bytes() >= _SMALL_STACK_BYTES:
        return function()
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1, "firesteel-compile") as executor:
        with CHANGING_LIMITS:
            usual = threading.stack_size(_LARGE_STACK_BYTES)
            try:
                outcome = executor.submit(contextvars.copy_context().run, function)
            finally:
                threading.stack_size(usual)
        return outcome.result()


def _stack_bytes() -> int:
    libc: Any = ctypes.CDLL(None)
    attributes, size = (ctypes.c_int64 * 16)(), ctypes.c_size_t(_SMALL_STACK_BYTES)
    if not libc.pthread_getattr_np(ctypes.c_ulong(threading.get_ident()), attributes):
        libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
        libc.pthread_attr_destroy(attributes)
    return size.value
