"""The circular functions and their inverses."""

import math
from math import inf

from firesteel.ir.dtypes import BYTES, F32, F64
from firesteel.ir.elementary.coefficients import ASIN, ATAN, COS, SIN
from firesteel.ir.elementary.floats import (
    FORMATS,
    HALF_PI,
    bits,
    either_of,
    flipped,
    from_libm,
    odd_series,
    polynomial,
    sign_bit,
)
from firesteel.ir.scalar import Scalar, const, copysign, fma, sqrt, where

_HUGE = {F32: 2.0**18, F64: 2.0**40}  # beyond this, three floats do not hold enough of pi


def _in_quadrant(x: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """For `|x| = n pi / 2 + r`: an integer with `n` in its low bits, `sin(r)` and `cos(r)`."""
    dtype, r = x.dtype, abs(x)
    rounded = fma(r, 2 / math.pi, FORMATS[dtype].rounder)
    n = rounded - FORMATS[dtype].rounder
    for part in HALF_PI[dtype]:
        r = fma(n, -part, r)
    square = r * r
    return bits(rounded), odd_series(r, square, SIN[dtype]), fma(square, polynomial(square, COS[dtype]), 1)


def _turned(quadrant: Scalar, sine: Scalar, cosine: Scalar) -> Scalar:
    """The sine of an angle that is `quadrant` right angles further on."""
    sign = (quadrant & 2) << 8 * BYTES[sine.dtype] - 2
    return flipped(where((quadrant & 1).eq(0), sine, cosine), sign)


def _unless_huge(name: str, x: Scalar, quick: Scalar) -> Scalar:
    return from_libm(name, abs(x) > _HUGE[x.dtype], quick, x)


def sin(x: Scalar) -> Scalar:
    return _unless_huge("sin", x, flipped(_turned(*_in_quadrant(x)), sign_bit(x)))


def cos(x: Scalar) -> Scalar:
    quadrant, sine, cosine = _in_quadrant(x)
    return _unless_huge("cos", x, _turned(quadrant + 1, sine, cosine))


def tan(x: Scalar) -> Scalar:
    quadrant, sine, cosine = _in_quadrant(x)
    even = (quadrant & 1).eq(0)
    return _unless_huge("tan", x, flipped(where(even, sine, -cosine) / where(even, cosine, sine), sign_bit(x)))


def _plus_right_angles(angle: Scalar, count: Scalar) -> Scalar:
    high, low, _ = HALF_PI[angle.dtype]
    return fma(count, high, fma(count, low, angle))


def _small_arcsine(x: Scalar) -> tuple[Scalar, Scalar]:
    """Whether `|x| > 0.5`; and if so `acos(|x|)`, or else `asin(|x|)`."""
    a = abs(x)
    outer = a > 0.5
    square = where(outer, fma(a, -0.5, 0.5), a * a)
    return outer, odd_series(where(outer, sqrt(square) * 2, a), square, ASIN[x.dtype])


def asin(x: Scalar) -> Scalar:
    outer, angle = _small_arcsine(x)
    return copysign(where(outer, _plus_right_angles(-angle, const(1, x.dtype)), angle), x)


def acos(x: Scalar) -> Scalar:
    outer, angle = _small_arcsine(x)
    angle = flipped(angle, sign_bit(x))
    count = where(outer, either_of(x < 0, 2, 0, x.dtype), 1)
    return _plus_right_angles(where(outer, angle, -angle), count)


def _small_arctangent(rise: Scalar, run: Scalar) -> tuple[Scalar, Scalar]:
    """The angle of non-negative `rise` and `run`, as a small angle and a count of right angles."""
    dtype = rise.dtype
    steep = rise > run
    short, long = where(steep, run, rise), where(steep, rise, run)
    diagonal = (short + short > long) | short.eq(inf)
    scale = either_of(long > 1, 0.5, 1, dtype)  # keeps the sum finite
    above = where(diagonal, (short - long) * scale, short)
    below = where(diagonal, fma(short, scale, long * scale), long)
    t = where(short.eq(long), 0, above / below)
    angle = odd_series(t, t * t, ATAN[dtype])
    return where(steep, -angle, angle), where(diagonal, 0.5, either_of(steep, 1, 0, dtype))


def atan(x: Scalar) -> Scalar:
    a = abs(x)
    steep, diagonal = a > 2, a > 0.5
    above = where(steep, -1, where(diagonal, a - 1, a))
    t = above / where(steep, a, where(diagonal, a + 1, 1))
    count = where(steep, 1, either_of(diagonal, 0.5, 0, x.dtype))
    return copysign(_plus_right_angles(odd_series(t, t * t, ATAN[x.dtype]), count), x)


def atan2(y: Scalar, x: Scalar) -> Scalar:
    angle, count = _small_arctangent(abs(y), abs(x))
    leftward = bits(x) < 0
    return copysign(_plus_right_angles(where(leftward, -angle, angle), where(leftward, 2 - count, count)), y)
