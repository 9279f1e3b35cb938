"""Comparisons, logic, bit operations, and choosing between values."""

import math
import sys

from firesteel.ir import dtypes, scalar
from firesteel.ir.dtypes import BOOL, FLOATS, INTEGERS
from firesteel.ir.index import Index, dense_strides
from firesteel.ir.scalar import FALSE, Operand, Scalar, isnan, where
from firesteel.ops import strides
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, require
from firesteel.ops.pointwise import ANY, BITS, NUMBERS, elementwise, pointwise, require_alike
from firesteel.ops.promotion import LARGEST, Argument, dtype_of, element, require_fits, result_type, shape_of, wide
from firesteel.ops.registry import rule

pointwise("eq", takes=ANY, gives=BOOL)(lambda a, b: a.eq(b))
pointwise("ne", takes=ANY, gives=BOOL)(lambda a, b: a.ne(b))
pointwise("lt", takes=ANY, gives=BOOL)(lambda a, b: a < b)
pointwise("le", takes=ANY, gives=BOOL)(lambda a, b: a <= b)
pointwise("gt", takes=ANY, gives=BOOL)(lambda a, b: a > b)
pointwise("ge", takes=ANY, gives=BOOL)(lambda a, b: a >= b)

pointwise("isnan", takes=ANY, gives=BOOL)(isnan)
pointwise("isinf", takes=ANY, gives=BOOL)(lambda x: abs(x).eq(math.inf) if x.dtype in FLOATS else FALSE)
pointwise("isposinf", takes=ANY, gives=BOOL)(lambda x: x.eq(math.inf) if x.dtype in FLOATS else FALSE)
pointwise("isneginf", takes=ANY, gives=BOOL)(lambda x: x.eq(-math.inf) if x.dtype in FLOATS else FALSE)
pointwise("signbit", takes=ANY, gives=BOOL)(lambda x: (scalar.copysign(1, x) if x.dtype in FLOATS else x) < 0)

pointwise("logical_not", takes=ANY, gives=BOOL)(lambda x: ~x.to(BOOL))
pointwise("logical_and", takes=ANY, gives=BOOL)(lambda a, b: a.to(BOOL) & b.to(BOOL))
pointwise("logical_or", takes=ANY, gives=BOOL)(lambda a, b: a.to(BOOL) | b.to(BOOL))
pointwise("logical_xor", takes=ANY, gives=BOOL)(lambda a, b: a.to(BOOL) ^ b.to(BOOL))

pointwise("bitwise_not", takes=BITS)(lambda x: ~x)
pointwise("bitwise_and", takes=BITS)(lambda a, b: a & b)
pointwise("bitwise_or", takes=BITS)(lambda a, b: a | b)
pointwise("bitwise_xor", takes=BITS)(lambda a, b: a ^ b)

pointwise("minimum", takes=ANY)(scalar.minimum)
pointwise("maximum", takes=ANY)(scalar.maximum)
pointwise("fmin", takes=ANY)(lambda a, b: where((a < b) | isnan(b), a, b))
pointwise("fmax", takes=ANY)(lambda a, b: where((a > b) | isnan(b), a, b))


def _shift(x: Scalar, count: Scalar) -> tuple[Scalar, Scalar]:
    """Whether `count` is within the bit width of `x`, and `count` if so or else the largest valid shift."""
    last = 8 * dtypes.BYTES[x.dtype] - 1
    within = (count >= 0) & (count <= last)
    return within, where(within, count, last)


@pointwise("bitwise_left_shift", "__lshift__", takes=INTEGERS)
def shift_left(x: Scalar, count: Scalar) -> Scalar:
    within, count = _shift(x, count)
    return where(within, x << count, 0)


@pointwise("bitwise_right_shift", "__rshift__", takes=INTEGERS)
def shift_right(x: Scalar, count: Scalar) -> Scalar:
    within, count = _shift(x, count)
    return where(within, x >> count, 0) if x.dtype == dtypes.U8 else x >> count


def bounded(x: Scalar, bottom: Operand | None, top: Operand | None) -> Scalar:
    """`x` within bounds that are not NaN. Like eager, it keeps a NaN and the sign of a zero."""
    x = x if bottom is None else where(x < bottom, bottom, x)
    return x if top is None else where(x > top, top, x)


@rule("clamp")
def clamp(x: Array, min: Argument | None = None, max: Argument | None = None) -> Array:
    bounds = [bound for bound in (min, max) if bound is not None]
    dtype = result_type(x, *bounds)
    require(bool(bounds) and dtype in NUMBERS, "clamp needs numbers and a bound")
    for bound in bounds:
        require_fits(bound, dtype)
    if all(isinstance(bound, (int, float)) and not math.isnan(bound) for bound in bounds):
        bottom, top = (None if bound is None else wide(element(bound, (), dtype)) for bound in (min, max))
        return elementwise(lambda e: bounded(e, bottom, top), x, dtype=dtype)

    def clamped(e: Scalar, *limits: Scalar) -> Scalar:
        e = e if min is None else scalar.maximum(e, limits[0])
        return e if max is None else scalar.minimum(e, limits[-1])

    return elementwise(clamped, x, *bounds)


rule("clamp_min")(lambda x, bound: clamp(x, min=bound))
rule("clamp_max")(lambda x, bound: clamp(x, max=bound))


@rule("where.self")
def choose(condition: Array, a: Argument, b: Argument) -> Array:
    require(dtype_of(condition) == BOOL, "the condition must be bool")
    dtype, shape = result_type(a, b), strides.broadcast_shapes(*map(shape_of, (condition, a, b)))

    def body(*at: Index) -> Scalar:
        return where(element(condition, at, BOOL), element(a, at, dtype), element(b, at, dtype))

    return compute(
        shape, dtype, body, strides.like(shape, condition, *(strides.as_converted(x, dtype) for x in (a, b)))
    )


@rule("masked_fill")
def masked_fill(x: Array, mask: Array, value: Argument) -> Array:
    require(mask.dtype == BOOL and not shape_of(value), "masked_fill takes a bool mask and one value")
    require_fits(value, x.dtype)
    shape = strides.broadcast_shapes(x.shape, mask.shape)

    def body(*at: Index) -> Scalar:
        return where(mask.at(*at), element(value, (), x.dtype), x.at(*at))

    return compute(shape, x.dtype, body, dense_strides(shape))


@rule("heaviside")
def heaviside(x: Array, at_zero: Array) -> Array:
    require_alike(x, at_zero, takes=ANY)
    return elementwise(lambda a, b: where(a.eq(0), b, (a > 0).to(a.dtype)), x, at_zero)


@rule("nan_to_num")
def nan_to_num(x: Array, nan: float | None = None, posinf: float | None = None, neginf: float | None = None) -> Array:
    def body(*at: Index) -> Scalar:
        e = x.at(*at)
        if x.dtype not in FLOATS:
            return e
        e, largest = wide(e), LARGEST.get(x.dtype, sys.float_info.max)
        clamped = where(e.eq(math.inf), element(largest if posinf is None else posinf, (), e.dtype), e)
        clamped = where(e.eq(-math.inf), element(-largest if neginf is None else neginf, (), e.dtype), clamped)
        return where(isnan(e), element(0 if nan is None else nan, (), e.dtype), clamped)

    return compute(x.shape, x.dtype, body, strides.preserved(x))
