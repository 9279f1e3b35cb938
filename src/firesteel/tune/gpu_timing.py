"""Times a GPU's kernels in the runner's process: on the device, or in Triton's interpreter by the wall clock."""

import time
from collections.abc import Callable
from functools import partial

import torch

from firesteel.ir.cost import guess
from firesteel.ir.cubin import Cubin
from firesteel.ir.dtypes import BF16, F16, F32
from firesteel.ir.image import Image
from firesteel.ir.plan import External, Launch, Plan
from firesteel.ir.schedule import Schedule
from firesteel.ir.target import TF32_CONV, TF32_MATMUL
from firesteel.ir.tiling import uses_tf32
from firesteel.runtime.gpu.devices import Device, Gpu, gpu_at
from firesteel.runtime.gpu.execution import Execution
from firesteel.runtime.gpu.graphs import CudaGraph
from firesteel.runtime.sizes import Sizes
from firesteel.tune.harness import Bench, Timer, serve
from firesteel.tune.trials import Trial

# A library rounds a product before the epilogue scales it, and a template need not. TF32 is as coarse as float16.
_PRODUCT_TOLERANCES = {F16: 3e-2, BF16: 2e-1}


def main(descriptor: int, name: str) -> None:
    place = torch.device(name)
    if place.type == "cuda":
        torch.cuda.set_device(place)
    serve(descriptor, partial(GpuBench, gpu_at(place) if place.type == "cuda" else Device(place)))


class GpuBench(Bench):
    def __init__(self, device: Device, trial: Trial, reference: Image, limit: float) -> None:
        super().__init__(trial, limit)
        self._device = device
        torch.backends.cuda.matmul.fp32_precision = "tf32" if trial.target.has(TF32_MATMUL) else "ieee"
        torch.backends.cudnn.conv.fp32_precision = "tf32" if trial.target.has(TF32_CONV) else "ieee"  # type: ignore[attr-defined]
        self._make_operands(reference, device.place, _tolerance(trial))
        self._calibrate(reference)

    def _results(self, schedule: Schedule, image: Image) -> dict[int, torch.Tensor]:
        run, tensors = self._launching(schedule, image, 1)
        with self._time_limit():
            run()
            self._device.finish()
        return {at: tensors[at] for at in self._operands.written}

    def _timer(self, schedule: Schedule, image: Image) -> Timer:
        launches = self._launches
        run, _ = self._launching(schedule, image, launches)
        timed = _Replay(run, self._device).seconds if isinstance(self._device, Gpu) else partial(_wall_seconds, run)

        def timer() -> float:
            with self._time_limit():
                return timed() / launches

        return timer

    def _launching(
        self, schedule: Schedule, image: Image, count: int
    ) -> tuple[Callable[[], object], list[torch.Tensor]]:
        """A function that queues `count` launches, and their buffers."""
        kernel = self.trial.kernel
        tensors, starts = self._operands.arguments(schedule.packings(kernel))
        places = tuple((at, starts[at] * x.itemsize) for at, x in enumerate(tensors))
        blocks = guess(schedule.task_count(kernel), self._hints)
        launch = Launch(0, places, self.trial.sizes, blocks, 0)  # type: ignore[arg-type]
        plan = Plan((), tuple(map(External, range(len(tensors)))), (launch,) * count, 0, (), (), (), ())
        execution = Execution(plan, [Cubin.of(image)], self._device)
        return partial(execution.run, dict(enumerate(tensors)), Sizes()), tensors


class _Replay:
    """Launches as one CUDA graph, as a model's are, so that Python's time between them does not count."""

    def __init__(self, run: Callable[[], object], gpu: Gpu) -> None:
        self._run = run  # it holds the tensors whose addresses the graph has
        self._graph, self._stream = CudaGraph(gpu.place, run, uses_libraries=True), gpu.stream().cuda_stream

    def seconds(self) -> float:
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.launch(self._stream)  # keeps the GPU busy while the rest is queued
        begin.record()
        self._graph.launch(self._stream)
        end.record()
        end.synchronize()
        return max(begin.elapsed_time(end) / 1e3, 1e-7)


def _wall_seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _tolerance(trial: Trial) -> float:
    kernel = trial.kernel
    if kernel.anchor is None:
        return 0.0
    tf32 = uses_tf32(kernel)
    return max(_PRODUCT_TOLERANCES.get(F16 if tf32 and dtype == F32 else dtype, 0.0) for dtype in kernel.buffers)
