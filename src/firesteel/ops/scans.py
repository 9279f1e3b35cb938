"""Running sums, products and extremes."""

from collections.abc import Callable
from functools import partial

from firesteel.ir import dtypes, scalar
from firesteel.ir.dtypes import F32, F64, I64, DType
from firesteel.ir.index import Index, Shape
from firesteel.ir.scalar import Scalar, isnan, where
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, loops, require
from firesteel.ops.reductions import reader, total_type
from firesteel.ops.registry import rule
from firesteel.ops.strides import axis_of, replaced


def running(combiner: str, shape: Shape, dim: int, dtype: DType, body: Callable[..., Scalar]) -> Array:
    """The array in which each element combines `body` from the start of `dim` up to its own place."""
    axis = axis_of(dim, len(shape))

    def scanned(*at: Index) -> Scalar:
        (variable,) = loops([shape[axis]])
        return scalar.scan(combiner, body(*replaced(at, axis, variable)), at[axis], variable)

    return compute(shape, dtype, scanned if shape else body)


def _cumulative(combiner: str, x: Array, dim: int, dtype: DType | None = None) -> Array:
    dtype = total_type(x, dtype)
    require(dtype != dtypes.BOOL, "bools do not accumulate")
    read = reader(x, dtype)
    # Eager carries float32 in float64, so a long sum does not drift.
    return running(combiner, x.shape, dim, dtype, (lambda *at: read(*at).to(F64)) if dtype == F32 else read)


def _running_extreme(combiner: str, x: Array, dim: int) -> tuple[Array, Array]:
    """The extreme so far, and the last position that holds it."""
    read, axis = reader(x), axis_of(dim, x.rank)
    best = running(combiner, x.shape, dim, x.dtype, read)
    read_best = reader(best)

    def candidate(*at: Index) -> Scalar:
        return where(read(*at).eq(read_best(*at)) | isnan(read(*at)), scalar.from_index(at[axis] if at else 0), 0)

    return best, running("max", x.shape, dim, I64, candidate)


rule("cumsum")(partial(_cumulative, "add"))
rule("cumprod")(partial(_cumulative, "mul"))
rule("cummax")(partial(_running_extreme, "max"))
rule("cummin")(partial(_running_extreme, "min"))
