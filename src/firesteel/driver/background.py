"""Building a traced program in a thread, while its calls run in PyTorch."""

import atexit
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from firesteel.forks import on_fork

# Each eager operator releases the GIL, and would wait the usual 5 ms to get it back from a build.
_SWITCH_SECONDS = 5e-5
# A build makes enough objects to bring on a full collection, which would stop the callers for half a second.
_YOUNG_OBJECTS = 200_000


class _Cancelled(BaseException):
    pass


class _Builds:
    def __init__(self) -> None:
        self.turn = threading.Lock()  # one build at a time
        self.usual: tuple[float, int] | None = None  # the two settings above, while a build has changed them
        self.threads: weakref.WeakSet[_Builder] = weakref.WeakSet()


_builds = _Builds()


class Build:
    """`work(checkpoint)` in a thread. Once this object is dropped, `checkpoint` raises and so ends the work."""

    def __init__(self, work: Callable[[Callable[..., None]], Any], call: Any) -> None:
        self.call = call  # the call that was traced
        self.stale = False  # whether the weights were refreshed meanwhile
        self._thread = _Builder(work)
        self._starting = threading.Lock()
        weakref.finalize(self, self._thread.cancelled.set)

    def start(self) -> None:
        if self._starting.acquire(blocking=False):
            _builds.threads.add(self._thread)
            try:
                self._thread.start()
            except RuntimeError as error:  # the system has no thread to give, or the interpreter is ending
                self._thread.error = error
                self._thread.ended.set()

    @property
    def is_over(self) -> bool:
        return self._thread.ended.is_set() or self._thread.builds is not _builds  # a fork leaves the thread behind

    def wait(self) -> None:
        if not self.is_over:
            self.start()
            self._thread.ended.wait()

    def result(self) -> Any:
        """What the work returned, or None if it was cut short. Its error is raised here."""
        thread = self._thread
        if thread.error is not None:
            raise thread.error
        return thread.result


class _Builder(threading.Thread):
    def __init__(self, work: Callable[[Callable[..., None]], Any]) -> None:
        super().__init__(name="firesteel-background", daemon=True)
        self.work, self.builds = [work], _builds
        self.cancelled, self.ended = threading.Event(), threading.Event()
        self.result: Any = None
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            with suppress(_Cancelled), self.builds.turn, _giving_way():
                self.checkpoint()
                self.result = self.work.pop()(self.checkpoint)
        except Exception as error:
            self.error = error
        finally:
            self.ended.set()

    def checkpoint(self, *_: object) -> None:
        if self.cancelled.is_set():
            raise _Cancelled


@contextmanager
def _giving_way() -> Iterator[None]:
    _builds.usual = seconds, objects = sys.getswitchinterval(), gc.get_threshold()[0]
    sys.setswitchinterval(min(seconds, _SWITCH_SECONDS))
    gc.set_threshold(objects and max(objects, _YOUNG_OBJECTS))
    try:
        yield
    finally:
        _restore_settings()


def _restore_settings() -> None:
    if _builds.usual is not None:
        (seconds, objects), _builds.usual = _builds.usual, None
        sys.setswitchinterval(seconds + 1e-9)  # it is cut to whole microseconds
        gc.set_threshold(objects)


def _stop_all() -> None:
    """A thread that is inside PyTorch when the interpreter ends would abort the process."""
    threads = list(_builds.threads)
    for thread in threads:
        thread.cancelled.set()
    for thread in threads:
        thread.ended.wait()


def _after_fork() -> None:
    global _builds
    _restore_settings()
    _builds = _Builds()


atexit.register(_stop_all)
on_fork(in_child=_after_fork)
