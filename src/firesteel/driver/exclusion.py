"""Keeping a trace apart from other traces and from calls that run as Python: it changes the user's objects."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from firesteel.forks import on_fork


class _Turns:
    def __init__(self) -> None:
        # One for the process: programs may share modules, and compiling changes the interpreter's settings.
        self.compiling = threading.RLock()
        self.changed = threading.Condition()  # guards the rest
        self.callers: list[int] = []  # the threads that are in a Python call
        self.tracing = False
        self.patience = 0.5  # seconds that tracing waits for those calls to end


_turns = _Turns()
on_fork(in_child=_turns.__init__)  # type: ignore[misc]


def _enter(count: int) -> None:
    thread = threading.get_ident()
    with _turns.changed:
        while count and _turns.tracing and thread not in _turns.callers:
            _turns.changed.wait()
        _turns.callers += [thread] * count


def _leave(most: int | None) -> int:
    thread = threading.get_ident()
    with _turns.changed:
        count = len([x for x in _turns.callers if x == thread][:most])
        for _ in range(count):
            _turns.callers.remove(thread)
        if _turns.tracing:
            _turns.changed.notify_all()
    return count


@contextmanager
def python_call() -> Iterator[None]:
    _enter(1)
    try:
        yield
    finally:
        _leave(1)


def has_callers() -> bool:
    return bool(_turns.callers)


@contextmanager
def compiling(wait: bool = True) -> Iterator[bool]:
    """Take the lock that compiling needs, and say whether that has succeeded.

    This thread's Python calls are suspended meanwhile, so that compiling one of their modules does not wait for them.
    """
    count, lock, taken = _leave(None), _turns.compiling, False
    try:
        yield (taken := lock.acquire(blocking=wait))
    finally:
        if taken:
            lock.release()
        _enter(count)


@contextmanager
def alone(insist: bool) -> Iterator[bool]:
    """Keep new Python calls out, and say whether those under way have ended. One thread at a time may ask.

    One of them may be waiting for this very thread, so the wait has a limit. With `insist`, the caller will ask again,
    and the limit grows each time that it is reached.
    """
    try:
        with _turns.changed:
            _turns.tracing = True
            quiet = _turns.changed.wait_for(lambda: not _turns.callers, _turns.patience)
            _turns.patience *= 2 if insist and not quiet else 1
        yield quiet
    finally:
        with _turns.changed:
            _turns.tracing = False
            _turns.changed.notify_all()
