"""The table of rules.

A rule takes an operator's arguments as its schema lists them, trailing defaults left out. Tensors
arrive as `Array`, dtypes as their names, symbolic sizes as `Formula`, lists as tuples, and a
`Scalar` argument as a Python number, a `Formula` or a `Number`. A Python number may also stand in
for a tensor operand of arithmetic. `device`, `layout` and `pin_memory` keywords never arrive:
`builder.on_gpu()` says where eager runs the operator.

It returns arrays with eager's shapes, dtypes and strides. The in-place and `out=` forms of an
operator use the rule of its functional form.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from firesteel.ir.frozen import frozen

aten = torch.ops.aten
F = TypeVar("F", bound=Callable[..., Any])


@frozen
class Rule:
    function: Callable[..., Any]
    is_view: bool


# Keyed by "aten.add" for all overloads, or by "aten.add.Tensor" for one. Names, not operators,
# because looking up hundreds of operators would slow the first compile.
RULES: dict[str, Rule] = {}
COMPLEX_RULES: dict[str, Callable[..., Any]] = {}  # likewise


def _register(names: tuple[str, ...], is_view: bool) -> Callable[[F], F]:
    def register(function: F) -> F:
        for name in names:
            if f"aten.{name}" in RULES:
                raise ValueError(f"aten.{name} has two rules")
            RULES[f"aten.{name}"] = Rule(function, is_view)
        return function

    return register


def rule(*names: str) -> Callable[[F], F]:
    """Register a rule, by "add" for all overloads or "add.Tensor" for one. Its results own their memory."""
    return _register(names, is_view=False)


def view_rule(*names: str) -> Callable[[F], F]:
    """Register a rule whose results share the memory of its first operand. It works for any dtype."""
    return _register(names, is_view=True)


def complex_rule(*names: str) -> Callable[[F], F]:
    """Register what takes the place of an operator's rule where an operand, or the `dtype` keyword, is complex."""

    def register(function: F) -> F:
        COMPLEX_RULES.update((f"aten.{name}", function) for name in names)
        return function

    return register


def find_complex_rule(name: str) -> Callable[..., Any] | None:
    return COMPLEX_RULES.get(name) or COMPLEX_RULES.get(name.rpartition(".")[0])


def find_rule(name: str) -> Rule | None:
    """The rule for an overload such as "aten.add.Tensor"."""
    return RULES.get(name) or RULES.get(name.rpartition(".")[0])
