"""Roots, exponentials, logarithms and trigonometry."""

import math

from firesteel.ir import scalar
from firesteel.ir.scalar import Scalar, apply, exp, isnan, log, sqrt, where
from firesteel.ops.pointwise import pointwise


def _register_function(name: str) -> None:
    pointwise(name, to_float=True)(lambda x: apply(name, x))


for _name in ("sqrt", *scalar.FUNCTIONS):
    if _name != "gelu" and scalar.FUNCTIONS.get(_name, 1) == 1:
        _register_function(_name)

pointwise("rsqrt", to_float=True)(lambda x: 1 / sqrt(x))
pointwise("atan2", to_float=True)(lambda y, x: apply("atan2", y, x))
pointwise("hypot")(lambda a, b: apply("hypot", a, b))
pointwise("deg2rad", to_float=True)(lambda x: x * (math.pi / 180))
pointwise("rad2deg", to_float=True)(lambda x: x * (180 / math.pi))


@pointwise("sinc", to_float=True)
def sinc(x: Scalar) -> Scalar:
    return where(x.eq(0), 1, apply("sin", x * math.pi) / (x * math.pi))


@pointwise("logit", to_float=True)
def logit(x: Scalar, /, eps: Scalar | None = None) -> Scalar:
    if eps is not None:
        x = where(eps < 0, x, where(x < eps, eps, where(x > 1 - eps, 1 - eps, x)))
    return log(x / (1 - x))


@pointwise("logit_backward")
def logit_backward(grad: Scalar, x: Scalar, /, eps: Scalar | None = None) -> Scalar:
    slope = grad / (abs(x) * (1 - x))
    unclamped = where((x < 0) | (x > 1), math.nan, slope)
    return unclamped if eps is None else where(eps < 0, unclamped, where((x < eps) | (x > 1 - eps), 0, slope))


@pointwise("xlogy", to_float=True)
def xlogy(x: Scalar, y: Scalar) -> Scalar:
    return where(x.eq(0) & ~isnan(y), 0, x * log(y))


@pointwise("special_xlog1py", to_float=True)
def xlog1py(x: Scalar, y: Scalar) -> Scalar:
    return where(x.eq(0) & ~isnan(y), 0, x * apply("log1p", y))


@pointwise("special_entr", to_float=True)
def entropy(x: Scalar) -> Scalar:
    return where(x < 0, -math.inf, where(x.eq(0), 0, -x * log(x)))


def _gap(a: Scalar, b: Scalar) -> Scalar:
    """`-|a - b|`, which is 0 for equal infinities too."""
    return where(a.eq(b), 0, -abs(a - b))


@pointwise("logaddexp")
def logaddexp(a: Scalar, b: Scalar) -> Scalar:
    return scalar.maximum(a, b) + apply("log1p", exp(_gap(a, b)))


@pointwise("logaddexp2")
def logaddexp2(a: Scalar, b: Scalar) -> Scalar:
    return scalar.maximum(a, b) + apply("log1p", apply("exp2", _gap(a, b))) * (1 / math.log(2))
