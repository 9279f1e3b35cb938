"""Whether a pointer into a storage may be alive outside PyTorch, where writing through it trips no wire.

Whoever exports one, to NumPy, through DLPack or as a slice of the storage, keeps a reference. So does any view, as in
a state dict. Use counts say that there is a holder, and a search of Python's heap says of which kind.
"""

import gc
import sys
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch

from firesteel.pytorch import torch_private
from firesteel.runtime.layout import layout, word_at

_ROUNDS, _SOUGHT = 3, 8  # searches for the containers of views, and the views sought in each


class Budget:
    """A search takes tens of milliseconds. After the first few, they get a twentieth of the time."""

    _SHARE, _CREDIT = 20, 5.0

    def __init__(self) -> None:
        self._paid_at = 0.0

    def allows(self) -> bool:
        return self._paid_at < time.monotonic() + self._CREDIT

    def spend(self, since: float) -> None:
        now = time.monotonic()
        self._paid_at = max(self._paid_at, now) + self._SHARE * (now - since)


def use_counts(storage: int, weights: Iterable[torch.Tensor]) -> tuple[int, ...]:
    """How many others hold the storage, and each of the distinct `weights` that view it. Its Python object exists."""
    others = [torch_private.use_count(x) - 1 for x in weights]
    return torch_private.storage_use_count(storage) - 1 - len(others), *others


def exported(weights: Mapping[int, Sequence[torch.Tensor]], mappings: Collection[int]) -> set[int]:
    """Which of these storages, each with its weights, may be written from outside. They may be slices of `mappings`."""
    instances = _instances(torch.Tensor, torch.UntypedStorage, torch.cuda.CUDAGraph)
    if instances is None:
        return set(weights)
    fields = layout()
    holders: defaultdict[int, list[torch.Tensor]] = defaultdict(list)
    storages, replayed = set(weights), False
    for instance in instances:
        if issubclass(type(instance), torch.Tensor):
            impl = word_at(id(instance) + fields.tensor_impl)
            if storage := impl and word_at(impl + fields.impl_storage):
                storages.add(storage)
                if storage in weights:
                    holders[storage].append(instance)
        elif issubclass(type(instance), torch.UntypedStorage):
            storages |= {torch_private.impl_address(instance)}.difference(mappings)
        else:
            replayed = True
    instances = instance = None  # references are counted below
    result = _overlapping(storages) & weights.keys()
    result.update(storage for storage, tensors in holders.items() if _is_held_natively(tensors))
    # A replay writes to addresses that were taken when the graph was captured.
    result.update(storage for storage, (x, *_) in weights.items() if replayed and x.is_cuda)
    return result | _viewed_by_numpy({at: holders.pop(at, []) for at in weights.keys() - result}, weights)


def _instances(*bases: type) -> list[Any] | None:
    """An instance refers to its class. None if `gc.freeze` may hide some, as it then hides PyTorch's classes."""
    kinds, waiting = set(), list(bases)
    while waiting:
        kinds.add(kind := waiting.pop())
        waiting += type.__subclasses__(kind)
    referrers = gc.get_referrers(*kinds)
    if not any(x is torch.nn.Parameter for x in referrers):
        return None
    return [x for x in referrers if issubclass(type(x), bases)]


def _overlapping(storages: Iterable[int]) -> set[int]:
    fields = layout()
    places = ((word_at(at + fields.storage_data), word_at(at + fields.storage_bytes), at) for at in storages)
    ranges = sorted((start, start + size, at) for start, size, at in places if start and size > 0)
    starts, reaches = [start for start, _, _ in ranges], [0, *accumulate((end for _, end, _ in ranges), max)]
    return {
        storage
        for at, (start, end, storage) in enumerate(ranges)
        if reaches[at] > start or bisect_left(starts, end) > at + 1
    }


def _is_held_natively(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether C++ holds one of them, as a DLPack capsule does, and not as the base of a view or for autograd."""
    counts = [torch_private.use_count(x) - 1 for x in tensors]
    bases = Counter(map(id, map(torch_private.base_of, tensors)))
    return any(count > bases[id(x)] and not _is_in_a_graph(x) for x, count in zip(tensors, counts, strict=True))


def _is_in_a_graph(x: torch.Tensor) -> bool:
    if x.is_inference() or not x.requires_grad:
        return False
    if not x.is_leaf:
        return True
    before = torch_private.use_count(x)
    with torch.enable_grad():
        _edge = torch.autograd.graph.get_gradient_edge(x)  # a new accumulator holds it, unless a graph has one
    return torch_private.use_count(x) == before


def _viewed_by_numpy(holders: dict[int, list[torch.Tensor]], weights: Mapping[int, Sequence[torch.Tensor]]) -> set[int]:
    """An array keeps a view of its own, and stops the storage from being resized. No search finds the array.

    So a view is suspected unless dicts and lists account for all its references.
    """
    views = [
        (storage, x)
        for storage, tensors in holders.items()
        for x in tensors
        if not x.untyped_storage().resizable() and not any(x is weight for weight in weights[storage])
    ]
    holders.clear()
    if not views:
        return set()
    views.append((0, torch.empty(0, device="cpu")))  # it has just the references that this function makes
    # C++ keeps one reference for all of its own, and it may be the only one.
    counts = [sys.getrefcount(x) - (torch_private.use_count(x) > 1) for _, x in views]
    unexplained = Counter({id(x): count - counts[-1] for (_, x), count in zip(views, counts, strict=True)})
    waiting, counted = views, set()
    for _ in range(_ROUNDS):
        if not (waiting := [view for view in waiting if unexplained[id(view[1])]]):
            break
        # Each object sought slows the search, and a few usually lead to the one dict that holds them all.
        step = len(waiting) // _SOUGHT + 1
        for holder in gc.get_referrers(*(x for _, x in waiting[::step])):
            if issubclass(type(holder), (dict, list)) and id(holder) not in counted:
                counted.add(id(holder))
                unexplained.subtract(map(id, gc.get_referents(holder)))
        del waiting[::step]
    return {storage for storage, x in views if unexplained[id(x)]}
