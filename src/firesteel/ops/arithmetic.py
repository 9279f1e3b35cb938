"""Sums, products, quotients, powers, signs and rounding."""

import math
from collections.abc import Callable
from typing import Any

from firesteel.ir import dtypes
from firesteel.ir.calls import Failure
from firesteel.ir.dtypes import BOOL, F16, F32, F64, FLOATS, HALVES, INTEGERS
from firesteel.ir.index import Index
from firesteel.ir.scalar import Operand, Scalar, apply, binary, const, copysign, isnan, sqrt, where
from firesteel.ops.array import Array
from firesteel.ops.builder import check, compute, copy, require, same
from firesteel.ops.pointwise import ANY, NUMBERS, elementwise, pointwise, require_alike, select
from firesteel.ops.promotion import (
    Argument,
    category,
    dtype_of,
    element,
    floating,
    require_fits,
    result_type,
    shape_of,
    wide,
)
from firesteel.ops.registry import rule
from firesteel.ops.strides import axis_of, broadcast_shapes, replaced
from firesteel.ops.zeros import is_symbolic_zero, zero_if

LARGEST_UNROLLED_POWER = 16  # each multiplication adds up to half a unit in the last place


def _scaled_sum(op: str, a: Argument, b: Argument, alpha: Any) -> Array:
    dtype = result_type(a, b)
    require(category(dtype_of(alpha)) <= max(category(dtype), 1), "alpha must be an integer")
    require(dtype == BOOL or dtype_of(alpha) != BOOL, "alpha must not be a bool")
    require_fits(alpha, dtype)
    result = elementwise(lambda x, y: binary(op, x, y * wide(element(alpha, (), dtype))), a, b)
    return zero_if(is_symbolic_zero(a) and is_symbolic_zero(b), result)


@rule("add")
def add(a: Argument, b: Argument, alpha: Argument = 1) -> Array:
    return _scaled_sum("add", a, b, alpha)


@rule("sub")
def sub(a: Argument, b: Argument, alpha: Argument = 1) -> Array:
    require(BOOL not in (dtype_of(a), dtype_of(b)), "bools cannot be subtracted")
    return _scaled_sum("sub", a, b, alpha)


@rule("rsub")
def rsub(a: Argument, b: Argument, alpha: Argument = 1) -> Array:
    return sub(b, a, alpha)


@rule("mul")
def mul(a: Argument, b: Argument) -> Array:
    return zero_if(is_symbolic_zero(a) or is_symbolic_zero(b), elementwise(lambda x, y: x * y, a, b, exact_scalar=True))


def _opposed(rest: Scalar, divisor: Scalar) -> Scalar:
    """Whether the remainder of a truncating division has the opposite sign to the divisor."""
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


def _truncated_rest(a: Scalar, b: Scalar) -> Scalar:
    return apply("fmod", a, b) if a.dtype in FLOATS else binary("rem", a, b)


def _floored_rest(a: Scalar, b: Scalar) -> Scalar:
    rest = _truncated_rest(a, b)
    return where(_opposed(rest, b), rest + b, rest)


def _floored_quotient(a: Scalar, b: Scalar) -> Scalar:
    rest = _truncated_rest(a, b)
    if a.dtype not in FLOATS:
        return a / b - _opposed(rest, b).to(a.dtype)
    # floor(a / b) would be one too high where the quotient rounds up to a whole number.
    near = (a - rest) / b - _opposed(rest, b).to(a.dtype)
    whole = apply("floor", near)
    whole = where(near - whole > 0.5, whole + 1, whole)
    return where(b.eq(0), a / b, where(near.eq(0), copysign(0, a / b), whole))


def _dividing(function: Callable[..., Scalar], a: Argument, b: Argument, exact_scalar: bool = False) -> Array:
    dtype = result_type(a, b)
    require(dtype in NUMBERS, "bools cannot be divided")
    known = isinstance(b, (int, float))
    require(not (dtype in INTEGERS and known and element(b, (), dtype).value == 0), "division by zero")
    result = elementwise(function, a, b, exact_scalar=exact_scalar)
    if dtype in INTEGERS and not known and 0 not in result.shape:
        check(shape_of(b), lambda *at: element(b, at, dtype).ne(0), Failure("RuntimeError", "ZeroDivisionError"))
    return result


@rule("div")
def div(a: Argument, b: Argument, rounding_mode: str | None = None) -> Array:
    dtype = result_type(a, b)
    if rounding_mode is None:
        quotient = elementwise(lambda x, y: x / y, a, b, dtype=floating(dtype), exact_scalar=True)
        return zero_if(is_symbolic_zero(a), quotient)
    if rounding_mode == "floor":
        return floor_divide(a, b)
    require(rounding_mode == "trunc", "unknown rounding mode")
    rounded = dtype if any(size != 1 for size in shape_of(b)) else dtypes.widened(dtype)
    return _dividing(lambda x, y: trunc(wide((x / y).to(rounded))), a, b, exact_scalar=True)


@rule("floor_divide")
def floor_divide(a: Argument, b: Argument) -> Array:
    return _dividing(_floored_quotient, a, b, exact_scalar=True)


@rule("remainder")
def remainder(a: Argument, b: Argument) -> Array:
    return _dividing(_floored_rest, a, b)


@rule("fmod")
def fmod(a: Argument, b: Argument) -> Array:
    return _dividing(_truncated_rest, a, b)


def whole_power(x: Scalar, exponent: int) -> Scalar:
    result = const(1, x.dtype)
    for bit in f"{exponent:b}":
        result = result if result.op == "const" and result.value == 1 else result * result
        result = x * result if bit == "1" else result
    return result


