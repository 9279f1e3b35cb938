"""Convolution in one to three dimensions, plain and transposed, and its gradients."""

from collections.abc import Sequence

from firesteel.ir.dtypes import BF16, F32, F64, FLOATS, I64
from firesteel.ir.index import Index, Shape, dense_strides, product
from firesteel.ir.scalar import Scalar
from firesteel.ops import builder, strides
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, fixed, holds, require, same
from firesteel.ops.filtering import FilterAxis, filter_gradient, forward_sums, input_gradient, transposed_sums
from firesteel.ops.promotion import wide
from firesteel.ops.registry import rule
from firesteel.ops.spatial import Sizes, per_axis, with_axis


def _memory_order(x: Array, w: Array, axes: Sequence[FilterAxis], extra: Shape, groups: int) -> Sequence[int] | None:
    """The order of the axes of eager's result, which depends on the library that it picks."""
    if builder.on_gpu() and x.dtype == F64:
        return None
    if x.rank == 3:
        return (0, 2, 1) if strides.suggested_order(with_axis(w, 2))[-1] == 1 else None
    if all(strides.suggested_order(operand)[-1] != 1 for operand in (x, w)):
        return None
    if x.rank == 5 and not builder.on_gpu():
        large = (
            groups > 1 or x.shape[0] != 1 or min(map(fixed, w.shape[-2:])) > 3 or holds(product(x.shape[:4]) > 20480)
        )
        plain = all(more == 0 or holds(more < axis.stride) for axis, more in zip(axes, extra, strict=False))
        if not (plain and (x.dtype == BF16 or (x.dtype == F32 and large))):
            return None
    return strides.channels_last(x.rank)


def _slidings(x: Array, w: Array, stride: Sizes, padding: Sizes, dilation: Sizes) -> list[FilterAxis]:
    require(x.rank == w.rank and 3 <= x.rank <= 5, "the ranks do not fit")
    integral = x.dtype == I64 and not builder.on_gpu()
    require(x.dtype == w.dtype and (x.dtype in FLOATS or integral), "the dtypes do not fit")
    require(0 not in w.shape and 0 not in x.shape[1:], "only the batch may be empty")
    rank = x.rank - 2
    given = (per_axis(stride, rank, 1), per_axis(padding, rank, 0), per_axis(dilation, rank, 1))
    return [FilterAxis(*each) for each in zip(map(fixed, w.shape[2:]), *given, strict=True)]


