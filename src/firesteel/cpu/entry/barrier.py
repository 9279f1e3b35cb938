"""The barrier between launches. It counts finished tasks, not threads, so nobody waits for a thread that holds none.

No task starts before those of earlier launches have been counted. So one count serves a whole region, and a launch
is over when that reaches the sum of the tasks up to its own.
"""

from firesteel.cpu.code import Reg
from firesteel.cpu.entry.flow import Flow

_SPINS_BEFORE_YIELDING, _YIELDS_BEFORE_SLEEPING, _SLEEP_MICROSECONDS = 1000, 100, 50


class Barrier:
    """As one thread sees it."""

    def __init__(self, code: Flow, finished: Reg, x86: bool) -> None:
        self._code, self._finished, self._x86 = code, finished, x86
        self._goal, self._seen = code.local(0), code.local(0)

    def expect(self, tasks: Reg) -> None:
        self._goal.add(tasks)

    def count(self, tasks: Reg) -> None:
        self._seen.set(self._code.atomic_add(self._finished, tasks))

    def is_closed(self) -> Reg:
        """By the last count that this thread saw, so one that is late catches up without troubling the others."""
        return self._code.compare("slt", self._seen.get(), self._goal.get())

    def jump_if_open(self, label: str) -> None:
        code = self._code
        self._seen.set(seen := code.atomic_load(self._finished, "acquire"))
        code.jump_if(code.compare("sge", seen, self._goal.get()), label)

    def spin(self, times: int, opened: str) -> None:
        with self._code.loop(0, times, maybe_empty=False):
            self.jump_if_open(opened)
            self._code.pause(self._x86)

    def give_way(self, opened: str) -> None:
        with self._code.loop(0, _YIELDS_BEFORE_SLEEPING, maybe_empty=False):
            self.spin(_SPINS_BEFORE_YIELDING, opened)
            self._code.c_call("sched_yield")

    def wait(self) -> None:
        code = self._code
        with code.when(self.is_closed()), code.block() as opened:
            self.give_way(opened)
            with code.forever():
                self.jump_if_open(opened)
                code.c_call("usleep", _SLEEP_MICROSECONDS)
