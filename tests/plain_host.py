"""A host of `run` that has only the C library, NumPy and Python's threads. It never imports torch."""

import ctypes
import threading
from typing import NamedTuple

import numpy

from firesteel.ir import bytecode
from firesteel.ir.bytecode import Op
from firesteel.ir.plan import External, Owned
from firesteel.runtime.launches import Launches
from firesteel.runtime.loader import load
from firesteel.runtime.memory import Block, stack_key
from firesteel.runtime.table import Table

C_LIBRARY = {
    *("malloc", "calloc", "free", "clock_gettime"),
    *("pthread_getspecific", "pthread_setspecific", "sched_yield", "usleep"),
}
WORD = ctypes.c_int64
Run = ctypes.CFUNCTYPE(WORD, WORD, WORD, WORD)
Worker = ctypes.CFUNCTYPE(None, WORD, WORD, WORD)
ParallelFor = ctypes.CFUNCTYPE(None, WORD, WORD, WORD, Worker, WORD)


class Program(NamedTuple):
    """A plan as bytes, and the slots that a host fills and reads."""

    sizing: bytes  # works out the arena's size
    launching: bytes
    frame: bytes
    symbols: list
    buffers: dict
    arena_bytes: int
    statuses: list


def program_of(plan, kernel_offsets, symbols=()):
    table = Table()
    table.symbols.update((symbol, table.slot()) for symbol in symbols)
    buffers = {at: table.slot() for at, buffer in enumerate(plan.buffers) if isinstance(buffer, External | Owned)}
    arena_bytes = table.size(plan.arena_bytes)
    table.emit(Op.RETURN, table.zero)
    middle = len(table.words)
    launches = Launches(table, plan, range(len(plan.steps)), kernel_offsets, buffers)
    table.emit(*launches.words)
    parts = (x.tobytes() for x in (table.words[:middle], table.words[middle:], table.frame))
    return Program(*parts, list(table.symbols.values()), buffers, arena_bytes, [slot for slot, _ in launches.checks])


def together(work, count):
    """A thread for each share."""
    start(work, [(at, at + 1) for at in range(count)])


def in_two(work, count):
    """Fewer threads than were asked for."""
    start(work, [(0, count // 2), (count // 2, count)])


def backwards(work, count):
    """No threads at all, and the first share last."""
    for at in reversed(range(count)):
        work(at, at + 1)


def start(work, ranges):
    threads = [threading.Thread(target=work, args=pair, name=str(pair[0]), daemon=True) for pair in ranges]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
        if thread.is_alive():
            ctypes.CDLL(None).abort()  # returning would free what it still uses


class Host:
    def __init__(self, entry):
        self._code = load([entry], {name: 0 for _, name in entry.imports if name not in C_LIBRARY})
        self._run = Run(self._code.base)

    def call(self, program, base, arrays, sizes=(), threads=1, spread=together, time_slice=-1, stamps=None):
        """What each call of `run` has returned, and the two words of each status."""
        sizing, launching, frame = (numpy.frombuffer(part, numpy.int64).copy() for part in program[:3])
        frame[program.symbols] = sizes
        assert self._run(sizing.ctypes.data, frame.ctypes.data, 0) == bytecode.DONE
        arena = Block(int(frame[program.arena_bytes]))

        @ParallelFor
        def parallel_for(_begin, end, _grain, worker, context):
            spread(lambda first, last: worker(first, last, context), end)

        for number, slot in program.buffers.items():
            frame[slot] = arrays[number].ctypes.data
        frame[bytecode.FRAME], frame[bytecode.ARENA], frame[bytecode.CODE] = frame.ctypes.data, arena.address, base
        frame[bytecode.THREADS], frame[bytecode.PARALLEL_FOR] = threads, address_of(parallel_for)
        frame[bytecode.STACK_KEY], frame[bytecode.TIME_SLICE] = stack_key(), time_slice
        frame[bytecode.STAMPS] = 0 if stamps is None else stamps.ctypes.data
        outcomes = [self._run(launching.ctypes.data, frame.ctypes.data, 0)]
        while outcomes[-1] > 0:
            outcomes.append(self._run(launching.ctypes.data, frame.ctypes.data, outcomes[-1]))
        return outcomes, [frame[slot : slot + 2].tolist() for slot in program.statuses]


def address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value
