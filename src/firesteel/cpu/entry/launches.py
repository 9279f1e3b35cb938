"""Running kernels. Consecutive launches are one parallel region, with a barrier between launches.

The tasks of each launch are cut into as many shares as PyTorch has threads. The barrier counts shares,
not threads, so a region that gets fewer threads than it asked for still finishes.

A region that has lasted a while ends after a launch, so that Python can answer signals, and another goes on from there.
"""

from firesteel.cpu.code import Reg, constant
from firesteel.cpu.entry.flow import Flow, Word
from firesteel.cpu.entry.instruction import Instruction
from firesteel.ir import bytecode
from firesteel.ir.loop import FIRST_TURN

# What the threads of a region share. The count of arrivals has its cache lines to itself.
# Launches are counted from 1: those up to `_DONE` are skipped, and `_PAUSE` is the last to do, or 0.
_INSTRUCTION, _SLOTS, _SHARES, _CLOCK, _DONE, _PAUSE = range(6)
_ARRIVALS, _REGION_WORDS = 16, 32

_SPINS_BEFORE_YIELDING, _YIELDS_BEFORE_SLEEPING, _SLEEP_MICROSECONDS = 1000, 100, 50
_MONOTONIC_CLOCK, _COARSE_CLOCK, _TIMESPEC_WORDS = 1, 6, 2
_NANOSECONDS_BETWEEN_PAUSES = 100_000_000
_STACK_BYTES = 8 << 20  # of addresses: only the pages that kernels touch take memory
_WORKER = Reg("@worker", "ptr")


def run(program: Reg, x: Instruction) -> Word:
    code = x.code
    region, thread = code.allocate("i64", _REGION_WORDS), code.allocate("i64", 1)
    code.set_word(region, _INSTRUCTION, x.address)
    code.set_word(region, _SLOTS, x.slots)
    code.set_word(region, _SHARES, 1)
    code.set_word(region, _CLOCK, code.word(program, bytecode.CLOCK))
    code.set_word(region, _PAUSE, 0)
    releases = code.compare("ne", x.get(2), 0)
    threaded = code.select(code.compare("ne", x.get(3), 0), code.word(code.imported("threads_usable")), 0)
    with code.when(code.compare("ne", threaded, 0)):
        code.c_call("torch_get_num_threads", code.at(region, _SHARES))  # which writes the low half
    shares, again = code.word(region, _SHARES), code.new_label()
    with code.region():
        code.place(again)
        code.set_word(region, _DONE, code.word(region, _PAUSE))
        code.set_word(region, _PAUSE, 0)
        code.set_word(region, _ARRIVALS, 0)
        with code.when(releases):
            code.set_word(thread, 0, code.c_call("PyEval_SaveThread"))
        with code.when(code.compare("eq", shares, 1)):
            code.call(_WORKER, "void", constant(0), constant(1), region)
        with code.when(code.compare("ne", shares, 1)):
            code.c_call("torch_parallel_for", 0, shares, 1, _WORKER, region)
        with code.when(releases):
            code.c_call("PyEval_RestoreThread", code.word(thread))
        with code.when(code.compare("ne", code.word(region, _PAUSE), 0)):
            x.fail_if("ne", code.binary("and", code.c_call("PyErr_CheckSignals"), 1), 0)
            code.jump(again)
    return x.literal(1)


def emit_worker(x86: bool) -> Flow:
    """`worker(first, last, region)` does those shares of each launch. The first share has the serial ones."""
    code = Flow("worker", ["i64", "i64", "ptr"])
    first, last, region = code.parameters
    x = Instruction(code, code.address(code.word(region, _INSTRUCTION)), code.address(code.word(region, _SLOTS)), "")
    shares, clock = code.word(region, _SHARES), code.word(region, _CLOCK)
    _use_own_stack(code)
    arguments = code.allocate("i64", x.literal(4))
    timed = code.compare("ne", code.select(code.compare("eq", first, 0), clock, 0), 0)
    alone = code.compare("eq", code.binary("sub", last, first), shares)
    barriers, count, deadline = (code.allocate("i64", 1) for _ in range(3))
    code.set_word(barriers, 0, 0)
    code.set_word(count, 0, 0)
    done = code.word(region, _DONE)
    watches_time = code.compare("ne", code.select(code.compare("eq", first, 0), x.get(2), 0), 0)
    with code.when(watches_time):
        code.set_word(deadline, 0, code.add(_now(code), _NANOSECONDS_BETWEEN_PAUSES))

    def perform(launch: Instruction, turn: Reg, number: Reg) -> None:
        _stamp_start(launch, timed, clock, turn)
        begin, end = _own_tasks(launch, first, last, shares)
        with code.when(code.compare("slt", begin, end)):
            with launch.each(bytecode.ARGUMENT_COUNT, 2) as (at, pair):
                code.set_word(arguments, at, code.add(pair.get(0), pair.get(1)))
            code.set_word(arguments, launch.literal(bytecode.TURN_PLACE), code.add(turn, FIRST_TURN))
            code.call(code.address(launch.literal(bytecode.KERNEL)), "void", begin, end, arguments)
        waits = code.select(alone, 0, code.binary("or", launch.literal(bytecode.BARRIER), clock))
        # The other threads learn of a pause at the barrier.
        may_pause = code.binary("and", watches_time, code.binary("or", alone, code.compare("ne", waits, 0)))
        with code.when(may_pause), code.when(code.compare("sgt", _now(code), code.word(deadline))):
            code.set_word(region, _PAUSE, number)
        with code.when(code.compare("ne", waits, 0)):
            code.set_word(barriers, 0, goal := code.add(code.word(barriers), shares))
            _meet(code, code.at(region, _ARRIVALS), code.binary("sub", last, first), goal, x86)
        with code.when(timed):
            code.c_call("clock_gettime", _MONOTONIC_CLOCK, code.at(_stamps(launch, clock), _TIMESPEC_WORDS))
        # Each check has a status of its own, so all the threads stop after the same launch.
        with code.when(code.compare("ne", launch.get(bytecode.STATUS), 0)):
            with code.when(watches_time):
                code.set_word(region, _PAUSE, 0)
            code.leave()
        with code.when(code.compare("eq", code.word(region, _PAUSE), number)):
            code.leave()

    with code.loop(0, x.literal(5), [x.moved(6).address], maybe_empty=False) as runs:
        run = x._replace(address=runs.carried[0])
        start = [run.moved(bytecode.FIRST_LAUNCH).address]
        with code.loop(0, run.get(bytecode.TURNS), start, maybe_empty=False) as turns:
            with code.loop(0, run.literal(bytecode.LAUNCH_COUNT), start, maybe_empty=False) as launches:
                launch = x._replace(address=launches.carried[0])
                code.set_word(count, 0, number := code.add(code.word(count), 1))
                with code.when(code.compare("sgt", number, done)):
                    perform(launch, turns.counter, number)
                launches.carried = [launch.moved(launch.end_of(bytecode.ARGUMENT_COUNT, 2)).address]
            turns.carried = launches.carried
        runs.carried = turns.carried
    return code


