"""Max and average pooling in one to three dimensions, fixed and adaptive, and their gradients."""

from collections.abc import Sequence
from typing import NamedTuple

from firesteel.ir import dtypes, scalar
from firesteel.ir.dtypes import BOOL, FLOATS, I64
from firesteel.ir.index import Index, Shape, ceildiv, dense_strides, least, most, offset_of, product
from firesteel.ir.scalar import TRUE, Scalar
from firesteel.ops import builder, strides
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, holds, require, settled
from firesteel.ops.promotion import wide
from firesteel.ops.registry import rule
from firesteel.ops.spatial import Sizes, in_format_of, per_axis, with_axis

Found = tuple[Index, Scalar]  # a position, and whether it counts


class Sliding(NamedTuple):
    """Windows of one length at even steps along an axis of `size`."""

    size: Index
    outputs: Index
    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def overlap(self) -> Index:
        """How many windows may hold one element."""
        return ceildiv((self.taps - 1) * self.dilation + 1, self.stride)

    def source(self, output: Index, tap: Index) -> Found:
        at = output * self.stride + tap * self.dilation - self.padding
        return at, scalar.inside(at, self.size)

    def holder(self, at: Index, which: Index) -> Found:
        output, reach = (
            (at + self.padding) // self.stride - which,
            (at + self.padding) % self.stride + which * self.stride,
        )
        return output, scalar.inside(output, self.outputs) & scalar.nonnegative((self.taps - 1) * self.dilation - reach)

    def length(self, output: Index, with_padding: bool) -> Index:
        start, margin = output * self.stride - self.padding, self.padding if with_padding else 0
        return least(self.taps, self.size + margin - start) - most(0, -margin - start)


class Adaptive(NamedTuple):
    """Windows that spread evenly over an axis of `size`."""

    size: Index
    outputs: Index

    @property
    def taps(self) -> Index:
        return _longest_share(self.size, self.outputs)

    @property
    def overlap(self) -> Index:
        return _longest_share(self.outputs, self.size)

    def source(self, output: Index, tap: Index) -> Found:
        return _share(output, tap, self.size, self.outputs)

    def holder(self, at: Index, which: Index) -> Found:
        return _share(at, which, self.outputs, self.size)

    def length(self, output: Index, with_padding: bool) -> Index:
        if self.size % self.outputs == 0:
            return self.size // self.outputs
        return ceildiv((output + 1) * self.size, self.outputs) - output * self.size // self.outputs


def _longest_share(size: Index, parts: Index) -> Index:
    if size % parts == 0:
        return size // parts
    return 1 if parts % size == 0 else ceildiv(size, parts) + 1


def _share(part: Index, step: Index, size: Index, parts: Index) -> Found:
    at = part * size // parts + step
    if size % parts == 0 or parts % size == 0:
        return at, TRUE
    return at, scalar.nonnegative((part + 1) * size - at * parts - 1)


Axes = Sequence[Sliding | Adaptive]


def _require_images(x: Array, rank: int) -> None:
    require(x.rank in (rank + 1, rank + 2) and 0 not in x.shape[-rank - 1 :], "it takes filled images")
    require(x.dtype != BOOL, "it takes numbers")


