"""Links ELF objects into a shared library for x86-64 or AArch64.

One segment holds code and constants, and is never relocated, so processes share it. The other holds the variables and
the addresses of the C library's symbols. Each byte's address is its offset in the file, plus `_PAGE` in the second.
"""

import struct
from collections.abc import Mapping, Sequence

from firesteel.build.elf import AARCH64, ABSOLUTE, CALLS, THROUGH_SLOT, X86_64, ElfObject, append, patch
from firesteel.errors import BuildError

_PAGE = 1 << 16  # the largest that Arm Linux uses
_ALIGNMENT = 64
_SEGMENTS, _SYMBOL_BYTES = 4, 24
_PROGBITS, _STRTAB, _RELA, _HASH, _DYNAMIC, _DYNSYM = 1, 3, 4, 5, 6, 11
_READ, _WRITE, _RUN = 2, 3, 6  # the flags of sections
_STRINGS, _SYMBOLS, _TEXT = 1, 2, 5  # the numbers of sections
_GLOBAL_FUNCTION = 0x12
_NEVER_UNLOAD = 8  # threads keep its pthread keys
_LIBRARIES = ("libc.so.6", "libm.so.6", "libpthread.so.0")  # one C library, which was in parts before glibc 2.34

# A stub jumps through a slot. Each has its instructions, and the offset, kind and addend of their relocations.
_STUBS = {
    X86_64: (b"\xff\x25\0\0\0\0", ((2, 2, -4),)),  # jmp [rip + distance]
    AARCH64: (struct.pack("<3I", 0x90000010, 0xF9400210, 0xD61F0200), ((0, 275, 0), (4, 286, 0))),  # adrp, ldr, br
}

_Place = tuple[bool, int]  # whether it is writable, and its offset among the bytes of that kind


