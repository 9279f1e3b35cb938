"""The sums of a convolution, as contractions over taps and channels."""

import itertools
from collections.abc import Callable, Sequence
from math import gcd, prod
from typing import NamedTuple

import torch

from firesteel.ir import dtypes, scalar
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Index, Shape, dense_strides
from firesteel.ir.scalar import Scalar
from firesteel.ops import builder
from firesteel.ops.array import Array
from firesteel.ops.builder import compute
from firesteel.ops.matmul import contract
from firesteel.ops.promotion import wide
from firesteel.ops.registry import aten
from firesteel.ops.spatial import padded, within

FEW_CHANNELS = 8  # below this, testing the borders would cost more than a padded copy

Reader = Callable[..., Scalar]  # the element at (batch, channel, *position)


class FilterAxis(NamedTuple):
    """How a filter moves along one axis."""

    taps: int
    stride: int
    padding: int  # before the first element
    dilation: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def source(self, position: Index, tap: Index) -> Index:
        return position * self.stride + tap * self.dilation - self.padding


def _sources(axes: Sequence[FilterAxis], position: Sequence[Index], taps: Sequence[Index]) -> list[Index]:
    return [axis.source(at, tap) for axis, at, tap in zip(axes, position, taps, strict=True)]


def _channel_sums(
    x: Array, depth: Index, groups: int, width: Index, positions: Sequence[Index], taps: Sequence[int], left: Reader,
    right: Reader,
) -> Reader:  # fmt: skip
    """For each of `width` filters a group, the sum over taps and a group's `depth` channels of `left * right`.

    They are called as `left(n, channel, position, taps)` and `right(group, filter, c, position, taps)`.
    """
    batch = x.shape[0]

    def factors(n: Index, g: Index, o: Index, position: Shape, k: Shape) -> tuple[Scalar, Scalar]:
        return left(n, g * depth + k[-1], position, k[:-1]), right(g, o, k[-1], position, k[:-1])

    if groups == 1:
        shape = (batch, width, *positions)
        return contract(shape, x.dtype, (*taps, depth), lambda at, k: factors(at[0], 0, at[1], at[2:], k), 1).at
    if not _is_narrow(depth, width):
        shape = (batch, groups, width, *positions)
        sums = contract(shape, x.dtype, (*taps, depth), lambda at, k: factors(at[0], at[1], at[2], at[3:], k), 2)
        return lambda n, o, *position: sums.at(n, o // width, o % width, *position)

    def depthwise(n: Index, o: Index, *position: Index) -> Scalar:
        c, *k = builder.loops((depth, *taps))
        a, b = factors(n, o // width, o % width, position, (*k, c))
        return scalar.reduce("add", wide(a) * wide(b), c, *k)

    return compute((batch, groups * width, *positions), dtypes.widened(x.dtype), depthwise, innermost=1).at


def _is_narrow(depth: Index, width: Index) -> bool:
    """Whether a group is too small for a tile, so that one vector takes the filters of several groups."""
    return depth == 1 or (depth in (2, 4, 8) and width == depth)


def _channels_innermost(w: Array) -> Array:
    """The same filters, stored so that one tap of neighbouring filters is contiguous."""
    moved = builder.call(aten.permute.default, w, (*range(1, w.rank), 0))
    dense: Array = builder.call(aten.clone.default, moved, memory_format=torch.contiguous_format)
    return dense.viewed(w.shape, (dense.strides[-1], *dense.strides[:-1]), lambda coords: (*coords[1:], coords[0]))


def _padded_copy(
    x: Array, axes: Sequence[FilterAxis], sizes: Shape, multiple: int = 1
) -> tuple[Array, list[FilterAxis]]:
    """All that a filter meets at `sizes` positions, with a `multiple` of channels, and how it moves over that."""

    def body(n: Index, c: Index, *position: Index) -> Scalar:
        inner = padded(x, (n, c, *(at - axis.padding for at, axis in zip(position, axes, strict=True))), len(axes))
        return scalar.guard(scalar.inside(c, x.shape[1]), inner, 0)

    reach = [(size - 1) * axis.stride + axis.span for size, axis in zip(sizes, axes, strict=True)]
    shape = (x.shape[0], (x.shape[1] + multiple - 1) // multiple * multiple, *reach)
    copy = compute(shape, dtypes.widened(x.dtype), body, innermost=1, stored=True)
    return copy, [axis._replace(padding=0) for axis in axes]


def forward_sums(x: Array, w: Array, axes: Sequence[FilterAxis], groups: int, sizes: Shape) -> Reader:
    rank, width, taps = len(axes), w.shape[0] // groups, [axis.taps for axis in axes]
    source, guarded = x, rank
    if groups > 1 and _is_narrow(w.shape[1], width):
        w = _channels_innermost(w)
    elif builder.hint(w.shape[1]) < FEW_CHANNELS and prod(taps) > 1:
        multiple = 4 if builder.on_gpu() and groups == 1 else 1  # a GPU's loads are quick only if wide and aligned
        (source, axes), guarded = _padded_copy(x, axes, sizes, multiple), 0

    def left(n: Index, channel: Index, position: Shape, k: Shape) -> Scalar:
        return _widely_padded(source, (n, channel, *_sources(axes, position, k)), guarded)

    def right(g: Index, o: Index, c: Index, _: Shape, k: Shape) -> Scalar:
        return scalar.guard(scalar.inside(c, w.shape[1]), w.at(g * width + o, c, *k), 0)

    return _channel_sums(x, source.shape[1] // groups, groups, width, sizes, taps, left, right)


def _widely_padded(x: Array, coords: Sequence[Index], rank: int) -> Scalar:
    first = x.rank - rank
    return scalar.guard(within(coords[first:], x.shape[first:]), wide(x.at(*coords)), 0)


class Phases(NamedTuple):
    """Along one axis of a transposed convolution, the outputs that take the same number of taps.

    Tap `phase + j * period` carries input `q - j * dilation // gcd` to output `q * stride + phase * dilation`,
    padding included. So each phase is a plain convolution, and none multiplies by an inserted zero.
    """

    axis: FilterAxis
    first: int
    number: int
    taps: int

    @staticmethod
    def along(axis: FilterAxis) -> list["Phases"]:
        period = axis.stride // gcd(axis.stride, axis.dilation)
        fewer, longer = divmod(axis.taps, period)
        groups = [Phases(axis, 0, longer, fewer + 1), Phases(axis, longer, period - longer, fewer)]
        return [phases for phases in groups if phases.number and phases.taps]

    @property
    def common(self) -> int:
        return gcd(self.axis.stride, self.axis.dilation)

    @property
    def period(self) -> int:
        return self.axis.stride // self.common

    @property
    def start(self) -> int:
        """The least `q` that an output needs."""
        return -(((self.period - 1) * self.axis.dilation - self.axis.padding) // self.axis.stride)

    def steps(self, size: Index) -> Index:
        return (size - 1 + self.axis.padding) // self.axis.stride - self.start + 1

    def find(self, output: Index) -> tuple[Scalar, Index, Index]:
        """Whether `output` is one of these phases, which one, and its `q` counted from `start`."""
        axis, at = self.axis, output + self.axis.padding
        phase = at // self.common * pow(axis.dilation // self.common, -1, self.period) % self.period
        q = at // axis.stride if axis.dilation == 1 else (at - phase * axis.dilation) // axis.stride
        mine = scalar.same_index(at % self.common, 0) & scalar.inside(phase - self.first, self.number)
        return mine, phase - self.first, q - self.start


def _phase_sums(x: Array, w: Array, phases: Sequence[Phases], groups: int, sizes: Shape) -> Reader:
    rank, depth = len(phases), x.shape[1] // groups

    def left(n: Index, channel: Index, position: Shape, k: Shape) -> Scalar:
        steps = zip(phases, position[rank:], k, strict=True)
        return _widely_padded(
            x, (n, channel, *(q + p.start - j * (p.axis.dilation // p.common) for p, q, j in steps)), rank
        )

    def right(g: Index, o: Index, c: Index, position: Shape, k: Shape) -> Scalar:
        steps = zip(phases, position[:rank], k, strict=True)
        return w.at(g * depth + c, o, *(p.first + phase + j * p.period for p, phase, j in steps))

    positions = [p.number for p in phases] + [p.steps(size) for p, size in zip(phases, sizes, strict=True)]
    return _channel_sums(x, depth, groups, w.shape[1], positions, [p.taps for p in phases], left, right)


def transposed_sums(x: Array, w: Array, axes: Sequence[FilterAxis], groups: int, sizes: Shape) -> Reader:
    if groups > 1 and x.shape[1] == groups:
        w = _channels_innermost(w)
    kinds = list(itertools.product(*map(Phases.along, axes)))
    parts = [_phase_sums(x, w, phases, groups, sizes) for phases in kinds]

    def read(n: Index, o: Index, *position: Index) -> Scalar:
        result = scalar.const(0, dtypes.widened(x.dtype))
        for phases, part in zip(kinds, parts, strict=True):
            mine, phase, q = zip(*(p.find(at) for p, at in zip(phases, position, strict=True)), strict=True)
            result = scalar.guard(scalar.all_of(mine), part(n, o, *phase, *q), result)
        return result

    return read


def input_gradient(grad: Array, w: Array, axes: Sequence[FilterAxis], groups: int, sizes: Shape) -> Reader:
    """At stride 1 it is a plain convolution by the flipped filter, and so may be Winograd's."""
    if groups > 1 or builder.on_gpu() or any(axis.stride > 1 or axis.padding >= axis.span for axis in axes):
        return transposed_sums(grad, w, axes, groups, sizes)

    def turned(at: Shape) -> Shape:
        return at[1], at[0], *(axis.taps - 1 - tap for axis, tap in zip(axes, at[2:], strict=True))

    shape = (w.shape[1], w.shape[0], *w.shape[2:])
    full = [axis._replace(padding=axis.span - 1 - axis.padding) for axis in axes]
    return forward_sums(grad, w.viewed(shape, dense_strides(shape), turned), full, 1, sizes)


def filter_gradient(small: Array, large: Array, shape: Shape, axes: Sequence[FilterAxis], groups: int) -> Reader:
    """`small` has one element for each position of the filter in `large`."""
    width, depth = shape[0] // groups, shape[1]
    depths, guarded = (small.shape[0], *small.shape[2:]), len(axes)
    # The sum runs over positions, so each of its terms would test the borders.
    if any(axis.padding for axis in axes) and not builder.on_gpu():
        (large, axes), guarded = _padded_copy(large, axes, small.shape[2:]), 0

    def factors(g: Index, o: Index, c: Index, taps: Shape, k: Shape) -> tuple[Scalar, Scalar]:
        inputs = _widely_padded(large, (k[0], g * depth + c, *_sources(axes, k[1:], taps)), guarded)
        return inputs, wide(small.at(k[0], g * width + o, *k[1:]))

    def depthwise(o: Index, c: Index, *taps: Index) -> Scalar:
        k = builder.loops(depths)
        a, b = factors(o // width, o % width, c, taps, k)
        return scalar.reduce("add", a * b, *k)

    dtype: DType = dtypes.widened(small.dtype)
    if groups > 1 and depth == 1:
        return compute(shape, dtype, depthwise, innermost=0).at
    if groups == 1:
        return contract(shape, dtype, depths, lambda at, k: factors(0, at[0], at[1], at[2:], k), 0).at
    sums = contract(
        (groups, width, *shape[1:]), dtype, depths, lambda at, k: factors(at[0], at[1], at[2], at[3:], k), 1
    )
    return lambda o, *rest: sums.at(o // width, o % width, *rest)
