"""What a library's native code knows of its program. Both ends are here: the records, and their form in memory.

A record is one word for each field. Text, bytes, a list or another record is stored elsewhere, and the word is its
offset from the start of the description. A list begins with its length.
"""

import struct
from typing import Any, NamedTuple

from firesteel.export.abi import MOST_AXES
from firesteel.ir import bytecode

SYMBOL = "description"

# Slots that every frame has, after those of `ir.bytecode`.
BUSY = bytecode.FIRST_FREE_SLOT  # whether a call is using the frame
POOL = BUSY + 1
WEIGHTS = BUSY + 2  # where the file is mapped
MARGIN = BUSY + 3  # negative unless the variant takes the call's shapes
ARENA_NEEDED = BUSY + 4
ARENA_MAPPING, ARENA_MAPPED = BUSY + 5, BUSY + 6  # its address and its length
FIRST_PORT_SLOT = BUSY + 7

# The slots of each input and output. The host fills an input's, and a variant works out an output's size and shape.
ADDRESS, SIZE, NUMBER, AXES = range(4)
PORT_SLOTS = AXES + MOST_AXES

MOST_DETAILS = 8  # numbers in the message of a check


class Port(NamedTuple):
    """An input or an output."""

    name: str
    dtype: int
    dtype_name: str
    item_bytes: int
    shape: list[int]
    size: int  # in bytes, or 0 if that varies
    slot: int  # the first of its own
    is_number: bool  # an int64 that stands for a Python int, and may be a size
    is_written: bool


class Check(NamedTuple):
    status: int  # the slot that is not zero once it has failed
    is_branch: bool  # if so, the call belongs to another variant
    message: str  # for printf
    details: list[int]  # the slots of its arguments


class Variant(NamedTuple):
    """Instructions for `run`. Kernels are at offsets from the description."""

    sizing: bytes  # fills `MARGIN`, `ARENA_NEEDED` and the outputs' slots
    launching: bytes
    checks: list[Check]


class Build(NamedTuple):
    """The program for one target."""

    target: str
    features: list[int]  # the bits that it needs, in the words of `export.features`
    frame: bytes
    frame_bytes: int
    binding: bytes  # instructions that a new frame runs once, to find the weights
    variants: list[Variant]


class Library(NamedTuple):
    signature: str  # the JSON of the loader
    shapes: str  # that it takes, for a message
    targets: str  # likewise
    weights_header: list[int]
    state_bytes: int  # at the start of the file, which calls write
    inputs: list[Port]
    outputs: list[Port]
    builds: list[Build]  # best first


def encode(library: Library) -> bytes:
    memory = bytearray()

    def word(x: Any) -> int:
        if isinstance(x, int):
            return x
        start = len(memory)
        if isinstance(x, (str, bytes)):
            memory.extend(x.encode(errors="backslashreplace") + b"\0" if isinstance(x, str) else x)
            memory.extend(bytes(-len(memory) % 8))
            return start
        items = [len(x), *x] if isinstance(x, list) else x
        memory.extend(bytes(8 * len(items)))
        words = [word(item) for item in items]
        struct.pack_into(f"<{len(words)}q", memory, start, *words)
        return start

    word(library)
    return bytes(memory)
