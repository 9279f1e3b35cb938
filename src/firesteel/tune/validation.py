"""Checking a schedule that was read from a database."""

from firesteel.ir.kernel import Kernel, Schedule
from firesteel.ir.target import Target

_ANCHOR_OF = {"matmul": "dot", "winograd": "dot", "attention": "attention", "scan": "scan", "sort": "sort"}
_ANY_KERNEL = ("loops", "window", "transposing")


def is_usable(kernel: Kernel, target: Target, schedule: Schedule) -> bool:
    """Whether a schedule that another release may have recorded means something to this one."""
    from firesteel.ir.tasks import task_count
    from firesteel.ir.tiling import packings_for

    plain = Schedule()
    if any(type(getattr(schedule, name)) is not type(getattr(plain, name)) for name in plain.__dataclass_fields__):
        return False
    if target.is_gpu:
        from firesteel.passes.schedules.gpu import is_gpu_schedule

        return is_gpu_schedule(kernel, schedule, target)
    anchor = None if kernel.anchor is None else kernel.anchor.op
    if schedule.algorithm not in _ANY_KERNEL and _ANCHOR_OF.get(schedule.algorithm, "") != anchor:
        return False
    if (schedule.algorithm == "winograd" or schedule.winograd) and not target.winograd:
        return False
    counts = schedule.lanes, schedule.rows, schedule.vectors, schedule.row_block, schedule.column_block
    if min(*counts, schedule.unroll) < 1 or min(schedule.depth_block, schedule.task_axes) < 0:
        return False
    if not -1 <= schedule.vector_axis < len(kernel.axes) or (schedule.paired and "bf16" not in target.features):
        return False
    try:
        task_count(kernel, schedule), packings_for(kernel, schedule)
    except (AssertionError, LookupError):
        return False
    return True
