"""One arena for all intermediate values, in which a slot is used again once its value is dead."""

from firesteel.ir.cost import Hints, guess
from firesteel.ir.index import Index, ceildiv, most, terms

ALIGNMENT = 64
CANDIDATES = 16  # how many of the last freed slots to consider; they are the likeliest to be in cache


class Arena:
    def __init__(self, hints: Hints) -> None:
        self._hints = hints
        self._sizes: list[Index] = []
        self._guesses: list[int] = []
        self._free: list[int] = []

    def take(self, size: Index) -> int:
        """A slot of at least `size` bytes: the tightest that fits, or else the largest one, grown."""
        wanted = guess(size, self._hints)
        recent = range(len(self._free) - 1, max(-1, len(self._free) - 1 - CANDIDATES), -1)
        if not recent:
            self._sizes.append(size)
            self._guesses.append(wanted)
            return len(self._sizes) - 1

        def misfit(at: int) -> tuple[bool, int]:
            room = self._guesses[self._free[at]]
            return room < wanted, abs(room - wanted)

        slot = self._free.pop(min(recent, key=misfit))
        self._sizes[slot] = most(self._sizes[slot], size)
        self._guesses[slot] = max(self._guesses[slot], wanted)
        return slot

    def release(self, slot: int) -> None:
        self._free.append(slot)

    def offsets(self) -> list[Index]:
        """Where each slot starts, and then where the last one ends."""
        offsets: list[Index] = [0]
        for size in self._sizes:
            offsets.append(offsets[-1] + _aligned(size))
        return offsets


def _aligned(size: Index) -> Index:
    """`size` rounded up to `ALIGNMENT`. Multiples of it are split off first, so many sizes share the rounded rest."""
    scales, constant = terms(size)
    rest = sum((term * (scale % ALIGNMENT) for term, scale in scales.items()), constant % ALIGNMENT)
    return size - rest + ceildiv(rest, ALIGNMENT) * ALIGNMENT
