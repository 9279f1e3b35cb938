"""Detects whether weights have changed, however they may have been written.

A storage is *sealed* if every write to it must first trip its wire. Any other is *exposed*, and its weights are
compared in full with shadow copies. All programs share what is known here, under the lock of `weights.preparing`.
"""

import ctypes
import itertools
import time
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from firesteel.errors import FiresteelError
from firesteel.pytorch import eager, torch_private
from firesteel.runtime import holders, mappings, wires
from firesteel.runtime.layout import layout, word_at
from firesteel.runtime.native import NativeCheck, c_function, function_address
from firesteel.runtime.packing import span_of

Words = list[tuple[int, int]]  # addresses, each with its value

_FEW_BYTES = 16 << 10  # comparing these takes less than asking for a file's times

_serials = itertools.count(1)
_budget = holders.Budget()


class _Storage:
    """What is known of a storage. It does not keep the storage alive."""

    def __init__(self, impl: int) -> None:
        self.impl = impl
        self.serial = next(_serials)  # an address may be used again by another storage; this never is
        self.epoch = array("q", [0])  # moves before the wire is armed again, so that every program sees a trip
        self.regions: WeakValueDictionary[tuple[int, int], _Region] = WeakValueDictionary()
        self.sealed_at: int | None = None  # the address of its data, unless it is exposed
        self.file: mappings.File | None = None
        self.file_checks: tuple[NativeCheck, ...] = ()
        self.exported_with: tuple[int, ...] | None = None  # its use counts when a search last found an export

    def is_intact(self) -> bool:
        if not wires.is_armed(self.impl) or self.sealed_at != word_at(self.impl + layout().storage_data):
            return False
        with suppress(OSError):
            return self.file is None or self.file.checks() is self.file_checks
        return False

    def seal(self, device: torch.device, maps: mappings.Maps | None) -> None:
        """Arm the wire, if the memory is PyTorch's alone. Its holders are checked later.

        Given no `maps`, a mapped file stays exposed.
        """
        self.epoch[0] += 1
        self.expose()
        if not _is_allocated_by_pytorch(self.impl, device):
            if maps is None or (mapping := mappings.mapping_of(self.impl)) is None:
                return
            if mapping != self.impl and mappings.is_open(mapping):
                return
            try:
                self.file = maps.private_file(mapping)
                self.file_checks = self.file.checks() if self.file else ()
            except OSError:
                return
        if wires.arm(self.impl):
            self.sealed_at = word_at(self.impl + layout().storage_data)

    def expose(self) -> None:
        wires.trip(self.impl)
        self.sealed_at, self.file, self.file_checks = None, None, ()


_storages: WeakKeyDictionary[torch.UntypedStorage, _Storage] = WeakKeyDictionary()


class _Region:
    """The bytes that a weight spans. Its `edition` changes whenever they may have."""

    __slots__ = ("__weakref__", "edition", "epoch", "shadow", "trips", "version")

    def __init__(self) -> None:
        self.edition = self.epoch = self.trips = 0
        self.version: int | None = None
        self.shadow: torch.Tensor | None = None

    def update(self, memory: torch.Tensor, storage: _Storage, version: int) -> None:
        tripped, sealed = self.epoch != storage.epoch[0], storage.sealed_at is not None
        self.trips = self.trips + tripped if sealed and version == self.version else 0
        self.epoch, self.version = storage.epoch[0], version
        if tripped if self.shadow is None else not _are_equal(memory, self.shadow):
            self.edition, self.shadow = next(_serials), None
        # One trip, as from a checkpoint, costs a new preparation. Those that recur are worth a shadow's memory.
        if sealed and self.trips < 2:
            self.shadow = None
        elif self.shadow is None:
            self.shadow = memory.clone()


class Seen(NamedTuple):
    """A weight as it was. It is unchanged while all the words and checks hold, and it equals its shadow."""

    impl: int
    place: Words  # in order: each word proves that the addresses of the following ones are still alive
    contents: Words
    checks: tuple[NativeCheck, ...]
    shadow: torch.Tensor | None  # only if it is exposed
    location: tuple[int, int]  # its storage's serial number, and its offset
    stamp: tuple[Any, ...]  # plain data that tells its contents apart
    kept: tuple[Any, ...]


def look_at(weights: Sequence[torch.Tensor], beyond: bool = False) -> tuple[list[Seen], list[torch.Tensor]]:
    """Each weight as it is now, and a tensor to read that from. `beyond` includes the rest of its storage."""
    owners = [x.untyped_storage() for x in weights]
    members: dict[_Storage, dict[int, torch.Tensor]] = {}
    for x, owner in zip(weights, owners, strict=True):
        members.setdefault(_known(owner), {})[id(x)] = x
    few = all(x.is_cpu for x in weights) and sum(owner.nbytes() for owner in owners) <= _FEW_BYTES
    _seal({storage: list(by_id.values()) for storage, by_id in members.items() if not storage.is_intact()}, few)
    # Once a second, an exposed weight is looked at again, since whatever exposed it may have gone.
    clock = function_address("time")
    expiry = () if few else (NativeCheck(clock, 0, 0, 0, c_function(clock)(0, 0, 0)),)
    pairs = [_look_at(x, owner, expiry, beyond) for x, owner in zip(weights, owners, strict=True)]
    return [seen for seen, _ in pairs], [source for _, source in pairs]


