"""Copying a value into the memory that kernels read it from. That memory starts as zeros."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from math import prod

import torch

from firesteel.ir.kernel import Packing
from firesteel.ir.winograd import FILTER

_WORTH_SHUFFLING, _SHUFFLED_AT_ONCE = 1 << 15, 1 << 17  # elements
_PART = 1 << 19  # elements


def span_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements lie from the first to the last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0


def packed_shape(packing: Packing, side: int | None = None) -> tuple[int, ...]:
    """`side` is that of a Winograd filter: the transformed one's by default."""
    batch, depth = packing.shape[: packing.batch_axes], packing.shape[packing.batch_axes : -1]
    if packing.winograd:
        side = side or packing.winograd + 2
        depth = (side, side, *depth[2:])
    if packing.depth_multiple:
        depth = (prod(depth) + -prod(depth) % packing.depth_multiple,)
    return (*batch, -(-packing.shape[-1] // packing.panel), *depth, packing.panel)


def parts_of(packing: Packing, flat: torch.Tensor) -> Iterator[tuple[Packing, torch.Tensor]]:
    """Runs of panels that can be packed apart, each with its share of `flat`."""
    *others, columns = packing.shape
    if packing.batch_axes or flat.numel() <= _PART:
        yield packing, flat
        return
    a_column = prod(packed_shape(packing)[1:]) // packing.panel
    step = max(2, _PART // a_column // packing.panel) * packing.panel
    for start, part in zip(range(0, columns, step), flat.split(step * a_column), strict=True):
        offset = packing.offset + start * packing.strides[-1]
        yield replace(packing, shape=(*others, min(step, columns - start)), offset=offset), part


def pack(value: torch.Tensor, packing: Packing, flat: torch.Tensor) -> None:
    value = torch.view_as_real(value) if value.is_complex() else value
    flipped = [axis for axis, stride in enumerate(packing.strides) if stride < 0]
    start = packing.offset + sum((packing.shape[axis] - 1) * packing.strides[axis] for axis in flipped)
    source = value.as_strided(packing.shape, [*map(abs, packing.strides)], int(value.storage_offset()) + start)
    source = source.flip(flipped) if flipped else source
    if packing.depth_multiple:
        source = source.movedim(-1, packing.batch_axes).flatten(packing.batch_axes + 1)
        if padding := -source.shape[-1] % packing.depth_multiple:
            source = torch.nn.functional.pad(source, (0, padding))
        source = source.mT
    if not packing.winograd:
        _cut_into_panels(source, packing, flat.view(packed_shape(packing)))
        return
    dtype = torch.promote_types(flat.dtype, torch.float32)
    filters = torch.empty(packed_shape(packing, 3), dtype=dtype, device="cpu")
    if rest := packing.shape[-1] % packing.panel:
        spare = torch.arange(packing.panel - rest, device=source.device) % packing.shape[-1]
        filters.select(packing.batch_axes, -1)[..., rest:] = source[..., spare]
    _cut_into_panels(source, packing, filters)
    panels, transform = prod(filters.shape[: packing.batch_axes + 1]), _filter_transform(packing.winograd, dtype)
    filters, target = filters.view(panels, 9, -1), flat.view(panels, len(transform), -1)
    if dtype == flat.dtype:
        torch.bmm(transform.expand(panels, -1, -1), filters, out=target)
    else:
        target.copy_(transform @ filters)


def _cut_into_panels(source: torch.Tensor, packing: Packing, target: torch.Tensor) -> None:
    axis, panel = packing.batch_axes, packing.panel
    if packing.group > 1:
        # A group is moved as one number.
        word = {2: torch.int16, 4: torch.int32}[packing.group * source.itemsize]
        source = source.unflatten(-2, (-1, packing.group)).transpose(-2, -1)
        source = source.movedim(-2, axis).contiguous()
        words = (source.clone() if source.storage_offset() % packing.group else source).view(-1).view(word)
        source = words.view(source.shape[:-1]).movedim(axis, -1)
        target = target.view(-1).view(word).view(*target.shape[:-2], -1, panel)
    whole, rest = divmod(source.shape[-1], panel)
    if whole:
        panels = source[..., : whole * panel].unflatten(-1, (whole, panel)).movedim(-2, axis)
        _copy_panels(panels, target.narrow(axis, 0, whole), axis)
    if rest:
        target.select(axis, whole)[..., :rest].copy_(source[..., whole * panel :])


def _copy_panels(source: torch.Tensor, target: torch.Tensor, axis: int) -> None:
    """Both are (batch..., panel number, depth..., column).

    Where a column's elements lie together, a strided copy thrashes the cache. Shuffling the channels of
    a channels-last pixel is the same transposition, and PyTorch does that in registers.
    """
    depth = sorted(range(axis + 1, source.ndim - 1), key=source.stride, reverse=True)
    order = (*range(axis + 1), *depth, -1)
    source, target = source.permute(order), target.permute(order)
    columns, panel = source.movedim(-1, axis + 1), source.shape[-1]
    if panel == 1 or source.numel() < _WORTH_SHUFFLING or not columns.is_contiguous():
        target.copy_(source)
        return
    channels = prod(columns.shape[axis + 1 :])
    count = max(2, _SHUFFLED_AT_ONCE // (channels * prod(columns.shape[:axis])))
    for part, place in zip(columns.split(count, axis), target.split(count, axis), strict=True):
        pixels = part.reshape(-1, 1, 1, channels).permute(0, 3, 1, 2)
        place.copy_(torch.channel_shuffle(pixels, panel).view(place.shape))


@cache
def _filter_transform(tile: int, dtype: torch.dtype) -> torch.Tensor:
    """`G g G'` as one matrix that acts on the flattened filter."""
    rows = [[a * b for a in upper for b in lower] for upper in FILTER[tile] for lower in FILTER[tile]]
    return torch.tensor(rows, dtype=dtype, device="cpu")
