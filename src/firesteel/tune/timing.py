"""Times a CPU's kernels in the runner's process, through the real runtime."""

import time
from collections.abc import Sequence
from functools import lru_cache
from math import prod

import torch

from firesteel.ir import dtypes
from firesteel.ir.cost import guess
from firesteel.ir.image import Image
from firesteel.ir.plan import External, Launch, Plan
from firesteel.ir.schedule import Schedule
from firesteel.ir.signature import InputSpec, Plain, Signature, Tensor
from firesteel.pytorch import eager
from firesteel.runtime.memory import Block
from firesteel.runtime.packing import packed_shape
from firesteel.runtime.permission import request_tiles
from firesteel.runtime.variant import Variant
from firesteel.tune.builder import entry_point
from firesteel.tune.harness import Bench, Timer, serve
from firesteel.tune.operands import MARGIN
from firesteel.tune.trials import Trial

_MOST_COLD_BYTES = 256 << 20


def main(descriptor: int) -> None:
    request_tiles()
    entry_point()
    serve(descriptor, _CpuBench)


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


class _CpuBench(Bench):
    def __init__(self, trial: Trial, reference: Image, limit: float) -> None:
        torch.set_num_threads(trial.target.threads)
        super().__init__(trial, limit * trial.target.threads)
        self._make_operands(reference, eager.CPU)
        # In a model, other kernels have used the caches since an operand was last touched.
        own = [x for at, x in enumerate(self._operands.tensors) if not self._is_weight(at)]
        self._copies = 2 if trial.operand_bytes > 1.5 * sum(x.nbytes for x in own) else 1
        self._warm = {
            at: torch.cat([x, x[:1].expand(-len(x) % MARGIN)]).repeat(self._copies)
            for at, x in enumerate(self._operands.tensors)
            if not self._is_weight(at)
        }
        self._calibrate(reference)

    def _is_weight(self, at: int) -> bool:
        return at in self.trial.kernel.weights and self.trial.kernel.buffers[at] in dtypes.FLOATS

    def _results(self, schedule: Schedule, image: Image) -> dict[int, torch.Tensor]:
        tensors, starts = self._operands.arguments(schedule.packings(self.trial.kernel))
        self._call(self._variant(schedule, image, tensors, [starts]), tensors)
        return {at: tensors[at] for at in self._operands.written}

    def _timer(self, schedule: Schedule, image: Image) -> Timer:
        """A function that gives the seconds of one launch, on weights that are as cold as the model's."""
        trial, starts, launches = self.trial, self._operands.starts[:], self._launches
        forms = {at: (x.dtype, len(x)) for at, x in enumerate(self._operands.tensors) if self._is_weight(at)}
        for at, packing in schedule.packings(trial.kernel).items():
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
        tasks, positions = guess(schedule.task_count(self.trial.kernel), self._hints), range(len(tensors))
        buffers = [tuple((at, starts[at] * tensors[at].itemsize) for at in positions) for starts in places]
        steps = tuple(Launch(0, one, self.trial.sizes, tasks, getattr(schedule, "parallel", False)) for one in buffers)  # type: ignore[arg-type]
        plan = Plan((), tuple(map(External, positions)), steps, 0, (), (), (), ())
        inputs = tuple(InputSpec(eager.dtype_name(x.dtype), (len(x),), (1,)) for x in tensors)
        signature = Signature(tuple(map(Tensor, positions)), (), inputs, (), Plain(None))
        return Variant(plan, signature, [image], entry_point(), tensors, trusted=True)

    def _call(self, variant: Variant, tensors: Sequence[torch.Tensor]) -> float:
        with self._time_limit():
            start = time.perf_counter()
            variant.function(*tensors)
            return time.perf_counter() - start
