"""Layer, RMS and group normalisation, and their gradients."""

from collections.abc import Callable, Sequence

from firesteel.ir import dtypes, scalar
from firesteel.ir.dtypes import F32, F64, FLOATS, HALVES, DType
from firesteel.ir.index import Index, Shape, product
from firesteel.ir.scalar import Scalar
from firesteel.ops import builder
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, fixed, require, same, same_shape
from firesteel.ops.folding import Fold
from firesteel.ops.promotion import Argument, element, wide
from firesteel.ops.registry import rule
from firesteel.ops.spatial import in_format_of, in_format_on_cpu

Term = Callable[[Shape, Shape], Scalar]  # takes a statistic's coordinates and its summation variables
Gradients = tuple[Array | None, Array | None, Array | None]


def sums(shape: Sequence[Index], dtype: DType, extents: Sequence[Index], term: Term) -> Array:
    return compute(shape, dtype, lambda *at: builder.reduction("add", extents, lambda *k: wide(term(at, k))))


def means(shape: Sequence[Index], dtype: DType, extents: Sequence[Index], term: Term) -> Array:
    def body(*at: Index) -> Scalar:
        return builder.reduction("add", extents, lambda *k: wide(term(at, k))) / product(extents)

    return compute(shape, dtypes.widened(dtype), body)


def moments(shape: Sequence[Index], dtype: DType, extents: Sequence[Index], term: Term) -> tuple[Array, Array]:
    """The mean and the biased variance, in two passes, which loses no digits to a large mean."""
    mean = means(shape, dtype, extents, term)
    return mean, means(shape, dtype, extents, lambda at, k: _square(wide(term(at, k)) - mean.at(*at)))


def inverse_deviation(variance: Array, eps: Argument) -> Array:
    dtype = variance.dtype
    return compute(variance.shape, dtype, lambda *at: 1 / scalar.sqrt(variance.at(*at) + element(eps, (), dtype)))


def _square(x: Scalar) -> Scalar:
    return x * x


def affine(x: Scalar, weight: Array | None, bias: Array | None, coords: Sequence[Index]) -> Scalar:
    scaled = x * wide(weight.at(*coords)) if weight else x
    return scaled + wide(bias.at(*coords)) if bias else scaled


def parameter_dtype(x: Array, shape: Sequence[Index], *parameters: Array | None) -> DType:
    """The dtype of the parameters and the saved statistics: that of `x`, or float32 beside a 16-bit `x`."""
    require(x.dtype in FLOATS, "it takes floats")
    given = [parameter for parameter in parameters if parameter]
    dtype = given[0].dtype if given else x.dtype
    require(dtype == x.dtype or (dtype == F32 and x.dtype in HALVES), "the parameters' dtype does not fit")
    require(all(p.dtype == dtype and same_shape(p.shape, shape) for p in given), "the parameters do not fit")
    return dtype


def _require_unmixed(x: Array, parameters: DType) -> None:
    require(parameters == x.dtype, "on a GPU, the parameters need the dtype of the input")


def _leading(x: Array, normalized: Shape) -> int:
    """How many axes come before the normalised ones."""
    count = x.rank - len(normalized)
    require(0 <= count < x.rank and same_shape(x.shape[count:], normalized), "the normalised shape does not fit")
    return count


@rule("native_layer_norm")
def native_layer_norm(
    x: Array, normalized: Shape, weight: Array | None, bias: Array | None, eps: Argument
) -> tuple[Array, Array, Array]:
    lead, saved = _leading(x, normalized), parameter_dtype(x, normalized, weight, bias)
    require(0 not in normalized, "there is nothing to normalise")
    if builder.on_gpu():
        _require_unmixed(x, saved)
        saved = dtypes.widened(x.dtype)
    mean, variance = moments(x.shape[:lead], x.dtype, x.shape[lead:], lambda at, k: x.at(*at, *k))
    scale = inverse_deviation(variance, eps)

    def body(*at: Index) -> Scalar:
        return affine((wide(x.at(*at)) - mean.at(*at[:lead])) * scale.at(*at[:lead]), weight, bias, at)

    def kept(statistic: Array) -> Array:
        return compute((*statistic.shape, *[1] * len(normalized)), saved, lambda *at: statistic.at(*at[:lead]))

    return compute(x.shape, x.dtype, body), kept(mean), kept(scale)


@rule("layer_norm")
def layer_norm(
    x: Array, normalized: Shape, weight: Array | None = None, bias: Array | None = None, eps: Argument = 1e-5, *_: bool
) -> Array:
    return native_layer_norm(x, normalized, weight, bias, eps)[0]


