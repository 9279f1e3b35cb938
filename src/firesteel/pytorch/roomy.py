"""Tensors with spare room along one axis, so that a compiled call can append to them without a copy.

Their strides are not eager's, so they have a class of their own, and become what eager would have made as soon as
anything but a compiled call uses them. Hence nothing ever views their memory, or writes to the filled part of it.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import ref

import torch

from firesteel.pytorch import torch_private
from firesteel.pytorch.containers import leaves_of

# The attribute of a `Roomy` that holds a tuple: a tensor with eager's layout and no contents; a tuple of the axis, the
# capacity along it and the inference mode; where along the axis it starts in its base, or None if it is no view; and
# the `Maker` that it is from.
RECORD = "_firesteel_room"
_CALLS_THAT_PAY, _LONGEST_PAUSE = 3, 255

# These tell nothing about strides, and keep no view.
_BLIND = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad")]
    + [getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "__len__", "index_select")]
)


class Roomy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_blind = func in _BLIND and len(types) == 1 and not kwargs
        if not is_blind and sum(map(settle, leaves_of(*args, *kwargs.values()))):
            return func(*args, **kwargs)
        with torch_private.no_torch_function():
            return func(*args, **kwargs)


class _ThreadState(threading.local):
    made: "dict[int, ref[Any]] | None" = None  # by id, so that a new tensor tends to replace a dead one


_this_thread = _ThreadState()


@contextmanager
def allowed() -> Iterator[None]:
    """This thread's calls may make roomy tensors. None outlives the outermost block."""
    if _this_thread.made is not None:
        yield
        return
    _this_thread.made = {}
    try:
        yield
    finally:
        try:
            settle_all()
        finally:
            _this_thread.made = None


def is_allowed() -> bool:
    return _this_thread.made is not None


class Maker:
    """Decides whether a variant's calls leave room. Settling is a second copy, so it pauses where that comes soon."""

    __slots__ = ("_calls", "_pause", "_waiting")

    def __init__(self) -> None:
        self._calls = self._pause = self._waiting = 0

    def begin(self) -> "dict[int, ref[Any]] | None":
        """Where this call notes each roomy tensor that it makes. None if it must make none."""
        if self._waiting > 0:
            self._waiting -= 1
            return None
        self._calls += _this_thread.made is not None
        return _this_thread.made

    def note_settled(self) -> None:
        if self._calls:
            self._pause = 0 if self._calls >= _CALLS_THAT_PAY else min(2 * self._pause + 1, _LONGEST_PAUSE)
            self._calls, self._waiting = 0, self._pause


def settle_all() -> bool:
    """Whether this thread had any."""
    made, found = _this_thread.made, False
    while made:
        found |= settle(made.popitem()[1]())
    return found


def settle(x: Any) -> bool:
    """If `x` is roomy, give it memory of its own in eager's layout, and return True."""
    if type(x) is not Roomy or (record := vars(x).get(RECORD)) is None:
        return False
    _, (axis, _, inference), start, maker = record
    maker.note_settled()
    with torch_private.above_autograd(), torch.inference_mode(inference), torch.no_grad():
        filled = x.detach()  # another thread may be settling it too
        shape, strides = list(filled.shape), filled.stride()
        shape[axis] += start or 0
        whole = torch_private.reinterpret(filled, shape, strides, -(start or 0) * strides[axis])
        base = whole.clone(memory_format=torch.contiguous_format)
        plain = base if start is None else base.narrow(axis, start, filled.shape[axis])
        if type(x) is Roomy:
            # The class promises room, so it goes first.
            x.__class__ = torch.Tensor  # type: ignore[assignment]
            x.data = plain
    vars(x).pop(RECORD, None)
    return True


def moved(
    old: torch.Tensor, shape: Sequence[int], strides: Sequence[int], axis: int, capacity: int, start: int | None
) -> torch.Tensor:
    """A plain tensor of `shape` in new memory, which begins with `old`. With a `start`, its part from there on."""
    with torch_private.no_torch_function():
        memory = torch_private.empty_strided_cpu((*shape[:axis], capacity, *shape[axis + 1 :]), strides, old.dtype)
        with torch_private.below_autograd():
            torch_private.reinterpret(memory, old.shape, strides, 0).copy_(old)
        if capacity == shape[axis]:
            return memory if start is None else memory.narrow(axis, start, capacity - start)
        memory.untyped_storage()  # its Python object then counts among the storage's users from the start
        kept = (*shape[:axis], shape[axis] - (start or 0), *shape[axis + 1 :])
        return torch_private.reinterpret(memory, kept, strides, (start or 0) * strides[axis])
