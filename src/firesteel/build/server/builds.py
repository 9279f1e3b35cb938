"""Answers jobs from the cache or the workers. All of its state belongs to the event loop's thread."""

import asyncio
import ctypes
import gc
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

from prometheus_client import CollectorRegistry, Counter, Gauge

from firesteel.build import cache, workers
from firesteel.build.server.limits import HttpRefusal, ServerLimits
from firesteel.cpu.algorithms import ALGORITHMS
from firesteel.ir.image import Image
from firesteel.ir.verify import InvalidJob, verified_job

_POLL_SECONDS = 0.005
_OUTCOMES = ("built", "cached", "shared", "invalid", "failed")
_CONFINE = """import resource
if resource.getrlimit(resource.RLIMIT_AS)[0] not in range({0}): resource.setrlimit(resource.RLIMIT_AS, ({0}, {0}))"""


class _Flight:
    """A job, tracked from queueing until its last request has the result, so no request misses it and the cache."""

    def __init__(self, task: workers.BuildTask) -> None:
        self.task = task
        self.requests = 0
        self.landed = False


class Builds:
    def __init__(self, limits: ServerLimits, registry: CollectorRegistry) -> None:
        self._limits = limits
        pool_limits = workers.Limits(limits.workers, job_seconds=limits.seconds)
        self._pool = workers.Pool(pool_limits, _CONFINE.format(limits.worker_bytes))
        self._flights: dict[str, _Flight] = {}
        self._verifier = ThreadPoolExecutor(1, "firesteel-verify")  # more would only share the GIL
        jobs = Counter("firesteel_jobs", "Jobs, by how each was answered.", ["outcome"], registry=registry)
        self._outcomes = {outcome: jobs.labels(outcome) for outcome in _OUTCOMES}
        Gauge("firesteel_queue", "Jobs waiting or running.", registry=registry).set_function(lambda: self.queued)
        Gauge("firesteel_workers", "Worker processes.", registry=registry).set_function(lambda: len(self._pool.pids))

    @property
    def queued(self) -> int:
        return sum(not flight.task.done.is_set() for flight in self._flights.values())

    async def results(self, jobs: list[str], abandoned: Callable[[], Awaitable[bool]]) -> list[Image | str]:
        """Each job's image or error. Jobs that no request waits for any longer are not built."""
        answers: dict[str, Image | str] = {}
        missing = self._not_cached(list(dict.fromkeys(jobs)), answers)
        self._admit(missing)
        for job in missing:  # one at a time, so that requests take turns and time limits hold
            if complaint := await asyncio.get_running_loop().run_in_executor(self._verifier, _complaint, job):
                answers[job] = f"the job is not valid: {complaint}"
                self._outcomes["invalid"].inc()
        # Other requests have run meanwhile, so check the cache again. None runs from here until the jobs are queued.
        flights = self._board(self._not_cached([job for job in missing if job not in answers], answers))
        try:
            for flight in sorted(flights, key=lambda flight: flight.task):
                while not flight.task.done.is_set():
                    await asyncio.sleep(_POLL_SECONDS)
                    if await abandoned():
                        raise HttpRefusal(499, "abandoned", "the client has gone")
                self._land(flight)
                answers[flight.task.job] = flight.task.image or _summary(flight.task.error)
        finally:
            self._leave(flights)
        return [answers[job] for job in jobs]

    def give_memory_back(self) -> None:
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc needs asking
            trim(0)

    def stop(self) -> None:
        self._pool.stop()
        self._verifier.shutdown(cancel_futures=True)

    def _not_cached(self, jobs: list[str], answers: dict[str, Image | str]) -> list[str]:
        for job in jobs:
            if (data := cache.fetch(cache.key_of("image", job))) is not None:
                answers[job] = cache.unpack(data)[0]
                self._outcomes["cached"].inc()
        return [job for job in jobs if job not in answers]

    def _admit(self, jobs: list[str]) -> list[str]:
        """The `jobs` that are not already under way. Refuses the request if the queue has no room for them."""
        new = [job for job in jobs if job not in self._flights]
        if self.queued + len(new) > self._limits.queue:
            raise HttpRefusal(503, "queue", f"the queue holds at most {self._limits.queue} jobs")
        return new

    def _board(self, jobs: list[str]) -> list[_Flight]:
        new = self._admit(jobs)
        self._outcomes["shared"].inc(len(jobs) - len(new))
        self._flights.update((task.job, _Flight(task)) for task in self._pool.submit(new))
        flights = [self._flights[job] for job in jobs]
        for flight in flights:
            flight.requests += 1
        return flights

    def _land(self, flight: _Flight) -> None:
        if not flight.landed:
            flight.landed = True
            self._outcomes["built" if flight.task.image else "failed"].inc()
            if flight.task.image:
                cache.store(cache.key_of("image", flight.task.job), cache.pack([flight.task.image]))

    def _leave(self, flights: list[_Flight]) -> None:
        unwanted = []
        for flight in flights:
            flight.requests -= 1
            if flight.task.done.is_set():
                self._land(flight)
            if not flight.requests:
                unwanted.append(self._flights.pop(flight.task.job).task)
        self._pool.withdraw(unwanted)


def _complaint(job: str) -> str:
    try:
        verified_job(job, ALGORITHMS)
    except InvalidJob as error:
        return str(error)
    return ""


def _summary(error: str) -> str:
    """The first and last lines. Between them is a traceback, with the server's paths."""
    first, *rest = error.strip().splitlines()
    return " ".join([first, *rest[-1:]])[:500]
