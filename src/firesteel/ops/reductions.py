"""Sums, products, extremes and counts."""

import math
from collections.abc import Callable
from functools import partial

from firesteel.ir import dtypes, scalar
from firesteel.ir.dtypes import BOOL, FLOATS, I64, U8, DType
from firesteel.ir.index import Index
from firesteel.ir.scalar import Scalar, exp, isnan, log, where
from firesteel.ops.array import Array
from firesteel.ops.builder import require
from firesteel.ops.folding import Dims, Fold, fold_of
from firesteel.ops.pointwise import NUMBERS
from firesteel.ops.promotion import category, element, floating, wide
from firesteel.ops.registry import rule
from firesteel.ops.views import diagonal


def total_type(x: Array, dtype: DType | None) -> DType:
    """The result dtype of a sum or a product: integers and bools accumulate in int64."""
    is_float = category(x.dtype) == 2
    return dtype or (x.dtype if is_float else I64)


def reader(x: Array, dtype: DType | None = None) -> Callable[..., Scalar]:
    """The elements of `x`, cast to `dtype` and widened."""
    category(x.dtype)
    return lambda *at: wide(element(x, at, dtype or x.dtype))


def _accumulated(combiner: str, x: Array, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Array:
    dtype = total_type(x, dtype)
    return fold_of(x.shape, dim, keepdim).reduce(combiner, dtype, reader(x, dtype))


total = rule("sum")(partial(_accumulated, "add"))
rule("prod")(partial(_accumulated, "mul"))


@rule("nansum")
def nansum(x: Array, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Array:
    dtype = total_type(x, dtype)
    require(dtype in FLOATS or x.dtype not in FLOATS, "NaN has no integer value")
    read = reader(x, dtype)
    return fold_of(x.shape, dim, keepdim).reduce("add", dtype, lambda *at: where(isnan(read(*at)), 0, read(*at)))


@rule("mean")
def mean(x: Array, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Array:
    dtype, fold = dtype or x.dtype, fold_of(x.shape, dim, keepdim)
    require(dtype in FLOATS, "a mean must be a float")
    return fold.reduce("add", dtype, reader(x, dtypes.widened(dtype)), lambda total: total / fold.size)


@rule("trace")
def trace(x: Array) -> Array:
    require(x.rank == 2 and x.dtype in NUMBERS - dtypes.HALVES, "trace takes a matrix")
    return total(diagonal(x))


def _truth(combiner: str, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    fold = Fold(x.shape, ()) if dim == () else fold_of(x.shape, dim, keepdim)
    return fold.reduce(combiner, U8 if x.dtype == U8 else BOOL, reader(x, BOOL))


rule("any", "_is_any_true")(partial(_truth, "max"))
rule("all", "_is_all_true")(partial(_truth, "min"))


@rule("count_nonzero")
def count_nonzero(x: Array, dim: Dims = None) -> Array:
    read = reader(x, BOOL)
    return fold_of(x.shape, dim, False).reduce("add", I64, lambda *at: read(*at).to(I64))


def _filled_fold(x: Array, dim: Dims, keepdim: bool) -> Fold:
    fold = fold_of(x.shape, dim, keepdim)
    require(0 not in fold.extents, "nothing has no extreme")
    return fold


def _extreme(combiner: str, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return _filled_fold(x, dim, keepdim).reduce(combiner, x.dtype, reader(x))


def _extreme_and_place(combiner: str, x: Array, dim: Dims = None, keepdim: bool = False) -> tuple[Array, Array]:
    """The extreme, and the first position that holds it. NaN beats every number."""
    fold, read = _filled_fold(x, dim, keepdim), reader(x)
    best = fold.kept.reduce(combiner, dtypes.widened(x.dtype), read)

    def candidate(*at: Index) -> Scalar:
        is_extreme = read(*at).eq(best.at(*at)) | isnan(read(*at))
        return where(is_extreme, scalar.from_index(fold.position(at)), dtypes.highest(I64))

    return fold.result(x.dtype, best.at), fold.reduce("min", I64, candidate)


def _place(combiner: str, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    require(x.dtype != BOOL, "bools have no argmax")
    return _extreme_and_place(combiner, x, dim, keepdim)[1]


for _name in ("min", "max"):
    rule(f"a{_name}", f"{_name}.default")(partial(_extreme, _name))
    rule(f"{_name}.dim")(partial(_extreme_and_place, _name))
    rule(f"arg{_name}")(partial(_place, _name))


@rule("aminmax")
def aminmax(x: Array, dim: Dims = None, keepdim: bool = False) -> tuple[Array, Array]:
    return _extreme("min", x, dim, keepdim), _extreme("max", x, dim, keepdim)


@rule("logsumexp")
def logsumexp(x: Array, dim: Dims, keepdim: bool = False) -> Array:
    require(dim != () or x.rank == 0, "logsumexp needs a dimension")
    dtype, fold = floating(x.dtype), fold_of(x.shape, dim, keepdim)
    read, inner = reader(x, dtype), dtypes.widened(dtype)
    shift = fold.kept.reduce("max", inner, read, lambda top: where(abs(top).eq(math.inf), 0, top))
    mass = fold.kept.reduce("add", inner, lambda *at: exp(read(*at) - shift.at(*at)))
    return fold.result(dtype, lambda *at: log(mass.at(*at)) + shift.at(*at))
