"""The axes that a reduction runs over, and the arrays that result."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from firesteel.ir.dtypes import DType
from firesteel.ir.index import Index, Shape, dense_strides, offset_of, product
from firesteel.ir.scalar import Operand, Scalar
from firesteel.ops.array import Array
from firesteel.ops.builder import Body, compute, reduction
from firesteel.ops.strides import distinct_axes

Dims = int | Sequence[int] | None


class Fold(NamedTuple):
    """A reduction of `shape` over `axes`. Every body takes one coordinate for each axis of `shape`."""

    shape: Shape
    axes: tuple[int, ...]
    keepdim: bool = True

    @property
    def extents(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.axes)

    @property
    def size(self) -> Index:
        return product(self.extents)

    def position(self, at: Sequence[Index]) -> Index:
        """The row-major position of `at` among the elements that are reduced with it."""
        return offset_of([at[axis] for axis in self.axes], dense_strides(self.extents))

    def moved(self, at: Sequence[Index], inner: Sequence[Index]) -> Shape:
        """`at` with `inner` along the reduced axes."""
        places = dict(zip(self.axes, inner, strict=True))
        return tuple(places.get(axis, coord) for axis, coord in enumerate(at))

    def result(self, dtype: DType, body: Body) -> Array:
        """An array of the operator's result shape. `body` gets 0 along the reduced axes."""
        if self.keepdim:
            return compute(self.moved(self.shape, [1] * len(self.axes)), dtype, body)
        kept = [axis for axis in range(len(self.shape)) if axis not in self.axes]

        def restored(*at: Index) -> Operand:
            places = dict(zip(kept, at, strict=True))
            return body(*(places.get(axis, 0) for axis in range(len(self.shape))))

        return compute([self.shape[axis] for axis in kept], dtype, restored)

    def reduce(
        self, combiner: str, dtype: DType, body: Callable[..., Scalar], finish: Callable[[Scalar], Scalar] | None = None
    ) -> Array:
        """The result of combining `body` over the axes, and then applying `finish`."""

        def combined(*at: Index) -> Scalar:
            total = reduction(combiner, self.extents, lambda *inner: body(*self.moved(at, inner)))
            return finish(total) if finish else total

        return self.result(dtype, combined)

    @property
    def kept(self) -> "Fold":
        """The fold for intermediate results, which keep their axes so that they broadcast."""
        return Fold(self.shape, self.axes)


def fold_of(shape: Shape, dim: Dims, keepdim: bool = True) -> Fold:
    """No `dim`, or an empty list, means every axis."""
    dims = dim if isinstance(dim, Sequence) else () if dim is None else (dim,)
    axes = distinct_axes(dims, len(shape)) or range(len(shape))
    return Fold(shape, tuple(sorted(axes)) if shape else (), keepdim)
