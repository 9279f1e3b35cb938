"""Builds a list of jobs: from the cache where it can, and on a compile server or the workers otherwise."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, TypeAlias

from firesteel.build import cache
from firesteel.build.workers import BuildTask, shared_pool
from firesteel.errors import BuildError
from firesteel.ir import serial
from firesteel.ir.image import Image, Job

if TYPE_CHECKING:
    from firesteel.build.remote import Request

Progress: TypeAlias = Callable[[int, int], None]  # called with the number of jobs built, and the total

QUIET_SECONDS = 2.0
_TICK_SECONDS = 0.1


def build(jobs: Sequence[Job], names: Sequence[str], progress: Progress | None = None) -> list[Image]:
    """The image of each job. `names` says what to call each in an error."""
    return submit(jobs, names).result(progress)


def submit(jobs: Sequence[Job], names: Sequence[str], begun: "HeadStart | None" = None) -> "Batch":
    """Start to build, and return at once. The batch takes over those of its jobs that are `begun`."""
    return Batch(jobs, names, begun or HeadStart())


class HeadStart:
    """Jobs that go to the workers one by one, while the list that they will be part of is still being made."""

    def __init__(self) -> None:
        self.texts: dict[Job, str] = {}
        self.images: dict[str, Image] = {}
        self._pool, self._tasks = shared_pool(), dict[str, BuildTask]()

    def add(self, job: Job) -> None:
        if job in self.texts or _server_for(job):  # a server is asked once, for all
            return
        text = self.texts[job] = serial.dumps(job)
        if image := _cached(text):
            self.images[text] = image
        elif self._pool is shared_pool():
            (self._tasks[text],) = self._pool.submit([text])

    def hand_over(self, texts: Sequence[str]) -> list[BuildTask]:
        return [self._tasks.pop(x) for x in texts if x in self._tasks] if self._pool is shared_pool() else []

    def close(self) -> None:
        """Stop the jobs that no batch has taken over."""
        if tasks := self.hand_over(list(self._tasks)):
            self._pool.withdraw(tasks)


class Batch:
    """Jobs being built. `misses` is how many distinct ones the cache did not have."""

    def __init__(self, jobs: Sequence[Job], names: Sequence[str], begun: HeadStart) -> None:
        self._started = time.monotonic()
        self._texts = [begun.texts.get(job) or serial.dumps(job) for job in jobs]
        self._names = dict(zip(self._texts, names, strict=True))
        self._images = {text: image for text in self._names if (image := begun.images.get(text) or _cached(text))}
        self.misses = len(self._names) - len(self._images)
        self._request: Request | None = None
        if self.misses and (server := _server_for(jobs[0])):
            from firesteel.build import remote

            self._request = remote.ask(server, self._missing())
        self._queue(begun.hand_over(self._missing()))

    def _missing(self) -> list[str]:
        return [text for text in self._names if text not in self._images]

    def _queue(self, begun: Sequence[BuildTask] = ()) -> None:
        self._pool, queued = shared_pool(), {task.job for task in begun}
        others = [] if self._request else [text for text in self._missing() if text not in queued]
        self._tasks = sorted([*begun, *self._pool.submit(others)])

    def result(self, progress: Progress | None = None) -> list[Image]:
        """Wait for the images, and put the new ones in the cache. With no `progress`, a terminal gets a bar."""
        if self._request:
            self._receive(self._request, progress)
        if self._pool is not shared_pool() or (not self._tasks and len(self._images) < len(self._names)):
            self._queue()  # the process has forked, an earlier wait gave up, or the server left some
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
        if self._request:
            self._request.cancel()
            self._request = None
        tasks, self._tasks = self._tasks, []
        if self._pool is shared_pool():
            self._pool.withdraw(tasks)

    def _receive(self, request: "Request", progress: Progress | None) -> None:
        self._request = None
        if self._pool is not shared_pool():
            return  # its thread did not survive the fork
        with closing(_TerminalBar(self._started)) as bar:
            images = request.images(progress or bar)
        for text, image in images.items():
            self._images[text] = image
            cache.store(cache.key_of("image", text), cache.pack([image]))
        if progress and len(images) == self.misses:
            progress(self.misses, self.misses)

    def _keep(self, task: BuildTask) -> None:
        if task.image is None:
            raise BuildError(f"Could not build {self._names[task.job]}: {task.error}".rstrip())
        self._images[task.job] = task.image
        cache.store(cache.key_of("image", task.job), cache.pack([task.image]))


def _server_for(job: Job) -> str | None:
    return None if job.target.is_gpu else os.environ.get("FIRESTEEL_SERVER")


def _cached(text: str) -> Image | None:
    data = cache.fetch(cache.key_of("image", text))
    return None if data is None else cache.unpack(data)[0]


class _TerminalBar:
    """A progress bar that appears only once a build has run for a while."""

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
