"""The tensors that a program holds, as blocks of memory and views of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from firesteel.compilation import Source
from firesteel.eager import dtype_name, shape_of
from firesteel.ir.dtypes import COMPUTABLE
from firesteel.saved.values import torch_object


def take_apart(tensors: Sequence[torch.Tensor]) -> tuple[list[dict[str, Any]], dict[str, torch.Tensor]]:
    """A description of each tensor, and each storage once, under the name that the descriptions give it."""
    names: dict[int, str] = {}
    blocks: dict[str, torch.Tensor] = {}
    views = []
    for x in tensors:
        storage = x.untyped_storage()
        name = names.setdefault(storage.data_ptr(), f"weights.{len(names)}")
        if name not in blocks or blocks[name].nbytes < storage.nbytes():
            is_whole = x.is_contiguous() and x.nbytes == storage.nbytes() and dtype_name(x.dtype) in COMPUTABLE
            blocks[name] = x.detach() if is_whole else _empty(torch.uint8).set_(storage)
        layout = {"shape": x.shape, "strides": x.stride(), "offset": x.storage_offset()}
        views.append({"block": name, "bytes": storage.nbytes(), "dtype": dtype_name(x.dtype), **layout})
    return views, blocks


def put_together(views: Sequence[Mapping[str, Any]], blocks: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    tensors = []
    for view in views:
        storage, dtype = blocks[view["block"]].untyped_storage(), torch_object("dtype", view["dtype"])
        if storage.nbytes() < view["bytes"]:
            raise ValueError(f"{view['block']} is too short")
        tensors.append(_empty(dtype).set_(storage, view["offset"], view["shape"], view["strides"]))
    return tensors


def examples_of(source: Source) -> list[torch.Tensor]:
    """Zeros for the arguments, laid out and overlapping as those of the example were."""
    specs, sizes, held = source.signature.inputs, dict(source.record.hints), source.held()
    layouts = [(shape_of(spec.shape, sizes), shape_of(spec.strides, sizes)) for spec in specs]
    places = [spec.anchor or (at, 0) for at, spec in enumerate(specs)]
    ends: dict[int, int] = {}
    for at, (x, (shape, strides), (first, skip)) in enumerate(zip(source.inputs, layouts, places, strict=True)):
        if at not in held or specs[at].anchor:
            span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
            ends[first] = max(ends.get(first, 0), skip // x.itemsize + span)
    rows: Mapping[int, torch.Tensor] = {at: source.inputs[at].new_zeros(end) for at, end in ends.items()}
    return [
        rows[first].as_strided(*layout, skip // x.itemsize) if first in rows else x
        for x, layout, (first, skip) in zip(source.inputs, layouts, places, strict=True)
    ]


def _empty(dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu")
