"""What the C interface needs beyond the entry point's builder: text, C's types, and reading the description."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from firesteel.cpu.code import Reg, constant
from firesteel.cpu.entry.flow import Flow, Word
from firesteel.export import description
from firesteel.export.abi import Status

MESSAGE_BYTES = 2048
_PRIVATE, _ANONYMOUS = 2, 0x20
READABLE, WRITABLE = 1, 3


class Function(Flow):
    """It takes and returns 64-bit words. Its name has a prefix, so that it differs from all of the C library's."""

    def __init__(self, name: str, parameters: int) -> None:
        super().__init__(symbol_of(name), ["i64"] * parameters, "i64")

    def own(self, name: str) -> Reg:
        """The address of another function of the interface."""
        return Reg(f"@{symbol_of(name)}", "ptr")

    def own_call(self, name: str, *operands: Word) -> Reg:
        return self.call(self.own(name), "i64", *map(self.number, operands))

    def c_int(self, name: str, *operands: Word) -> Reg:
        """Call a function of the C library that returns an `int`."""
        return self.convert("sext", self.convert("trunc", self.c_call(name, *operands), "i32"), "i64")

    def c_variadic(self, name: str, fixed: int, *operands: Word) -> Reg:
        """Likewise, where only the first `fixed` parameters are declared."""
        kind, words = ", ".join(["i64"] * fixed), ", ".join(str(self.number(x)) for x in operands)
        return self.convert(
            "sext", self.here("i32", 1, f"call i32 ({kind}, ...) {self.imported(name).text}({words})"), "i64"
        )

    def give(self, value: Word = 0) -> None:
        self.leave(self.number(value))

    @contextmanager
    def provided(self, a: Word, predicate: str, b: Word) -> Iterator[None]:
        with self.when(self.compare(predicate, self.number(a), self.number(b))):
            yield

    def map_memory(self, size: Word, protection: int, file: Reg | None = None) -> Reg:
        """The address, or -1."""
        flags = _PRIVATE | _ANONYMOUS * (file is None)
        return self.c_call("mmap", 0, size, protection, flags, -1 if file is None else file, 0)

    # Constants and variables

    def data(self, content: bytes) -> Reg:
        """Bytes in the segment that holds the code."""
        escaped = "".join(f"\\{byte:02x}" for byte in content)
        name = f"@bytes.{content.hex()}"
        self._globals[f'{name} = private constant [{len(content)} x i8] c"{escaped}", align 4'] = None
        return Reg(name, "ptr")

    def text(self, text: str) -> Reg:
        return self.data(text.encode() + b"\0")

    def variable(self, name: str, words: int = 1) -> Reg:
        self._globals[f"@variable.{name} = internal global [{words} x i64] zeroinitializer, align 8"] = None
        return Reg(f"@variable.{name}", "ptr")

    def description(self) -> Reg:
        self._globals[f"@{description.SYMBOL} = external hidden constant i64, align 64"] = None
        return Reg(f"@{description.SYMBOL}", "ptr")

    def library(self) -> "Record":
        return Record(self, self.description(), description.Library)

    # Threads

    def ordered_load(self, pointer: Reg) -> Reg:
        return self.atomic_load(pointer, "seq_cst")

    def ordered_add(self, pointer: Reg, amount: int) -> Reg:
        """The old value."""
        return self.here("i64", 1, f"atomicrmw add {pointer}, {constant(amount)} seq_cst")

    def acquire(self, pointer: Reg, old: Word, new: Word) -> Reg:
        """Compare and swap, ordering all other accesses. Whether it has swapped."""
        pair = self.here("{i64, i1}", 1, f"cmpxchg {pointer}, {self.number(old)}, {self.number(new)} acq_rel acquire")
        return self.here("i1", 1, f"extractvalue {pair}, 1")

    def release(self, pointer: Reg) -> None:
        self.statement(f"store atomic i64 0, {pointer} release, align 8")

    # Errors

    def report(self, message: str | Reg, *details: Word, more: bool = False) -> None:
        """Set this thread's message as printf would or, with `more`, add to it."""
        buffer = self.own_call("error")
        used = self.c_call("strlen", buffer) if more else constant(0)
        form = self.text(message) if isinstance(message, str) else message
        self.c_variadic("snprintf", 3, self.add(buffer, used), self.binary("sub", MESSAGE_BYTES, used), form, *details)

    def fail(self, status: Status, message: str | Reg, *details: Word) -> None:
        self.report(message, *details)
        self.give(int(status))

    def require(self, a: Word, predicate: str, b: Word, status: Status, message: str, *details: Word) -> None:
        with self.block() as holds:
            self.jump_if(self.compare(predicate, self.number(a), self.number(b)), holds)
            self.fail(status, message, *details)

    def require_pointer(self, pointer: Reg, name: str) -> None:
        self.require(pointer, "ne", 0, Status.BAD_ARGUMENT, f"{name} is a null pointer.")

    def pass_on(self, status: Reg) -> None:
        """Return a status that is an error."""
        with self.provided(status, "ne", 0):
            self.give(status)


def symbol_of(name: str) -> str:
    return f"interface.{name}"


class Record(NamedTuple):
    """A part of the description, whose fields are those of the named tuple `kind`."""

    code: Function
    address: Reg
    kind: Any

    def word(self, field: str) -> Reg:
        return self.code.word(self.address, self.kind._fields.index(field))

    def pointer(self, field: str) -> Reg:
        return self.code.offset(self.code.description(), "i8", self.word(field))

    def length(self, field: str) -> Reg:
        return self.code.word(self.pointer(field))

    def item(self, field: str, at: Word) -> Reg:
        return self.code.word(self.pointer(field), self.code.add(at, 1))

    @contextmanager
    def each(self, field: str, kind: Any) -> Iterator[tuple[Reg, "Record"]]:
        """A loop over a list of records, with the position of each."""
        code = self.code
        with code.loop(0, self.length(field)) as loop:
            yield (
                loop.counter,
                Record(code, code.offset(code.description(), "i8", self.item(field, loop.counter)), kind),
            )
