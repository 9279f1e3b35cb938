"""The example's values, which eager PyTorch computes when tracing cannot go on without them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from firesteel.capture.application import Application
from firesteel.capture.result import Untraceable
from firesteel.ir.graph import Value
from firesteel.ir.index import Formula
from firesteel.ops.array import Array
from firesteel.pytorch import eager
from firesteel.pytorch.torch_private import plain_eager

_FEW = 32  # known values for each dead one that may linger


def recipes_for(wanted: Iterable[Value], makers: Mapping[Value, Application], known: Any) -> list[Application]:
    """The applications that lead from the values whose numbers are `known` to those `wanted`, in order."""
    needed: set[Application] = set()
    pending = list(wanted)
    while pending:
        value = pending.pop()
        if value.number not in known and (maker := makers[value]) not in needed:
            needed.add(maker)
            pending += [x.value for x in maker.operands]
    return sorted(needed, key=lambda application: (application.last, -application.first))


class _Stream:
    """A default random generator, with its state before tracing and after tracing's own draws."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator, self.seed = generator, generator.initial_seed()
        self.first_state = self.state = generator.get_state()

    def has_moved(self) -> bool:
        return not torch.equal(self.generator.get_state(), self.state)

    def restore(self) -> bool:
        same_seed = self.generator.initial_seed() == self.seed
        if not same_seed or not torch.equal(self.state, self.first_state):
            self.generator.set_state(self.first_state)
        return same_seed


class Examples:
    def __init__(
        self, makers: Mapping[Value, Application], hints: Mapping[Formula, int], is_live: Callable[[int], bool]
    ) -> None:
        self.makers, self.hints, self.is_live = makers, hints, is_live
        self.known: dict[int, torch.Tensor] = {}
        self.lasting: set[int] = set()  # inputs, and results that would not come out the same again
        self._sweep_at = 0  # how many known values make it worth looking for dead ones
        self.device = eager.CPU  # the program's. A known value may be there or on the CPU.
        self.streams: dict[torch.Generator, _Stream] = {}
        self.watch_generators()

    def watch_generators(self) -> None:
        """The GPUs' generators exist only once CUDA is in use, and do not work after a fork."""
        of_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        with plain_eager():
            for generator in (torch.default_generator, *of_gpus):
                if generator not in self.streams:
                    self.streams[generator] = _Stream(generator)

    def give(self, value: Value, tensor: torch.Tensor, lasting: bool) -> None:
        self.known[value.number] = tensor
        if lasting:
            self.lasting.add(value.number)

    def compute(self, values: list[Value]) -> None:
        """Make `values` known. Of the others, only those whose numbers are live stay in memory for long."""
        asked = {value.number for value in values}

        def wanted(number: int) -> bool:
            return number in asked or self.is_live(number)

        calls = [call for x in recipes_for(values, self.makers, self.known) for call in x.recipes()]
        with plain_eager():
            eager.run_recipes(calls, self.known, self.hints, wanted, self.device)
        if len(self.known) >= self._sweep_at:
            for number in [number for number in self.known if number not in self.lasting and not wanted(number)]:
                del self.known[number]
            self._sweep_at = len(self.known) + len(self.known) // _FEW  # so that sweeping stays linear in all

    def tensor(self, x: Array) -> torch.Tensor:
        with plain_eager():
            return eager.view_of(self.known[x.value.number], x.window, self.hints)

    def stored(self, result: Any, dtype: str) -> torch.Tensor:
        """An operator's result as the compiled program holds it."""
        with plain_eager():
            return torch.as_tensor(result, dtype=getattr(torch, dtype)).resolve_conj().resolve_neg()

    def run(self, application: Application) -> tuple[Any, dict[int, torch.Tensor]]:
        """What the operator returns, and the contents afterwards of each value that it writes."""
        known = {x.value.number: self.known[x.value.number] for x in application.operands}
        operator, streams = application.operator, self.streams.values()
        with plain_eager():
            if self.device != eager.CPU:  # move operands first, so that a view result aliases its operand
                homes = dict.fromkeys(application.host_operands, eager.CPU)
                known = {at: eager.moved_to(x, homes.get(at, self.device)) for at, x in known.items()}
            if operator.random and any(stream.has_moved() for stream in streams):
                raise Untraceable("the program sets the state of the random generator")
            may_draw = operator.random or not operator.builtin
            for stream in streams if may_draw else ():
                stream.state = stream.generator.get_state()
            result = eager.run_recipes([application.call()], known, self.hints, device=self.device)
            application.random = operator.random
            for stream in streams if may_draw else ():
                application.random |= stream.has_moved()
                stream.state = stream.generator.get_state()
        return result, known

    def run_across(self, application: Application, devices: Mapping[int, torch.device]) -> None:
        """Give PyTorch each operand on a device of its own, for the error that it may raise."""
        with plain_eager():
            known = {at: eager.copy_to(self.known[at], device) for at, device in devices.items()}
            eager.call_operator(application.call(), known, self.hints)

    def restore_generator(self) -> bool:
        """Undo the draws of tracing, and say whether the program left the seed alone."""
        same_seeds = [stream.restore() for stream in self.streams.values()]
        return all(same_seeds)
