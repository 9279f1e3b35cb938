"""A plan and its code, as a builtin function."""

import struct
import time
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from firesteel.errors import FiresteelError
from firesteel.ir import bytecode
from firesteel.ir.bytecode import Op
from firesteel.ir.image import Image
from firesteel.ir.index import Formula
from firesteel.ir.plan import External, Invoke, Plan
from firesteel.ir.signature import Modes, Signature
from firesteel.pytorch import eager, torch_private
from firesteel.runtime.arguments import Arguments, check_modes
from firesteel.runtime.assembler import BYTE, Assembler
from firesteel.runtime.growth import Growth
from firesteel.runtime.inputs import Inputs
from firesteel.runtime.loader import load
from firesteel.runtime.matching import current_modes
from firesteel.runtime.memory import Frames
from firesteel.runtime.native import new_function
from firesteel.runtime.results import outputs_of, return_result
from firesteel.runtime.steps import Steps
from firesteel.runtime.weights import PreparedSet, Weights

_LONG_CALL_ELEMENTS = 1 << 18  # with inputs this large, even one thread is worth releasing the GIL for
_TIMESTAMPS = struct.Struct("4q")


class Span(NamedTuple):
    """A part of one call, in nanoseconds of the monotonic clock. `step` is a position in the plan's steps."""

    phase: str
    step: int | None
    begin: int
    end: int


class GradientRecorder(Protocol):
    """What gives a call's outputs their place in autograd's graph."""

    symbols: list[Formula]
    in_any_mode: bool  # otherwise only in grad mode
    for_any_input: bool  # otherwise only if one requires grad

    def begin(self, *operands: Any) -> Any:
        """It takes the symbols' values and the inputs. The result is False for a miss, or has `finish(*outputs)`."""


class Variant:
    """`function` answers the calls that match the signature, and passes the others to `on_miss`.

    `trusted` says that Dynamo has guarded the call already. `weights` may be made, and prepared, ahead of the images.
    With no `gradients` either, a call that would record some is a miss.
    A `timed` variant reads the clock between the phases of each call, for `timeline`.
    """

    def __init__(
        self,
        plan: Plan,
        signature: Signature,
        images: Sequence[Image],
        entry: Image,
        inputs: Sequence[torch.Tensor],
        *,
        gradients: GradientRecorder | None = None,
        trusted: bool = False,
        freeze: bool = False,
        weights: Weights | None = None,
        modes: Modes | None = None,
        timed: bool = False,
    ) -> None:
        modes = modes or current_modes()
        self._weights = weights or Weights(plan)
        self._step_count = len(plan.steps)
        self._stamps: array[int] | None = None
        self._range_name = ["firesteel"]
        code, kernels = Assembler(timed), load(images)
        self._marks = code.marks
        code.mark("argument checks")
        frames = Frames(code.frame)
        arguments = Arguments(code, signature, inputs, () if trusted else check_modes(code, modes))
        given = Inputs(code, signature, arguments, inputs)
        assumed = _assumed(plan, given) if freeze else set()
        self._weights.relax(freeze, assumed)
        growth = Growth(code, plan, given, gradients is not None and gradients.in_any_mode)
        given.check([position for position in range(len(inputs)) if position not in assumed], plan.written)
        given.require_writable(plan.written)
        if not trusted:
            given.require_distinct()
        steps = Steps(code, plan, given, kernels, sum(x.numel() for x in inputs) >= _LONG_CALL_ELEMENTS)
        steps.pin_inputs()
        is_settled = trusted or (signature.history is not None and not signature.history.is_live)
        recording = None if is_settled else _begin_recording(code, given, gradients)
        with code.when(code.native(torch_private.PROFILING_SYMBOL, mask=BYTE), code.zero, equal=False):
            given.pin()
            code.apply(partial(_open_range, self._range_name))  # the call's end drops it, however that comes

        if self._weights.buffers:
            code.mark("weight checks")
            _find_prepared(code, plan, self._weights, given, steps, assumed)
        if plan.arena_bytes != 0:
            code.mark("allocation")
            needed = code.size(plan.arena_bytes)
            with code.when(code.compute(Op.LEAST, needed, bytecode.ARENA_BYTES), needed, equal=False):
                given.pin()
                code.apply(frames.grow_arena, code.box(bytecode.FRAME), code.box(needed))
        growth.allocate(steps.tensors, steps.addresses)
        steps.write()
        code.mark("result")
        given.count_writes(plan.written)
        outputs = outputs_of(code, plan, steps)
        return_result(code, signature, _recorded(code, recording, outputs) if recording else outputs, arguments)

        self._owner: list[Any] = [code.finish(), no_variant, frames.new, kernels, code.kept]
        self.function = new_function(entry, self._owner)

    @property
    def on_miss(self) -> Callable[..., Any]:
        return self._owner[bytecode.ON_MISS]

    @on_miss.setter
    def on_miss(self, following: Callable[..., Any]) -> None:
        self._owner[bytecode.ON_MISS] = following

    def name_range(self, name: str) -> None:
        """What `torch.profiler` calls a call."""
        self._range_name[0] = name

    def prepare(self, inputs: Sequence[torch.Tensor]) -> None:
        """Prepare the weights now rather than in the first call. `inputs` are as the signature lists them."""
        self._weights.prepare(inputs)

    def admit_only(self, admits: Callable[[Sequence[torch.Tensor]], bool]) -> None:
        """A call whose weights would have to be prepared is a miss, unless `admits` takes them."""
        self._weights.admits = admits

    def refresh(self) -> None:
        """Have the next call prepare the weights anew."""
        self._weights.refresh()

    def profile(self, *args: Any, **kwargs: Any) -> dict[int, float]:
        """Make one call, and give the seconds of each launch by its position in the plan's steps."""
        return {span.step: (span.end - span.begin) / 1e9 for span in self._stamped(args, kwargs)[0]}  # type: ignore[misc]

    def timeline(self, *args: Any, **kwargs: Any) -> list[Span]:
        """Make one call of a timed variant. The phases follow one another, and kernels lie inside "launching"."""
        assert self._marks is not None
        launches, end = self._stamped(args, kwargs)
        starts = [seconds * 10**9 + nanoseconds for *_, (seconds, nanoseconds) in self._marks]
        spans = zip(self._marks, starts, [*starts[1:], end], strict=True)
        return [*(Span(phase, step, begin, end) for (phase, step, _), begin, end in spans), *launches]

    def _stamped(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Span], int]:
        """The launches of one call, and when it ended."""
        if self._stamps is None:  # kept with the program, since a call on another thread may go on writing to it
            self._stamps = array("q", bytes(_TIMESTAMPS.size * self._step_count))
            self._owner.append(self._stamps)
        stamps = self._stamps
        self._owner[bytecode.PROGRAM][bytecode.CLOCK] = stamps.buffer_info()[0]
        try:
            start = time.monotonic_ns()
            _result = self.function(*args, **kwargs)  # freeing it is no part of the call
            finish = time.monotonic_ns()
        finally:
            self._owner[bytecode.PROGRAM][bytecode.CLOCK] = 0
        spans = (
            Span("kernel", at, begin * 10**9 + begin_ns, end * 10**9 + end_ns)
            for at, (begin, begin_ns, end, end_ns) in enumerate(_TIMESTAMPS.iter_unpack(stamps))
        )
        return [span for span in spans if span.begin >= start], finish


