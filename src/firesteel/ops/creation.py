"""New tensors: constants, ranges, copies and conversions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from firesteel.ir import dtypes, scalar
from firesteel.ir.dtypes import BOOL, F64, FLOATS, I64, INTEGERS, DType
from firesteel.ir.index import Formula, Index, ceildiv, dense_strides
from firesteel.ir.scalar import Scalar, apply, lift, where
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, holds, require
from firesteel.ops.promotion import Argument, default_float, dtype_of, element, require_fits, shape_of
from firesteel.ops.registry import rule
from firesteel.ops.strides import distinct_axes, formatted, is_dense, preserved, require_expands
from firesteel.ops.views import sizes_of
from firesteel.ops.zeros import symbolic_zeros

Sizes = Sequence[Index]


def _filled(shape: Sizes, dtype: DType, source: Argument, strides: Sizes | None = None) -> Array:
    require_fits(source, dtype)
    return compute(shape, dtype, lambda *at: element(source, at, dtype), strides)


@rule("clone", "_to_copy", "lift_fresh_copy")
def convert(x: Array, dtype: DType | None = None, non_blocking: bool = False, memory_format: Any = None) -> Array:
    return _filled(x.shape, dtype or x.dtype, x, formatted(x.shape, memory_format, x))


@rule("copy.default")
def copy(target: Array, source: Argument, non_blocking: bool = False) -> Array:
    require_expands(shape_of(source), target.shape)
    return _filled(target.shape, target.dtype, source, preserved(target))


@rule("fill")
def fill(x: Array, value: Argument) -> Array:
    require(not shape_of(value), "fill takes one value")
    return copy(x, value)


@rule("zero")
def zero(x: Array) -> Array:
    return copy(x, 0)


@rule("full.default")
def full(size: Sizes, value: Argument, dtype: DType | None = None, memory_format: Any = None) -> Array:
    shape = sizes_of(size)
    return _filled(shape, dtype or dtype_of(value), value, formatted(shape, memory_format))


@rule("full_like")
def full_like(x: Array, value: Argument, dtype: DType | None = None, memory_format: Any = None) -> Array:
    return _filled(x.shape, dtype or x.dtype, value, formatted(x.shape, memory_format, x))


@rule("new_full")
def new_full(x: Array, size: Sizes, value: Argument, dtype: DType | None = None) -> Array:
    return full(size, value, dtype or x.dtype)


def _register_constant(name: str, overload: str, value: int) -> None:
    @rule(f"{name}.{overload}")
    def constant(size: Sizes, dtype: DType | None = None, memory_format: Any = None) -> Array:
        return full(size, value, dtype or default_float(), memory_format)

    rule(f"{name}_like")(lambda x, **options: full_like(x, value, **options))
    rule(f"new_{name}")(lambda x, size, **options: new_full(x, size, value, **options))


_register_constant("zeros", "default", 0)
_register_constant("ones", "default", 1)
_register_constant("empty", "memory_format", 0)


@rule("_efficientzerotensor")
def zero_derivative(size: Sizes, dtype: DType | None = None) -> Array:
    return symbolic_zeros(full(size, 0, dtype or default_float()))


@rule("_new_zeros_with_same_feature_meta")
def zero_tangent(tangent: Array, primal: Array, self_num_batch_dims: int = 0) -> Array:
    require(primal.offset == 0 and is_dense(primal), "the memory would have gaps")
    batch = tangent.shape[:self_num_batch_dims]
    outer = dense_strides((*batch, primal.numel))[:-1]
    return _filled((*batch, *primal.shape), tangent.dtype, 0, (*outer, *primal.strides))


@rule("scalar_tensor")
def scalar_tensor(value: Argument, dtype: DType | None = None) -> Array:
    return _filled((), dtype or default_float(), value)


@rule("empty_strided")
def empty_strided(size: Sizes, stride: Sizes, dtype: DType | None = None) -> Array:
    plain = full(size, 0, dtype or default_float())
    require(len(size) == len(stride) and all(holds(step >= 0) for step in stride), "bad strides")
    require(is_dense(Array(plain.value, plain.dtype, plain.shape, tuple(stride))), "the memory would have gaps")
    return _filled(plain.shape, plain.dtype, 0, stride)


@rule("new_empty_strided")
def new_empty_strided(x: Array, size: Sizes, stride: Sizes, dtype: DType | None = None) -> Array:
    return empty_strided(size, stride, dtype or x.dtype)


@rule("empty_permuted")
def empty_permuted(size: Sizes, order: Sequence[int], dtype: DType | None = None) -> Array:
    require(len(order) == len(size) and min(order, default=0) >= 0, "the layout is no permutation")
    shape = sizes_of(size)
    return _filled(shape, dtype or default_float(), 0, dense_strides(shape, distinct_axes(order, len(size))))


@rule("eye")
def eye(n: Index, m: Index | None = None, dtype: DType | None = None) -> Array:
    return compute(sizes_of((n, n if m is None else m)), dtype or default_float(), scalar.same_index)


@rule("arange.default")
def arange_to(end: Any, dtype: DType | None = None) -> Array:
    return arange(0, end, dtype=dtype)


@rule("arange.start", "arange.start_step")
def arange(start: Any, end: Any, step: Any = 1, dtype: DType | None = None) -> Array:
    bounds = (start, end, step)
    require(dtype != BOOL and all(dtype_of(n) != BOOL for n in bounds), "bools make no range")
    if all(isinstance(n, (int, Formula)) for n in bounds):
        span, stride = (end - start, step) if holds(step > 0) else (start - end, -step)
        require(holds(stride > 0) and span >= 0, "the step leads away from the end")
        return compute((ceildiv(span, stride),), dtype or I64, lambda i: scalar.from_index(start + i * step))
    require(all(isinstance(n, (int, float)) and math.isfinite(n) for n in bounds), "the length is not known")
    require(dtype not in INTEGERS and step != 0 and 0 <= (end - start) / step < 2**62, "no range of floats")
    length = math.ceil((end - start) / step)
    return compute((length,), dtype or default_float(), lambda i: lift(i, F64) * step + start)


def _spaced(start: Argument, end: Argument, steps: int, ends: DType, dtype: DType) -> Callable[[Index], Scalar]:
    """Evenly spaced values in `dtype`, each counted from the nearer end so that both ends are exact."""
    require(steps >= 0, "the number of steps is negative")
    for bound in (start, end):
        require(not shape_of(bound), "each end must be one value")
        require_fits(bound, ends)

    def value(i: Index) -> Scalar:
        first, last = (element(bound, (), ends).to(dtype) for bound in (start, end))
        if steps == 1:
            return first
        step = (last - first) / (steps - 1)
        upper = scalar.nonnegative(i - steps // 2)
        return where(upper, last - step * lift(steps - 1 - i, dtype), first + step * lift(i, dtype))

    return value


@rule("linspace")
def linspace(start: Argument, end: Argument, steps: int, dtype: DType | None = None) -> Array:
    dtype = dtype or default_float()
    require(dtype in FLOATS - dtypes.HALVES, "eager's rounding of each step shows in this type")
    return compute((steps,), dtype, _spaced(start, end, steps, dtype, dtype))


@rule("logspace")
def logspace(start: Argument, end: Argument, steps: int, base: float = 10.0, dtype: DType | None = None) -> Array:
    dtype = dtype or default_float()
    require(dtype in FLOATS - dtypes.HALVES, "eager's rounding of each step shows in this type")
    exponent = _spaced(start, end, steps, dtype, F64)
    return compute((steps,), dtype, lambda i: apply("pow", base, exponent(i)))
