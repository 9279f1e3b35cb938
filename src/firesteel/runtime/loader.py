"""Puts images into executable memory."""

import ctypes
import mmap
import os
import struct
from collections.abc import Mapping, Sequence
from functools import cache
from types import MappingProxyType

from firesteel.errors import BuildError
from firesteel.ir.image import Image

_ALIGNMENT = 64
_LIBRARIES = (None, "libm.so.6", "libgcc_s.so.1")  # None: what the process has loaded globally


class LoadedCode:
    """Each image's function is at one of `offsets` from `base`. The code is unmapped when this object is dropped."""

    __slots__ = ("__weakref__", "_memory", "addresses", "base", "offsets")

    def __init__(self, memory: mmap.mmap | None, offsets: tuple[int, ...]) -> None:
        self._memory = memory
        self.base, self.offsets = ctypes.addressof(ctypes.c_char.from_buffer(memory)) if memory else 0, offsets
        self.addresses = tuple(self.base + offset for offset in offsets)


def load(images: Sequence[Image], symbols: Mapping[str, int] = MappingProxyType({})) -> LoadedCode:
    """Map `images` together. An import that `symbols` lacks is looked up in the process."""
    if not images:
        return LoadedCode(None, ())
    starts, size = [], 0
    for image in images:
        starts.append(size)
        size += len(image.code) + -len(image.code) % _ALIGNMENT
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    for start, image in zip(starts, images, strict=True):
        memory[start : start + len(image.code)] = image.code
        for offset, name in image.imports:
            struct.pack_into("<Q", memory, start + offset, symbols[name] if name in symbols else _find(name))
    code = LoadedCode(memory, tuple(start + image.entry for start, image in zip(starts, images, strict=True)))
    # Where instruction caches need flushing, Linux does it as a page first becomes executable.
    if _library(None).mprotect(ctypes.c_void_p(code.base), ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_EXEC):
        raise BuildError(f"The system refuses to make compiled code executable: {os.strerror(ctypes.get_errno())}.")
    return code


@cache
def _library(name: str | None) -> ctypes.CDLL:
    return ctypes.CDLL(name, use_errno=True)


@cache
def _find(name: str) -> int:
    for library in _LIBRARIES:
        try:
            return ctypes.cast(_library(library)[name], ctypes.c_void_p).value or 0
        except (AttributeError, OSError):
            continue
    raise BuildError(f"Compiled code needs the symbol {name!r}, which this process does not have.")
