"""A plan and its kernels for a GPU, as a Python function."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from firesteel.errors import first_line
from firesteel.ir.cubin import Cubin
from firesteel.ir.index import Formula
from firesteel.ir.plan import Launch, Plan
from firesteel.ir.signature import Signature
from firesteel.ir.target import INTERPRETED
from firesteel.pytorch import eager, torch_private
from firesteel.runtime.gpu import comparison
from firesteel.runtime.gpu.devices import Device, Gpu, gpu_at
from firesteel.runtime.gpu.execution import Execution, Stopped, Tensors
from firesteel.runtime.gpu.replay import Replays
from firesteel.runtime.gpu.settings import Surroundings
from firesteel.runtime.gpu.staging import Staging
from firesteel.runtime.gpu.weights import GpuPreparedSet, GpuWeights
from firesteel.runtime.inputs import refuse_inference_write
from firesteel.runtime.matching import Match, Matcher
from firesteel.runtime.steps import raise_failure
from firesteel.runtime.variant import GradientRecorder, no_variant


class Referee(Protocol):
    """What the first use of a variant on a GPU needs of the program that it was compiled from."""

    def run_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def reject(self, variant: "GpuVariant", reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...


class GpuVariant:
    """`function` answers the calls that match the signature, and passes the others to `on_miss`.

    While there is a `referee`, a call is also run in PyTorch and compared.
    """

    def __init__(
        self,
        plan: Plan,
        signature: Signature,
        cubins: Sequence[Cubin],
        inputs: Sequence[torch.Tensor],
        surroundings: Surroundings,
        *,
        gradients: GradientRecorder | None = None,
        freeze: bool = False,
        note: Callable[[str], None] = lambda _: None,
    ) -> None:
        target, place, specs = surroundings.target, surroundings.device, signature.inputs
        self.on_miss: Callable[..., Any] = no_variant
        self.referee: Referee | None = None
        self.wants_referee = not target.has(INTERPRETED)
        self._plan, self._signature, self._name = plan, signature, "firesteel"
        self._gradients = gradients
        self._device = device = Device(place) if target.has(INTERPRETED) else gpu_at(place)
        modes, settings = surroundings.modes, surroundings.differences
        self.matcher = Matcher(signature, inputs, plan.written, modes, place.type, settings)
        self._staging = Staging(plan, signature, place)
        self._returned = {
            x.source: at for x in plan.outputs if (at := self._staging.positions.get(x.source)) is not None
        }
        self._execution = Execution(plan, cubins, device)
        self.weights = GpuWeights(plan, device, freeze)
        # Captured by the caller's CUDA graphs, which may be replayed at any time.
        self._captured: set[GpuPreparedSet] = set()
        used = {dtype for cubin in cubins for dtype in cubin.buffers}
        self._tolerance = comparison.tolerance_for(used, plan.uses_tf32)
        self._replays: Replays | None = None
        launches = any(isinstance(step, Launch) and step.tasks != 0 for step in plan.steps)
        symbolic = any(isinstance(size, Formula) for spec in specs for size in (*spec.shape, *spec.strides))
        if isinstance(device, Gpu) and launches and not symbolic and not self._execution.needs_host:
            arguments = {at for at in signature.supplied() if not specs[at].weight}
            self._replays = Replays(plan, self._execution, self._staging, arguments, device, note)

    @property
    def function(self) -> Callable[..., Any]:
        return self._call

    def name_range(self, name: str) -> None:
        """Set the name under which `torch.profiler` shows a call."""
        self._name = name

    def prepare(self, inputs: Sequence[torch.Tensor]) -> None:
        """Prepare the weights now rather than in the first call. `inputs` are as the signature lists them."""
        with self._device.selected():
            self.weights.prepare(inputs)

    def refresh(self) -> None:
        """Have the next call prepare the weights anew."""
        self.weights.refresh()

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.on_miss(*args, **kwargs)
        with torch_private.no_torch_function():
            match = self.matcher.match(args, kwargs)
        capturing = match is not None and self._is_capturing()
        if capturing and match is not None and not self.weights.are_prepared(match.inputs):
            match = None  # preparing them would wait for the GPU
        if match is None or (recording := self._begin_recording(match)) is False:
            return self.on_miss(*args, **kwargs)
        written = [match.inputs[position] for position in self._plan.written]
        if not torch.is_inference_mode_enabled() and any(x.is_inference() for x in written):
            refuse_inference_write()
        try:
            if (referee := self.referee) is not None and not capturing:
                return self._refereed(referee, match, recording, args, kwargs)
            outputs = self._answer(match)
        except Stopped as stopped:
            failure, details = stopped.failure, stopped.details
        else:
            _count_writes(written)
            return match.finish(self._signature, recording.finish(*outputs) if recording else outputs)
        if failure.exception is None:
            return self.on_miss(*args, **kwargs)
        _count_writes(written)
        raise_failure(failure, *details)

    def _begin_recording(self, match: Match) -> Any:
        gradients = self._gradients
        if gradients is None or not (gradients.in_any_mode or torch.is_grad_enabled()):
            return None
        if gradients.for_any_input or any(x.requires_grad for x in match.inputs):
            return gradients.begin(*map(match.sizes.of, gradients.symbols), *match.inputs)
        return None

    def _is_capturing(self) -> bool:
        with self._device.selected():
            return self._device.is_capturing()

    def _answer(self, match: Match, copies: dict[int, torch.Tensor] | None = None) -> list[torch.Tensor]:
        """Given `copies`, it writes there and leaves the inputs alone."""
        with (
            torch_private.profiler_range(self._name),
            torch_private.no_torch_function(),
            torch_private.no_autocast(),
            torch.no_grad(),
            self._device.selected(),
        ):
            tensors = self._run_with_current_weights(match, copies)
            self._execution.verify(tensors, match.sizes)
            inputs = match.inputs if copies is None else self._inputs_or_copies(match, copies)
            tensors |= {number: inputs[position] for number, position in self._returned.items()}
            return [eager.view_of(tensors[window.source], window, match.sizes) for window in self._plan.outputs]

    def _run_with_current_weights(self, match: Match, copies: dict[int, torch.Tensor] | None) -> Tensors:
        capturing = self._device.is_capturing()
        prepared = self.weights.find(match.inputs, capturing)
        if capturing:
            self._captured.add(prepared)
        return self._run(match, prepared, copies, capturing)

    def _run(
        self, match: Match, prepared: GpuPreparedSet, kept: dict[int, torch.Tensor] | None, capturing: bool
    ) -> Tensors:
        inputs, sizes, staging = match.inputs, match.sizes, self._staging
        if not capturing:
            self._device.lend(list(prepared.buffers.values()), prepared.streams)
            replays = self._replays if kept is None and not sizes else None
            if replays and (outputs := replays.run(match, prepared.buffers)) is not None:
                return outputs
        copies = staging.copies(inputs, staging.unusable(inputs).difference(kept or ()))
        try:
            return self._execution.run(staging.buffers(inputs, copies | (kept or {})) | prepared.buffers, sizes)
        finally:
            staging.copy_back(inputs, copies)

    def _inputs_or_copies(self, match: Match, copies: dict[int, torch.Tensor]) -> list[torch.Tensor]:
        return [self._staging.view(match.inputs, copies, at) for at in range(len(match.inputs))]

    def _refereed(
        self, referee: Referee, match: Match, recording: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """The kernels write to copies and the random state is restored, so only eager's run has effects."""
        staging, results, reason = self._staging, [], ""
        restore_rng, copies = self._device.random_state(), staging.copies(match.inputs, staging.written)
        try:
            for _ in range(2 if self._replays and not copies else 1):  # the second is the CUDA graph
                results.append(self._answer(match, copies or None))
            self._device.finish()
        except Stopped as stopped:  # eager would end in a device-side assert, which no program survives
            if stopped.failure.exception is not None:
                staging.copy_back(match.inputs, copies)
            raise
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            reason = f"its first use on the GPU raised {first_line(error)}"
        restore_rng()
        expected = referee.run_eagerly(args, kwargs)
        if not reason and (difference := self._difference(match, copies, results, expected)):
            reason = f"in its first use on the GPU, {difference}"
        if reason:
            referee.reject(self, reason, args, kwargs)
        else:
            self.referee = None
        if reason or copies or recording or self._signature.effects:
            return expected
        return match.finish(self._signature, results[-1])

    def _difference(self, match: Match, copies: dict[int, torch.Tensor], results: list[Any], expected: Any) -> str:
        with torch_private.no_torch_function(), torch.no_grad():
            for result in results:
                if difference := comparison.result_difference(
                    self._signature.result, result, expected, self._tolerance
                ):
                    return difference
            ours, theirs = self._inputs_or_copies(match, copies), match.inputs
            positions = [at for first in copies for at in self._staging.members[first]]
            written = ((f"written input {at}", ours[at].to(theirs[at].device), theirs[at]) for at in positions)
            return comparison.first_difference(written, self._tolerance)


torch_private.hide_from_dynamo(GpuVariant._call)


def _count_writes(written: Sequence[torch.Tensor]) -> None:
    for x in written:
        x.data_ptr()  # which trips the wire of its storage
        if not x.is_inference():
            torch.autograd.graph.increment_version(x)
