"""The pool of worker processes. Each worker has a thread here that feeds it and ends with it."""

import atexit
import heapq
import signal
import threading
from binascii import a2b_base64
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from firesteel.build.cores import usable_cores
from firesteel.build.process import Worker, WorkerLost
from firesteel.forks import on_fork

if TYPE_CHECKING:
    from firesteel.ir.image import Image

_MOST_WORKERS = 8
_JOB_COST = 2_000  # what any job costs beyond its length, in characters of JSON
_WORKER_COST = 12_000  # the backlog, in the same unit, that pays for starting one more worker


class Limits(NamedTuple):
    workers: int
    idle_seconds: float = 8.0
    job_seconds: float = 120.0
    jobs: int = 500  # a worker is replaced after this many,
    resident_bytes: int = 300 << 20  # or when it holds this much between jobs


class BuildTask:
    """One job in the pool. When `done` is set, it has an `image` or an `error`."""

    __slots__ = ("done", "error", "image", "job", "wanted")

    def __init__(self, job: str) -> None:
        self.job = job
        self.wanted = 0  # by how many callers
        self.image: Image | None = None
        self.error = ""
        self.done = threading.Event()

    def __lt__(self, other: "BuildTask") -> bool:
        return len(self.job) > len(other.job)  # the biggest goes first


class Pool:
    def __init__(self, limits: Limits, setup: str = "") -> None:
        self.limits = limits
        self._setup = setup
        self._changed = threading.Condition()  # guards everything below
        self._queue: list[BuildTask] = []
        self._unfinished: dict[str, BuildTask] = {}
        self._workers: dict[Worker, BuildTask | None] = {}  # each with the task that it is on
        self._feeders = 0

    @property
    def pids(self) -> list[int]:
        with self._changed:
            return [worker.pid for worker in self._workers]

    def start(self, count: int) -> None:
        """Have at least `count` workers, as far as the limit and the system allow."""
        with self._changed:
            while self._feeders < min(count, self.limits.workers):
                worker = None
                try:
                    # Started from here, since a new thread would wait its turn for the GIL at each step.
                    worker = self._spawn()
                    threading.Thread(target=self._feed, args=(worker,), name="firesteel-build", daemon=True).start()
                except BaseException as error:
                    self._dismiss(worker)
                    if not isinstance(error, Exception):
                        raise
                    while self._queue and not self._feeders:
                        self._finish(heapq.heappop(self._queue), f"no worker process could be started: {error}")
                    return
                self._feeders += 1

    def submit(self, jobs: list[str]) -> list[BuildTask]:
        """Queue jobs, given as JSON. One that is already queued or running is shared."""
        tasks = []
        with self._changed:
            for job in jobs:
                if job not in self._unfinished:
                    self._unfinished[job] = BuildTask(job)
                    heapq.heappush(self._queue, self._unfinished[job])
                tasks.append(self._unfinished[job])
                tasks[-1].wanted += 1
            backlog = sum(len(job) + _JOB_COST for job in self._unfinished)
            self.start(min(len(self._unfinished), 1 + backlog // _WORKER_COST))
            self._changed.notify_all()
        return tasks

    def withdraw(self, tasks: list[BuildTask]) -> None:
        """Give up on `tasks`. Those that nobody else wants leave the queue, or have their worker killed."""
        with self._changed:
            for task in tasks:
                task.wanted -= 1
                if not task.wanted:
                    self._finish(task, "it was cancelled")
            self._queue = sorted(task for task in self._queue if not task.done.is_set())
            for worker, current in self._workers.items():
                if current is not None and not current.wanted:
                    worker.kill()

    def end_idle_workers(self) -> None:
        """For their memory. A later job starts another."""
        with self._changed:
            for worker in [worker for worker, task in self._workers.items() if task is None]:
                self._dismiss(worker)

    @contextmanager
    def paused(self, but: int) -> Iterator[None]:
        """Stop all `but` a few of the workers meanwhile."""
        workers = list(self._workers)[but:]  # without the lock, which a paused build may hold
        try:
            for worker in workers:
                worker.signal(signal.SIGSTOP)
            yield
        finally:
            for worker in workers:
                worker.signal(signal.SIGCONT)

    def stop(self) -> None:
        """Fail whatever is unfinished, and end every worker now."""
        with self._changed:
            self._queue.clear()
            for task in list(self._unfinished.values()):
                self._finish(task, "the workers were stopped")
            for worker in self._workers:
                worker.kill()

    def disown(self) -> None:
        """In a forked child, where the lock may be held for ever: let go of the parent's workers."""
        for worker in self._workers:
            worker.disown()

    def _feed(self, worker: Worker | None) -> None:
        while task := self._take():
            try:
                worker = self._run(task, worker)
            except Exception as error:  # a caller waits for this task, whatever went wrong
                self._finish(task, f"its worker could not be run: {error!r}")
                for stray in [w for w, current in list(self._workers.items()) if current is task]:
                    self._dismiss(stray)
            if worker and (worker.jobs_done >= self.limits.jobs or worker.resident_bytes > self.limits.resident_bytes):
                self._dismiss(worker)
                worker = None
        self._dismiss(worker)

    def _take(self) -> BuildTask | None:
        with self._changed:
            if self._changed.wait_for(lambda: self._queue, self.limits.idle_seconds):
                return heapq.heappop(self._queue)
            self._feeders -= 1
            return None

    def _run(self, task: BuildTask, worker: Worker | None) -> Worker | None:
        """Finish `task`, on a second worker if the first is lost. Returns the worker that is left."""
        from firesteel.ir.image import Image

        for _ in range(2):
            with self._changed:
                if task.done.is_set():
                    return worker
                if worker is None or not worker.is_alive:
                    self._dismiss(worker)
                    worker = self._spawn()
                self._workers[worker] = task
            try:
                answer = worker.ask(task.job, self.limits.job_seconds)
            except WorkerLost as lost:
                cause = str(lost)
                self._dismiss(worker)
                worker = None
                continue
            with self._changed:
                self._workers[worker] = None
                if "error" not in answer:
                    imports = tuple((offset, name) for offset, name in answer["imports"])
                    task.image = Image(a2b_base64(answer["code"]), answer["entry"], imports)
                self._finish(task, f"the code generator failed.\n{answer['error']}" if "error" in answer else "")
            return worker
        self._finish(task, f"two workers failed on it. The second {cause}")
        return None

    def _finish(self, task: BuildTask, error: str) -> None:
        with self._changed:
            if not task.done.is_set():
                del self._unfinished[task.job]
                task.error = error
                task.done.set()

    def _spawn(self) -> Worker:
        worker = Worker(self._setup)
        self._workers[worker] = None
        return worker

    def _dismiss(self, worker: Worker | None) -> None:
        if worker is not None:
            worker.kill()
            with self._changed:
                self._workers.pop(worker, None)
                worker.close()


def _new_pool() -> Pool:
    return Pool(Limits(workers=min(usable_cores(), _MOST_WORKERS)))


_pool = _new_pool()


def shared_pool() -> Pool:
    """This process's pool. A forked child has a new one."""
    return _pool


def start_workers(large: bool = False) -> None:
    """Get workers ready for a build that is likely to come. Returns at once.

    Unless the build is known to be `large`, a core is left to the caller.
    """
    _pool.start(_pool.limits.workers if large else 1 if _pool.limits.workers <= 2 else 2)


def has_spare_core() -> bool:
    return usable_cores() > len(_pool.pids)


def _after_fork() -> None:
    global _pool
    _pool.disown()
    _pool = _new_pool()


on_fork(in_child=_after_fork)
atexit.register(lambda: _pool.stop())
