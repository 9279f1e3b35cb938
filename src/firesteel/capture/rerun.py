"""Running a record's steps in eager PyTorch, where autograd sees them."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from firesteel.capture.operators import describe, leaves
from firesteel.capture.record import ADOPT, FUNCTION, GUARD, INPUT, Ref, Step
from firesteel.ir.calls import Named
from firesteel.ir.index import Formula
from firesteel.ir.signature import Same
from firesteel.pytorch import eager, torch_private

# A tensor at one moment: (INPUT, position), (OUTPUT, position), or a step's position and the number of its result.
Point = tuple[str | int, int]
OUTPUT = "output"


def saving_nothing() -> AbstractContextManager[None]:
    """For a graph that is only looked at. The caller's hooks, such as a checkpoint's, must not see its tensors."""
    return saved_tensors_hooks(lambda _: None, lambda x: x)


def copies_for(inputs: Sequence[torch.Tensor], written: Collection[int]) -> list[torch.Tensor]:
    """The inputs, with a copy of each that would be written."""
    with torch_private.above_autograd():
        return [copy_of(x) if at in written else x for at, x in enumerate(inputs)]


def copy_of(x: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():
        return x.clone() if x.requires_grad or torch_private.has_tangent(x) else eager.copy_to(x, x.device)


def random_state(inputs: Sequence[torch.Tensor]) -> dict[torch.Generator, torch.Tensor]:
    gpus = {torch.cuda.default_generators[x.device.index] for x in inputs if x.is_cuda}
    return {generator: generator.get_state() for generator in (torch.default_generator, *gpus)}


class Rerun:
    """`known` has the tensors by their numbers. `grad_mode` is that of the call whose steps these are."""

    def __init__(self, inputs: Sequence[torch.Tensor], sizes: eager.Sizes, grad_mode: bool) -> None:
        self.inputs, self.sizes, self.grad_mode = inputs, sizes, grad_mode
        self.known: dict[int | None, Any] = {}
        self.edges: dict[Point, GradientEdge] = {}  # of the tensors that require grad

    @contextmanager
    def drawing(self, state: dict[torch.Generator, torch.Tensor] | None = None) -> Iterator[None]:
        """Random numbers come from `state`, and the generators are left as they were."""
        before = random_state(self.inputs)
        for generator, words in (state or {}).items():
            generator.set_state(words)
        try:
            yield
        finally:
            for generator, words in before.items():
                generator.set_state(words)

    def run(self, steps: Sequence[Step], wanted: Sequence[int] | None = None) -> None:
        """With `wanted`, the outputs, every other tensor is let go after its last use."""
        steps = [x for x in steps if x.operator != GUARD and (x.grad is not None or x.operator == INPUT)]
        last_use = {} if wanted is None else {ref.number: at for at, x in enumerate(steps) for ref in _refs(x)}
        for at, x in enumerate(self.inputs):
            self._note((INPUT, at), x)
        with torch_private.no_autocast():
            for at, step in enumerate(steps):
                with torch.set_grad_enabled(self.grad_mode == step.grad):
                    self.known.update(zip(step.results, self._perform(step), strict=False))
                for number in step.results:
                    if number is not None:
                        self._note((at, number), self.known.get(number))
                for ref in _refs(step) if wanted is not None else ():
                    if last_use[ref.number] == at and ref.number not in wanted:  # type: ignore[operator]
                        self.known.pop(ref.number, None)
        given = {*map(id, self.inputs)}
        for at, number in enumerate(wanted or ()):
            if id(self.known[number]) not in given:
                self._note((OUTPUT, at), self.known[number])

    def _note(self, point: Point, x: Any) -> None:
        if isinstance(x, torch.Tensor) and x.requires_grad:
            with torch.enable_grad():
                # A view that was made under `no_grad` claims to require grad, and has no edge.
                if x.grad_fn is not None or torch_private.base_of(x) is None:
                    self.edges[point] = get_gradient_edge(x)

    def _perform(self, step: Step) -> list[Any]:
        if step.operator == INPUT:
            return [self.inputs[step.args[0]]]
        if step.operator == ADOPT:
            self.known[step.args[0].number] = self.known[step.args[1].number]
            return []
        args = [self._argument(x) for x in step.args]
        if step.operator == FUNCTION:
            return leaves(args[0].apply(*args[1:]))
        overload = eager.operator_named(step.operator)
        if describe(overload).effect:  # the effect has already happened
            return []
        return leaves(overload(*args, **{name: self._argument(x) for name, x in step.kwargs}))

    def _argument(self, x: Any) -> Any:
        kind = type(x)
        if kind is Ref:
            value = self.known[x.number]
            if isinstance(value, torch.Tensor):
                return value.item() if x.item else value
            return value if x.item else torch.tensor(value, dtype=torch.float64 if type(value) is float else None)
        if kind is tuple:
            return tuple(map(self._argument, x))
        if kind is Formula:
            return eager.size_of(x, self.sizes)
        return eager.to_torch(x) if kind is Named else x.value if kind is Same else x


def _refs(step: Step) -> list[Ref]:
    return [x for x in leaves((step.args, [x for _, x in step.kwargs])) if type(x) is Ref]
