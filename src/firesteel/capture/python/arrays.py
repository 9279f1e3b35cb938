"""Tensors that a program makes of NumPy arrays. In eager, a write to either shows in both."""

from collections.abc import Callable
from typing import Any

import numpy
import torch

from firesteel.capture.python.entry import Entry
from firesteel.capture.python.heap import Heap
from firesteel.capture.result import Untraceable
from firesteel.ir import access
from firesteel.pytorch import torch_private


class Arrays:
    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self._shared: list[tuple[Entry, torch.Tensor]] = []
        self._copied: list[tuple[Any, Any, torch.Tensor, Any]] = []  # an array, its bytes, its tensor, and that's value

    def tensor_of(self, array: Any) -> torch.Tensor:
        """An array from outside the call becomes an input, whose contents may change. Any other is a constant."""
        heap, entry = self.heap, self.heap.entries.get(id(array))
        if entry is None or not array.flags.writeable:
            heap.everything([array])
            tensor: Any = _real(numpy.copy(array)).clone()
            self._copied.append((array, access.bytes_of(array), tensor, tensor.handle.cell.value))
            return tensor
        holder = Entry(array, entry.source, entry.name, entry.place, False, entry.rooted)
        seen = heap.observe(holder, None, torch.from_numpy, (entry.source,), _real(array), entry.name, True)
        self._shared.append((entry, seen))
        return seen

    def require_separate(self, is_written: Callable[[torch.Tensor, Any], bool], is_kept: Callable[[Any], bool]) -> None:
        """Refuse writes to memory shared by an array and a tensor: the trace does not mirror them in the other."""
        mixed = any((entry.whole or entry.read) and is_written(tensor, None) for entry, tensor in self._shared)
        for array, contents, tensor, value in self._copied:
            is_seen = is_kept(array) or array.base is not None or id(array) in self.heap.entries
            mixed |= not access.is_same(access.bytes_of(array), contents) or (is_seen and is_written(tensor, value))
        if mixed:
            raise Untraceable("the program writes to memory that it uses both as a NumPy array and as a tensor")


def _real(array: Any) -> torch.Tensor:
    with torch_private.no_torch_function(), torch_private.no_torch_dispatch():
        return torch.from_numpy(array)
