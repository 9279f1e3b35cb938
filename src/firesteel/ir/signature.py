"""What a variant takes and gives: the calls that it may answer, and the form of its result."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from firesteel.ir.dtypes import DType
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Index, Shape
from firesteel.ir.scalar import Scalar


@frozen
class InputSpec:
    """A tensor that the program reads or writes.

    Each symbol stands alone in some input's shape or strides, or in a `Size` pattern, which binds it.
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


@frozen
class Tensor:
    """In arguments and guards, the input at `position`; where it occurs twice, the objects are one.
    In a result, the output at `position`; where it occurs twice, one object is returned twice."""

    position: int


@frozen
class Size:
    """A Python int."""

    value: Index


@frozen
class NumberOutput:
    """In a result, the Python number that the 0-dim output at `position` holds."""

    position: int


@frozen
class Plain:
    """A value of exactly this type, equal to this one. Floats are compared by their bits."""

    value: Any


@frozen
class Container:
    """An object of exactly the type `kind`.

    A tuple (named ones too) or a list has no `keys`. A dict has these keys, in this order. Any other
    type is taken apart and built by `torch.utils._pytree`, with `keys` as its context.
    """

    kind: type
    children: tuple["Pattern", ...]
    keys: Any = None
    register: int | None = None  # where the object itself is kept, as for `Object`
    # For a subclass of dict that holds the children under `keys` and can be built without its constructor: each
    # attribute's name, with its value or the position of the child that it is.
    attributes: tuple[tuple[str, "Plain | int"], ...] | None = field(default=None, compare=False)


@dataclass(slots=True, eq=False)  # comparing by field would call the `==` of any object
class Same:
    """This very object."""

    value: Any


@frozen
class Object:
    """Any object of exactly the type `kind`. It is kept in `register`, for later guards and effects."""

    kind: type
    register: int
    example: Any = field(default=None, compare=False)  # of a number


@frozen
class Known:
    """The object in `register`."""

    register: int


Pattern: TypeAlias = Tensor | Size | NumberOutput | Plain | Container | Same | Object | Known


class Guard(NamedTuple):
    """`operation(*operands)` must match `expected`. If it raises, the guard fails."""

    operation: Callable[..., Any]
    operands: tuple[Pattern, ...]
    expected: Pattern
    name: str = ""  # of the value, as the program would write it
    line: str = ""  # where the program reads it
    place: Hashable = None  # equal for the guards of all variants that read the same place


class Effect(NamedTuple):
    """`operation(*operands)`, once the outputs are there. It builds an object into `register`, or writes to one."""

    operation: Callable[..., Any]
    operands: tuple[Pattern, ...]
    register: int | None = None


class Modes(NamedTuple):
    """PyTorch's settings while a variant was traced."""

    default_dtype: DType
    autocast: DType | None
    dual_level: int = -1  # of forward-mode differentiation
    function_modes: int | None = None  # how many `TorchFunctionMode`s are active, if that matters


@frozen
class Reach:
    """The range of call sizes that a variant's plan suits. It is correct for others, but they get their own plan."""

    footprint: Index  # in bytes
    least: int
    most: int


@frozen
class History:
    """For a program that differentiates. Its guards and effects say which of its tensors require grad."""

    is_live: bool  # whether the caller can go on to differentiate a result, so that the call must be recorded too
    marked: tuple[int, ...]  # the positions of the inputs that it makes require grad
    updates: bool  # whether it writes to a tensor that requires grad, as an optimizer does
    is_read: bool  # whether its own code looks at what requires grad, or is a leaf


@frozen
class Signature:
    args: tuple[Pattern, ...]
    kwargs: tuple[tuple[str, Pattern], ...]
    inputs: tuple[InputSpec, ...]  # those that no argument or guard supplies are held by the program
    conditions: tuple[Scalar, ...]  # on symbols, in order: `nonnegative` under `and`, `or` and `not`
    result: Pattern
    guards: tuple[Guard, ...] = ()  # on the Python values that the program reads, in order
    effects: tuple[Effect, ...] = ()
    ordered: bool = False  # whether the program looks at the order of its keywords
    carried: frozenset[Hashable] = frozenset()  # the places outside the arguments that it both reads and changes
    lock: Any = None  # the program's own lock, which it holds around its writes
    # Whether a call in which an operator raises is run again as Python, which then does what comes before and after.
    repeats_errors: bool = False
    reach: Reach | None = None
    history: History | None = None

    def expectations(self) -> list[Pattern]:
        """What the arguments and the guards must match."""
        return [*self.args, *[pattern for _, pattern in self.kwargs], *[guard.expected for guard in self.guards]]

    def supplied(self) -> set[int]:
        """The positions of the inputs that each call finds anew."""
        return {x.position for x in parts_of(self.expectations()) if type(x) is Tensor}


def parts_of(patterns: Iterable[Pattern]) -> Iterator[Pattern]:
    """Each pattern, and all that are nested in it."""
    for pattern in patterns:
        yield pattern
        if type(pattern) is Container:
            yield from parts_of(pattern.children)


def is_fixed(guard: Guard) -> bool:
    """Whether the guard concerns only objects that are the same in every call."""
    return type(guard.expected) in _CONSTANTS and _CONSTANTS.issuperset(map(type, guard.operands))


_CONSTANTS = frozenset({Same, Plain})
