"""How threads share launches. Most kernels here are Python functions, which log their calls and can be held up."""

import ctypes
import threading
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy
import pytest
from plain_host import WORD, Host, address_of, backwards, in_two, program_of, together

from firesteel import build
from firesteel.build.codegen import image_from_text
from firesteel.cpu.code import Code
from firesteel.driver.host import resolve_target
from firesteel.ir.bytecode import DONE, FAILED
from firesteel.ir.calls import Failure
from firesteel.ir.image import Job
from firesteel.ir.loop import FIRST_TURN, TURN, Loop
from firesteel.ir.plan import External, Launch, Plan, Status
from firesteel.runtime.loader import load

Kernel = ctypes.CFUNCTYPE(None, WORD, WORD, ctypes.POINTER(WORD))
PATIENCE = 60  # seconds, which only a test that fails waits for

for_many_threads = pytest.mark.parametrize("threads", [2, 3, 16, 64])
on_each_host = pytest.mark.parametrize("spread", [together, in_two, backwards])


class Step(NamedTuple):
    tasks: int
    parallel: bool = True
    loop: Loop | None = None
    fails: bool | None = None  # None: it is no check


class Call(NamedTuple):
    step: int
    turn: int
    begin: int
    end: int
    thread: str  # the number of its first share


LOOP = Loop(0, 3)
MIXED = [
    *(Step(1000), Step(5, False), Step(0, False), Step(7, False), Step(1), Step(0), Step(2**40 + 1), Step(3)),
    *(Step(2, False, LOOP), Step(67, True, LOOP), Step(1, False, LOOP), Step(1, False, fails=False), Step(9, False)),
]


@pytest.fixture(scope="module")
def host():
    return Host(*build.submit([Job(resolve_target(None, 1))], ["entry"]).result())


def run(host, steps, inside=lambda call: None, **options):
    """The outcomes, and the calls of kernels, each logged as it starts and again as it ends."""
    log = []

    @Kernel
    def kernel(begin, end, arguments):
        step, turn = arguments[0], arguments[1]
        if step not in range(len(steps)):  # a check's first argument is its status
            status, step, turn = arguments[0], arguments[1], arguments[2]
            WORD.from_address(status).value = steps[step].fails
        log.append(call := Call(step, turn - FIRST_TURN, begin, end, threading.current_thread().name))
        inside(call)
        log.append(call)

    def launch(at, step):
        buffers, failure = ((), None) if step.fails is None else (((0, 0),), Failure())
        return Launch(0, buffers, (at, TURN), step.tasks, step.parallel, failure, loop=step.loop)

    plan = Plan((), (Status(),), tuple(launch(*pair) for pair in enumerate(steps)), 0, (), (), (), ())
    outcomes, _ = host.call(program_of(plan, [0]), address_of(kernel), {}, **options)
    return outcomes, log


def turns_of(steps):
    runs = [(loop, list(run)) for loop, run in groupby(range(len(steps)), lambda at: steps[at].loop)]
    return [(at, turn) for loop, run in runs for turn in range(loop.turns if loop else 1) for at in run]


def assert_done_once_in_order(steps, log):
    launches = [(key, sorted(calls)) for key, calls in groupby(log, lambda call: call[:2])]
    assert [key for key, _ in launches] == [(at, turn) for at, turn in turns_of(steps) if steps[at].tasks]
    for (at, _), calls in launches:
        chunks = calls[::2]
        assert chunks == calls[1::2] and all(call.begin < call.end for call in chunks)
        assert [0, *(call.end for call in chunks)] == [*(call.begin for call in chunks), steps[at].tasks]
        assert steps[at].parallel or len(chunks) == 1


@for_many_threads
@on_each_host
def test_each_task_is_done_once_and_after_all_earlier_launches(host, threads, spread):
    outcomes, log = run(host, MIXED, threads=threads, spread=spread)
    assert outcomes == [DONE]
    assert_done_once_in_order(MIXED, log)


@pytest.mark.parametrize(("threads", "steps"), [(1, MIXED), (4, [Step(5, False), Step(6, False)])])
def test_one_thread_makes_one_call_a_launch_and_asks_for_no_others(host, threads, steps):
    regions = []
    _, log = run(host, steps, threads=threads, spread=lambda *given: regions.append(given))
    assert_done_once_in_order(steps, log)
    assert not regions and all(call.end - call.begin == steps[call.step].tasks for call in log)


@for_many_threads
def test_each_thread_starts_on_half_of_its_own_share(host, threads):
    meeting, firsts = threading.Barrier(threads, timeout=PATIENCE), {}

    def inside(call):
        if firsts.setdefault((call.step, int(call.thread)), call) is call:
            meeting.wait()

    _, log = run(host, [Step(80 * threads)] * 3, inside, threads=threads)
    want = {(step, at): (80 * at, 80 * at + 40) for step in range(3) for at in range(threads)}
    assert {key: (call.begin, call.end) for key, call in firsts.items()} == want
    assert len(set(log)) <= 3 * 4 * threads


