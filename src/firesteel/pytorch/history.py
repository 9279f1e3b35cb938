"""Autograd's graph: walking it, and standing in for a part of it that a compiled call never built."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import torch

from firesteel.pytorch import torch_private

Node: TypeAlias = Any
_ANCHOR = torch.empty((), device="cpu", requires_grad=True)


def nodes_behind(roots: Iterable[Node]) -> list[Node]:
    """The roots and all that they reach, each after the nodes that it reaches."""
    order: list[Node] = []
    seen: set[Node] = {None}
    pending = [(root, False) for root in roots]
    while pending:
        node, is_done = pending.pop()
        if is_done:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending += [(node, True), *[(earlier, False) for earlier, _ in node.next_functions]]
    return order


def leaves_of(nodes: Iterable[Node]) -> list[torch.Tensor]:
    """The tensors whose `grad` these nodes add to."""
    return [node.variable for node in nodes if type(node) is torch_private.AccumulateGrad]


def give_history(x: torch.Tensor, is_spent: bool) -> None:
    """Have `x` require grad, as in eager, though no gradient can flow from it to any tensor that the caller has."""
    if torch.is_grad_enabled():
        _apply(_ANCHOR, (x, is_spent))
    else:
        with torch.enable_grad():
            _apply(_ANCHOR, (x, is_spent))


class Compiled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, _: torch.Tensor, facts: tuple[torch.Tensor, bool]) -> torch.Tensor:
        value, context.is_spent = facts
        return value

    @staticmethod
    def backward(context: Any, *_: torch.Tensor) -> tuple[None, None]:
        if context.is_spent:
            raise RuntimeError(
                "Trying to backward through the graph a second time: the compiled call has differentiated this result "
                "already, and has freed its graph or updated the weights. Pass retain_graph=True or create_graph=True."
            )
        return None, None


_apply = torch_private.bare_apply(Compiled)
