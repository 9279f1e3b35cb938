"""Building a traced program in a thread, while its calls run in PyTorch."""

import atexit
import gc
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch

from firesteel.driver.compilation import Compilation
from firesteel.driver.interpreter import compile_settings
from firesteel.driver.options import Options
from firesteel.driver.pipeline import TracedVariant, build_variant
from firesteel.driver.report import Ledger
from firesteel.driver.specialization import Invocation
from firesteel.driver.throttle import Throttle
from firesteel.forks import on_fork
from firesteel.pytorch.eager import dtype_name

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
        self.waiting: list[None] = []  # one for each thread that waits for a build
        self.threads: weakref.WeakSet[_Builder] = weakref.WeakSet()


_builds = _Builds()


class Build:
    """The rest of compiling `traced`, in a thread. The work ends early once this object is dropped."""

    def __init__(self, call: Invocation, traced: TracedVariant, options: Options, ledger: Ledger) -> None:
        self.call = call.described()
        self.findings = traced.findings
        self.stale = False  # whether the weights were refreshed meanwhile
        self._thread = _Builder(traced, options, ledger)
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
            with _hurrying():
                self._thread.ended.wait()

    def result(self) -> Compilation | None:
        """None if the work was cut short. Its error is raised here."""
        thread = self._thread
        if thread.error is not None:
            raise thread.error
        if self.stale and thread.result is not None:
            thread.result.variant.refresh()
        return thread.result


class _Builder(threading.Thread):
    def __init__(self, traced: TracedVariant, options: Options, ledger: Ledger) -> None:
        super().__init__(name="firesteel-background", daemon=True)
        self.work = [(traced, options, ledger)]  # the thread takes it out, so that it is not kept afterwards
        self.builds, self.default_dtype = _builds, traced.modes.default_dtype
        self.cancelled, self.ended = threading.Event(), threading.Event()
        self.throttle = Throttle(partial(bool, _builds.waiting))
        self.result: Compilation | None = None
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            with suppress(_Cancelled), self.builds.turn, _giving_way(), compile_settings(collect=True), self.throttle:
                self.checkpoint()
                self.result = build_variant(*self.work.pop(), self.checkpoint)
        except Exception as error:
            self.error = error
        finally:
            self.ended.set()

    def checkpoint(self, *_: object) -> None:
        """Rules and recipes follow the default dtype. If the user changes it meanwhile, a later call starts again."""
        self.throttle.enlist()
        if self.cancelled.is_set() or dtype_name(torch.get_default_dtype()) != self.default_dtype:
            raise _Cancelled


@contextmanager
def _hurrying() -> Iterator[None]:
    (waiting := _builds.waiting).append(None)
    try:
        yield
    finally:
        waiting.pop()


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
