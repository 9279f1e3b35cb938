"""AMX's tile instructions. A tile is a register of up to 16 rows of 64 bytes."""

import struct
from collections.abc import Sequence

from firesteel.cpu.code import Code, Reg, constant, constants

TILE_ROWS, ROW_BYTES = 16, 64


def configuration(shapes: Sequence[tuple[int, int]]) -> bytes:
    """What `ldtilecfg` reads: palette 1, then the bytes in a row of each tile, then the rows of each."""
    rows, widths = zip(*shapes, *[(0, 0)] * (16 - len(shapes)), strict=True)
    return struct.pack("<B15x16H16B", 1, *widths, *rows)


class TileUnit:
    """Tiles go by their numbers, so LLVM neither allocates nor configures any. A stride is in bytes."""

    def __init__(self, code: Code) -> None:
        self.code = code

    def configure(self, settings: bytes) -> None:
        memory = self.code.allocate("i8", len(settings))
        self.code.store(memory, constants(settings, "i8"))
        self.code.effect("x86.ldtilecfg", memory)

    def release(self) -> None:
        self.code.effect("x86.tilerelease")

    def zero(self, tile: int) -> None:
        self.code.effect("x86.tilezero", constant(tile, "i8"))

    def load(self, tile: int, pointer: Reg, stride: Reg, streaming: bool = False) -> None:
        """`streaming` hints that the rows need not stay in L1."""
        self.code.effect("x86.tileloaddt164" if streaming else "x86.tileloadd64", constant(tile, "i8"), pointer, stride)

    def store(self, tile: int, pointer: Reg, stride: Reg) -> None:
        self.code.effect("x86.tilestored64", constant(tile, "i8"), pointer, stride)

    def multiply(self, sums: int, left: int, right: int) -> None:
        """`sums += left @ right`. Row k of `right` holds terms 2k and 2k + 1 side by side in each column."""
        self.code.effect("x86.tdpbf16ps", *(constant(tile, "i8") for tile in (sums, left, right)))

    def multiply_bytes(self, sums: int, left: int, right: int, signed_left: bool = False) -> None:
        """The same in integers, of which one operand is signed and the other not. Row k has terms 4k to 4k + 3."""
        name = "x86.tdpbsud" if signed_left else "x86.tdpbusd"
        self.code.effect(name, *(constant(tile, "i8") for tile in (sums, left, right)))
