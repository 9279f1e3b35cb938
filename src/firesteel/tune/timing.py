"""What runs inside the runner's process: check a kernel's schedules, and time them through the real runtime."""

import ctypes
import gc
import json
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from math import prod
from multiprocessing.connection import Connection
from statistics import median

import torch

from firesteel import build, eager
from firesteel.build.cache import unpack
from firesteel.host import resolve_target
from firesteel.ir import dtypes
from firesteel.ir.cost import guess
from firesteel.ir.image import Image, Job
from firesteel.ir.kernel import Packing, Schedule
from firesteel.ir.plan import External, Launch, Plan
from firesteel.ir.signature import InputSpec, Plain, Signature, Tensor
from firesteel.ir.tiling import packings_for, task_count
from firesteel.runtime.memory import Block
from firesteel.runtime.packing import pack, packed_shape
from firesteel.runtime.variant import Variant
from firesteel.tune.operands import MARGIN, Expected, Operands
from firesteel.tune.trials import Outcome, Trial, time_ratio

_CALL_SECONDS = 0.001  # short kernels are launched many times in a call, which hides the waking of threads
_MOST_LAUNCHES = 48
_MOST_COLD_BYTES = 256 << 20
_HOPELESS = 1.25  # a candidate this much slower in each of two rounds gets no more


