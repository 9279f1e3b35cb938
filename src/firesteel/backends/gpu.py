"""An NVIDIA GPU: Triton builds the kernels, and the CUDA driver or Triton's interpreter runs them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from firesteel import build
from firesteel.backends.protocol import Binding, Choose, Watch
from firesteel.ir.image import Image, Job
from firesteel.ir.kernel import Kernel
from firesteel.ir.plan import Launch, Plan
from firesteel.ir.schedule import Problem, Schedule
from firesteel.ir.target import Target

if TYPE_CHECKING:
    from firesteel.ir.graph import Graph
    from firesteel.runtime.gpu.variant import GpuVariant

_SIZES = ("rows", "lanes", "depth_block", "warps")  # powers of two, which depend on the example's sizes


class GpuBackend:
    replans = False

    def __init__(self, target: Target) -> None:
        self.target = target

    @staticmethod
    def algorithms() -> Sequence[type[Schedule]]:
        from firesteel.cuda.algorithms import ALGORITHMS

        return ALGORITHMS

    def default(self, problem: Problem) -> Schedule:
        return next(self.candidates(problem))

    def candidates(self, problem: Problem) -> Iterator[Schedule]:
        from firesteel.cuda.candidates import candidates

        return candidates(problem)

    def accepts(self, kernel: Kernel, schedule: Schedule) -> bool:
        """It must be one of the candidates, but for its sizes."""
        from firesteel.ir.lanes import TYPICAL_SIZE

        sizes = {name: getattr(schedule, name) for name in (*_SIZES, "stages") if hasattr(schedule, name)}
        if any(size < 1 or (name in _SIZES and size & size - 1) for name, size in sizes.items()):
            return False
        problem = Problem(kernel, self.target, dict.fromkeys(kernel.symbols, TYPICAL_SIZE))
        return any(type(x) is type(schedule) and replace(x, **sizes) == schedule for x in self.candidates(problem))

    def plan(self, graph: "Graph", choose: Choose | None = None, watch: Watch = lambda *_: None) -> Plan:
        from firesteel.ir.tiling import uses_tf32
        from firesteel.passes import gpu
        from firesteel.passes.optimize import optimize

        watch("precision", graph := gpu.stage_filters(gpu.choose_precisions(graph, self.target)))
        plan = optimize(graph, self.target, choose or self.default, watch, whole_rows=True, adapt=gpu.adapted)
        return replace(plan, uses_tf32=any(uses_tf32(kernel) for kernel, _ in plan.kernels))

    def runtime_jobs(self) -> list[Job]:
        return []

    def build(self, job: Job) -> Image:
        from firesteel.build.cubins import build_image

        return build_image(job)

    def listing(self, job: Job) -> str:
        from firesteel.ir.cubin import Cubin

        cubin = Cubin.of(build.build([job], ["the kernel"])[0])
        return (f"# first, PyTorch runs {cubin.library.operator}\n" if cubin.library else "") + cubin.source

    def prepare(self, plan: Plan, inputs: Sequence[Any]) -> None:
        return None

    def load(self, plan: Plan, images: Sequence[Image], binding: Binding, weights: Any = None) -> "GpuVariant":
        from firesteel.ir.cubin import Cubin
        from firesteel.runtime.gpu.settings import Surroundings
        from firesteel.runtime.gpu.variant import GpuVariant

        cubins, modes = [Cubin.of(image) for image in images], None if binding.trusted else binding.modes
        variant = GpuVariant(
            plan, binding.signature, cubins, binding.inputs,
            Surroundings(modes, self.target, binding.device, binding.settings),
            gradients=binding.gradients, freeze=binding.freeze, note=binding.note,
        )  # fmt: skip
        for step in plan.steps:
            if isinstance(step, Launch) and (call := cubins[step.kernel].library):
                binding.library_calls[call.operator + f" ({step.origin})" * bool(step.origin)] = None
        return variant
