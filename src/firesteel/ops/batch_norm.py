"""Batch and instance normalisation, with their running statistics and gradients."""

from collections.abc import Sequence

from firesteel.ir import dtypes, scalar
from firesteel.ir.dtypes import HALVES
from firesteel.ir.index import Index, Shape, dense_strides, product
from firesteel.ir.scalar import Scalar
from firesteel.ops import builder, strides
from firesteel.ops.array import Array
from firesteel.ops.builder import Decline, call, compute, require
from firesteel.ops.norms import Gradients, affine, inverse_deviation, moments, parameter_dtype, sums
from firesteel.ops.promotion import Argument, element, wide
from firesteel.ops.registry import aten, rule
from firesteel.ops.spatial import in_format_of

Vector = Array | None  # one element for each channel


def _layout(x: Array) -> Shape:
    return dense_strides(x.shape) if strides.is_contiguous(x) else in_format_of(x, x.shape)


def _checked_dtype(x: Array, *vectors: Vector) -> str:
    require(x.rank >= 2 and 0 not in x.shape, "it takes a filled batch of channels")
    return parameter_dtype(x, x.shape[1:2], *vectors)


def _widened(vector: Array) -> Array:
    return call(aten._to_copy.default, vector, dtype=dtypes.F32) if vector.dtype in HALVES else vector


def _with_running_statistics(
    x: Array, weight: Vector, bias: Vector, mean: Vector, variance: Vector, eps: Argument
) -> Array:
    """One multiply-add per element. The scale and shift use `call`, so they are precomputed from weights."""
    _checked_dtype(x, weight, bias, mean, variance)
    if mean is None or variance is None:
        raise Decline("the running statistics are missing")
    scale = call(aten.rsqrt.default, call(aten.add.Scalar, _widened(variance), eps))
    if weight:
        scale = call(aten.mul.Tensor, scale, weight)
    if bias:
        shift = call(aten.addcmul.default, bias, mean, scale, value=-1)
    else:
        shift = call(aten.neg.default, call(aten.mul.Tensor, mean, scale))

    def body(n: Index, c: Index, *position: Index) -> Scalar:
        return scalar.fma(wide(x.at(n, c, *position)), scale.at(c), shift.at(c))

    return compute(x.shape, x.dtype, body, _layout(x))


def _blended(running: Array, momentum: Argument, latest: builder.Body) -> Array:
    def body(c: Index) -> Scalar:
        share = element(momentum, (), dtypes.widened(running.dtype))
        return share * latest(c) + (1 - share) * wide(running.at(c))

    return compute(running.shape, running.dtype, body)


def _normalise(
    x: Array,
    weight: Vector,
    bias: Vector,
    running_mean: Vector,
    running_variance: Vector,
    training: bool,
    momentum: Argument,
    eps: Argument,
) -> tuple[Array, Array, Array, Vector, Vector]:
    """The result, the saved mean and inverse deviation, and the updated running statistics."""
    saved = _checked_dtype(x, weight, bias, running_mean, running_variance)
    require((running_mean is None) == (running_variance is None), "one running statistic is missing")
    if builder.on_gpu():
        saved = dtypes.widened(x.dtype)
    if not training:
        result = _with_running_statistics(x, weight, bias, running_mean, running_variance, eps)
        if builder.on_gpu() and running_mean and running_variance:
            scale = inverse_deviation(builder.copy(running_variance, saved), eps)
            return result, builder.copy(running_mean, saved), scale, None, None
        return result, compute((0,), saved, lambda _: 0), compute((0,), saved, lambda _: 0), None, None
    others = strides.replaced(x.shape, 1)
    count = product(others)
    mean, variance = moments(x.shape[1:2], x.dtype, others, lambda at, k: x.at(k[0], *at, *k[1:]))
    scale = inverse_deviation(variance, eps)

    def body(n: Index, c: Index, *position: Index) -> Scalar:
        return affine((wide(x.at(n, c, *position)) - mean.at(c)) * scale.at(c), weight, bias, (c,))

    return (
        compute(x.shape, x.dtype, body, _layout(x)),
        builder.copy(mean, saved),
        builder.copy(scale, saved),
        running_mean and _blended(running_mean, momentum, mean.at),
        running_variance and _blended(running_variance, momentum, lambda c: variance.at(c) * count / (count - 1)),
    )


def _update(running: Vector, new: Vector) -> None:
    if running and new:
        require(running.strides != (0,), "the elements of a running statistic share memory")
        builder.current.get().assigned.append((running, new))


@rule("native_batch_norm", "_native_batch_norm_legit.default")
def native_batch_norm(
    x: Array,
    weight: Vector,
    bias: Vector,
    mean: Vector,
    variance: Vector,
    training: bool,
    momentum: Argument,
    eps: Argument,
) -> tuple[Array, Array, Array]:
    result, saved_mean, saved_scale, new_mean, new_variance = _normalise(
        x, weight, bias, mean, variance, training, momentum, eps
    )
    _update(mean, new_mean)
    _update(variance, new_variance)
    return result, saved_mean, saved_scale


@rule("batch_norm")
def batch_norm(
    x: Array,
    weight: Vector,
    bias: Vector,
    mean: Vector,
    variance: Vector,
    training: bool,
    momentum: Argument,
    eps: Argument,
    _cudnn: bool,
) -> Array:
    if training:
        return native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)[0]
    return _with_running_statistics(x, weight, bias, mean, variance, eps)


