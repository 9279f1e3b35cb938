"""Gradients of a compiled call. The kernels give the values, and nothing more is done unless someone asks for more.

`backward()` then runs the call's operators again in eager PyTorch, as activation checkpointing does.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from firesteel import torch_private
from firesteel.capture.record import Record
from firesteel.capture.rerun import Rerun, copies_for, copy_of, random_state
from firesteel.eager import operator_named


class Gradients:
    """`grad_mode` is that of the trace. `counts` is told of each pass that PyTorch makes."""

    def __init__(
        self, record: Record, written: Collection[int], grad_mode: bool, dual: bool, counts: Counter[str]
    ) -> None:
        self._record, self._written, self._dual, self._counts = record, written, dual, counts
        self.symbols = [symbol for symbol, _ in record.hints]
        # The program may turn grad mode on by itself, and tangents take no notice of it.
        self.in_any_mode = dual or (not grad_mode and any(step.grad is False for step in record.steps))
        self.for_any_input = dual
        self._known: dict[tuple[bool, ...], list[bool] | None] = {}
        self._draws: bool | None = None

    def begin(self, *operands: Any) -> "_Call | bool":
        """Before the kernels, with the symbols' values and the inputs. False if they must not run."""
        sizes, inputs = dict(zip(self.symbols, operands, strict=False)), operands[len(self.symbols) :]
        if self._draws is None:
            self._draws = draws(self._record)
        state = random_state(inputs) if self._draws else None
        # Unlike eager, this needs all that the call has read, and the caller may well reuse an input's memory.
        kept = [
            x if x.requires_grad or (spec.weight and at not in self._written) else copy_of(x)
            for at, (x, spec) in enumerate(zip(inputs, self._record.inputs, strict=True))
        ]
        call = _Call(self, inputs, kept, sizes, torch.is_grad_enabled(), state)
        key = (call.grad_mode, *[x.requires_grad for x in inputs])
        if self._dual or key not in self._known:
            rerun = call.rerun(kept)
            outputs = [rerun.known[number] for number in self._record.outputs]
            if any(_has_derivative(rerun.inputs[at]) for at in self._written):
                return False
            if self._dual:
                self._counts["eager_gradients"] += 1
                return call._replace(outputs=outputs)
            self._known[key] = [getattr(y, "requires_grad", False) for y in outputs]
        return call._replace(differentiable=self._known[key])


def draws(record: Record) -> bool:
    """Whether it may use a random generator."""
    calls = {step.operator for step in record.steps if step.layouts is not None}
    seeded = torch.Tag.nondeterministic_seeded
    return any(not name.startswith("aten.") or seeded in operator_named(name).tags for name in calls)


def _has_derivative(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (x.requires_grad or torch_private.has_tangent(x))


class _Call(NamedTuple):
    owner: Gradients
    inputs: Sequence[torch.Tensor]
    kept: Sequence[torch.Tensor]  # the inputs as they were
    sizes: Any
    grad_mode: bool
    random_state: Any
    differentiable: Any = None  # for each output
    outputs: Any = None  # eager's own, which have tangents

    def rerun(self, inputs: Sequence[torch.Tensor]) -> Rerun:
        record = self.owner._record
        rerun = Rerun(copies_for(inputs, self.owner._written), self.sizes, self.grad_mode)
        with rerun.drawing(self.random_state), torch.inference_mode(False):
            rerun.run(record.steps, record.outputs)
        return rerun

    def finish(self, *outputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """After the kernels: the outputs, with their history."""
        if self.outputs is not None:
            return tuple([y if _has_derivative(y) else x for x, y in zip(outputs, self.outputs, strict=True)])
        given = {*map(id, self.inputs)}
        chosen = [at for at, x in enumerate(outputs) if self.differentiable[at] and id(x) not in given]
        if not chosen:
            return outputs
        positions = [at for at, x in enumerate(self.kept) if x.requires_grad]
        # One that shares its memory stays a view, so that PyTorch refuses to change it in place.
        owners = Counter(torch_private.impl_address(x.untyped_storage()) for x in outputs)
        alone = [owners[torch_private.impl_address(x.untyped_storage())] == 1 for x in outputs]
        values = [outputs[at].detach() if alone[at] else outputs[at].view_as(outputs[at]) for at in chosen]
        with torch.enable_grad():
            call = self._replace(inputs=())
            attached = _Compiled.apply((call, positions, chosen, values), *[self.kept[at] for at in positions])
        results = list(outputs)
        for at, y in zip(chosen, attached, strict=True):
            results[at] = y
        return tuple(results)


def _versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [0 if x.is_inference() else torch_private.version_of(x) for x in tensors]


class _Compiled(torch.autograd.Function):
    """It keeps its inputs itself, since eager's graph may have parts that can each have a `backward()` of their own."""

    @staticmethod
    def forward(context: Any, facts: Any, *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.call, context.positions, context.chosen, values = facts
        context.versions = _versions(context.call.kept)
        context.set_materialize_grads(False)
        return tuple(values)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call, higher = context.call, torch.is_grad_enabled()
        if _versions(call.kept) != context.versions:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                "a compiled call needs its weights, and its arguments that require grad, as they were."
            )
        call.owner._counts["eager_gradients"] += 1
        inputs = list(call.kept)
        with torch.enable_grad():
            for at in context.positions:  # the gradient is caught here, before the tensor's own hooks
                inputs[at] = inputs[at].view_as(inputs[at])
        known, numbers = call.rerun(inputs).known, call.owner._record.outputs
        pairs = [(known[numbers[at]], x) for at, x in zip(context.chosen, gradients, strict=True) if x is not None]
        outputs, seeds = [y for y, _ in pairs], [seed for _, seed in pairs]
        leaves = [inputs[at] for at in context.positions]
        if not pairs:
            return (None,) * (1 + len(leaves))
        return None, *torch.autograd.grad(outputs, leaves, seeds, allow_unused=True, create_graph=higher)
