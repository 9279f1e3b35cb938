"""Storages that map a file privately, as safetensors and `torch.load(mmap=True)` make them.

No other process can write to such memory, but a page shows the file's current contents until it is written here.
"""

import os
import platform
import sys
import time
import weakref
from array import array
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch

from firesteel.pytorch import torch_private
from firesteel.runtime.layout import layout, word_at
from firesteel.runtime.native import NativeCheck, function_address

_FSTAT = {"x86_64": 5, "aarch64": 80}.get(platform.machine(), -1)  # older C libraries export no `fstat`
_STATUS_WORDS, _TIMES = 32, slice(11, 15)  # room for a `struct stat`, and where its mtime and ctime are
_TICK = 0.01  # seconds within which a file's times may not tell two writes apart
_files: weakref.WeakValueDictionary[tuple[str, str], "File"] = weakref.WeakValueDictionary()


class File:
    """A mapped file, kept open to learn whether it has been rewritten."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_PATH)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._status = array("q", bytes(8 * _STATUS_WORDS))
        self._times = array("q")
        self._checks: tuple[NativeCheck, ...] = ()

    def checks(self) -> tuple[NativeCheck, ...]:
        """Checks that pass until the file is next written. Until then, each call returns equal checks."""
        status = os.fstat(self._descriptor)
        times = array("q", [*divmod(status.st_mtime_ns, 10**9), *divmod(status.st_ctime_ns, 10**9)])
        if times != self._times:
            if 0 <= (age := time.time() - status.st_ctime) < _TICK:
                time.sleep(_TICK - age)
            buffer = self._status.buffer_info()[0]
            read = NativeCheck(function_address("syscall"), _FSTAT, self._descriptor, buffer, kept=self._status)
            same = NativeCheck(
                function_address("memcmp"), buffer + 8 * _TIMES.start, times.buffer_info()[0], 32, kept=times
            )
            if not (read.passes() and same.passes()):
                raise OSError("the file's times cannot be read natively")
            self._times, self._checks = times, (read, same)
        return self._checks


class _Sample(NamedTuple):
    mapping_deleter: int
    slice_deleter: int
    references: int  # to a mapping that only its slices keep


@cache
def _sample() -> _Sample:
    whole: Any = torch.UntypedStorage.from_file(torch_private.extension_path(), False, 8)
    part, address = whole[:4], torch_private.impl_address(whole)
    del whole
    if word_at(torch_private.impl_address(part) + layout().storage_context) != address:
        return _Sample(-1, -1, 0)
    return _Sample(_deleter(address), _deleter(torch_private.impl_address(part)), _references(address))


def _deleter(storage: int) -> int:
    return word_at(storage + layout().storage_deleter)


def _references(storage: int) -> int:
    return sys.getrefcount(torch_private.storage_at(storage))


def mapping_of(storage: int) -> int | None:
    """The storage that maps the file: this one, or the one that it is a slice of."""
    if _deleter(storage) == _sample().slice_deleter:
        storage = word_at(storage + layout().storage_context)
    return storage if _deleter(storage) == _sample().mapping_deleter else None


def is_open(mapping: int) -> bool:
    """Whether something, such as an open `safe_open`, can still cut slices from it."""
    return _references(mapping) > _sample().references


class Maps:
    """The process's mappings of files, read when they are first needed."""

    def __init__(self) -> None:
        self._found: dict[int, File | None] = {}

    @cached_property
    def _lines(self) -> list[str]:
        with open("/proc/self/maps", errors="surrogateescape") as file:
            return [line for line in file if "/" in line]

    def private_file(self, mapping: int) -> File | None:
        """None if it has been deleted, so that nobody can open it. Raises OSError if its pages are shared."""
        if mapping not in self._found:
            self._found[mapping] = self._private_file(word_at(mapping + layout().storage_data))
        return self._found[mapping]

    def _private_file(self, address: int) -> File | None:
        line = self._around(address)
        _, _, _, device, inode, path = line.rstrip("\n").split(maxsplit=5)
        identity = f" {device} {inode} "
        # A write through a shared mapping does not always move the file's times.
        if any(other.split()[1] == "rw-s" for other in self._lines if identity in other) or line.split()[1][3] != "p":
            raise OSError("the file has a shared mapping")
        if path.endswith(" (deleted)"):
            return None
        if (file := _files.get((device, inode))) is None:
            file = _files[device, inode] = File(path)
        return file

    def _around(self, address: int) -> str:
        for line in self._lines:
            first, end = (int(number, 16) for number in line.partition(" ")[0].split("-"))
            if first <= address < end:
                return line
        raise OSError("no file is mapped there")
