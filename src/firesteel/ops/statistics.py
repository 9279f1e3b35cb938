"""Variances, vector norms and distances."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from firesteel.ir import dtypes
from firesteel.ir.dtypes import F64, FLOATS, DType
from firesteel.ir.index import Index, Shape
from firesteel.ir.scalar import Scalar, maximum, sqrt, where
from firesteel.ops.arithmetic import constant_power, sign, sub
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, holds, require, same, same_shape
from firesteel.ops.folding import Dims, Fold, fold_of
from firesteel.ops.matmul import contract
from firesteel.ops.pointwise import require_alike
from firesteel.ops.promotion import Argument, element, promote
from firesteel.ops.reductions import reader
from firesteel.ops.registry import rule
from firesteel.ops.strides import axis_of, broadcast_shapes


def _moments(
    root: bool, x: Array, dim: Dims = None, correction: Any = None, keepdim: bool = False
) -> tuple[Array, Array]:
    """The variance, or its root, and the mean. Like eager it works in float64, so a large mean does no harm."""
    dtype, fold, read = require_alike(x), fold_of(x.shape, dim, keepdim), reader(x, F64)
    lost = 1 if correction is None else correction
    require(isinstance(lost, (int, float)) and math.isfinite(lost), "the correction must be known")
    require(0 not in x.shape and holds(fold.size > math.floor(lost)), "eager warns of too few degrees of freedom")
    mean = fold.kept.reduce("add", F64, read, lambda total: total / fold.size)

    def square(*at: Index) -> Scalar:
        deviation = read(*at) - mean.at(*at)
        return deviation * deviation

    def finish(total: Scalar) -> Scalar:
        variance = total / maximum(element(fold.size, (), F64) - lost, 0)
        return sqrt(variance) if root else variance

    return fold.reduce("add", dtype, square, finish), fold.result(dtype, mean.at)


rule("var.correction")(lambda *args, **options: _moments(False, *args, **options)[0])
rule("std.correction")(lambda *args, **options: _moments(True, *args, **options)[0])
rule("var_mean.correction")(partial(_moments, False))
rule("std_mean.correction")(partial(_moments, True))


def _norm(fold: Fold, dtype: DType, order: Any, read: Callable[..., Scalar]) -> Array:
    require(isinstance(order, (int, float)) and not math.isnan(order), "the order must be known")
    require(0 not in fold.shape or 0 <= order < math.inf, "nothing has no extreme")
    if math.isinf(order):
        return fold.reduce("max" if order > 0 else "min", dtype, lambda *at: abs(read(*at)))
    if order == 0:
        return fold.reduce("add", dtype, lambda *at: read(*at).ne(0).to(dtypes.widened(dtype)))
    if fold.size == 1:
        return fold.result(dtype, lambda *at: abs(read(*at)))

    def term(*at: Index) -> Scalar:
        return constant_power(read(*at) if order == 2 else abs(read(*at)), order)

    return fold.reduce("add", dtype, term, lambda total: constant_power(total, 1 / order))


@rule("linalg_vector_norm", "norm")
def vector_norm(
    x: Array, order: Argument | None = 2, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None
) -> Array:
    dtype = dtype or x.dtype
    require(x.dtype in FLOATS and promote(x.dtype, dtype) == dtype, "a norm takes floats, and does not narrow them")
    return _norm(fold_of(x.shape, dim, keepdim), dtype, 2 if order is None else order, reader(x, dtype))


@rule("dist")
def dist(a: Array, b: Array, order: Argument = 2) -> Array:
    return vector_norm(sub(a, b), order)


@rule("renorm")
def renorm(x: Array, order: Any, dim: int, limit: Any) -> Array:
    dtype, axis, read = require_alike(x), axis_of(dim, x.rank), reader(x)
    known = isinstance(order, (int, float)) and isinstance(limit, (int, float))
    require(x.rank > 1 and known and order > 0 and limit >= 0, "renorm takes a matrix and positive settings")
    norms = _norm(Fold(x.shape, tuple(a for a in range(x.rank) if a != axis)), dtypes.widened(dtype), order, read)

    def body(*at: Index) -> Scalar:
        norm = norms.at(*at)
        return read(*at) * where(norm > limit, limit / (norm + 1e-7), 1)

    return compute(x.shape, dtype, body)


def _differences(a: Array, b: Array, order: float) -> tuple[Shape, Callable[..., Scalar]]:
    """Each row of `a` minus each row of `b`."""
    require_alike(a, b, takes=FLOATS - dtypes.HALVES)
    require(min(a.rank, b.rank) >= 2 and same(a.shape[-1], b.shape[-1]) and order >= 0, "cdist takes two sets of rows")
    shape: Shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2], a.shape[-1])

    def difference(*at: Index) -> Scalar:
        *batch, i, j, k = at
        return a.at(*batch, i, k) - b.at(*batch, j, k)

    return shape, difference


@rule("_cdist_forward")
def cdist(a: Array, b: Array, order: float, compute_mode: int | None = None) -> Array:
    shape, difference = _differences(a, b, order)
    return _norm(fold_of(shape, -1, False), a.dtype, order, difference)


@rule("_euclidean_dist")
def distances_by_product(a: Array, b: Array) -> Array:
    shape, _ = _differences(a, b, 2)
    products = contract(shape[:-1], a.dtype, shape[-1:], lambda at, k: (a.at(*at[:-1], *k), b.at(*at[:-2], at[-1], *k)))

    def squares(x: Array) -> Array:
        return fold_of(x.shape, -1, False).reduce("add", x.dtype, lambda *at: x.at(*at) * x.at(*at))

    left, right = squares(a), squares(b)

    def body(*at: Index) -> Scalar:
        return sqrt(maximum(left.at(*at[:-1]) - 2 * products.at(*at) + right.at(*at[:-2], at[-1]), 0))

    return compute(products.shape, a.dtype, body)


def _norm_slope(x: Scalar, norm: Scalar, order: float) -> Scalar:
    """The derivative of a norm by its element `x`, and 0 where there is none."""
    if order in (0, 1):
        return sign(x) * order
    if math.isinf(order):
        return where(abs(x).eq(norm), sign(x), 0)
    slope = x / norm if order == 2 else sign(x) * constant_power(abs(x) / norm, order - 1)
    return where(norm.eq(0) | x.eq(0), 0, slope)


@rule("_cdist_backward")
def cdist_backward(grad: Array, a: Array, b: Array, order: float, distances: Array) -> Array:
    shape, difference = _differences(a, b, order)
    require(0 not in shape and all(same_shape(x.shape, shape[:-1]) for x in (grad, distances)), "it does not fit")

    def term(*at: Index) -> Scalar:
        return grad.at(*at[:-1]) * _norm_slope(difference(*at), distances.at(*at[:-1]), order)

    return fold_of(shape, -2, False).reduce("add", require_alike(grad, a, distances), term)
