"""What the pipeline, the workers and the tuner ask of a kind of device."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from firesteel.ir.image import Image, Job
from firesteel.ir.kernel import Kernel
from firesteel.ir.plan import Plan
from firesteel.ir.schedule import Problem, Schedule

if TYPE_CHECKING:
    import torch

    from firesteel.ir.graph import Graph
    from firesteel.ir.signature import Modes, Signature
    from firesteel.runtime.variant import GradientRecorder

Choose = Callable[[Problem], Schedule]
Watch = Callable[[str, Any], object]  # called with each stage's name and result


class Binding(NamedTuple):
    """What ties a plan to the calls of one program."""

    signature: "Signature"
    inputs: Sequence["torch.Tensor"]
    modes: "Modes"
    freeze: bool
    note: Callable[[str], None]  # for the report
    library_calls: dict[str, None]  # likewise
    gradients: "GradientRecorder | None" = None
    trusted: bool = False  # Dynamo guards the calls
    device: Any = None
    settings: tuple[Any, ...] = ()  # the tracing thread's, for a GPU


class Backend(Protocol):
    replans: bool  # whether calls with very different sizes should get another plan

    def default(self, problem: Problem) -> Schedule: ...

    def candidates(self, problem: Problem) -> Iterable[Schedule]:
        """The schedules that tuning starts from."""

    def accepts(self, kernel: Kernel, schedule: Schedule) -> bool:
        """Whether a schedule that another release may have recorded means something to this one."""

    def plan(self, graph: "Graph", choose: Choose | None = None, watch: Watch = ...) -> Plan: ...

    def runtime_jobs(self) -> list[Job]:
        """The code that every program needs beside its kernels."""

    def build(self, job: Job) -> Image:
        """This loads a compiler, so it belongs in a worker."""

    def listing(self, job: Job) -> str:
        """The kernel's code, for people to read."""

    def prepare(self, plan: Plan, inputs: Sequence["torch.Tensor"]) -> Any:
        """The prepared weights for `load`, or None if they cannot be made before the code."""

    def load(self, plan: Plan, images: Sequence[Image], binding: Binding, weights: Any = None) -> Any:
        """A variant. `images` are those of the runtime's jobs, then the kernels'."""
