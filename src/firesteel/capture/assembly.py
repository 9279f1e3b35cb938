"""A recorder with a program's inputs, which builds the `Capture` once the outputs are known."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from firesteel.capture.application import Application
from firesteel.capture.constants import find_precomputed
from firesteel.capture.delegated import is_delegated
from firesteel.capture.handles import Handle
from firesteel.capture.inputs import joint_memory
from firesteel.capture.lowering import Lowering
from firesteel.capture.record import Record
from firesteel.capture.recorder import Recorder
from firesteel.capture.result import Capture, Fallback
from firesteel.errors import UnsupportedError
from firesteel.ir.calls import Window
from firesteel.ir.graph import Input, Value
from firesteel.ir.index import offset_of
from firesteel.ir.signature import InputSpec, Signature
from firesteel.ops import builder
from firesteel.ops.array import Array
from firesteel.pytorch import torch_private
from firesteel.pytorch.eager import dtype_name


class Assembly:
    """A context, within which the recorder's builder is the current one."""

    def __init__(self) -> None:
        self.recorder = Recorder()
        self.specs: list[InputSpec] = []
        self.tensors: list[torch.Tensor] = []
        self.handles: list[Handle] = []
        self._versions: list[int] = []

    def __enter__(self) -> "Assembly":
        self._token = builder.current.set(self.recorder.builder)
        return self

    def __exit__(self, *_: object) -> None:
        builder.current.reset(self._token)
        self.recorder.close()
        self.tensors = []

    def add_input(self, spec: InputSpec, tensor: torch.Tensor, span: torch.Tensor | None = None) -> Handle:
        """Add the next input. The first of an overlapping group is given the `span` of the whole group."""
        graph, position = self.recorder.builder, len(self.specs)
        graph.origin = f"input {position}"
        cell = None
        if spec.anchor is None:
            view, example = Array.of(graph.new_value(spec.dtype, spec.shape, spec.strides)), tensor
        else:
            if span is None:
                cell = self.handles[spec.anchor[0]].cell
                assert cell.source is not None
                row, example = cell.source, self.recorder.flow.examples.known[cell.source.number]
            else:
                row, example = graph.new_value(spec.dtype, tuple(span.shape)), span
            skip = spec.anchor[1] // tensor.itemsize
            view = Array.of(row).viewed(spec.shape, spec.strides, lambda at: [offset_of(at, spec.strides, skip)], skip)
        self.specs.append(spec)
        self.tensors.append(tensor)
        self._versions += torch_private.versions_of([tensor])
        self.handles.append(self.recorder.add_input(position, view, cell, example, spec.weight))
        return self.handles[-1]

    def add_overlapping(self, specs: Sequence[InputSpec], tensors: Sequence[torch.Tensor]) -> list[Handle]:
        """Inputs that overlap in memory, the lowest first."""
        first = len(self.specs)
        with torch_private.plain_eager():
            span = joint_memory(tensors)
        return [
            self.add_input(replace(spec, anchor=(first, x.data_ptr() - span.data_ptr())), x, None if at else span)
            for at, (spec, x) in enumerate(zip(specs, tensors, strict=True))
        ]

    def pin_to_storage_start(self, view: Handle) -> None:
        """The input that `view` looks into must begin where its storage does, at every call."""
        at = next(at for at, handle in enumerate(self.handles) if handle.cell is view.cell)
        self.specs[at] = replace(self.specs[at], starts_storage=True)

    def written(self) -> set[int]:
        return {at for at, handle in enumerate(self.handles) if handle.cell.value is not handle.cell.source}

    def restore_versions(self) -> None:
        """Autograd counts a traced write as if it had happened."""
        now = torch_private.versions_of(self.tensors)
        written = [at for at, version in enumerate(self._versions) if version != now[at]]
        torch_private.set_versions([self.tensors[at] for at in written], [self._versions[at] for at in written])

    def position_of(self, handle: Handle) -> int:
        return len(self.handles) - 1 if handle is self.handles[-1] else self.handles.index(handle)

    def finish(self, outline: Signature, outputs: Sequence[Handle], strict: bool) -> Capture:
        """Build the capture. `outline` is the signature without its inputs and conditions."""
        recorder, written = self.recorder, self.written()
        specs = tuple(replace(spec, weight=False) if at in written else spec for at, spec in enumerate(self.specs))
        nodes = [
            Input(handle.cell.source, at, spec.weight)
            for at, (handle, spec) in enumerate(zip(self.handles, specs, strict=True))
            if handle.cell.source and (spec.anchor is None or spec.anchor[0] == at)
        ]
        precomputed = find_precomputed(recorder.flow.applications, [node.result for node in nodes if node.weight])
        done = {number for x in precomputed for number in range(x.first, x.last)}
        calls = [x for x in recorder.flow.applications if x.is_call and x.first not in done]
        if strict and (refused := next((x for x in calls if not is_delegated(x.operator)), None)):
            problem = f"{refused.operator.family} ({refused.place}) {self._why_no_kernel(refused)}"
            fault = recorder.faults.get(refused)
            raise UnsupportedError(f"{problem}.\nLeave strict=False to run it in PyTorch.") from fault
        positions = {handle: at for at, handle in enumerate(self.handles)}
        windows = [self._window(handle, positions.get(handle), nodes) for handle in outputs]
        ends: dict[Value, Value] = {
            x.cell.source: x.cell.value for at in written if (x := self.handles[at]).cell.source
        }
        graph = recorder.builder
        defers = outline.repeats_errors and bool(written)  # a call that fails must have written nothing
        rejecting = graph.required if defers else {graph.values[number] for number in recorder.guards}
        flow = recorder.flow
        lower = Lowering(
            graph, flow.applications, flow.makers, nodes, ends, calls, precomputed, rejecting, defers, windows
        )
        numbers = tuple(handle.number for handle in outputs)
        default_dtype = dtype_name(torch.get_default_dtype())
        record = Record(specs, tuple(recorder.steps), numbers, tuple(graph.hints.items()), default_dtype)
        signature = replace(outline, inputs=specs, conditions=tuple(graph.conditions))
        fallbacks = tuple(Fallback(x.operator.family, x.place, f"it {self._why_no_kernel(x)}") for x in calls)
        fingerprint = record.fingerprint(signature.conditions) + "+" * defers
        return Capture(
            signature, tuple(self.tensors), fingerprint, lower, fallbacks, record, device=flow.examples.device
        )

    def _window(self, handle: Handle, position: int | None, nodes: list[Input]) -> Window:
        if position is not None and (spec := self.specs[position]).anchor is not None:
            # The span stands for the contents. The tensor itself is returned from an input of its own.
            nodes.append(Input(self.recorder.builder.new_value(spec.dtype, spec.shape, spec.strides), position, False))
            return Array.of(nodes[-1].result).window
        window = handle.array().window
        return window if handle.number == handle.cell.owner else replace(window, whole=False)

    def _why_no_kernel(self, call: Application) -> str:
        if is_delegated(call.operator):
            return "is PyTorch's by design"
        fault = self.recorder.faults.get(call)
        reason = "" if fault is None else " for these arguments"
        if isinstance(fault, builder.Decline) and str(fault):
            reason += f": {fault}"
        return f"has no kernel{reason}"


def with_weights_in_place(capture: Capture) -> Capture:
    """Each call reads the weights on the program's device anew, so nothing has to watch them."""
    assert isinstance(capture.lower, Lowering)
    near = {at for at, spec in enumerate(capture.signature.inputs) if torch.device(spec.device) == capture.device}
    return replace(capture, lower=capture.lower.with_variable(near), fingerprint=capture.fingerprint + " in place")
