"""Operators that a trace replaces by their parts: PyTorch's composite ones, and those over lists of tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

from firesteel.pytorch import fused_optimizers, torch_private

_PARTS: dict[str, Callable[..., Any]] = {
    "aten::_fused_adam_": partial(fused_optimizers.step, partial(fused_optimizers.adam, decoupled=False)),
    "aten::_fused_adamw_": partial(fused_optimizers.step, partial(fused_optimizers.adam, decoupled=True)),
    "aten::_fused_sgd_": partial(fused_optimizers.step, fused_optimizers.sgd),
    "aten::_fused_adagrad_": partial(fused_optimizers.step, fused_optimizers.adagrad),
    "prims::fma": lambda a, b, c: a * b + c,  # Dynamo writes an optimizer's updates with it
}


def parts_of(overload: Any) -> Callable[..., Any] | None:
    """A function that does the operator's work through other operators, or returns `NotImplemented` at once."""
    schema = torch_private.schema_of(overload)
    if torch_private.has_kernel(overload, "CompositeImplicitAutograd"):
        return partial(torch_private.call_kernel, overload, "CompositeImplicitAutograd")
    if any(argument.is_out for argument in schema.arguments):
        return None
    if schema.name.startswith("aten::_foreach_"):  # this kernel is a loop over the lists
        return partial(torch_private.call_kernel, overload, "CompositeExplicitAutograd")
    return _PARTS.get(schema.name)
