"""The ELF objects that LLVM writes for x86-64 and AArch64: reading one, and applying its relocations."""

import struct
from collections import namedtuple
from typing import NamedTuple

from firesteel.errors import BuildError

_Header = namedtuple("_Header", "name kind flags address offset size link info alignment entry_size")
_SYMTAB, _RELA, _NOBITS = 2, 4, 8
_WRITABLE, _ALLOCATED = 1, 2
_ALIGNMENT = 64

X86_64, AARCH64 = 62, 183
ABSOLUTE = {X86_64: 1, AARCH64: 257}
CALLS = {X86_64: (4,), AARCH64: (282, 283)}
THROUGH_SLOT = {X86_64: (9, 41, 42), AARCH64: (309, 311, 312)}
_RELATIVE_WORD = {X86_64: (2, 4, 9, 41, 42), AARCH64: (261, 314)}

# AArch64 relocations that fill a field of an instruction
_ARM_PAGE, _ARM_ADR = (275, 276, 311), 274
_ARM_LOW_BITS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4, 312: 3}  # the log of the size of the access
_ARM_WORD_OFFSETS = {282: (0, 26), 283: (0, 26), 273: (5, 19), 280: (5, 19), 309: (5, 19), 279: (5, 14)}


class Section(NamedTuple):
    content: bytes
    alignment: int
    writable: bool


class Symbol(NamedTuple):
    name: str
    section: int | None  # None if the object does not define it
    offset: int


class Relocation(NamedTuple):
    section: int
    offset: int
    kind: int
    symbol: Symbol
    addend: int


class ElfObject:
    """`sections` has those that take memory at run time, by number."""

    def __init__(self, elf: bytes) -> None:
        (self.machine,) = struct.unpack_from("<H", elf, 18)
        if elf[:6] != b"\x7fELF\x02\x01" or self.machine not in ABSOLUTE:
            raise BuildError("The object is not 64-bit ELF for x86-64 or AArch64.")
        (table,), (count, names) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<HH", elf, 60)
        headers = [_Header(*row) for row in struct.iter_unpack("<IIQQQQIIQQ", elf[table : table + 64 * count])]

        def content(header: _Header) -> bytes:
            return bytes(header.size) if header.kind == _NOBITS else elf[header.offset : header.offset + header.size]

        def string(section: int, offset: int) -> str:
            start = headers[section].offset + offset
            return elf[start : elf.index(0, start)].decode()

        self.sections = {
            number: Section(content(header), header.alignment, bool(header.flags & _WRITABLE))
            for number, header in enumerate(headers)
            if header.flags & _ALLOCATED and string(names, header.name) != ".eh_frame"
        }
        symbols = next(header for header in headers if header.kind == _SYMTAB)
        self._symbols = [
            Symbol(string(symbols.link, name), home if home in self.sections else None, value)
            for name, _, _, home, value, _ in struct.iter_unpack("<IBBHQQ", content(symbols))
        ]
        self.relocations = [
            Relocation(header.info, offset, kind, self._symbols[symbol], addend)
            for header in headers
            if header.kind == _RELA and header.info in self.sections
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", content(header))
        ]

    def function(self, name: str) -> tuple[int, int]:
        """Its section, and its offset in that."""
        for symbol in self._symbols:
            if symbol.name == name and symbol.section is not None:
                return symbol.section, symbol.offset
        raise BuildError(f"The module defines no function named {name!r}.")


def append(memory: bytearray, content: bytes, alignment: int) -> int:
    """Where the content begins."""
    # LLVM aligns a constant wider than a register to its own size, but no instruction needs that.
    memory += bytes(-len(memory) % min(max(alignment, 1), _ALIGNMENT))
    memory += content
    return len(memory) - len(content)


def patch(code: bytearray, machine: int, kind: int, place: int, address: int, paged: bool) -> None:
    """Make what is at `place` refer to `address`. `paged` says that `code` will be mapped at the start of a page."""
    if kind in _RELATIVE_WORD[machine]:
        struct.pack_into("<i", code, place, address - place)
    else:
        (word,) = struct.unpack_from("<I", code, place)
        struct.pack_into("<I", code, place, _arm_instruction(word, kind, place, address, paged))


def _arm_instruction(word: int, kind: int, place: int, address: int, paged: bool) -> int:
    if kind in _ARM_PAGE and paged:
        pages = field((address >> 12) - (place >> 12), 21)
        return 0x90000000 | (pages & 3) << 29 | (pages >> 2) << 5 | word & 0x1F
    if kind in _ARM_PAGE or kind == _ARM_ADR:
        # An image need not start on a page, so `adrp` becomes an `adr` of a page counted from the image's start.
        distance = field((address if kind == _ARM_ADR else address & ~0xFFF) - place, 21)
        return 0x10000000 | (distance & 3) << 29 | (distance >> 2) << 5 | word & 0x1F
    if kind in _ARM_LOW_BITS:
        return word & ~(0xFFF << 10) | (address & 0xFFF) >> _ARM_LOW_BITS[kind] << 10
    if kind in _ARM_WORD_OFFSETS:
        shift, bits = _ARM_WORD_OFFSETS[kind]
        return word & ~((1 << bits) - 1 << shift) | field((address - place) >> 2, bits) << shift
    raise BuildError(f"The linker does not know relocation {kind}.")


def field(value: int, bits: int) -> int:
    if not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise BuildError("The kernel is too large to link: an address is out of an instruction's reach.")
    return value & (1 << bits) - 1
