"""Holding a background build back while calls run in PyTorch, with which it competes for the GIL and the cores."""

import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from firesteel.build.cores import usable_cores
from firesteel.build.workers import shared_pool
from firesteel.driver import exclusion

# While calls keep coming, the build works for a tenth of the time.
_PAUSE_SECONDS, _WORK_SECONDS = 0.018, 0.002


class Throttle:
    """Use it as a context around the build, whose threads each call `enlist`."""

    def __init__(self, is_urgent: Callable[[], bool]) -> None:
        self._is_urgent = is_urgent
        self._open, self._ended = threading.Event(), threading.Event()
        self._open.set()
        self._thread = threading.Thread(target=self._alternate, name="firesteel-throttle", daemon=True)

    def __enter__(self) -> "Throttle":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        sys.settrace(None)
        self._ended.set()
        self._thread.join()

    def enlist(self) -> None:
        """Have this thread stop at its next call of a function whenever the build is paused."""
        is_open, wait = self._open.is_set, self._open.wait

        def on_call(*_: Any) -> None:
            if not is_open():
                wait()

        sys.settrace(on_call)

    def _alternate(self) -> None:
        pool, spare_cores = shared_pool(), usable_cores() - torch.get_num_threads()
        while not self._ended.wait(_WORK_SECONDS):
            if exclusion.has_callers() and not self._is_urgent():
                with pool.paused(but=max(0, spare_cores - 1)):
                    self._open.clear()
                    time.sleep(_PAUSE_SECONDS)
                    self._open.set()
