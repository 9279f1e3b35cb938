"""Copies of the inputs that kernels cannot use where they lie."""

from collections.abc import Iterable, Mapping, Sequence

import torch

from firesteel.ir.cubin import ALIGNMENT
from firesteel.ir.plan import External, Plan
from firesteel.ir.signature import Signature
from firesteel.pytorch.eager import byte_range
from firesteel.pytorch.torch_private import read_address

Inputs = Sequence[torch.Tensor]
Copies = Mapping[int, torch.Tensor]  # each a span, by the position of its first input


class Staging:
    """A span is all the memory of an input, gaps included, and of the inputs that are anchored to it."""

    def __init__(self, plan: Plan, signature: Signature, device: torch.device) -> None:
        self._device = device
        self._anchors = [spec.anchor or (at, 0) for at, spec in enumerate(signature.inputs)]
        self.members: dict[int, list[int]] = {}
        for at, (first, _) in enumerate(self._anchors):
            self.members.setdefault(first, []).append(at)
        self.positions = {at: x.position for at, x in enumerate(plan.buffers) if isinstance(x, External)}
        self.used = sorted({self._anchors[position][0] for position in self.positions.values()})
        self.written = sorted({self._anchors[position][0] for position in plan.written})
        self._elsewhere = {at for at in self.used if torch.device(signature.inputs[at].device) != device}

    def unusable(self, inputs: Inputs) -> set[int]:
        """The spans that are misaligned, or on the CPU."""
        return self._elsewhere | {at for at in self.used if read_address(inputs[at]) % ALIGNMENT}

    def span(self, inputs: Inputs, first: int) -> torch.Tensor:
        x = inputs[first]
        end = max(byte_range(inputs[at])[1] for at in self.members[first])
        return x.detach().as_strided(((end - read_address(x)) // x.itemsize,), (1,))

    def copies(self, inputs: Inputs, spans: Iterable[int]) -> dict[int, torch.Tensor]:
        return {first: self.span(inputs, first).to(self._device, copy=True) for first in spans}

    def view(self, inputs: Inputs, copies: Copies, position: int) -> torch.Tensor:
        """The input, or the matching view of its copy."""
        x, (first, skip) = inputs[position], self._anchors[position]
        return copies[first].as_strided(x.shape, x.stride(), skip // x.itemsize) if first in copies else x

    def buffers(self, inputs: Inputs, copies: Copies) -> dict[int, torch.Tensor]:
        return {number: self.view(inputs, copies, position) for number, position in self.positions.items()}

    def copy_back(self, inputs: Inputs, copies: Copies) -> None:
        for first in self.written:
            if first in copies:
                self.span(inputs, first).copy_(copies[first])
