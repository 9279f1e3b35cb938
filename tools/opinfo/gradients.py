"""An entry's derivatives, as a function that calls only ATen operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

Tensors = list[torch.Tensor]


def recorded_derivatives(function: Callable[[Tensors], Any], tensors: Tensors, order: int) -> tuple[Any, Tensors]:
    """What eager runs for `function` and then `order` backward passes, and the tensors to call that with.

    Each pass differentiates the results of the last, along random directions, by the tensors that require grad.
    """
    varied = [at for at, x in enumerate(tensors) if x.requires_grad]
    directions: Tensors = []

    def derivatives(tensors: Tensors, direction_for: Callable[[torch.Tensor], torch.Tensor]) -> Tensors:
        tensors = [x.detach().requires_grad_(at in varied) for at, x in enumerate(tensors)]
        sources, results = [tensors[at] for at in varied], tree_leaves(function(tensors))
        for left in reversed(range(order)):
            results = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
            # The directions vary too, or a linear function would have no second pass.
            along = [direction_for(y).detach().requires_grad_(left > 0) for y in results]
            results = list(torch.autograd.grad(results, sources, along, create_graph=left > 0, allow_unused=True))
            sources += along
        return [y.clone() for y in results if y is not None]  # a clone gives memory to autograd's symbolic zeros

    def drawn(y: torch.Tensor) -> torch.Tensor:
        directions.append(torch.randn(y.shape, dtype=y.dtype))
        return directions[-1]

    def whole(*arguments: torch.Tensor) -> Tensors:
        given = iter(arguments[len(tensors) :])
        return derivatives(list(arguments[: len(tensors)]), lambda _: next(given))

    with torch.enable_grad():
        derivatives([x.clone() for x in tensors], drawn)
        arguments = [x.detach() for x in (*tensors, *directions)]
        module = make_fx(whole, _error_on_data_dependent_ops=False)(*map(torch.clone, arguments))
    module.graph.eliminate_dead_code()  # arithmetic on symbolic zeros works out its shapes on the meta device
    module.recompile()
    return module.forward, arguments
