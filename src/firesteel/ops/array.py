"""What a rule sees of a tensor: a view, with eager's strides, of one version of its contents."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from firesteel.ir import scalar
from firesteel.ir.calls import Window
from firesteel.ir.dtypes import DType
from firesteel.ir.frozen import distinct, frozen
from firesteel.ir.graph import Value
from firesteel.ir.index import Index, Shape, product
from firesteel.ir.scalar import Scalar

Locate: TypeAlias = Callable[[Shape], Sequence[Index]]


@distinct
class Array:
    value: Value
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Index = 0
    # The steps from this view back to `value`, as a linked list: (locate, earlier steps).
    steps: tuple[Locate, Any] | None = None

    @staticmethod
    def of(value: Value) -> "Array":
        return Array(value, value.dtype, value.shape, value.strides)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Index:
        return product(self.shape)

    @property
    def window(self) -> Window:
        return Window(self.value.number, self.dtype, self.shape, self.strides, self.offset, self.steps is None)

    def viewed(self, shape: Sequence[Index], strides: Sequence[Index], locate: Locate, skip: Index = 0) -> "Array":
        """A view that starts `skip` elements further on. `locate` turns its coordinates into this array's."""
        return Array(self.value, self.dtype, tuple(shape), tuple(strides), self.offset + skip, (locate, self.steps))

    def locate(self, coords: Sequence[Index]) -> Shape:
        """The coordinates in `value` of the element at `coords`."""
        if len(coords) != len(self.shape):
            raise ValueError(f"{len(coords)} coordinates for shape {self.shape}")
        steps, coords = self.steps, tuple(coords)
        while steps is not None:
            step, steps = steps
            coords = tuple(step(coords))
        return coords

    def at(self, *coords: Index) -> Scalar:
        """The element at `coords`, which broadcast: extra leading ones and those along a size of 1 are ignored."""
        if 0 in self.shape:
            return scalar.const(0, self.dtype)
        own = coords[len(coords) - len(self.shape) :]
        place = self.locate([0 if size == 1 else at for at, size in zip(own, self.shape, strict=True)])
        return scalar.bitcast(self.value.read(place), self.dtype)


@frozen
class Number:
    """A Python number that is known only at the call, such as the result of `item()`.

    `array` is 0-dim, and float64, int64 or bool. It promotes as weakly as a Python number does.
    """

    array: Array
