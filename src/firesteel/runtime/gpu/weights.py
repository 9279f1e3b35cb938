"""A plan's prepared buffers on a device, for each set of source weights that it has been called with."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from firesteel import eager, torch_private
from firesteel.ir.plan import Plan
from firesteel.runtime.gpu.devices import Device
from firesteel.runtime.packing import span_of
from firesteel.runtime.preparation import Piece, prepare
from firesteel.runtime.weights import in_order_of_use, preparing, serial_of

_SAMPLES = 4  # elements of each weight


@dataclass(eq=False)
class PreparedSet:
    pieces: list[Piece]
    buffers: dict[int, torch.Tensor]
    versions: list[int]  # of the sources
    samples: list[bytes]
    alarms: list[Any]  # weak references, whose callbacks forget this set
    streams: set[Any] = field(default_factory=set)


class Weights:
    """A write shows in a weight's version. One through `.data` does not, so a few elements are compared too."""

    def __init__(self, plan: Plan, device: Device, frozen: bool) -> None:
        self._buffers = in_order_of_use(plan)
        self._plan, self._device, self._frozen = plan, device, frozen
        self.positions = [position for _, position in plan.weights]
        self.sets: dict[tuple[int, ...], PreparedSet] = {}  # by the sources' addresses
        self.are_sampled = bool(self.positions) and not frozen

    def find(self, inputs: Sequence[torch.Tensor]) -> PreparedSet:
        """The set for these inputs, as far as the host can tell."""
        sources = self._sources(inputs)
        found = self.sets.get(tuple(map(torch.Tensor.data_ptr, sources)))
        if found is None or (not self._frozen and found.versions != _versions(sources)):
            return self.prepare(inputs)
        return found

    def is_stale(self, found: PreparedSet, inputs: Sequence[torch.Tensor]) -> bool:
        """It waits for the current stream."""
        return _samples(self._sources(inputs)) != found.samples

    def prepare(self, inputs: Sequence[torch.Tensor]) -> PreparedSet:
        with preparing():
            sources = self._sources(inputs)
            storages, versions, samples = [x.untyped_storage() for x in sources], _versions(sources), _samples(sources)
            values, stamps = {}, {}
            for at, ((value, _), x) in enumerate(zip(self._plan.weights, sources, strict=True)):
                values[value], form = x.detach(), (eager.dtype_name(x.dtype), tuple(x.shape), x.stride())
                stamps[value] = (serial_of(storages[at]), *form, x.data_ptr(), versions[at], samples[at])
            pieces = prepare(list(self._buffers.values()), self._plan.recipes, values, stamps, self._device.place)
            if pieces:
                self._device.finish()  # other streams may read them next
            key = tuple(map(torch.Tensor.data_ptr, sources))
            alarms = [weakref.ref(storage, partial(_forget, weakref.ref(self), key)) for storage in storages]
            buffers = {number: piece.tensor for number, piece in zip(self._buffers, pieces, strict=True)}
            self.sets[key] = made = PreparedSet(pieces, buffers, versions, samples, alarms)
            return made

    def refresh(self) -> None:
        for stale in list(self.sets.values()):
            for piece in stale.pieces:
                piece.withdraw()
        self.sets.clear()

    def _sources(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [inputs[position] for position in self.positions]


def _forget(owner: "weakref.ref[Weights]", key: tuple[int, ...], _: Any) -> None:
    if (weights := owner()) is not None:
        weights.sets.pop(key, None)


def _versions(sources: Sequence[torch.Tensor]) -> list[int]:
    return [0 if x.is_inference() else torch_private.version_of(x) for x in sources]


def _samples(sources: Sequence[torch.Tensor]) -> list[bytes]:
    """Evenly spaced elements of each. All those of one dtype reach the host in one copy."""
    alike: dict[Any, dict[int, torch.Tensor]] = {}
    for at, x in enumerate(sources):
        if span := span_of(x.shape, x.stride()):
            count = min(span, _SAMPLES)
            picked = x.as_strided((count,), (max(1, (span - 1) // (_SAMPLES - 1)),))
            alike.setdefault((x.dtype, x.device), {})[at] = picked
    samples = [b""] * len(sources)
    for group in alike.values():
        data, end = bytes(torch.cat(list(group.values())).view(torch.uint8).tolist()), 0
        for at, picked in group.items():
            samples[at] = data[end : (end := end + picked.nbytes)]
    return samples
