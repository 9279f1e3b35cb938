"""Trials, their outcomes, and the interface of the executors that measure them."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from statistics import median
from typing import Protocol

from firesteel.backends import schedule_named
from firesteel.ir import serial
from firesteel.ir.kernel import Kernel
from firesteel.ir.schedule import Schedule
from firesteel.ir.target import Target


@dataclass(frozen=True, slots=True)
class Trial:
    """One schedule of one kernel, to be checked against `reference` and timed in turn with it."""

    kernel: Kernel
    sizes: tuple[int, ...]  # the values of the kernel's symbols
    target: Target
    schedule: Schedule
    reference: Schedule
    weight_bytes: int = 0  # of all the weights that the model reads between two uses of this kernel's
    operand_bytes: int = 0  # of the memory that the model's intermediates move through

    def to_json(self) -> str:
        return serial.dumps(tuple(getattr(self, name) for name in self.__dataclass_fields__))

    @staticmethod
    def from_json(text: str | bytes) -> "Trial":
        return Trial(*serial.loads(text, schedule_named))


@dataclass(frozen=True, slots=True)
class Outcome:
    """A machine's speed drifts, so compare `seconds` with `reference_seconds`, which was timed alongside it."""

    seconds: float | None = None
    status: str = "ok"  # or "wrong", "crashed", "hung" or "unbuildable"
    message: str = ""
    reference_seconds: float | None = None

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str | bytes) -> "Outcome":
        return Outcome(**json.loads(text))


class Executor(Protocol):
    def measure(self, trials: Sequence[Trial]) -> Iterable[tuple[Trial, Outcome]]:
        """Each trial with its outcome, in any order, as they come in."""

    def compare(self, trials: Sequence[Trial]) -> list[Outcome]:
        """Time the finalists of one kernel with care, interleaved on one host."""

    def close(self) -> None: ...


def time_ratio(rounds: Sequence[tuple[float, float]]) -> float:
    """A candidate's time over the reference's, from a pair of times for each round.

    The median ratio ignores a drift in speed, and the ratio of the best times ignores interruptions.
    A search would pick out whatever either one flatters, so the worse of the two counts.
    """
    ours, theirs = zip(*rounds, strict=True)
    return max(median(a / b for a, b in rounds), min(ours) / min(theirs))
