"""Filtering, selecting and sorting a list of integer keys, each with the place it came from. All are stable."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from firesteel.cpu.arithmetic import resize
from firesteel.cpu.code import Code, Reg, bytes_of, constant, constants

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS


class Entries(NamedTuple):
    """Two arrays, each with room for a vector past its end."""

    keys: Reg
    places: Reg


class Ordering:
    def __init__(self, code: Code, element: str, lanes: int) -> None:
        self.code, self.element, self.lanes = code, element, lanes
        self.highest = (1 << 8 * bytes_of(element) - 1) - 1

    def key_at(self, entries: Entries, at: Reg, lanes: int = 1) -> Reg:
        return self.code.load(self.code.offset(entries.keys, self.element, at), self.element, lanes)

    def place_at(self, entries: Entries, at: Reg) -> Reg:
        return self.code.load(self.code.offset(entries.places, "i64", at), "i64")

    def put(self, entries: Entries, at: Reg, key: Reg, place: Reg) -> None:
        self.code.store(self.code.offset(entries.keys, self.element, at), key)
        self.code.store(self.code.offset(entries.places, "i64", at), place)

    def keep_best(self, entries: Entries, count: Reg, wanted: Reg, limit: Reg) -> Reg:
        """Keep the keys up to `limit`, note their places, and count them. Ties stop once there are `wanted` entries."""
        code = self.code
        with self._vectors(count, [constant(0)]) as (start, kept):
            keys = self.key_at(entries, start, self.lanes)
            ties = code.binary("and", code.compare("eq", keys, limit), code.compare("slt", kept[0], wanted))
            best = code.binary("or", code.compare("slt", keys, limit), ties)
            bits = code.convert("zext", code.pure(f"i{self.lanes}", 1, f"bitcast {best} to i{self.lanes}", best), "i64")
            with code.loop(0, code.intrinsic("ctpop", bits), [bits, kept[0]], turns=2) as winners:
                bits, goal = winners.carried
                place = code.binary("add", start, code.named_intrinsic("cttz.i64", bits, bits, constant(0, "i1")))
                self.put(entries, goal, self.key_at(entries, place), place)
                is_real = code.convert("zext", code.compare("slt", place, count), "i64")
                winners.carried = [
                    code.binary("and", bits, code.binary("sub", bits, 1)),
                    code.binary("add", goal, is_real),
                ]
            kept[0] = winners.carried[1]
        return kept[0]

    def sort_by_rank(self, entries: Entries, count: Reg, result: Reg) -> None:
        """Write the places in order to `result`, by counting the keys that come before each. It takes no branches."""
        code, element, lanes = self.code, self.element, self.lanes
        slot = code.allocate(element, lanes)
        with self._vectors(count, []) as (start, _):
            keys = self.key_at(entries, start, lanes)
            own = code.binary("add", constants(range(lanes), element), resize(code, start, element))
            with code.loop(0, count, [constant(0, element, lanes), constant(0, element, lanes)]) as others:
                (ranks, at), other = others.carried, self.key_at(entries, others.counter)
                tied = code.binary("and", code.compare("eq", other, keys), code.compare("slt", at, own))
                before = code.binary("or", code.compare("slt", other, keys), tied)
                others.carried = [code.select(before, code.binary("add", ranks, 1), ranks), code.binary("add", at, 1)]
            code.store(slot, others.carried[0])
            with code.loop(0, code.intrinsic("smin", code.binary("sub", count, start), lanes)) as lane:
                rank = resize(code, code.load(code.offset(slot, element, lane.counter), element), "i64")
                place = self.place_at(entries, code.binary("add", start, lane.counter))
                code.store(code.offset(result, "i64", rank), place)

    def sort_by_digits(self, entries: Entries, spare: Entries, count: Reg) -> None:
        """A radix sort from the lowest digit up, which leaves the places in order in `spare`."""
        code, (lowest, bits) = self.code, self._range(entries, count)
        rounds = code.binary("udiv", code.binary("add", bits, DIGIT_BITS - 1), DIGIT_BITS)
        with code.loop(0, rounds, [*entries, *spare]) as turn:
            source, goal = Entries(*turn.carried[:2]), Entries(*turn.carried[2:])
            shift = code.binary("mul", turn.counter, DIGIT_BITS)
            counts = self._histogram(source, count, lowest, shift)
            with code.loop(0, DIGITS, [constant(0)], maybe_empty=False) as digits:
                counter = code.offset(counts, "i64", digits.counter)
                following = code.binary("add", digits.carried[0], code.load(counter, "i64"))
                code.store(counter, digits.carried[0])
                digits.carried = [following]
            with code.loop(0, count, turns=64) as each:
                key = self.key_at(source, each.counter)
                at = self._increment(counts, self._digit(key, lowest, shift))
                self.put(goal, at, key, self.place_at(source, each.counter))
            turn.carried = [*goal, *source]
        with code.when(code.compare("ne", turn.carried[1], spare.places)), self._vectors(count, []) as (start, _):
            places = code.load(code.offset(entries.places, "i64", start), "i64", self.lanes)
            code.store(code.offset(spare.places, "i64", start), places)

    def narrow(self, entries: Entries, count: Reg, rank: Reg, few: int) -> tuple[Reg, Reg]:
        """A radix select: drop entries until `few` are left around the one at `rank`. Return the new count and rank."""
        code, state = self.code, self.code.allocate("i64", 2)
        code.store(state, code.vector([count, rank]))
        with code.loop(0, bytes_of(self.element) * 8 // DIGIT_BITS + 1, maybe_empty=False):
            count, rank = (code.load(code.offset(state, "i64", at), "i64") for at in range(2))
            with code.when(code.compare("sgt", count, few)):
                lowest, bits = self._range(entries, count)
                shift = code.intrinsic("smax", code.binary("sub", bits, DIGIT_BITS), 0)
                digit, rank = self._digit_at(self._histogram(entries, count, lowest, shift), rank)
                is_tied = code.compare("eq", bits, 0)  # all keys are equal, so the one at `rank` is the answer
                span = code.select(is_tied, rank, 0), code.select(is_tied, code.binary("add", rank, 1), count)
                with code.loop(*span, [constant(0)], turns=64) as each:
                    key, (kept,) = self.key_at(entries, each.counter), each.carried
                    self.put(entries, kept, key, self.place_at(entries, each.counter))
                    stays = code.compare("eq", self._digit(key, lowest, shift), digit)
                    each.carried = [code.binary("add", kept, code.convert("zext", stays, "i64"))]
                code.store(state, each.carried[0])
                code.store(code.offset(state, "i64", 1), code.select(is_tied, 0, rank))
        return code.load(state, "i64"), code.load(code.offset(state, "i64", 1), "i64")

    def _digit_at(self, counts: Reg, rank: Reg) -> tuple[Reg, Reg]:
        """The digit of the entry at `rank`, and its rank among those with that digit."""
        code = self.code
        with code.loop(0, DIGITS, [constant(0)] * 3, maybe_empty=False) as digits:
            total, digit, before = digits.carried
            total = code.binary("add", total, code.load(code.offset(counts, "i64", digits.counter), "i64"))
            is_below = code.compare("sle", total, rank)
            digit = code.binary("add", digit, code.convert("zext", is_below, "i64"))
            digits.carried = [total, digit, code.select(is_below, total, before)]
        return digits.carried[1], code.binary("sub", rank, digits.carried[2])

    def _range(self, entries: Entries, count: Reg) -> tuple[Reg, Reg]:
        """The lowest key, and how many bits the others need once it is taken off."""
        code, element, lanes, first = self.code, self.element, self.lanes, self.key_at(entries, constant(0))
        code.store(code.offset(entries.keys, element, count), code.splat(first, lanes))  # pads the last vector
        with self._vectors(count, [code.splat(first, lanes)] * 2) as (start, ends):
            keys = self.key_at(entries, start, lanes)
            ends[:] = code.intrinsic("smin", ends[0], keys), code.intrinsic("smax", ends[1], keys)
        lowest, highest = self.folded("smin", ends[0]), self.folded("smax", ends[1])
        spread = resize(code, code.binary("sub", highest, lowest), "i64", signed=False)
        return lowest, code.binary("sub", 64, code.named_intrinsic("ctlz.i64", spread, spread, constant(0, "i1")))

    def folded(self, op: str, x: Reg, lanes: int = 1) -> Reg:
        """The halves of `x` combined until it has `lanes`."""
        while x.lanes > lanes:
            half = x.lanes // 2
            x = self.code.intrinsic(
                op, self.code.shuffle(x, x, range(half)), self.code.shuffle(x, x, range(half, x.lanes))
            )
        return x

    def _digit(self, key: Reg, lowest: Reg, shift: Reg) -> Reg:
        code = self.code
        above = resize(code, code.binary("sub", key, lowest), "i64", signed=False)
        return code.binary("and", code.binary("lshr", above, shift), DIGITS - 1)

    def _histogram(self, entries: Entries, count: Reg, lowest: Reg, shift: Reg) -> Reg:
        code, counts = self.code, self.code.allocate("i64", DIGITS)
        with self._vectors(constant(DIGITS), []) as (start, _):
            code.store(code.offset(counts, "i64", start), constant(0, "i64", self.lanes))
        with code.loop(0, count, turns=64) as each:
            self._increment(counts, self._digit(self.key_at(entries, each.counter), lowest, shift))
        return counts

    def _increment(self, counts: Reg, digit: Reg) -> Reg:
        counter = self.code.offset(counts, "i64", digit)
        old = self.code.load(counter, "i64")
        self.code.store(counter, self.code.binary("add", old, 1))
        return old

    @contextmanager
    def _vectors(self, count: Reg, carried: list[Reg]) -> Iterator[tuple[Reg, list[Reg]]]:
        """A loop over where each vector of `count` elements starts. The body may assign to items of `carried`."""
        code = self.code
        with code.loop(0, code.binary("udiv", code.binary("add", count, self.lanes - 1), self.lanes), carried) as loop:
            carried[:] = loop.carried
            yield code.binary("mul", loop.counter, self.lanes), carried
            loop.carried = list(carried)
        carried[:] = loop.carried