def constant_power(x: Scalar, exponent: float) -> Scalar:
    if exponent in (0.5, -0.5):
        return sqrt(x) if exponent > 0 else 1 / sqrt(x)
    if exponent == -2:
        return 1 / (x * x)
    if abs(exponent) <= LARGEST_UNROLLED_POWER and exponent == int(exponent):
        return whole_power(x if exponent >= 0 else 1 / x, abs(int(exponent)))
    return apply("pow", x, exponent)


def _power(x: Scalar, exponent: Scalar) -> Scalar:
    if x.dtype in FLOATS:
        return apply("pow", x, exponent)
    result, square = const(1, x.dtype), x
    for bit in range(int(dtypes.highest(x.dtype)).bit_length()):
        result, square = where((exponent & (1 << bit)).ne(0), result * square, result), square * square
    return where((exponent < 0) & abs(x).ne(1), 0, result)


@rule("pow.Tensor_Tensor")
def power(x: Argument, exponent: Argument) -> Array:
    require(result_type(x, exponent) in NUMBERS, "bools have no powers")
    return elementwise(_power, x, exponent)


@rule("pow.Scalar")
def power_with_base(base: Argument, exponent: Array) -> Array:
    return copy(power(base, exponent))


@rule("pow.Tensor_Scalar")
def power_with_exponent(x: Array, exponent: Argument) -> Array:
    dtype = result_type(x, exponent)
    require(dtype in NUMBERS, "bools have no powers")
    require_fits(exponent, dtype)
    if not isinstance(exponent, (int, float)):
        require(dtype in FLOATS, "the exponent may be negative")
        return elementwise(_power, x, exponent)
    require(x.dtype in FLOATS or isinstance(exponent, float) or exponent >= 0, "a negative power of an integer")
    if dtype in INTEGERS:
        return elementwise(lambda base: whole_power(base, int(exponent)), x, dtype=dtype)
    if dtype in HALVES and (dtype == F16 or abs(exponent) != 0.5) and exponent % 1:
        return elementwise(_power, x, exponent)
    return elementwise(lambda base: constant_power(base, exponent), x, dtype=dtype)


@pointwise("addcmul", takes=NUMBERS)
def addcmul(x: Scalar, a: Scalar, b: Scalar, /, value: Operand = 1) -> Scalar:
    return x + a * value * b


@rule("addcdiv")
def addcdiv(x: Array, a: Array, b: Array, value: Argument = 1) -> Array:
    require(result_type(a, b) in FLOATS, "addcdiv does not divide integers")
    require_fits(value, result_type(x, a, b))
    return elementwise(lambda x, a, b: x + a * element(value, (), a.dtype) / b, x, a, b)


@rule("lerp")
def lerp(start: Array, end: Array, weight: Argument) -> Array:
    def between(a: Scalar, b: Scalar, w: Scalar) -> Scalar:
        return where(abs(w) < 0.5, a + w * (b - a), b - (b - a) * (1 - w))

    dtype = require_alike(start, end, weight if shape_of(weight) else None)
    require(result_type(start, end, weight) == dtype, "the weight has a wider type")
    require_fits(weight, dtype)
    return elementwise(between, start, end, weight, dtype=dtype, exact_scalar=not isinstance(weight, Array))


@rule("linalg_cross")
def cross(a: Array, b: Array, dim: int = -1) -> Array:
    dtype, axis = require_alike(a, b, takes=NUMBERS - HALVES), axis_of(dim, a.rank)
    require(a.rank == b.rank > 0 and same(a.shape[axis], 3) and same(b.shape[axis], 3), "cross takes 3-vectors")

    def body(*at: Index) -> Scalar:
        second, third = (replaced(at, axis, (at[axis] + step) % 3) for step in (1, 2))
        return a.at(*second) * b.at(*third) - a.at(*third) * b.at(*second)

    return compute(broadcast_shapes(a.shape, b.shape), dtype, body)


@pointwise("neg", takes=NUMBERS)
def neg(x: Scalar) -> Scalar:
    return -x


@pointwise("abs", takes=NUMBERS)
def absolute(x: Scalar) -> Scalar:
    return x if x.dtype == dtypes.U8 else abs(x)


@pointwise("sign", "sgn", takes=ANY)
def sign(x: Scalar) -> Scalar:
    return x if x.dtype == BOOL else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@pointwise("copysign", to_float=True)
def with_sign(magnitude: Scalar, source: Scalar) -> Scalar:
    return copysign(magnitude, source)


@pointwise("reciprocal", to_float=True)
def reciprocal(x: Scalar) -> Scalar:
    return 1 / x


@pointwise("angle", to_float=True)
def angle(x: Scalar) -> Scalar:
    return where(isnan(x), x, select(x < 0, math.pi, 0, x))


def _rounding(name: str) -> Callable[[Scalar], Scalar]:
    return lambda x: apply(name, x) if x.dtype in FLOATS else x


pointwise("floor", takes=NUMBERS)(_rounding("floor"))
pointwise("ceil", takes=NUMBERS)(_rounding("ceil"))
trunc = pointwise("trunc", takes=NUMBERS)(_rounding("trunc"))
round_to_even = pointwise("round.default", takes=NUMBERS)(_rounding("round"))


@rule("round.decimals")
def round_to_decimals(x: Array, decimals: int) -> Array:
    require_alike(x)
    require(abs(decimals) <= 300, "too many decimals")
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return elementwise(lambda e: round_to_even(e / scale) * scale, x)
    return elementwise(lambda e: round_to_even(e * scale) / scale, x)


@pointwise("frac")
def frac(x: Scalar) -> Scalar:
    return x - trunc(x)


@pointwise("nextafter", takes=(F32, F64))
def nextafter(x: Scalar, toward: Scalar) -> Scalar:
    return apply("nextafter", x, toward)
