"""Which keys attention skips for a block of queries, and the check that skipping them has changed nothing.

A hidden key can still count: its weight of zero times an infinite value is NaN, and a row whose mask is very
negative throughout is not hidden at all. So a block of queries that fails the check is done again with every key.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from math import inf
from typing import Any

from firesteel.cpu.arithmetic import ELEMENTS, any_lane, ordered_extreme, resize
from firesteel.cpu.code import Reg, constant, constants
from firesteel.cpu.memory import pointer_to
from firesteel.cpu.point import Point
from firesteel.cpu.reductions import fold_lanes
from firesteel.cpu.schedule import Blocks
from firesteel.cpu.tiles import TileRange, flat, get, put
from firesteel.ir import scalar
from firesteel.ir.dtypes import BOOL, F32, I32, I64
from firesteel.ir.index import Formula, Index, ceildiv, least, most
from firesteel.ir.lanes import step_cost
from firesteel.ir.node import walk
from firesteel.ir.scalar import Scalar
from firesteel.ir.tiling import AttentionParts

HIDDEN = -1e4  # an additive mask of at most this probably hides its key
UNDERFLOW = 750  # a score this far below the largest has a weight of zero
EAGER_KEY_BLOCK = 512  # under a causal mask, eager skips only whole blocks of this many keys
_START, _STOP, _SKIPPED, _FAILED, _WORDS = range(5)  # the state of a block of queries


def is_causal(parts: AttentionParts) -> bool:
    return parts.node.visible != parts.node.key.extent


def mask_of(parts: AttentionParts) -> Scalar | None:
    """The boolean or additive mask in the score, if it can hide some keys and not others."""
    score, key = parts.node.args[0], parts.node.key
    if score.op == "where" and score.args[2] is scalar.const(-inf, score.dtype):
        mask = score.args[0]
    elif score.op == "add" and _is_scaled_product(parts, score.args[0]):
        mask = score.args[1]
    else:
        return None
    return mask if key in mask.free and parts.product not in walk([mask]) else None


def _is_scaled_product(parts: AttentionParts, x: Scalar) -> bool:
    if x.op == "mul" and x.args[1].free.isdisjoint({parts.query, parts.node.key}):
        x = x.args[0]
    return x is parts.product


def skipping_blocks(parts: AttentionParts, lanes: int, query_blocks: int) -> Blocks:
    if mask_of(parts) is None and not is_causal(parts):
        return {}
    dtype = parts.node.dtype
    return {"states": (I64, _WORDS * query_blocks), "ceilings": (dtype, lanes * query_blocks)}


class Skipping:
    """`block` is the place in its task of the block of queries at hand."""

    def __init__(self, point: Point, parts: AttentionParts, lanes: int, scratch: Mapping[Any, int]) -> None:
        self.frame, self.code, self.parts, self.lanes, self.scratch = point.frame, point.code, parts, lanes, scratch
        self.key, self.mask, self.active = parts.node.key, mask_of(parts), "states" in scratch
        self.is_additive = self.mask is not None and self.mask.dtype != BOOL
        self.lowest = constant(-inf, ELEMENTS[parts.node.dtype], lanes)
        self.attempt: Index = 0
        self.block: Index = 0
        if self.active:
            self.again, self.measured, self.edges = (self.code.allocate("i64", count) for count in (1, 1, 2))
            self.largest = self.code.allocate(self.lowest.element, 1)
            self.code.store(self.measured, constant(-1))

    def attempts(self) -> Iterator[None]:
        """A loop with a second turn only if a block of queries has failed its check."""
        if not self.active:
            yield
            return
        self.code.store(self.again, constant(1))
        for attempt in self.frame.steps(2):
            self.attempt = attempt
            with self.code.when(self._is_set(self.again)):
                self.code.store(self.again, constant(0))
                yield

    def when_pending(self, task: Point) -> AbstractContextManager[None]:
        """Only if the block of queries takes part in this attempt."""
        if not self.active:
            return nullcontext()
        return self.code.when(self.code.select(self._is_first(), constant(1, "i1"), self._flag(task, _FAILED)))

    def begin(self, task: Point) -> None:
        if self.active:
            self.code.store(self._word(task, _SKIPPED), constant(is_causal(self.parts)))
            put(task, self.scratch["ceilings"], self.block * self.lanes, self.lowest)

    def seen_by(self, task: Point, queries: TileRange) -> Index:
        """How many keys a causal mask leaves to `queries`."""
        if not is_causal(self.parts):
            return self.key.extent
        ends = queries.start, queries.start + queries.length - 1
        seen = most(*(task.at({queries.variable: at}).bound(self.parts.node.visible) for at in ends))
        seen = most(seen, self.attempt * ceildiv(seen, EAGER_KEY_BLOCK) * EAGER_KEY_BLOCK)
        return self.frame.named(least(seen, self.key.extent), self.key.extent + 1)

    # Trimming a block of keys

    def needed(self, task: Point, blocks: Iterator[TileRange], keys: TileRange) -> Iterator[TileRange]:
        """Trim `keys` for each of the task's blocks of queries, and give the run that covers them all, if any."""
        if self.mask is None:
            yield keys
            return
        code, ends = self.code, [self.code.allocate("i64", 1) for _ in range(2)]
        for end, nothing in zip(ends, (keys.most, 0), strict=True):
            code.store(end, constant(nothing))
        for queries in blocks:
            with self.when_pending(task):
                edges = self._trim(task, queries, keys)
                for end, word, op, edge in zip(ends, (_START, _STOP), ("smin", "smax"), edges, strict=True):
                    code.store(self._word(task, word), edge)
                    code.store(end, code.intrinsic(op, code.load(end, "i64"), edge))
        yield from self._run(keys, *(code.load(end, "i64") for end in ends))

    def shown(self, task: Point, queries: TileRange, keys: TileRange) -> Iterator[TileRange]:
        """The run of `keys` that `queries` need, if any."""
        if not self.active:
            yield keys
            return
        with self.when_pending(task):
            if self.mask is not None:
                yield from self._run(keys, *(self.code.load(self._word(task, at), "i64") for at in (_START, _STOP)))
            else:
                stop = least(keys.length, self.seen_by(task, queries) - keys.start)
                yield from self._run(keys, None, self.frame.integer(stop))

    def _run(self, keys: TileRange, start: Reg | None, stop: Reg) -> Iterator[TileRange]:
        length = stop if start is None else self.code.binary("sub", stop, start)
        with self.code.when(self.code.compare("sgt", length, 0)):
            skipped = 0 if start is None else self.frame.variable(start, keys.most)
            yield keys._replace(start=keys.start + skipped, length=self.frame.variable(length, keys.most + 1))

    def _trim(self, task: Point, queries: TileRange, keys: TileRange) -> tuple[Reg, Reg]:
        """Where in `keys` those that some query sees start and stop. It searches inwards from each end."""
        code, frame, lanes = self.code, self.frame, self.lanes
        vectors, length = ceildiv(keys.length, lanes), frame.integer(keys.length)
        for side in frame.steps(2):
            # One element settles it for a mask that hides nothing.
            corner = {x.variable: x.start + side * (x.length - 1) for x in (queries, keys)}
            whole = code.binary("or", task.at(corner).value(self._shows()), code.binary("xor", self._is_first(), 1))
            edge = code.offset(self.edges, "i64", frame.integer(side))
            code.store(edge, code.select(whole, constant(0), -1))  # how many keys are hidden at this end
            is_empty = code.compare("slt", code.load(self.edges, "i64"), 0)
            is_settled = code.binary("or", whole, code.binary("and", is_empty, task.nonnegative(side - 1)))
            with code.when(code.binary("xor", is_settled, 1)):
                for step in frame.steps(ceildiv(keys.most, lanes), 0, vectors):
                    with code.when(code.compare("slt", code.load(edge, "i64"), 0)):
                        at = frame.named(step + side * (vectors - 1 - 2 * step), ceildiv(keys.most, lanes)) * lanes
                        self._search(task, queries, keys, at, side, edge)
        before, after = (code.load(code.offset(self.edges, "i64", side), "i64") for side in range(2))
        skipped, word = code.binary("or", before, after), self._word(task, _SKIPPED)
        code.store(word, code.binary("or", code.load(word, "i64"), skipped))
        is_empty = code.compare("slt", before, 0)
        return code.select(is_empty, keys.most, before), code.select(is_empty, 0, code.binary("sub", length, after))

    def _search(self, task: Point, queries: TileRange, keys: TileRange, at: Index, side: Index, edge: Reg) -> None:
        """Set `edge` if a query sees one of the vector of keys at `at`, and raise the ceiling over the hidden ones."""
        assert self.mask is not None
        code, frame, lanes, query = self.code, self.frame, self.lanes, queries.variable
        line, found = task.across(self.key, keys.start + at, lanes), [constant(0, "i1", lanes), self.lowest]
        for row in frame.steps(queries.most, 0, queries.length if query in self.mask.free else 1, found):
            point = line.at({query: queries.start + row})
            found[0] = code.binary("or", found[0], point.vector(self._shows()))
            if self.is_additive:
                found[1] = ordered_extreme(code, "max", found[1], point.vector(self.mask))
        first, last = (resize(code, frame.integer(index), "i32") for index in (at, keys.length - 1))
        before = code.binary("add", constants(range(lanes), "i32"), first)  # how many keys lie before each lane
        after = code.binary("sub", last, before)
        inside = code.compare("sge", after, 0)
        shown = code.binary("and", found[0], inside)
        if self.is_additive:
            hidden, place = code.binary("xor", shown, inside), (self.scratch["ceilings"], self.block * lanes)
            ceiling = get(task, *place, self.lowest)
            put(task, *place, code.select(hidden, ordered_extreme(code, "max", ceiling, found[1]), ceiling))
        with code.when(any_lane(code, shown)):
            distances = code.select(shown, code.select(task.nonnegative(-side), before, after), keys.most)
            code.store(edge, code.convert("zext", fold_lanes(code, "min", I32, distances), "i64"))

    def _shows(self) -> Scalar:
        assert self.mask is not None
        return ~(self.mask <= HIDDEN) if self.is_additive else self.mask

    # Checking

    def check(self, task: Point, queries: TileRange, tops: int) -> None:
        """Ask for another attempt unless the skipped keys have finite values, and scores far below those in `tops`."""
        code, lanes, failed = self.code, self.lanes, self._word(task, _FAILED)
        code.store(failed, constant(0))
        with code.when(code.binary("and", self._is_first(), self._flag(task, _SKIPPED))):
            limit = self._highest_skipped(task, queries)
            doubts = [constant(0, "i1", lanes)]
            for at in self.frame.steps(queries.most // lanes, 0, ceildiv(queries.length, lanes), doubts):
                gap = code.binary("fsub", get(task, tops, at * lanes, self.lowest), limit)
                tail = task.across(queries.variable, queries.start + at * lanes, lanes).tail
                is_near = code.compare("ule", gap, UNDERFLOW)
                doubts[0] = code.binary("or", doubts[0], code.binary("and", is_near, tail) if tail else is_near)
            with code.when(code.binary("and", any_lane(code, doubts[0]), code.compare("une", limit, -inf))):
                code.store(failed, constant(1))
                code.store(self.again, constant(1))

    def _highest_skipped(self, task: Point, queries: TileRange) -> Reg:
        """A bound on the skipped scores. It is NaN or infinite if an operand that matters is."""
        code, parts, (depth,) = self.code, self.parts, self.parts.product.bound
        keys, head = TileRange(self.key, 0, self.key.extent, 0), task.integer(task.bound(flat(parts.batch)))
        with code.when(code.compare("ne", code.load(self.measured, "i64"), head)):  # a head's tasks share this
            largest = code.binary("fmul", self._magnitude(task, parts.node.args[1], keys, parts.feature), 0)
            if self.is_additive:
                largest = code.binary("fadd", largest, self._magnitude(task, parts.keys, keys, depth))
            code.store(self.largest, largest)
            code.store(self.measured, head)
        bound, dtype = code.load(self.largest, self.lowest.element), parts.node.dtype
        if not self.is_additive:
            return code.binary("fadd", bound, -inf)
        bound = code.binary("fmul", bound, self._magnitude(task, parts.queries, queries, depth))
        bound = code.binary("fmul", bound, 2 * (depth.high + 1))  # doubled to cover rounding
        bound = task.at({}).knowing(parts.product, bound).value(abs(parts.node.args[0].args[0]))
        ceiling = get(task, self.scratch["ceilings"], self.block * self.lanes, self.lowest)
        return code.binary("fadd", fold_lanes(code, "max", dtype, ceiling), bound)

    def _magnitude(self, task: Point, x: Scalar, rows: TileRange, column: Formula) -> Reg:
        """The largest absolute value of `x`. As integers the bits are in the same order, with NaN last."""
        code, frame, lanes, whole = self.code, self.frame, self.lanes, I32 if x.dtype == F32 else I64
        outer, inner, nodes = rows, TileRange(column, 0, column.extent, 0), walk([x])
        if step_cost(nodes, column, lanes) > step_cost(nodes, rows.variable, lanes) + lanes:
            outer, inner = inner, outer
        top = [constant(0, ELEMENTS[whole], lanes)]
        for row in frame.steps(outer.variable.extent, 0, outer.length, top):
            line = task.at({outer.variable: outer.start + row})
            for at in frame.steps(ceildiv(inner.variable.extent, lanes), 0, ceildiv(inner.length, lanes), top):
                point = line.across(inner.variable, inner.start + at * lanes, lanes)
                bits = point.vector(scalar.bitcast(abs(x), whole))
                top[0] = code.intrinsic("smax", top[0], code.select(point.tail, bits, 0) if point.tail else bits)
        return code.reinterpret(fold_lanes(code, "max", whole, top[0]), self.lowest.element)

    # The state

    def _word(self, task: Point, word: int) -> Reg:
        return pointer_to(task, self.scratch["states"], "i64", self.block * _WORDS + word)

    def _flag(self, task: Point, word: int) -> Reg:
        return self._is_set(self._word(task, word))

    def _is_set(self, pointer: Reg) -> Reg:
        return self.code.compare("ne", self.code.load(pointer, "i64"), 0)

    def _is_first(self) -> Reg:
        return self.code.compare("eq", self.frame.integer(self.attempt), 0)
