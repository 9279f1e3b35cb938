"""What a trace that runs below autograd must know of it."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import torch

from firesteel.capture.bindings import Bindings
from firesteel.capture.functions import reads_state
from firesteel.capture.handles import Held, recorded
from firesteel.capture.operators import leaves, map_leaves
from firesteel.capture.python import values
from firesteel.capture.python.calls import Replacement
from firesteel.capture.python.entry import Field
from firesteel.capture.python.observer import Observer
from firesteel.capture.record import FUNCTION, Step
from firesteel.capture.rerun import Rerun, copies_for, saving_nothing
from firesteel.capture.symbols import node_of
from firesteel.capture.tracer import Traced
from firesteel.ir.signature import Same
from firesteel.pytorch import torch_private


class Autograd:
    def __init__(self, bindings: Bindings, observer: Observer) -> None:
        self.bindings, self.observer, self.tracer = bindings, observer, bindings.tracer
        self.assembly, self.recorder = bindings.assembly, bindings.assembly.recorder
        self.tracer.requires_grad, observer.custom_function = self.requires_grad, self.custom_function

    def close(self) -> None:
        vars(self).clear()

    def tracing(self) -> AbstractContextManager[Any]:
        return torch_private.below_autograd()

    def _may_record(self) -> bool:
        """Whether eager would have recorded a gradient so far. The variant is bound to the grad mode."""
        self.observer.settings.read_grad_mode()
        return self.tracer.grad_mode or any(step.grad is False for step in self.recorder.steps)

    def requires_grad(self, x: Traced) -> bool:
        return self.observer.paused(self._requires_grad)(x)

    def _requires_grad(self, x: Traced) -> bool:
        heap = self.bindings.heap
        with torch_private.no_torch_function():
            if (original := self.bindings.original(x)) is not None:
                return original.requires_grad
            if not self._may_record() or self.recorder.grad is None:
                return False
            for tensor in self.assembly.tensors:
                if entry := heap.entries.get(id(tensor)):
                    heap.field(entry, Field("requires_grad"), replaceable=False)
            return self._is_recording() and self._rerun().known[x.handle.number].requires_grad

    def _is_recording(self) -> bool:
        return any(x.requires_grad for x in self.assembly.tensors)

    def _rerun(self) -> Rerun:
        """The steps so far, in eager PyTorch."""
        inputs = copies_for(self.assembly.tensors, self.assembly.written())
        rerun = Rerun(inputs, self.recorder.builder.hints, self.tracer.grad_mode)
        with torch_private.above_autograd(), rerun.drawing(), saving_nothing():
            rerun.run(self.recorder.steps)
        return rerun

    def finish(self, *_: Any) -> None:
        """Writing to a caller's tensor may have to change its history too, which only autograd can tell."""
        written = self.assembly.written()
        if written and self.tracer.grad_mode and self.observer.has_followed and self._is_recording():
            overlaps = any(self.assembly.specs[at].anchor for at in written)
            if overlaps or any(self._rerun().inputs[at].requires_grad for at in written):
                self.tracer.require_autograd()

    def custom_function(self, apply: Any) -> Replacement:
        return functools.partial(self._apply, apply)

    def _apply(self, apply: Any, *args: Any, **kwargs: Any) -> Any:
        """Trace a custom function's forward like any other code. For gradients, the function is applied again."""
        recorder, heap = self.recorder, self.bindings.heap
        if recorder.grad is None:
            return self.observer.follow(apply, args, kwargs)
        if any(callable(x) and not values.is_value(x) for x in args) and self.observer.paused(self._may_record)():
            self.tracer.require_autograd()  # `_record` would too, but after a checkpoint has warned of no gradients
        grad, recorder.grad = torch.is_grad_enabled() == self.tracer.grad_mode, None
        writes = self.observer.paused(heap.count_writes)()
        try:
            with torch.no_grad():
                result = self.observer.follow(apply, args, kwargs)
        finally:
            recorder.grad = grad
        self.observer.paused(self._record)(apply.__self__, args, kwargs, result, writes)
        return result

    def _record(self, function: Any, args: Any, kwargs: Any, result: Any, writes: int) -> None:
        def argument(x: Any) -> Any:
            if isinstance(x, torch.Tensor):
                return recorded(self.bindings.handle(x))
            if node := node_of(x):
                return recorded(value) if type(value := node.argument(may_vary=True)) is Held else value
            # Another object may change, or lead to weights as a checkpointed layer does.
            if not (values.is_value(x) or values.is_value_tuple(x)):
                unknown.append(x)
            return Same(x)

        unknown: list[Any] = []
        given = map_leaves(argument, args)
        has_state = writes != self.bindings.heap.count_writes() or reads_state(function)
        if unknown or kwargs or has_state or any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
            if self._may_record():  # applying it again may not give the same
                self.tracer.require_autograd()
            return
        parts = [self.bindings.handle(x).number if isinstance(x, torch.Tensor) else None for x in leaves(result)]
        step = Step(FUNCTION, (Same(function), *given), (), tuple(parts), None, self.recorder.place, self.recorder.grad)
        self.recorder.steps.append(step)
