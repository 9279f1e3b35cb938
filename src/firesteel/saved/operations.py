"""The names by which a file's guards and effects call their operations. They belong to the format."""

import builtins
import copy
import math
import operator
from typing import Any

import numpy
import torch

from firesteel.errors import UnsupportedError
from firesteel.ir import access
from firesteel.pytorch.torch_private import float_tensor

_OWN = """itself attributes_of field_of items_of item_at length_of is_filled has_member is_small are_apart set_item
set_field set_attributes extend fill new_object"""
_OPERATORS = """add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift eq ne lt le gt ge neg pos abs invert
truth getitem is_"""
OPERATIONS: dict[str, Any] = {
    **{name: getattr(access, name) for name in _OWN.split()},
    **{f"operator.{name}": getattr(operator, name) for name in _OPERATORS.split()},
    **{f"math.{name}": x for name, x in vars(math).items() if callable(x) and name[0] != "_"},
    **{f"numpy.{name}": x for name, x in vars(numpy).items() if isinstance(x, numpy.ufunc)},
    **{
        name: getattr(builtins, name)
        for name in ["abs", "round", "min", "max", "pow", "divmod", "float", "int", "bool", "frozenset"]
    },
    "get": dict.get,
    "copy": copy.copy,
    "float_tensor": float_tensor,
    "from_numpy": torch.from_numpy,
}


def name_of_operation(operation: Any, concerning: str) -> str:
    for name, known in OPERATIONS.items():
        if known is operation:
            return name
    raise UnsupportedError(f"The program cannot be saved: {concerning} is more than a file can hold.")
