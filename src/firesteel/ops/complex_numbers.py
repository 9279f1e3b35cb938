"""Arithmetic on one complex element. Infinities, NaN and signed zeros follow eager's CPU kernels, and so C99."""

from math import inf, nan
from typing import NamedTuple

from firesteel.ir import scalar
from firesteel.ir.dtypes import F32
from firesteel.ir.scalar import Operand, Scalar, apply, const, copysign, isnan, where


class Complex(NamedTuple):
    re: Scalar
    im: Scalar


def real(x: Operand, like: Scalar) -> Complex:
    return Complex(scalar.lift(x, like.dtype), const(0, like.dtype))


def choose(condition: Scalar, a: Complex, b: Complex) -> Complex:
    return Complex(where(condition, a.re, b.re), where(condition, a.im, b.im))


def _is_inf(x: Scalar) -> Scalar:
    return abs(x).eq(inf)


def is_infinite(z: Complex) -> Scalar:
    return _is_inf(z.re) | _is_inf(z.im)


def equal(a: Complex, b: Complex) -> Scalar:
    return a.re.eq(b.re) & a.im.eq(b.im)


def negative(z: Complex) -> Complex:
    return Complex(-z.re, -z.im)


def conjugate(z: Complex) -> Complex:
    return Complex(z.re, -z.im)


def add(a: Complex, b: Complex) -> Complex:
    return Complex(a.re + b.re, a.im + b.im)


def multiply(a: Complex, b: Complex) -> Complex:
    return Complex(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)


def divide(a: Complex, b: Complex) -> Complex:
    """Smith's method, which squares nothing and so does not overflow early."""
    is_wide = abs(b.re) >= abs(b.im)
    large, small = where(is_wide, b.re, b.im), where(is_wide, b.im, b.re)
    is_zero = is_wide & large.eq(0)
    ratio = small / large
    scale = 1 / where(is_zero, 0, large + small * ratio)
    wide = Complex(a.re + a.im * ratio, a.im - a.re * ratio)
    top = choose(is_zero, a, choose(is_wide, wide, Complex(a.re * ratio + a.im, a.im * ratio - a.re)))
    return Complex(top.re * scale, top.im * scale)


def reciprocal(z: Complex) -> Complex:
    return divide(real(1, z.re), z)


def magnitude(z: Complex) -> Scalar:
    return apply("hypot", z.re, z.im)


def angle(z: Complex) -> Scalar:
    return apply("atan2", z.im, z.re)


def sign(z: Complex) -> Complex:
    size = magnitude(z)
    return choose(size.eq(0), real(0, size), Complex(z.re / size, z.im / size))


def polar(size: Scalar, turn: Scalar) -> Complex:
    return Complex(size * apply("cos", turn), size * apply("sin", turn))


def exp(z: Complex) -> Complex:
    # Where the magnitude alone would overflow, its fourth root is applied four times.
    is_large = z.re > (88 if z.re.dtype == F32 else 709)
    factor = scalar.exp(where(is_large, z.re * 0.25, z.re))
    re, im = (where(is_large, x * factor * factor * factor, x) for x in polar(factor, z.im))
    has_no_angle = _is_inf(z.re) & ~(abs(z.im) < inf)
    limit = Complex(factor, where(z.re < 0, copysign(0, z.im), nan))
    return choose(has_no_angle, limit, Complex(re, where(z.im.eq(0), z.im, im)))


def log(z: Complex) -> Complex:
    large, small = scalar.maximum(abs(z.re), abs(z.im)), scalar.minimum(abs(z.re), abs(z.im))
    ratio = where(small.eq(0), 0, small / large)
    # Near the unit circle, the two terms of the general form would cancel.
    is_near = (large > 0.5) & (large < 2)
    excess = where(is_near, scalar.fma(small, small, (large - 1) * (large + 1)), ratio * ratio)
    re = where(is_near, 0, scalar.log(large)) + apply("log1p", excess) * 0.5
    return Complex(where(is_infinite(z), inf, re), angle(z))


def sqrt(z: Complex) -> Complex:
    # A power of four keeps the sum below from overflowing, and from being subnormal.
    is_large = (abs(z.re) > 1) | (abs(z.im) > 1)
    scale = where(is_large, const(0.25, z.re.dtype), 2.0**60)
    root = scalar.sqrt((abs(z.re * scale) + magnitude(Complex(z.re * scale, z.im * scale))) * 0.5)
    root = root * where(is_large, const(2, root.dtype), 2.0**-30)
    root = where(_is_inf(z.im), inf, root)
    other = where(root.eq(0), 0, where(_is_inf(z.im), inf, abs(z.im) / (root * 2)))
    re, im = choose(z.re < 0, Complex(other, root), Complex(root, other))
    return Complex(re, copysign(im, z.im))


def _multiply_keeping_infinities(a: Complex, b: Complex) -> Complex:
    """C99's product, in which an infinite operand gives an infinity where both parts would be NaN."""

    def direction(z: Complex) -> Complex:
        return Complex(*(where(is_infinite(z) | isnan(x), copysign(_is_inf(x).to(x.dtype), x), x) for x in z))

    plain, (re, im) = multiply(a, b), multiply(direction(a), direction(b))
    infinite = is_infinite(a) | is_infinite(b)
    overflows = _is_inf(a.re * b.re) | _is_inf(a.im * b.im) | _is_inf(a.re * b.im) | _is_inf(a.im * b.re)
    return choose(isnan(plain.re) & isnan(plain.im) & (infinite | overflows), Complex(re * inf, im * inf), plain)


def power(z: Complex, exponent: Complex) -> Complex:
    return exp(_multiply_keeping_infinities(exponent, log(z)))