@rule("_native_batch_norm_legit.no_stats")
def without_statistics(
    x: Array, weight: Vector, bias: Vector, training: bool, momentum: Argument, eps: Argument
) -> tuple[Array, Array, Array]:
    return native_batch_norm(x, weight, bias, None, None, training, momentum, eps)


@rule("_native_batch_norm_legit_no_training")
def without_training(
    x: Array, weight: Vector, bias: Vector, mean: Array, variance: Array, momentum: Argument, eps: Argument
) -> tuple[Array, Array, Array]:
    return native_batch_norm(x, weight, bias, mean, variance, False, momentum, eps)


@rule("_native_batch_norm_legit_functional")
def functional(
    x: Array,
    weight: Vector,
    bias: Vector,
    mean: Array,
    variance: Array,
    training: bool,
    momentum: Argument,
    eps: Argument,
) -> tuple[Array, ...]:
    result, saved_mean, saved_scale, new_mean, new_variance = _normalise(
        x, weight, bias, mean, variance, training, momentum, eps
    )
    return result, saved_mean, saved_scale, new_mean or builder.copy(mean), new_variance or builder.copy(variance)


@rule("_batch_norm_with_update")
def with_update(
    x: Array, weight: Vector, bias: Vector, mean: Array, variance: Array, momentum: Argument, eps: Argument
) -> tuple[Array, ...]:
    require(not builder.on_gpu(), "cuDNN's gradient needs what its own kernel sets aside")
    return *native_batch_norm(x, weight, bias, mean, variance, True, momentum, eps), compute(
        (0,), dtypes.U8, lambda _: 0
    )


@rule("native_batch_norm_backward", "batch_norm_backward")
def native_batch_norm_backward(
    grad: Array,
    x: Array,
    weight: Vector,
    running_mean: Vector,
    running_variance: Vector,
    saved_mean: Vector,
    saved_scale: Vector,
    training: bool,
    eps: Argument,
    wanted: Sequence[bool],
    _reserve: Array | None = None,
) -> Gradients:
    mean, spread = (saved_mean, saved_scale) if training else (running_mean, running_variance)
    dtype, work = _checked_dtype(x, mean, spread), dtypes.widened(x.dtype)
    if weight:  # a GPU saves statistics in float32 whatever the weight's dtype
        dtype = _checked_dtype(x, weight) if builder.on_gpu() else _checked_dtype(x, weight, mean, spread)
    require(grad.dtype == x.dtype and builder.same_shape(grad.shape, x.shape), "the gradient does not fit")
    if mean is None or spread is None:
        raise Decline("the statistics are missing")
    scale = spread if training else inverse_deviation(builder.copy(spread, work), eps)
    others = strides.replaced(x.shape, 1)

    def standard(n: Index, c: Index, *position: Index) -> Scalar:
        return (wide(x.at(n, c, *position)) - wide(mean.at(c))) * wide(scale.at(c))

    def along(at: Shape, k: Shape) -> Scalar:
        return wide(grad.at(k[0], *at, *k[1:])) * standard(k[0], *at, *k[1:])

    of_weight = sums(x.shape[1:2], work, others, along)
    of_bias = sums(x.shape[1:2], work, others, lambda at, k: grad.at(k[0], *at, *k[1:]))

    def body(n: Index, c: Index, *position: Index) -> Scalar:
        change = wide(grad.at(n, c, *position))
        if training:
            share = 1 / scalar.lift(product(others), work)
            change = change - (of_bias.at(c) + standard(n, c, *position) * of_weight.at(c)) * share
        return affine(change * wide(scale.at(c)), weight, None, (c,))

    return (
        compute(x.shape, x.dtype, body, in_format_of(x, x.shape)) if wanted[0] else None,
        builder.copy(of_weight, dtype) if wanted[1] else None,
        builder.copy(of_bias, dtype) if wanted[2] else None,
    )


@rule("instance_norm")
def instance_norm(
    x: Array,
    weight: Vector,
    bias: Vector,
    running_mean: Vector,
    running_variance: Vector,
    own_statistics: bool,
    momentum: Argument,
    eps: Argument,
    _cudnn: bool,
) -> Array:
    if not own_statistics:
        return builder.copy(_with_running_statistics(x, weight, bias, running_mean, running_variance, eps))
    _checked_dtype(x, weight, bias, running_mean, running_variance)
    require((running_mean is None) == (running_variance is None), "one running statistic is missing")
    batch, area = x.shape[0], product(x.shape[2:])
    mean, variance = moments(x.shape[:2], x.dtype, x.shape[2:], lambda at, k: x.at(*at, *k))
    scale = inverse_deviation(variance, eps)

    def body(n: Index, c: Index, *position: Index) -> Scalar:
        return affine((wide(x.at(n, c, *position)) - mean.at(n, c)) * scale.at(n, c), weight, bias, (c,))

    def over_batch(statistic: Array, c: Index) -> Scalar:
        return builder.reduction("add", (batch,), lambda n: statistic.at(n, c)) / batch

    result = compute(x.shape, x.dtype, body)
    if running_mean and running_variance:
        new_mean = _blended(running_mean, momentum, lambda c: over_batch(mean, c))
        new_variance = _blended(running_variance, momentum, lambda c: over_batch(variance, c) * area / (area - 1))
        _update(running_mean, new_mean)
        _update(running_variance, new_variance)
    return result