def _slidings(x: Array, rank: int, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool) -> Axes:
    _require_images(x, rank)
    taps = per_axis(kernel, rank, 1)
    given = (
        taps if stride == () else per_axis(stride, rank, 1),
        per_axis(padding, rank, 0),
        per_axis(dilation, rank, 1),
    )
    axes = []
    for size, length, step, margin, gap in zip(x.shape[-rank:], taps, *given, strict=True):
        require(margin <= length // 2, "the padding exceeds half of the window")
        room = size + 2 * margin - (length - 1) * gap - 1
        outputs = (ceildiv(room, step) if ceil else room // step) + 1
        if ceil and holds((outputs - 1) * step >= size + margin):
            outputs = outputs - 1  # the last window may not start in the padding
        require(outputs >= 1, "the output would be empty")
        axes.append(Sliding(size, settled(outputs), length, step, margin, gap))
    return axes


def _adaptives(x: Array, rank: int, outputs: Sequence[Index]) -> Axes:
    _require_images(x, rank)
    require(x.dtype in FLOATS and len(outputs) == rank and all(holds(n >= 1) for n in outputs), "it does not fit")
    return [Adaptive(size, settled(n)) for size, n in zip(x.shape[-rank:], outputs, strict=True)]


def _pooled_shape(x: Array, axes: Axes) -> Shape:
    return (*x.shape[: -len(axes)], *(axis.outputs for axis in axes))


def _layout(x: Array, shape: Shape, rank: int, volumes_too: bool = False) -> Shape:
    """Eager keeps channels last in images, in sequences as images of one row, and for some operators in volumes."""
    if rank == 1 and x.rank == 3:
        return strides.replaced(in_format_of(with_axis(x, 2), (*shape[:2], 1, shape[2])), 2)
    if rank == 3 and volumes_too and x.rank == 4:
        batch = with_axis(x, 0)
        last = not strides.is_contiguous(x) and strides.is_contiguous(batch, strides.channels_last(5))
        return dense_strides(shape, (1, 2, 3, 0) if last else None)
    return in_format_of(x, shape) if x.rank == rank + 2 and (rank == 2 or volumes_too) else dense_strides(shape)


def _window(axes: Axes, coords: Shape) -> tuple[Shape, Shape, Scalar]:
    """Variables over the window of the output at `coords`, the element that they reach, and whether it counts."""
    taps, lead = builder.loops([axis.taps for axis in axes]), len(coords) - len(axes)
    sources = [axis.source(at, tap) for axis, at, tap in zip(axes, coords[lead:], taps, strict=True)]
    return taps, (*coords[:lead], *(at for at, _ in sources)), scalar.all_of([counts for _, counts in sources])


def _holders(axes: Axes, coords: Shape) -> tuple[Shape, Shape, Scalar]:
    """Like `_window`, but over the outputs whose windows hold the input at `coords`."""
    which, lead = builder.loops([axis.overlap for axis in axes]), len(coords) - len(axes)
    holders = [axis.holder(at, k) for axis, at, k in zip(axes, coords[lead:], which, strict=True)]
    return which, (*coords[:lead], *(at for at, _ in holders)), scalar.all_of([counts for _, counts in holders])


def _flat(axes: Axes, coords: Shape) -> Scalar:
    return scalar.from_index(offset_of(coords[-len(axes) :], dense_strides([axis.size for axis in axes])))


def _maxima(x: Array, axes: Axes, layout: Shape) -> Array:
    def body(*coords: Index) -> Scalar:
        taps, source, counts = _window(axes, coords)
        return scalar.reduce("max", scalar.guard(counts, wide(x.at(*source)), dtypes.lowest(x.dtype)), *taps)

    return compute(_pooled_shape(x, axes), x.dtype, body, layout)


def _maxima_with_indices(x: Array, axes: Axes, volumes_too: bool = False) -> tuple[Array, Array]:
    shape = _pooled_shape(x, axes)
    layout = _layout(x, shape, len(axes), volumes_too)
    maxima, never = _maxima(x, axes, layout), dtypes.highest(I64)

    def claims(*coords: Index) -> Scalar:
        # Eager reports the first maximum but the last NaN, so a NaN competes with its index inverted.
        taps, source, counts = _window(axes, coords)
        value, flat = x.at(*source), _flat(axes, source)
        claim = scalar.where(scalar.isnan(value), ~flat, scalar.where(value.eq(maxima.at(*coords)), flat, never))
        return scalar.reduce("min", scalar.guard(counts, claim, never) if claim.loads else claim, *taps)

    best = compute(shape, I64, claims, layout)
    return maxima, compute(shape, I64, lambda *at: scalar.maximum(best.at(*at), ~best.at(*at)), layout)


def _divisor(axes: Axes, coords: Shape, with_padding: bool, override: Index | None) -> Index:
    if override is not None:
        return override
    return product(axis.length(at, with_padding) for axis, at in zip(axes, coords[-len(axes) :], strict=True))


def _averages(x: Array, axes: Axes, with_padding: bool = False, override: Index | None = None) -> Array:
    require((x.dtype in FLOATS or x.dtype == I64) and override != 0, "the dtype or the divisor does not fit")

    def body(*coords: Index) -> Scalar:
        taps, source, counts = _window(axes, coords)
        total = scalar.reduce("add", scalar.guard(counts, wide(x.at(*source)), 0), *taps)
        return total / _divisor(axes, coords, with_padding, override)

    shape = _pooled_shape(x, axes)
    return compute(shape, x.dtype, body, _layout(x, shape, len(axes)))


def _require_gradient(grad: Array, x: Array, axes: Axes) -> None:
    fits = grad.dtype == x.dtype and x.dtype in FLOATS and builder.same_shape(grad.shape, _pooled_shape(x, axes))
    require(fits, "the gradient does not fit")


def _maxima_backward(grad: Array, x: Array, axes: Axes, indices: Array, volumes_too: bool = False) -> Array:
    _require_gradient(grad, x, axes)
    require(indices.dtype == I64 and builder.same_shape(indices.shape, grad.shape), "the indices do not fit")

    def body(*coords: Index) -> Scalar:
        which, output, counts = _holders(axes, coords)
        share = scalar.where(indices.at(*output).eq(_flat(axes, coords)), wide(grad.at(*output)), 0)
        return scalar.reduce("add", scalar.guard(counts, share, 0), *which)

    return compute(x.shape, x.dtype, body, _layout(x, x.shape, len(axes), volumes_too))


def _averages_backward(
    grad: Array, x: Array, axes: Axes, with_padding: bool = False, override: Index | None = None
) -> Array:
    _require_gradient(grad, x, axes)
    require(override != 0, "the divisor is zero")
    work = dtypes.widened(x.dtype)
    shares = compute(grad.shape, work, lambda *at: wide(grad.at(*at)) / _divisor(axes, at, with_padding, override))

    def body(*coords: Index) -> Scalar:
        which, output, counts = _holders(axes, coords)
        return scalar.reduce("add", scalar.guard(counts, shares.at(*output), 0), *which)

    return compute(x.shape, x.dtype, body, _layout(x, x.shape, len(axes)))


def _register(rank: int) -> None:
    @rule(f"max_pool{rank}d")
    def max_pool(
        x: Array, kernel: Sizes, stride: Sizes = (), padding: Sizes = 0, dilation: Sizes = 1, ceil: bool = False
    ) -> Array:
        axes = _slidings(x, rank, kernel, stride, padding, dilation, ceil)
        shape = _pooled_shape(x, axes)
        require(rank > 1 or x.dtype in FLOATS, "it takes floats")
        return _maxima(x, axes, dense_strides(shape) if rank == 1 else _layout(x, shape, rank, volumes_too=True))

    @rule(f"max_pool{rank}d_with_indices")
    def max_pool_with_indices(
        x: Array, kernel: Sizes, stride: Sizes = (), padding: Sizes = 0, dilation: Sizes = 1, ceil: bool = False
    ) -> tuple[Array, Array]:
        axes = _slidings(x, rank, kernel, stride, padding, dilation, ceil)
        reaches = all(holds(axis.size >= gap) for axis, gap in zip(axes, per_axis(dilation, rank, 1), strict=True))
        require(reaches, "a window may hold only padding")
        return _maxima_with_indices(x, axes, volumes_too=True)

    @rule(f"avg_pool{rank}d")
    def avg_pool(
        x: Array,
        kernel: Sizes,
        stride: Sizes = (),
        padding: Sizes = 0,
        ceil: bool = False,
        with_padding: bool = True,
        override: Index | None = None,
    ) -> Array:
        axes = _slidings(x, rank, kernel, stride, padding, 1, ceil)
        if rank == 3:
            require(x.dtype not in dtypes.HALVES, "eager has no such kernel")
            require(all(holds(axis.size >= axis.taps) for axis in axes), "the window exceeds the volume")
        return _averages(x, axes, with_padding, override)

    @rule(f"adaptive_avg_pool{rank}d", f"_adaptive_avg_pool{rank}d")
    def adaptive_avg_pool(x: Array, outputs: Shape) -> Array:
        return _averages(x, _adaptives(x, rank, outputs))

    @rule(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(x: Array, outputs: Shape) -> tuple[Array, Array]:
        return _maxima_with_indices(x, _adaptives(x, rank, outputs))


def _register_backward(rank: int) -> None:
    @rule(f"max_pool{rank}d_with_indices_backward")
    def max_pool_backward(
        grad: Array, x: Array, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool, indices: Array
    ) -> Array:
        axes = _slidings(x, rank, kernel, stride, padding, dilation, ceil)
        return _maxima_backward(grad, x, axes, indices, volumes_too=True)

    @rule(f"avg_pool{rank}d_backward")
    def avg_pool_backward(
        grad: Array,
        x: Array,
        kernel: Sizes,
        stride: Sizes,
        padding: Sizes,
        ceil: bool,
        with_padding: bool,
        override: Index | None,
    ) -> Array:
        return _averages_backward(grad, x, _slidings(x, rank, kernel, stride, padding, 1, ceil), with_padding, override)

    @rule(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive_avg_pool_backward(grad: Array, x: Array) -> Array:
        return _averages_backward(grad, x, _adaptives(x, rank, grad.shape[-rank:]))

    @rule(f"adaptive_max_pool{rank}d_backward")
    def adaptive_max_pool_backward(grad: Array, x: Array, indices: Array) -> Array:
        return _maxima_backward(grad, x, _adaptives(x, rank, grad.shape[-rank:]), indices)


for _rank in (1, 2, 3):
    _register(_rank)
for _rank in (2, 3):
    _register_backward(_rank)
