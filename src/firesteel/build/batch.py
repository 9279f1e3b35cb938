"""Builds a list of jobs: from the cache where it can, and on the workers otherwise."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from firesteel.build import cache
from firesteel.build.workers import Task, shared_pool
from firesteel.errors import BuildError
from firesteel.ir import serial
from firesteel.ir.image import Image, Job

Progress: TypeAlias = Callable[[int, int], None]  # told how many jobs are built, and of how many

QUIET_SECONDS = 2.0
_TICK_SECONDS = 0.1


def build(jobs: Sequence[Job], names: Sequence[str], progress: Progress | None = None) -> list[Image]:
    """The image of each job. `names` says what to call each in an error."""
    return submit(jobs, names).result(progress)


def submit(jobs: Sequence[Job], names: Sequence[str]) -> "Batch":
    """Start to build, and return at once."""
    return Batch(jobs, names)


class Batch:
    """Jobs on their way. `misses` is how many distinct ones the cache did not have."""

    def __init__(self, jobs: Sequence[Job], names: Sequence[str]) -> None:
        self._started = time.monotonic()
        self._texts = [serial.dumps(job) for job in jobs]
        self._names = dict(zip(self._texts, names, strict=True))
        self._images = {text: image for text in self._names if (image := _cached(text))}
        self.misses = len(self._names) - len(self._images)
        self._queue()

    def _queue(self) -> None:
        self._pool = shared_pool()
        self._tasks = sorted(self._pool.submit([text for text in self._names if text not in self._images]))

    def result(self, progress: Progress | None = None) -> list[Image]:
        """Wait for the images, and put the new ones in the cache. With no `progress`, a terminal gets a bar."""
        if self._pool is not shared_pool() or (not self._tasks and len(self._images) < len(self._names)):
            self._queue()  # the process has forked, or an earlier wait gave up
        tasks, bar = self._tasks, _TerminalBar(self._started)
        try:
            for task in tasks:
                while not task.done.wait(_TICK_SECONDS):
                    (progress or bar)(sum(other.done.is_set() for other in tasks), len(tasks))
                self._keep(task)
            if progress and tasks:
                progress(len(tasks), len(tasks))
        except BaseException:
            self.cancel()
            raise
        finally:
            bar.close()
        self._tasks = []
        return [self._images[text] for text in self._texts]

    def cancel(self) -> None:
        """Stop whatever is being built for this batch alone."""
        tasks, self._tasks = self._tasks, []
        if self._pool is shared_pool():
            self._pool.withdraw(tasks)

    def _keep(self, task: Task) -> None:
        if task.image is None:
            raise BuildError(f"Could not build {self._names[task.job]}: {task.error}".rstrip())
        self._images[task.job] = task.image
        cache.store(cache.key_of("image", task.job), cache.pack([task.image]))


def _cached(text: str) -> Image | None:
    data = cache.fetch(cache.key_of("image", text))
    return None if data is None else cache.unpack(data)[0]


class _TerminalBar:
    """Appears only once a build has taken long enough to wonder about."""

    def __init__(self, started: float) -> None:
        self._due = started + QUIET_SECONDS
        self._bar: Any = None

    def __call__(self, done: int, total: int) -> None:
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif time.monotonic() > self._due and sys.stderr is not None and sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(desc="firesteel: building", total=total, initial=done, unit=" kernels", leave=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
