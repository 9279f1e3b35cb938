"""What an algorithm for a CPU provides: its default, its tasks and scratch memory, its search space, and its code."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from firesteel.cpu.point import Point
from firesteel.ir.cost import Hints, points
from firesteel.ir.dtypes import BYTES, DType
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Formula, Index, product, symbols_in
from firesteel.ir.kernel import Kernel
from firesteel.ir.schedule import Problem, Schedule
from firesteel.ir.target import Target

Choices = dict[str, Sequence[Any]]
Blocks = Mapping[Any, tuple[DType, int]]

WORTH_THREADS = 16_000  # vector instructions
BLOCK_BYTES = 192 << 10  # the most that a default gives any one block of scratch memory
SCRATCH_BYTES = 832 << 10  # the most that a search gives all of a kernel's blocks
BOTH = (False, True)


@frozen
class CpuSchedule(Schedule):
    anchor: ClassVar[str | None] = None  # the kind of anchor that it needs
    tile_fields: ClassVar[tuple[str, ...]] = ()  # those that only make sense together
    reuses_operands: ClassVar[bool] = True

    lanes: int = 1
    parallel: bool = False
    fewest_points: int = 0  # of a parallel kernel's axes: a call with fewer does all the tasks on one thread

    @classmethod
    def default(cls, problem: Problem) -> Self | None:
        """The best guess from a model of the machine, or None if another algorithm should have the kernel."""
        raise NotImplementedError

    def task_grid(self, kernel: Kernel) -> tuple[Index, ...]:
        """The extents of the loops that are spread over tasks."""
        raise NotImplementedError

    def blocks(self, kernel: Kernel) -> Blocks:
        """The dtype and the length of each block of a thread's scratch memory. `emit` gets a buffer for each."""
        return {}

    def emit(self, point: Point, kernel: Kernel, scratch: Mapping[Any, int]) -> None:
        raise NotImplementedError

    def suits(self, kernel: Kernel, target: Target) -> bool:
        """What a recorded schedule must meet, beyond having the right anchor and fields in range."""
        return True

    # Searching

    @classmethod
    def seeds(cls, problem: Problem) -> Sequence[Self]:
        """Where a search starts."""
        return [default] if (default := cls.default(problem)) else []

    def choices(self, problem: Problem) -> Choices:
        """The values that a search tries for each field."""
        return {}

    def changed(self, problem: Problem, **fields: Any) -> Self:
        """With those fields set, and others adjusted to follow them."""
        return replace(self, **fields)

    def repaired(self, problem: Problem) -> Self | None:
        """The nearest schedule within the emitter's limits, if any. Those that give the same code become equal."""
        return self

    def features(self, problem: Problem) -> dict[str, float]:
        """What may help a cost model, beyond the fields."""
        return {}

    # What follows from the above

    def task_count(self, kernel: Kernel) -> Index:
        return product(self.task_grid(kernel))

    def uses_threads(self, kernel: Kernel) -> Index:
        if self.parallel and self.fewest_points:
            return product(axis.extent for axis in kernel.axes) // self.fewest_points
        return self.parallel

    def scratch_bytes(self, kernel: Kernel) -> int:
        return sum(BYTES[dtype] * length for dtype, length in self.blocks(kernel).values())

    def thread_choices(self, problem: Problem) -> Sequence[bool]:
        """A size that is small in the example may grow, and then needs its threads."""
        return BOTH if problem.target.threads > 1 and not (problem.kernel.symbols and self.parallel) else ()


def may_grow(kernel: Kernel) -> bool:
    """Whether a later call may be large enough for threads, even if the example is not."""
    return any(isinstance(axis.extent, Formula) for axis in kernel.axes)


def grown(kernel: Kernel, hints: Hints, fewest_points: int) -> Hints:
    """`hints` scaled up until the kernel is just worth threads, so that its tasks are cut for those sizes."""
    for _ in range(fewest_points.bit_length()):
        if points(kernel.axes, hints) < fewest_points:
            hints = {**hints} | {symbol: 2 * hints[symbol] for symbol in symbols_in(kernel.axes)}
    return hints
