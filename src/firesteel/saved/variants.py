"""A variant's signature and record in the file's JSON."""

import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from firesteel.capture.record import FUNCTION, Record, Step
from firesteel.driver.compilation import Source, stand_in
from firesteel.errors import UnsupportedError
from firesteel.ir import access
from firesteel.ir.quantized import Calibration
from firesteel.ir.signature import (
    Container,
    Effect,
    Guard,
    InputSpec,
    Known,
    Modes,
    NumberOutput,
    Object,
    Pattern,
    Plain,
    Same,
    Signature,
    Size,
    Tensor,
)
from firesteel.pytorch.torch_private import pytree_node
from firesteel.saved.operations import OPERATIONS, name_of_operation
from firesteel.saved.values import decode, encode, imported, name_of, torch_object


def encode_variant(source: Source, held: Mapping[int, int]) -> dict[str, Any]:
    """`held` has the number in the file of each input that no argument supplies, by its position."""
    signature, record = source.signature, source.record
    steps = [x for x in record.steps if x.operator != FUNCTION]
    return {
        "args": [_encode_pattern(x) for x in signature.args],
        "kwargs": [[name, _encode_pattern(x)] for name, x in signature.kwargs],
        "result": _encode_pattern(signature.result),
        "guards": [_encode_guard(x) for x in signature.guards],
        "effects": [_encode_effect(x) for x in signature.effects],
        "ordered": signature.ordered,
        "inputs": [_encode_input(spec, source.inputs[at], held.get(at)) for at, spec in enumerate(signature.inputs)],
        "conditions": encode(signature.conditions),
        "examples": encode(record.hints),
        "default_dtype": source.modes.default_dtype,
        "autocast": source.modes.autocast,
        "steps": [encode((x.operator, x.args, x.kwargs, x.results, x.layouts, x.origin)) for x in steps],
        "outputs": encode(record.outputs),
        "fallbacks": source.fallbacks,
        **({"names": source.names} if source.names else {}),
        **({"calibration": _encode_calibration(source.calibration)} if source.calibration else {}),
    }


def decode_variant(data: Mapping[str, Any], tensors: Sequence[torch.Tensor], code: bytes | None) -> Source:
    specs, hints = tuple(map(_decode_input, data["inputs"])), decode(data["examples"])
    signature = Signature(
        tuple(map(_decode_pattern, data["args"])),
        tuple((name, _decode_pattern(x)) for name, x in data["kwargs"]),
        specs,
        decode(data["conditions"]),
        _decode_pattern(data["result"]),
        tuple(map(_decode_guard, data.get("guards", ()))),  # format 1 has none of these three
        tuple(map(_decode_effect, data.get("effects", ()))),
        data.get("ordered", False),
    )
    steps = tuple(
        Step(operator=operator, args=args, kwargs=kwargs, results=results, layouts=layouts, origin=origin)
        for operator, args, kwargs, results, layouts, origin in decode(data["steps"], named=True)
    )
    record = Record(specs, steps, decode(data["outputs"]), hints, data["default_dtype"])
    inputs = tuple(
        stand_in(spec, dict(hints), x["parameter"]) if x["held"] is None else tensors[x["held"]]
        for spec, x in zip(specs, data["inputs"], strict=True)
    )
    modes = Modes(data["default_dtype"], data["autocast"])
    names, known = tuple(data.get("names", ())), data.get("calibration")
    calibration = known and Calibration(decode(known["ranges"]), decode(known["in_float"]))
    return Source(signature, record, inputs, modes, tuple(data["fallbacks"]), code, names, calibration)


def _encode_calibration(x: Calibration) -> dict[str, Any]:
    return {"ranges": encode(x.ranges), "in_float": encode(x.in_float)}


def _encode_input(spec: InputSpec, tensor: torch.Tensor, held: int | None) -> dict[str, Any]:
    return {
        "dtype": spec.dtype,
        "shape": encode(spec.shape),
        "strides": encode(spec.strides),
        "held": held,
        "parameter": type(tensor) is torch.nn.Parameter,
        "weight": spec.weight,
        "anchor": encode(spec.anchor),
        "starts_storage": spec.starts_storage,
    }


