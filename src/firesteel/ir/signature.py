"""What a variant takes and gives: the calls that it may answer, and the form of its result."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from firesteel.ir.dtypes import DType
from firesteel.ir.index import Index, Shape
from firesteel.ir.scalar import Scalar

LENGTH = object()  # in the state that a variant relies on, this key stands for the length of its dict


@dataclass(frozen=True, slots=True)
class InputSpec:
    """A tensor that the program reads or writes.

    Each symbol stands alone in some input's shape or strides, or in a `Size` argument, which binds it.
    A stride along a size of 1 is not compared. Inputs that overlap in memory while one is written are
    traced as views of one span: `anchor` then holds the position of the input that starts lowest,
    and how many bytes after it this one starts.
    """

    dtype: DType
    shape: Shape
    strides: Shape
    weight: bool = False
    anchor: tuple[int, int] | None = None
    starts_storage: bool = False  # whether its storage offset must be 0
    device: str = "cpu"  # or a GPU with its index, such as "cuda:0"


@dataclass(frozen=True, slots=True)
class Tensor:
    """In arguments, the input at `position`; where it occurs twice, the objects are one.
    In a result, the output at `position`; where it occurs twice, one object is returned twice."""

    position: int


@dataclass(frozen=True, slots=True)
class Size:
    """A Python int."""

    value: Index


@dataclass(frozen=True, slots=True)
class Number:
    """In a result, the Python number that the 0-dim output at `position` holds."""

    position: int


@dataclass(frozen=True, slots=True)
class Plain:
    """A value of this very type, equal to this one. Floats are equal when their bits are."""

    value: Any


@dataclass(frozen=True, slots=True)
class Container:
    """An object of exactly the type `kind`.

    A tuple (named ones too) or a list has no `keys`. A dict has these keys, in this order. Any other
    type is taken apart and built by `torch.utils._pytree`, with `keys` as its context.
    """

    kind: type
    children: tuple["Pattern", ...]
    keys: Any = None


Pattern: TypeAlias = Tensor | Size | Number | Plain | Container


class Modes(NamedTuple):
    """PyTorch's settings while a variant was traced."""

    default_dtype: DType
    autocast: DType | None
    dual_level: int = -1  # of forward-mode differentiation


@dataclass(frozen=True)
class Signature:
    args: tuple[Pattern, ...]
    kwargs: tuple[tuple[str, Pattern], ...]
    inputs: tuple[InputSpec, ...]  # those that no argument supplies are held by the program
    conditions: tuple[Scalar, ...]  # on symbols, in order: `nonnegative` under `and`, `or` and `not`
    result: Pattern
