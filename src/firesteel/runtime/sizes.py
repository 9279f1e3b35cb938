"""The values of a plan's symbolic sizes in one call."""

from math import prod
from typing import Any

from firesteel.errors import FiresteelError
from firesteel.ir.index import Formula, Index, Shape, terms
from firesteel.ir.scalar import Scalar

_FOLDS: dict[str, Any] = {"product": prod, "least": min, "most": max}


class Sizes(dict[Formula, int]):
    """It starts with the symbols, and remembers each formula that it works out."""

    def of(self, size: Index) -> int:
        return size if isinstance(size, int) else self[size]

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self.of, shape))

    def holds(self, condition: Scalar) -> bool:
        if condition.op == "nonnegative":
            return self.of(condition.args[0]) >= 0
        if condition.op == "const":
            return bool(condition.value)
        parts = map(self.holds, condition.args)
        return not next(parts) if condition.op == "not" else all(parts) if condition.op == "and" else any(parts)

    def __missing__(self, size: Formula) -> int:
        self[size] = value = self._evaluate(size)
        return value

    def _evaluate(self, size: Formula) -> int:
        if size.op == "symbol":
            raise FiresteelError(f"No argument gives the size {size}.")
        if size.op == "sum":
            scales, constant = terms(size)
            return constant + sum(self[term] * scale for term, scale in scales.items())
        operands = self.shape(size.args)
        if size.op in _FOLDS:
            return _FOLDS[size.op](operands)
        quotient, remainder = divmod(operands[0], max(operands[1], 1))
        return remainder if size.op == "mod" else quotient