def main(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    channel, bench = Connection(descriptor), None
    _entry()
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
            if bench is None or bench.subject != _subject(trials[0]):
                bench = None
                _return_memory()
                bench = _Bench(trials[0], reference, request["limit"])
            outcomes = bench.measure([trial.schedule for trial in trials], images, request["rounds"])
        except Exception:
            outcomes = [Outcome(None, "crashed", traceback.format_exc()[-2000:])] * len(trials)
        if any(outcome.status != "ok" for outcome in outcomes):
            bench = None  # a wrong kernel may have written anywhere in it
        channel.send_bytes(json.dumps([outcome.to_json() for outcome in outcomes]).encode())


def _return_memory() -> None:
    """Operands of many sizes leave holes in the heap, which glibc keeps unless it is asked."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _subject(trial: Trial) -> tuple[object, ...]:
    return trial.kernel, trial.sizes, trial.target, trial.reference, trial.weight_bytes, trial.operand_bytes


@cache
def _entry() -> Image:
    return build.build([Job(resolve_target(None, 1))], ["the entry point"])[0]


class _ColdMemory:
    """Stands in for a model's weights: each part is read again only after all the others. Time ignores the values."""

    def __init__(self, dtype: torch.dtype, size: int) -> None:
        self._dtype, self._next = dtype, 0
        self._fill(max(1, size // dtype.itemsize))

    def _fill(self, count: int) -> None:
        block = Block(count * self._dtype.itemsize, huge_pages=False)
        self._values = torch.frombuffer(block.pages, dtype=self._dtype, count=count).fill_(0.01)

    def take(self, count: int) -> torch.Tensor:
        if count > len(self._values):
            self._fill(count)
        start = self._next if self._next + count <= len(self._values) else 0
        self._next = start + count
        return self._values[start : self._next]


_cold_memory = lru_cache(maxsize=2)(_ColdMemory)


class _Bench:
    """One kernel, with its operands and what the reference makes of them."""

    def __init__(self, trial: Trial, reference: Image, limit: float) -> None:
        torch.set_num_threads(trial.target.threads)
        self.subject, self._trial, self._limit = _subject(trial), trial, limit * trial.target.threads
        self._hints = dict(zip(trial.kernel.symbols, trial.sizes, strict=True))
        for positive in (False, True):  # a root or a logarithm of negative numbers would leave nothing to compare
            self._operands = Operands(trial.kernel, self._hints, positive)
            self._packed: dict[tuple[int, Packing], torch.Tensor] = {}
            results = self._results(trial.reference, reference)
            self._expected = {at: Expected(self._operands.tensors[at], results[at]) for at in results}
            if all(expected.is_finite for expected in self._expected.values()):
                break
        # In a model, other kernels have used the caches since an operand was last touched.
        own = [x for at, x in enumerate(self._operands.tensors) if not self._is_weight(at)]
        self._copies = 2 if trial.operand_bytes > 1.5 * sum(x.nbytes for x in own) else 1
        self._warm = {
            at: torch.cat([x, x[:1].expand(-len(x) % MARGIN)]).repeat(self._copies)
            for at, x in enumerate(self._operands.tensors)
            if not self._is_weight(at)
        }
        self._launches = 1
        for _ in range(2):
            once = self._timer(trial.reference, reference)
            self._launches = max(1, min(_MOST_LAUNCHES, round(_CALL_SECONDS / min(once(), once()))))
        self._reference = self._timer(trial.reference, reference)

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

    def _is_weight(self, at: int) -> bool:
        return at in self._trial.kernel.weights and self._trial.kernel.buffers[at] in dtypes.FLOATS

    def _fault(self, schedule: Schedule, image: Image) -> str:
        results = self._results(schedule, image)
        return next(filter(None, (self._expected[at].mismatch(results[at]) for at in results)), "")

    def _results(self, schedule: Schedule, image: Image) -> dict[int, torch.Tensor]:
        tensors, starts = self._operands.tensors[:], self._operands.starts[:]
        for at, packing in packings_for(self._trial.kernel, schedule).items():
            if (at, packing) not in self._packed:
                count = prod(packed_shape(packing))
                flat = torch.zeros(count + MARGIN, dtype=getattr(torch, packing.dtype))
                pack(tensors[at][starts[at] :], packing, flat[:count])
                self._packed = {(at, packing): flat}
            tensors[at], starts[at] = self._packed[at, packing], 0
        for at in self._operands.written:
            tensors[at] = tensors[at].clone()
        self._call(self._variant(schedule, image, tensors, [starts]), tensors)
        return {at: tensors[at] for at in self._operands.written}

    def _timer(self, schedule: Schedule, image: Image) -> Callable[[], float]:
        """A function that gives the seconds of one launch, on weights that are as cold as the model's."""
        trial, starts, launches = self._trial, self._operands.starts[:], self._launches
        forms = {at: (x.dtype, len(x)) for at, x in enumerate(self._operands.tensors) if self._is_weight(at)}
        for at, packing in packings_for(trial.kernel, schedule).items():
            forms[at], starts[at] = (getattr(torch, packing.dtype), prod(packed_shape(packing))), 0
        forms = {at: (dtype, count + -count % MARGIN) for at, (dtype, count) in forms.items()}
        cold_bytes = min(trial.weight_bytes, _MOST_COLD_BYTES)
        own_bytes = sum(dtype.itemsize * count for dtype, count in forms.values())
        copies = max(1, min(launches, cold_bytes // max(1, own_bytes)))

        def arguments() -> list[torch.Tensor]:
            cold = {at: _cold_memory(dtype, cold_bytes).take(copies * count) for at, (dtype, count) in forms.items()}
            return [cold[at] if at in cold else self._warm[at] for at in range(len(starts))]

        tensors = arguments()
        counts = [copies if at in forms else self._copies for at in range(len(starts))]
        places = [
            [start + turn % count * (len(x) // count) for x, start, count in zip(tensors, starts, counts, strict=True)]
            for turn in range(launches)
        ]
        variant = self._variant(schedule, image, tensors, places)
        return lambda: self._call(variant, arguments()) / launches

    def _variant(
        self, schedule: Schedule, image: Image, tensors: Sequence[torch.Tensor], places: Sequence[Sequence[int]]
    ) -> Variant:
        """A program with one launch for each of `places`, which says where in its tensor each buffer starts."""
        tasks, positions = guess(task_count(self._trial.kernel, schedule), self._hints), range(len(tensors))
        buffers = [tuple((at, starts[at] * tensors[at].itemsize) for at in positions) for starts in places]
        steps = tuple(Launch(0, one, self._trial.sizes, tasks, schedule.parallel) for one in buffers)  # type: ignore[arg-type]
        plan = Plan((), tuple(map(External, positions)), steps, 0, (), (), (), ())
        inputs = tuple(InputSpec(eager.dtype_name(x.dtype), (len(x),), (1,)) for x in tensors)
        signature = Signature(tuple(map(Tensor, positions)), (), inputs, (), Plain(None))
        return Variant(plan, signature, [image], _entry(), tensors, (), trusted=True)

    def _call(self, variant: Variant, tensors: Sequence[torch.Tensor]) -> float:
        signal.setitimer(signal.ITIMER_PROF, self._limit)  # its signal ends the process, whoever holds the GIL
        start = time.perf_counter()
        try:
            variant.function(*tensors)
            return time.perf_counter() - start
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
