"""`backward()` and `autograd.grad` inside a trace. PyTorch's engine runs, and the tracer records its operators."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.capture.escapes import Escapes
from firesteel.capture.leaves import Leaves
from firesteel.capture.python.observer import Observer
from firesteel.capture.result import Untraceable
from firesteel.pytorch import torch_private
from firesteel.pytorch.history import Node, leaves_of, nodes_behind


class Backward:
    def __init__(self, observer: Observer, leaves: Leaves) -> None:
        self.observer, self.tracer, self.leaves = observer, observer.tracer, leaves
        self.executed: set[Node] = set()
        self.freed: set[Node] = set()  # which have let go of their saved tensors

    def handlers(self) -> dict[Any, Any]:
        """For `Escapes`."""
        return {
            Tensor.backward: self._of_tensor,
            torch.autograd.backward: self._backward,
            torch.autograd.grad: self._grad,
        }

    def _of_tensor(self, x: Tensor, gradient: Any = None, **options: Any) -> None:
        self._backward((x,), gradient, **options)

    def _backward(
        self, tensors: Any, grad_tensors: Any = None, retain_graph: Any = None, create_graph: bool = False,
        inputs: Any = None,
    ) -> None:  # fmt: skip
        if torch_private.in_transform() or (inputs is not None and not _tensors(inputs)):
            raise RuntimeError("backward() is called inside a transform of torch.func, or with empty inputs")
        outputs, inputs = _tensors(tensors), () if inputs is None else _tensors(inputs)
        self._run(outputs, _seeds(outputs, grad_tensors), retain_graph, create_graph, inputs, True, accumulate=True)

    def _grad(
        self, outputs: Any, inputs: Any, grad_outputs: Any = None, retain_graph: Any = None, create_graph: bool = False,
        only_inputs: bool = True, allow_unused: bool = False, is_grads_batched: bool = False,
        materialize_grads: bool = False,
    ) -> tuple[Any, ...]:  # fmt: skip
        outputs, inputs = _tensors(outputs), _tensors(inputs)
        used: list[bool] = []

        def vjp(given: Any) -> list[Tensor]:
            found = self._run(outputs, _seeds(outputs, given), retain_graph, create_graph, inputs, allow_unused)
            used[:] = [x is not None for x in found]
            return [x for x in found if x is not None]

        grads = iter((torch.vmap(vjp) if is_grads_batched else vjp)(grad_outputs))
        return tuple(
            next(grads) if is_used else torch.zeros_like(x, requires_grad=create_graph) if materialize_grads else None
            for is_used, x in zip(used, inputs, strict=True)
        )

    def _run(
        self, outputs: Sequence[Tensor], seeds: Sequence[Any], retain_graph: bool | None, create_graph: bool,
        inputs: Sequence[Tensor], allow_unused: bool, accumulate: bool = False,
    ) -> Any:  # fmt: skip
        retain_graph = create_graph if retain_graph is None else retain_graph
        with torch_private.no_torch_function():
            nodes, asked = nodes_behind(x.grad_fn for x in outputs), {*map(id, inputs)}
            leaves = leaves_of(nodes) + [x for x in outputs if x.is_leaf and x.requires_grad]
            wanted = {x.grad_fn for x in inputs} | {x for x in nodes if asked.intersection(map(id, leaves_of([x])))}
            executed = _leading_to(wanted - {None}, nodes) if inputs else set(nodes)
            freed = {x for x in executed if not retain_graph and torch_private.saves_tensors(x.__class__)}
            self.leaves.enter_earlier_graph(set(nodes), executed, freed)
            self.leaves.require_own_graph(leaves, inputs)
            for leaf in leaves:
                if not inputs or id(leaf) in asked:
                    self.leaves.receive_gradient(leaf, accumulate)
        self.executed |= executed
        self.freed |= freed
        arguments = tuple(outputs), tuple(seeds), retain_graph, create_graph, tuple(inputs), allow_unused, accumulate
        # Hooks and custom functions are part of the program, so they run in this thread and are followed.
        with torch.autograd.set_multithreading_enabled(False), Escapes(self.tracer):
            self.tracer.resume()
            try:
                return self.observer.follow(torch_private.run_backward, arguments, {})
            finally:
                self.tracer.suspend()


def _tensors(given: Any) -> tuple[Tensor, ...]:
    tensors = (given,) if isinstance(given, Tensor) else tuple(given.values() if type(given) is dict else given)
    if not all(isinstance(x, Tensor) for x in tensors):
        raise Untraceable("the program differentiates something other than tensors, such as a GradientEdge")
    return tensors


def _seeds(outputs: Sequence[Tensor], given: Any) -> list[Any]:
    """The gradient of each output. A wrong one raises, and the call is then run in PyTorch for its own message."""
    seeds: list[Any] = [given] if isinstance(given, Tensor) else list(given or [None] * len(outputs))
    for at, (y, seed) in enumerate(zip(outputs, seeds, strict=True)):
        if seed is not None:
            if seed.shape != y.shape or seed.is_complex() != y.is_complex():
                raise RuntimeError("a gradient does not have the shape or the type of its output")
        elif y.requires_grad:
            if y.numel() != 1 or not y.is_floating_point():
                raise RuntimeError("grad can be implicitly created only for real scalar outputs")
            seeds[at] = torch.ones_like(y)
    return seeds


def _leading_to(wanted: Collection[Node], nodes: Sequence[Node]) -> set[Node]:
    """Those of `nodes`, which has each after all that lie behind it, through which a gradient reaches a wanted one."""
    leading: set[Node] = set()
    for node in nodes:
        if any(earlier in wanted or earlier in leading for earlier, _ in node.next_functions):
            leading.add(node)
    return leading