@for_many_threads
@pytest.mark.parametrize("last", [False, True], ids=["first thread", "last thread"])
def test_a_stalled_thread_keeps_only_the_chunk_that_it_holds(host, threads, last):
    slow, steps = (threads - 1) * last, [Step(80 * threads), Step(80 * threads)]
    stalled, rest_done, sizes = threading.Event(), threading.Event(), []

    def inside(call):
        if call.step == 0 and call.thread == str(slow):
            stalled.set()
            rest_done.wait(PATIENCE)
        elif call.step == 0:
            stalled.wait(PATIENCE)
            sizes.append(call.end - call.begin)
            if sum(sizes) == steps[0].tasks - 40:
                rest_done.set()

    _, log = run(host, steps, inside, threads=threads)
    assert_done_once_in_order(steps, log)
    share = [call for call in dict.fromkeys(log) if call.step == 0 and call.begin // 80 == slow]
    assert [(call.begin % 80, call.end - call.begin) for call in share if call.thread == str(slow)] == [(0, 40)]
    assert rest_done.is_set() and len(share) > 1
    for thief in {call.thread for call in share}:
        assert all(a.begin > b.begin for a, b in pairwise(call for call in share if call.thread == thief))


@for_many_threads
@pytest.mark.parametrize("late", [0, 1])
def test_a_late_thread_holds_up_nobody_and_joins_the_launch_under_way(host, threads, late):
    steps, reached, joined = [*MIXED, Step(80 * threads)], threading.Event(), threading.Event()

    def spread(work, count):
        together(lambda first, last: (first != late or reached.wait(PATIENCE)) and work(first, last), count)

    def inside(call):
        if call.thread == str(late):
            joined.set()
        elif call.step == len(MIXED):
            reached.set()
            joined.wait(PATIENCE)

    _, log = run(host, steps, inside, threads=threads, spread=spread)
    assert_done_once_in_order(steps, log)
    assert {call.step for call in log if call.thread == str(late)} == {len(MIXED)}


@pytest.mark.parametrize("threads", [1, 2, 3, 16, 64])
@on_each_host
@pytest.mark.parametrize("parallel", [(False, False), (False, True), (True, False)], ids=str)
def test_a_failed_check_is_the_last_launch(host, threads, spread, parallel):
    steps = [Step(100), Step(1, False), Step(50, parallel[0], fails=True), Step(10, parallel[1]), Step(100)]
    outcomes, log = run(host, steps, threads=threads, spread=spread)
    assert outcomes == [FAILED]
    assert_done_once_in_order(steps[:3], log)


@pytest.mark.parametrize("threads", [1, 2, 3, 16, 64])
@on_each_host
def test_a_call_goes_on_from_a_pause_after_any_launch(host, threads, spread):
    outcomes, log = run(host, MIXED, threads=threads, spread=spread, time_slice=0)
    assert outcomes == [*range(1, len(turns_of(MIXED)) + 1), DONE]
    assert_done_once_in_order(MIXED, log)


@pytest.mark.parametrize("threads", [1, 3])
@on_each_host
def test_each_step_is_stamped_whoever_does_it(host, threads, spread):
    stamps = numpy.zeros((len(MIXED), 2, 2), numpy.int64)
    _, log = run(host, MIXED, threads=threads, spread=spread, stamps=stamps)
    assert_done_once_in_order(MIXED, log)
    begins, ends = (stamps @ [10**9, 1]).T
    assert (begins > 0).all() and (begins <= ends).all() and (numpy.diff(ends) >= 0).all()


def mixing():
    """`to[i] = 3 * to[i] + source[n - 1 - i]`, which shows a task that is lost, repeated or early."""
    code = Code("kernel", ["i64", "i64", "ptr"])
    begin, end, arguments = code.parameters
    to, source, n = (code.load(code.offset(arguments, "i64", at), x) for at, x in enumerate(("ptr", "ptr", "i64")))
    with code.loop(begin, end) as loop:
        other = code.load(code.offset(source, "i64", code.binary("sub", code.binary("sub", n, 1), loop.counter)), "i64")
        own = code.offset(to, "i64", loop.counter)
        code.store(own, code.binary("add", code.binary("mul", code.load(own, "i64"), 3), other))
    return code.module()


@for_many_threads
@pytest.mark.parametrize("time_slice", [-1, 10_000_000])
def test_threads_that_race_through_short_launches_get_one_threads_answer(host, threads, time_slice):
    kernels = load([image_from_text(mixing(), "kernel", resolve_target(None, 1))])
    loop, shapes = Loop(0, 20_000), [(500, 1), (3, 1), (500, 0), (40, 0), (129, 1), (500, 1)]
    steps = [
        Launch(0, ((at % 2, 0), (1 - at % 2, 0)), (500,), tasks, parallel, loop=loop)
        for at, (tasks, parallel) in enumerate(shapes)
    ]
    program = program_of(Plan((), (External(0), External(1)), tuple(steps), 0, (), (), (), ()), [0])
    ours, alone = (numpy.arange(1000).reshape(2, 500) for _ in range(2))
    host.call(program, kernels.addresses[0], alone)
    host.call(program, kernels.addresses[0], ours, threads=threads, time_slice=time_slice)
    assert len(numpy.unique(alone)) == 1000 and (ours == alone).all()
