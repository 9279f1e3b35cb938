"""Classifies Python values by how they can be guarded."""

import enum
import functools
import numbers
import re
import threading
import types
import weakref
from array import array
from collections import OrderedDict, defaultdict, deque
from contextvars import ContextVar
from typing import Any

import numpy
import torch

from firesteel.ir.access import ABSENT, is_mutable_class, native_base
from firesteel.pytorch.torch_private import is_wrapped_parameter

# Nothing can change these, so a guard compares them by value.
_VALUES = (
    *(type(None), numbers.Number, str, bytes, range, slice, frozenset, types.EllipsisType, types.NotImplementedType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, numpy.generic, numpy.dtype, re.Pattern),
    *(enum.Enum, type(ABSENT)),
)
CONTAINERS = (dict, list, deque, set)
BUFFERS = (numpy.ndarray, bytearray, array)
# Guards can see all that these hold, so one instance will do as well as another.
_TRANSPARENT = frozenset(
    {object, tuple, OrderedDict, defaultdict, types.SimpleNamespace, types.CellType, threading.local}
    | {types.MethodType, types.FunctionType, functools.partial, *CONTAINERS, *BUFFERS, native_base(torch.Tensor)}
)
LOCKS = (type(threading.Lock()), type(threading.RLock()))
_HARMLESS = (tuple, types.ModuleType, types.CodeType, BaseException, property, classmethod, ContextVar, *LOCKS)
_HARMLESS_HOMES = ("torch", "typing", "types")
# Views and proxies of another object.
_WINDOWS = frozenset(
    {memoryview, *weakref.ProxyTypes}
    | {type(view) for x in ({}, OrderedDict()) for view in (x.keys(), x.values(), x.items())}  # type: ignore[var-annotated]
)
# Instances of exactly these have nothing in them or on their classes to guard.
INERT = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, slice, types.EllipsisType, type(ABSENT)}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_NUMBERS = (numpy.floating, numpy.integer)

# These use `type(x)`, since `isinstance` may read `x.__class__` and so run the program's own code.


def is_value(x: Any) -> bool:
    kind = type(x)
    if kind is slice:
        return all(map(is_value, (x.start, x.stop, x.step)))
    return kind in INERT or issubclass(kind, _VALUES)


def is_value_tuple(x: Any) -> bool:
    return issubclass(type(x), tuple) and all(is_value(part) or is_value_tuple(part) for part in x)


def has_identity(x: Any) -> bool:
    """Whether a variant is bound to this exact object, however often it is replaced."""
    kind = type(x)
    if issubclass(kind, (torch.nn.Module, torch.nn.Parameter)) or is_wrapped_parameter(x):
        return True
    if kind is types.FunctionType:  # only one that is defined inside another is made again and again
        return "<l" not in x.__qualname__
    return native_base(kind) not in _TRANSPARENT and not issubclass(kind, tuple)


def hides_state(x: Any, is_inside: bool) -> bool:
    """Whether C code may read state in `x` that no guard sees. An object `is_inside` a container is seldom used."""
    base = native_base(type(x))
    if hasattr(base, "__next__") or base in _WINDOWS or (base is numpy.ndarray and x.dtype.hasobject):
        return True
    harmless = base in _TRANSPARENT or issubclass(base, _HARMLESS) or base.__module__.startswith(_HARMLESS_HOMES)
    is_enum = hasattr(type(x), "__members__")  # of pybind11's
    return not (is_inside or harmless or is_enum or callable(x) or is_value(x))


def slots_of(kind: type) -> list[str]:
    classes = filter(is_mutable_class, kind.__mro__)
    return [name for base in classes for name, x in vars(base).items() if type(x) is types.MemberDescriptorType]


def is_number(x: Any) -> bool:
    """Whether it can become a run-time scalar."""
    return type(x) in (int, float) or issubclass(type(x), _NUMBERS)
