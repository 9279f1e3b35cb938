"""How a compile uses the tuning database: whatever is wrong with it costs speed and one warning, never the call."""

import warnings
from collections.abc import Mapping
from typing import Any

from firesteel.ir.kernel import Kernel, Schedule
from firesteel.ir.target import Target
from firesteel.tune.database import Database, DatabaseError

_ANCHOR_OF = {"matmul": "dot", "winograd": "dot", "attention": "attention", "scan": "scan", "sort": "sort"}
_ANY_KERNEL = ("loops", "window", "transposing")


class Choices:
    """Picks the schedules of one compile."""

    def __init__(self) -> None:
        self.used = 0
        self._database: Database | None = Database()
        self.revision = ""
        try:
            self.revision = self._database.revision()
        except DatabaseError as error:
            self.abandon(str(error))

    def __call__(self, kernel: Kernel, target: Target, hints: Mapping[Any, int]) -> Schedule:
        from firesteel.passes.schedules import default_schedule

        try:
            if self.revision and self._database and (schedule := self._database.chosen(kernel, target)):
                self.used += 1
                return schedule
        except DatabaseError as error:
            self.abandon(str(error))
        return default_schedule(kernel, target, hints)

    def abandon(self, reason: str) -> None:
        if self._database:
            warnings.warn(f"firesteel is using its default schedules. {reason}", RuntimeWarning, stacklevel=2)
        self._database = None


def is_usable(kernel: Kernel, target: Target, schedule: Schedule) -> bool:
    """Whether a schedule that another release may have recorded means something to this one."""
    from firesteel.ir.tiling import packings_for, task_count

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
