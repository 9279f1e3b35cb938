"""Writes a program for the entry point: a table that also branches, calls C functions and handles Python objects."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import CLOCK_MONOTONIC
from typing import Any, NamedTuple

from firesteel.ir import bytecode
from firesteel.ir.bytecode import Op
from firesteel.ir.index import Formula, Index
from firesteel.runtime.native import function_address
from firesteel.runtime.table import Table

BYTE, C_INT, WHOLE = 0xFF, 0xFFFFFFFF, -1
_JUMP_WORDS = 5


class _KeptSizes(NamedTuple):
    start: int  # of the jumps to `arithmetic`, one for each symbol
    last: dict[int, int]  # for each symbol's slot, that of its value in the last call: at first 0, which no symbol is
    arithmetic: "array[int]"


class Assembler(Table):
    def __init__(self, timed: bool = False) -> None:
        super().__init__()
        self.emit(*[0] * bytecode.FIRST_INSTRUCTION)
        self.marks: list[tuple[str, int | None, array[int]]] | None = [] if timed else None
        self.kept: list[Any] = []  # the objects whose addresses the program holds
        self._owned: list[int] = []
        self.ignored = self.slot()
        self._kept_sizes: _KeptSizes | None = None

    def finish(self) -> "array[int]":
        if self._kept_sizes:
            self._write_arithmetic(self._kept_sizes)
        self.words[bytecode.OWNED] = len(self.words)
        self.emit(len(self._owned), *self._owned)
        return self.words

    def mark(self, phase: str, step: int | None = None) -> None:
        """In a timed program, note in a timespec when `phase` begins. Other programs get no instruction."""
        if self.marks is not None:
            self.marks.append((phase, step, moment := array("q", [0, 0])))
            self.native("clock_gettime", self.number(CLOCK_MONOTONIC), self.number(self.address_of_words(moment)))

    def address_of_words(self, words: "array[int]") -> int:
        self.kept.append(words)
        return words.buffer_info()[0]

    # Slots

    def owned(self) -> int:
        self._owned.append(self.slot())
        return self._owned[-1]

    def address_of(self, value: Any) -> int:
        self.kept.append(value)
        return id(value)

    def constant(self, value: Any) -> int:
        return self.number(self.address_of(value))

    # Numbers

    def load(self, address: int, offset: int, into: int | None = None) -> int:
        self.emit(Op.LOAD, result := self.slot() if into is None else into, address, offset)
        return result

    def native(self, function: str, *operands: int, mask: int = WHOLE) -> int:
        padding = [self.zero] * (3 - len(operands))
        self.emit(Op.NATIVE, result := self.slot(), function_address(function), *operands, *padding, mask)
        return result

    # Sizes that a frame keeps between calls

    def keep_sizes(self) -> None:
        """From here on, sizes are worked out only if a symbol differs from the frame's last call. All are bound."""
        if self.symbols:
            start, last = len(self.words), {slot: self.slot() for slot in self.symbols.values()}
            for slot, before in last.items():
                self.emit(Op.JUMP, slot, before, _JUMP_WORDS, 0)
            self._kept_sizes = _KeptSizes(start, last, array("q"))

    def _evaluate(self, x: Formula) -> int:
        if self._kept_sizes is None:
            return super()._evaluate(x)
        words, self.words = self.words, self._kept_sizes.arithmetic
        try:
            return super()._evaluate(x)
        finally:
            self.words = words

    def _write_arithmetic(self, kept: _KeptSizes) -> None:
        """It lies after the program. None of it can fail, so a frame never has the sizes of two calls."""
        end = kept.start + len(kept.last) * _JUMP_WORDS
        for jump in range(kept.start, end, _JUMP_WORDS):
            self.words[jump + 4] = len(self.words) - jump
        self.words += kept.arithmetic
        for slot, before in kept.last.items():
            self.emit(Op.ADD, before, slot, self.zero)
        self.jump_back(end)

    # Control

    def require(self, a: int, b: int) -> None:
        self.emit(Op.REQUIRE, a, b)

    def require_at_least(self, a: int, b: int) -> None:
        self.require(self.compute(Op.LEAST, a, b), b)

    def miss(self) -> None:
        self.require(self.zero, self.number(1))

    def jump_back(self, position: int) -> None:
        distance = position - len(self.words)
        self.emit(Op.JUMP, self.zero, self.zero, distance, distance)

    @contextmanager
    def when(self, a: int, b: int, equal: bool = True) -> Iterator[None]:
        """The block runs if the slots are equal or, with `equal=False`, if they differ."""
        start, known = len(self.words), len(self._computed)
        self.emit(Op.JUMP, a, b, _JUMP_WORDS, _JUMP_WORDS)
        yield
        self.words[start + (4 if equal else 3)] = len(self.words) - start
        while self._kept_sizes is None and len(self._computed) > known:
            self._computed.popitem()

    # Objects

    def apply(self, function: Callable[..., Any], *arguments: int, keywords: tuple[str, ...] = ()) -> int:
        """Call `function`. The last arguments are passed as `keywords`."""
        names = self.constant(keywords) if keywords else self.zero
        self.emit(Op.APPLY, result := self.owned(), self.constant(function), names, len(arguments) - len(keywords))
        self.emit(len(arguments), *arguments)
        return result

    def apply_to_constants(self, function: Callable[..., Any], *arguments: Any) -> int:
        """Unlike `apply`, this makes no tuple for a C function that takes one."""
        operands = self.constant(function), self.constant(arguments), self.zero
        self.emit(Op.NATIVE, result := self.owned(), function_address("PyObject_Call"), *operands, WHOLE)
        with self.when(result, self.zero):
            self.miss()  # which raises the error
        return result

    def ask(self, function: Callable[..., Any], *arguments: int) -> int:
        """Call `function`. If it raises, this variant does not match the call."""
        count = len(arguments)
        self.emit(Op.ASK, result := self.owned(), self.constant(function), self.zero, count, count, *arguments)
        return result

    def hold(self, borrowed: int) -> int:
        self.emit(Op.HOLD, result := self.owned(), borrowed)
        return result

    def drop(self, owned: int) -> None:
        self.emit(Op.DROP, owned)

    def box(self, slot: int) -> int:
        self.emit(Op.BOX, result := self.owned(), slot)
        return result

    def boxed_size(self, x: Index) -> int:
        return self.constant(x) if isinstance(x, int) else self.box(self.size(x))

    def boxed_shape(self, shape: Sequence[Index]) -> int:
        if all(isinstance(size, int) for size in shape):
            return self.constant(tuple(shape))
        return self.tuple_of([self.boxed_size(size) for size in shape])

    def tuple_of(self, items: Sequence[int]) -> int:
        self.emit(Op.TUPLE, result := self.owned(), len(items), *items)
        return result

    def tuple_item(self, items: int, position: int) -> int:
        """A borrowed item of a tuple."""
        return self.load(items, tuple.__basicsize__ + 8 * position)
