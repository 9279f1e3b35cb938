"""Value classes that are quick to define.

`dataclass(frozen=True)` compiles six methods for each class, which for the IR's classes is a quarter of a warm start.
Here only `__init__` is compiled, and it is the type checker that refuses assignments.
"""

from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def distinct(cls: type[T]) -> type[T]:
    """A dataclass with slots whose instances equal only themselves."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` would make one, by inspecting the signature
    return dataclass(cls, slots=True, eq=False, repr=False)  # type: ignore[call-overload,no-any-return]


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: type[T]) -> type[T]:
    """A dataclass with slots that compares, hashes and prints by its fields."""
    made: Any = distinct(cls)
    names = [x.name for x in fields(made)]
    key = attrgetter("__class__", "__class__", *(x.name for x in fields(made) if x.compare))  # two make it a tuple

    def equal(self: T, other: object) -> bool:
        return key(self) == key(other) if type(other) is made else NotImplemented  # type: ignore[no-any-return]

    def text(self: T) -> str:
        return f"{made.__qualname__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    made.__eq__, made.__repr__ = equal, text
    made.__hash__ = lambda self: hash(key(self)[2:])  # a class hashes by address, which would reorder sets by run
    return made  # type: ignore[no-any-return]
