"""What this machine can do at best, measured with two small kernels. Making them loads LLVM in this process."""

import ctypes
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch

from firesteel.build.codegen import image_from_text
from firesteel.cpu.code import Code, Reg, constant
from firesteel.inspection.work import Work
from firesteel.ir.target import Target
from firesteel.runtime.loader import load
from firesteel.runtime.native import function_address

WORKING_SETS = tuple(32 << 10 << 2 * step for step in range(7))  # bytes, from 32 KiB to 128 MiB

_MULTIPLY_TURNS = 30_000
_LEAST_BYTES_READ = 16 << 20  # so that reading the clock does not count
_STREAMS, _VECTORS = 4, 2  # of each turn of reading
_DATA, _TURNS, _PASSES, _STAMPS = range(4)  # the words of a probe's argument; each share then has two timespecs
_ParallelFor = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p)


class Roofline(NamedTuple):
    flops: float  # a second, in float32 multiply-adds on all threads
    bandwidths: Mapping[int, float]  # bytes a second, when so many bytes are read again and again

    def bandwidth(self, size: int) -> float:
        """No less than the speed of the nearest memory that holds `size` bytes."""
        floor = max((each for each in self.bandwidths if each <= size), default=0)
        return max(speed for each, speed in self.bandwidths.items() if each >= floor)

    def limit(self, work: Work, all_weight_bytes: int) -> tuple[float, str]:
        """The least seconds `work` can take, and the bottleneck. All weights are read between two uses of one."""
        computing = work.real_flops / (self.flops * work.peak_ratio)
        reading = max(work.bytes / self.bandwidth(work.bytes), work.weight_bytes / self.bandwidth(all_weight_bytes))
        return (computing, "compute") if computing > reading else (reading, "memory")


class Probes:
    """Call `sample` between the calls of a model, so that both meet the machine in the same state."""

    def __init__(self, target: Target) -> None:
        self._target = target
        texts = _multiplying(target), _reading(target)
        self._code = load([image_from_text(text, "probe", target) for text in texts])
        self._parallel_for = _ParallelFor(function_address("torch_parallel_for"))
        self._data = torch.full((WORKING_SETS[-1] // 4,), 0.5, dtype=torch.float32)
        self._flops: list[float] = []
        self._bandwidths: dict[int, list[float]] = {size: [] for size in WORKING_SETS}

    def sample(self) -> None:
        target, (multiplying, reading) = self._target, self._code.addresses
        flops = 2 * _MULTIPLY_TURNS * _accumulators(target) * target.vector_bytes // 4 * target.threads
        self._flops.append(flops / self._seconds(multiplying, _MULTIPLY_TURNS, 1))
        turn = _STREAMS * _VECTORS * target.vector_bytes * target.threads
        for size, samples in self._bandwidths.items():
            turns, passes = max(1, size // turn), max(1, _LEAST_BYTES_READ // size)
            samples.append(turns * turn * passes / self._seconds(reading, turns, passes))

    def roofline(self) -> Roofline:
        bandwidths = {size: _upper_quartile(samples) for size, samples in self._bandwidths.items()}
        return Roofline(_upper_quartile(self._flops), bandwidths)

    def _seconds(self, probe: int, turns: int, passes: int) -> float:
        """The best of three runs, the first of which also fills the caches.

        Each thread times its own share, so waiting for a core that another process holds does not count.
        """
        threads, runs = self._target.threads, []
        words = (ctypes.c_int64 * (_STAMPS + 4 * threads))(self._data.data_ptr(), turns, passes)
        for _ in range(3):
            self._parallel_for(0, threads, 1, probe, words)
            stamps = struct.iter_unpack("4q", bytes(words)[8 * _STAMPS :])
            runs.append(sum(end - begin + (end_ns - begin_ns) / 1e9 for begin, begin_ns, end, end_ns in stamps))
        return max(min(runs) / threads, 1e-9)


def _upper_quartile(speeds: list[float]) -> float:
    """Other processes can only slow a probe."""
    return sorted(speeds)[len(speeds) * 3 // 4]


@contextmanager
def _timed_shares(code: Code) -> Iterator[Reg]:
    first, last, words = code.parameters

    def stamp(share: Reg, word: int) -> None:
        place = code.offset(words, "i64", code.binary("add", code.binary("mul", share, 4), word))
        code.call(code.imported("clock_gettime"), "i32", constant(time.CLOCK_MONOTONIC, "i32"), place)

    with code.loop(first, last) as loop:
        stamp(loop.counter, _STAMPS)
        yield loop.counter
        stamp(loop.counter, _STAMPS + 2)


def _accumulators(target: Target) -> int:
    return target.registers - 4


def _start() -> tuple[Code, Reg, Reg, Reg]:
    """`probe(first, last, words)` does those shares of the work."""
    code = Code("probe", ["i64", "i64", "ptr"])
    places = [code.offset(code.parameters[2], "i64", word) for word in (_DATA, _TURNS, _PASSES)]
    return code, code.load(places[0], "ptr"), code.load(places[1], "i64"), code.load(places[2], "i64")


def _keep(code: Code, values: list[Reg]) -> None:
    """Store results where LLVM must believe that they matter."""
    place = code.allocate(values[0].element, values[0].lanes)
    for value in values:
        code.statement(f"store volatile {value}, {place}, align 4")


def _multiplying(target: Target) -> str:
    """Independent multiply-adds that stay in registers."""
    (code, data, turns, _), lanes = _start(), target.vector_bytes // 4
    a, b, *sums = (code.load(code.offset(data, "float", at), "float", lanes) for at in range(_accumulators(target) + 2))
    with _timed_shares(code):
        with code.loop(0, turns, sums, maybe_empty=False, turns=1000) as loop:
            loop.carried = [code.intrinsic("fma", a, b, total) for total in loop.carried]
        _keep(code, loop.carried)
    return code.module()


def _reading(target: Target) -> str:
    """Each share reads its own part of the data, as a few streams for the prefetcher to follow."""
    (code, data, turns, passes), lanes = _start(), target.vector_bytes // 4
    length = code.binary("mul", turns, _VECTORS * lanes)
    with _timed_shares(code) as share, code.loop(0, passes, maybe_empty=False):
        own = code.offset(data, "i32", code.binary("mul", share, code.binary("mul", length, _STREAMS)))
        streams = [code.offset(own, "i32", code.binary("mul", length, at)) for at in range(_STREAMS)]
        starts = [code.offset(stream, "i32", at * lanes) for stream in streams for at in range(_VECTORS)]
        with code.loop(0, turns, [constant(0, "i32", lanes)] * len(starts), maybe_empty=False, turns=1000) as loop:
            step = code.binary("mul", loop.counter, _VECTORS * lanes)
            loaded = [code.load(code.offset(start, "i32", step), "i32", lanes) for start in starts]
            loop.carried = [code.binary("xor", *pair) for pair in zip(loop.carried, loaded, strict=True)]
        _keep(code, loop.carried)
    return code.module()
