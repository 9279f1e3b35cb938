"""Builds candidates on the compiler's recycled workers. They stay out of the disk cache, since few will win."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from firesteel.backends import backend_of
from firesteel.build.batch import submit
from firesteel.build.workers import shared_pool
from firesteel.driver.host import resolve_target
from firesteel.errors import BuildError
from firesteel.ir import serial
from firesteel.ir.image import Image, Job
from firesteel.tune.trials import Trial


class Built(NamedTuple):
    """The code of a trial's two schedules, or why there is none."""

    candidate: Image | None
    reference: Image | None
    error: str = ""


def build(trials: Sequence[Trial]) -> list[Built]:
    """When this returns, the workers are idle."""
    references = [Job(trial.target, trial.kernel, trial.reference) for trial in trials]
    candidates = [Job(trial.target, trial.kernel, trial.schedule) for trial in trials]
    # A reference is built for every batch, and the model needs it anyway, so it does go through the cache.
    batches = {job: submit([job], ["the default schedule"]) for job in dict.fromkeys(references)}
    try:
        jobs = [job for job in dict.fromkeys(candidates) if job not in batches]
        images = dict(zip(jobs, build_uncached(jobs), strict=True))
        for job, batch in batches.items():
            try:
                images[job] = batch.result(lambda done, total: None)[0]
            except BuildError as error:
                images[job] = str(error)
    finally:
        for batch in batches.values():
            batch.cancel()
    return [_built(images[one], images[other]) for one, other in zip(candidates, references, strict=True)]


@cache
def entry_point() -> Image:
    return submit(backend_of(resolve_target(None, 1)).runtime_jobs(), ["the entry point"]).result()[0]


def build_uncached(jobs: Sequence[Job]) -> list[Image | str]:
    """The image of each job, or its error."""
    pool = shared_pool()
    tasks = pool.submit([serial.dumps(job) for job in jobs])
    try:
        for task in tasks:
            task.done.wait()
    finally:
        pool.withdraw(tasks)
    return [task.image or task.error for task in tasks]


def _built(candidate: Image | str, reference: Image | str) -> Built:
    if isinstance(candidate, Image) and isinstance(reference, Image):
        return Built(candidate, reference)
    return Built(None, None, candidate if isinstance(candidate, str) else str(reference))
