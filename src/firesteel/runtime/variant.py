"""A plan and its code, as a builtin function."""

import struct
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel import eager, torch_private
from firesteel.errors import FiresteelError
from firesteel.ir import machine
from firesteel.ir.image import Image
from firesteel.ir.machine import Op
from firesteel.ir.plan import External, Invoke, Plan
from firesteel.ir.signature import Modes, Signature
from firesteel.runtime.arguments import State, check_modes, check_state, current_modes
from firesteel.runtime.assembler import Assembler
from firesteel.runtime.inputs import Inputs
from firesteel.runtime.loader import load
from firesteel.runtime.memory import Frames
from firesteel.runtime.native import new_function
from firesteel.runtime.results import return_result
from firesteel.runtime.steps import Steps
from firesteel.runtime.weights import PreparedSet, Weights

_LONG_CALL_ELEMENTS = 1 << 18  # with inputs this large, even one thread is worth releasing the GIL for
_TIMESTAMPS = struct.Struct("4q")


class Variant:
    """`function` answers the calls that match the signature, and passes the others to `on_miss`.

    `trusted` says that Dynamo has guarded the call already. `weights` may be made, and prepared, ahead of the images.
    """

    def __init__(
        self,
        plan: Plan,
        signature: Signature,
        images: Sequence[Image],
        entry: Image,
        inputs: Sequence[torch.Tensor],
        state: State,
        *,
        trusted: bool = False,
        freeze: bool = False,
        weights: Weights | None = None,
        modes: Modes | None = None,
    ) -> None:
        modes = modes or current_modes()
        self._weights = weights or Weights(plan)
        self._step_count = len(plan.steps)
        code, kernels = Assembler(), load(images)
        frames = Frames(code.frame)
        given = Inputs(code, signature, inputs)
        check_state(code, state if trusted else [*state, (*torch_private.forward_grad_state()[:2], modes.dual_level)])
        assumed = _assumed(plan, given) if freeze else set()
        self._weights.relax(freeze, assumed)
        given.check([position for position in range(len(inputs)) if position not in assumed], plan.written)
        if not trusted:
            check_modes(code, modes)
            given.require_distinct()
            given.require_no_grad()
        given.require_writable(plan.written)

        steps = Steps(code, plan, given, kernels.addresses, sum(x.numel() for x in inputs) >= _LONG_CALL_ELEMENTS)
        if self._weights.buffers:
            _find_prepared(code, plan, self._weights, given, steps, assumed)
        if plan.arena_bytes != 0:
            needed = code.size(plan.arena_bytes)
            with code.when(code.compute(Op.LEAST, needed, machine.ARENA_BYTES), needed, equal=False):
                code.apply(frames.grow_arena, code.box(machine.FRAME), code.box(needed))
        steps.write()
        given.count_writes(plan.written)
        return_result(code, plan, steps, signature.result)

        self._owner: list[Any] = [code.finish(), _no_variant, frames.new, kernels, code.kept]
        self.function = new_function(entry, self._owner)

    @property
    def on_miss(self) -> Callable[..., Any]:
        return self._owner[machine.ON_MISS]

    @on_miss.setter
    def on_miss(self, following: Callable[..., Any]) -> None:
        self._owner[machine.ON_MISS] = following

    def prepare(self, inputs: Sequence[torch.Tensor]) -> None:
        """Prepare the weights now rather than in the first call. `inputs` are as the signature lists them."""
        self._weights.prepare(inputs)

    def refresh(self) -> None:
        """Have the next call prepare the weights anew."""
        self._weights.refresh()

    def profile(self, *args: Any, **kwargs: Any) -> dict[int, float]:
        """Make one call, and give the seconds of each launch by its position in the plan's steps."""
        stamps = array("q", bytes(_TIMESTAMPS.size * self._step_count))
        self._owner.append(stamps)  # a call on another thread may go on writing to it
        self._owner[machine.PROGRAM][machine.CLOCK] = stamps.buffer_info()[0]
        try:
            self.function(*args, **kwargs)
        finally:
            self._owner[machine.PROGRAM][machine.CLOCK] = 0
        spans = enumerate(_TIMESTAMPS.iter_unpack(stamps))
        return {at: end - begin + (end_ns - begin_ns) / 1e9 for at, (begin, begin_ns, end, end_ns) in spans if end}


def _no_variant(*args: Any, **kwargs: Any) -> None:
    raise FiresteelError("The call does not match the one that this program was compiled for.")


def _assumed(plan: Plan, given: Inputs) -> set[int]:
    """The held weights that only preparing reads. Once frozen, they are checked only then."""
    read = {buffer.position for buffer in plan.buffers if isinstance(buffer, External)}
    return {position for _, position in plan.weights} - read - given.supplied


def _find_prepared(
    code: Assembler, plan: Plan, weights: Weights, given: Inputs, steps: Steps, assumed: set[int]
) -> None:
    found = code.owned()
    impls = [given.found[position] + machine.IMPL for position in weights.positions if position not in assumed]
    code.emit(Op.FIND, found, code.address_of(weights.sets), len(impls), *impls)
    with code.when(found, code.zero):
        for position in assumed:
            given.check_tensor(position)
        made = code.apply(weights.prepare_from, *(given.objects[position] for position in weights.positions))
        code.emit(Op.HOLD, found, made)
    length = code.compute(Op.MULTIPLY, code.load(found, 8 * machine.LENGTH_WORD), code.number(8))
    end = code.compute(Op.ADD, code.load(found, 8 * machine.ITEMS_WORD), length)
    invoked = {source for step in plan.steps if isinstance(step, Invoke) for source in eager.sources_of(step.call)}
    for at, number in enumerate(weights.buffers):
        steps.addresses[number] = code.load(end, 8 * (at - len(weights.buffers)))
        if number in invoked:
            steps.tensors[number] = code.apply(PreparedSet.tensor, found, code.constant(at))
