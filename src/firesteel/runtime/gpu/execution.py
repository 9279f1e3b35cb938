"""A plan's steps, taken one by one on the caller's stream."""

from collections.abc import Callable, Iterator, Sequence

import torch

from firesteel.errors import LaunchError
from firesteel.ir.calls import EagerCall, Failure
from firesteel.ir.cubin import ALIGNMENT, Cubin
from firesteel.ir.loop import FIRST_TURN, TURN
from firesteel.ir.plan import Allocate, Invoke, Launch, Owned, Plan, Scratch, Status, Step, runs_of
from firesteel.pytorch import eager, torch_private
from firesteel.runtime.gpu.devices import Device, Place, flat_at
from firesteel.runtime.sizes import Sizes

Tensors = dict[int, torch.Tensor]  # by buffer
STATUS = -1  # in `Tensors`, the two words of each check that has yet to be read


class Stopped(Exception):
    """A check of the plan has failed."""

    def __init__(self, failure: Failure, details: Sequence[int]) -> None:
        self.failure, self.details = failure, details


class Execution:
    """Each run takes its arena from PyTorch's allocator, which keeps the calls of other threads and streams apart."""

    def __init__(self, plan: Plan, cubins: Sequence[Cubin], device: Device) -> None:
        self._plan, self._cubins, self._device = plan, cubins, device
        self._kernels = [device.load(cubin) for cubin in cubins]
        self._runs = list(runs_of(plan.steps))
        failures = [step.failure for step in plan.steps if isinstance(step, Launch) and step.failure]
        calls = [step.call for step in plan.steps if isinstance(step, Invoke)]
        self._may_restore_rng = any(call.random for call in calls) and any(x.exception is None for x in failures)
        self._failures = failures
        # An operator may wait for the GPU, or do anything at all. With no operator and no written argument,
        # the steps can go on past a failed check, since kernels clamp their indices.
        self.needs_host = bool(calls or (failures and plan.written))
        self.uses_libraries = any(cubin.library for cubin in cubins)

    def run(self, given: Tensors, sizes: Sizes) -> Tensors:
        """`given` has the external and prepared buffers, aligned and on the device. The result adds the outputs'."""
        plan, device, tensors = self._plan, self._device.place, dict(given)
        arena = torch.empty(sizes.of(plan.arena_bytes), dtype=torch.uint8, device=device)
        status = torch.zeros(len(self._failures), 2, dtype=torch.int64, device=device) if self._failures else arena
        checks = 0  # so far
        restore_rng: Callable[[], object] | None = self._device.random_state() if self._may_restore_rng else None
        stream = self._device.stream()

        def place(number: int, offset: int) -> Place:
            buffer = plan.buffers[number]
            if offset % ALIGNMENT:
                raise LaunchError(f"A kernel is planned to start {offset} bytes into a buffer, which is not aligned.")
            if isinstance(buffer, Scratch):
                return arena, sizes.of(buffer.offset) + offset
            return (status, 16 * checks + offset) if isinstance(buffer, Status) else (tensors[number], offset)

        for step, turn in self._unrolled(sizes):
            if isinstance(step, Launch):
                if (blocks := sizes.of(step.tasks)) > 0:
                    places = [place(number, sizes.of(offset)) for number, offset in step.buffers]
                    values = tuple(turn if size is TURN else sizes.of(size) for size in step.sizes)
                    self._kernels[step.kernel](blocks, self._with_library(step, places, values), values, stream)
                checks += step.failure is not None
                if step.failure is not None and self.needs_host:
                    self._read(status, sizes, restore_rng)
            elif isinstance(step, Allocate):
                tensors[step.buffer] = self._allocate(step.buffer, sizes)
            elif isinstance(step, Invoke):
                tensors.update(self._results(step.call, tensors, sizes))
                tensors.update((new, tensors[old]) for old, new in step.call.written)
            else:
                del tensors[step.buffer]
        return tensors | {STATUS: status} if self._failures and not self.needs_host else tensors

    def _unrolled(self, sizes: Sizes) -> Iterator[tuple[Step, int]]:
        for turns, run in self._runs:
            for turn in range(sizes.of(turns)):
                for step in run:
                    yield step, FIRST_TURN + turn

    def verify(self, tensors: Tensors, sizes: Sizes) -> None:
        """Wait for the checks that `run` has left unread, if there are any."""
        if STATUS in tensors:
            self._read(tensors[STATUS], sizes)

    def _read(self, status: torch.Tensor, sizes: Sizes, restore_rng: Callable[[], object] | None = None) -> None:
        if self._device.is_capturing() and all(failure.exception for failure in self._failures):
            # The host cannot look into the caller's CUDA graph, so a replay ends as eager's would.
            return torch_private.assert_on_device(~status[:, 0].any(), "A check failed, such as that of an index.")
        for failure, (failed, detail) in zip(self._failures, status.tolist(), strict=True):
            if failed:
                if restore_rng and failure.exception is None:  # another variant will draw the same numbers
                    restore_rng()
                raise Stopped(failure, (detail, *sizes.shape(failure.sizes)))

    def _allocate(self, number: int, sizes: Sizes) -> torch.Tensor:
        buffer = self._plan.buffers[number]
        assert isinstance(buffer, Owned)
        shape, strides = sizes.shape(buffer.shape), sizes.shape(buffer.strides)
        return torch.empty_strided(shape, strides, dtype=getattr(torch, buffer.dtype), device=self._device.place)

    def _with_library(self, launch: Launch, places: list[Place], values: Sequence[int]) -> list[Place]:
        cubin = self._cubins[launch.kernel]
        if cubin.library is None:
            return places
        operands = {at: flat_at(places[at], cubin.buffers[at]) for at in eager.sources_of(cubin.library)}
        own = Sizes(zip(cubin.symbols, values, strict=True))
        (result,) = self._results(cubin.library, operands, own).values()
        return [*places, (result, 0)]

    def _results(self, call: EagerCall, tensors: Tensors, sizes: Sizes) -> Tensors:
        device = self._device.place
        made = eager.new_results(call, eager.call_operator(call, tensors, sizes, device), sizes, device)
        return {number: x if _can_be_read(x) else eager.copy_with_strides(x, x.stride()) for number, x in made.items()}


def _can_be_read(x: torch.Tensor) -> bool:
    """An operator may give a part of a larger tensor, or zeros that have no memory."""
    return not x.numel() or (x.data_ptr() != 0 and x.data_ptr() % ALIGNMENT == 0)
