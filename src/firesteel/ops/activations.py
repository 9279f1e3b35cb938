"""Activation functions and their gradients."""

import math

from firesteel.ir.dtypes import U8
from firesteel.ir.index import Index
from firesteel.ir.scalar import Operand, Scalar, apply, exp, fma, minimum, where
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, concatenate, on_gpu, require, same, same_shape
from firesteel.ops.comparison import bounded, clamp
from firesteel.ops.pointwise import NUMBERS, elementwise, pointwise, require_alike, select
from firesteel.ops.promotion import Argument, element, require_fits, wide
from firesteel.ops.registry import rule
from firesteel.ops.strides import axis_of, preserved
from firesteel.ops.views import narrowed

# The tanh form of GELU is x * sigmoid(x * (_LINEAR + _CUBIC * x * x)), which does not cancel for negative x.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


def sigmoid(x: Scalar) -> Scalar:
    return apply("sigmoid", x)


@pointwise("relu", takes=NUMBERS)
def relu(x: Scalar) -> Scalar:
    return bounded(x, 0, None)


@pointwise("threshold", takes=NUMBERS)
def threshold(x: Scalar, /, limit: Scalar, value: Scalar) -> Scalar:
    return where(x <= limit, value, x)


@rule("threshold_backward")
def threshold_backward(grad: Array, x: Array, limit: Argument) -> Array:
    require_fits(limit, require_alike(grad, x, takes=NUMBERS))
    return elementwise(lambda e, g: where(e <= element(limit, (), e.dtype), 0, g), x, grad)


@rule("hardtanh")
def hardtanh(x: Array, bottom: Argument = -1, top: Argument = 1) -> Array:
    result = clamp(x, bottom, top)
    require(result.dtype == x.dtype != U8, "the bounds must fit the type")
    return result


@pointwise("hardtanh_backward")
def hardtanh_backward(grad: Scalar, x: Scalar, /, bottom: Scalar, top: Scalar) -> Scalar:
    return where((x > bottom) & (x < top), grad, 0)


@pointwise("leaky_relu")
def leaky_relu(x: Scalar, /, slope: Operand = 0.01) -> Scalar:
    return where(x > 0, x, x * slope)


@rule("leaky_relu_backward")
def leaky_relu_backward(grad: Array, x: Array, slope: Argument, is_result: bool) -> Array:
    require_alike(grad, x)
    require(not is_result or (isinstance(slope, (int, float)) and slope >= 0), "the result hides the sign")
    return elementwise(lambda e, g: where(e > 0, g, g * element(slope, (), g.dtype)), x, grad)


@rule("_prelu_kernel")
def prelu(x: Array, weight: Array) -> Array:
    require_alike(x, weight)
    return elementwise(leaky_relu, x, weight)


@rule("_prelu_kernel_backward")
def prelu_backward(grad: Array, x: Array, weight: Array) -> tuple[Array, Array]:
    require_alike(grad, x, weight)
    return (
        elementwise(lambda e, w, g: where(e > 0, g, w * g), x, weight, grad),
        elementwise(lambda e, w, g: where(e > 0, 0, e * g), x, weight, grad),
    )


