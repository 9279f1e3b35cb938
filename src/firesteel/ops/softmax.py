"""Softmax, its logarithm, and their gradients."""

import math

from firesteel.ir import dtypes
from firesteel.ir.dtypes import F16, F32, FLOATS, DType
from firesteel.ir.index import Index
from firesteel.ir.scalar import Scalar, apply, exp, log, where
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, on_gpu, require, same_shape
from firesteel.ops.folding import Fold, fold_of
from firesteel.ops.pointwise import require_alike
from firesteel.ops.reductions import reader
from firesteel.ops.registry import rule


def _weight(x: Scalar, top: Scalar) -> Scalar:
    return apply("exp_of_nonpositive", x - top)


def _softmax(x: Array, dim: int, dtype: DType, zero_hidden_rows: bool) -> Array:
    require(dtype in FLOATS, "softmax takes floats")
    fold, read, inner = fold_of(x.shape, dim), reader(x, dtype), dtypes.widened(dtype)
    top = fold.reduce("max", inner, read)
    weights = compute(x.shape, inner, lambda *at: _weight(read(*at), top.at(*at)))
    scale = fold.reduce("add", inner, weights.at, lambda total: 1 / total)

    def body(*at: Index) -> Scalar:
        share = weights.at(*at) * scale.at(*at)
        return where(top.at(*at).eq(-math.inf), 0, share) if zero_hidden_rows else share

    return compute(x.shape, dtype, body)


def _result_dtype(x: Array, half_to_float: bool) -> DType:
    require(not half_to_float or (on_gpu() and x.dtype == F16), "half_to_float is for float16 on a GPU")
    return F32 if half_to_float else x.dtype


@rule("_softmax")
def softmax(x: Array, dim: int, half_to_float: bool = False) -> Array:
    return _softmax(x, dim, _result_dtype(x, half_to_float), zero_hidden_rows=False)


@rule("_safe_softmax")
def safe_softmax(x: Array, dim: int, dtype: DType | None = None) -> Array:
    return _softmax(x, dim, dtype or x.dtype, zero_hidden_rows=True)


@rule("_log_softmax")
def log_softmax(x: Array, dim: int, half_to_float: bool = False) -> Array:
    dtype = _result_dtype(x, half_to_float)
    fold, read, inner = fold_of(x.shape, dim), reader(x), dtypes.widened(require_alike(x))
    top = fold.reduce("max", inner, read)
    log_mass = fold.reduce("add", inner, lambda *at: _weight(read(*at), top.at(*at)), log)
    return compute(x.shape, dtype, lambda *at: read(*at) - top.at(*at) - log_mass.at(*at))


def _gradient_fold(grad: Array, output: Array, dim: int, input_dtype: DType) -> Fold:
    require(require_alike(grad, output) == input_dtype, "the gradient has another dtype than the input")
    require(same_shape(grad.shape, output.shape), "the gradient does not match")
    return fold_of(grad.shape, dim)


@rule("_softmax_backward_data")
def softmax_backward(grad: Array, output: Array, dim: int, input_dtype: DType) -> Array:
    fold, g, y = _gradient_fold(grad, output, dim, input_dtype), reader(grad), reader(output)
    overlap = fold.reduce("add", dtypes.widened(input_dtype), lambda *at: g(*at) * y(*at))
    return compute(grad.shape, input_dtype, lambda *at: y(*at) * (g(*at) - overlap.at(*at)))


@rule("_log_softmax_backward_data")
def log_softmax_backward(grad: Array, output: Array, dim: int, input_dtype: DType) -> Array:
    fold, g, y = _gradient_fold(grad, output, dim, input_dtype), reader(grad), reader(output)
    total = fold.reduce("add", dtypes.widened(input_dtype), g)
    return compute(grad.shape, input_dtype, lambda *at: g(*at) - exp(y(*at)) * total.at(*at))