def _use_own_stack(code: Flow) -> None:
    """Kernels keep their blocks and spills on the stack, and the caller's may be tiny. So each thread has another."""
    key = code.setting("stack_key")
    stack = code.allocate("i64", 1)
    code.set_word(stack, 0, code.c_call("pthread_getspecific", key))
    with code.when(code.compare("eq", code.word(stack), 0)):
        code.set_word(stack, 0, code.c_call("malloc", _STACK_BYTES))
        code.c_call("pthread_setspecific", key, code.word(stack))
    with code.when(code.compare("ne", code.word(stack), 0)):
        code.switch_stack(code.add(code.word(stack), _STACK_BYTES))


def _now(code: Flow) -> Reg:
    code.c_call("clock_gettime", _COARSE_CLOCK, moment := code.allocate("i64", _TIMESPEC_WORDS))
    return code.add(code.times(code.word(moment), 10**9), code.word(moment, 1))


def _own_tasks(launch: Instruction, first: Reg, last: Reg, shares: Reg) -> tuple[Reg, Reg]:
    """Rounding up gives the first share the most, so a lone task stays with the serial launches' data."""
    code, tasks = launch.code, launch.get(bytecode.TASKS)
    parts = code.select(code.compare("ne", launch.get(bytecode.PARALLEL), 0), shares, 1)

    def boundary(share: Reg) -> Reg:
        done = code.times(tasks, code.intrinsic("smin", share, parts))
        return code.binary("sdiv", code.add(done, code.add(parts, -1)), parts)

    return boundary(first), boundary(last)


def _meet(code: Flow, arrivals: Reg, amount: Reg, goal: Reg, x86: bool) -> None:
    again, met = code.new_label(), code.new_label()
    code.atomic_add(arrivals, amount)
    with code.region():
        with code.loop(0, _YIELDS_BEFORE_SLEEPING, maybe_empty=False):
            with code.loop(0, _SPINS_BEFORE_YIELDING, maybe_empty=False):
                code.jump_if(code.compare("sge", code.atomic_load(arrivals), goal), met)
                code.pause(x86)
            code.c_call("sched_yield")
        code.place(again)
        code.jump_if(code.compare("sge", code.atomic_load(arrivals), goal), met)
        code.c_call("usleep", _SLEEP_MICROSECONDS)
        code.jump(again)
    code.place(met)


def _stamps(launch: Instruction, clock: Reg) -> Reg:
    """Each step has two timespecs: when it began, and when it ended."""
    return launch.code.at(clock, launch.code.times(launch.literal(bytecode.STEP), 2 * _TIMESPEC_WORDS))


def _stamp_start(launch: Instruction, timed: Reg, clock: Reg, turn: Reg) -> None:
    """The start is put back by the time of the earlier turns, so that the step's span is as long as all of them."""
    code = launch.code
    with code.when(timed):
        stamps, words = _stamps(launch, clock), range(_TIMESPEC_WORDS)
        spent = [code.binary("sub", code.word(stamps, _TIMESPEC_WORDS + at), code.word(stamps, at)) for at in words]
        code.c_call("clock_gettime", _MONOTONIC_CLOCK, stamps)
        with code.when(code.compare("ne", turn, 0)):
            for at in words:
                code.set_word(stamps, at, code.binary("sub", code.word(stamps, at), spent[at]))