def _output_shape(x: Array, w: Array, axes: Sequence[FilterAxis], transposed: bool, extra: Shape, groups: int) -> Shape:
    """`extra` is the output padding if `transposed`, and otherwise further padding after the last element."""
    require(groups > 0 and same(w.shape[0] % groups, 0), "the groups do not divide the filters")
    require(same(x.shape[1], w.shape[0] if transposed else w.shape[1] * groups), "the channels do not fit")
    sizes = []
    for size, axis, more in zip(x.shape[2:], axes, extra, strict=True):
        if transposed:
            require(more < max(axis.stride, axis.dilation), "the output padding is too large")
            sizes.append((size - 1) * axis.stride - 2 * axis.padding + axis.span + more)
        else:
            sizes.append((size + 2 * axis.padding + more - axis.span) // axis.stride + 1)
        require(sizes[-1] >= 1, "the output would be empty")
    return (x.shape[0], w.shape[1] * groups if transposed else w.shape[0], *map(builder.settled, sizes))


def _convolve(
    x: Array,
    w: Array,
    bias: Array | None,
    axes: list[FilterAxis],
    transposed: bool,
    extra: Shape,
    groups: int,
    batched: bool,
) -> Array:
    shape = _output_shape(x, w, axes, transposed, extra, groups)
    require(
        bias is None or (bias.dtype == x.dtype and builder.same_shape(bias.shape, shape[1:2])), "the bias does not fit"
    )
    steps = dense_strides(shape, _memory_order(x, w, axes, extra if transposed else (), groups))
    sums = (transposed_sums if transposed else forward_sums)(x, w, axes, groups, shape[2:])

    def body(n: Index, o: Index, *position: Index) -> Scalar:
        return sums(n, o, *position) + wide(bias.at(o)) if bias else sums(n, o, *position)

    if batched:
        return compute(shape, x.dtype, body, steps, innermost=1)
    return compute(shape[1:], x.dtype, lambda *coords: body(0, *coords), steps[1:], innermost=0)


@rule("convolution", "_convolution")
def convolution(
    x: Array,
    w: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: Index,
    *_backend_flags: bool,
) -> Array:
    axes = _slidings(x, w, stride, padding, dilation)
    extra = per_axis(output_padding, len(axes), 0) if transposed else (0,) * len(axes)
    return _convolve(x, w, bias, axes, transposed, extra, fixed(groups), batched=True)


def _register(rank: int) -> None:
    def batch_of(x: Array, w: Array) -> Array:
        require(w.rank == rank + 2, "the weight's rank does not fit")
        return with_axis(x, 0) if x.rank == rank + 1 else x

    @rule(f"conv{rank}d")
    def conv(
        x: Array,
        w: Array,
        bias: Array | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: Index = 1,
    ) -> Array:
        batch = batch_of(x, w)
        axes, extra = _slidings(batch, w, stride, 0 if isinstance(padding, str) else padding, dilation), (0,) * rank
        if isinstance(padding, str) and padding != "valid":
            require(padding == "same" and all(axis.stride == 1 for axis in axes), "the padding is not valid")
            extra = tuple((axis.span - 1) % 2 for axis in axes)
            axes = [axis._replace(padding=(axis.span - 1) // 2) for axis in axes]
        return _convolve(batch, w, bias, axes, False, extra, fixed(groups), batched=batch is x)

    @rule(f"conv_transpose{rank}d")
    def conv_transpose(
        x: Array,
        w: Array,
        bias: Array | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: Index = 1,
        dilation: Sizes = 1,
    ) -> Array:
        batch = batch_of(x, w)
        axes, extra = _slidings(batch, w, stride, padding, dilation), per_axis(output_padding, rank, 0)
        return _convolve(batch, w, bias, axes, True, extra, fixed(groups), batched=batch is x)


for _rank in (1, 2, 3):
    _register(_rank)


@rule("convolution_backward")
def convolution_backward(
    grad: Array,
    x: Array,
    w: Array,
    _bias_sizes: Shape | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: Index,
    wanted: Sequence[bool],
) -> tuple[Array | None, ...]:
    axes, groups = _slidings(x, w, stride, padding, dilation), fixed(groups)
    extra = per_axis(output_padding, len(axes), 0) if transposed else (0,) * len(axes)
    require(
        builder.same_shape(grad.shape, _output_shape(x, w, axes, transposed, extra, groups)), "the shapes do not fit"
    )
    require(grad.dtype == x.dtype and x.dtype in FLOATS, "the dtypes do not fit")
    order = _memory_order(x, w, axes, extra, groups)
    of_input = of_weight = of_bias = None
    if wanted[0]:
        sums = (forward_sums if transposed else input_gradient)(grad, w, axes, groups, x.shape[2:])
        of_input = compute(x.shape, x.dtype, sums, dense_strides(x.shape, order), innermost=1)
    if wanted[1]:
        small, large = (x, grad) if transposed else (grad, x)
        sums = filter_gradient(small, large, w.shape, axes, groups)
        of_weight = compute(w.shape, x.dtype, sums, dense_strides(w.shape, order))
    if wanted[2]:
        others = strides.replaced(grad.shape, 1)
        of_bias = compute(
            grad.shape[1:2],
            x.dtype,
            lambda o: builder.reduction("add", others, lambda n, *at: wide(grad.at(n, o, *at))),
        )
    return of_input, of_weight, of_bias
