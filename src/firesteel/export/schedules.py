"""Where an export's default schedules differ from a compiled program's."""

from firesteel.cpu.algorithms.matmul import Matmul
from firesteel.cpu.schedule import CpuSchedule
from firesteel.ir.schedule import Problem, Schedule


def with_weight_packed(problem: Problem, default: Schedule) -> Schedule:
    """A compiled program reads a small weight in place, so that no call has to check it. A library's never change."""
    kernel = problem.kernel
    is_product = kernel.anchor is not None and kernel.anchor.op == Matmul.anchor and not kernel.ordered
    if is_product and isinstance(default, CpuSchedule) and default.anchor is None:
        tiled = Matmul.default(problem, largest_unpacked=0)
        return tiled if tiled and tiled.packed else default
    return default
