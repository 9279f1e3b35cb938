"""Checking thousands of words of memory at once from Python, which a GPU's calls do in place of native code."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch

from firesteel.ir import access
from firesteel.ir.bytecode import TYPE_WORD
from firesteel.runtime.layout import layout

_INLINE_RANK = 5  # the sizes and strides of more axes lie outside the tensor's own memory
_memory = numpy.frombuffer(access.ADDRESS_SPACE, numpy.int64, offset=8)  # NumPy takes address 0 for no memory


def _places(addresses: Any) -> Any:
    return (addresses >> 3) - 1


def all_hold(pairs: Any) -> bool:
    """Whether each address in the flat buffer `pairs` holds the word that follows it."""
    words = numpy.frombuffer(pairs, numpy.int64)
    return bool((_memory[_places(words[::2])] == words[1::2]).all())


class Snapshot:
    """The class, dtype, sizes, strides and place of some tensors. It is about whatever objects now have their ids."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        fields, self._is_whole = layout(), all(x.dim() <= _INLINE_RANK for x in tensors)
        sizes = [fields.impl_sizes + 8 * at for at in range(2 * _INLINE_RANK)]
        others = [fields.impl_rank, fields.impl_offset, fields.impl_dtype, fields.impl_keys]
        # Each level starts with the pointer to the next, which it so proves to be alive.
        offsets = [fields.tensor_impl, 8 * TYPE_WORD], [fields.impl_storage, *sizes, *others]
        objects = numpy.array([id(x) for x in tensors], numpy.int64)
        self._levels = []
        for level in (*offsets, [fields.storage_data, fields.storage_bytes]):
            places = _places(objects[:, None] + level)
            self._levels.append((places, words := _memory[places]))
            objects = words[:, 0]

    def holds(self) -> bool:
        return self._is_whole and all((_memory[places] == words).all() for places, words in self._levels)
