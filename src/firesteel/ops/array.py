"""What a rule sees of a tensor: a view, with eager's strides, of one version of its contents."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, TypeAlias

from firesteel.ir import scalar
from firesteel.ir.calls import Window
from firesteel.ir.dtypes import PART_OF, DType
from firesteel.ir.frozen import distinct, frozen
from firesteel.ir.graph import Value
from firesteel.ir.index import Index, Shape, product
from firesteel.ir.scalar import Scalar

Locate: TypeAlias = Callable[[Shape], Sequence[Index]]


class Mark(Enum):
    """A step of a view that concerns complex numbers, in the place of a `Locate`."""

    AS_REAL = 0  # the last coordinate picks the real or the imaginary part
    AS_COMPLEX = 1  # that part becomes the last coordinate again
    CONJ = 2
    NEG = 3


@distinct
class Array:
    """A complex array is a view of a real value, and is read and written through its `part`s."""

    value: Value
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Index = 0
    # The steps from this view back to `value`, as a linked list: (locate, earlier steps).
    steps: tuple[Locate | Mark, Any] | None = None

    @staticmethod
    def of(value: Value) -> "Array":
        return Array(value, *value.tensor_layout)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Index:
        return product(self.shape)

    @property
    def is_complex(self) -> bool:
        return self.dtype in PART_OF

    @property
    def lazy_bits(self) -> tuple[bool, bool]:
        """Whether it shows the conjugate of what is in memory, and whether the negative."""
        steps, conj, neg = self.steps, False, False
        while steps is not None:
            step, steps = steps
            conj, neg = conj ^ (step is Mark.CONJ), neg ^ (step is Mark.NEG)
        return conj, neg

    @property
    def window(self) -> Window:
        layout, (conj, neg) = (self.dtype, self.shape, self.strides, self.offset), self.lazy_bits
        return Window(self.value.number, *layout, whole=self.steps is None, conj=conj, neg=neg)

    def marked(self, mark: Mark) -> "Array":
        return Array(self.value, self.dtype, self.shape, self.strides, self.offset, (mark, self.steps))

    def part(self, which: int) -> "Array":
        """The real (0) or imaginary (1) parts, with this array's strides. So it is not for PyTorch to see."""
        steps = self.steps
        if self.lazy_bits[0]:
            steps = (Mark.NEG, (Mark.CONJ, steps)) if which else (Mark.CONJ, steps)
        chosen = (lambda at: (*at, which), (Mark.AS_REAL, steps))
        return Array(self.value, PART_OF[self.dtype], self.shape, self.strides, self.offset, chosen)

    def viewed(self, shape: Sequence[Index], strides: Sequence[Index], locate: Locate, skip: Index = 0) -> "Array":
        """A view that starts `skip` elements further on. `locate` turns its coordinates into this array's."""
        return Array(self.value, self.dtype, tuple(shape), tuple(strides), self.offset + skip, (locate, self.steps))

    def locate(self, coords: Sequence[Index]) -> Shape:
        """The coordinates in `value` of the element at `coords`."""
        if len(coords) != len(self.shape):
            raise ValueError(f"{len(coords)} coordinates for shape {self.shape}")
        steps, coords = self.steps, tuple(coords)
        part: Shape = ()
        while steps is not None:
            step, steps = steps
            if not isinstance(step, Mark):
                coords = tuple(step(coords))
            elif step is Mark.AS_REAL:
                coords, part = coords[:-1], coords[-1:]
            elif step is Mark.AS_COMPLEX:
                coords, part = coords + part, ()
        return coords + part

    def at(self, *coords: Index) -> Scalar:
        """The element at `coords`, which broadcast: extra leading ones and those along a size of 1 are ignored."""
        if 0 in self.shape:
            return scalar.const(0, self.dtype)
        own = coords[len(coords) - len(self.shape) :]
        place = self.locate([0 if size == 1 else at for at, size in zip(own, self.shape, strict=True)])
        element = scalar.bitcast(self.value.read(place), self.dtype)
        return -element if self.lazy_bits[1] else element


@frozen
class Number:
    """A Python number that is known only at the call, such as the result of `item()`.

    `array` is 0-dim, and float64, int64 or bool. It promotes as weakly as a Python number does.
    """

    array: Array
