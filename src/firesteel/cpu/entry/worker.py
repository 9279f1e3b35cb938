"""Running launches on several threads, as one parallel region.

Every thread goes through all the launches. It does its own shares of each, steals what is left of the others, and waits
at the barrier. Any one of them can do all the work, so it does not matter how many the host starts, or when.

A serial launch is one chunk of the first share. Serial launches with no barrier between them are a chain, which goes
to whoever claims its first.
"""

from firesteel.cpu.code import Reg, constant
from firesteel.cpu.entry.barrier import Barrier
from firesteel.cpu.entry.claims import Split, each_claim
from firesteel.cpu.entry.flow import Flow, Word
from firesteel.cpu.entry.instruction import Instruction
from firesteel.cpu.entry.launches import Launch, each_launch, when_past
from firesteel.ir import bytecode

# What the threads of a region share. `_LAST` is the number of the last launch to do. `_COUNTERS` points at
# the barrier's count and each share's claims.
_INSTRUCTION, _SLOTS, _SKIPPED, _DEADLINE, _COUNTERS, _LAST, _FAILED, _REGION_WORDS = range(8)
_FINISHED, _FIRST_CLAIMS = 1, 2  # the first line of the counters is padding
_LINE_WORDS = 16  # cache lines are fetched in pairs
_ENDLESS = 1 << 62  # more than any count of tasks or launches

# A thief takes the owner's cache line away, and then finds the chunk's data in the wrong core.
_SPINS_BEFORE_STEALING = 32
_WORKER = Reg("@worker", "ptr")


def launch_on_threads(x: Instruction, skipped: Reg, deadline: Reg) -> None:
    """Return from `run`, unless there is no memory for the counters."""
    code, threads = x.code, x.code.word(x.slots, bytecode.THREADS)
    counters = code.c_call("calloc", code.add(threads, _FIRST_CLAIMS), 8 * _LINE_WORDS)
    with code.when(code.compare("ne", counters, 0)):
        region = code.allocate("i64", _REGION_WORDS)
        words: list[Word] = [x.address, x.slots, skipped, deadline, counters, _ENDLESS, 0]
        for at, word in enumerate(words):
            code.set_word(region, at, word)
        parallel_for = code.address(code.word(x.slots, bytecode.PARALLEL_FOR))
        code.call(parallel_for, "void", constant(0), threads, constant(1), _WORKER, region)
        code.c_call("free", counters)
        with code.when(code.compare("ne", code.word(region, _FAILED), 0)):
            code.leave(constant(bytecode.FAILED))
        last = code.word(region, _LAST)
        code.leave(code.select(code.compare("eq", last, _ENDLESS), bytecode.DONE, last))


def slots_of(code: Flow, region: Reg) -> Reg:
    """The frame of the call, from the context that `parallel_for` is given."""
    return code.word(region, _SLOTS)


def emit_worker(x86: bool) -> Flow:
    """`worker(first, last, region)` is a thread that owns those shares."""
    code = Flow("worker", ["i64", "i64", "ptr"])
    _Worker(code, x86).emit()
    return code


