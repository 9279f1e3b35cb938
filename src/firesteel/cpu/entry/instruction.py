"""One instruction of `ir.bytecode`, as the code that implements it sees it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from firesteel.cpu.code import Reg
from firesteel.cpu.entry.flow import Flow, Word


class Instruction(NamedTuple):
    """Operands are counted from 1, since the op comes first."""

    code: Flow
    address: Reg
    slots: Reg
    failed: str  # the label that ends the call

    def literal(self, operand: Word) -> Reg:
        return self.code.word(self.address, operand)

    def slot(self, operand: Word) -> Reg:
        """The address of the slot that an operand names."""
        return self.code.at(self.slots, self.literal(operand))

    def get(self, operand: Word) -> Reg:
        return self.code.word(self.slot(operand))

    def put(self, operand: Word, value: Word) -> None:
        self.code.set_word(self.slot(operand), 0, value)

    def moved(self, words: Word) -> "Instruction":
        return self._replace(address=self.code.at(self.address, words))

    def fail_if(self, predicate: str, a: Reg, b: Word) -> None:
        self.code.jump_if(self.code.compare(predicate, a, b), self.failed)

    @contextmanager
    def each(self, operand: int, width: int = 1) -> Iterator[tuple[Reg, "Instruction"]]:
        """Go through the records that follow a count. A record's operands are counted from 0."""
        with self.code.loop(0, self.literal(operand)) as loop:
            yield loop.counter, self.moved(operand + 1).moved(self.code.times(loop.counter, width))

    def end_of(self, operand: int, width: int = 1) -> Reg:
        """The instruction's length, if it ends with the records counted at `operand`."""
        return self.code.add(self.code.times(self.literal(operand), width), operand + 1)
