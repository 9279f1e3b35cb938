import ctypes
from pathlib import Path

import pytest

from firesteel import BuildError
from firesteel.ir.image import Image
from firesteel.runtime.loader import load


def permissions(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(part, 16) for part in line.split()[0].split("-"))
        if start <= address < end:
            return line.split()[1]
    return None


def test_code_is_executable_and_not_writable_until_it_is_dropped():
    loaded = load([Image(b"a", 0), Image(b"bcd", 1)])
    first, second = loaded.addresses
    assert (first % 64, second % 64) == (0, 1)
    assert ctypes.string_at(second, 2) == b"cd"
    assert permissions(first) == "r-xp"
    del loaded
    assert permissions(first) != "r-xp"


def test_given_symbols_come_before_those_of_the_process():
    loaded = load([Image(bytes(16), 0, ((0, "malloc"), (8, "Py_IncRef")))], {"malloc": 1234})
    slots = (ctypes.c_uint64 * 2).from_address(loaded.addresses[0])
    assert list(slots) == [1234, ctypes.cast(ctypes.pythonapi.Py_IncRef, ctypes.c_void_p).value]


def test_a_missing_symbol_is_named():
    with pytest.raises(BuildError, match="no_such_symbol"):
        load([Image(bytes(8), 0, ((0, "no_such_symbol"),))])


def test_no_images_load_as_no_addresses():
    assert load([]).addresses == ()
