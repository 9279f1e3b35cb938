"""How a compile uses the tuning database: whatever is wrong with it costs speed and one warning, never the call."""

import warnings

from firesteel.backends import backend_of
from firesteel.ir.schedule import Problem, Schedule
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

    def __call__(self, problem: Problem) -> Schedule:
        kernel, target, _ = problem
        try:
            if self.revision and self._database and (schedule := self._database.chosen(kernel, target)):
                self.used += 1
                return schedule
        except DatabaseError as error:
            self.abandon(str(error))
        return backend_of(target).default(problem)

    def adjusted(self, program: str, target: Target) -> Target:
        try:
            return self._database.with_chosen_bands(program, target) if self.revision and self._database else target
        except DatabaseError as error:
            self.abandon(str(error))
            return target

    def abandon(self, reason: str) -> None:
        if self._database:
            warnings.warn(f"firesteel is using its default schedules. {reason}", RuntimeWarning, stacklevel=2)
        self._database = None
