"""Padding with a constant or with the tensor's own elements, and cutting images into patches."""

from collections.abc import Callable, Sequence

from firesteel.ir import dtypes, scalar
from firesteel.ir.dtypes import BOOL, FLOATS
from firesteel.ir.index import Index, Shape, ceildiv, least, most, product, unflatten
from firesteel.ir.scalar import Scalar
from firesteel.ops import builder, strides
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, holds, require, same, settled
from firesteel.ops.filtering import FilterAxis
from firesteel.ops.promotion import Argument, element, require_fits, wide
from firesteel.ops.registry import rule
from firesteel.ops.spatial import in_format_of, in_format_on_cpu, padded, per_axis

Wrap = Callable[[Index, Index], Index]  # maps a position that may lie outside an axis, and its size, to one inside


def _margins(x: Array, pads: Shape) -> tuple[Shape, Shape]:
    """How much goes before each axis, and the padded shape. `pads` has a pair for each axis, from the last."""
    require(len(pads) % 2 == 0 and len(pads) <= 2 * x.rank, "the padding does not fit the rank")
    plain = (0,) * (x.rank - len(pads) // 2)
    before, after = (*plain, *pads[-2::-2]), (*plain, *pads[::-2])
    shape = [size + a + b for size, a, b in zip(x.shape, before, after, strict=True)]
    require(all(holds(size >= 0) for size in shape), "more is cut than there is")
    return before, tuple(map(settled, shape))


@rule("constant_pad_nd")
def constant_pad(x: Array, pads: Shape, value: Argument = 0) -> Array:
    before, shape = _margins(x, pads)
    require_fits(value, x.dtype)
    for size, a, b in zip(reversed(x.shape), pads[::2], pads[1::2], strict=False):
        require(all(holds(size + cut >= 0) for cut in (a, b)), "more is cut than there is")

    def body(*coords: Index) -> Scalar:
        source = [at - margin for at, margin in zip(coords, before, strict=True)]
        return padded(x, source, len(pads) // 2, element(value, (), x.dtype))

    only_cuts = all(holds(pad <= 0) for pad in pads)
    layout = strides.preserved(Array(x.value, x.dtype, shape, x.strides)) if only_cuts else in_format_of(x, shape)
    return compute(shape, x.dtype, body, layout)


def _reflected(at: Index, size: Index) -> Index:
    distance = most(at, -at)
    return most(0, least(distance, 2 * (size - 1) - distance))


def _replicated(at: Index, size: Index) -> Index:
    return most(0, least(at, size - 1))


def _wrapped(x: Array, pads: Shape, rank: int, wrap: Wrap) -> tuple[Shape, Callable[..., Shape]]:
    """The padded shape, and the place in `x` of each of its elements."""
    require(
        len(pads) == 2 * rank and x.rank - rank in (1, 2) and 0 not in x.shape[-rank - 1 :], "the shape does not fit"
    )
    before, shape = _margins(x, pads)
    require(0 not in shape[-rank:], "the result would be empty")
    lead = x.rank - rank

    def place(*at: Index) -> Shape:
        return (*at[:lead], *(wrap(at[axis] - before[axis], x.shape[axis]) for axis in range(lead, x.rank)))

    return shape, place


def _require_reach(x: Array, pads: Shape, spare: int) -> None:
    fits = all(holds(pad + spare <= x.shape[-1 - at // 2]) for at, pad in enumerate(pads[: 2 * x.rank]))
    require(fits, "the padding is wider than the tensor")


def _register(name: str, rank: int, wrap: Wrap) -> None:
    def checked(x: Array, pads: Shape) -> tuple[Shape, Callable[..., Shape]]:
        require(x.dtype != BOOL, "it takes numbers")
        if wrap is _reflected:
            _require_reach(x, pads, spare=1)
        return _wrapped(x, pads, rank, wrap)

    def layout(x: Array, shape: Shape) -> Shape | None:
        return in_format_on_cpu(x, shape) if x.rank == rank + 2 or wrap is _replicated else None

    @rule(f"{name}_pad{rank}d")
    def pad(x: Array, pads: Shape) -> Array:
        shape, place = checked(x, pads)
        return compute(shape, x.dtype, lambda *at: x.at(*place(*at)), layout(x, shape))

    @rule(f"{name}_pad{rank}d_backward")
    def pad_backward(grad: Array, x: Array, pads: Shape) -> Array:
        shape, place = checked(x, pads)
        require(grad.dtype == x.dtype and builder.same_shape(grad.shape, shape), "the gradient does not fit")
        zeros = compute(x.shape, dtypes.widened(x.dtype), lambda *_: 0, layout(x, x.shape))
        return builder.converted(builder.overwrite(zeros, shape, place, grad.at, "add"), x.dtype)


for _rank in (1, 2, 3):
    _register("reflection", _rank, _reflected)
    _register("replication", _rank, _replicated)


@rule("_pad_circular")
def circular_pad(x: Array, pads: Shape) -> Array:
    if not all(holds(pad >= 0) for pad in pads):
        x = constant_pad(x, tuple(pad if holds(pad < 0) else 0 for pad in pads))
        pads = tuple(pad if holds(pad >= 0) else 0 for pad in pads)
    _require_reach(x, pads, spare=0)
    shape, place = _wrapped(x, pads, len(pads) // 2, lambda at, size: at % size)
    return compute(shape, x.dtype, lambda *at: x.at(*place(*at)))


def _patches(sizes: Shape, *parameters: Sequence[int]) -> tuple[list[FilterAxis], Shape]:
    """How a patch slides along each axis of an image, and how many places it has there."""
    require(len(sizes) == 2 and all(len(pair) == 2 for pair in parameters), "it takes pairs")
    kernel, dilation, padding, stride = map(per_axis, parameters, [2] * 4, (1, 1, 0, 1))
    axes = [FilterAxis(*each) for each in zip(kernel, stride, padding, dilation, strict=True)]
    counts = [(size + 2 * axis.padding - axis.span) // axis.stride + 1 for size, axis in zip(sizes, axes, strict=True)]
    require(all(holds(count >= 1) for count in counts), "no patch fits")
    return axes, tuple(map(settled, counts))


@rule("im2col")
def im2col(x: Array, *parameters: Sequence[int]) -> Array:
    require(x.rank in (3, 4) and 0 not in x.shape[-3:] and (x.dtype in FLOATS or x.dtype == BOOL), "it takes images")
    (down, across), counts = _patches(x.shape[-2:], *parameters)
    rows = (x.shape[-3], down.taps, across.taps)

    def body(*at: Index) -> Scalar:
        (c, i, j), (y, z) = unflatten(at[-2], rows), unflatten(at[-1], counts)
        return padded(x, (*at[:-2], c, down.source(y, i), across.source(z, j)), 2)

    return compute((*x.shape[:-3], product(rows), product(counts)), x.dtype, body)


@rule("col2im")
def col2im(x: Array, sizes: Shape, *parameters: Sequence[int]) -> Array:
    require(x.rank in (2, 3) and 0 not in x.shape[-2:] and (x.dtype in FLOATS or x.dtype == BOOL), "it takes patches")
    axes, counts = _patches(sizes, *parameters)
    taps = axes[0].taps * axes[1].taps
    require(same(x.shape[-2] % taps, 0) and same(x.shape[-1], product(counts)), "the patches do not fit")

    def term(at: Shape, which: Shape) -> Scalar:
        held, row = scalar.TRUE, at[-3]
        column: Index = 0
        for axis, count, position, k in zip(axes, counts, at[-2:], which, strict=True):
            patch, reach = (
                (position + axis.padding) // axis.stride - k,
                (position + axis.padding) % axis.stride + k * axis.stride,
            )
            held &= (
                scalar.inside(patch, count)
                & scalar.inside(reach, axis.span)
                & scalar.same_index(reach % axis.dilation, 0)
            )
            row, column = row * axis.taps + reach // axis.dilation, column * count + patch
        return scalar.guard(held, wide(x.at(*at[:-3], row, column)), 0)

    overlaps = [ceildiv(axis.span, axis.stride) for axis in axes]
    shape = (*x.shape[:-2], x.shape[-2] // taps, *sizes)
    return compute(shape, x.dtype, lambda *at: builder.reduction("add", overlaps, lambda *k: term(at, k)))
