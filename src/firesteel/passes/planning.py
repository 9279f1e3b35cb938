"""From kernels and calls to a plan: a buffer for each value that is stored, and the steps of one call."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from firesteel.ir import dtypes
from firesteel.ir.calls import Failure, Window, map_windows, windows_in
from firesteel.ir.graph import Call, Graph, Input, Precomputed, Value, overwritten_by, results_of
from firesteel.ir.index import Index, product
from firesteel.ir.kernel import Kernel, Packing
from firesteel.ir.loop import Loop
from firesteel.ir.plan import (
    Allocate,
    Buffer,
    External,
    Invoke,
    Launch,
    Owned,
    Plan,
    Prepared,
    Release,
    Scratch,
    Status,
    Step,
    runs_of,
)
from firesteel.ir.schedule import Schedule
from firesteel.passes.lowering import Argument
from firesteel.passes.memory import Arena
from firesteel.passes.placement import Place


class Scheduled(NamedTuple):
    """A distinct kernel, with all that follows from its schedule."""

    kernel: Kernel
    schedule: Schedule
    tasks: Index
    parallel: Index
    packings: dict[int, Packing]
    reusable: tuple[tuple[int, int], ...]  # pairs of a stored buffer and a loaded one that may be the same memory


class Run(NamedTuple):
    """One use of a kernel."""

    scheduled: Scheduled
    arguments: list[Argument]
    failure: Failure | None
    origin: str
    loop: Loop | None


def make_plan(graph: Graph, work: Sequence[Run | Call], places: dict[Value, Place], visible: set[Value]) -> Plan:
    return _Planner(graph, places, visible).plan(work)


class _Planner:
    def __init__(self, graph: Graph, places: dict[Value, Place], visible: set[Value]) -> None:
        self.graph, self.visible = graph, visible
        self.owners = {value.number: places[value].owner for node in graph.nodes for value in results_of(node)}
        self.inputs = {node.result: node for node in graph.nodes if isinstance(node, Input)}
        self.precomputed = {node.result for node in graph.nodes if isinstance(node, Precomputed)}
        self.buffers: list[Buffer] = []
        self.numbers: dict[tuple[Value | None, Packing | None], int] = {}
        self.kernels: dict[tuple[Kernel, Schedule], int] = {}
        self.steps: list[Step] = []
        self.arena = Arena(graph.hints)
        self.slots: dict[Value, int] = {}  # the arena slot of each live value

    def plan(self, work: Sequence[Run | Call]) -> Plan:
        touched = [self.owners_in(step) for step in work]
        last_use = {owner: at for at, owners in enumerate(touched) for owner in owners}
        last_use.update((self.owners[window.source], len(work)) for window in self.graph.outputs)
        loops = [None if isinstance(step, Call) else step.loop for step in work]
        for loop, positions in groupby(range(len(work)), loops.__getitem__):
            run = list(positions)
            for launch in (step for at in run if isinstance(step := work[at], Run) and loop):
                for store in launch.scheduled.kernel.stores:  # what outlives a turn must not take a turn's slot
                    if (owner := launch.arguments[store.buffer][0]) and owner.loop != loop:
                        self.buffer(owner)
            lasting: list[Value] = []  # defined before the loop, so its next iteration needs them again
            for at in run:
                step, ending = work[at], [owner for owner in touched[at] if last_use[owner] == at]
                dying = [owner for owner in ending if owner.loop == loop]
                lasting += [owner for owner in ending if owner.loop != loop]
                self.steps.append(self.invoke(step) if isinstance(step, Call) else self.launch(step, dying))
                self.release(dying)
            self.release(lasting)
        repeated = [run for turns, run in runs_of(self.steps) if turns != 1]
        assert len(repeated) == len(set(loops) - {None}), "a step has come between the launches of a loop"
        outputs = tuple(map(self.window, self.graph.outputs))
        offsets = self.arena.offsets()
        buffers = [Scratch(offsets[b.offset]) if isinstance(b, Scratch) else b for b in self.buffers]  # type: ignore[index]
        overwritten = {self.owners[old.number] for node in self.graph.nodes for old, _ in overwritten_by(node)}
        written = tuple(x.position for value, x in self.inputs.items() if value in overwritten and not x.grown)
        return Plan(
            tuple(self.kernels),
            tuple(buffers),
            tuple(self.steps),
            offsets[-1],
            outputs,
            written,
            self.graph.recipes,
            self.weights(),
        )

    def release(self, owners: Sequence[Value]) -> None:
        for owner in owners:
            if owner in self.slots:
                self.arena.release(self.slots.pop(owner))
            elif (number := self.numbers.get((owner, None))) is not None and type(self.buffers[number]) is Owned:
                self.steps.append(Release(number))

    def owners_in(self, step: Run | Call) -> list[Value]:
        if isinstance(step, Call):
            return list(dict.fromkeys(self.owners[value.number] for value in (*step.operands, *results_of(step))))
        return list(dict.fromkeys(owner for owner, _ in step.arguments if owner is not None))

    def weights(self) -> tuple[tuple[int, int], ...]:
        sources = {buffer.value for buffer in self.buffers if isinstance(buffer, Prepared)}
        for call in self.graph.recipes:
            sources.update(window.source for window in windows_in((call.args, call.kwargs)))
        return tuple((value.number, node.position) for value, node in self.inputs.items() if value.number in sources)

    def buffer(self, owner: Value | None, packing: Packing | None = None) -> int:
        """The number of a value's buffer, which is made when it is first needed."""
        if (owner, packing) in self.numbers:
            return self.numbers[owner, packing]
        buffer: Buffer
        if owner is None:
            buffer = Status()
        elif packing is not None or owner in self.precomputed:
            buffer = Prepared(owner.number, packing)
        elif owner in self.inputs:
            buffer = self.inputs[owner].grown or External(self.inputs[owner].position)
        elif owner in self.visible:
            buffer = Owned(*owner.tensor_layout)
            self.steps.append(Allocate(len(self.buffers)))
        else:
            if owner not in self.slots:
                self.slots[owner] = self.arena.take(_bytes(owner))
            buffer = Scratch(self.slots[owner])  # the slot's offset is known only at the end
        return self.add(buffer, owner, packing)

    def add(self, buffer: Buffer, owner: Value | None, packing: Packing | None = None) -> int:
        self.numbers[owner, packing] = len(self.buffers)
        self.buffers.append(buffer)
        return len(self.buffers) - 1

    def window(self, window: Window) -> Window:
        return replace(window, source=self.buffer(self.owners[window.source]))

    def invoke(self, node: Call) -> Invoke:
        call = node.call
        args, kwargs = map_windows((call.args, call.kwargs), self.window)
        for value in node.results:
            self.add(Owned(*value.tensor_layout), value)
        results = tuple(window and self.window(window) for window in call.results)
        written = tuple((self.buffer(self.owners[old]),) * 2 for old, _ in call.written)
        return Invoke(replace(call, args=args, kwargs=kwargs, results=results, written=written))  # type: ignore[arg-type]

    def launch(self, run: Run, dying: list[Value]) -> Launch:
        kernel, schedule, tasks, parallel, packings, _ = run.scheduled
        self.reuse_operand(run, dying)
        buffers: list[tuple[int, Index]] = []
        for at, (owner, offset) in enumerate(run.arguments):
            if at in packings:
                buffers.append((self.buffer(owner, replace(packings[at], offset=packings[at].offset + offset)), 0))  # type: ignore[arg-type]
            else:
                buffers.append((self.buffer(owner), offset * dtypes.BYTES[kernel.buffers[at]]))
        number = self.kernels.setdefault((kernel, schedule), len(self.kernels))
        return Launch(number, tuple(buffers), kernel.symbols, tasks, parallel, run.failure, run.origin, run.loop)

    def reuse_operand(self, run: Run, dying: list[Value]) -> None:
        """Give a result the slot of an operand that dies here, since those cache lines are loaded anyway."""
        owners = [owner for owner, _ in run.arguments]
        for stored, loaded in run.scheduled.reusable:
            (new, to), (old, start) = run.arguments[stored], run.arguments[loaded]
            if new is None or old is None or (new, None) in self.numbers or new in self.visible or new in self.inputs:
                continue
            alone = owners.count(old) == 1 and new not in self.slots
            if alone and old in dying and old in self.slots and to == start and _bytes(new) == _bytes(old):
                self.slots[new] = self.slots.pop(old)


def _bytes(value: Value) -> Index:
    return product(value.shape) * dtypes.BYTES[value.dtype]
