"""Doing many PyTorch copies side by side, each on one thread.

Left to itself, PyTorch would share each copy between its threads, which then spin until all have done. With another
process on one of the cores, such as a build worker, that takes a turn of the scheduler for every copy.
"""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Queue

import torch

from firesteel.runtime.native import keep_to_this_thread

Job = Callable[[], object]


def run_jobs(jobs: Iterable[Job], threads: int) -> None:
    """`jobs` is consumed in this thread, only a little ahead of the others. With 0 `threads`, they run here too."""
    waiting: Queue[Job | None] = Queue(threads)
    errors: list[Exception] = []

    def work() -> None:
        keep_to_this_thread()
        while job := waiting.get():
            try:
                with torch.no_grad():
                    job()
            except Exception as error:
                errors.append(error)

    workers = []
    with suppress(RuntimeError):  # the interpreter is exiting, or the system allows no more
        for _ in range(threads):
            (worker := threading.Thread(target=work, name="firesteel-prepare", daemon=True)).start()
            workers.append(worker)
    try:
        for job in jobs:
            waiting.put(job) if workers else job()
    finally:
        for _ in workers:
            waiting.put(None)
        for worker in workers:
            worker.join()
    if errors:
        raise errors[0]
