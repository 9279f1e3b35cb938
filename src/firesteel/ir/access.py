"""The operations by which guards read Python objects and effects write them. None runs a program's own code."""

import ctypes
import functools
import gc
import struct
from collections import deque
from types import BuiltinFunctionType, CellType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

ADDRESS_SPACE = memoryview((ctypes.c_char * (1 << 60)).from_address(0)).cast("B")  # to read objects' own fields

_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_bases: WeakKeyDictionary[type, int] = WeakKeyDictionary()


class _Absent:
    def __repr__(self) -> str:
        return "absent"


ABSENT = _Absent()  # the value of an item, an attribute or a variable that is not there
SMALL = 1 << 31


def is_mutable_class(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def native_base(kind: type) -> Any:
    """The nearest class that is written in C. It decides what an instance holds beside its attributes."""
    if not is_mutable_class(kind):
        return kind
    if kind not in _bases:
        _bases[kind] = next(at for at, base in enumerate(kind.__mro__) if _is_native(base))
    return kind.__mro__[_bases[kind]]


def _is_native(kind: type) -> bool:
    new = vars(kind).get("__new__")
    if type(new) is BuiltinFunctionType and new.__self__ is kind:
        return True
    return not is_mutable_class(kind) and kind.__basicsize__ > object.__basicsize__  # a mere mixin holds nothing


def is_same(value: Any, expected: Any) -> bool:
    """Whether `value` matches `expected`, by the equality that `Plain` defines."""
    if value is expected or type(value) is not type(expected):
        return value is expected
    if isinstance(value, (float, complex)):
        return struct.pack("2d", value.real, value.imag) == struct.pack("2d", expected.real, expected.imag)
    if isinstance(value, tuple):
        return len(value) == len(expected) and all(map(is_same, value, expected))
    return bool(value == expected)


# Reading


def itself(x: Any) -> Any:
    return x


def attributes_of(x: Any) -> dict[str, Any]:
    """The dict that holds an object's own attributes."""
    if isinstance(x, type):
        return behind(vars(x))
    return native_base(type(x)).__getattribute__(x, "__dict__")


def behind(proxy: Any) -> Any:
    """The mapping that a `MappingProxyType` wraps."""
    return gc.get_referents(proxy)[0]


def field_of(x: Any, name: str) -> Any:
    """An attribute that lies in the object itself, such as a slot or the contents of a cell."""
    try:
        return native_base(type(x)).__getattribute__(x, name)
    except (AttributeError, ValueError):
        return ABSENT


def items_of(x: Any) -> tuple[Any, ...]:
    """The keys of a dict, or the items of any other container."""
    return tuple(native_base(type(x)).__iter__(x))


def item_at(x: Any, index: int) -> Any:
    return native_base(type(x)).__getitem__(x, index)


def length_of(x: Any) -> int:
    return native_base(type(x)).__len__(x)


def is_filled(x: Any) -> bool:
    return length_of(x) > 0


def has_member(x: Any, member: Any) -> bool:
    return native_base(type(x)).__contains__(x, member)


def bytes_of(array: Any) -> tuple[Any, ...]:
    """The contents of a NumPy array or another buffer."""
    return (array.dtype, array.shape, array.tobytes()) if hasattr(array, "dtype") else (bytes(array),)


def is_small(number: int) -> bool:
    """Whether `number` is small enough to be a size: the product of two sizes must not overflow."""
    return -SMALL < int(number) < SMALL


def are_apart(fixed: frozenset[int], fixed_written: frozenset[int], count: int, *objects: Any) -> bool:
    """Whether no written object is aliased. The first `count` objects are written, and the rest are read."""
    written, read = {*map(id, objects[:count])}, {*map(id, objects[count:])}
    return len(written) == count and written.isdisjoint(read) and written.isdisjoint(fixed) and not read & fixed_written


# Writing


def set_item(x: Any, key: Any, value: Any) -> None:
    base = native_base(type(x))
    if value is not ABSENT:
        base.__setitem__(x, key, value)
    elif dict.__contains__(x, key):
        base.__delitem__(x, key)


def set_field(x: Any, name: str, value: Any) -> None:
    """Set a field of an object or an attribute of a class. `ABSENT` deletes it."""
    base = native_base(type(x))
    if value is not ABSENT:
        base.__setattr__(x, name, value)
    elif name in vars(x) if isinstance(x, type) else field_of(x, name) is not ABSENT:
        base.__delattr__(x, name)


def set_attributes(x: Any, names: tuple[str, ...], items: tuple[Any, ...]) -> None:
    attributes_of(x).update(zip(names, items, strict=True))


def extend(x: Any, items: tuple[Any, ...]) -> None:
    native_base(type(x)).extend(x, items)


def fill(x: Any, items: tuple[Any, ...]) -> None:
    """Replace the contents of a container. The items of a dict are pairs."""
    base = native_base(type(x))
    base.clear(x)
    if isinstance(x, dict):
        for key, value in items:
            set_item(x, key, value)
    else:
        (base.update if base is set else base.extend)(x, items)


def new_object(kind: type, *arguments: Any) -> Any:
    """A new instance, made without running any of the program's constructors."""
    base = native_base(kind)
    made = base.__new__(kind, *arguments) if issubclass(kind, tuple) else base.__new__(kind)
    if arguments and not issubclass(kind, tuple):
        base.__init__(made, *(((), *arguments) if base is deque else arguments))
    return made


def new_function(model: FunctionType, cells: tuple[CellType, ...]) -> FunctionType:
    made = FunctionType(model.__code__, model.__globals__, model.__name__, None, cells)
    made.__qualname__, made.__module__, made.__doc__ = model.__qualname__, model.__module__, model.__doc__
    return made


def new_partial(positional: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return functools.partial(positional[0], *positional[1:], **keywords)
