"""Shapes and strides as eager PyTorch chooses them."""

from collections.abc import Sequence
from functools import cmp_to_key
from typing import Any

from firesteel.ir.dtypes import DType
from firesteel.ir.index import Index, Shape, dense_strides
from firesteel.ops.array import Array
from firesteel.ops.builder import Decline, fixed, holds, require, same, same_shape

Order = tuple[int, ...]  # axes from the outermost in


def axis_of(dim: Index, rank: int) -> int:
    """`dim` counted from the front. A 0-dim array accepts 0 and -1."""
    count = max(rank, 1)
    if not isinstance(dim, int):
        dim = fixed(dim)
    if not -count <= dim < count:
        raise Decline(f"dimension {dim} is out of range")
    return dim % count


def distinct_axes(dims: Sequence[Index], rank: int) -> Order:
    axes = tuple(axis_of(dim, rank) for dim in dims)
    require(len(set(axes)) == len(axes), "a dimension is repeated")
    return axes


def replaced(items: Sequence[Index], axis: int, *new: Index) -> Shape:
    """`items` with `new` in the place of the one at `axis`."""
    return (*items[:axis], *new, *items[axis + 1 :])


def broadcast_shapes(*shapes: Sequence[Index]) -> Shape:
    result: list[Index] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                require(same(size, result[axis]), "the shapes do not broadcast")
                if isinstance(size, int):
                    result[axis] = size
    return tuple(result)


def require_expands(shape: Sequence[Index], target: Sequence[Index]) -> None:
    """Decline unless `shape` broadcasts to `target`."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    require(len(shape) <= len(target) and all(a == 1 or same(a, b) for a, b in pairs), "the shapes do not broadcast")


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def is_contiguous(x: Array, order: Sequence[int] | None = None) -> bool:
    """Whether `x` has no gaps and its axes lie in `order`, which is row-major by default."""
    if order is None and 0 in x.shape:
        return True
    step: Index = 1
    for axis in reversed(range(x.rank) if order is None else order):
        if x.shape[axis] != 1:
            if not same(x.strides[axis], step):
                return False
            step = step * x.shape[axis]
    return True


def _compare(a: Index, b: Index) -> int:
    return 0 if a == b else -1 if holds(a < b) else int(holds(a > b))


def is_dense(x: Array) -> bool:
    """Whether `x` is contiguous in some order of its axes."""
    if is_contiguous(x):
        return True
    axes = [axis for axis, size in enumerate(x.shape) if size != 1]
    by_stride = cmp_to_key(_compare)
    return is_contiguous(x, sorted(axes, key=lambda axis: by_stride(x.strides[axis]), reverse=True))


def suggested_order(x: Array) -> Order:
    """Channels-last if the strides of `x` resemble that, and otherwise row-major."""
    plain = tuple(range(x.rank))
    if x.rank not in (4, 5) or x.strides[1] == 0 or 0 in x.shape:
        return plain
    reached: Index = 0
    for axis in reversed(channels_last(x.rank)):
        if holds(x.strides[axis] < reached) or (axis == 0 and same(reached, x.strides[1])):
            return plain
        reached = x.strides[axis] * x.shape[axis]
    return channels_last(x.rank)


def _order_like(shape: Sequence[Index], operands: Sequence[Sequence[Index]]) -> Order:
    """The axes by falling stride. The first operand that tells two axes apart decides between them."""

    def belongs_outside(a: int, b: int) -> int:
        for steps in operands:
            if steps[a] != 0 and steps[b] != 0:
                if verdict := _compare(steps[a], steps[b]):
                    return verdict
                if holds(shape[a] > shape[b]):
                    return 1
        return 0

    # Undecided pairs mean that this is not a total order, so it must follow eager's insertion sort step for step.
    inward = list(reversed(range(len(shape))))
    for start in range(1, len(shape)):
        moving = start
        for other in reversed(range(start)):
            verdict = belongs_outside(inward[other], inward[moving])
            if verdict < 0:
                break
            if verdict > 0:
                inward[other], inward[moving] = inward[moving], inward[other]
                moving = other
    return tuple(reversed(inward))


def preserved(x: Array) -> Shape:
    """The strides of `x.clone()`."""
    return x.strides if is_dense(x) else dense_strides(x.shape, _order_like(x.shape, [x.strides]))


def as_converted(x: Any, dtype: DType) -> Any:
    """An operand with the strides that it has once eager has converted it to `dtype`. It is only for `like`."""
    return Array(x.value, dtype, x.shape, preserved(x)) if isinstance(x, Array) and x.dtype != dtype else x


def like(shape: Sequence[Index], *operands: Any) -> Shape:
    """The strides of a pointwise result. Operands may be numbers."""
    arrays = [x for x in operands if isinstance(x, Array) and x.shape]
    if 0 in shape or all(x.strides == dense_strides(x.shape) for x in arrays):
        return dense_strides(shape)
    if len(arrays) == len(operands) and all(same_shape(x.shape, shape) for x in arrays):
        if all(map(is_contiguous, arrays)):
            return dense_strides(shape)
        if len(shape) == 4 and all(is_contiguous(x, channels_last(4)) for x in arrays):
            return dense_strides(shape, channels_last(4))
        if all(x.strides == arrays[0].strides for x in arrays) and is_dense(arrays[0]):
            return arrays[0].strides
    return dense_strides(shape, _order_like(shape, [broadcast_strides(x, shape) for x in arrays]))


def broadcast_strides(x: Array, shape: Sequence[Index]) -> Shape:
    extra = len(shape) - x.rank
    own = zip(x.shape, x.strides, shape[extra:], strict=True)
    return (0,) * extra + tuple(0 if size == 1 and full != 1 else step for size, step, full in own)


def formatted(shape: Sequence[Index], memory_format: Any, source: Array | None = None) -> Shape:
    """The strides that a `memory_format` argument asks for. With a `source`, the default is to preserve its own."""
    name = getattr(memory_format, "name", None) or str(memory_format).removeprefix("torch.")
    if source is not None and name in ("None", "preserve_format"):
        return preserved(source)
    if name in ("None", "contiguous_format"):
        return dense_strides(shape)
    require(len(shape) == {"channels_last": 4, "channels_last_3d": 5}.get(name), f"{name} does not fit the rank")
    return dense_strides(shape, channels_last(len(shape)))
