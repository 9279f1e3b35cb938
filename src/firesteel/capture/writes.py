"""Putting the result of a functional rule in the place of the operand of its in-place form."""

import torch

from firesteel.ir.index import Index, dense_strides
from firesteel.ops import builder
from firesteel.ops.array import Array


def require_writable(target: Array, operands: list[Array]) -> None:
    """Decline where elements share memory, since eager then raises or depends on the order of its loop."""
    if 0 in target.shape:
        return
    if target.steps is not None or 0 in target.strides:
        reach: Index = 0
        for stride, size in sorted(_axes(target), key=lambda axis: builder.hint(axis[0])):
            builder.require(stride > reach, "elements of the written tensor share memory")
            reach += stride * (size - 1)
    for x in operands:
        if x is not target and x.value is target.value and 0 not in x.shape and _is_dense(x) and _is_dense(target):
            apart = builder.holds(x.offset + x.numel <= target.offset) or builder.holds(
                target.offset + target.numel <= x.offset
            )
            builder.require(apart or (_axes(x) == _axes(target) and x.offset == target.offset), "the operands overlap")


def _axes(x: Array) -> list[tuple[Index, Index]]:
    return [(stride, size) for stride, size in zip(x.strides, x.shape, strict=True) if size != 1]


def _is_dense(x: Array) -> bool:
    axes = sorted(_axes(x), key=lambda axis: -builder.hint(axis[0]))
    return tuple(stride for stride, _ in axes) == dense_strides([size for _, size in axes])


def store(target: Array, result: Array, is_input: bool) -> Array:
    """`target` once it holds `result`."""
    builder.require(builder.same_shape(target.shape, result.shape) and target.is_complex == result.is_complex)
    builder.require(
        target.dtype == result.dtype or torch.can_cast(getattr(torch, result.dtype), getattr(torch, target.dtype))
    )
    if is_input or target.steps is not None:
        return builder.assign(target, result)
    if (result.steps, result.dtype, result.shape, result.strides) == (None, target.dtype, target.shape, target.strides):
        return result
    return builder.copy(result, target.dtype, target.strides)


def covers_value(x: Array) -> bool:
    """Whether the view shows each element of its value once, so that the two have the same memory."""
    value = Array.of(x.value)
    if x.offset != 0 or x.dtype != value.dtype or x.numel != value.numel or 0 in x.shape:
        return False
    return _is_dense(x) and _is_dense(value)
