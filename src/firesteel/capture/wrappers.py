"""Tensor subclasses that only wrap other tensors, as a quantised weight wraps its codes and scales.

The subclass's own code turns each operator into operators on the inner tensors, and those are traced. As in Dynamo,
that code is taken to depend on its arguments alone, so guards on a wrapper's attributes cover it.
"""

from collections.abc import Callable
from typing import Any

import torch

from firesteel.capture.escapes import Escapes
from firesteel.capture.operators import describe, leaves
from firesteel.capture.python.heap import Heap
from firesteel.capture.tracer import Tracer
from firesteel.pytorch import torch_private
from firesteel.pytorch.torch_private import is_wrapper


class Wrappers:
    def __init__(self, tracer: Tracer, heap: Heap, read_grad_mode: Callable[[], None]) -> None:
        self.tracer, self.heap, self.read_grad_mode = tracer, heap, read_grad_mode

    def function(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """What a wrapper's `__torch_function__` gives, or `NotImplemented` if none takes the call."""
        kinds = [x for x in types if is_wrapper(x) and x.__torch_function__ is not torch_private.skip_torch_function]
        if not kinds or not torch_private.subclasses_see_functions():
            return NotImplemented
        self._guard(args, kwargs)
        with Escapes(self.tracer):
            results = (kind.__torch_function__(func, types, args, kwargs) for kind in kinds)
            return next((x for x in results if x is not NotImplemented), NotImplemented)

    def operator(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """What a wrapper's `__torch_dispatch__` gives."""
        self._guard(args, kwargs)
        operator, kinds = describe(func), list(filter(is_wrapper, types))
        if self.tracer.grad_mode:  # eager would differentiate this operator, and not those that it becomes
            raise self.tracer.refuse(f"{operator.family} is applied to a {kinds[0].__name__} in grad mode")
        if operator.composite and not torch.is_inference_mode_enabled():  # autograd would have opened it
            with self.tracer:  # a function mode would be handed the whole operator again
                return torch_private.open_composite(func, args, kwargs)
        with self.tracer, Escapes(self.tracer):
            for kind in kinds:
                if (result := kind.__torch_dispatch__(func, types, args, kwargs)) is not NotImplemented:
                    return result
        raise self.tracer.refuse(f"a {kinds[0].__name__} does not take {operator.family}")

    def _guard(self, args: Any, kwargs: Any) -> None:
        self.read_grad_mode()
        for x in leaves((args, *kwargs.values())):
            if is_wrapper(type(x)):
                with torch_private.no_torch_function():
                    self.heap.everything([x])
                    if self.tracer.grad_mode and self.heap.requires_grad(x):
                        raise self.tracer.refuse(f"a {type(x).__name__} requires grad")
