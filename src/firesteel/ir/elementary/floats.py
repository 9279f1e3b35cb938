"""What the functions share: the two formats, bit tricks, polynomials and exact sums."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from firesteel.ir.dtypes import F32, F64, I32, I64, DType
from firesteel.ir.scalar import Operand, Scalar, bitcast, const, fma, make, where


class Format(NamedTuple):
    integer: DType  # of the same width
    fraction: int  # how many bits lie below the exponent
    bias: int

    @property
    def rounder(self) -> float:
        """Adding this rounds a float to a whole number, which the low bits of the sum then hold."""
        return 1.5 * 2.0**self.fraction


FORMATS = {F32: Format(I32, 23, 127), F64: Format(I64, 52, 1023)}
# Each as a sum of floats: the nearest one, and then what is left.
LN2 = {F32: (0.6931472, -1.9046542e-09), F64: (0.6931471805599453, 2.3190468138462996e-17)}
HALF_PI = {
    F32: (1.5707964, -4.371139e-08, -1.7151245e-15),
    F64: (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
}
LOG2_E = 1.4426950408889634


def bits(x: Scalar) -> Scalar:
    return bitcast(x, FORMATS[x.dtype].integer)


def as_exponent(rounded: Scalar) -> Scalar:
    """The power of two whose biased exponent is in the low bits of `rounded`."""
    return bitcast(bits(rounded) << FORMATS[rounded.dtype].fraction, rounded.dtype)


def at_most(x: Scalar, top: float) -> Scalar:
    """One instruction, where `minimum` takes several. A NaN in `x` stays."""
    return where(x > top, top, x)


def at_least(x: Scalar, bottom: float) -> Scalar:
    return where(x < bottom, bottom, x)


def either_of(condition: Scalar, a: float, b: float, dtype: DType) -> Scalar:
    return where(condition, const(a, dtype), b)


def is_infinite(x: Scalar) -> Scalar:
    return abs(x).eq(inf)


def sign_bit(x: Scalar) -> Scalar:
    return bits(x) & bits(const(-0.0, x.dtype))


def flipped(x: Scalar, sign: Scalar) -> Scalar:
    """`x`, negated where the integer `sign` has its top bit set. Its other bits are zero."""
    return bitcast(bits(x) ^ sign, x.dtype)


def horner(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    total = const(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient)
    return total


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """The coefficients run from the constant up. A long one becomes two chains that run side by side."""
    if len(coefficients) < 8:
        return horner(x, coefficients)
    square = x * x
    rest = fma(horner(square, coefficients[2::2]), x, horner(square, coefficients[1::2]))
    return fma(rest, x, coefficients[0])


def odd_series(x: Scalar, square: Scalar, coefficients: Sequence[float]) -> Scalar:
    """`x + x^3 P(x^2)`."""
    return fma(x * square, polynomial(square, coefficients), x)


def exact_sum(large: Scalar, small: Scalar) -> tuple[Scalar, Scalar]:
    """The rounded sum and what the rounding lost. `large` is the larger in magnitude, or zero."""
    total = large + small
    return total, small - (total - large)


def exact_product(a: Scalar, b: Operand) -> tuple[Scalar, Scalar]:
    """The rounded product and what the rounding lost."""
    product = a * b
    return product, fma(a, b, -product)


def from_libm(name: str, rare: Scalar, quick: Scalar, *operands: Scalar) -> Scalar:
    """`quick`, but the C library's answer in the lanes where `rare` holds."""
    return make("libm", quick.dtype, name + "f" * (quick.dtype == F32), rare, quick, *operands)
