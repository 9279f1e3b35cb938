"""Builds and measures on a Dask cluster. Each host does one thing at a time, so nothing disturbs a measurement."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from firesteel.errors import FiresteelError
from firesteel.ir import serial
from firesteel.ir.target import Target
from firesteel.tune import worker_tasks
from firesteel.tune.database import cpu_model
from firesteel.tune.trials import Outcome, Trial

_LARGEST_CHUNK = 16  # trials; a lost worker costs one chunk
_POLL_SECONDS = 0.5
_MOST_LOSSES = 3  # of one chunk


class ClusterError(FiresteelError):
    """The cluster cannot be reached, or cannot do the work."""


class ClusterWorker(NamedTuple):
    host: str
    targets: tuple[Target, ...]  # best first, each with as many threads as the host has cores
    processors: int

    def can_measure(self, target: Target) -> bool:
        return target.threads <= self.processors and cpu_model(target) in map(cpu_model, self.targets)


class _Chunk(NamedTuple):
    trials: Sequence[Trial]
    images: Any = None  # None until they are built
    losses: int = 0


class ClusterExecutor:
    """`patience` is how many seconds to wait for the scheduler, and for a worker when there is none to use."""

    def __init__(self, address: str, patience: float = 10) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise ClusterError('Tuning on a cluster needs Dask: pip install "firesteel[cluster]".') from None
        # With no address, or one inside the process, Dask would start a cluster and probe for a public route.
        if not address.strip() or address.rpartition("://")[0] not in ("", "tcp", "tls"):
            raise ClusterError(f"{address!r} is not a scheduler's address, such as tcp://10.0.0.1:8786.")
        self.address, self.patience = address, patience
        self.workers: dict[str, ClusterWorker] = {}
        try:
            self._client = Client(address, timeout=patience, set_as_default=False)
        except (OSError, ValueError, TypeError, ImportError, RuntimeError) as error:
            raise ClusterError(
                f"Cannot reach a Dask scheduler at {address} ({error}). Is `dask scheduler` running there?"
            ) from None
        try:
            self._wait_for_worker(None)
        except BaseException:
            self.close()
            raise

    @property
    def width(self) -> int:
        """How many trials keep every host busy."""
        return _LARGEST_CHUNK * len({worker.host for worker in self.workers.values()})

    def target(self, local: Target | None, cpu: str | None = None, threads: int | None = None) -> Target:
        """The workers' CPU whose description contains `cpu`, else `local` if a worker has it, else their only one."""
        kinds = {cpu_model(x): x for x in sorted((w.targets[0] for w in self.workers.values() if w.targets), key=repr)}
        if cpu is None and local and any(worker.can_measure(local) for worker in self.workers.values()):
            return local
        matches = [target for name, target in kinds.items() if (cpu or "") in name]
        if len(matches) != 1:
            problem = f"{len(matches)} kinds of CPU" + (f" that match {cpu!r}" if cpu else "")
            raise ClusterError(f"The workers have {problem}. Give --cpu a part of one of: {'; '.join(kinds)}.")
        return replace(matches[0], threads=threads or matches[0].threads)

    def measure(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, Outcome]]:
        for target in dict.fromkeys(trial.target for trial in trials):
            batch = [trial for trial in trials if trial.target == target]
            hosts = {worker.host for worker in self.workers.values() if worker.can_measure(target)}
            size = min(_LARGEST_CHUNK, -(-len(batch) // max(1, len(hosts))))
            chunks = [_Chunk(batch[at : at + size]) for at in range(0, len(batch), size)]
            yield from self._run(chunks, target, careful=False)

    def compare(self, trials: Sequence[Trial]) -> list[Outcome]:
        return [x for _, x in self._run([_Chunk(trials)], trials[0].target, careful=True)] if trials else []

    def close(self) -> None:
        with suppress(OSError):
            self._client.close(timeout=self.patience)

    def _run(self, chunks: list[_Chunk], target: Target, careful: bool) -> Iterator[tuple[Trial, Outcome]]:
        unbuilt, built = deque(chunks), deque[_Chunk]()
        running: dict[str, tuple[str, _Chunk, Any]] = {}  # by host: the worker, its chunk and the future
        news = threading.Event()

        def start(address: str, worker: ClusterWorker) -> None:
            queue = built if built and worker.can_measure(target) else unbuilt
            if queue and worker.host not in running:
                chunk = queue.popleft()
                texts = [trial.to_json() for trial in chunk.trials]
                call = (
                    (worker_tasks.run, texts, chunk.images, careful) if queue is built else (worker_tasks.build, texts)
                )
                future = self._client.submit(*call, workers=[address], pure=False)
                future.add_done_callback(lambda _: news.set())
                running[worker.host] = address, chunk, future

        try:
            while unbuilt or built or running:
                self._wait_for_worker(target)
                for address, worker in self.workers.items():
                    start(address, worker)
                news.wait(_POLL_SECONDS)  # Dask tells of a result, and not of a worker's death
                news.clear()
                for host, (address, chunk, future) in list(running.items()):
                    result = self._result(address, future)
                    if result is None and address in self.workers and not future.cancelled():
                        continue
                    del running[host]
                    if result is None:
                        future.cancel()
                        (unbuilt if chunk.images is None else built).appendleft(_after_loss(chunk, address))
                    elif chunk.images is None:
                        built.append(chunk._replace(images=result))
                    else:
                        yield from zip(chunk.trials, map(Outcome.from_json, result), strict=True)
        except OSError as error:
            raise ClusterError(f"Lost the Dask scheduler at {self.address} ({error}).") from None
        finally:
            for _, _, future in running.values():
                future.release()

    def _result(self, address: str, future: Any) -> Any:
        """None if it is not ready, or went with its worker."""
        timeout = _POLL_SECONDS
        while future.done() and address in self.workers:
            try:
                return future.result(timeout=timeout)
            except TimeoutError:  # the network is slow, or the worker died while it held the result
                timeout *= 2
                self._meet_workers()
            except CancelledError:
                break
            except Exception as error:
                raise ClusterError(f"Worker {address} failed: {type(error).__name__}: {error}") from error
        return None

    def _wait_for_worker(self, target: Target | None) -> None:
        deadline = time.monotonic() + self.patience
        self._meet_workers()
        while not any(target is None or worker.can_measure(target) for worker in self.workers.values()):
            if time.monotonic() > deadline:
                wanted = f" with CPU {cpu_model(target)} and room for {target.threads} threads" if target else ""
                raise ClusterError(f"The scheduler at {self.address} has no worker{wanted}. Start `dask worker`.")
            time.sleep(_POLL_SECONDS)
            self._meet_workers()

    def _meet_workers(self) -> None:
        """Forget workers that left, and ask new ones for their descriptions."""
        if self._client.status != "running":
            raise ClusterError(f"Lost the Dask scheduler at {self.address}.")
        present = sorted(self._client.nthreads())
        self.workers = {address: self.workers[address] for address in present if address in self.workers}
        newcomers = [address for address in present if address not in self.workers]
        if not newcomers:
            return
        ours = worker_tasks.release()
        for address, reply in self._client.run(worker_tasks.describe, workers=newcomers, on_error="return").items():
            if isinstance(reply, OSError):  # it has just left
                continue
            theirs = f"no usable firesteel ({reply})" if isinstance(reply, Exception) else reply["release"]
            if theirs != ours:
                raise ClusterError(
                    f"Worker {address} has {theirs}, and this machine has {ours}. Install the same on both."
                )
            self.workers[address] = ClusterWorker(reply["host"], serial.loads(reply["targets"]), reply["processors"])


def _after_loss(chunk: _Chunk, address: str) -> _Chunk:
    if chunk.losses + 1 == _MOST_LOSSES:
        raise ClusterError(f"{_MOST_LOSSES} workers were lost on the same trials, the last at {address}. See its log.")
    return chunk._replace(losses=chunk.losses + 1)
