"""A trip wire on a storage, which tells whether anyone has asked for a pointer that can write to it.

PyTorch calls a storage's materializer, and clears it, before it hands out such a pointer. The wire is a materializer
that does nothing. Real copy-on-write state would trip too, but then `resize_` and the next write raise an error, and
so does a trip inside a parallel loop.
"""

import ctypes
import sys
from functools import cache
from typing import NamedTuple

import torch

from firesteel.pytorch import torch_private
from firesteel.runtime.layout import layout, word_at

# Any harmless C function would do. This one outlives the interpreter.
ARMED = (ctypes.cast(ctypes.CDLL(None).labs, ctypes.c_void_p).value or 0) if sys.platform == "linux" else 0
_STORAGE_BYTES = 80  # how far to look


class Fields(NamedTuple):
    """Offsets in a storage, in bytes."""

    materializer: int
    flag: int  # PyTorch looks for a materializer only if this byte is set


@cache
def fields() -> Fields | None:
    """None if this PyTorch has no materializers that act as expected."""
    with torch_private.no_torch_function(), torch_private.no_torch_dispatch(), torch.inference_mode(False):
        offsets = _probe()
        return offsets if offsets and _verify(offsets) else None


def materializer_offset() -> int:
    """For native code, which trips a wire by clearing this word if it is `ARMED`. No storage's data is at `ARMED`."""
    return offsets.materializer if (offsets := fields()) else layout().storage_data


def _probe() -> Fields | None:
    x, start = torch_private.empty_strided_cpu((4,), (1,), torch.float32), layout().storage_bytes + 8
    storage = torch_private.impl_address(x.untyped_storage())
    before = ctypes.string_at(storage, _STORAGE_BYTES)
    torch_private.copy_on_write(x)
    after = ctypes.string_at(storage, _STORAGE_BYTES)
    flags = [at for at in range(start, start + 8) if (before[at], after[at]) == (0, 1)]
    words = [at for at in range(start + 8, _STORAGE_BYTES, 8) if not any(before[at : at + 8]) and word_at(storage + at)]
    return Fields(words[0], flags[0]) if len(words) == len(flags) == 1 else None


def _verify(offsets: Fields) -> bool:
    x = torch_private.empty_strided_cpu((9,), (1,), torch.int16).zero_()
    storage = torch_private.impl_address(x.untyped_storage())
    _set(offsets, storage, ARMED)
    x.clone()
    survives_reading = word_at(storage + offsets.materializer) == ARMED
    x.data[3:5].zero_()
    return survives_reading and not word_at(storage + offsets.materializer)


def _set(offsets: Fields, storage: int, materializer: int) -> None:
    ctypes.c_int64.from_address(storage + offsets.materializer).value = materializer
    ctypes.c_bool.from_address(storage + offsets.flag).value = True


def is_armed(storage: int) -> bool:
    return word_at(storage + materializer_offset()) == ARMED


def arm(storage: int) -> bool:
    """Whether that was possible. A storage has room for one materializer."""
    if (offsets := fields()) is None or word_at(storage + offsets.materializer) not in (0, ARMED):
        return False
    torch_private.materialize_before_lazy_clones()
    _set(offsets, storage, ARMED)
    return True


def trip(storage: int) -> None:
    if is_armed(storage):
        ctypes.c_int64.from_address(storage + materializer_offset()).value = 0
