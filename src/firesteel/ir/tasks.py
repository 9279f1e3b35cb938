"""How many tasks a scheduled kernel has, and whether threads share them."""

from firesteel.ir.grid import block_count
from firesteel.ir.index import Index, product
from firesteel.ir.kernel import GPU_ALGORITHMS, Kernel, Schedule
from firesteel.ir.tiling import task_grid


def uses_threads(kernel: Kernel, schedule: Schedule) -> Index:
    """Whether threads share the tasks: zero for the sizes at which one thread does them all."""
    if schedule.parallel and schedule.fewest_points:
        return product(axis.extent for axis in kernel.axes) // schedule.fewest_points
    return schedule.parallel


def task_count(kernel: Kernel, schedule: Schedule) -> Index:
    """On a GPU, a task is a block."""
    if schedule.algorithm in GPU_ALGORITHMS:
        return block_count(kernel, schedule)
    return product(task_grid(kernel, schedule))