def _begin_recording(code: Assembler, given: Inputs, gradients: GradientRecorder | None) -> int:
    """A slot that holds what `begin` has returned, or 0."""
    recording, always = code.owned(), gradients is not None and gradients.in_any_mode
    grad_mode = code.number(1) if always else code.native(torch_private.GRAD_MODE_SYMBOL, mask=BYTE)
    with code.when(grad_mode, code.zero, equal=False):
        wanted = code.constant(True) if gradients and gradients.for_any_input else given.any_requires_grad()
        with code.when(wanted, code.constant(True)):
            if gradients is None:
                code.miss()
            else:
                given.pin()
                begun = code.apply(gradients.begin, *map(code.boxed_size, gradients.symbols), *given.objects)
                with code.when(begun, code.constant(False)):
                    code.miss()
                code.emit(Op.HOLD, recording, begun)
    return recording


def _recorded(code: Assembler, recording: int, outputs: list[int]) -> list[int]:
    slots = [code.compute(Op.ADD, slot, code.zero) for slot in outputs]
    with code.when(recording, code.zero, equal=False):
        finished = code.apply(_finish_recording, recording, *outputs)
        for at, slot in enumerate(slots):
            code.load(finished, tuple.__basicsize__ + 8 * at, into=slot)
    return slots


def _finish_recording(recording: Any, *outputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return recording.finish(*outputs)


def _open_range(name: list[str]) -> object:
    return torch_private.open_profiler_range(name[0])


def no_variant(*args: Any, **kwargs: Any) -> None:
    raise FiresteelError("The call does not match the one that this program was compiled for.")


def _assumed(plan: Plan, given: Inputs) -> set[int]:
    """The held weights that only preparing reads. Once frozen, they are checked only then."""
    read = {buffer.position for buffer in plan.buffers if isinstance(buffer, External)}
    return {position for _, position in plan.weights} - read - given.supplied


def _find_prepared(
    code: Assembler, plan: Plan, weights: Weights, given: Inputs, steps: Steps, assumed: set[int]
) -> None:
    prepared = code.owned()
    impls = [given.slots[position] + bytecode.IMPL for position in weights.positions if position not in assumed]
    code.emit(Op.FIND, prepared, code.address_of(weights.sets), len(impls), *impls)
    with code.when(prepared, code.zero):
        given.pin()
        for position in assumed:
            given.check_tensor(position)
        made = code.apply(weights.prepare_from, *(given.objects[position] for position in weights.positions))
        with code.when(made, code.constant(None)):
            code.miss()
        code.emit(Op.HOLD, prepared, made)
    length = code.compute(Op.MULTIPLY, code.load(prepared, 8 * bytecode.LENGTH_WORD), code.number(8))
    end = code.compute(Op.ADD, code.load(prepared, 8 * bytecode.ITEMS_WORD), length)
    invoked = {source for step in plan.steps if isinstance(step, Invoke) for source in eager.sources_of(step.call)}
    for at, number in enumerate(weights.buffers):
        steps.addresses[number] = code.load(end, 8 * (at - len(weights.buffers)))
        if number in invoked:
            steps.tensors[number] = code.apply(PreparedSet.tensor, prepared, code.constant(at))
