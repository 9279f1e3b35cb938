"""Taking arguments and results apart into containers and leaves, and putting them together."""

from collections.abc import Sequence
from typing import Any

import torch

from firesteel.errors import UnsupportedError
from firesteel.pytorch.torch_private import pytree_node

DEEPEST = 200  # containers inside one another


def parts_of(x: Any) -> tuple[Sequence[Any], Any] | None:
    """The children of a container, and its keys or context."""
    kind = type(x)
    if kind is dict:
        return list(x.values()), tuple(x)
    if kind in (tuple, list, torch.Size) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return x, None
    node = pytree_node(kind)
    return None if node is None else node.flatten_fn(x)


def leaves_of(*values: Any) -> list[Any]:
    leaves, pending = [], [(x, 0) for x in reversed(values)]
    while pending:
        x, depth = pending.pop()
        if (parts := parts_of(x)) is None:
            leaves.append(x)
        elif depth >= DEEPEST:
            raise UnsupportedError(
                f"A value is nested more than {DEEPEST} containers deep, or contains itself. "
                "Pass its tensors in a flat list."
            )
        else:
            pending += [(child, depth + 1) for child in reversed(parts[0])]
    return leaves


def children_of(kind: type, keys: Any, x: Any) -> tuple[Any, ...] | None:
    """The children of `x`, a container of type `kind`. None if its keys or context differ from `keys`."""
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
