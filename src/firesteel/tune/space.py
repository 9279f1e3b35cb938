"""The schedules that a kernel may have, and the ways from one to another. Each algorithm lists its own choices."""

from dataclasses import replace
from random import Random
from typing import Any

from firesteel.backends import backend_of
from firesteel.cpu.schedule import SCRATCH_BYTES, Choices, CpuSchedule
from firesteel.ir.cost import guess
from firesteel.ir.schedule import Problem, Schedule


class Space:
    """Its moves may break an emitter's limits, so `repaired` sees each schedule before it is built.

    A GPU's schedules have no fields to search: `listed` is all that there is.
    """

    def __init__(self, problem: Problem, default: Any) -> None:
        self.problem, self.default, (self.kernel, self.target, self.hints) = problem, default, problem
        self.is_searched = isinstance(default, CpuSchedule)
        self.listed: list[Any] = [x for x in dict.fromkeys(backend_of(self.target).candidates(problem)) if x != default]

    def choices(self, schedule: Schedule) -> Choices:
        """The fields that may change, with their values."""
        choices = schedule.choices(self.problem) if isinstance(schedule, CpuSchedule) else {}
        return {name: values for name, values in choices.items() if len(values) > 1}

    def repaired(self, schedule: CpuSchedule) -> CpuSchedule | None:
        new = schedule.repaired(self.problem)
        if new is None or new.scratch_bytes(self.kernel) > SCRATCH_BYTES:
            return None
        is_idle = new.parallel and not self.kernel.symbols and guess(new.task_count(self.kernel), self.hints) == 1
        return None if is_idle else new

    def sample(self, random: Random) -> CpuSchedule:
        schedule: CpuSchedule = random.choice([self.default, *self.listed])
        picks = {name: random.choice(values) for name, values in self.choices(schedule).items()}
        tile = {name: picks.pop(name) for name in schedule.tile_fields if name in picks}
        return replace(schedule, **picks).changed(self.problem, **tile)

    def neighbours(self, schedule: CpuSchedule) -> list[list[CpuSchedule]]:
        """The other algorithms, and for each field the schedules that differ in it, nearest first."""
        by_field = [[x for x in (self.default, *self.listed) if type(x) is not type(schedule)]]
        for name, values in self.choices(schedule).items():
            now = getattr(schedule, name)
            others = sorted((value for value in values if value != now), key=lambda value: _distance(value, now))
            by_field.append([schedule.changed(self.problem, **{name: value}) for value in others])
        return by_field

    def mutated(self, schedule: CpuSchedule, random: Random) -> CpuSchedule:
        for _ in range(random.choice((1, 1, 2, 3))):
            if choices := list(self.choices(schedule).items()):
                name, values = random.choice(choices)
                schedule = schedule.changed(self.problem, **{name: random.choice(values)})
        return schedule

    def crossed(self, a: CpuSchedule, b: CpuSchedule, random: Random) -> CpuSchedule:
        """The register tile comes from `a`."""
        shared = [x for x, values in self.choices(a).items() if type(a) is type(b) or getattr(b, x, None) in values]
        names = [x for x in shared if x not in a.tile_fields and random.random() < 0.5]
        return replace(a, **{name: getattr(b, name) for name in names})

    def adopted(self, other: CpuSchedule) -> CpuSchedule:
        """The nearest thing to a schedule of another kernel."""
        own: CpuSchedule = next((x for x in (self.default, *self.listed) if type(x) is type(other)), self.default)
        nearest = {
            name: min(values, key=lambda value: _distance(value, getattr(other, name)))
            for name, values in self.choices(own).items()
            if hasattr(other, name)
        }
        return replace(own, **nearest)


def _distance(a: Any, b: Any) -> float:
    if a == b or isinstance(a, str):
        return float(a != b)
    return float((max(a, b) + 1) / (min(a, b) + 1.5))
