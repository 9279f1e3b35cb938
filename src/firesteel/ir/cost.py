"""Cost estimates. They affect speed, never results."""

from collections.abc import Iterable, Mapping
from typing import Any

from firesteel.ir.index import Formula, Index, with_sizes
from firesteel.ir.scalar import FUNCTIONS

Hints = Mapping[Formula, int]

_OPERATIONS = dict.fromkeys(FUNCTIONS, 16) | dict.fromkeys(("div", "rem", "sqrt"), 5) | {"dequantized": 300}
_OPERATIONS |= dict.fromkeys(("const", "read", "load", "tf32"), 0)


def guess(size: Index, hints: Hints) -> int:
    """The value of `size` for the example inputs."""
    return size if isinstance(size, int) else with_sizes(size, hints)


def volume(sizes: Iterable[Index], hints: Hints) -> int:
    total = 1
    for size in sizes:
        total *= guess(size, hints)
    return total


def points(variables: Iterable[Formula], hints: Hints) -> int:
    return volume((variable.extent for variable in variables), hints)


def enclosing(loops: tuple[Formula, ...], free: frozenset[Formula]) -> tuple[Formula, ...]:
    """The loops that remain around an expression once it is moved out of those that it does not depend on."""
    depth = len(loops)
    while depth and loops[depth - 1] not in free:
        depth -= 1
    return loops[:depth]


def operations(node: Any) -> int:
    """About how many instructions one node takes, memory access aside."""
    return 0 if node.dtype == "index" else _OPERATIONS.get(node.op, 1)


def ceil(a: int, b: int) -> int:
    return -(-a // b)


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
