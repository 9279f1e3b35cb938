"""Links one ELF object into a flat image, so that the process that runs the code needs no LLVM.

An image holds the object's sections, then an 8-byte slot for each outside symbol that the code
reaches indirectly, and a stub that jumps through the slot for each one that it calls.
"""

import struct
from collections import namedtuple

from firesteel.errors import BuildError
from firesteel.ir.image import Image

_Section = namedtuple("_Section", "name kind flags address offset size link info alignment entry_size")
_SYMTAB, _RELA, _NOBITS, _ALLOCATED = 2, 4, 8, 2
_X86_64, _AARCH64 = 62, 183
_ALIGNMENT = 64

_ABSOLUTE = {_X86_64: 1, _AARCH64: 257}
_CALLS = {_X86_64: (4,), _AARCH64: (282, 283)}
_THROUGH_SLOT = {_X86_64: (9, 41, 42), _AARCH64: (309, 311, 312)}
_RELATIVE_WORD = {_X86_64: (2, 4, 9, 41, 42), _AARCH64: (261, 314)}

# AArch64 relocations that fill a field of an instruction
_ARM_PAGE, _ARM_ADR = (275, 276, 311), 274
_ARM_LOW_BITS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4, 312: 3}  # the log of the size of the access
_ARM_WORD_OFFSETS = {282: (0, 26), 283: (0, 26), 273: (5, 19), 280: (5, 19), 309: (5, 19), 279: (5, 14)}


def link(elf: bytes, function_name: str) -> Image:
    return _Linker(elf).link(function_name)


class _Linker:
    def __init__(self, elf: bytes) -> None:
        (self.machine,) = struct.unpack_from("<H", elf, 18)
        if elf[:6] != b"\x7fELF\x02\x01" or self.machine not in _ABSOLUTE:
            raise BuildError("The object is not 64-bit ELF for x86-64 or AArch64.")
        (table,), (count, names) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<HH", elf, 60)
        self.elf = elf
        self.sections = [_Section(*row) for row in struct.iter_unpack("<IIQQQQIIQQ", elf[table : table + 64 * count])]
        self.code = bytearray()
        self.imports: list[tuple[int, str]] = []
        self.slots: dict[str, int] = {}
        self.stubs: dict[str, int] = {}
        self.starts = {
            number: self._append(self._content(section), section.alignment)
            for number, section in enumerate(self.sections)
            if section.flags & _ALLOCATED and self._string(names, section.name) != ".eh_frame"
        }

    def link(self, function_name: str) -> Image:
        table = next(section for section in self.sections if section.kind == _SYMTAB)
        symbols = [
            (self._string(table.link, name), self.starts[home] + value if home in self.starts else None)
            for name, _, _, home, value, _ in struct.iter_unpack("<IBBHQQ", self._content(table))
        ]
        for section in self.sections:
            if section.kind == _RELA and section.info in self.starts:
                for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", self._content(section)):
                    name, address = symbols[symbol]
                    self._relocate(self.starts[section.info] + offset, kind, name, address, addend)
        entry = dict(symbols).get(function_name)
        if entry is None:
            raise BuildError(f"The module defines no function named {function_name!r}.")
        return Image(bytes(self.code), entry, tuple(self.imports))

    def _content(self, section: _Section) -> bytes:
        if section.kind == _NOBITS:
            return bytes(section.size)
        return self.elf[section.offset : section.offset + section.size]

    def _string(self, section: int, offset: int) -> str:
        start = self.sections[section].offset + offset
        return self.elf[start : self.elf.index(0, start)].decode()

    def _append(self, content: bytes, alignment: int) -> int:
        # LLVM aligns a constant wider than a register to its own size, but no instruction needs that.
        self.code += bytes(-len(self.code) % min(max(alignment, 1), _ALIGNMENT))
        self.code += content
        return len(self.code) - len(content)

    def _slot(self, name: str) -> int:
        if name not in self.slots:
            self.slots[name] = self._append(bytes(8), 8)
            self.imports.append((self.slots[name], name))
        return self.slots[name]

    def _stub(self, name: str) -> int:
        if name not in self.stubs:
            slot = self._slot(name)
            at = self.stubs[name] = self._append(bytes(8), 8)
            if self.machine == _X86_64:  # jmp [rip + distance]
                struct.pack_into("<2si", self.code, at, b"\xff\x25", slot - at - 6)
            else:  # ldr x16, slot; br x16
                struct.pack_into("<II", self.code, at, 0x58000010 | _field((slot - at) >> 2, 19) << 5, 0xD61F0200)
        return self.stubs[name]

    def _relocate(self, place: int, kind: int, name: str, address: int | None, addend: int) -> None:
        if address is None and kind == _ABSOLUTE[self.machine] and not addend:
            self.imports.append((place, name))
            return
        if address is None and kind in _CALLS[self.machine]:
            address = self._stub(name)
        elif address is None and kind in _THROUGH_SLOT[self.machine]:
            address = self._slot(name)
        elif address is None or kind == _ABSOLUTE[self.machine] or kind in _THROUGH_SLOT[self.machine]:
            raise BuildError(
                f"Relocation {kind} against {name or 'a section'} cannot be part of an image. "
                "A module's own symbols must be internal, and its data must not point at them."
            )
        if kind in _RELATIVE_WORD[self.machine]:
            struct.pack_into("<i", self.code, place, address + addend - place)
        else:
            (word,) = struct.unpack_from("<I", self.code, place)
            struct.pack_into("<I", self.code, place, _arm_instruction(word, kind, place, address + addend))


def _arm_instruction(word: int, kind: int, place: int, address: int) -> int:
    if kind in _ARM_PAGE or kind == _ARM_ADR:
        # An image need not start on a page, so `adrp` becomes an `adr` of a page counted from the image's start.
        distance = _field((address if kind == _ARM_ADR else address & ~0xFFF) - place, 21)
        return 0x10000000 | (distance & 3) << 29 | (distance >> 2) << 5 | word & 0x1F
    if kind in _ARM_LOW_BITS:
        return word & ~(0xFFF << 10) | (address & 0xFFF) >> _ARM_LOW_BITS[kind] << 10
    if kind in _ARM_WORD_OFFSETS:
        shift, bits = _ARM_WORD_OFFSETS[kind]
        return word & ~((1 << bits) - 1 << shift) | _field((address - place) >> 2, bits) << shift
    raise BuildError(f"The linker does not know relocation {kind}.")


def _field(value: int, bits: int) -> int:
    if not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise BuildError("The kernel is too large to link: an address is out of an instruction's reach.")
    return value & (1 << bits) - 1