@rule("native_layer_norm_backward")
def native_layer_norm_backward(
    grad: Array,
    x: Array,
    normalized: Shape,
    mean: Array,
    scale: Array,
    weight: Array | None,
    bias: Array | None,
    wanted: Sequence[bool],
) -> Gradients:
    lead, dtype = _leading(x, normalized), parameter_dtype(x, normalized, weight, bias)
    rows, columns = x.shape[:lead], x.shape[lead:]
    require(grad.dtype == x.dtype and same_shape(grad.shape, x.shape), "the gradient does not fit")
    parameter_dtype(x, (*rows, *[1] * len(columns)), mean, scale)
    require((weight is not None or not wanted[1]) and (bias is not None or not wanted[2]), "a parameter is missing")

    def standard(*at: Index) -> Scalar:
        return (wide(x.at(*at)) - wide(mean.at(*at))) * wide(scale.at(*at))

    def weighted(*at: Index) -> Scalar:
        return affine(wide(grad.at(*at)), weight, None, at)

    offset = means(rows, x.dtype, columns, lambda at, k: weighted(*at, *k))
    slope = means(rows, x.dtype, columns, lambda at, k: weighted(*at, *k) * standard(*at, *k))

    def body(*at: Index) -> Scalar:
        return (weighted(*at) - offset.at(*at[:lead]) - standard(*at) * slope.at(*at[:lead])) * wide(scale.at(*at))

    return (
        compute(x.shape, x.dtype, body) if wanted[0] else None,
        sums(columns, dtype, rows, lambda at, k: wide(grad.at(*k, *at)) * standard(*k, *at)) if wanted[1] else None,
        sums(columns, dtype, rows, lambda at, k: grad.at(*k, *at)) if wanted[2] else None,
    )


@rule("rms_norm")
def rms_norm(x: Array, normalized: Shape, weight: Array | None = None, eps: Argument | None = None) -> Array:
    lead = _leading(x, normalized)
    parameter_dtype(x, normalized, weight)
    power = means(x.shape[:lead], x.dtype, x.shape[lead:], lambda at, k: _square(wide(x.at(*at, *k))))
    scale = inverse_deviation(power, eps if eps is not None else 2.0**-52 if x.dtype == F64 else 2.0**-23)

    def body(*at: Index) -> Scalar:
        return affine(wide(x.at(*at)) * scale.at(*at[:lead]), weight, None, at)

    return compute(x.shape, x.dtype, body, in_format_of(x, x.shape))


def _group_width(x: Array, groups: int) -> Index:
    require(x.rank >= 2 and 0 not in x.shape[1:], "it takes a batch of filled channels")
    require(groups > 0 and same(x.shape[1] % groups, 0), "the groups do not divide the channels")
    return x.shape[1] // groups


