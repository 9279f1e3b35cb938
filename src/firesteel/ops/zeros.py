"""Autograd's symbolic zeros, which stand for a missing derivative. Even times an infinity they stay zero."""

from typing import Any

from firesteel.ir.frozen import frozen
from firesteel.ir.graph import Value
from firesteel.ir.index import Shape
from firesteel.ops.array import Array
from firesteel.ops.builder import compute


@frozen
class _Mark:
    """A view's step that moves nothing. Further views keep it, and a write leaves `value` behind."""

    value: Value

    def __call__(self, coords: Shape) -> Shape:
        return coords


def symbolic_zeros(like: Array) -> Array:
    zeros = compute(like.shape, like.dtype, lambda *_: 0)
    return zeros.viewed(zeros.shape, zeros.strides, _Mark(zeros.value))


def is_symbolic_zero(x: Any) -> bool:
    steps = x.steps if isinstance(x, Array) else None
    while steps is not None:
        step, steps = steps
        if isinstance(step, _Mark):
            return step.value is x.value
    return False


def zero_if(condition: bool, result: Array) -> Array:
    return symbolic_zeros(result) if condition else result
