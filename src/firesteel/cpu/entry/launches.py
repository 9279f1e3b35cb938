"""Going through the launches of an `Op.LAUNCH`, which one thread alone and each of several do alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from firesteel.cpu.code import Reg
from firesteel.cpu.entry.flow import Flow, Word
from firesteel.cpu.entry.instruction import Instruction
from firesteel.ir import bytecode
from firesteel.ir.loop import FIRST_TURN

_MONOTONIC_CLOCK, _COARSE_CLOCK, _TIMESPEC_WORDS = 1, 6, 2
_STACK_BYTES = 8 << 20  # of addresses: only the pages that kernels touch take memory


class Launch(NamedTuple):
    """One turn of a launch. `number` counts those from 1."""

    record: Instruction
    turn: Reg
    number: Reg
    arguments: Reg

    def set_arguments(self) -> None:
        code = self.record.code
        with self.record.each(bytecode.ARGUMENT_COUNT, 2) as (at, pair):
            code.set_word(self.arguments, at, code.add(pair.get(0), pair.get(1)))
        code.set_word(self.arguments, self.record.literal(bytecode.TURN_PLACE), code.add(self.turn, FIRST_TURN))

    def call(self, begin: Word, end: Reg) -> None:
        code = self.record.code
        with code.when(code.compare("slt", begin, end)):
            kernel = code.add(code.word(self.record.slots, bytecode.CODE), self.record.literal(bytecode.KERNEL))
            code.call(code.address(kernel), "void", code.number(begin), end, self.arguments)

    def has_failed(self) -> Reg:
        return self.record.code.compare("ne", self.record.get(bytecode.STATUS), 0)

    @contextmanager
    def stamped(self, stamps: Reg) -> Iterator[None]:
        """Unless `stamps` is 0, note when the step begins and ends.

        The start is put back by the time of the earlier turns, so that the step's span is as long as all of them.
        """
        code, words = self.record.code, range(_TIMESPEC_WORDS)
        timed = code.compare("ne", stamps, 0)

        def timespec(which: int) -> Reg:
            step = code.at(stamps, code.times(self.record.literal(bytecode.STEP), 2 * _TIMESPEC_WORDS))
            return code.at(step, which * _TIMESPEC_WORDS)

        with code.when(timed):
            begin, end = timespec(0), timespec(1)
            spent = [code.binary("sub", code.word(end, at), code.word(begin, at)) for at in words]
            code.c_call("clock_gettime", _MONOTONIC_CLOCK, begin)
            with code.when(code.compare("ne", self.turn, 0)):
                for at in words:
                    code.set_word(begin, at, code.binary("sub", code.word(begin, at), spent[at]))
        yield
        with code.when(timed):
            code.c_call("clock_gettime", _MONOTONIC_CLOCK, timespec(1))


@contextmanager
def each_launch(x: Instruction, skipped: Reg) -> Iterator[Launch]:
    """A loop over the launches after the first `skipped`. From here until it returns, the function has a new stack."""
    code = x.code
    _use_own_stack(code, code.word(x.slots, bytecode.STACK_KEY))
    arguments, count = code.allocate("i64", x.literal(bytecode.MOST_ARGUMENTS)), code.local(0)
    with code.loop(0, x.literal(bytecode.RUN_COUNT), [x.moved(bytecode.FIRST_RUN).address], maybe_empty=False) as runs:
        run = x._replace(address=runs.carried[0])
        start = [run.moved(bytecode.FIRST_LAUNCH).address]
        with code.loop(0, run.get(bytecode.TURNS), start, maybe_empty=False) as turns:
            with code.loop(0, run.literal(bytecode.LAUNCH_COUNT), start, maybe_empty=False) as launches:
                record, number = x._replace(address=launches.carried[0]), count.add(1)
                with code.when(code.compare("sgt", number, skipped)):
                    yield Launch(record, turns.counter, number, arguments)
                launches.carried = [record.moved(record.end_of(bytecode.ARGUMENT_COUNT, 2)).address]
            turns.carried = launches.carried
        runs.carried = turns.carried


def _use_own_stack(code: Flow, key: Reg) -> None:
    """Kernels keep their blocks and spills on the stack, and the caller's may be tiny. So each thread has another."""
    stack = code.local(code.c_call("pthread_getspecific", key))
    with code.when(code.compare("eq", stack.get(), 0)):
        stack.set(code.c_call("malloc", _STACK_BYTES))
        code.c_call("pthread_setspecific", key, stack.get())
    with code.when(code.compare("ne", stack.get(), 0)):
        code.switch_stack(code.add(stack.get(), _STACK_BYTES))


def deadline_of(x: Instruction) -> Reg:
    """When to pause, or a negative number for never."""
    code = x.code
    deadline = code.local(code.word(x.slots, bytecode.TIME_SLICE))
    with code.when(code.compare("sge", deadline.get(), 0)):
        deadline.set(code.intrinsic("sadd.sat", deadline.get(), _now(code)))
    return deadline.get()


@contextmanager
def when_past(code: Flow, deadline: Reg) -> Iterator[None]:
    with code.when(code.compare("sge", deadline, 0)), code.when(code.compare("sge", _now(code), deadline)):
        yield


def _now(code: Flow) -> Reg:
    code.c_call("clock_gettime", _COARSE_CLOCK, moment := code.allocate("i64", _TIMESPEC_WORDS))
    return code.add(code.times(code.word(moment), 10**9), code.word(moment, 1))