def _group_norm(x: Array, groups: int, weight: Array | None, bias: Array | None, eps: Argument) -> tuple[Array, ...]:
    width, saved = _group_width(x, groups), parameter_dtype(x, x.shape[1:2], weight, bias)
    if builder.on_gpu():
        _require_unmixed(x, saved)
    mean, variance = moments(
        (x.shape[0], groups), x.dtype, (width, *x.shape[2:]), lambda at, k: x.at(at[0], at[1] * width + k[0], *k[1:])
    )
    scale = inverse_deviation(variance, eps)
    # Stored by channel, the statistics can be read in vectors whichever axis is innermost.
    centre = compute(x.shape[:2], mean.dtype, lambda n, c: mean.at(n, c // width), stored=True)
    gain = compute(
        x.shape[:2], mean.dtype, lambda n, c: affine(scale.at(n, c // width), weight, None, (c,)), stored=True
    )

    def body(n: Index, c: Index, *position: Index) -> Scalar:
        return affine((wide(x.at(n, c, *position)) - centre.at(n, c)) * gain.at(n, c), None, bias, (c,))

    result = compute(x.shape, x.dtype, body, in_format_on_cpu(x, x.shape))
    return result, builder.copy(mean, saved), builder.copy(scale, saved)


@rule("group_norm")
def group_norm(
    x: Array, groups: Index, weight: Array | None = None, bias: Array | None = None, eps: Argument = 1e-5, *_: bool
) -> Array:
    return _group_norm(x, fixed(groups), weight, bias, eps)[0]


def _require_sizes(x: Array, sizes: Shape) -> None:
    require(x.rank >= 2 and same_shape((*x.shape[:2], product(x.shape[2:])), sizes), "the sizes do not fit")


@rule("native_group_norm")
def native_group_norm(
    x: Array, weight: Array | None, bias: Array | None, n: Index, c: Index, area: Index, groups: Index, eps: Argument
) -> tuple[Array, ...]:
    _require_sizes(x, (n, c, area))
    return _group_norm(x, fixed(groups), weight, bias, eps)


@rule("native_group_norm_backward")
def native_group_norm_backward(
    grad: Array,
    x: Array,
    mean: Array,
    scale: Array,
    weight: Array | None,
    batch: Index,
    channels: Index,
    area: Index,
    groups: Index,
    wanted: Sequence[bool],
) -> Gradients:
    _require_sizes(x, (batch, channels, area))
    width, dtype = _group_width(x, fixed(groups)), parameter_dtype(x, x.shape[1:2], weight)
    require(grad.dtype == x.dtype and same_shape(grad.shape, x.shape), "the gradient does not fit")
    parameter_dtype(x, (batch, groups), mean, scale)

    def standard(n: Index, c: Index, *position: Index) -> Scalar:
        return (wide(x.at(n, c, *position)) - wide(mean.at(n, c // width))) * wide(scale.at(n, c // width))

    def by_group(by_channel: Array) -> Array:
        def term(at: Shape, k: Shape) -> Scalar:
            channel = at[1] * width + k[0]
            return affine(by_channel.at(at[0], channel), weight, None, (channel,)) / area

        return means(mean.shape, x.dtype, (width,), term)

    def over_batch(by_channel: Array) -> Array:
        return sums(x.shape[1:2], dtype, x.shape[:1], lambda at, k: by_channel.at(*k, *at))

    work = dtypes.widened(x.dtype)
    plain = sums(x.shape[:2], work, x.shape[2:], lambda at, k: grad.at(*at, *k))
    along = sums(x.shape[:2], work, x.shape[2:], lambda at, k: wide(grad.at(*at, *k)) * standard(*at, *k))
    offset, slope = by_group(plain), by_group(along)

    def body(n: Index, c: Index, *position: Index) -> Scalar:
        weighted, g = affine(wide(grad.at(n, c, *position)), weight, None, (c,)), c // width
        return (weighted - offset.at(n, g) - standard(n, c, *position) * slope.at(n, g)) * wide(scale.at(n, g))

    return (
        compute(x.shape, x.dtype, body, in_format_on_cpu(x, x.shape)) if wanted[0] else None,
        over_batch(along) if wanted[1] else None,
        over_batch(plain) if wanted[2] else None,
    )


def _overlaps(a: Array, v: Array, g: Array, dim: int) -> Array:
    """The sum of `a * v` for each element of `g`."""
    require(v.dtype == g.dtype and v.dtype in FLOATS and v.rank > 0 and dim in (0, v.rank - 1), "it does not fit")
    require(same_shape(g.shape, [size if axis == dim else 1 for axis, size in enumerate(v.shape)]), "g does not fit")
    fold = Fold(v.shape, tuple(axis for axis in range(v.rank) if axis != dim))
    return fold.reduce("add", dtypes.widened(v.dtype), lambda *at: wide(a.at(*at)) * wide(v.at(*at)))


@rule("_weight_norm_interface")
def weight_norm(v: Array, g: Array, dim: int = 0) -> tuple[Array, Array]:
    power = _overlaps(v, v, g, dim)
    norm = compute(g.shape, power.dtype, lambda *at: scalar.sqrt(power.at(*at)))
    return compute(v.shape, v.dtype, lambda *at: wide(v.at(*at)) * (wide(g.at(*at)) / norm.at(*at))), norm


@rule("_weight_norm_interface_backward")
def weight_norm_backward(grad: Array, v: Array, g: Array, norm: Array, dim: int) -> tuple[Array, Array]:
    require(grad.dtype == v.dtype and same_shape(grad.shape, v.shape), "the gradient does not fit")
    require(norm.dtype == dtypes.widened(v.dtype) and same_shape(norm.shape, g.shape), "the norms do not fit")
    along = _overlaps(grad, v, g, dim)

    def body(*at: Index) -> Scalar:
        across = wide(grad.at(*at)) - wide(v.at(*at)) * (along.at(*at) / _square(norm.at(*at)))
        return across * (wide(g.at(*at)) / norm.at(*at))

    return compute(v.shape, v.dtype, body), compute(g.shape, g.dtype, lambda *at: along.at(*at) / norm.at(*at))
