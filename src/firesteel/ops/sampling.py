"""Sampling images at the points of a grid, and its gradients."""

import itertools
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from firesteel.ir import scalar
from firesteel.ir.dtypes import F32, F64, FLOATS, I64
from firesteel.ir.index import Index, Shape, indirect
from firesteel.ir.scalar import Operand, Scalar
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, concatenate, holds, overwrite, reduction, require, same, same_shape, settled
from firesteel.ops.interpolation import cubic_slopes, cubic_weights, weighted_sum
from firesteel.ops.promotion import wide
from firesteel.ops.registry import rule

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


class Sampler(NamedTuple):
    """How points from -1 to 1 fall on one axis."""

    size: Index
    padding: int
    corners: bool
    planar: bool  # eager samples images and volumes with different code

    def pixel(self, point: Scalar) -> Scalar:
        """Whether the last step is fused decides ties between nearest pixels, so it follows eager."""
        size = scalar.lift(self.size, point.dtype)
        if self.corners:
            return (point + 1) * ((size - 1) / 2)
        return scalar.fma(point + 1, size / 2, -0.5) if self.planar else (point + 1) * (size / 2) - 0.5

    def reflected(self, at: Scalar) -> tuple[Scalar, Scalar]:
        """With whether it then runs backwards."""
        if self.padding != REFLECTION or self.size == 1:
            return at, ~scalar.TRUE
        edge = 0.0 if self.corners else -0.5
        period, distance = scalar.lift(2 * (self.size - self.corners), at.dtype), abs(at - edge)
        rest = distance - scalar.apply("trunc", distance / period) * period
        return scalar.minimum(rest, period - rest) + edge, (at < edge) ^ (rest > period - rest)

    def brought_in(self, at: Scalar) -> Scalar:
        if self.padding == ZEROS:
            return at
        at = self.reflected(at)[0]
        return scalar.where(scalar.isnan(at), 0 if self.planar else self.size - 1, scalar.clamp(at, 0, self.size - 1))

    def taps(self, at: Scalar, mode: int) -> list[tuple[Scalar, Operand]]:
        if mode == NEAREST:
            return [(scalar.apply("round", self.brought_in(at)), 1)]
        if mode == LINEAR:
            at = self.brought_in(at)
        first = scalar.apply("floor", at)
        if mode == LINEAR:
            return [(first, 1 - (at - first)), (first + 1, at - first)]
        return [(self.brought_in(first + (k - 1)), weight) for k, weight in enumerate(cubic_weights(at - first))]

    def slopes(self, at: Scalar, mode: int) -> list[tuple[Scalar, Operand]]:
        """`taps`, with the derivatives of their weights by the point."""
        pace = scalar.lift(self.size - self.corners, at.dtype) / 2
        if mode == LINEAR and self.padding != ZEROS:
            inner, backwards = self.reflected(at)
            pace = scalar.where((inner > 0) & (inner < self.size - 1), scalar.where(backwards, -pace, pace), 0)
        slopes: Sequence[Operand] = (-1, 1) if mode == LINEAR else cubic_slopes(at - scalar.apply("floor", at))
        return [(pixel, pace * slope) for (pixel, _), slope in zip(self.taps(at, mode), slopes, strict=True)]


class Sampling:
    """Checked operands."""

    def __init__(self, x: Array, grid: Array, mode: int, padding: int, corners: bool) -> None:
        self.x, self.grid, self.mode, rank = x, grid, mode, x.rank - 2
        require(rank in (2, 3) and grid.rank == x.rank and 0 not in x.shape[2:], "it takes filled images or volumes")
        require(same(grid.shape[-1], rank) and same(grid.shape[0], x.shape[0]), "the grid does not fit")
        require(x.dtype == grid.dtype and x.dtype in (F32, F64), "it takes float32 or float64")
        require(0 <= mode <= (CUBIC if rank == 2 else NEAREST) and 0 <= padding <= REFLECTION, "the mode is not valid")
        self.axes = [Sampler(size, padding, corners, rank == 2) for size in x.shape[2:]]
        self.shape = (*x.shape[:2], *grid.shape[1:-1])

    def points(self, n: Index, position: Shape) -> list[Scalar]:
        return [self.grid.at(n, *position, k) for k in reversed(range(len(self.axes)))]

    def taps(self, n: Index, position: Shape, varied: Sampler | None = None) -> list[list[tuple[Scalar, Operand]]]:
        """For each axis. That which is `varied` has the derivatives of its weights."""
        pairs = zip(self.axes, self.points(n, position), strict=True)
        return [(axis.slopes if axis is varied else axis.taps)(axis.pixel(point), self.mode) for axis, point in pairs]

    def find(self, pixel: Sequence[Scalar]) -> tuple[Scalar, Shape]:
        """Whether the image has the pixel, and a place that is safe to touch."""
        inside = [(at >= 0) & (at < axis.size) for at, axis in zip(pixel, self.axes, strict=True)]
        safe = [scalar.where(ok, at, 0).to(I64) for ok, at in zip(inside, pixel, strict=True)]
        return scalar.all_of(inside), tuple(map(indirect, safe, self.x.shape[2:]))

    def read(self, n: Index, c: Index, *pixel: Scalar) -> Scalar:
        inside, place = self.find(pixel)
        return scalar.where(inside, self.x.at(n, c, *place), 0)


