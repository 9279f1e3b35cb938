"""The error function, related functions, and the logarithm of the gamma function."""

import math

from firesteel.ir.dtypes import F32, F64
from firesteel.ir.elementary import logarithms
from firesteel.ir.elementary.coefficients import (
    ERF,
    ERF_AS_TANH,
    ERFC_DOUBLE,
    ERFC_SINGLE,
    EXP2,
    LGAMMA,
    NORMAL_TAIL,
    STIRLING,
)
from firesteel.ir.elementary.exponentials import exp_of_sum, tanh_of_moderate
from firesteel.ir.elementary.floats import FORMATS, as_exponent, at_most, exact_product, from_libm, polynomial
from firesteel.ir.scalar import Scalar, apply, const, copysign, fma, where

# Where erfc rounds to zero, the argument that its polynomial is centred on, and that polynomial.
_ERFC = {F32: (10.1, 2, ERFC_SINGLE[F32]), F64: (27.3, 4, ERFC_DOUBLE[F64])}
_STIRLING_FROM = 8


def _erfc_of_magnitude(x: Scalar) -> Scalar:
    limit, centre, coefficients = _ERFC[x.dtype]
    a = at_most(abs(x), limit)
    t = fma(a / (a + centre), 2, -1)
    # One Newton step on (1 + excess) / (1 + 2a) takes out the roundings of both sums.
    excess, inverse = polynomial(t, coefficients), 1 / fma(a, 2, 1)
    rough = fma(excess, inverse, inverse)
    factor = fma(fma(rough, a * -2, 1 - rough) + excess, inverse, rough)
    return exp_of_sum(*exact_product(-a, a), factor)


def erfc(x: Scalar) -> Scalar:
    tail = _erfc_of_magnitude(x)
    return where(x < 0, 2 - tail, tail)


def erf(x: Scalar) -> Scalar:
    if x.dtype == F32:
        a = at_most(abs(x), 4)
        return copysign(tanh_of_moderate(fma(a, polynomial(a * a, ERF_AS_TANH[F32]), a)), x)
    return where(abs(x) < 1, fma(x, polynomial(x * x, ERF[F64]), x), copysign(1 - _erfc_of_magnitude(x), x))


def _single_normal_tail(a: Scalar) -> Scalar:
    """The probability that a normal variable exceeds `a`, as a power of two. Past 6 it is negligible next to 1."""
    slope = polynomial(a, NORMAL_TAIL[F32])
    rounder = FORMATS[F32].rounder + FORMATS[F32].bias - 1
    rounded = fma(a, slope, rounder)
    fraction = fma(a, slope, rounder - rounded)
    return where(a < 6, polynomial(fraction, (1, *EXP2[F32])) * as_exponent(rounded), 0)


def gelu(x: Scalar) -> Scalar:
    """`x (1 + erf(x / sqrt(2))) / 2`. As in that formula, the negative tail has only absolute accuracy."""
    tail = _single_normal_tail(abs(x)) if x.dtype == F32 else _erfc_of_magnitude(x * math.sqrt(0.5)) * 0.5
    return x * where(x < 0, tail, 1 - tail)


def _lgamma_of_positive(x: Scalar) -> Scalar:
    """Small arguments step to [1, 2) by `gamma(x + 1) = x gamma(x)`; large ones take Stirling's series."""
    steps = const(1, F64)
    for step in range(1, _STIRLING_FROM - 1):
        steps = steps * where(x < step + 1, 1, x - step)
    stepped = (x >= 1) & (x < _STIRLING_FROM)
    logarithm = logarithms.log(where(stepped, steps, x))
    u = x - apply("floor", x)
    small = fma(fma(u, u, -u), polynomial(u - 0.5, LGAMMA[F64]), where(stepped, logarithm, -logarithm))
    inverse = 1 / x
    rest = fma(inverse, polynomial(inverse * inverse, STIRLING[F64]), (math.log(2 * math.pi) - 1) / 2)
    return where(x < _STIRLING_FROM, small, fma(x - 0.5, logarithm - 1, rest))


def lgamma(x: Scalar) -> Scalar:
    wide = x.to(F64)
    return from_libm("lgamma", wide <= 0, _lgamma_of_positive(wide), wide).to(x.dtype)
