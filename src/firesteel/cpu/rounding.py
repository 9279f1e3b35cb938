"""Rotating a group of a row and rounding it to bytes, for a product with a quantised weight."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from firesteel.cpu.code import Code, Reg, constant

WHOLE = 1.5 * 2**23  # a small number that is added to this is rounded, and lies in the low bits of the sum
WHOLE_BITS = 0x4B400000
_SMALLEST = 1e-35  # whose inverse is still finite when multiplied by 127


class Rounded(NamedTuple):
    values: list[Reg]  # vectors of 32-bit integers, from -127 to 127
    scale: Reg  # NaN if an element is not finite


def rounded_group(code: Code, vectors: list[Reg]) -> Rounded:
    vectors = _rotated(code, vectors)
    # As integers, the sizes of floats are in order, with NaN above them all.
    sizes = [code.binary("and", code.reinterpret(x, "i32"), 0x7FFFFFFF) for x in vectors]
    sizes[0] = code.intrinsic("smax", sizes[0], code.reinterpret(constant(_SMALLEST, "float"), "i32"))
    largest = code.reinterpret(folded(code, sizes, lambda a, b: code.intrinsic("smax", a, b)), "float")
    inverse = code.binary("fdiv", 127, largest)
    words = [code.reinterpret(code.intrinsic("fma", x, inverse, WHOLE), "i32") for x in vectors]
    # An infinite scale would give infinities of arbitrary sign.
    scale = code.intrinsic("fma", largest, 1 / 127, code.binary("fsub", largest, largest))
    return Rounded([code.binary("sub", x, WHOLE_BITS) for x in words], scale)


def _rotated(code: Code, vectors: list[Reg]) -> list[Reg]:
    """The fast Walsh-Hadamard transform: between vectors, and then within each."""
    lanes = vectors[0].lanes
    for gap in (1 << bit for bit in range(len(vectors).bit_length() - 1)):
        vectors = [
            code.binary("fsub" if at & gap else "fadd", vectors[at & ~gap], vectors[at | gap])
            for at in range(len(vectors))
        ]
    for gap in (1 << bit for bit in range(lanes.bit_length() - 1)):
        signs = [constant(-1 if at & gap else 1, "float") for at in range(lanes)]
        factors, partners = Reg(f"<{', '.join(map(str, signs))}>", "float", lanes), [at ^ gap for at in range(lanes)]
        vectors = [code.intrinsic("fma", x, factors, code.shuffle(x, x, partners)) for x in vectors]
    return vectors


def folded(code: Code, vectors: list[Reg], combine: Callable[[Reg, Reg], Reg]) -> Reg:
    x = reduce(combine, vectors)
    while x.lanes > 1:
        x = combine(code.shuffle(x, x, range(x.lanes // 2)), code.shuffle(x, x, range(x.lanes // 2, x.lanes)))
    return x
