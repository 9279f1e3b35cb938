"""Plain values, sizes and conditions in the file's JSON.

The words here belong to the format. When the IR changes, these functions change and the words stay.
"""

import enum
import math
import operator
import sys
import types
from functools import reduce
from typing import Any

import torch

from firesteel.capture.record import Ref
from firesteel.errors import UnsupportedError
from firesteel.ir import index, scalar
from firesteel.ir.access import ABSENT
from firesteel.ir.calls import Named
from firesteel.ir.index import Formula, Index
from firesteel.ir.scalar import Scalar
from firesteel.pytorch.eager import NAMED_TYPES, to_named, to_torch

_DEFINITIONS = (type, types.FunctionType, types.BuiltinFunctionType)
_SIZE_WORDS = {"product": "mul", "floordiv": "floordiv", "mod": "mod", "least": "min", "most": "max"}
_FOLDS = {
    "add": operator.add, "mul": operator.mul, "floordiv": index.floordiv, "mod": index.mod,
    "min": index.least, "max": index.most, "and": operator.and_, "or": operator.or_,
}  # fmt: skip


def encode(x: Any) -> Any:
    """A tuple is an array, and whatever else JSON lacks is an object with one key."""
    kind = type(x)
    if x is None or kind in (bool, int, str) or (kind is float and math.isfinite(x)):
        return x
    if kind is float:
        return {"float": "-" * (math.copysign(1, x) < 0) + str(abs(x))}
    if kind in (tuple, torch.Size):
        return [encode(part) for part in x]
    if kind is Ref:
        return {"item" if x.item else "ref": x.number}
    if kind is Formula:
        return _encode_size(x)
    if kind is Scalar:
        return _encode_condition(x)
    if kind is Named or kind in NAMED_TYPES:
        named = x if kind is Named else to_named(x)
        return {named.kind: named.name}
    if kind in (list, frozenset):
        return {kind.__name__: encode(tuple(x))}
    if kind in (range, slice):
        return {kind.__name__: encode((x.start, x.stop, x.step))}
    if kind is dict:
        return {"dict": encode(tuple(x.items()))}
    if kind is bytes:
        return {"bytes": x.hex()}
    if x is Ellipsis or x is ABSENT:
        return {"ellipsis" if x is Ellipsis else "absent": None}
    if isinstance(x, enum.Enum) and x.name in kind.__members__:
        return {"enum": [*name_of(kind), x.name]}
    if isinstance(x, _DEFINITIONS):
        for name in (name_of(x), [x.__module__, x.__name__]):  # PyTorch's functions name a class that hides them
            if imported(*name) is x:
                return {"global": name}
    what = getattr(x, "__qualname__", f"a {kind.__name__}")
    raise UnsupportedError(
        f"The program cannot be saved: it takes or returns {what}, which a file cannot hold.\n"
        "Compile a function that has it built in, and save that."
    )


def _encode_size(x: Index) -> Any:
    if isinstance(x, int):
        return x
    if x.op == "symbol":
        return {"symbol": x.args[0]}
    if x.op == "sum":
        scales, constant = index.terms(x)
        return {"add": [constant, *({"mul": [scale, _encode_size(term)]} for term, scale in scales.items())]}
    return {_SIZE_WORDS[x.op]: [_encode_size(part) for part in x.args]}


def _encode_condition(x: Scalar) -> Any:
    if x.op == "const":
        return {"always": bool(x.value)}
    if x.op in ("nonnegative", "not"):
        return {x.op: encode(x.args[0])}
    return {{"and": "and", "or": "or"}[x.op]: encode(x.args)}


def decode(x: Any, named: bool = False) -> Any:
    """With `named`, PyTorch's objects stay names, as a record holds them."""
    if type(x) is list:
        return tuple([decode(part, named) for part in x])
    if type(x) is not dict:
        return x
    ((word, content),) = x.items()
    content = decode(content, named)
    if word in _FOLDS:
        return reduce(_FOLDS[word], content)
    if word in [kind.__name__ for kind in NAMED_TYPES]:
        return Named(word, content) if named else torch_object(word, content)
    return _DECODERS[word](content)


def torch_object(kind: str, name: str) -> Any:
    value = to_torch(Named(kind, name)) if kind in ("device", "complex") else vars(torch).get(name)
    if type(value).__name__ != kind:
        raise UnsupportedError(f"The program needs the {kind} {name}, which PyTorch {torch.__version__} does not have.")
    return value


def name_of(definition: Any) -> list[str]:
    return [definition.__module__, definition.__qualname__]


def imported(module: str, name: str) -> Any:
    """What has that name, or None. It looks in dictionaries alone, as an attribute of a lazy module would import."""
    value = sys.modules.get(module)
    for part in name.split("."):
        value = getattr(value, "__dict__", {}).get(part)
    return value


def _member(path: tuple[str, str, str]) -> Any:
    kind = imported(*path[:2])
    return kind.__members__.get(path[2], path[2]) if isinstance(kind, enum.EnumMeta) else path[2]


def _definition(path: tuple[str, str]) -> Any:
    value = imported(*path)
    return value if isinstance(value, _DEFINITIONS) else ".".join(path)


_DECODERS: dict[str, Any] = {
    "float": float,
    "ref": Ref,
    "item": lambda number: Ref(number, item=True),
    "symbol": index.symbol,
    "always": lambda truth: scalar.TRUE if truth else scalar.FALSE,
    "nonnegative": scalar.nonnegative,
    "not": operator.invert,
    "list": list,
    "frozenset": frozenset,
    "dict": dict,
    "range": lambda parts: range(*parts),
    "slice": lambda parts: slice(*parts),
    "bytes": bytes.fromhex,
    "ellipsis": lambda _: Ellipsis,
    "absent": lambda _: ABSENT,
    "enum": _member,
    "global": _definition,
}
