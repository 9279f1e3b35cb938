"""A plan's steps, taken one by one on the caller's stream."""

from collections.abc import Callable, Sequence

import torch

from firesteel import eager
from firesteel.errors import LaunchError
from firesteel.ir.calls import EagerCall, Failure
from firesteel.ir.cubin import ALIGNMENT, Cubin
from firesteel.ir.plan import Allocate, Invoke, Launch, Owned, Plan, Scratch, Status
from firesteel.runtime.gpu.devices import Device, Place, flat_at
from firesteel.runtime.gpu.sizes import Sizes

Tensors = dict[int, torch.Tensor]  # by buffer


class Stopped(Exception):
    """A check of the plan has failed."""

    def __init__(self, failure: Failure, details: Sequence[int]) -> None:
        self.failure, self.details = failure, details


class Execution:
    """Each run takes its arena from PyTorch's allocator, which keeps the calls of other threads and streams apart."""

    def __init__(self, plan: Plan, cubins: Sequence[Cubin], device: Device) -> None:
        self._plan, self._cubins, self._device = plan, cubins, device
        self._kernels = [device.load(cubin) for cubin in cubins]
        failures = [step.failure for step in plan.steps if isinstance(step, Launch) and step.failure]
        calls = [step.call for step in plan.steps if isinstance(step, Invoke)]
        self._may_undraw = any(call.random for call in calls) and any(x.exception is None for x in failures)
        self._checks = bool(failures)
        self.needs_host = bool(failures or calls)  # an operator may wait for the GPU, or do anything at all

    def run(self, given: Tensors, sizes: Sizes) -> Tensors:
        """`given` has the external and prepared buffers, aligned and on the device. The result adds the outputs'."""
        plan, device, tensors = self._plan, self._device.place, dict(given)
        arena = torch.empty(sizes.of(plan.arena_bytes), dtype=torch.uint8, device=device)
        status = torch.zeros(2, dtype=torch.int64, device=device) if self._checks else arena
        undraw: Callable[[], object] | None = self._device.random_state() if self._may_undraw else None
        stream = self._device.stream()

        def place(number: int, offset: int) -> Place:
            buffer = plan.buffers[number]
            if offset % ALIGNMENT:
                raise LaunchError(f"A kernel is planned to start {offset} bytes into a buffer, which is not aligned.")
            if isinstance(buffer, Scratch):
                return arena, sizes.of(buffer.offset) + offset
            return status if isinstance(buffer, Status) else tensors[number], offset

        for step in plan.steps:
            if isinstance(step, Launch):
                if (blocks := sizes.of(step.tasks)) <= 0:
                    continue
                places = [place(number, sizes.of(offset)) for number, offset in step.buffers]
                self._kernels[step.kernel](
                    blocks, self._with_library(step, places, sizes), sizes.shape(step.sizes), stream
                )
                if step.failure is not None:
                    failed, detail = status.tolist()
                    if failed:
                        if undraw and step.failure.exception is None:  # another variant will draw the same numbers
                            undraw()
                        raise Stopped(step.failure, (detail, *sizes.shape(step.failure.sizes)))
            elif isinstance(step, Allocate):
                tensors[step.buffer] = self._allocate(step.buffer, sizes)
            elif isinstance(step, Invoke):
                tensors.update(self._results(step.call, tensors, sizes))
                tensors.update((new, tensors[old]) for old, new in step.call.written)
            else:
                del tensors[step.buffer]
        return tensors

    def _allocate(self, number: int, sizes: Sizes) -> torch.Tensor:
        buffer = self._plan.buffers[number]
        assert isinstance(buffer, Owned)
        shape, strides = sizes.shape(buffer.shape), sizes.shape(buffer.strides)
        return torch.empty_strided(shape, strides, dtype=getattr(torch, buffer.dtype), device=self._device.place)

    def _with_library(self, launch: Launch, places: list[Place], sizes: Sizes) -> list[Place]:
        cubin = self._cubins[launch.kernel]
        if cubin.library is None:
            return places
        operands = {at: flat_at(places[at], cubin.buffers[at]) for at in eager.sources_of(cubin.library)}
        own = Sizes(zip(cubin.symbols, sizes.shape(launch.sizes), strict=True))
        (result,) = self._results(cubin.library, operands, own).values()
        return [*places, (result, 0)]

    def _results(self, call: EagerCall, tensors: Tensors, sizes: Sizes) -> Tensors:
        device = self._device.place
        made = eager.new_results(call, eager.call_operator(call, tensors, sizes, device), sizes, device)
        return {number: x if _can_be_read(x) else eager.copy_with_strides(x, x.stride()) for number, x in made.items()}


def _can_be_read(x: torch.Tensor) -> bool:
    """An operator may give a part of a larger tensor, or zeros that have no memory."""
    return not x.numel() or (x.data_ptr() != 0 and x.data_ptr() % ALIGNMENT == 0)
