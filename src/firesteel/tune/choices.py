"""How a compile uses the tuning database: whatever is wrong with it costs speed and one warning, never the call."""

import warnings
from collections.abc import Mapping
from typing import Any

from firesteel.ir.kernel import Kernel, Schedule
from firesteel.ir.target import Target
from firesteel.tune.database import Database, DatabaseError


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
