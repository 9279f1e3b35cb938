"""Assignments to `data` in a trace that autograd sees. The tensor keeps its history, and takes another's memory."""

from dataclasses import replace

from torch import Tensor
from torch.autograd.graph import increment_version

from firesteel.capture.bindings import Bindings
from firesteel.capture.python.outcome import Effects
from firesteel.capture.result import Untraceable
from firesteel.capture.tracer import Traced
from firesteel.ir.graph import Value
from firesteel.ir.signature import Same
from firesteel.ops import builder
from firesteel.pytorch import torch_private


class Rebinding:
    def __init__(self, bindings: Bindings) -> None:
        self.bindings, self.tracer, self.assembly = bindings, bindings.tracer, bindings.assembly
        # By id: a tensor of the caller's, its last data, and what that held at the time.
        self._held: dict[int, tuple[Tensor, Tensor, Value]] = {}

    def assign(self, x: Tensor, data: Tensor) -> None:
        with torch_private.below_autograd():
            data = data.detach()
        with torch_private.no_torch_dispatch():
            old, new = self.tracer.handle(x), self.tracer.handle(data)
        if (old.view.dtype, old.cell.device) != (new.view.dtype, new.cell.device):
            raise Untraceable("the program assigns to `data` a tensor of another dtype or device")
        if not builder.same_shape((*old.view.shape, *old.view.strides), (*new.view.shape, *new.view.strides)):
            raise Untraceable("the program assigns to `data` a tensor with other sizes or strides")
        self.tracer.customised = "an assignment to `data`"
        if type(x) is Traced and self.bindings.original(x) is None:
            x.handle = new
            return
        entry = self.bindings.heap.entries.get(id(x))
        if entry is None or type(entry.source) is not Same:
            raise Untraceable("the program assigns to the `data` of an argument, or of a tensor that keeps changing")
        if id(x) not in self._held:  # nothing is prepared from it, since each call finds other memory
            at = self.assembly.position_of(old)
            self.assembly.specs[at] = replace(self.assembly.specs[at], weight=False)
        self._held[id(x)], self.tracer.held[id(x)] = (x, data, new.cell.value), new
        self.tracer.adopted.add(new.cell)

    def hand_back(self, outcome: Effects, results: list[Tensor]) -> None:
        if not self._held.keys().isdisjoint(map(id, results)):
            raise Untraceable("the program returns a tensor whose `data` it has assigned to")
        for x, data, first in self._held.values():
            outcome.assign(x, "data", data)
            if self.tracer.is_written(data, first):
                outcome.call(increment_version, x)
            outcome.writes = True
