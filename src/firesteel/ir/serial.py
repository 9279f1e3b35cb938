"""Expressions and the IR's dataclasses as JSON. Decoding only builds data and never runs code."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

from firesteel.ir import calls, kernel, plan, target
from firesteel.ir.image import Job
from firesteel.ir.index import Formula
from firesteel.ir.node import Node, intern
from firesteel.ir.scalar import Scalar
from firesteel.ir.schedule import Schedule

_CLASSES: dict[str, Any] = {
    name: kind
    for module in (calls, kernel, plan, target)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and dataclasses.is_dataclass(kind)
} | {"Job": Job}
_PLAIN = (str, int, float, bool, type(None))


def dumps(root: Any) -> str:
    """Equal data gives equal text. A tuple is a list, and anything else an object with one key."""
    table: list[Any] = []
    numbers: dict[Node, dict[str, int]] = {}

    def encode(x: Any) -> Any:
        if type(x) in _PLAIN:
            return x
        if isinstance(x, tuple):
            return [encode(part) for part in x]
        if isinstance(x, Node):
            if x not in numbers:
                table.append([x.op, x.dtype, *map(encode, x.args)])
                numbers[x] = {"#": len(table) - 1}
            return numbers[x]
        key = x.algorithm if isinstance(x, Schedule) else type(x).__name__
        fields = [encode(getattr(x, name)) for name in x.__match_args__]
        # Tuning databases know a kernel by this text, so a newer field appears only where it is used.
        return {key: fields[:-1] if isinstance(x, kernel.Kernel) and not x.paired else fields}

    body = encode(root)
    return json.dumps([table, body], separators=(",", ":"))


def loads(text: str | bytes, schedule_named: Callable[[str], type[Schedule]] = _CLASSES.__getitem__) -> Any:
    table, body = json.loads(text)
    nodes: list[Node] = []

    def decode(x: Any) -> Any:
        if type(x) is list:
            return tuple([decode(part) for part in x])
        if type(x) is not dict:
            return x
        ((name, content),) = x.items()
        return nodes[content] if name == "#" else (_CLASSES.get(name) or schedule_named(name))(*decode(content))

    for op, dtype, *args in table:
        nodes.append(intern(Formula if dtype == "index" else Scalar, op, dtype, decode(args)))
    return decode(body)
