"""Resizing images, with the same float arithmetic that eager uses to pick source pixels."""

from collections.abc import Callable, Sequence
from math import ceil
from typing import Any, NamedTuple

from firesteel.ir import dtypes, scalar
from firesteel.ir.dtypes import F32, F64, FLOATS, I64, U8, DType
from firesteel.ir.index import Index, Shape, indirect
from firesteel.ir.scalar import Operand, Scalar
from firesteel.ops import builder, strides
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, fixed, holds, require, same, settled
from firesteel.ops.promotion import wide
from firesteel.ops.registry import rule
from firesteel.ops.spatial import in_format_of

Tap = tuple[Index, Operand]  # a source position and its weight
Taps = Callable[[Index], list[Tap]]  # from an output position


class Resize(NamedTuple):
    """One axis, from `size` to `outputs`."""

    size: Index
    outputs: Index
    factor: float | None
    corners: bool

    @property
    def repeats(self) -> int | None:
        """How many outputs lie nearest to each input, where no rounding can change that."""
        return next((n for n in (1, 2, 4, 8, 16) if self.outputs == self.size * n and self.factor in (None, n)), None)

    def step(self, dtype: DType) -> Scalar:
        """The distance between outputs, in inputs."""
        if self.corners:
            return (
                scalar.lift(self.size - 1, dtype) / (self.outputs - 1) if self.outputs != 1 else scalar.const(0, dtype)
            )
        if self.factor is not None and self.factor > 0:
            return scalar.const(1 / self.factor, dtype)
        return scalar.lift(self.size, dtype) / self.outputs

    def centre(self, output: Index, dtype: DType) -> Scalar:
        at = scalar.lift(output, dtype)
        return self.step(dtype) * at if self.corners else scalar.fma(self.step(dtype), at + 0.5, -0.5)

    def split(self, centre: Scalar) -> tuple[Scalar, Scalar]:
        """The input at or before `centre`, and how far past it `centre` lies."""
        whole = scalar.minimum(scalar.apply("floor", centre), self.size - 1)
        return whole.to(I64), scalar.clamp(centre - whole, 0, 1)


