"""Taking arguments and results apart into containers and leaves."""

import enum
import numbers
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.ir.signature import Container, Pattern
from firesteel.torch_private import pytree_node

# Values that cannot change, and functions and modules, which stand for themselves.
_PLAIN = (
    *(type(None), numbers.Number, str, bytes, range, slice, frozenset, enum.Enum, type, types.EllipsisType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
    *(types.FunctionType, types.BuiltinFunctionType, torch.nn.Module),
)


def is_plain(x: Any) -> bool:
    return isinstance(x, _PLAIN)


def _parts(x: Any) -> tuple[Sequence[Any], Any] | None:
    """The children of a container, and its keys or context."""
    kind = type(x)
    if kind is dict:
        return list(x.values()), tuple(x)
    if kind in (tuple, list, torch.Size) or (isinstance(x, tuple) and hasattr(kind, "_fields")):
        return x, None
    node = pytree_node(kind)
    return None if node is None else node.flatten_fn(x)


def pattern_of(x: Any, leaf: Callable[[Any], Pattern]) -> Pattern:
    parts = _parts(x)
    if parts is None:
        return leaf(x)
    return Container(type(x), tuple([pattern_of(child, leaf) for child in parts[0]]), parts[1])


def leaves_of(x: Any) -> list[Any]:
    parts = _parts(x)
    return [x] if parts is None else [leaf for child in parts[0] for leaf in leaves_of(child)]


def rebuilt(pattern: Pattern, leaf: Callable[[Pattern], Any]) -> Any:
    if not isinstance(pattern, Container):
        return leaf(pattern)
    kind: Any = pattern.kind
    children = [rebuilt(child, leaf) for child in pattern.children]
    if kind is dict:
        return dict(zip(pattern.keys, children, strict=True))
    if kind in (tuple, list, torch.Size):
        return kind(children)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return kind(*children)
    return pytree_node(kind).unflatten_fn(children, pattern.keys)


def outline(x: Any) -> list[Any]:
    """The containers and leaves of `x` by identity, to see whether a program has changed them."""
    parts = _parts(x)
    if parts is None:
        return [id(x)]
    return [type(x), parts[1], [outline(child) for child in parts[0]]]
