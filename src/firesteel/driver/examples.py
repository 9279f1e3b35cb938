"""The example calls of the option `calibration`, checked and copied."""

import copy
from collections.abc import Hashable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch

from firesteel.pytorch.containers import assembled, parts_of


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def copied(self) -> "Example":
        """A program may write to its arguments, and a generator may reuse what it yields."""
        return Example(_copied(self.args), _copied(self.kwargs))

    def form(self) -> Hashable:
        return tuple(self.kwargs), tuple((x.shape, x.dtype) for x in tensors_in(self))

    def __str__(self) -> str:
        return ", ".join([*map(_described, self.args), *(f"{name}={_described(x)}" for name, x in self.kwargs.items())])


def examples_from(calls: Any) -> tuple[Example, ...]:
    if isinstance(calls, torch.Tensor | Mapping | str) or not (
        isinstance(calls, Iterable) or hasattr(calls, "__getitem__")
    ):
        raise TypeError(f"calibration must be an iterable of example calls, such as [x], not a {type(calls).__name__}.")
    with torch.random.fork_rng(devices=()):  # a DataLoader draws a seed
        examples = tuple(_example(call, at).copied() for at, call in enumerate(calls))
    if not examples:
        raise ValueError("calibration is empty. Give at least one example call, or leave the option out.")
    for at, example in enumerate(examples):
        if not all(x.isfinite().all() for x in tensors_in(example)):
            raise ValueError(f"Calibration example {at} holds NaN or infinity. Leave it out, or make it finite.")
    return examples


def _example(call: Any, at: int) -> Example:
    if isinstance(call, Example):
        return call
    if isinstance(call, Mapping):
        return Example((), dict(call))
    if isinstance(call, torch.Tensor | tuple | list):
        return Example((call,) if isinstance(call, torch.Tensor) else tuple(call), {})
    raise TypeError(
        f"Calibration example {at} is a {type(call).__name__}. "
        "It must be a tensor, a tuple of arguments or a mapping of keyword arguments."
    )


def tensors_in(x: Any) -> Iterator[torch.Tensor]:
    if isinstance(x, torch.Tensor):
        yield x
    for part in x.values() if isinstance(x, Mapping) else (parts_of(x) or [()])[0]:
        yield from tensors_in(part)


def _copied(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return x.detach().clone()
    if parts := parts_of(x):
        return assembled(type(x), parts[1], [*map(_copied, parts[0])])
    if isinstance(x, MutableMapping):
        (made := copy.copy(x)).update({key: _copied(part) for key, part in x.items()})
        return made
    return x if callable(x) else copy.deepcopy(x)


def _described(x: Any) -> str:
    return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" if isinstance(x, torch.Tensor) else type(x).__name__
