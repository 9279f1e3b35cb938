"""Computing a plan's prepared buffers. Equal ones, from the same unchanged weights, are made once."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

import firesteel.pytorch.column_quantization  # noqa: F401  (defines operators of recipes)
from firesteel.errors import FiresteelError
from firesteel.ir.calls import EagerCall, Item, Window
from firesteel.ir.kernel import Packing
from firesteel.ir.plan import Prepared
from firesteel.pytorch import eager
from firesteel.pytorch.quantization import NotFinite
from firesteel.runtime.memory import Block, populate
from firesteel.runtime.packing import pack, packed_shape, parts_of, span_of
from firesteel.runtime.threads import Job, run_jobs

_ALIGNMENT = 64
_MOST_THREADS, _BYTES_A_THREAD = 8, 1 << 20
_shared: WeakValueDictionary[Any, "Piece"] = WeakValueDictionary()


class Piece:
    """One prepared buffer."""

    __slots__ = ("__weakref__", "address", "key", "tensor")

    def __init__(self, key: Any, tensor: torch.Tensor, address: int) -> None:
        self.key, self.tensor, self.address = key, tensor, address

    def withdraw(self) -> None:
        """Let no later preparation reuse it."""
        if _shared.get(self.key) is self:
            _shared.pop(self.key, None)


class _TensorLayout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def prepare(
    buffers: Sequence[Prepared],
    recipes: Sequence[EagerCall],
    weights: Mapping[int, torch.Tensor],
    stamps: Mapping[int, Any],
    device: torch.device = eager.CPU,
) -> list[Piece]:
    """`weights` and `stamps` are by value number. A stamp is plain data that tells a weight's contents apart."""
    names = _names(recipes, stamps)
    keys = [(names[buffer.value], buffer.packing, device) for buffer in buffers]
    pieces = {key: piece for key in keys if (piece := _shared.get(key)) is not None}
    missing = {key: buffer for key, buffer in zip(keys, buffers, strict=True) if key not in pieces}
    if missing:
        for piece in _compute(missing, recipes, weights, device):
            pieces[piece.key] = _shared[piece.key] = piece
    return [pieces[key] for key in keys]


def _made_by(call: EagerCall) -> list[int]:
    return [window.source for window in call.results if window is not None] + [new for _, new in call.written]


def _names(recipes: Sequence[EagerCall], stamps: Mapping[int, Any]) -> dict[int, Any]:
    """For each value, a name that says how it is computed and not how this plan numbers it."""
    names = dict(stamps)

    def plain(x: Any) -> Any:
        if type(x) is Window:
            return [names[x.source], x.dtype, x.shape, x.strides, x.offset, x.host, x.conj, x.neg]
        if type(x) is tuple:
            return tuple(map(plain, x))
        return {"item": plain(x.window)} if type(x) is Item else x

    for call in recipes:
        layouts = [window and (window.dtype, window.strides) for window in call.results]
        digest = hashlib.blake2b(repr((call.operator, plain(call.args), plain(call.kwargs), layouts)).encode()).digest()
        names.update((value, f"{digest[:16].hex()}.{at}") for at, value in enumerate(_made_by(call)))
    return names


def _layouts(recipes: Sequence[EagerCall], weights: Mapping[int, torch.Tensor]) -> dict[int, _TensorLayout]:
    layouts = {value: _TensorLayout(x.dtype, tuple(x.shape), x.stride()) for value, x in weights.items()}
    for call in recipes:
        for window in filter(None, call.results):
            shape, strides = eager.shape_of(window.shape, {}), eager.shape_of(window.strides, {})
            layouts[window.source] = _TensorLayout(getattr(torch, window.dtype), shape, strides)
        layouts.update((new, layouts[old]) for old, new in call.written)
    return layouts


def _compute(
    wanted: Mapping[Any, Prepared],
    recipes: Sequence[EagerCall],
    weights: Mapping[int, torch.Tensor],
    device: torch.device,
) -> list[Piece]:
    layouts, places, size = _layouts(recipes, weights), [], 0
    for buffer in wanted.values():
        layout, packing = layouts[buffer.value], buffer.packing
        dtype = layout.dtype if packing is None else getattr(torch, packing.dtype)
        count = span_of(layout.shape, layout.strides) if packing is None else prod(packed_shape(packing))
        places.append((size, dtype, count))
        size += count * dtype.itemsize + -count * dtype.itemsize % _ALIGNMENT
    block, pieces = Block(size, huge_pages=False) if device == eager.CPU else None, []
    values = _values([buffer.value for buffer in wanted.values()], recipes, weights, device)

    def packings() -> Iterator[Job]:
        for (key, buffer), (offset, dtype, count), value in zip(wanted.items(), places, values, strict=True):
            if block is None:
                flat, value = torch.zeros(count or 1, dtype=dtype, device=device), eager.moved_to(value, device)
            else:
                flat = torch.frombuffer(block.pages, dtype=dtype, count=count or 1, offset=block.start + offset)
            address = flat.data_ptr()
            if buffer.packing is None:
                if block is not None:
                    populate(address, flat.nbytes)
                flat[:count].copy_(value.as_strided((count,), (1,)))
                flat = flat.as_strided(*layouts[buffer.value][1:])
            elif count:
                yield from (partial(_pack_into_new_pages, value, *part) for part in parts_of(buffer.packing, flat))
            pieces.append(Piece(key, flat, address))

    run_jobs(packings(), min(torch.get_num_threads(), _MOST_THREADS, size // _BYTES_A_THREAD) if block else 0)
    return pieces


def _pack_into_new_pages(value: torch.Tensor, packing: Packing, flat: torch.Tensor) -> None:
    if flat.is_cpu:
        populate(flat.data_ptr(), flat.nbytes)
    pack(value, packing, flat)


def _values(
    wanted: Sequence[int], recipes: Sequence[EagerCall], weights: Mapping[int, torch.Tensor], device: torch.device
) -> Iterator[torch.Tensor]:
    """Each wanted value in turn. A recipe runs only when it is needed, and its results go after their last use."""
    makers = {value: at for at, call in enumerate(recipes) for value in _made_by(call)}
    sources = [eager.sources_of(call) for call in recipes]
    batches, planned, last_use = [], set(), {}
    for turn, value in enumerate(wanted):
        batch, waiting = [], [value]
        while waiting:
            last_use[needed := waiting.pop()] = turn
            if (at := makers.get(needed)) is not None and at not in planned:
                planned.add(at)
                batch.append(at)
                waiting += sources[at]
        batches.append(sorted(batch))
    known = dict(weights)
    for turn, (value, batch) in enumerate(zip(wanted, batches, strict=True)):
        operands = {source: known[source] for at in batch for source in sources[at] if source in known}
        kept = {value} | {made for at in batch for made in _made_by(recipes[at]) if last_use.get(made, -1) > turn}
        try:
            eager.run_recipes([recipes[at] for at in batch], operands, {}, kept.__contains__, device)
        except NotFinite:  # quantising ends its batch, and its origin is the weight's name
            name = recipes[batch[-1]].origin
            raise FiresteelError(f"{name} holds NaN or infinity, so it cannot be quantised.") from None
        known.update(operands)
        yield known[value]
        for used in {value, *operands}:
            if last_use[used] == turn:
                del known[used]
