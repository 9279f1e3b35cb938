"""Keeping a trace apart from calls that run as Python: tracing changes the user's objects for a moment."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Shared:
    def __init__(self) -> None:
        self.changed = threading.Condition()  # guards the rest
        self.callers: list[int] = []  # the threads that are in a Python call
        self.tracing = False
        self.patience = 0.5  # seconds that tracing waits for those calls to end


_shared = _Shared()
os.register_at_fork(after_in_child=lambda: _shared.__init__())  # type: ignore[misc]


def _enter(count: int) -> None:
    thread = threading.get_ident()
    with _shared.changed:
        while count and _shared.tracing and thread not in _shared.callers:
            _shared.changed.wait()
        _shared.callers += [thread] * count


def _leave(most: int | None) -> int:
    thread = threading.get_ident()
    with _shared.changed:
        count = len([x for x in _shared.callers if x == thread][:most])
        for _ in range(count):
            _shared.callers.remove(thread)
        if _shared.tracing:
            _shared.changed.notify_all()
    return count


@contextmanager
def python_call() -> Iterator[None]:
    _enter(1)
    try:
        yield
    finally:
        _leave(1)


@contextmanager
def stepping_aside() -> Iterator[None]:
    """Suspend this thread's Python calls, so that compiling one of their modules does not wait for them."""
    count = _leave(None)
    try:
        yield
    finally:
        _enter(count)


@contextmanager
def alone(insist: bool) -> Iterator[bool]:
    """Keep new Python calls out, and say whether those under way have ended. One thread at a time may ask.

    One of them may be waiting for this very thread, so the wait has a limit. With `insist`, the caller will ask again,
    and the limit grows each time that it is reached.
    """
    try:
        with _shared.changed:
            _shared.tracing = True
            quiet = _shared.changed.wait_for(lambda: not _shared.callers, _shared.patience)
            _shared.patience *= 2 if insist and not quiet else 1
        yield quiet
    finally:
        with _shared.changed:
            _shared.tracing = False
            _shared.changed.notify_all()
