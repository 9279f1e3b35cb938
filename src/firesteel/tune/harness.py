"""What runs inside the runner's process: check a kernel's schedules, and time them in turn with its default."""

import ctypes
import gc
import json
import signal
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from statistics import median

import torch

from firesteel.build.cache import unpack
from firesteel.ir.image import Image
from firesteel.ir.schedule import Schedule
from firesteel.tune.operands import Expected, Operands
from firesteel.tune.trials import Outcome, Trial, time_ratio

Timer = Callable[[], float]  # gives the seconds of one launch

_CALL_SECONDS = 0.001  # short kernels are launched many times in a call, which hides the cost of starting
_MOST_LAUNCHES = 48
_HOPELESS = 1.25  # a candidate this much slower in each of two rounds gets no more


def serve(descriptor: int, make_bench: Callable[[Trial, Image, float], "Bench"]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    channel, bench = Connection(descriptor), None
    gc.freeze()  # collections then pass over PyTorch
    channel.send_bytes(b"ready")
    while True:
        try:
            header, _, code = channel.recv_bytes().partition(b"\n")
        except EOFError:
            return
        request, (reference, *images) = json.loads(header), unpack(code)
        trials = [Trial.from_json(text) for text in request["trials"]]
        try:
            if bench is None or _subject(bench.trial) != _subject(trials[0]):
                bench = None
                _return_memory()
                bench = make_bench(trials[0], reference, request["limit"])
            outcomes = bench.measure([trial.schedule for trial in trials], images, request["rounds"])
        except Exception:
            if trials[0].target.is_gpu:
                raise  # after a fault, CUDA fails every later call in the process
            outcomes = [Outcome(None, "crashed", traceback.format_exc()[-2000:])] * len(trials)
        if any(outcome.status != "ok" for outcome in outcomes):
            bench = None  # a wrong kernel may have written anywhere in it
        channel.send_bytes(json.dumps([outcome.to_json() for outcome in outcomes]).encode())


def _return_memory() -> None:
    """Operands of many sizes leave holes in the heap, which glibc keeps unless it is asked. So does CUDA's cache."""
    gc.collect()
    torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _subject(trial: Trial) -> tuple[object, ...]:
    return trial.kernel, trial.sizes, trial.target, trial.reference, trial.weight_bytes, trial.operand_bytes


class Bench(ABC):
    """One kernel, with its operands and the reference's results. `limit` is in seconds of CPU time."""

    def __init__(self, trial: Trial, limit: float) -> None:
        self.trial, self._limit = trial, limit
        self._hints = dict(zip(trial.kernel.symbols, trial.sizes, strict=True))

    @abstractmethod
    def _results(self, schedule: Schedule, image: Image) -> dict[int, torch.Tensor]:
        """Run it once, on copies of the buffers that it writes, and return those by their numbers."""

    @abstractmethod
    def _timer(self, schedule: Schedule, image: Image) -> Timer:
        """It times `_launches` launches at once."""

    def _make_operands(self, reference: Image, device: torch.device, tolerance: float = 0.0) -> None:
        for positive in (False, True):  # a root or a logarithm of negative numbers would leave nothing to compare
            self._operands = operands = Operands(self.trial.kernel, self._hints, positive, device)
            results = self._results(self.trial.reference, reference)
            self._expected = {at: Expected(operands.tensors[at], results[at], tolerance) for at in results}
            if all(expected.is_finite for expected in self._expected.values()):
                break

    def _calibrate(self, reference: Image) -> None:
        self._launches = 1
        for _ in range(2):
            once = self._timer(self.trial.reference, reference)
            self._launches = max(1, min(_MOST_LAUNCHES, round(_CALL_SECONDS / min(once(), once()))))
        self._reference = self._timer(self.trial.reference, reference)

    def measure(self, schedules: Sequence[Schedule], images: Sequence[Image], rounds: int) -> list[Outcome]:
        faults = [self._fault(schedule, image) for schedule, image in zip(schedules, images, strict=True)]
        timers = [self._timer(schedules[at], images[at]) for at, fault in enumerate(faults) if not fault]
        timers.insert(0, self._reference)
        for timer in timers:
            timer()
        samples: list[list[float]] = []
        while len(timers) > 1 and len(samples) < rounds:
            order = -1 if len(samples) % 2 else 1
            samples.append([timer() for timer in timers[::order]][::order])
            if len(samples) == 2 and all(min(row[1:]) > _HOPELESS * row[0] for row in samples):
                break
        base = median([row[0] for row in samples] or [0.0])
        ratios = (time_ratio([(row[at], row[0]) for row in samples]) for at in range(1, len(timers)))
        return [Outcome(None, "wrong", x) if x else Outcome(next(ratios) * base, "ok", "", base) for x in faults]

    def _fault(self, schedule: Schedule, image: Image) -> str:
        results = self._results(schedule, image)
        return next(filter(None, (self._expected[at].mismatch(results[at]) for at in results)), "")

    @contextmanager
    def _time_limit(self) -> Iterator[None]:
        signal.setitimer(signal.ITIMER_PROF, self._limit)  # its signal ends the process, whoever holds the GIL
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
