"""Instructions and slots, and the arithmetic of sizes: the part of a program that needs no Python or PyTorch to run."""

from array import array
from collections.abc import Sequence
from functools import reduce

from firesteel.errors import FiresteelError
from firesteel.ir import bytecode
from firesteel.ir.bytecode import Op
from firesteel.ir.index import Formula, Index, terms
from firesteel.ir.scalar import Scalar


class Table:
    """A method that gives a value returns the number of its slot. The binding fills `symbols`."""

    def __init__(self, reserved: int = bytecode.FIRST_FREE_SLOT) -> None:
        self.words = array("q")
        self.frame = array("q", [0] * reserved)  # what each frame starts as
        self.symbols: dict[Formula, int] = {}
        self._numbers: dict[int, int] = {}
        self._computed: dict[Formula, int] = {}
        self.zero = self.number(0)

    def emit(self, *words: int) -> None:
        self.words.extend(words)

    def slot(self, count: int = 1) -> int:
        self.frame.extend([0] * count)
        return len(self.frame) - count

    def number(self, value: int) -> int:
        if value not in self._numbers:
            self._numbers[value] = len(self.frame)
            self.frame.append(value)
        return self._numbers[value]

    def compute(self, op: Op, a: int, b: int) -> int:
        self.emit(op, result := self.slot(), a, b)
        return result

    def size(self, x: Index) -> int:
        if isinstance(x, int):
            return self.number(x)
        if x.op == "symbol":
            if x not in self.symbols:
                raise FiresteelError(f"No argument gives the size {x}.")
            return self.symbols[x]
        if x not in self._computed:
            self._computed[x] = self._evaluate(x)
        return self._computed[x]

    def difference(self, a: int, b: int) -> int:
        return self.compute(Op.ADD, a, self._scaled(b, -1))

    def equality(self, a: int, b: int) -> int:
        """A number that is negative exactly when they differ."""
        return self.compute(Op.LEAST, self.difference(a, b), self.difference(b, a))

    def margin(self, condition: Scalar) -> int:
        """A number that is negative exactly when `condition` is false."""
        if condition.op == "nonnegative":
            return self.size(condition.args[0])
        if condition.op == "const":
            return self.number(0 if condition.value else -1)
        parts = [self.margin(part) for part in condition.args]
        if condition.op == "not":
            return self.compute(Op.ADD, self._scaled(parts[0], -1), self.number(-1))
        return self._fold({"and": Op.LEAST, "or": Op.MOST}[condition.op], parts)

    def _evaluate(self, x: Formula) -> int:
        if x.op == "sum":
            scales, constant = terms(x)
            parts = [self._scaled(self.size(term), scale) for term, scale in scales.items()]
            return self._fold(Op.ADD, parts + [self.number(constant)] * bool(constant))
        if x.op == "mod":
            a, b = map(self.size, x.args)
            whole = self.compute(Op.MULTIPLY, self.compute(Op.DIVIDE, a, b), b)
            return self.compute(Op.ADD, a, self._scaled(whole, -1))
        op = {"product": Op.MULTIPLY, "floordiv": Op.DIVIDE, "least": Op.LEAST, "most": Op.MOST}[x.op]
        return self._fold(op, [self.size(arg) for arg in x.args])

    def _scaled(self, slot: int, scale: int) -> int:
        return slot if scale == 1 else self.compute(Op.MULTIPLY, slot, self.number(scale))

    def _fold(self, op: Op, slots: Sequence[int]) -> int:
        return reduce(lambda a, b: self.compute(op, a, b), slots)
