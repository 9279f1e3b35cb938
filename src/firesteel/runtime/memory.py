"""Memory straight from the system, which goes back to it at once: arenas, frames, stacks and prepared weights."""

import contextlib
import ctypes
import mmap
import os
from array import array
from functools import cache

from firesteel.ir import bytecode
from firesteel.ir.bytecode import HUGE_PAGE, SLACK

_POPULATE_WRITE = 23
_libc = cache(lambda: ctypes.CDLL(None))  # on Windows, opening it raises


class Block:
    """`size` bytes of zeros at `address`, which is `start` bytes into `pages`.

    Huge pages are read 1% faster, but a virtual machine may take seven times as long to supply them.
    For prepared weights, that would be most of a warm start.
    """

    __slots__ = ("address", "pages", "start")

    def __init__(self, size: int, huge_pages: bool = True) -> None:
        size += SLACK
        huge = huge_pages and size >= HUGE_PAGE // 2
        if huge:
            size += -size % HUGE_PAGE + HUGE_PAGE
        try:
            self.pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError):
            raise MemoryError(f"firesteel could not allocate {size} bytes") from None
        first = ctypes.addressof(ctypes.c_char.from_buffer(self.pages))
        self.start = -first % HUGE_PAGE if huge else 0
        self.address = first + self.start
        if huge:
            with contextlib.suppress(OSError):  # a kernel without huge pages
                self.pages.madvise(mmap.MADV_HUGEPAGE)


def populate(address: int, size: int) -> None:
    """Have the pages of a block supplied in one call, which takes half as long as a fault for each."""
    skip = address % mmap.PAGESIZE
    # Unlike mmap's own method, this lets other threads run. Before Linux 5.14 it does nothing.
    _libc().madvise(ctypes.c_void_p(address - skip), ctypes.c_size_t(size + skip), _POPULATE_WRITE)


@cache
def stack_key() -> int:
    """The key under which each thread keeps the stack that kernels run on. It is freed when the thread ends."""
    key = ctypes.c_uint()
    if error := _libc().pthread_key_create(ctypes.byref(key), _libc().free):
        raise OSError(error, os.strerror(error))
    return key.value


class Frames:
    """The frames of one program, with an arena for each: as many as there have been calls at one time."""

    __slots__ = ("_arenas", "_frames", "_template")

    def __init__(self, template: "array[int]") -> None:
        self._template = template
        self._frames: dict[int, array[int]] = {}
        self._arenas: dict[int, Block] = {}

    def new(self) -> "array[int]":
        frame = self._template[:]
        frame[bytecode.FRAME] = address = frame.buffer_info()[0]
        self._frames[address] = frame
        return frame

    def grow_arena(self, address: int, size: int) -> None:
        frame = self._frames[address]
        size = max(size, frame[bytecode.ARENA_BYTES] * 3 // 2)
        self._arenas[address] = arena = Block(size)
        frame[bytecode.ARENA], frame[bytecode.ARENA_BYTES] = arena.address, size