@pointwise("elu")
def elu(x: Scalar, /, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Scalar:
    return where(x < 0, apply("expm1", x * input_scale) * alpha, x) * scale


@rule("celu")
def celu(x: Array, alpha: float = 1.0) -> Array:
    require_alike(x)
    require(isinstance(alpha, (int, float)) and alpha != 0, "alpha must be a number other than 0")
    return elementwise(lambda e: where(e < 0, apply("expm1", e / alpha) * alpha, e), x)


@rule("elu_backward")
def elu_backward(grad: Array, alpha: float, scale: float, input_scale: float, is_result: bool, x: Array) -> Array:
    require_alike(grad, x)
    require(all(isinstance(n, (int, float)) for n in (alpha, scale, input_scale)), "the settings must be known")
    require(not is_result or alpha >= 0, "the result hides the sign")

    def gradient(g: Scalar, e: Scalar) -> Scalar:
        slope = e + alpha * scale if is_result else exp(e * input_scale) * (alpha * scale)
        return where(e <= 0, g * input_scale * slope, g * scale)

    return elementwise(gradient, grad, x)


def _gelu_gate(x: Scalar) -> Scalar:
    return sigmoid(x * fma(x * x, _CUBIC, _LINEAR))


@rule("gelu")
def gelu(x: Array, approximate: str = "none") -> Array:
    require_alike(x)
    require(approximate in ("none", "tanh"), "unknown approximation")
    return elementwise(lambda e: apply("gelu", e) if approximate == "none" else e * _gelu_gate(e), x)


@rule("gelu_backward")
def gelu_backward(grad: Array, x: Array, approximate: str = "none") -> Array:
    require_alike(grad, x)
    require(approximate in ("none", "tanh"), "unknown approximation")

    def slope(e: Scalar) -> Scalar:
        if approximate == "none":
            density = exp(e * e * -0.5) * (1 / math.sqrt(2 * math.pi))
            return fma(apply("erf", e * math.sqrt(0.5)), 0.5, 0.5) + e * density
        gate = _gelu_gate(e)
        return gate + e * gate * (1 - gate) * fma(e * e, 3 * _CUBIC, _LINEAR)

    return elementwise(lambda g, e: g * slope(e), grad, x)


@pointwise("silu")
def silu(x: Scalar) -> Scalar:
    return x * sigmoid(x)


@pointwise("silu_backward")
def silu_backward(grad: Scalar, x: Scalar) -> Scalar:
    return grad * sigmoid(x) * fma(x, 1 - sigmoid(x), 1)


@pointwise("sigmoid_backward")
def sigmoid_backward(grad: Scalar, y: Scalar) -> Scalar:
    return grad * (1 - y) * y


@pointwise("tanh_backward")
def tanh_backward(grad: Scalar, y: Scalar) -> Scalar:
    return grad * fma(-y, y, 1)


def _soft_ramp(x: Scalar) -> Scalar:
    return apply("log1p", exp(x))


@pointwise("softplus")
def softplus(x: Scalar, /, beta: Operand = 1, limit: Operand = 20) -> Scalar:
    return where(x * beta > limit, x, _soft_ramp(x * beta) / beta)


@pointwise("softplus_backward")
def softplus_backward(grad: Scalar, x: Scalar, /, beta: Scalar, limit: Scalar) -> Scalar:
    return where(x * beta > limit, grad, grad * sigmoid(x * beta))


@pointwise("mish")
def mish(x: Scalar) -> Scalar:
    return x * apply("tanh", _soft_ramp(x))


@rule("mish_backward")
def mish_backward(grad: Array, x: Array) -> Array:
    def gradient(g: Scalar, e: Scalar) -> Scalar:
        gate = apply("tanh", _soft_ramp(e))
        return g * (gate + e * sigmoid(e) * fma(-gate, gate, 1))

    return elementwise(gradient, grad, x, dtype=require_alike(grad, x))


@pointwise("hardsigmoid")
def hardsigmoid(x: Scalar) -> Scalar:
    return bounded(x + 3, 0, 6) / 6


@pointwise("hardsigmoid_backward")
def hardsigmoid_backward(grad: Scalar, x: Scalar) -> Scalar:
    return where(abs(x) < 3, grad * (1 / 6), 0)


@pointwise("hardswish")
def hardswish(x: Scalar) -> Scalar:
    return x * bounded(x + 3, 0, 6) / 6


@pointwise("hardswish_backward")
def hardswish_backward(grad: Scalar, x: Scalar) -> Scalar:
    return where(x <= -3, 0, where(x >= 3, grad, grad * (x / 3 + 0.5)))


@rule("hardshrink")
def hardshrink(x: Array, limit: Argument = 0.5) -> Array:
    return elementwise(lambda e, bound: where(abs(e) <= bound, 0, e), x, limit, dtype=require_alike(x))


@rule("softshrink")
def softshrink(x: Array, limit: float = 0.5) -> Array:
    require(isinstance(limit, (int, float)) and 0 <= limit < math.inf, "the limit must be a number from 0 up")
    require_fits(limit, require_alike(x))
    bound = wide(element(limit, (), x.dtype))
    return elementwise(lambda e: where(e > bound, e - bound, where(e < -bound, e + bound, e * 0)), x)


@rule("hardshrink_backward", "softshrink_backward")
def shrink_backward(grad: Array, x: Array, limit: Argument) -> Array:
    dtype = require_alike(grad, x)
    return elementwise(lambda g, e, bound: where(abs(e) > bound, g, 0), grad, x, limit, dtype=dtype)


def log_sigmoid(x: Scalar) -> Scalar:
    return minimum(x, 0) - _soft_ramp(-abs(x))


@rule("log_sigmoid_forward")
def log_sigmoid_forward(x: Array) -> tuple[Array, Array]:
    dtype = require_alike(x)
    result = compute(x.shape, dtype, lambda *at: log_sigmoid(wide(x.at(*at))))
    if on_gpu():
        return result, compute((0,), dtype, lambda _: 0)
    return result, compute(x.shape, dtype, lambda *at: exp(-abs(wide(x.at(*at)))))


@rule("log_sigmoid_backward")
def log_sigmoid_backward(grad: Array, x: Array, decay: Array) -> Array:
    require(same_shape(x.shape, decay.shape) and same_shape(x.shape, grad.shape), "the shapes do not match")

    def body(*at: Index) -> Scalar:
        e, z = wide(x.at(*at)), wide(decay.at(*at))
        return wide(grad.at(*at)) * select(e < 0, 1, z, e) / (1 + z)

    return compute(x.shape, require_alike(grad, x, decay), body, preserved(grad))


@rule("native_dropout_backward")
def dropout_backward(grad: Array, mask: Array, scale: float) -> Array:
    require_alike(grad)
    return elementwise(lambda g, kept: g * kept * scale, grad, mask)


def _halves(x: Array, dim: int) -> tuple[Array, Array]:
    axis = axis_of(dim, x.rank)
    require(x.rank > 0 and same(x.shape[axis] % 2, 0), "glu needs a dimension of even size")
    half = x.shape[axis] // 2
    return narrowed(x, axis, 0, half), narrowed(x, axis, half, half)


@rule("glu")
def glu(x: Array, dim: int = -1) -> Array:
    require_alike(x)
    return elementwise(lambda a, b: a * sigmoid(b), *_halves(x, dim))


@rule("glu_backward")
def glu_backward(grad: Array, x: Array, dim: int) -> Array:
    dtype, (value, gate) = require_alike(grad, x), _halves(x, dim)
    require(same_shape(grad.shape, gate.shape), "the gradient does not match")
    first = elementwise(lambda g, b: g * sigmoid(b), grad, gate)
    second = elementwise(lambda g, a, b: sigmoid_backward(g * a, sigmoid(b)), grad, value, gate)
    return concatenate([first, second], axis_of(dim, x.rank), dtype)


@rule("glu_jvp")
def glu_tangent(result: Array, x: Array, tangent: Array, dim: int) -> Array:
    def body(y: Scalar, b: Scalar, da: Scalar, db: Scalar) -> Scalar:
        return da * sigmoid(b) + y * (db - sigmoid(b) * db)

    return elementwise(
        body, result, _halves(x, dim)[1], *_halves(tangent, dim), dtype=require_alike(result, x, tangent)
    )