@rule("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(x: Array, grid: Array, mode: int, padding: int, corners: bool) -> Array:
    sampling = Sampling(x, grid, mode, padding, corners)

    def body(n: Index, c: Index, *position: Index) -> Scalar:
        total = weighted_sum(sampling.taps(n, position), partial(sampling.read, n, c))
        if x.rank == 4 or padding != ZEROS:
            return total
        # In a volume, eager skips what lies outside rather than weighing a zero.
        finite = [abs(point) < float("inf") for point in sampling.points(n, position)]
        return scalar.where(scalar.all_of(finite), total, 0)

    return compute(sampling.shape, x.dtype, body)


def _spread_tap(sampling: Sampling, grad: Array, total: Array, choice: Sequence[int]) -> Array:
    """`total` plus the gradient that passes through one tap of each axis."""

    def tap(n: Index, position: Shape) -> tuple[Scalar, Shape, list[Operand]]:
        chosen = [taps[k] for taps, k in zip(sampling.taps(n, position), choice, strict=True)]
        return *sampling.find([pixel for pixel, _ in chosen]), [weight for _, weight in chosen]

    def share(n: Index, c: Index, *position: Index) -> Scalar:
        inside, _, weights = tap(n, position)
        return scalar.where(inside, reduce(Scalar.__mul__, weights, grad.at(n, c, *position)), 0)

    return overwrite(total, grad.shape, lambda n, c, *position: (n, c, *tap(n, position)[1]), share, "add")


@rule("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(
    grad: Array, x: Array, grid: Array, mode: int, padding: int, corners: bool, wanted: Sequence[bool]
) -> tuple[Array | None, Array]:
    sampling = Sampling(x, grid, mode, padding, corners)
    require(grad.dtype == x.dtype and same_shape(grad.shape, sampling.shape), "the gradient does not fit")
    of_input = compute(x.shape, x.dtype, lambda *_: 0)
    for choice in itertools.product(range({NEAREST: 1, LINEAR: 2, CUBIC: 4}[mode]), repeat=x.rank - 2):
        of_input = _spread_tap(sampling, grad, of_input, choice)

    def along(axis: Sampler, n: Index, *at: Index) -> Operand:
        def term(c: Index) -> Scalar:
            slope = weighted_sum(sampling.taps(n, at[:-1], axis), partial(sampling.read, n, c))
            return grad.at(n, c, *at[:-1]) * slope

        return 0 if mode == NEAREST else reduction("add", x.shape[1:2], term)

    parts = [compute((*grid.shape[:-1], 1), x.dtype, partial(along, axis)) for axis in reversed(sampling.axes)]
    return of_input if wanted[0] else None, concatenate(parts, grid.rank - 1, x.dtype)


@rule("affine_grid_generator")
def affine_grid(theta: Array, sizes: Shape, corners: bool) -> Array:
    rank = len(sizes) - 2
    require(rank in (2, 3) and theta.dtype in FLOATS and all(holds(size >= 1) for size in sizes), "it does not fit")
    require(same_shape(theta.shape, (sizes[0], rank, rank + 1)), "theta does not fit")
    extents = tuple(map(settled, sizes[2:]))

    def body(n: Index, *at: Index) -> Scalar:
        total = wide(theta.at(n, at[-1], rank))
        for k, (position, size) in enumerate(zip(at[-2::-1], extents[::-1], strict=True)):
            point = scalar.lift(2 * position + 1 - size, total.dtype) / (size - (corners and size != 1))
            total = total + wide(point.to(theta.dtype)) * wide(theta.at(n, at[-1], k))
        return total

    return compute((theta.shape[0], *extents, rank), theta.dtype, body)
