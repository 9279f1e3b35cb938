"""The one hook that carries firesteel's state across a fork.

A fork takes the locks below, so that the child finds nothing half done, and then runs the `before` callbacks. The
child runs the `in_child` callbacks, which must not depend on one another, and both processes release the locks.
"""

import os
import threading
from collections.abc import Callable

# A thread that holds one may take only those after it.
_LOCKS = PREPARING_WEIGHTS, CHANGING_LIMITS, INTERNING = threading.RLock(), threading.RLock(), threading.RLock()

_before: list[Callable[[], object]] = []
_in_child: list[Callable[[], object]] = []


def on_fork(*, in_child: Callable[[], object], before: Callable[[], object] = lambda: None) -> None:
    _before.append(before)
    _in_child.append(in_child)


def _prepare() -> None:
    for lock in _LOCKS:
        lock.acquire()
    for callback in _before:
        callback()


def _release() -> None:
    for lock in _LOCKS:
        lock.release()


def _start_child() -> None:
    try:
        for callback in _in_child:
            callback()
    finally:
        _release()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(before=_prepare, after_in_parent=_release, after_in_child=_start_child)
