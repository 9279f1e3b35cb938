"""Links one ELF object into a flat image, so that the process that runs the code needs no LLVM.

An image holds the object's sections, then an 8-byte slot for each outside symbol that the code
reaches indirectly, and a stub that jumps through the slot for each one that it calls.
"""

import struct

from firesteel.build.elf import ABSOLUTE, CALLS, THROUGH_SLOT, X86_64, ElfObject, append, field, patch
from firesteel.errors import BuildError
from firesteel.ir.image import Image


def link(elf: bytes, function_name: str) -> Image:
    return _Linker(ElfObject(elf)).link(function_name)


class _Linker:
    def __init__(self, elf: ElfObject) -> None:
        self.elf, self.machine, self.code = elf, elf.machine, bytearray()
        self.imports: list[tuple[int, str]] = []
        self.slots: dict[str, int] = {}
        self.stubs: dict[str, int] = {}
        self.starts = {number: append(self.code, x.content, x.alignment) for number, x in elf.sections.items()}

    def link(self, function_name: str) -> Image:
        for section, offset, kind, symbol, addend in self.elf.relocations:
            address = None if symbol.section is None else self.starts[symbol.section] + symbol.offset
            self._relocate(self.starts[section] + offset, kind, symbol.name, address, addend)
        section, offset = self.elf.function(function_name)
        return Image(bytes(self.code), self.starts[section] + offset, tuple(self.imports))

    def _slot(self, name: str) -> int:
        if name not in self.slots:
            self.slots[name] = append(self.code, bytes(8), 8)
            self.imports.append((self.slots[name], name))
        return self.slots[name]

    def _stub(self, name: str) -> int:
        if name not in self.stubs:
            slot = self._slot(name)
            at = self.stubs[name] = append(self.code, bytes(8), 8)
            if self.machine == X86_64:  # jmp [rip + distance]
                struct.pack_into("<2si", self.code, at, b"\xff\x25", slot - at - 6)
            else:  # ldr x16, slot; br x16
                struct.pack_into("<II", self.code, at, 0x58000010 | field((slot - at) >> 2, 19) << 5, 0xD61F0200)
        return self.stubs[name]

    def _relocate(self, place: int, kind: int, name: str, address: int | None, addend: int) -> None:
        if address is None and kind == ABSOLUTE[self.machine] and not addend:
            self.imports.append((place, name))
            return
        if address is None and kind in CALLS[self.machine]:
            address = self._stub(name)
        elif address is None and kind in THROUGH_SLOT[self.machine]:
            address = self._slot(name)
        elif address is None or kind == ABSOLUTE[self.machine] or kind in THROUGH_SLOT[self.machine]:
            raise BuildError(
                f"Relocation {kind} against {name or 'a section'} cannot be part of an image. "
                "A module's own symbols must be internal, and its data must not point at them."
            )
        patch(self.code, self.machine, kind, place, address + addend, paged=False)
