"""A CPU: LLVM builds the kernels, and the native entry point runs them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from firesteel.backends.protocol import Binding, Choose, Watch
from firesteel.ir.image import Image, Job
from firesteel.ir.kernel import Kernel
from firesteel.ir.plan import Plan
from firesteel.ir.schedule import Problem, Schedule
from firesteel.ir.target import AMX, TARGETS, Target

if TYPE_CHECKING:
    from firesteel.cpu.schedule import CpuSchedule
    from firesteel.ir.graph import Graph
    from firesteel.runtime.variant import Variant
    from firesteel.runtime.weights import Weights


class CpuBackend:
    replans = True

    def __init__(self, target: Target) -> None:
        self.target = target

    @staticmethod
    def algorithms() -> Sequence[type["CpuSchedule"]]:
        from firesteel.cpu import algorithms

        return algorithms.ALGORITHMS

    def _algorithms_for(self, kernel: Kernel) -> list[type["CpuSchedule"]]:
        anchor = None if kernel.anchor is None or kernel.ordered else kernel.anchor.op
        return [kind for kind in self.algorithms() if kind.anchor in (None, anchor)]

    def default(self, problem: Problem) -> "CpuSchedule":
        return next(filter(None, (kind.default(problem) for kind in self._algorithms_for(problem.kernel))))

    def candidates(self, problem: Problem) -> Iterator[Schedule]:
        """Plain loops are left out where an algorithm tiles the anchor: they would be too slow to be worth timing."""
        default = self.default(problem)
        kinds = [kind for kind in self._algorithms_for(problem.kernel) if kind.anchor == default.anchor]
        if default.algorithm == "quantized":  # so would a float product that decodes each weight
            kinds = [type(default)]
        return (x for kind in kinds for x in kind.seeds(problem))

    def accepts(self, kernel: Kernel, schedule: Any) -> bool:
        if type(schedule) not in self._algorithms_for(kernel):
            return False
        try:
            schedule.task_count(kernel), schedule.packings(kernel)
        except (AssertionError, LookupError, ValueError):
            return False
        return bool(schedule.suits(kernel, self.target))

    def plan(self, graph: "Graph", choose: Choose | None = None, watch: Watch = lambda *_: None) -> Plan:
        from firesteel.passes.byte_weights import keep_bytes
        from firesteel.passes.optimize import optimize
        from firesteel.passes.paired_codes import marked, pair_codes

        graph = keep_bytes(graph)
        if self.target.has(AMX.feature) and _widens_bfloat16(graph):
            from firesteel.passes.gpu import choose_precisions

            graph = choose_precisions(graph, self.target)
        graph, paired = pair_codes(graph) if self.target.wants_paired_codes else (graph, set())
        plan = optimize(graph, self.target, choose or self.default, watch, adapt=partial(marked, paired))
        return replace(
            plan, uses_amx=any(schedule.algorithm in ("amx", "quantized_amx") for _, schedule in plan.kernels)
        )

    def runtime_jobs(self) -> list[Job]:
        """The entry point gains nothing from wide vectors, so all CPUs of an architecture share one."""
        alike = (x for x in TARGETS.values() if x.triple == self.target.triple)
        return [Job(min(alike, key=lambda x: x.vector_bytes))]

    def build(self, job: Job) -> Image:
        from firesteel.build.codegen import build_image

        if job.exported:
            from firesteel.export.objects import build_object

            return build_object(job)
        return build_image(job)

    def listing(self, job: Job) -> str:
        from firesteel.build.codegen import assembly

        return assembly(job)

    def prepare(self, plan: Plan, inputs: Sequence[Any]) -> "Weights":
        from firesteel.runtime.weights import Weights

        (weights := Weights(plan)).prepare(inputs)
        return weights

    def load(self, plan: Plan, images: Sequence[Image], binding: Binding, weights: Any = None) -> "Variant":
        from firesteel.runtime.variant import Variant

        entry, *kernels = images
        return Variant(
            plan, binding.signature, kernels, entry, binding.inputs, gradients=binding.gradients,
            trusted=binding.trusted, freeze=binding.freeze, weights=weights, modes=binding.modes,
        )  # fmt: skip


def _widens_bfloat16(graph: "Graph") -> bool:
    """Whether it stores a float32 copy, as of a padded RGB image, that tiles could not read."""
    from firesteel.ir.dtypes import BF16
    from firesteel.ir.graph import Map
    from firesteel.ir.tiling import before_widening

    return any(isinstance(x, Map) and x.stored and before_widening(x.body, BF16) is not None for x in graph.nodes)
