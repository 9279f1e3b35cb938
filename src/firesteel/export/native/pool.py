"""A model's threads, which are the `parallel_for` of `run`.

Any one thread can do all of a region's work. So the caller never waits for another to wake up, only for those that
have come in to leave. For the same reason, a call that finds the pool in use goes on alone, and so does a process that
cannot start threads. They start with the first region, and again in a forked child.
"""

from firesteel.cpu.code import Reg, constant
from firesteel.cpu.entry.flow import Word
from firesteel.cpu.entry.worker import slots_of
from firesteel.export.description import POOL
from firesteel.export.native.function import Function

MOST_THREADS = 1024
# `_EPOCH` counts regions, and is the futex. `_INSIDE` counts the threads in one, and has `_OPEN` added while more may
# come. `_PROCESS` is the one that started the threads, and `_NUMBERED` how many of those have taken a share.
THREADS, _BUSY, _PROCESS, _STARTED, _NUMBERED, _STOPPING, _WORKER, _CONTEXT, _EPOCH, _INSIDE, _SLEEPERS = range(11)
_HANDLES = 16
WORDS = _HANDLES + MOST_THREADS
_OPEN = 1 << 32

_SPINS_BEFORE_SLEEPING, _SPINS_BEFORE_YIELDING = 10_000, 1_000  # a spin takes some tens of nanoseconds
_FUTEX_WAIT, _FUTEX_WAKE = 128, 129  # within the process
_SET_MASK, _MASK_WORDS = 2, 16


def emit(x86: bool) -> list[Function]:
    return [_cores(), _serve(x86), _start_threads(), _parallel_for(x86), _stop_threads(x86)]


def _futex(code: Function, x86: bool, pool: Reg, operation: int, value: Word) -> None:
    code.c_variadic("syscall", 1, 202 if x86 else 98, code.at(pool, _EPOCH), operation, value, 0)


def _announce(code: Function, x86: bool, pool: Reg) -> None:
    code.ordered_add(code.at(pool, _EPOCH), 1)
    with code.provided(code.ordered_load(code.at(pool, _SLEEPERS)), "ne", 0):
        _futex(code, x86, pool, _FUTEX_WAKE, MOST_THREADS)


def _cores() -> Function:
    """How many the process may use, by its affinity and by its cgroup's quota."""
    code = Function("cores", 0)
    mask, count = code.allocate("i64", _MASK_WORDS), code.local(0)
    with code.provided(code.c_int("sched_getaffinity", 0, 8 * _MASK_WORDS, mask), "ne", 0):
        code.give(code.intrinsic("smin", code.c_int("get_nprocs"), MOST_THREADS))
    with code.loop(0, _MASK_WORDS) as words:
        count.add(code.intrinsic("ctpop", code.word(mask, words.counter)))
    with code.provided(file := code.c_call("fopen", code.text("/sys/fs/cgroup/cpu.max"), code.text("re")), "ne", 0):
        limit = code.allocate("i64", 2)
        with code.provided(
            code.c_variadic("fscanf", 2, file, code.text("%lld %lld"), limit, code.at(limit, 1)), "eq", 2
        ):
            quota, period = code.word(limit), code.intrinsic("smax", code.word(limit, 1), 1)
            count.set(
                code.intrinsic("smin", count.get(), code.binary("sdiv", code.add(quota, code.add(period, -1)), period))
            )
        code.c_call("fclose", file)
    code.give(code.intrinsic("smax", count.get(), 1))
    return code


def _serve(x86: bool) -> Function:
    code = Function("serve", 1)
    (pool,) = code.parameters
    epoch, inside, sleepers = (code.at(pool, at) for at in (_EPOCH, _INSIDE, _SLEEPERS))
    share = code.add(code.ordered_add(code.at(pool, _NUMBERED), 1), 1)
    with code.forever():
        seen = code.ordered_load(epoch)
        code.pass_on(code.ordered_load(code.at(pool, _STOPPING)))
        with code.forever() as done:
            code.jump_if(code.compare("slt", count := code.ordered_load(inside), _OPEN), done)
            with code.when(code.acquire(inside, count, code.add(count, 1))):
                worker, context = code.address(code.word(pool, _WORKER)), code.word(pool, _CONTEXT)
                code.call(worker, "void", share, code.add(share, 1), context)
                code.ordered_add(inside, -1)
                code.jump(done)
        with code.block() as woken:
            with code.loop(0, _SPINS_BEFORE_SLEEPING, maybe_empty=False):
                code.jump_if(code.compare("ne", code.atomic_load(epoch), seen), woken)
                code.pause(x86)
            code.ordered_add(sleepers, 1)
            with code.forever() as changed:
                code.jump_if(code.compare("ne", code.ordered_load(epoch), seen), changed)
                _futex(code, x86, pool, _FUTEX_WAIT, code.binary("and", seen, 0xFFFFFFFF))
            code.ordered_add(sleepers, -1)
    return code


def _start_threads() -> Function:
    """They block every signal, so that the program's own threads get them."""
    code = Function("start_threads", 1)
    (pool,) = code.parameters
    for word in (_STARTED, _NUMBERED, _SLEEPERS):
        code.set_word(pool, word, 0)
    code.set_word(pool, _PROCESS, code.c_int("getpid"))
    blocked, before = code.allocate("i64", _MASK_WORDS), code.allocate("i64", _MASK_WORDS)
    code.c_call("sigfillset", blocked)
    code.c_call("pthread_sigmask", _SET_MASK, blocked, before)
    with code.loop(1, code.word(pool, THREADS)):
        handle = code.at(pool, code.add(started := code.word(pool, _STARTED), _HANDLES))
        with code.provided(code.c_int("pthread_create", handle, 0, code.own("serve"), pool), "eq", 0):
            code.set_word(pool, _STARTED, code.add(started, 1))
    code.c_call("pthread_sigmask", _SET_MASK, before, 0)
    code.give()
    return code


def _parallel_for(x86: bool) -> Function:
    code = Function("parallel_for", 5)
    _, threads, _, worker, context = code.parameters
    pool = code.word(slots_of(code, context), POOL)
    busy, inside = code.at(pool, _BUSY), code.at(pool, _INSIDE)
    with code.when(code.acquire(busy, 0, 1)):
        with code.provided(code.word(pool, _PROCESS), "ne", code.c_int("getpid")):
            code.own_call("start_threads", pool)
        code.set_word(pool, _WORKER, worker)
        code.set_word(pool, _CONTEXT, context)
        code.ordered_add(inside, _OPEN)
        _announce(code, x86, pool)
        code.call(code.address(worker), "void", constant(0), constant(1), context)
        code.ordered_add(inside, -_OPEN)
        with code.forever() as empty:
            with code.loop(0, _SPINS_BEFORE_YIELDING, maybe_empty=False):
                code.jump_if(code.compare("eq", code.ordered_load(inside), 0), empty)
                code.pause(x86)
            code.c_call("sched_yield")
        code.release(busy)
        code.give()
    code.call(code.address(worker), "void", constant(0), threads, context)
    code.give()
    return code


def _stop_threads(x86: bool) -> Function:
    code = Function("stop_threads", 1)
    (pool,) = code.parameters
    with code.provided(code.word(pool, _PROCESS), "eq", code.c_int("getpid")):
        code.ordered_add(code.at(pool, _STOPPING), 1)
        _announce(code, x86, pool)
        with code.loop(0, code.word(pool, _STARTED)) as started:
            code.c_call("pthread_join", code.word(pool, code.add(started.counter, _HANDLES)), 0)
    code.give()
    return code
