"""Recognising a contraction as a matrix product or a convolution that cuBLAS or cuDNN can compute."""

from collections.abc import Iterator, Sequence
from itertools import permutations
from math import gcd, prod
from typing import Any, NamedTuple

from firesteel.ir.calls import EagerCall, Window
from firesteel.ir.dtypes import F32
from firesteel.ir.index import Formula, Index, dense_strides, never_negative, offset_of, stride_along
from firesteel.ir.kernel import Kernel
from firesteel.ir.node import free_in
from firesteel.ir.scalar import TRUE, Scalar, conjuncts, const, inside
from firesteel.ir.target import TF32_CONV, TF32_MATMUL, Target
from firesteel.ir.tiling import Contraction, allows_tf32, contraction_of, narrowest


class LibraryCall(NamedTuple):
    call: EagerCall  # its windows name the kernel's buffers, and its result an extra one
    address: Index  # of the kernel's point in the result


class _Sliding(NamedTuple):
    """One axis of a convolution's image."""

    size: int
    step: int  # in memory
    stride: int
    dilation: int
    padding: int
    outputs: int


def library_call(kernel: Kernel, vector_axis: int, target: Target) -> LibraryCall | None:
    contraction = contraction_of(kernel, vector_axis)
    left, right = narrowest(contraction.left, contraction.right)
    conditions: set[Scalar] = set()
    if left.op == "guard" and left.otherwise is const(0, left.dtype):
        conditions, left = set(conjuncts(left.args[0])), left.args[1]
    if not all(_is_strided(load) for load in (left, right)):
        return None
    is_matmul = len(contraction.depth) == 1 and not conditions
    if left.dtype == F32 and target.has(TF32_MATMUL if is_matmul else TF32_CONV) and not allows_tf32(contraction.node):
        return None  # the library would follow the setting of another operator
    if is_matmul:
        return _matmul(contraction, left, right, len(kernel.buffers))
    options = list(_convolutions(contraction, left, right, conditions, len(kernel.buffers)))
    return min(options, key=lambda option: option[0])[1] if options else None


def _is_strided(load: Scalar) -> bool:
    if load.op != "load":
        return False
    strides = [stride_along(load.args[1], variable) for variable in load.free]
    plain = isinstance(load.args[1], int) or not load.args[1].loads
    return plain and all(s is not None and not free_in(s) and never_negative(s) for s in strides)


def _stride(load: Scalar, variable: Formula | None) -> Any:
    return 0 if variable is None else stride_along(load.args[1], variable)


def _start(load: Scalar) -> Index:
    return load.args[1] - sum(variable * _stride(load, variable) for variable in load.free)


def _extents(variables: Sequence[Formula | None]) -> tuple[Any, ...]:
    return tuple(1 if variable is None else variable.extent for variable in variables)


def _window(load: Scalar, variables: Sequence[Formula | None]) -> Window:
    strides = tuple(_stride(load, variable) for variable in variables)
    return Window(load.args[0], load.dtype, _extents(variables), strides, _start(load))


def _matmul(matmul: Contraction, left: Scalar, right: Scalar, result: int) -> LibraryCall | None:
    rows: Sequence[Formula | None] = matmul.rows or (None,)
    batch: Sequence[Formula | None] = (*matmul.batch, *[None] * (len(rows) - 1)) if matmul.batch else ()
    a, b = _window(left, (*matmul.batch, *rows, *matmul.depth)), _window(right, (*batch, *matmul.depth, matmul.column))
    if not all(never_negative(window.offset) for window in (a, b)):
        return None
    axes = (*matmul.batch, *rows, matmul.column)
    made = Window(result, left.dtype, _extents(axes), dense_strides(_extents(axes)), whole=True)
    address = offset_of([0 if axis is None else axis for axis in axes], made.strides)
    return LibraryCall(EagerCall("aten.matmul.default", (a, b), (), (made,)), address)


def _convolutions(
    conv: Contraction, left: Scalar, right: Scalar, conditions: set[Scalar], result: int
) -> Iterator[tuple[int, LibraryCall]]:
    """Each way to pair the filter's taps with the image's axes, as (implied image size, call)."""
    *taps, channel = conv.depth
    sample, *image = conv.rows if len(conv.rows) > len(taps) else (None, *conv.rows)
    loops = (*conv.rows, *conv.depth, conv.column)
    if conv.batch or not len(taps) <= len(image) <= 3 or not image or any(x.symbolic for x in (*loops, left, right)):
        return
    for paired in dict.fromkeys(permutations([*taps, *[None] * (len(image) - len(taps))])):
        remaining = set(conditions)
        options = [_sliding(left, axis, tap, remaining) for axis, tap in zip(image, paired, strict=True)]  # type: ignore[arg-type]
        axes = [axis for axis in options if axis]
        sizes, start = [axis.size for axis in axes], _start(left) + sum(axis.padding * axis.step for axis in axes)
        if remaining or len(axes) < len(image) or not never_negative(start) or not never_negative(_start(right)):
            continue
        strides = (_stride(left, sample), _stride(left, channel), *(axis.step for axis in axes))
        x = Window(left.args[0], left.dtype, (*_extents([sample, channel]), *sizes), strides, start)
        shape = (*_extents([sample, conv.column]), *(axis.outputs for axis in axes))
        made = Window(result, left.dtype, shape, dense_strides(shape, (0, *range(2, len(shape)), 1)), whole=True)
        stride, dilation, padding = zip(*(axis[2:5] for axis in axes), strict=True)
        filters = _window(right, (conv.column, channel, *paired))
        args = (x, filters, None, stride, padding, dilation, False, (0,) * len(axes), 1)
        address = offset_of([0 if axis is None else axis for axis in (sample, conv.column, *image)], made.strides)
        yield prod(sizes), LibraryCall(EagerCall("aten.convolution.default", args, (), (made,)), address)


def _sliding(left: Scalar, axis: Formula, tap: Formula | None, conditions: set[Scalar]) -> _Sliding | None:
    """Recognise one image axis, and remove from `conditions` those that its padding accounts for."""
    moves, (count, taps) = (_stride(left, axis), _stride(left, tap)), _extents([axis, tap])
    bounds = [c.args[0] for c in conditions if c.op == "nonnegative" and axis in c.free]
    scale: Any = stride_along(bounds[0], axis) if bounds else 1
    if not moves[0] or not isinstance(scale, int) or moves[0] % scale:
        return None
    step = moves[0] // abs(scale) if bounds else gcd(*moves)
    stride, dilation = moves[0] // step, moves[1] // step
    if moves[1] % step or (tap is not None and not dilation):
        return None
    reached = axis * stride + (0 if tap is None else tap * dilation)
    span = (taps - 1) * dilation + 1
    padding = next((reached - bound for bound in bounds if isinstance(reached - bound, int)), 0)
    last = next((reached + bound for bound in bounds if isinstance(reached + bound, int)), None)
    size = ((count - 1) * stride + span if last is None else last + 1) - padding
    outputs = (size + 2 * padding - span) // stride + 1
    needed = set(conjuncts(inside(reached - padding, size))) - {TRUE}
    if padding < 0 or size < 1 or outputs < count or not needed <= conditions:
        return None
    conditions -= needed
    return _Sliding(size, step, stride, dilation or 1, padding, outputs)
