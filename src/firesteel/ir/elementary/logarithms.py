"""Logarithms and functions built on them. Each writes its argument as `2^e m`, with `m` within sqrt(2) of 1."""

from math import inf, nan

from firesteel.ir.dtypes import F32, F64
from firesteel.ir.elementary.coefficients import LOG, LOG1P, LOG_LONG, LOG_SHORT
from firesteel.ir.elementary.floats import (
    FORMATS,
    LN2,
    LOG2_E,
    bits,
    either_of,
    exact_product,
    exact_sum,
    polynomial,
)
from firesteel.ir.scalar import Scalar, bitcast, const, copysign, fma, sqrt, where

_ROOT_HALF = {F32: 0x3F3504F3, F64: 0x3FE6A09E667F3BCD}  # the bits of sqrt(0.5)
_TWO_THIRDS = (0.6666666666666666, 3.700743415417188e-17)
_LOG10_E = (0.4342944819032518, 1.098319650216765e-17)
_LARGE = 2.0**28  # from here on, 1 is negligible next to x^2


def _split(x: Scalar, subnormals: bool = True) -> tuple[Scalar, Scalar]:
    """`e` and `m`. Both are finite whatever `x` is."""
    dtype = x.dtype
    _, fraction, bias = FORMATS[dtype]
    offset = const(2**fraction + bias, dtype)
    if subnormals:
        tiny = x < 2.0 ** (1 - bias)
        x = where(tiny, x * 2.0**fraction, x)
        offset = where(tiny, offset.value + fraction, offset)
    moved = bits(x) + ((bias << fraction) - _ROOT_HALF[dtype])
    # Under the exponent of 2^fraction, an integer reads as a float. The mask also makes the shift a logical one.
    e = bitcast((moved >> fraction) & (2 * bias + 1) | (bias + fraction << fraction), dtype) - offset
    return e, bitcast((moved & (1 << fraction) - 1) + _ROOT_HALF[dtype], dtype)


def _log_near_one(m: Scalar) -> Scalar:
    f = m - 1
    if m.dtype == F32:
        return fma(f * f, polynomial(f, LOG1P[F32]), f)
    # 2s is f - s f, which keeps the rounding of the quotient out of the leading term.
    s = f / (m + 1)
    square = s * s
    return fma(s, fma(square, polynomial(square, LOG[F64]), -f), f)


def with_log_limits(x: Scalar, result: Scalar) -> Scalar:
    """`result` where `x` is positive and finite, and elsewhere what any logarithm of `x` is."""
    return where(x > 0, where(x < inf, result, x), either_of(x.eq(0), -inf, nan, x.dtype))


def short_log(x: Scalar, unit: float) -> Scalar:
    """`log(x) * unit` for a positive float32, as a float64 that is right to about 37 bits."""
    e, m = _split(x.to(F64), subnormals=False)
    s = (m - 1) / (m + 1)
    return fma(s, polynomial(s * s, [c * unit for c in (2, *LOG_SHORT[F64])]), e * (LN2[F64][0] * unit))


def long_log(x: Scalar) -> tuple[Scalar, Scalar]:
    """The logarithm of a positive float64 as a sum of two, right to about 64 bits."""
    e, m = _split(x)
    f, divisor = m - 1, m + 1
    inverse = 1 / divisor
    s = f * inverse
    s_low = fma(s, divisor - 1 - m, fma(-s, divisor, f)) * inverse
    square, square_low = exact_product(s, s)
    cube, cube_low = exact_product(square, s)
    third, third_low = exact_product(cube, _TWO_THIRDS[0])
    third_low = fma(fma(square_low, s, cube_low), _TWO_THIRDS[0], fma(cube, _TWO_THIRDS[1], third_low))
    whole, whole_low = exact_product(e, LN2[F64][0])
    total, first_loss = exact_sum(whole, s + s)
    total, second_loss = exact_sum(total, third)
    low = fma(s_low, polynomial(square, (2, 2, 2)), third_low) + fma(e, LN2[F64][1], whole_low)
    low = fma(cube * square, polynomial(square, LOG_LONG[F64]), low + (first_loss + second_loss))
    return exact_sum(total, low)


def log(x: Scalar) -> Scalar:
    e, m = _split(x)
    return with_log_limits(x, fma(e, LN2[x.dtype][0], _log_near_one(m)))


def log2(x: Scalar) -> Scalar:
    e, m = _split(x)
    return with_log_limits(x, fma(_log_near_one(m), LOG2_E, e))


def log10(x: Scalar) -> Scalar:
    """With extra precision, so that powers of ten give whole numbers."""
    if x.dtype == F32:
        return with_log_limits(x, short_log(x, _LOG10_E[0]).to(F32))
    high, low = long_log(x)
    return with_log_limits(x, fma(high, _LOG10_E[0], fma(high, _LOG10_E[1], low * _LOG10_E[0])))


def log1p(x: Scalar) -> Scalar:
    rounded = x + 1
    e, m = _split(rounded, subnormals=False)
    lost = (x - (rounded - 1)) / rounded
    return where(x.eq(0), x, with_log_limits(rounded, fma(e, LN2[x.dtype][0], _log_near_one(m) + lost)))


def _log1p_or_doubled(moderate: Scalar, x: Scalar) -> Scalar:
    """`log1p(moderate)`, or `log(2x)` where `x` is large."""
    large = x > _LARGE
    return log1p(where(large, x - 1, moderate)) + either_of(large, LN2[x.dtype][0], 0, x.dtype)


def asinh(x: Scalar) -> Scalar:
    a = abs(x)
    return copysign(_log1p_or_doubled(fma(a, a / (sqrt(fma(a, a, 1)) + 1), a), a), x)


def acosh(x: Scalar) -> Scalar:
    t = x - 1
    return where(x < 1, nan, _log1p_or_doubled(t + sqrt(fma(t, t, t + t)), x))


def atanh(x: Scalar) -> Scalar:
    a = abs(x)
    twice = a + a
    # Near zero, the form whose leading term is exact.
    ratio = where(a < 0.5, twice * a, twice) / (1 - a)
    return copysign(log1p(where(a < 0.5, twice + ratio, ratio)) * 0.5, x)
