"""Sampling images at the points of a grid."""

from typing import NamedTuple

from firesteel.ir import scalar
from firesteel.ir.dtypes import F32, F64, FLOATS, I64
from firesteel.ir.index import Index, Shape, indirect
from firesteel.ir.scalar import Operand, Scalar
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, holds, require, same, same_shape, settled
from firesteel.ops.interpolation import cubic_weights, weighted_sum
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

    def brought_in(self, at: Scalar) -> Scalar:
        if self.padding == ZEROS:
            return at
        if self.padding == REFLECTION and self.size != 1:
            edge = 0.0 if self.corners else -0.5
            period, distance = scalar.lift(2 * (self.size - self.corners), at.dtype), abs(at - edge)
            rest = distance - scalar.apply("trunc", distance / period) * period
            at = scalar.minimum(rest, period - rest) + edge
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


@rule("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(x: Array, grid: Array, mode: int, padding: int, corners: bool) -> Array:
    rank = x.rank - 2
    require(rank in (2, 3) and grid.rank == x.rank and 0 not in x.shape[2:], "it takes filled images or volumes")
    require(same(grid.shape[-1], rank) and same(grid.shape[0], x.shape[0]), "the grid does not fit")
    require(x.dtype == grid.dtype and x.dtype in (F32, F64), "it takes float32 or float64")
    require(0 <= mode <= (CUBIC if rank == 2 else NEAREST) and 0 <= padding <= REFLECTION, "the mode is not valid")
    axes = [Sampler(size, padding, corners, rank == 2) for size in x.shape[2:]]

    def body(n: Index, c: Index, *position: Index) -> Scalar:
        def read(*pixel: Scalar) -> Scalar:
            inside = [(at >= 0) & (at < axis.size) for at, axis in zip(pixel, axes, strict=True)]
            safe = [scalar.where(ok, at, 0).to(I64) for ok, at in zip(inside, pixel, strict=True)]
            return scalar.where(scalar.all_of(inside), x.at(n, c, *map(indirect, safe, x.shape[2:])), 0)

        points = [grid.at(n, *position, rank - 1 - k) for k in range(rank)]
        taps = [axis.taps(axis.pixel(point), mode) for axis, point in zip(axes, points, strict=True)]
        total = weighted_sum(taps, read)
        if rank == 2 or padding != ZEROS:
            return total
        # In a volume, eager skips what lies outside rather than weighing a zero.
        return scalar.where(scalar.all_of([abs(point) < float("inf") for point in points]), total, 0)

    return compute((*x.shape[:2], *grid.shape[1:-1]), x.dtype, body)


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
