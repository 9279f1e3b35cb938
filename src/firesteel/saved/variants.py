"""A variant's signature and record in the file's JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from firesteel.capture.record import Record, Step
from firesteel.compilation import Source, stand_in
from firesteel.ir.signature import Container, InputSpec, Modes, Number, Pattern, Plain, Signature, Size, Tensor
from firesteel.saved.values import decode, encode, imported, name_of, torch_object
from firesteel.torch_private import pytree_node


def encode_variant(source: Source, held: Mapping[int, int]) -> dict[str, Any]:
    """`held` has the number in the file of each input that no argument supplies, by its position."""
    signature, record = source.signature, source.record
    return {
        "args": [_encode_pattern(x) for x in signature.args],
        "kwargs": [[name, _encode_pattern(x)] for name, x in signature.kwargs],
        "result": _encode_pattern(signature.result),
        "inputs": [_encode_input(spec, source.inputs[at], held.get(at)) for at, spec in enumerate(signature.inputs)],
        "conditions": encode(signature.conditions),
        "examples": encode(record.hints),
        "default_dtype": source.modes.default_dtype,
        "autocast": source.modes.autocast,
        "steps": [encode((x.operator, x.args, x.kwargs, x.results, x.layouts, x.origin)) for x in record.steps],
        "outputs": encode(record.outputs),
        "fallbacks": source.fallbacks,
    }


def decode_variant(data: Mapping[str, Any], tensors: Sequence[torch.Tensor], code: bytes | None) -> Source:
    specs, hints = tuple(map(_decode_input, data["inputs"])), decode(data["examples"])
    signature = Signature(
        tuple(map(_decode_pattern, data["args"])),
        tuple((name, _decode_pattern(x)) for name, x in data["kwargs"]),
        specs,
        decode(data["conditions"]),
        _decode_pattern(data["result"]),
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
    return Source(signature, record, inputs, modes, tuple(data["fallbacks"]), code)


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


def _encode_pattern(x: Pattern) -> dict[str, Any]:
    if isinstance(x, (Tensor, Number)):
        return {"tensor" if isinstance(x, Tensor) else "number": x.position}
    if isinstance(x, (Size, Plain)):
        return {"size" if isinstance(x, Size) else "value": encode(x.value)}
    return {
        "class": name_of(x.kind),
        "children": [_encode_pattern(child) for child in x.children],
        "context": encode(x.keys),
        "fields": encode(_fields(x.kind)),
        "keys": encode(_keys(x)),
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
    for word, leaf in (("tensor", Tensor), ("number", Number), ("size", Size), ("value", Plain)):
        if word in x:
            return leaf(decode(x[word]))
    kind, children = imported(*x["class"]), tuple(map(_decode_pattern, x["children"]))
    fields, keys = decode(x["fields"]), decode(x["keys"])
    if isinstance(kind, type) and _fields(kind) == fields and (fields or kind is torch.Size or pytree_node(kind)):
        return Container(kind, children, decode(x["context"]))
    return Container(tuple, children) if keys is None else Container(dict, children, keys)
