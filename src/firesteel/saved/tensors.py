"""The tensors that a program holds, as blocks of memory and views of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from firesteel.ir.dtypes import COMPUTABLE
from firesteel.pytorch.eager import dtype_name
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


def _empty(dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu")
