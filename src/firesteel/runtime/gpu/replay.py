"""A static plan as one CUDA graph."""

import threading
from array import array
from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakKeyDictionary

import torch

from firesteel.errors import first_line
from firesteel.ir.plan import Owned, Plan
from firesteel.pytorch.torch_private import read_address
from firesteel.runtime.gpu.devices import Gpu
from firesteel.runtime.gpu.execution import STATUS, Execution, Tensors
from firesteel.runtime.gpu.graphs import CudaGraph
from firesteel.runtime.gpu.staging import Staging
from firesteel.runtime.matching import Match
from firesteel.runtime.packing import span_of
from firesteel.runtime.sizes import Sizes
from firesteel.runtime.snapshots import Snapshot

_GRAPHS_KEPT = 32  # Dynamo calls one variant with the weights of each of a model's equal layers
_CAPTURES_ALLOWED = 128  # beyond this, the addresses change too often for a graph to pay


Key = tuple[Any, ...]  # the addresses that a graph holds


class Replays:
    """A graph holds addresses. Arguments are copied to fixed ones, and each set of weights has a graph of its own.

    The graphs share their memory, which is safe since outputs are copied out in the turn that computes them.
    """

    def __init__(
        self,
        plan: Plan,
        execution: Execution,
        staging: Staging,
        arguments: Collection[int],
        gpu: Gpu,
        note: Callable[[str], None],
    ) -> None:
        self._execution, self._staging, self._gpu, self._note = execution, staging, gpu, note
        self._arguments = {first for first in staging.used if first in arguments}
        self._outputs = {x.source for x in plan.outputs if isinstance(plan.buffers[x.source], Owned)} | {STATUS}
        self._copies: dict[int, torch.Tensor] = {}
        self._streams: set[Any] = set()
        self._graphs: dict[Key, CudaGraph[Tensors]] = {}
        self._placements: WeakKeyDictionary[Snapshot, tuple[set[int], bytes]] = WeakKeyDictionary()
        self._captures = 0
        self._thread = threading.local()

    def run(self, match: Match, prepared: Tensors) -> Tensors | None:
        """The owned outputs, or None if this call is to launch its kernels itself."""
        staging, gpu, inputs = self._staging, self._gpu, match.inputs
        assert match.weights is not None
        if (known := self._placements.get(match.weights)) is None:
            copied = self._arguments | staging.unusable(inputs)
            addresses = array("q", [0 if first in copied else read_address(inputs[first]) for first in staging.used])
            known = self._placements[match.weights] = copied, addresses.tobytes()
        copied, key = known[0], (known[1], *map(torch.Tensor.data_ptr, prepared.values()))
        if key not in self._graphs and not self._is_due(key):
            return None
        with gpu.turn() as stream:
            if missing := copied - self._copies.keys():
                with torch.inference_mode(False):
                    self._copies |= staging.copies(inputs, missing)
                self._streams.clear()
            gpu.lend(list(self._copies.values()), self._streams)
            copies = {first: self._copies[first] for first in copied}
            captured = self._graphs.get(key) or self._capture(key, staging.buffers(inputs, copies) | prepared)
            if captured is None:
                return None
            for first, copy in copies.items():
                copy.copy_(staging.span(inputs, first))
            captured.launch(stream)
            staging.copy_back(inputs, copies)
            return {number: _copy_of(x) for number, x in captured.result.items()}

    def _is_due(self, key: Key) -> bool:
        """Whether this thread has already run `key` directly."""
        seen: set[Key] = vars(self._thread).setdefault("seen", set())
        if key in seen:
            return self._captures < _CAPTURES_ALLOWED
        if len(seen) >= _GRAPHS_KEPT:
            seen.clear()
        seen.add(key)
        return False

    def _capture(self, key: Key, given: Tensors) -> CudaGraph[Tensors] | None:
        def work() -> Tensors:
            tensors = self._execution.run(given, Sizes())
            return {number: tensors[number] for number in self._outputs & tensors.keys()}

        self._captures += 1
        beside = next(iter(self._graphs.values()), None)
        try:
            with torch.inference_mode(False), torch.no_grad():
                made = CudaGraph(self._gpu.place, work, self._execution.uses_libraries, beside)
        except Exception as error:
            self._captures = _CAPTURES_ALLOWED
            self._note(f"Kernels are launched one by one, as capturing a CUDA graph raised {first_line(error)}")
            return None
        if len(self._graphs) >= _GRAPHS_KEPT:
            del self._graphs[next(iter(self._graphs))]
        self._graphs[key] = made
        return made


def _copy_of(x: torch.Tensor) -> torch.Tensor:
    copy, row = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device), span_of(x.shape, x.stride())
    copy.as_strided((row,), (1,)).copy_(x.as_strided((row,), (1,)))
    return copy
