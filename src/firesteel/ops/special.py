"""Special functions, built from the elementary ones."""

import math

from firesteel.ir.dtypes import F64
from firesteel.ir.scalar import Scalar, apply, const, copysign, exp, fma, log, sqrt, where
from firesteel.ops.array import Array
from firesteel.ops.builder import require
from firesteel.ops.pointwise import elementwise, pointwise
from firesteel.ops.promotion import floating
from firesteel.ops.registry import rule

# Winitzki's closed form for the inverse of erf is good to three digits with this constant.
_WINITZKI = 0.147
# B(2k) / 2k for the Bernoulli numbers B, from k = 7 down.
_DIGAMMA_SERIES = (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12)
_DIGAMMA_SHIFT = 10  # from here on, the series is exact to float64


@pointwise("erfinv", to_float=True)
def erfinv(y: Scalar) -> Scalar:
    size = abs(y)
    logarithm = apply("log1p", -size * size)
    t, u = fma(logarithm, 0.5, 2 / (math.pi * _WINITZKI)), logarithm * (-1 / _WINITZKI)
    x = sqrt(u / (sqrt(t * t + u) + t))
    for _ in range(3 if y.dtype == F64 else 2):  # Halley's method triples the digits
        error = where(size < 0.5, apply("erf", x) - size, (1 - size) - apply("erfc", x))
        step = error * exp(x * x) * (math.sqrt(math.pi) / 2)
        x = x - step / fma(x, step, 1)
    return copysign(where(size.eq(1), math.inf, x), y)


@pointwise("digamma", to_float=True)
def digamma(given: Scalar) -> Scalar:
    x = given.to(F64)
    positive = where(x < 0, 1 - x, x)
    far = positive + _DIGAMMA_SHIFT
    inverse_square, series = 1 / (far * far), const(0, F64)
    for coefficient in _DIGAMMA_SERIES:
        series = fma(series, inverse_square, coefficient)
    result = log(far) - 0.5 / far - series * inverse_square
    for step in reversed(range(_DIGAMMA_SHIFT)):
        result = result - 1 / (positive + step if step else positive)
    fraction = x - apply("round", x)
    reflected = where(fraction.ne(0), result - math.pi / apply("tan", fraction * math.pi), math.nan)
    return where(x < 0, reflected, result)


def _trigamma(given: Scalar) -> Scalar:
    """The derivative of `digamma`, term by term."""
    x = given.to(F64)
    positive = where(x < 0, 1 - x, x)
    inverse, series = 1 / (positive + _DIGAMMA_SHIFT), const(0, F64)
    for k, coefficient in zip(range(len(_DIGAMMA_SERIES), 0, -1), _DIGAMMA_SERIES, strict=True):
        series = fma(series, inverse * inverse, 2 * k * coefficient)
    result = inverse + inverse * inverse * fma(series, inverse, 0.5)
    for step in reversed(range(_DIGAMMA_SHIFT)):
        result = result + 1 / ((positive + step) * (positive + step))
    sine = apply("sin", given * math.pi).to(F64)  # rounded as in eager, which decides its size near a pole
    return where(x < 0, math.pi**2 / (sine * sine) - result, result)


@rule("polygamma")
def polygamma(order: int, x: Array) -> Array:
    require(order in (0, 1), "it takes the orders 0 and 1")
    return elementwise(_trigamma if order else digamma, x, dtype=floating(x.dtype))