def _decode_input(x: Mapping[str, Any]) -> InputSpec:
    torch_object("dtype", x["dtype"])
    shape, strides, anchor = decode([x["shape"], x["strides"], x["anchor"]])
    return InputSpec(x["dtype"], shape, strides, x["weight"], anchor, x["starts_storage"])


def _encode_guard(x: Guard) -> list[Any]:
    operands = [_encode_pattern(part) for part in x.operands]
    return [name_of_operation(x.operation, x.name), operands, _encode_pattern(x.expected), x.name, x.line]


def _decode_guard(x: Sequence[Any]) -> Guard:
    operation, operands, expected, name, line = x
    return Guard(OPERATIONS[operation], tuple(map(_decode_pattern, operands)), _decode_pattern(expected), name, line)


def _encode_effect(x: Effect) -> list[Any]:
    operation = name_of_operation(x.operation, "an object that it returns")
    if x.operation is not access.new_object:
        return [operation, [_encode_pattern(part) for part in x.operands], x.register]
    kind: Any = x.operands[0].value  # type: ignore[union-attr]
    made = {"new": name_of(kind), "plain": access.native_base(kind) is object}
    return [operation, [made, *map(_encode_pattern, x.operands[1:])], x.register]


def _decode_effect(x: Sequence[Any]) -> Effect:
    return Effect(OPERATIONS[x[0]], tuple(map(_decode_pattern, x[1])), x[2])


def _class_named(name: Sequence[str], stand_in: type | None) -> type:
    kind = imported(*name)
    if not isinstance(kind, type) and stand_in is None:
        raise UnsupportedError(f"The program needs the class {'.'.join(name)}. Import its library first.")
    return kind if isinstance(kind, type) else stand_in  # type: ignore[return-value]


def _encode_pattern(x: Pattern) -> dict[str, Any]:
    if isinstance(x, Object):
        return {"object": name_of(x.kind), "register": x.register}
    if isinstance(x, Known):
        return {"known": x.register}
    if isinstance(x, (Tensor, NumberOutput)):
        return {"tensor" if isinstance(x, Tensor) else "number": x.position}
    if isinstance(x, (Size, Plain, Same)):
        return {"size" if isinstance(x, Size) else "value": encode(x.value)}
    return {
        "class": name_of(x.kind),
        "children": [_encode_pattern(child) for child in x.children],
        "context": encode(x.keys),
        "fields": encode(_fields(x.kind)),
        "keys": encode(_keys(x)),
        "register": x.register,
    }


def _fields(kind: type) -> Any:
    return getattr(kind, "_fields", None) if issubclass(kind, tuple) else None


def _keys(x: Container) -> tuple[Any, ...] | None:
    """If the container is a mapping, the key of each child."""
    if x.kind is dict:
        return tuple(x.keys)
    if not issubclass(x.kind, Mapping):
        return None
    listed = isinstance(x.keys, (list, tuple)) and len(x.keys) == len(x.children)
    return tuple(x.keys) if listed and all(isinstance(key, (str, int)) for key in x.keys) else None


def _decode_pattern(x: Mapping[str, Any]) -> Pattern:
    for word, leaf in (
        ("tensor", Tensor),
        ("number", NumberOutput),
        ("size", Size),
        ("value", Plain),
        ("known", Known),
    ):
        if word in x:
            return leaf(decode(x[word]))
    if "object" in x:
        return Object(_class_named(x["object"], types.SimpleNamespace), x["register"])
    if "new" in x:
        return Same(_class_named(x["new"], types.SimpleNamespace if x["plain"] else None))
    kind, children = imported(*x["class"]), tuple(map(_decode_pattern, x["children"]))
    fields, keys = decode(x["fields"]), decode(x["keys"])
    register = x.get("register")
    if isinstance(kind, type) and _fields(kind) == fields and (issubclass(kind, tuple) or pytree_node(kind)):
        return Container(kind, children, decode(x["context"]), register)
    return Container(tuple if keys is None else dict, children, keys, register)
