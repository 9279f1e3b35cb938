"""AOTAutograd's backward has no derivative. A pass that creates a graph runs the forward again in PyTorch instead."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from firesteel.pytorch import torch_private


@dataclass(frozen=True)
class TwiceDifferentiable:
    """`eager` and `compiled` are one function. It writes no argument, draws no number, and returns no alias."""

    eager: Callable[..., Any]
    compiled: Callable[..., Any]
    count_pass: Callable[[], None]

    def __call__(self, *args: Any) -> Any:
        return _Call.apply(self, *args)


def _has_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


class _Call(torch.autograd.Function):
    """It holds the compiled graph out of the engine's sight, so that a pass can go round it."""

    @staticmethod
    def forward(context: Any, function: TwiceDifferentiable, *args: Any) -> tuple[Any, ...]:
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() if _has_gradient(x) else x for x in args]
            outputs = function.compiled(*leaves)
        context.function, context.inner = function, (leaves, outputs)
        context.save_for_backward(*[x if isinstance(x, Tensor) else None for x in args])
        context.set_materialize_grads(False)
        results = tuple([y.detach() if isinstance(y, Tensor) else y for y in outputs])
        pairs = zip(results, outputs, strict=True)
        context.mark_non_differentiable(*[x for x, y in pairs if isinstance(y, Tensor) and not y.requires_grad])
        return results

    @staticmethod
    def backward(context: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        if context.inner is None:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
        (inputs, outputs), creates = context.inner, torch.is_grad_enabled()
        if not (keeps := torch_private.backward_keeps_graph()):
            context.inner = None
        if creates:
            context.function.count_pass()
            # A view has a node of its own, even where one argument was computed from another.
            inputs = [old if x is None else x.view_as(x) for x, old in zip(context.saved_tensors, inputs, strict=True)]
            with torch.autocast("cpu", enabled=False):
                outputs = context.function.eager(*inputs)
        ends, given = [y for y, seed in zip(outputs, seeds, strict=True) if seed is not None], context.needs_input_grad
        if not ends:
            return (None,) * len(given)
        wanted = [x for x, needs in zip(inputs, given[1:], strict=True) if needs]
        present = [x for x in seeds if x is not None]
        grads = iter(torch.autograd.grad(ends, wanted, present, keeps or creates, creates, allow_unused=True))
        return tuple([next(grads) if needs else None for needs in given])


torch_private.hide_from_dynamo(_Call.backward)
