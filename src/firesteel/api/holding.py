"""Puts what a program holds into an export's file: its state, the weights that are read in place, and the prepared."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from firesteel.driver.compilation import Source
from firesteel.errors import UnsupportedError
from firesteel.export.weights import WeightsFile
from firesteel.ir.plan import External, Plan
from firesteel.pytorch import torch_private
from firesteel.runtime.packing import span_of
from firesteel.runtime.weights import Weights


class Holdings:
    """State is any storage that some variant writes. It is stored whole and once, so that its views stay views."""

    def __init__(self, file: WeightsFile, variants: Sequence[tuple[Source, Plan]]) -> None:
        self._file = file
        self._state: dict[int, int] = {}  # the offset of each storage, by its address
        self._last: Any = None  # while prepared weights live, the next variant finds those that it shares
        for source, plan in variants:
            held = source.held()
            for x in (held[position] for position in plan.written if position in held):
                if (start := _storage_start(x)) not in self._state:
                    self._state[start] = file.add_state(_memory(start, x.untyped_storage().nbytes()))

    def store(self, source: Source, plan: Plan) -> dict[int, int]:
        """The offset of each buffer that a call does not supply, other than the arena's and the outputs."""
        held, weights = source.held(), Weights(plan)
        if any(_storage_start(held[at]) in self._state for at in weights.positions):
            raise UnsupportedError("one of its variants writes a tensor that another takes for a fixed weight")
        tensors = {
            at: held[x.position] for at, x in enumerate(plan.buffers) if type(x) is External and x.position in held
        }
        if weights.buffers:
            prepared = self._last = weights.prepare_from(*(held[at] for at in weights.positions))
            assert prepared is not None
            tensors.update(zip(weights.buffers, (piece.tensor for piece in prepared.pieces), strict=True))
        return {at: self._offset(x) for at, x in sorted(tensors.items())}

    def _offset(self, x: torch.Tensor) -> int:
        address, start = torch_private.read_address(x), _storage_start(x)
        if x.numel() and start in self._state:
            return self._state[start] + address - start
        return self._file.add(_memory(address, span_of(tuple(x.shape), x.stride()) * x.itemsize))


def _storage_start(x: torch.Tensor) -> int:
    return torch_private.read_address(x) - int(x.storage_offset()) * x.itemsize


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address) if size else b"")