class SharedObject:
    """The objects' code comes first. It ends where the constants that `finish` is given begin, at `symbol`."""

    def __init__(self, objects: Sequence[bytes], symbol: str) -> None:
        self._objects = {elf: ElfObject(elf) for elf in objects}
        self._machine = self._objects[objects[0]].machine
        self._memory = {False: bytearray(), True: bytearray()}
        self._imports: list[tuple[int, str]] = []
        self._slots: dict[str, _Place] = {}
        self._stubs: dict[str, _Place] = {}
        self._patches: list[tuple[_Place, int, _Place | None, int]] = []  # with None for the constants
        self._starts = {
            (elf, number): self._append(*section)
            for elf, parsed in self._objects.items()
            for number, section in parsed.sections.items()
        }
        for elf, parsed in self._objects.items():
            for section, offset, kind, (name, home, value), addend in parsed.relocations:
                place = self._place(elf, section, offset)
                if home is None and name != symbol:
                    self._import(place, kind, name, addend)
                elif kind == ABSOLUTE[self._machine] or kind in THROUGH_SLOT[self._machine]:
                    raise BuildError(f"Relocation {kind} against {name or 'a section'} cannot be part of a library.")
                else:
                    self._patches.append((place, kind, None if home is None else self._place(elf, home, value), addend))
        self._constants = self._append(b"", _ALIGNMENT, False)

    def distance(self, elf: bytes, function: str) -> int:
        """From the constants to a function, which is negative."""
        return self._place(elf, *self._objects[elf].function(function))[1] - self._constants[1]

    def _append(self, content: bytes, alignment: int, writable: bool) -> _Place:
        return writable, append(self._memory[writable], content, alignment)

    def _place(self, elf: bytes, section: int, offset: int) -> _Place:
        writable, start = self._starts[elf, section]
        return writable, start + offset

    def _import(self, place: _Place, kind: int, name: str, addend: int) -> None:
        if name.startswith("__") and name != "__errno_location":
            raise BuildError(f"A kernel needs {name}, which is not in the C library.")
        if kind == ABSOLUTE[self._machine] and place[0] and not addend:
            self._imports.append((place[1], name))
        elif kind in THROUGH_SLOT[self._machine]:
            self._patches.append((place, kind, self._slot(name), addend))
        elif kind in CALLS[self._machine]:
            self._patches.append((place, kind, self._stub(name), addend))
        else:
            raise BuildError(f"Relocation {kind} against {name} cannot be part of a library.")

    def _slot(self, name: str) -> _Place:
        if name not in self._slots:
            self._slots[name] = self._append(bytes(8), 8, True)
            self._imports.append((self._slots[name][1], name))
        return self._slots[name]

    def _stub(self, name: str) -> _Place:
        if name not in self._stubs:
            code, relocations = _STUBS[self._machine]
            _, at = self._stubs[name] = self._append(code, 8, False)
            self._patches += [((False, at + to), kind, self._slot(name), addend) for to, kind, addend in relocations]
        return self._stubs[name]

    def finish(self, soname: str, exports: Mapping[str, int], constants: bytes) -> bytes:
        """The file. `exports` has the `distance` of each function that it makes public."""
        imported = list(dict.fromkeys(name for _, name in self._imports))
        symbols = ["", *imported, *exports]
        strings, named = _string_table([*symbols, soname, *_LIBRARIES])
        # One bucket chains the exports, which are few.
        chains = [0] * (1 + len(imported)) + [*range(2 + len(imported), len(symbols)), 0]
        hashes = struct.pack(f"<{3 + len(chains)}I", 1, len(chains), 1 + len(imported), *chains)
        dynamic_bytes = len(_dynamic(named, soname, [0] * 4, [0] * 4))

        # Each section has its name, type, flags, size, link, info and the size of its entries.
        sections = [
            (".dynstr", _STRTAB, _READ, len(strings), 0, 0, 0),
            (".dynsym", _DYNSYM, _READ, _SYMBOL_BYTES * len(symbols), _STRINGS, 1, _SYMBOL_BYTES),
            (".hash", _HASH, _READ, len(hashes), _SYMBOLS, 0, 4),
            (".rela.dyn", _RELA, _READ, 24 * len(self._imports), _SYMBOLS, 0, 24),
            (".text", _PROGBITS, _RUN, len(self._memory[False]), 0, 0, 0),
            (".rodata", _PROGBITS, _READ, len(constants), 0, 0, 0),
            (".dynamic", _DYNAMIC, _WRITE, dynamic_bytes, _STRINGS, 0, 16),
            (".data", _PROGBITS, _WRITE, len(self._memory[True]), 0, 0, 0),
        ]
        file, sizes = bytearray(64 + 56 * _SEGMENTS), [section[3] for section in sections]
        offsets = [append(file, bytes(size), _ALIGNMENT) for size in sizes]
        addresses = [at + _PAGE * (section[2] == _WRITE) for at, section in zip(offsets, sections, strict=True)]
        text, rodata, dynamic, data = offsets[4:]
        starts = {False: text, True: data + _PAGE}

        table = [struct.pack("<IBBHQQ", named[name], _GLOBAL_FUNCTION * bool(name), 0, 0, 0, 0) for name in symbols]
        table[1 + len(imported) :] = (
            struct.pack("<IBBHQQ", named[name], _GLOBAL_FUNCTION, 0, _TEXT, rodata + distance, 0)
            for name, distance in exports.items()
        )
        relocations = b"".join(
            struct.pack("<QIIq", starts[True] + at, ABSOLUTE[self._machine], symbols.index(name), 0)
            for at, name in self._imports
        )
        contents = [strings, b"".join(table), hashes, relocations, self._memory[False], constants]
        contents += [_dynamic(named, soname, addresses, sizes), self._memory[True]]
        for at, content in zip(offsets, contents, strict=True):
            file[at : at + len(content)] = content
        for (writable, at), kind, goal, addend in self._patches:
            is_data, to = goal or self._constants
            shift = _PAGE * writable  # `patch` takes a place's offset for its address
            patch(file, self._machine, kind, starts[writable] + at - shift, starts[is_data] + to + addend - shift, True)

        segments = [
            (1, 5, 0, 0, rodata + len(constants), _PAGE),
            (1, 6, dynamic, dynamic + _PAGE, len(file) - dynamic, _PAGE),
            (2, 6, dynamic, dynamic + _PAGE, dynamic_bytes, 8),
            (0x6474E551, 6, 0, 0, 0, 16),  # the stack need not be executable
        ]
        for at, (kind, flags, offset, address, size, alignment) in enumerate(segments):
            struct.pack_into("<II6Q", file, 64 + 56 * at, kind, flags, offset, address, address, size, size, alignment)

        # Only linkers and debuggers read the rest.
        titles, titled = _string_table(["", *(section[0] for section in sections), ".shstrtab"])
        sections.append((".shstrtab", _STRTAB, 0, len(titles), 0, 0, 0))
        offsets.append(append(file, titles, _ALIGNMENT))
        headers = append(file, bytes(64), 8)
        for (name, kind, flags, size, link, info, entry), *place in zip(
            sections, [*addresses, 0], offsets, strict=True
        ):
            file += struct.pack("<II4QIIQQ", titled[name], kind, flags, *place, size, link, info, _ALIGNMENT, entry)
        counts = 64, 56, _SEGMENTS, 64, 1 + len(sections), len(sections)
        struct.pack_into("<16sHHIQQQI6H", file, 0, b"\x7fELF\2\1\1", 3, self._machine, 1, 0, 64, headers, 0, *counts)
        return bytes(file)


def _string_table(names: Sequence[str]) -> tuple[bytes, dict[str, int]]:
    table = bytearray()
    offsets = {name: append(table, name.encode() + b"\0", 1) for name in dict.fromkeys(names)}
    return bytes(table), offsets


def _dynamic(named: Mapping[str, int], soname: str, addresses: Sequence[int], sizes: Sequence[int]) -> bytes:
    """What the dynamic loader reads. `addresses` and `sizes` are those of the sections."""
    strings, symbols, hashes, relocations = addresses[:4]
    entries = [
        *((1, named[library]) for library in _LIBRARIES),  # DT_NEEDED
        (14, named[soname]),  # DT_SONAME
        (4, hashes),  # DT_HASH
        *((5, strings), (10, sizes[0])),  # DT_STRTAB, DT_STRSZ
        *((6, symbols), (11, _SYMBOL_BYTES)),  # DT_SYMTAB, DT_SYMENT
        *((7, relocations), (8, sizes[3]), (9, 24)),  # DT_RELA, DT_RELASZ, DT_RELAENT
        (0x6FFFFFFB, _NEVER_UNLOAD),  # DT_FLAGS_1
        (0, 0),
    ]
    return b"".join(struct.pack("<qQ", *entry) for entry in entries)
