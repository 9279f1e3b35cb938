"""How to run a kernel. Each algorithm in `cpu/algorithms` and `cuda/algorithms` is a type of schedule."""

from dataclasses import fields
from typing import Any, ClassVar, NamedTuple

from firesteel.ir.cost import Hints
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Index
from firesteel.ir.kernel import Kernel, Packing
from firesteel.ir.target import Target


class Problem(NamedTuple):
    """What a schedule is chosen for. `hints` has the example's value of each symbolic size."""

    kernel: Kernel
    target: Target
    hints: Hints


@frozen
class Schedule:
    """Its fields are the choices that change a kernel's speed and never its meaning."""

    algorithm: ClassVar[str]  # its name in jobs, tuning databases and listings
    reuses_operands: ClassVar[bool] = False  # whether a result may take the place of what is read only at that place

    def task_count(self, kernel: Kernel) -> Index:
        """On a GPU, a task is a block."""
        raise NotImplementedError

    def uses_threads(self, kernel: Kernel) -> Index:
        """Whether a CPU's threads share the tasks: zero for the sizes at which one thread does them all."""
        return 0

    def packings(self, kernel: Kernel) -> dict[int, Packing]:
        """How it wants weights stored, by buffer."""
        return {}

    def fma_count(self, kernel: Kernel, defined: int) -> tuple[int, float]:
        """How many of the `defined` multiply-adds it really does, and their peak rate over that of a plain FMA."""
        return defined, 1.0

    def settings(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        return {x.name: getattr(self, x.name) for x in fields(self) if getattr(self, x.name) != x.default}