def _known(storage: torch.UntypedStorage) -> _Storage:
    if (known := _storages.get(storage)) is None:
        known = _storages[storage] = _Storage(torch_private.impl_address(storage))
    return known


def _seal(members: Mapping[_Storage, Sequence[torch.Tensor]], few: bool) -> None:
    """Arming comes first, so a pointer that another thread takes meanwhile either trips the wire or is found."""
    maps, doubted = None if few else mappings.Maps(), {}
    try:
        for storage, weights in members.items():
            storage.seal(weights[0].device, maps)
            counts = holders.use_counts(storage.impl, weights)
            if storage.sealed_at is None or not (any(counts) or weights[0].is_cuda):
                storage.exported_with = None
            elif few or counts == storage.exported_with or not _budget.allows():
                storage.expose()
            else:
                doubted[storage] = counts
        if doubted:
            start, cut_from = time.monotonic(), {mappings.mapping_of(storage.impl) or 0 for storage in doubted}
            exported = holders.exported({storage.impl: members[storage] for storage in doubted}, cut_from)
            _budget.spend(start)
            for storage, counts in doubted.items():
                storage.exported_with = counts if storage.impl in exported else None
                if storage.impl in exported:
                    storage.expose()
    except BaseException:  # such as an interrupt: none may stay armed whose holders are unknown
        for storage in members:
            storage.expose()
        raise


def _is_allocated_by_pytorch(storage: int, device: torch.device) -> bool:
    fields = layout()
    is_plain = word_at(storage + fields.storage_context) == word_at(storage + fields.storage_data)
    return is_plain and word_at(storage + fields.storage_deleter) == _allocators_deleter(device)


@cache
def _allocators_deleter(device: torch.device) -> int:
    sample = torch.empty(1, device=device).untyped_storage()
    return word_at(torch_private.impl_address(sample) + layout().storage_deleter)


def _look_at(
    x: torch.Tensor, owner: torch.UntypedStorage, expiry: tuple[NativeCheck, ...], beyond: bool
) -> tuple[Seen, torch.Tensor]:
    fields, impl, storage = layout(), torch_private.impl_address(x), _storages[owner]
    data, counter = word_at(storage.impl + fields.storage_data), word_at(impl + fields.impl_counter)
    source = x.detach()  # another thread may give the weight new memory meanwhile
    shape, strides, offset = tuple(source.shape), source.stride(), int(source.storage_offset())
    place = [(impl + fields.impl_storage, storage.impl), (storage.impl + fields.storage_data, data)]
    place.append((impl + fields.impl_offset, offset))
    contents, version = [(impl + fields.impl_counter, counter)], 0
    if counter:  # an inference tensor has none
        contents.append((counter + fields.counter_version, version := word_at(counter + fields.counter_version)))
    start, size = offset * source.itemsize, span_of(shape, strides) * source.itemsize
    if size and start + size > owner.nbytes():
        raise FiresteelError(f"A weight of shape {list(shape)} has lost its memory: its storage was resized.")
    if beyond:
        size = max(0, owner.nbytes() - start) // source.itemsize * source.itemsize
    if (region := storage.regions.get((start, size))) is None:
        region = storage.regions[start, size] = _Region()
    checks, shadow = storage.file_checks, None
    if size:
        memory = _alias(owner, data + start, size) if source.is_cpu else bytes_of(source, size)
        region.update(memory, storage, version)
        if storage.sealed_at is not None:
            contents.append((storage.impl + wires.materializer_offset(), wires.ARMED))
            contents.append((storage.epoch.buffer_info()[0], storage.epoch[0]))
        elif (shadow := region.shadow) is not None:
            checks = (*expiry, _comparison(memory, shadow)) if source.is_cpu else expiry
            memory = shadow  # which nobody writes to while it is read
        source = memory.view(source.dtype).as_strided(shape, strides)
    stamp = (region.edition, eager.dtype_name(source.dtype), shape, strides, version)
    kept = (storage, region, storage.file)
    return Seen(impl, place, contents, checks, shadow, (storage.serial, offset), stamp, kept), source


def _alias(owner: torch.UntypedStorage, address: int, size: int) -> torch.Tensor:
    """The bytes in a storage of their own, since some operators trip a wire only to read."""
    buffer = (ctypes.c_char * size).from_address(address)
    buffer.owner = owner  # type: ignore[attr-defined]
    return torch.frombuffer(buffer, dtype=torch.uint8)


def bytes_of(x: torch.Tensor, size: int) -> torch.Tensor:
    return x.detach().as_strided((size // x.itemsize,), (1,)).view(torch.uint8)


def _comparison(memory: torch.Tensor, shadow: torch.Tensor) -> NativeCheck:
    return NativeCheck(function_address("memcmp"), memory.data_ptr(), shadow.data_ptr(), shadow.nbytes, kept=shadow)


def _are_equal(memory: torch.Tensor, shadow: torch.Tensor) -> bool:
    return _comparison(memory, shadow).passes() if memory.is_cpu else torch.equal(memory, shadow)
