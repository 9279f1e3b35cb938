"""From a finished recording to its graph."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard

from firesteel.capture.application import Application
from firesteel.capture.constants import find_precomputed
from firesteel.capture.examples import recipes_for
from firesteel.ir import dtypes
from firesteel.ir.calls import EagerCall, Window, map_windows
from firesteel.ir.graph import (
    Call,
    Check,
    Graph,
    GraphNode,
    Input,
    Map,
    Precomputed,
    Value,
    Write,
    copy_of,
    domain_of,
    operands_of,
    overwritten_by,
    results_of,
)
from firesteel.ir.index import axes_of
from firesteel.ops.array import Array
from firesteel.ops.builder import GraphBuilder, current
from firesteel.ops.pairs import reading_parts


@dataclass(eq=False, repr=False)
class Lowering:
    """All that is needed to build the graph. It holds no tensor."""

    builder: GraphBuilder
    applications: Sequence[Application]
    makers: Mapping[Value, Application]
    inputs: Sequence[Input]
    written: Mapping[Value, Value]  # what each written input holds in the end
    calls: Sequence[Application]
    precomputed: Sequence[Application]
    rejecting: Collection[Value]  # the checks whose failure must find no input written
    calls_reject: bool  # whether an error of PyTorch's must too
    outputs: Sequence[Window]
    graph: Graph | None = None

    def __call__(self) -> Graph:
        if self.graph is None:
            token = current.set(self.builder)
            try:
                self.graph = self._build()
            finally:
                current.reset(token)
        return self.graph

    def with_variable(self, positions: Collection[int]) -> "Lowering":
        """Nothing is prepared from the inputs at `positions`, unless that spares the calls an operator of PyTorch."""
        inputs = [replace(node, weight=False) if node.position in positions else node for node in self.inputs]
        precomputed = find_precomputed(self.applications, [node.result for node in inputs if node.weight])
        if sum(x.is_call for x in precomputed) < sum(x.is_call for x in self.precomputed):
            return self
        return replace(self, inputs=inputs, precomputed=precomputed)

    def _build(self) -> Graph:
        nodes, read = self._live_nodes()
        kept = [node.result for node in nodes if isinstance(node, Precomputed)]
        needed = recipes_for(kept, self.makers, {node.result.number for node in self.inputs})
        read.update(x.value for application in needed for x in application.operands)
        read.update(self.builder.values[window.source] for window in self.outputs)
        inputs = [node for node in self.inputs if node.result in read]
        nodes, outputs = self._protected(self._numbers_first(nodes), set(kept))
        recipes = tuple(call for application in needed for call in application.recipes())
        return Graph((*inputs, *nodes), outputs, recipes, dict(self.builder.hints))

    def _live_nodes(self) -> tuple[list[GraphNode], set[Value]]:
        """The nodes, and the values that they read."""
        values = self.builder.values
        precomputed = {value for application in self.precomputed for value in application.made()}
        calls = {application.first: application for application in self.calls}
        live = set(self.builder.required)
        for application in self.precomputed:  # eager runs their checks
            live.difference_update(values[application.first : application.last])
        live.update(self.written.values(), [values[window.source] for window in self.outputs])
        nodes: list[GraphNode] = []
        read: set[Value] = set()
        for value in reversed(values):
            if value.number in calls:
                nodes.append(_call_node(calls[value.number]))
            elif value in live and value in precomputed:
                nodes.append(Precomputed(value))
            elif value in live and value in self.builder.definitions:
                nodes.append(reading_parts(self.builder.definitions[value](), self.builder.parts, precomputed))
            else:
                continue
            operands = set(operands_of(nodes[-1]))
            live |= operands
            read |= operands
        return nodes[::-1], read

    def _rejects(self, node: GraphNode) -> bool:
        return self.calls_reject if isinstance(node, Call) else node.result in self.rejecting

    def _numbers_first(self, nodes: list[GraphNode]) -> list[GraphNode]:
        """Move the branches on single numbers to the front, so that few writes come before them.

        An optimizer branches on its count of steps between the updates of two parameters.
        """
        if not (self.written and self.rejecting):
            return nodes
        numbers = {node.result for node in self.inputs if not node.result.shape}
        read_elsewhere: set[Value] = set()
        for node in nodes:
            operands = set(operands_of(node))
            if _is_number(node) and numbers >= operands and read_elsewhere.isdisjoint(dict(overwritten_by(node))):
                numbers.update(results_of(node))
            else:
                read_elsewhere |= operands
        moved: set[Value] = set()
        lost: set[Value] = set()
        for node in reversed([node for node in nodes if _is_number(node) and node.result in numbers]):
            # A write that moves takes along whatever read the old value.
            if self._rejects(node) or node.result in moved or not lost.isdisjoint(operands_of(node)):
                moved.update([node.result], operands_of(node))
                lost.update(dict(overwritten_by(node)))
        return sorted(nodes, key=lambda node: not (_is_number(node) and node.result in moved))

    def _protected(self, nodes: list[GraphNode], kept: set[Value]) -> tuple[list[GraphNode], tuple[Window, ...]]:
        """Write to copies of precomputed values, and of inputs while a branch may still reject the call."""
        result: list[GraphNode] = []
        deferred: list[Value] = []
        last = max([at for at, node in enumerate(nodes) if self._rejects(node)], default=-1)
        for at, node in enumerate(nodes):
            for old, _ in overwritten_by(node):
                early = old in self.written and at <= last
                if early and _is_number(node) and isinstance(node, Write):
                    node = Map(node.result, node.body)
                    deferred.append(old)
                elif old in kept or early:
                    result.append(self._copy(old))
                    node = _rebased(node, old, results_of(result[-1])[0])
                    deferred += [old] * early
            result.append(node)
        moved: dict[int, int] = {}
        for source in deferred:
            result.append(self._write_back(source, self.written[source]))
            moved[self.written[source].number] = results_of(result[-1])[0].number
        for window in self.outputs:
            if window.source not in moved and self.builder.values[window.source] in kept:
                result.append(self._copy(self.builder.values[window.source]))
                moved[window.source] = results_of(result[-1])[0].number
        return result, tuple(replace(window, source=moved.get(window.source, window.source)) for window in self.outputs)

    def _value_like(self, value: Value) -> Value:
        self.builder.origin = value.origin
        return self.builder.new_value(*value.tensor_layout)

    def _copy(self, value: Value) -> GraphNode:
        twin = self._value_like(value)
        if value.dtype in dtypes.COMPUTABLE:
            return copy_of(value, twin)
        call = EagerCall("aten.clone.default", (Array.of(value).window,), (), (Array.of(twin).window,))
        return Call(call, (value,), (twin,), ())

    def _write_back(self, source: Value, contents: Value) -> GraphNode:
        twin, axes = self._value_like(source), axes_of(source.shape)
        if source.dtype in dtypes.COMPUTABLE:
            return Write(twin, source, source.shape, axes, contents.read(axes))
        windows = (Array.of(source).window, Array.of(contents).window)
        call = EagerCall("aten.copy_.default", windows, (), (None,), ((source.number, twin.number),))
        return Call(call, (source, contents), (), ((source, twin),))


def _is_number(node: GraphNode) -> TypeGuard[Map | Write | Check]:
    """Whether it computes, assigns or checks one value that has no axes."""
    if not isinstance(node, (Map, Write, Check)) or (isinstance(node, Write) and node.combiner):
        return False
    return not (domain_of(node) or node.result.shape or node.result.loop)


def _call_node(application: Application) -> Call:
    operands = tuple(dict.fromkeys(x.value for x in application.operands))
    results = tuple(x.value for x in application.results if x is not None)
    return Call(application.call(), operands, results, tuple(application.written))


def _rebased(node: GraphNode, old: Value, copy: Value) -> GraphNode:
    """`node`, writing to `copy` rather than to `old`."""
    if isinstance(node, Write):
        return replace(node, base=copy)
    assert isinstance(node, Call)

    def moved(window: Window) -> Window:
        return replace(window, source=copy.number) if window.source == old.number else window

    written = tuple((copy if before is old else before, after) for before, after in node.written)
    call = replace(
        node.call,
        args=map_windows(node.call.args, moved),
        kwargs=map_windows(node.call.kwargs, moved),
        written=tuple((before.number, after.number) for before, after in written),
    )
    return Call(call, tuple(copy if value is old else value for value in node.operands), node.results, written)
