"""Elementwise operators on complex numbers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from firesteel.ir.dtypes import BOOL, COMPLEX_OF, PART_OF, DType
from firesteel.ir.index import Index
from firesteel.ir.scalar import isnan
from firesteel.ops import complex_numbers as numbers
from firesteel.ops import statistics, strides
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, compute_complex, copy, require
from firesteel.ops.complex_numbers import Complex
from firesteel.ops.pairs import complex_type, is_complex, part_of
from firesteel.ops.pointwise import require_alike
from firesteel.ops.promotion import element, require_fits, result_type, shape_of
from firesteel.ops.registry import complex_rule, rule

REAL = "real"  # as `gives`: the type of the operands' parts


def elementwise(function: Callable[..., Any], *operands: Any, gives: DType | None = None) -> Array:
    """`function` of the operands' elements as `Complex`. The result is complex too, unless `gives` says otherwise."""
    require(any(map(is_complex, operands)), "only a setting is complex")
    pairs = [(part_of(x, 0), part_of(x, 1)) for x in operands]
    part = result_type(*(re for re, _ in pairs))
    dtype, shape = complex_type(part), strides.broadcast_shapes(*map(shape_of, operands))
    layout = strides.like(shape, *(strides.as_converted(x, dtype) for x in operands))

    def body(*at: Index) -> Any:
        return function(*(Complex(element(re, at, part), element(im, at, part)) for re, im in pairs))

    if gives:
        return compute(shape, part if gives == REAL else gives, body, layout)
    return compute_complex(shape, dtype, lambda *at: body(*at).re, lambda *at: body(*at).im, layout)


def _factor(number: Any, *operands: Any) -> Callable[[Complex], Complex]:
    """Multiplication by a `Scalar` argument. As in eager, even a factor of 1 turns an infinity's partner into NaN."""
    require(not isinstance(number, bool), "the factor must not be a bool")
    dtype, parts = result_type(*(part_of(x, 0) for x in operands)), (part_of(number, 0), part_of(number, 1))
    for part in parts:
        require_fits(part, dtype)
    return lambda z: numbers.multiply(Complex(*(element(part, (), dtype) for part in parts)), z)


@complex_rule("add")
def add(a: Any, b: Any, alpha: Any = 1) -> Array:
    scaled = _factor(alpha, a, b)
    return elementwise(lambda x, y: numbers.add(x, scaled(y)), a, b)


@complex_rule("sub")
def sub(a: Any, b: Any, alpha: Any = 1) -> Array:
    require(not any(type(x) is bool or getattr(x, "dtype", "") == BOOL for x in (a, b, alpha)), "it takes no bools")
    if isinstance(alpha, (int, float, complex)):
        return add(a, b, -alpha)
    scaled = _factor(alpha, a, b)
    return elementwise(lambda x, y: numbers.add(x, numbers.negative(scaled(y))), a, b)


complex_rule("rsub")(lambda a, b, alpha=1: sub(b, a, alpha))
multiply = complex_rule("mul")(partial(elementwise, numbers.multiply))


@complex_rule("div")
def divide(a: Any, b: Any, rounding_mode: str | None = None) -> Array:
    require(rounding_mode is None, "complex numbers are not rounded")
    return elementwise(numbers.divide, a, b)


@complex_rule("addcmul")
def addcmul(x: Array, a: Array, b: Array, value: Any = 1) -> Array:
    scaled = _factor(value, x, a, b)
    return elementwise(lambda x, a, b: numbers.add(x, numbers.multiply(scaled(a), b)), x, a, b)


@complex_rule("addcdiv")
def addcdiv(x: Array, a: Array, b: Array, value: Any = 1) -> Array:
    require(a.is_complex or b.is_complex, "the quotient is not complex")
    scaled = _factor(value, x, a, b)
    return elementwise(lambda x, a, b: numbers.add(x, numbers.divide(scaled(a), b)), x, a, b)


def _reciprocal_root(z: Complex) -> Complex:
    return numbers.reciprocal(numbers.sqrt(z))


_FUNCTIONS: dict[str, Callable[..., Complex]] = {
    "neg": numbers.negative,
    "_conj_physical": numbers.conjugate,
    "reciprocal": numbers.reciprocal,
    "sgn": numbers.sign,
    "exp": numbers.exp,
    "log": numbers.log,
    "sqrt": numbers.sqrt,
    "rsqrt": _reciprocal_root,
    "pow.Tensor_Tensor": numbers.power,
}
for _name, _function in _FUNCTIONS.items():
    complex_rule(_name)(partial(elementwise, _function))

rule("_conj_physical")(lambda x: copy(x, strides=strides.preserved(x)))
magnitude = complex_rule("abs")(partial(elementwise, numbers.magnitude, gives=REAL))
complex_rule("angle")(partial(elementwise, numbers.angle, gives=REAL))
complex_rule("eq")(partial(elementwise, numbers.equal, gives=BOOL))
differ = complex_rule("ne")(partial(elementwise, lambda a, b: ~numbers.equal(a, b), gives=BOOL))
complex_rule("isnan")(partial(elementwise, lambda z: isnan(z.re) | isnan(z.im), gives=BOOL))
complex_rule("isinf")(partial(elementwise, numbers.is_infinite, gives=BOOL))

# The exponents for which eager takes no logarithm.
_POWERS: dict[complex, Callable[[Complex], Complex]] = {
    0: lambda z: numbers.real(1, z.re),
    1: lambda z: z,
    2: lambda z: numbers.multiply(z, z),
    3: lambda z: numbers.multiply(numbers.multiply(z, z), z),
    -1: numbers.reciprocal,
    -2: lambda z: numbers.reciprocal(numbers.multiply(z, z)),
    0.5: numbers.sqrt,
    -0.5: _reciprocal_root,
}


@complex_rule("pow.Tensor_Scalar")
def power_with_exponent(x: Array, exponent: Any) -> Array:
    require(isinstance(exponent, (int, float, complex)), "eager's method depends on the exponent's value")
    function = _POWERS.get(exponent)
    return elementwise((lambda z, _: function(z)) if function else numbers.power, x, exponent)


@complex_rule("pow.Scalar")
def power_with_base(base: Any, exponent: Array) -> Array:
    require(isinstance(base, (int, float, complex)), "eager's method depends on the base's value")
    return copy(elementwise((lambda z, _: z) if base == 1 else numbers.power, base, exponent))


@complex_rule("linalg_vector_norm", "norm")
def vector_norm(x: Array, *options: Any, dtype: DType | None = None) -> Array:
    require(x.is_complex and dtype in (None, x.dtype), "it converts its operand")
    return statistics.vector_norm(magnitude(x), *options)


def _from_reals(function: Callable[..., Complex], a: Array, b: Array) -> Array:
    dtype, shape = COMPLEX_OF[require_alike(a, b, takes=PART_OF.values())], strides.broadcast_shapes(a.shape, b.shape)

    def body(*at: Index) -> Complex:
        return function(a.at(*at), b.at(*at))

    return compute_complex(shape, dtype, lambda *at: body(*at).re, lambda *at: body(*at).im, strides.like(shape, a, b))


rule("complex")(partial(_from_reals, Complex))
rule("polar")(partial(_from_reals, numbers.polar))
