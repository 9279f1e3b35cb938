"""Exponentials and functions built on them. Each writes its argument as `n ln(2) + r`, with a small `r`."""

from firesteel.ir.dtypes import F32, F64
from firesteel.ir.elementary.coefficients import EXP, EXP2, EXPM1, TANH
from firesteel.ir.elementary.floats import (
    FORMATS,
    LN2,
    LOG2_E,
    as_exponent,
    at_least,
    at_most,
    bits,
    horner,
    odd_series,
    polynomial,
)
from firesteel.ir.scalar import Scalar, bitcast, copysign, fma, where

# Just past where exp rounds to zero, and where twice the largest float is reached.
_UNDERFLOW = {F32: -104.5, F64: -746.0}
_OVERFLOW = {F32: 89.5, F64: 710.5}
_NEGLIGIBLE = {F32: -20.0, F64: -40.0}  # below this, exp is negligible next to 1
_TINY = 2.0**-60  # below this, x^2 is negligible next to x


def _whole_part(x: Scalar, scale: float, offset: int) -> tuple[Scalar, Scalar]:
    """A float with `n + offset` in its low bits, and `n`: the whole number nearest to `x * scale`."""
    rounder = FORMATS[x.dtype].rounder + offset
    rounded = fma(x, scale, rounder)
    return rounded, rounded - rounder


def _reduced(x: Scalar, offset: int) -> tuple[Scalar, Scalar]:
    """A float with `n + offset` in its low bits, and `r`."""
    rounded, n = _whole_part(x, LOG2_E, offset)
    high, low = LN2[x.dtype]
    return rounded, fma(n, -low, fma(n, -high, x))


def _scaled(x: Scalar, rounded: Scalar) -> Scalar:
    """`x * 2^n`, where `rounded` holds `n` plus twice the bias. Two factors reach the subnormals and infinity."""
    _, fraction, bias = FORMATS[x.dtype]
    first = (bits(rounded) << fraction - 1) & (2 * bias + 1 << fraction)
    second = (bits(rounded) << fraction) - first
    return x * bitcast(first, x.dtype) * bitcast(second, x.dtype)


def exp(x: Scalar) -> Scalar:
    x = at_most(at_least(x, _UNDERFLOW[x.dtype]), _OVERFLOW[x.dtype])
    rounded, r = _reduced(x, 2 * FORMATS[x.dtype].bias)
    return _scaled(polynomial(r, (1, *EXP[x.dtype])), rounded)


def exp_of_nonpositive(x: Scalar) -> Scalar:
    """The cheapest exp for `x <= 0` or NaN. Results below the normal range may be zero, and that of -inf is."""
    bias, (high, low) = FORMATS[x.dtype].bias, LN2[x.dtype]
    x = at_least(x, -bias * high)
    rounded, n = _whole_part(x, LOG2_E, bias)
    r = fma(n, -high, x)
    if x.dtype == F64:  # the nearest float32 happens to be close enough to ln(2)
        r = fma(n, -low, r)
    return polynomial(r, (1, *EXP[x.dtype])) * as_exponent(rounded)


def exp_of_sum(high: Scalar, low: Scalar, factor: Scalar | None = None) -> Scalar:
    """`exp(high + low) * factor`, with a tiny `low`. Alone, the exponential errs by little more than its rounding."""
    dtype = high.dtype
    low = where(abs(high) < -_UNDERFLOW[dtype], low, 0)
    high = at_most(at_least(high, _UNDERFLOW[dtype]), _OVERFLOW[dtype])
    rounded, n = _whole_part(high, LOG2_E, 2 * FORMATS[dtype].bias)
    r, rest = fma(n, -LN2[dtype][0], high), fma(n, -LN2[dtype][1], low)
    curve = r * r * polynomial(r, EXPM1[dtype])
    growth = r + fma(rest, r + curve, rest + curve)
    return _scaled(growth + 1 if factor is None else fma(growth, factor, factor), rounded)


def exp2(x: Scalar) -> Scalar:
    _, fraction, bias = FORMATS[x.dtype]
    x = at_most(at_least(x, -bias - fraction - 2), bias + 2)
    rounded, n = _whole_part(x, 1, 2 * bias)
    return _scaled(polynomial(x - n, (1, *EXP2[x.dtype])), rounded)


def expm1(x: Scalar) -> Scalar:
    dtype = x.dtype
    rounded, r = _reduced(at_most(at_least(x, _NEGLIGIBLE[dtype]), _OVERFLOW[dtype]), FORMATS[dtype].bias - 2)
    quarter = as_exponent(rounded)  # of 2^n, which may itself overflow
    growth = fma(r * r, polynomial(r, EXPM1[dtype]), r)
    return where(abs(x) < _TINY, x, fma(quarter, growth, quarter - 0.25) * 4)


def sigmoid(x: Scalar) -> Scalar:
    """`1 / (1 + exp(-x))`. As in PyTorch, it is zero once the exponential overflows."""
    dtype = x.dtype
    x = at_most(at_least(x, -_OVERFLOW[dtype]), -_NEGLIGIBLE[dtype])
    rounded, r = _reduced(-x, FORMATS[dtype].bias - 1)
    doubled = polynomial(r, [2 * c for c in (1, *EXP[dtype])])
    return 1 / fma(doubled, as_exponent(rounded), 1)


def tanh_of_moderate(a: Scalar) -> Scalar:
    """tanh for `0 <= a <= 40`, by the addition formula: `tanh(n ln(2) / 2)` is `(2^n - 1) / (2^n + 1)`."""
    rounded, n = _whole_part(a, 2 * LOG2_E, FORMATS[a.dtype].bias)
    r = fma(n, -LN2[a.dtype][0] / 2, a)
    small, power = odd_series(r, r * r, TANH[a.dtype]), as_exponent(rounded)
    below, above = power - 1, power + 1
    return fma(above, small, below) / fma(below, small, above)


def tanh(x: Scalar) -> Scalar:
    return copysign(tanh_of_moderate(at_most(abs(x), 20)), x)


def _hyperbolic(x: Scalar, sign: int) -> Scalar:
    """`(exp(|x|) + sign * exp(-|x|)) / 2`, from the even and odd parts of `exp(r)`, which do not cancel."""
    dtype = x.dtype
    rounded, r = _reduced(at_most(abs(x), _OVERFLOW[dtype]), FORMATS[dtype].bias - 3)
    rising = as_exponent(rounded)  # an eighth of 2^n, which may itself overflow
    falling = sign / 64 / at_most(rising, 1 / _TINY)
    square = r * r
    even, odd = square * horner(square, EXPM1[dtype][::2]), odd_series(r, square, EXPM1[dtype][1::2])
    main = rising + falling
    return (fma(rising - falling, odd, main * even) + main) * 4


def sinh(x: Scalar) -> Scalar:
    return where(abs(x) < _TINY, x, copysign(_hyperbolic(x, -1), x))


def cosh(x: Scalar) -> Scalar:
    return _hyperbolic(x, 1)
