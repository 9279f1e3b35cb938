"""Python ints among the arguments. The guards that compute with them become instructions, which are exact."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from firesteel.errors import UnsupportedError
from firesteel.ir import access
from firesteel.ir.bytecode import Op
from firesteel.ir.index import Index
from firesteel.ir.signature import Guard, Known, Object, Pattern, Plain, Same, Size
from firesteel.runtime.table import Table

_LARGEST = 1 << 62  # a call with a larger number is refused, so no result has saturated


class Numbers:
    """`arguments` has the pattern of each slot that holds a number.

    A call matches if each slot in `sizes` has that value, and none in `margins` is negative.
    """

    def __init__(self, table: Table, arguments: Mapping[int, Pattern], guards: Sequence[Guard]) -> None:
        self._table, self._registers = table, dict[int, int]()
        self.sizes: list[tuple[int, Index]] = []
        self.margins: list[int] = []
        for slot, pattern in arguments.items():
            self._expect(slot, pattern)
        for guard in guards:
            try:
                self._follow(guard.operation, [*map(self._operand, guard.operands)], guard)
            except LookupError:
                cause = (
                    f"its Python code depends on {guard.name or 'an argument'}, in a way that a library cannot follow"
                )
                raise UnsupportedError(f"{cause} ({guard.line}). Compute that outside, or with tensors") from None

    def _operand(self, x: Pattern) -> int:
        return self._registers[x.register] if isinstance(x, Known) else self._table.number(_integer(x))

    def _expect(self, slot: int, pattern: Pattern) -> None:
        if isinstance(pattern, Object) and pattern.kind is int:
            self._registers[pattern.register] = slot
            self.margins.append(self._within(slot, _LARGEST))
        else:
            self.sizes.append((slot, pattern.value if isinstance(pattern, Size) else _integer(pattern)))

    def _follow(self, operation: Any, operands: list[int], guard: Guard) -> None:
        if (margin := self._test(operation, *operands)) is not None:
            self.margins.append(margin if _integer(guard.expected) else self._opposite(margin))
            return
        if operation in (operator.floordiv, operator.mod):
            self.margins.append(self._table.difference(operands[1], self._table.number(1)))
        self._expect(self._result(operation, *operands), guard.expected)

    def _result(self, operation: Any, *operands: int) -> int:
        table, compute = self._table, self._table.compute
        results: dict[tuple[Any, int], Any] = {
            (access.itself, 1): lambda a: a,
            (operator.neg, 1): lambda a: table.difference(table.zero, a),
            (abs, 1): lambda a: compute(Op.MOST, a, table.difference(table.zero, a)),
            (operator.add, 2): lambda a, b: compute(Op.ADD, a, b),
            (operator.sub, 2): table.difference,
            (operator.mul, 2): lambda a, b: compute(Op.MULTIPLY, a, b),
            (operator.floordiv, 2): lambda a, b: compute(Op.DIVIDE, a, b),
            (operator.mod, 2): lambda a, b: table.difference(a, compute(Op.MULTIPLY, compute(Op.DIVIDE, a, b), b)),
            (min, 2): lambda a, b: compute(Op.LEAST, a, b),
            (max, 2): lambda a, b: compute(Op.MOST, a, b),
        }
        return results[abs if operation is operator.abs else operation, len(operands)](*operands)

    def _test(self, operation: Any, *operands: int) -> int | None:
        """A number that is negative exactly when the answer is False. None if the operation is no test."""
        table, no = self._table, self._opposite
        tests: dict[Any, Any] = {
            access.is_small: lambda a: self._within(a, access.SMALL),
            operator.truth: lambda a: no(table.equality(a, table.zero)),
            operator.eq: table.equality,
            operator.ne: lambda a, b: no(table.equality(a, b)),
            operator.ge: table.difference,
            operator.le: lambda a, b: table.difference(b, a),
            operator.lt: lambda a, b: no(table.difference(a, b)),
            operator.gt: lambda a, b: no(table.difference(b, a)),
        }
        return tests[operation](*operands) if operation in tests else None

    def _opposite(self, margin: int) -> int:
        return self._table.difference(self._table.number(-1), margin)

    def _within(self, slot: int, bound: int) -> int:
        """The margin of `-bound < slot < bound`."""
        return self._table.difference(self._table.number(bound - 1), self._result(abs, slot))


def _integer(x: Pattern) -> int:
    if not isinstance(x, (Plain, Same)) or type(x.value) not in (int, bool) or abs(x.value) >= _LARGEST:
        raise LookupError(x)
    return int(x.value)
