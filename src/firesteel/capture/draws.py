"""Rewinding the random generator, as activation checkpointing does to compute the same dropout mask again.

A compiled call draws each number once. Where the program would draw it again, it gets a copy.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from firesteel.capture.handles import Handle
from firesteel.capture.operators import Operator, describe, leaves, map_leaves
from firesteel.capture.recorder import Recorder
from firesteel.capture.result import Untraceable
from firesteel.pytorch import torch_private

aten = torch.ops.aten


class _Draw(NamedTuple):
    call: Any  # the operator and its arguments, with a layout for each tensor
    result: Any


class Draws:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._log: list[_Draw] = []  # since a state was first taken
        self._position = 0
        self.states: dict[int, tuple[torch.Tensor, int]] = {}  # by id: a state, and its position in the log

    @property
    def is_rewound(self) -> bool:
        return self._position < len(self._log)

    def get_state(self, generator: torch.Generator) -> torch.Tensor:
        state = generator.get_state()
        if generator is torch.default_generator:
            self.states[id(state)] = state, self._position
        return state

    def set_state(self, generator: torch.Generator, state: torch.Tensor) -> torch.Generator:
        if generator is not torch.default_generator or id(state) not in self.states:
            raise Untraceable("the program seeds the random generator, or reads or sets its state")
        _, self._position = self.states[id(state)]
        return generator

    def apply(self, operator: Operator, args: Any, kwargs: dict[str, Any], draw: Callable[[], Any]) -> Any:
        """The result of a random operator, as handles."""
        call = operator, map_leaves(_described, (args, *kwargs.items()))
        if not self.is_rewound:
            result = draw()
            self._log.append(_Draw(call, map_leaves(self._copy, result)))
        else:
            earlier = self._log[self._position]
            # Only a recomputation is known to give the operator the same tensors as before.
            reads = [x for x in leaves((args[bool(operator.writes) :], *kwargs.values())) if type(x) is Handle]
            if (
                earlier.call != call
                or operator.writes not in ((), ("self",))
                or (reads and torch_private.backward_number() < 0)
            ):
                raise Untraceable("the program rewinds the random generator, and then draws something else")
            if operator.writes:
                result = self._recorder.apply(describe(aten.copy_.default), (args[0], earlier.result), {})
            else:
                result = map_leaves(self._copy, earlier.result)
        self._position += 1
        return result

    def _copy(self, x: Any) -> Any:
        return self._recorder.apply(describe(aten.clone.default), (x,), {}) if type(x) is Handle else x


def _described(x: Any) -> Any:
    return (x.view.dtype, x.view.shape, x.view.strides) if type(x) is Handle else x
