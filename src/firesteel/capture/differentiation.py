"""A trace that autograd sees, for a program that differentiates: what it may do, and the history of its results."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from firesteel.capture.backward import Backward
from firesteel.capture.bindings import Bindings
from firesteel.capture.escapes import HOOKING
from firesteel.capture.leaves import Leaves
from firesteel.capture.python.calls import Replacement
from firesteel.capture.python.observer import Observer
from firesteel.capture.python.outcome import Effects
from firesteel.capture.rebinding import Rebinding
from firesteel.capture.result import Untraceable
from firesteel.capture.tracer import Traced
from firesteel.ir.signature import History
from firesteel.pytorch import torch_private
from firesteel.pytorch.history import Node, give_history, leaves_of, nodes_behind


def _lstm_in_steps(*args: Any, **kwargs: Any) -> Any:
    """With oneDNN it is one operator, whose gradient needs an opaque workspace."""
    with torch_private.no_onednn():
        return torch.lstm(*args, **kwargs)


class Differentiation:
    def __init__(self, bindings: Bindings, observer: Observer) -> None:
        self.bindings, self.observer, self.tracer = bindings, observer, bindings.tracer
        self.leaves, self.rebinding = Leaves(bindings), Rebinding(bindings)
        self.backward = Backward(observer, self.leaves)
        observer.use_grad, observer.custom_function = self.leaves.use_grad, self._custom_function
        self.tracer.requires_grad, self.tracer.rebind = torch_private.requires_grad, self.rebinding.assign
        self.tracer.of_autograd = {
            **self.leaves.handlers(),
            **self.backward.handlers(),
            **{func: self._on_new_tensor(func) for func in HOOKING},
            torch.lstm: _lstm_in_steps,
        }

    def close(self) -> None:
        vars(self).clear()

    @contextmanager
    def tracing(self) -> Iterator[None]:
        for getter in (torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.is_anomaly_enabled):
            self.observer.settings.model(getter, [])
        obstacles = {
            "in inference mode": torch.is_inference_mode_enabled(),
            "with anomaly detection on": torch.is_anomaly_enabled(),
            "inside a level of forward-mode differentiation": torch_private.in_dual_level(),
            "under the caller's hooks for saved tensors": torch_private.has_saved_tensor_hooks(),
        }
        if obstacle := next((text for text, holds in obstacles.items() if holds), None):
            raise Untraceable(f"the program computes gradients {obstacle}")
        try:
            yield
        finally:
            self.bindings.assembly.restore_versions()

    def _custom_function(self, apply: Any) -> Replacement:
        self.tracer.customised = f"{apply.__self__.__name__}, a custom autograd.Function"
        return None

    def _on_new_tensor(self, func: Any) -> Any:
        def handler(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            if self.leaves.entry_of(x):
                raise Untraceable(f"the program calls {func.__name__} on a tensor that outlives the call")
            self.tracer.customised = func.__name__
            return func(x, *args, **kwargs)

        return handler

    def finish(self, outcome: Effects, results: list[Tensor]) -> History:
        """Add the effects that give `results` eager's flags. It grows if they have gradients of their own."""
        if self.tracer.recorder.devices.gpus:
            raise Untraceable("the program computes gradients on a GPU")
        self.leaves.guard()
        self.leaves.hand_back(outcome)
        self.rebinding.hand_back(outcome, results)
        assembly, seen = self.bindings.assembly, set()
        updates = any(assembly.tensors[at].requires_grad for at in assembly.written())
        spent = self.backward.executed if updates else self.backward.freed
        made: list[Tensor] = []
        for x in results:
            if type(x) is Traced and self.bindings.original(x) is None and id(x) not in seen:
                seen.add(id(x))
                made += [x] * x.requires_grad
                if (x.is_leaf or x.retains_grad) and x.grad is not None:
                    outcome.assign(x, "grad", x.grad)
        kept = {id(x) for x in made if x.is_leaf}
        is_live = is_open = False
        for x in made:
            nodes = nodes_behind([x.grad_fn])
            if x.is_leaf:
                outcome.assign(x, "requires_grad", True)
            elif (is_spent := not spent.isdisjoint(nodes)) or not self._reaches_caller(nodes, kept):
                outcome.call(give_history, x, is_spent)
                is_open |= not is_spent
            else:
                is_live = is_open = True
        if (is_live and updates) or (is_open and self.tracer.customised):
            obstacle = f"uses {self.tracer.customised}" if self.tracer.customised else "updates weights"
            raise Untraceable(f"the program {obstacle}, and leaves a result that can still be differentiated")
        return History(is_live, tuple(sorted(self.leaves.marked)), updates, self.observer.asks_autograd)

    def _reaches_caller(self, nodes: list[Node], kept: set[int]) -> bool:
        """Whether a gradient would arrive at a tensor that the caller has. `kept` has the ids of its new leaves."""
        ends = leaves_of(nodes)
        if any(id(x) in kept for x in ends):
            raise Untraceable("the program returns a new leaf, and a result that can still be differentiated by it")
        return any(self.bindings.original(x) is not None for x in ends)