class _Worker:
    def __init__(self, code: Flow, x86: bool) -> None:
        self.code, (self.first, self.last, self.region) = code, code.parameters
        instruction, slots = (code.address(code.word(self.region, at)) for at in (_INSTRUCTION, _SLOTS))
        self.x, self.counters = Instruction(code, instruction, slots, ""), code.word(self.region, _COUNTERS)
        self.threads, self.stamps = code.word(slots, bytecode.THREADS), code.word(slots, bytecode.STAMPS)
        self.barrier = Barrier(code, self.counter(_FINISHED), x86)
        self.held = code.local(0)  # the tasks that this thread has finished and not yet counted

    def counter(self, line: Word) -> Reg:
        return self.code.at(self.counters, self.code.times(line, _LINE_WORDS))

    def emit(self) -> None:
        code, chained = self.code, self.code.local(0)
        own_stamps = code.select(code.compare("eq", self.first, 0), self.stamps, 0)
        with each_launch(self.x, code.word(self.region, _SKIPPED)) as launch:
            with code.when(code.compare("sgt", launch.number, code.atomic_load(code.at(self.region, _LAST)))):
                code.leave()
            split = self.split_of(launch)
            waits = code.compare("ne", code.binary("or", launch.record.literal(bytecode.BARRIER), self.stamps), 0)
            self.barrier.expect(split.tasks)
            with launch.stamped(own_stamps), code.when(self.barrier.is_closed()):
                with code.when(code.compare("eq", chained.get(), 0)):
                    self.take_part(launch, split, waits)
                with code.when(code.compare("ne", chained.get(), 0)), code.when(self.holds()):
                    launch.set_arguments()
                    self.perform(launch, constant(0), split.tasks)
                    self.report(launch, waits)
                with code.when(waits):
                    self.barrier.wait()
            chained.set(code.select(waits, constant(0), 1))

    def split_of(self, launch: Launch) -> Split:
        """An empty launch counts as one task, so that the barrier tells it from the one before."""
        code, record = self.code, launch.record
        parallel = code.compare("ne", record.get(bytecode.PARALLEL), 0)
        shares, chunks = (code.select(parallel, most, 1) for most in (self.threads, record.literal(bytecode.CHUNKS)))
        return Split(launch.number, code.intrinsic("smax", record.get(bytecode.TASKS), 1), shares, chunks)

    def holds(self) -> Reg:
        return self.code.compare("ne", self.held.get(), 0)

    def take_part(self, launch: Launch, split: Split, waits: Reg) -> None:
        """Afterwards, every chunk has been claimed by some thread."""
        code = self.code
        launch.set_arguments()
        with code.loop(self.first, code.intrinsic("smin", self.last, split.shares)) as own:
            self.take(launch, split, own.counter, stealing=False)
        self.report(launch, waits)
        with code.when(self.barrier.is_closed()), code.block() as done:
            code.jump_if(self.holds(), done)  # the chain is this thread's
            self.barrier.spin(_SPINS_BEFORE_STEALING, done)
            with code.when(code.compare("ne", code.intrinsic("umin", self.first, self.stamps), 0)):
                self.barrier.give_way(done)  # the first share's thread reads the clock, and should not be left behind
            with code.loop(0, split.shares, maybe_empty=False) as others:  # each thief starts with its neighbour
                victim = code.binary("urem", code.add(self.last, others.counter), split.shares)
                self.take(launch, split, victim, stealing=True)
                self.report(launch, waits)
                self.barrier.jump_if_open(done)

    def take(self, launch: Launch, split: Split, share: Reg, stealing: bool) -> None:
        claims = self.counter(self.code.add(share, _FIRST_CLAIMS))
        with each_claim(self.code, split, share, claims, stealing) as (begin, end):
            self.perform(launch, begin, end)

    def perform(self, launch: Launch, begin: Reg, end: Reg) -> None:
        launch.call(begin, self.code.intrinsic("smin", end, launch.record.get(bytecode.TASKS)))
        self.held.add(self.code.binary("sub", end, begin))

    def report(self, launch: Launch, waits: Reg) -> None:
        """Count the tasks that this thread holds, or keep them until the chain ends.

        Nobody gets past the launch before they are counted, so this is where a thread may make it the last.
        """
        code = self.code

        def stop() -> None:
            code.atomic_store(code.at(self.region, _LAST), launch.number)
            with code.when(code.compare("eq", waits, 0)):  # the others wait at the chain's end
                self.barrier.count(constant(_ENDLESS))

        with code.when(self.holds()):
            with code.block() as decided:
                with code.when(launch.has_failed()):
                    code.atomic_store(code.at(self.region, _FAILED), 1)
                    stop()
                    code.jump(decided)
                with when_past(code, code.word(self.region, _DEADLINE)):
                    stop()
            with code.when(waits):
                self.barrier.count(self.held.get())
                self.held.set(0)
