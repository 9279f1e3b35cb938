"""`pow`, whose logarithm needs more bits than its result has."""

from math import inf, nan

from firesteel.ir.dtypes import F32, F64
from firesteel.ir.elementary.coefficients import EXP2_SHORT
from firesteel.ir.elementary.exponentials import exp_of_sum
from firesteel.ir.elementary.floats import FORMATS, LOG2_E, as_exponent, at_least, at_most, exact_product, horner
from firesteel.ir.elementary.logarithms import long_log, short_log
from firesteel.ir.scalar import Scalar, apply, copysign, fma, where


def _with_limits(a: Scalar, logarithm: Scalar) -> Scalar:
    return where(a.eq(0), -inf, where(a < inf, logarithm, a))


def _single_power(a: Scalar, y: Scalar) -> Scalar:
    exponent = _with_limits(a.to(F64), short_log(a, LOG2_E)) * y.to(F64)
    exponent = at_most(at_least(exponent, -200), 200)
    rounder = FORMATS[F64].rounder + FORMATS[F64].bias
    rounded = fma(exponent, 1, rounder)
    return (horner(exponent - (rounded - rounder), (1, *EXP2_SHORT[F64])) * as_exponent(rounded)).to(F32)


def _double_power(a: Scalar, y: Scalar) -> Scalar:
    high, low = long_log(a)
    exponent, lost = exact_product(_with_limits(a, high), y)
    return exp_of_sum(exponent, fma(low, y, lost))


def _is_whole(x: Scalar) -> Scalar:
    return apply("trunc", x).eq(x)


def pow(x: Scalar, y: Scalar) -> Scalar:
    a = abs(x)
    magnitude = (_single_power if x.dtype == F32 else _double_power)(a, y)
    magnitude = where(y.eq(0) | a.eq(1), 1, magnitude)
    signed = where(_is_whole(y * 0.5), magnitude, copysign(magnitude, x))
    return where(_is_whole(y), signed, where((x < 0) & (x > -inf), nan, magnitude))
