"""The functions that need no polynomial."""

from math import inf

from firesteel.ir.dtypes import F32, F64
from firesteel.ir.elementary.floats import FORMATS, bits, either_of, from_libm, is_infinite
from firesteel.ir.scalar import Scalar, apply, bitcast, copysign, fma, sqrt, where


def _length(x: Scalar, y: Scalar) -> Scalar:
    return sqrt(fma(x, x, y * y))


def hypot(x: Scalar, y: Scalar) -> Scalar:
    if x.dtype == F32:
        length = _length(x.to(F64), y.to(F64)).to(F32)
    else:
        size = abs(x) + abs(y)
        huge, tiny = size > 2.0**400, size < 2.0**-400
        scale, back = (where(huge, 1 / step, either_of(tiny, step, 1, F64)) for step in (2.0**600, 2.0**-600))
        length = _length(x * scale, y * scale) * back
    return where(is_infinite(x) | is_infinite(y), inf, length)


def fmod(x: Scalar, y: Scalar) -> Scalar:
    a, b = abs(x), abs(y)
    quotient = a / b
    # Rounding can make the quotient one too large; the remainder is exact either way.
    rest = fma(-apply("trunc", quotient), b, a)
    rest = where(a < b, a, where(rest < 0, rest + b, rest))
    return from_libm("fmod", quotient >= 2.0 ** FORMATS[x.dtype].fraction, copysign(rest, x), x, y)


def nextafter(x: Scalar, y: Scalar) -> Scalar:
    start = bits(where(x.eq(0), copysign(0, y), x))
    inward = ((x > 0) & (y < x)) | ((x < 0) & (y > x))
    moved = bitcast(where(inward, start - 1, start + 1), x.dtype)
    return where((x < y) | (x > y), moved, where(x.eq(y), y, x + y))