def _nearest(axis: Resize, dtype: DType, exact: bool, direct: Callable[[], bool]) -> Taps:
    """Eager has a `direct` kernel and a table-driven one, which round differently. A GPU has only the first."""
    if repeats := axis.repeats:
        return lambda output: [(output // repeats, 1)]
    is_direct = builder.on_gpu() or direct()
    for ratio in (1,) if builder.on_gpu() else (1, 2):
        if is_direct and not exact and axis.factor is not None and same(axis.outputs, axis.size * ratio):
            return lambda output: [(output // ratio, 1)]
    work = F64 if dtype == F64 and not is_direct else F32

    def taps(output: Index) -> list[Tap]:
        if exact and not is_direct:
            centre = scalar.maximum(axis.centre(output, work), 0) + 0.5
        else:
            centre = (scalar.lift(output, work) + 0.5 * exact) * axis.step(work)
        return [(indirect(centre.to(F32).to(I64), axis.size), 1)]

    return taps


def _linear(axis: Resize, dtype: DType) -> Taps:
    if same(axis.size, axis.outputs):
        return lambda output: [(output, 1)]

    def taps(output: Index) -> list[Tap]:
        first, past = axis.split(scalar.maximum(axis.centre(output, dtype), 0))
        return [(indirect(first, axis.size), 1 - past), (indirect(first + 1, axis.size), past)]

    return taps


def _cubic_near(x: Scalar, a: float) -> Scalar:
    return ((a + 2) * x - (a + 3)) * x * x + 1


def _cubic_far(x: Scalar, a: float) -> Scalar:
    return ((a * x - 5 * a) * x + 8 * a) * x - 4 * a


def cubic_weights(past: Scalar) -> list[Scalar]:
    """Keys' kernel at four neighbours, for a point that lies `past` the second."""
    a = -0.75
    return [_cubic_far(past + 1, a), _cubic_near(past, a), _cubic_near(1 - past, a), _cubic_far(2 - past, a)]


def cubic_slopes(past: Scalar) -> list[Scalar]:
    """The derivatives of `cubic_weights`."""
    a = -0.75

    def near(x: Scalar) -> Scalar:
        return (3 * (a + 2) * x - 2 * (a + 3)) * x

    def far(x: Scalar) -> Scalar:
        return (3 * a * x - 10 * a) * x + 8 * a

    return [far(past + 1), near(past), -near(1 - past), -far(2 - past)]


def _cubic(axis: Resize, dtype: DType) -> Taps:
    def taps(output: Index) -> list[Tap]:
        second, past = axis.split(axis.centre(output, dtype))
        return [(indirect(second + (k - 1), axis.size), weight) for k, weight in enumerate(cubic_weights(past))]

    return taps


def _resizes(shape: Shape, rank: int, smooth: bool, outputs: Shape | None, rest: Sequence[Any]) -> list[Resize]:
    """`rest` has `align_corners` if `smooth`, and then the scale factors: one by one, or in a list."""
    require(len(shape) == rank + 2 and 0 not in shape[1:], "it takes a batch of filled images")
    corners, factors = (rest[0], rest[1:]) if smooth else (False, rest)
    if outputs is None:
        require(len(factors) == 1 and len(factors[0] or ()) == rank, "it takes sizes or scale factors")
        factors = factors[0]
        pairs = zip(shape[2:], factors, strict=True)
        outputs = tuple(size * int(by) if by == int(by) else int(fixed(size) * by) for size, by in pairs)
    require(all(by is None or isinstance(by, (int, float)) for by in factors), "it takes sizes or scale factors")
    require(len(outputs) == rank and all(holds(n >= 1) for n in outputs), "the sizes do not fit")
    given = zip(shape[2:], outputs, (*factors, *[None] * rank), strict=False)
    return [Resize(size, settled(n), by, corners) for size, n, by in given]


def _taps(mode: str, axes: Sequence[Resize], dtype: DType, direct: Callable[[], bool]) -> list[Taps]:
    require(dtype in FLOATS or (dtype == U8 and "nearest" in mode), "it takes floats")
    if "nearest" in mode:
        return [_nearest(axis, dtype, mode == "nearest_exact", direct) for axis in axes]
    return [(_cubic if mode == "bicubic" else _linear)(axis, dtypes.widened(dtype)) for axis in axes]


def weighted_sum(taps: Sequence[Sequence[tuple[Any, Operand]]], read: Callable[..., Scalar]) -> Scalar:
    """The sum of `read` over one tap of each axis, weighted along the last axis first."""
    if not taps:
        return read()
    terms = [weighted_sum(taps[1:], lambda *rest, at=at: read(at, *rest)) * weight for at, weight in taps[0]]
    return sum(terms[1:], terms[0])


def _register(mode: str, rank: int) -> None:
    name, smooth = f"{'_' * (mode == 'nearest_exact')}upsample_{mode}{rank}d", "nearest" not in mode

    @rule(name)
    def upsample(x: Array, outputs: Shape | None, *rest: Any) -> Array:
        axes = _resizes(x.shape, rank, smooth, outputs, rest)
        shape = (*x.shape[:2], *(axis.outputs for axis in axes))

        def direct() -> bool:
            if rank == 1:
                return False
            packed = strides.is_contiguous(x, strides.channels_last(x.rank)) and holds(x.shape[1] > 3)
            return packed or (rank == 2 and holds(sum(shape[2:]) <= 128))

        taps = _taps(mode, axes, x.dtype, direct)

        def body(n: Index, c: Index, *position: Index) -> Scalar:
            chosen = [along(at) for along, at in zip(taps, position, strict=True)]
            return weighted_sum(chosen, lambda *source: wide(x.at(n, c, *source)))

        return compute(shape, x.dtype, body, in_format_of(x, shape))

    @rule(f"{name}_backward")
    def upsample_backward(grad: Array, outputs: Shape, shape: Shape, *rest: Any) -> Array:
        shape = tuple(map(settled, shape))
        axes = _resizes(shape, rank, smooth, outputs, rest)
        require(grad.dtype in FLOATS and builder.same_shape(grad.shape, (*shape[:2], *outputs)), "it does not fit")
        total, repeats = grad, [axis.repeats or 0 for axis in axes]
        if not smooth and all(repeats):
            total = _block_sums(grad, shape, repeats)
        else:
            for axis, along in enumerate(_taps(mode, axes, grad.dtype, lambda: True), 2):
                total = _spread(total, axis, shape[axis], along)
        keeps_format = mode in ("bilinear", "trilinear") or (rank == 2 and not smooth)
        return builder.copy(total, grad.dtype, in_format_of(grad, shape) if keeps_format else None)


def _block_sums(grad: Array, shape: Shape, block: Sequence[int]) -> Array:
    def body(n: Index, c: Index, *position: Index) -> Scalar:
        def term(*inner: Index) -> Scalar:
            return wide(grad.at(n, c, *(at * size + k for at, size, k in zip(position, block, inner, strict=True))))

        return builder.reduction("add", block, term)

    return compute(shape, dtypes.widened(grad.dtype), body)


def _spread(grad: Array, axis: int, size: Index, along: Taps) -> Array:
    """Along one axis, add each element of `grad` to the inputs that it came from."""
    total = compute(strides.replaced(grad.shape, axis, size), dtypes.widened(grad.dtype), lambda *_: 0)
    for k in range(len(along(0))):

        def place(*at: Index, k: int = k) -> Shape:
            return strides.replaced(at, axis, along(at[axis])[k][0])

        def share(*at: Index, k: int = k) -> Scalar:
            return wide(grad.at(*at)) * along(at[axis])[k][1]

        total = builder.overwrite(total, grad.shape, place, share, "add")
    return total


for _rank, _smooth in enumerate(("linear", "bilinear", "trilinear"), 1):
    for _mode in ("nearest", "nearest_exact", _smooth):
        _register(_mode, _rank)
_register("bicubic", 2)


def _wide_filter(resize: Resize, dtype: DType, cubic: bool) -> tuple[int, Callable[..., tuple[Index, Scalar]]]:
    """A filter that widens as the image shrinks: its length, and the source and weight of an output's k-th tap."""
    size, outputs = fixed(resize.size), fixed(resize.outputs)
    if resize.corners:
        step = (size - 1) / (outputs - 1) if outputs > 1 else 0.0
    else:
        step = 1 / resize.factor if resize.factor else size / outputs
    stretch = max(step, 1.0)
    support = (1 + cubic) * stretch
    count = 2 * ceil(support) + 1

    def source(output: Index, k: Index) -> tuple[Scalar, Scalar]:
        centre = (scalar.lift(output, dtype) + 0.5) * step
        at = scalar.maximum((centre - support + 0.5).to(I64), 0) + k
        return at, abs(at.to(dtype) - centre + 0.5) / stretch

    def weight(output: Index, k: Index) -> Scalar:
        at, distance = source(output, k)
        curve = scalar.where(distance < 1, _cubic_near(distance, -0.5), _cubic_far(distance, -0.5))
        return scalar.where((at < size) & (distance < 1 + cubic), curve if cubic else 1 - distance, 0)

    raw = compute((outputs, count), dtype, weight, stored=True)
    total = compute((outputs,), dtype, lambda output: builder.reduction("add", (count,), lambda k: raw.at(output, k)))
    return count, lambda output, k: (indirect(source(output, k)[0], size), raw.at(output, k) / total.at(output))


def _antialiased(x: Array, axis: int, resize: Resize, cubic: bool) -> Array:
    count, tap = _wide_filter(resize, x.dtype, cubic)

    def term(at: Shape, k: Index) -> Scalar:
        source, share = tap(at[axis], k)
        return scalar.where(share.eq(0), 0, x.at(*strides.replaced(at, axis, source)) * share)

    shape = strides.replaced(x.shape, axis, fixed(resize.outputs))
    return compute(shape, x.dtype, lambda *at: builder.reduction("add", (count,), lambda k: term(at, k)))


def _antialiased_backward(grad: Array, axis: int, resize: Resize, cubic: bool) -> Array:
    count, tap = _wide_filter(resize, grad.dtype, cubic)

    def term(k: Index, *at: Index) -> Scalar:
        share = tap(at[axis], k)[1]
        return scalar.where(share.eq(0), 0, grad.at(*at) * share)

    zeros = compute(strides.replaced(grad.shape, axis, resize.size), grad.dtype, lambda *_: 0)
    return builder.overwrite(
        zeros, (count, *grad.shape), lambda k, *at: strides.replaced(at, axis, tap(at[axis], k)[0]), term, "add"
    )


def _register_antialiased(mode: str) -> None:
    def resized(x: Array, axes: Sequence[Resize], step: Callable[..., Array]) -> Array:
        require(x.dtype in (F32, F64), "it takes float32 or float64")
        for axis, resize in zip((3, 2), axes[::-1], strict=True):
            if not same(resize.size, resize.outputs):
                x = step(x, axis, resize, mode == "bicubic")
        return x

    @rule(f"_upsample_{mode}2d_aa")
    def upsample(x: Array, outputs: Shape | None, *rest: Any) -> Array:
        result = resized(x, _resizes(x.shape, 2, True, outputs, rest), _antialiased)
        return builder.copy(result, strides=in_format_of(x, result.shape))

    @rule(f"_upsample_{mode}2d_aa_backward")
    def upsample_backward(grad: Array, outputs: Shape, shape: Shape, *rest: Any) -> Array:
        axes = _resizes(tuple(map(settled, shape)), 2, True, outputs, rest)
        require(builder.same_shape(grad.shape, (*shape[:2], *outputs)), "the gradient does not fit")
        return builder.copy(resized(grad, axes, _antialiased_backward))


_register_antialiased("bilinear")
_register_antialiased("bicubic")
