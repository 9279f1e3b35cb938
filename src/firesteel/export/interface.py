"""What a library takes and gives: one list of inputs and one of outputs, which all its variants share."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from firesteel.errors import UnsupportedError
from firesteel.export.abi import DTYPES, MOST_AXES
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Shape
from firesteel.ir.signature import Container, NumberOutput, Object, Pattern, Plain, Same, Size, Tensor

_NUMBERS = (int, bool)


class Leaf(NamedTuple):
    """An input or an output, with the pattern that it has in each variant."""

    name: str
    patterns: tuple[Pattern, ...]

    @property
    def is_number(self) -> bool:
        return not isinstance(self.patterns[0], Tensor)


class Interface(NamedTuple):
    inputs: list[Leaf]
    outputs: list[Leaf]
    trees: dict[str, Any]  # how they make up the arguments and the result

    def signature(self, written: Sequence[int]) -> str:
        return json.dumps(self.trees | {"written": written}, separators=(",", ":"))


class Layout(NamedTuple):
    """Of an input or an output in one variant. It has no gaps, and is row-major."""

    dtype: DType
    shape: Shape


def interface_of(arguments: Sequence[Mapping[str, Pattern]], results: Sequence[Pattern]) -> Interface:
    """`arguments` has each variant's by name. A Python value that is the same in all of them is no input or output."""
    names = list(arguments[0])
    if other := next((x for x in arguments if x.keys() != {*names}), None):
        raise UnsupportedError(f"one call has had the arguments {names}, and another {list(other)}")
    inputs, outputs = list[Leaf](), list[Leaf]()
    parameters = [[name, _tree(name, [x[name] for x in arguments], inputs)] for name in names]
    return Interface(inputs, outputs, {"parameters": parameters, "result": _tree("", results, outputs)})


def _tree(name: str, patterns: Sequence[Pattern], leaves: list[Leaf]) -> dict[str, Any]:
    """The JSON of one value, whose tensors and changing numbers are added to `leaves`."""
    first, title = patterns[0], name or "output"
    if isinstance(first, Container):
        keys = _keys(first)
        others = [x for x in patterns if isinstance(x, Container) and _keys(x) == keys]
        if len(others) == len(patterns):
            parts = [
                _tree(f"{name}.{key}" if name else key if type(key) is str else f"output.{key}", children, leaves)
                for key, *children in zip(keys, *(x.children for x in others), strict=True)
            ]
            if issubclass(first.kind, Mapping):
                return {"dict": [[_value(title, key), part] for key, part in zip(keys, parts, strict=True)]}
            return {"list" if first.kind is list else "tuple": parts}
    elif isinstance(first, (Plain, Same)) and all(_is_constant(x, first.value) for x in patterns):
        return {"value": _value(title, first.value)}
    elif len(kinds := {_kind(title, x) for x in patterns}) == 1 and None not in kinds:
        leaves.append(Leaf(title, tuple(patterns)))
        return {kinds.pop() or "": len(leaves) - 1}
    raise UnsupportedError(f"{title!r} differs between its calls, and only tensors, ints and bools may")


def _keys(x: Container) -> list[Any]:
    named = x.keys if issubclass(x.kind, Mapping) else getattr(x.kind, "_fields", None)
    is_named = isinstance(named, (list, tuple)) and len(named) == len(x.children)
    return list(named if is_named else range(len(x.children)))  # type: ignore[arg-type]


def _is_constant(x: Pattern, value: Any) -> bool:
    return isinstance(x, (Plain, Same)) and type(x.value) is type(value) and repr(x.value) == repr(value)


def _kind(name: str, x: Pattern) -> str | None:
    if isinstance(x, Tensor):
        return "tensor"
    if isinstance(x, (Size, NumberOutput)) or (isinstance(x, Object) and x.kind is int):
        return "number"
    if isinstance(x, (Plain, Same)):
        return "number" if type(x.value) in _NUMBERS else None
    if isinstance(x, Container):
        return None
    if getattr(x, "kind", None) is float:
        raise UnsupportedError(f"{name!r} is a float that changes. Make it a tensor")
    raise _not_plain(name)


def _value(name: str, x: Any) -> Any:
    if isinstance(x, (tuple, list)):
        return [_value(name, part) for part in x]
    if x is not None and type(x) not in (str, float, *_NUMBERS):
        raise _not_plain(name)
    return x


def _not_plain(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name!r} is an object that C cannot take or give. Export a function whose arguments and result are tensors, "
        "numbers and strings, alone or in tuples, lists and dicts"
    )


def check_layouts(name: str, layouts: Sequence[Layout]) -> None:
    """They are one input's or output's, in each variant."""
    forms = sorted({(x.dtype, len(x.shape)) for x in layouts})
    if len(forms) > 1:
        described = " and ".join(f"{dtype} with {rank} axes" for dtype, rank in forms)
        raise UnsupportedError(f"{name!r} has been {described}, and a library has one dtype and rank for it")
    ((dtype, rank),) = forms
    if dtype not in DTYPES:
        raise UnsupportedError(f"{name!r} is {dtype}, and a library takes {', '.join(DTYPES)}")
    if rank > MOST_AXES:
        raise UnsupportedError(f"{name!r} has {rank} axes, and a library takes up to {MOST_AXES}")
