"""Claiming a launch's tasks.

Each thread has a share, a run of tasks in the same place in every launch, so that its data stays in that core's cache.
A share is cut into chunks: half of it, half of the rest, and so on. Its owner claims them from the front, and thieves
from the back.

One word says what has been claimed of a share: the launch's number, the chunks from the front, and those from the back.
It only grows. A word of an earlier launch means that none has been claimed, so it is never reset, and one of a later
launch means that all have. Claims order no memory, as the barrier does that.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from firesteel.cpu.code import Reg
from firesteel.cpu.entry.flow import Flow

_COUNT_BITS = 4  # so a share has at most 15 chunks


class Split(NamedTuple):
    """How launch `number` is cut up."""

    number: Reg
    tasks: Reg
    shares: Reg
    most_chunks: Reg


@contextmanager
def each_claim(code: Flow, split: Split, share: Reg, word: Reg, stealing: bool) -> Iterator[tuple[Reg, Reg]]:
    """A loop over the chunks that this thread gets of `share`, each as a range of tasks, until none is left."""
    end = _boundary(code, split, code.add(share, 1))
    size = code.binary("sub", end, _boundary(code, split, share))
    chunks = code.intrinsic("smin", code.bit_length(size), split.most_chunks)  # none is empty
    unclaimed = code.binary("shl", split.number, 2 * _COUNT_BITS)

    def start_of(chunk: Reg) -> Reg:
        return code.select(
            code.compare("eq", chunk, chunks), end, code.binary("sub", end, code.binary("lshr", size, chunk))
        )

    with code.forever() as exhausted:
        old = code.atomic_load(word)
        counts = code.intrinsic("smax", code.binary("sub", old, unclaimed), 0)
        front, back = code.binary("lshr", counts, _COUNT_BITS), code.binary("and", counts, (1 << _COUNT_BITS) - 1)
        code.jump_if(code.compare("sge", code.add(front, back), chunks), exhausted)
        new = code.add(code.add(unclaimed, counts), 1 if stealing else 1 << _COUNT_BITS)
        with code.when(code.compare_and_swap(word, old, new)):
            chunk = code.binary("sub", code.add(chunks, -1), back) if stealing else front
            yield start_of(chunk), start_of(code.add(chunk, 1))


def _boundary(code: Flow, split: Split, share: Reg) -> Reg:
    """Rounding up gives the first share the most, so a lone task stays with the serial launches' data."""
    return code.binary("udiv", code.add(code.times(split.tasks, share), code.add(split.shares, -1)), split.shares)
