"""Calls to PyTorch and the errors of a program, as plain data."""

from collections.abc import Callable, Iterator
from typing import Any

from firesteel.ir.dtypes import DType
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Index, Shape


@frozen
class Window:
    """A strided view of `source`: a value's number in a graph or a recipe, a buffer's in a plan's steps.

    `offset` counts elements from the first element of the source. `whole` says that the window is
    the source tensor itself, not a view of it.
    """

    source: int
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Index = 0
    whole: bool = False
    host: bool = False  # in a program on a GPU, whether the operator takes it as a CPU tensor
    conj: bool = False  # PyTorch's lazy conjugation and negation
    neg: bool = False


@frozen
class Named:
    """A PyTorch object by its name. `kind` is dtype, device, layout, memory_format or complex."""

    kind: str
    name: str


@frozen
class Item:
    """The Python number that a 0-dim tensor holds."""

    window: Window


@frozen
class EagerCall:
    """`operator(*args, **kwargs)`.

    An argument is a `Window`, an `Item`, a `Named`, a size, a plain value or a tuple of them.
    `results` describes each tensor of the flattened result that is new, and has None for the rest.
    `written` pairs each source that the call writes with the number that it has afterwards.
    """

    operator: str  # as under `torch.ops`: "aten.add.Tensor"
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[Window | None, ...]
    written: tuple[tuple[int, int], ...] = ()
    random: bool = False
    origin: str = ""


@frozen
class Failure:
    """What a failed check raises. With no `exception`, the call belongs to another variant.

    In `message`, `{0}` stands for the check's detail, and `{1}` and so on for `sizes`.
    """

    exception: str | None = None  # the name of a built-in exception
    message: str = ""
    sizes: Shape = ()


def map_windows(argument: Any, change: Callable[[Window], Any]) -> Any:
    if isinstance(argument, Window):
        return change(argument)
    if isinstance(argument, Item):
        return Item(change(argument.window))
    if isinstance(argument, tuple):
        return tuple(map_windows(part, change) for part in argument)
    return argument


def windows_in(argument: Any) -> Iterator[Window]:
    if isinstance(argument, Window):
        yield argument
    elif isinstance(argument, Item):
        yield argument.window
    elif isinstance(argument, tuple):
        for part in argument:
            yield from windows_in(part)
