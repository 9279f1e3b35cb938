"""The passes, in order."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from firesteel.ir.graph import Call, Graph, Input, constant_values, unused_numbers
from firesteel.ir.kernel import Kernel
from firesteel.ir.loop import with_turn
from firesteel.ir.node import walk
from firesteel.ir.plan import Plan
from firesteel.ir.schedule import Problem, Schedule
from firesteel.ir.target import Target
from firesteel.passes.banding import band_chains
from firesteel.passes.canonical import canonical
from firesteel.passes.fusion import fuse
from firesteel.passes.layout import choose_layouts, visible_values
from firesteel.passes.lowering import Argument, Lowered, lower
from firesteel.passes.merging import merge_kernels
from firesteel.passes.peeling import merge_uneven
from firesteel.passes.placement import place_values
from firesteel.passes.planning import Run, Scheduled, make_plan
from firesteel.passes.repacking import packing_kernel, with_packable_filter
from firesteel.passes.splitting import split_reductions
from firesteel.passes.writes import isolate_writes

Adapt = Callable[[Kernel, list[Argument]], tuple[Kernel, list[Argument]]]


def optimize(
    graph: Graph,
    target: Target,
    choose: Callable[[Problem], Schedule],
    watch: Callable[[str, Any], object],
    whole_rows: bool = False,
    adapt: Adapt = lambda kernel, arguments: (kernel, arguments),
) -> Plan:
    """`watch` gets each stage's name and result. `adapt` is the backend's last change to each kernel."""
    graph = replace(graph, hints=with_turn(graph.hints))
    watch("writes", graph := isolate_writes(graph))
    weights = constant_values(graph)
    watch("splitting", graph := split_reductions(graph, target, weights))
    visible = visible_values(graph)
    places = place_values(graph, choose_layouts(graph, visible), visible)
    watch("layout", places)
    plainest = cache(canonical)

    @cache
    def schedule_of(kernel: Kernel) -> Scheduled:
        schedule = choose(Problem(kernel, target, graph.hints))
        reusable = _reusable(kernel) if schedule.reuses_operands and not kernel.ordered else ()
        tasks, parallel = schedule.task_count(kernel), schedule.uses_threads(kernel)
        return Scheduled(kernel, schedule, tasks, parallel, schedule.packings(kernel), reusable)

    def scheduled(lowered: Lowered) -> Run:
        kernel, shifts = plainest(lowered.kernel)
        arguments = [(owner, offset + shift) for (owner, offset), shift in zip(lowered.arguments, shifts, strict=True)]
        kernel, arguments = adapt(kernel, arguments)
        if target.winograd and not (target.is_gpu or lowered.loop):
            kernel = with_packable_filter(kernel, graph.hints)
        return Run(schedule_of(kernel), arguments, lowered.failure, lowered.origin, lowered.loop)

    def with_packing(step: Lowered | Call) -> Iterator[tuple[Lowered | Call, Run | Call]]:
        """The step and its run, after those that pack what is no constant."""
        if isinstance(step, Call):
            yield step, step
            return
        run = scheduled(step)
        packings = run.scheduled.packings
        for at in [at for at in packings if run.arguments[at][0] not in weights]:
            packer = packing_kernel(run.arguments[at], packings[at], next(numbers), step.origin)
            yield packer, scheduled(packer)
            run.arguments[at], packings = packer.arguments[-1], {key: x for key, x in packings.items() if key != at}
        yield step, run._replace(scheduled=run.scheduled._replace(packings=packings))

    numbers = unused_numbers(graph)
    groups = band_chains(graph, fuse(graph, places, visible, whole_rows), places, visible, target)
    kernels = [step if isinstance(step, Call) else lower(step, places, weights) for step in groups]
    watch("fusion", kernels)
    seen = {places[value].owner for value in visible} | {node.result for node in graph.nodes if isinstance(node, Input)}
    kernels = merge_uneven(merge_kernels(kernels, seen), graph.hints)
    steps = [pair for step in kernels for pair in with_packing(step)]
    watch("merging", [step for step, _ in steps])
    work = [run for _, run in steps]
    watch("schedules", work)
    return make_plan(graph, work, places, visible)


def _reusable(kernel: Kernel) -> tuple[tuple[int, int], ...]:
    """Pairs of a stored buffer and a read-only one of its dtype that is loaded only at the element being stored."""
    nodes = walk(kernel.expressions)
    addresses = defaultdict(set)
    stored = {store.buffer for store in kernel.stores}
    for node in nodes:
        if node.op == "load" and node.args[0] not in stored:
            addresses[node.args[0]].add(node.args[1])
    return tuple(
        (store.buffer, buffer)
        for store in kernel.stores
        for buffer, loaded_at in addresses.items()
        if loaded_at == {store.address} and kernel.buffers[buffer] == store.value.dtype
    )
