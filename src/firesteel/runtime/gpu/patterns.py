"""Taking arguments apart, and putting a result together, as a signature's patterns say."""

import struct
from collections.abc import Sequence
from typing import Any

import torch

from firesteel.ir.signature import Container, Number, Pattern, Plain, Size, Tensor
from firesteel.runtime.arguments import registered
from firesteel.runtime.gpu.sizes import Sizes

Leaves = list[tuple[Any, Any]]


def take_apart(pattern: Pattern, value: Any, leaves: Leaves) -> bool:
    """Whether `value` has the pattern's containers. Each leaf is added to `leaves`, after its own pattern."""
    if not isinstance(pattern, Container):
        leaves.append((pattern, value))
        return True
    children = _children(pattern, value) if type(value) is pattern.kind else None
    if children is None or len(children) != len(pattern.children):
        return False
    return all(take_apart(part, child, leaves) for part, child in zip(pattern.children, children, strict=True))


def _children(pattern: Container, value: Any) -> Sequence[Any] | None:
    if pattern.kind is list or issubclass(pattern.kind, tuple):
        return tuple(value)
    if pattern.kind is dict:
        return tuple(value.values()) if tuple(value) == tuple(pattern.keys) else None
    children, context = registered(pattern.kind).flatten_fn(value)
    return tuple(children) if context == pattern.keys else None


def is_same(value: Any, expected: Any) -> bool:
    """As `Plain` defines it."""
    if value is expected or type(value) is not type(expected):
        return value is expected
    if isinstance(value, (float, complex)):
        return struct.pack("2d", value.real, value.imag) == struct.pack("2d", expected.real, expected.imag)
    return bool(value == expected)


def put_together(pattern: Pattern, outputs: Sequence[torch.Tensor], sizes: Sizes) -> Any:
    if isinstance(pattern, Tensor):
        return outputs[pattern.position]
    if isinstance(pattern, Number):
        return outputs[pattern.position].item()
    if isinstance(pattern, Size):
        return sizes.of(pattern.value)
    if isinstance(pattern, Plain):
        return pattern.value
    kind: Any = pattern.kind
    children = [put_together(child, outputs, sizes) for child in pattern.children]
    if kind is dict:
        return dict(zip(pattern.keys, children, strict=True))
    if issubclass(kind, tuple) and hasattr(kind, "_make"):  # a named tuple
        return tuple.__new__(kind, children)
    if kind is list or issubclass(kind, tuple):
        return kind(children)
    return registered(kind).unflatten_fn(children, pattern.keys)
