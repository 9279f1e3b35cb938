"""The example's values, which eager PyTorch computes when tracing cannot go on without them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from firesteel import eager
from firesteel.capture.application import Application
from firesteel.capture.result import Untraceable
from firesteel.ir.graph import Value
from firesteel.ir.index import Formula
from firesteel.ops.array import Array
from firesteel.torch_private import plain_eager

_FEW = 32  # known values for each dead one that may linger


def recipes_for(wanted: Iterable[Value], makers: Mapping[Value, Application], known: Any) -> list[Application]:
    """The applications that lead from the values whose numbers are `known` to those `wanted`, in order."""
    found: set[Application] = set()
    pending = list(wanted)
    while pending:
        value = pending.pop()
        if value.number not in known and (maker := makers[value]) not in found:
            found.add(maker)
            pending += [x.value for x in maker.operands]
    return sorted(found, key=lambda application: (application.last, -application.first))


class _Wanted:
    """The numbers that are asked for or live, without listing the live ones."""

    def __init__(self, values: Iterable[Value], is_live: Callable[[int], bool]) -> None:
        self.asked, self.is_live = {value.number for value in values}, is_live

    def __contains__(self, number: Any) -> bool:
        return number in self.asked or self.is_live(number)


class Examples:
    def __init__(self, makers: Mapping[Value, Application], hints: Mapping[Formula, int]) -> None:
        self.makers, self.hints = makers, hints
        self.known: dict[int, torch.Tensor] = {}
        self.lasting: set[int] = set()  # inputs, and results that would not come out the same again
        self._sweep_at = 0  # how many known values make it worth looking for dead ones
        self.seed = torch.initial_seed()
        self.first_state = self.state = torch.get_rng_state()

    def give(self, value: Value, tensor: torch.Tensor, lasting: bool) -> None:
        self.known[value.number] = tensor
        if lasting:
            self.lasting.add(value.number)

    def compute(self, values: list[Value], is_live: Callable[[int], bool]) -> None:
        """Make `values` known. Of the others, only those whose numbers are live stay in memory for long."""
        wanted = _Wanted(values, is_live)
        calls = [call for x in recipes_for(values, self.makers, self.known) for call in x.recipes()]
        with plain_eager():
            eager.run_recipes(calls, self.known, self.hints, wanted)
        if len(self.known) >= self._sweep_at:
            for number in [number for number in self.known if number not in self.lasting and number not in wanted]:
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
        with plain_eager():
            before = torch.get_rng_state()
            if application.operator.random and not torch.equal(before, self.state):
                raise Untraceable("the program sets the state of the random generator")
            result = eager.run_recipes([application.call()], known, self.hints)
            if application.operator.random or not application.operator.builtin:
                self.state = torch.get_rng_state()
                application.random = application.operator.random or not torch.equal(before, self.state)
        return result, known

    def restore_generator(self) -> bool:
        """Undo the draws of tracing, and say whether the program left the seed alone."""
        same_seed = torch.initial_seed() == self.seed
        if not same_seed or not torch.equal(self.state, self.first_state):
            torch.set_rng_state(self.first_state)
        return same_seed
