"""Taking arguments and results apart into containers and leaves, and putting them together."""

from collections.abc import Sequence
from typing import Any

import torch

from firesteel.errors import UnsupportedError
from firesteel.torch_private import pytree_node


def parts_of(x: Any) -> tuple[Sequence[Any], Any] | None:
    """The children of a container, and its keys or context."""
    kind = type(x)
    if kind is dict:
        return list(x.values()), tuple(x)
    if kind in (tuple, list, torch.Size) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return x, None
    node = pytree_node(kind)
    return None if node is None else node.flatten_fn(x)


def leaves_of(x: Any) -> list[Any]:
    parts = parts_of(x)
    return [x] if parts is None else [leaf for child in parts[0] for leaf in leaves_of(child)]


def children_of(kind: type, keys: Any, x: Any) -> tuple[Any, ...] | None:
    """Those of a `kind`, unless it has other keys or another context."""
    if kind is list or issubclass(kind, tuple):
        return tuple(x)
    if kind is dict:
        return tuple(x.values()) if tuple(x) == tuple(keys) else None
    children, context = _registered(kind).flatten_fn(x)
    return tuple(children) if context == keys else None


def assembled(kind: Any, keys: Any, children: Sequence[Any]) -> Any:
    if kind is dict:
        return dict(zip(keys, children, strict=True))
    if issubclass(kind, tuple) and hasattr(kind, "_make"):  # a named tuple
        return tuple.__new__(kind, children)
    if kind is list or issubclass(kind, tuple):
        return kind(children)
    return _registered(kind).unflatten_fn(list(children), keys)


def _registered(kind: type) -> Any:
    node = pytree_node(kind)
    if node is None:
        raise UnsupportedError(f"{kind.__qualname__} is not registered as a pytree node. Import its library first.")
    return node
