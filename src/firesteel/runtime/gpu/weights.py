"""A plan's prepared buffers on a device. They are found and checked in Python, as `Op.FIND` does on a CPU."""

import ctypes
import operator
from collections.abc import Sequence
from typing import Any

import torch

from firesteel.ir.plan import Plan
from firesteel.pytorch import torch_private
from firesteel.runtime import weights
from firesteel.runtime.gpu.devices import Device
from firesteel.runtime.watches import bytes_of

_value = operator.attrgetter("value")


class GpuPreparedSet:
    def __init__(self, made: weights.PreparedSet, numbers: Sequence[int], frozen: bool) -> None:
        self.pieces, self._seen = made.pieces, made.seen
        self.buffers = {number: piece.tensor for number, piece in zip(numbers, made.pieces, strict=True)}
        self.streams: set[Any] = set()
        self._impls = [seen.impl for seen in made.seen]
        words = [pair for seen in made.seen for pair in (seen.place if frozen else seen.place + seen.contents)]
        self._words, self._values = [ctypes.c_int64.from_address(at) for at, _ in words], [value for _, value in words]
        watched = [] if frozen else made.seen
        self._checks = list({check[:-1]: check for seen in watched for check in seen.checks}.values())
        self._shadows = [(at, seen.shadow) for at, seen in enumerate(watched) if seen.shadow is not None]

    def is_for(self, impls: list[int]) -> bool:
        """Whether these are its weights, and no version has moved and no wire has tripped."""
        return impls == self._impls and all(map(operator.eq, map(_value, self._words), self._values))

    def passes_checks(self, sources: Sequence[torch.Tensor]) -> bool:
        """If a weight on the device is exposed, this waits for the current stream."""
        if not all(check.passes() for check in self._checks):
            return False
        changes = [(bytes_of(sources[at], len(old)) != old).any() for at, old in self._shadows if not old.is_cpu]
        return not (changes and torch.stack(changes).any())


class GpuWeights:
    def __init__(self, plan: Plan, device: Device, frozen: bool) -> None:
        self._shared = weights.Weights(plan, device.place)
        self._device, self._frozen = device, frozen
        self.positions = self._shared.positions

    @property
    def sets(self) -> list[GpuPreparedSet]:
        return [made.on_device for made in self._shared.sets[:] if made.on_device]

    def find(self, inputs: Sequence[torch.Tensor], capturing: bool) -> GpuPreparedSet:
        """Nothing may wait for the device while a CUDA graph is `capturing`."""
        sources = [inputs[position] for position in self.positions]
        impls = list(map(torch_private.impl_address, sources))
        for prepared in self.sets:
            if prepared.is_for(impls) and (capturing or prepared.passes_checks(sources)):
                return prepared
        return self.prepare(inputs)

    def are_prepared(self, inputs: Sequence[torch.Tensor]) -> bool:
        impls = [torch_private.impl_address(inputs[position]) for position in self.positions]
        return any(prepared.is_for(impls) for prepared in self.sets)

    def prepare(self, inputs: Sequence[torch.Tensor]) -> GpuPreparedSet:
        with weights.preparing():
            earlier = self.sets
            made = self._shared.prepare_from(*(inputs[position] for position in self.positions))
            assert made is not None  # only a calibrated program refuses weights
            prepared = GpuPreparedSet(made, list(self._shared.buffers), self._frozen)
            if prepared.pieces and not any(prepared.pieces is old.pieces for old in earlier):
                self._device.finish()  # other streams may read them next
            made.on_device = prepared
            return prepared

    def refresh(self) -> None:
        self._shared.refresh()
