"""Attention for a block of queries at a time, with a softmax that is updated block of keys by block.

Scores are kept with the queries across the lanes, so that the softmax needs no sum across a vector.
A task takes several blocks of queries, which share its copy of the values, and of the keys if those need one.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from math import inf
from typing import Any, ClassVar, Self

from firesteel.cpu.arithmetic import ELEMENTS, ordered_extreme
from firesteel.cpu.code import Reg, constant
from firesteel.cpu.dots import add_products
from firesteel.cpu.memory import pointer_to
from firesteel.cpu.point import Point
from firesteel.cpu.schedule import BLOCK_BYTES, WORTH_THREADS, Blocks, Choices, CpuSchedule, may_grow
from firesteel.cpu.skipping import Skipping, is_causal, skipping_blocks
from firesteel.cpu.stores import emit_stores
from firesteel.cpu.tiles import TileRange, copy_block, get, most_rows, put, unroll_factor, unrolled
from firesteel.ir import dtypes, scalar
from firesteel.ir.cost import Hints, ceil, guess, points
from firesteel.ir.elementary import exp_of_nonpositive
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Formula, Index, ceildiv, least, most, stride_along
from firesteel.ir.kernel import Kernel, stores_reading
from firesteel.ir.lanes import TYPICAL_SIZE
from firesteel.ir.node import rewrite, walk
from firesteel.ir.scalar import Scalar
from firesteel.ir.schedule import Problem
from firesteel.ir.tiling import AttentionParts, attention_of

KEY_BLOCK = 128  # so that a block's values stay in the first cache
QUERY_BLOCKS = 8  # the most per task
_KEPT = ("queries", "results", "tops", "totals")  # by each block of queries, from one block of keys to the next


@frozen
class Attention(CpuSchedule):
    algorithm: ClassVar[str] = "attention"
    anchor: ClassVar[str] = "attention"
    tile_fields: ClassVar[tuple[str, ...]] = ("rows", "vectors")

    rows: int = 1  # of a tile of scores; a tile of results has about as many sums
    vectors: int = 1  # of queries, in a block and in a tile of scores
    column_block: int = 1  # the most vectors of features in a tile of results
    row_block: int = 1  # blocks of queries in one task
    depth_block: int = 0  # keys in a block
    unroll: int = 1

    @classmethod
    def default(cls, problem: Problem) -> Self | None:
        kernel, target, hints = problem
        parts = attention_of(kernel)
        if parts is None:
            return None
        size = dtypes.BYTES[parts.node.dtype]
        lanes, widest = target.vector_bytes // size, 4 if target.registers >= 32 else 2
        needed = ceil(guess(parts.query.extent, hints), lanes) if isinstance(parts.query.extent, int) else widest
        key, (depth,) = parts.node.key, parts.product.bound
        # A causal mask hides half of the square on the diagonal, so a narrow block wastes less of a short sequence.
        is_short = is_causal(parts) and guess(key.extent, hints) <= 4 * widest * lanes
        counts = range(2 if is_short else widest, 0, -1)
        vectors = min(counts, key=lambda count: ceil(needed, count) * (max(count, 2) + 0.6))
        row_bytes = (max(points([depth], hints), points([parts.feature], hints)) + lanes) * size
        if row_bytes * lanes * vectors > BLOCK_BYTES:
            return None
        key_block = min(KEY_BLOCK, BLOCK_BYTES // 2 // row_bytes)
        if isinstance(key.extent, int):
            key_block = ceil(key.extent, ceil(key.extent, key_block))
        large = points([*kernel.axes, key], hints) * 2 > WORTH_THREADS * lanes
        parallel = target.threads > 1 and (large or may_grow(kernel))
        fewest = ceil(WORTH_THREADS * lanes, 2 * max(guess(key.extent, hints), TYPICAL_SIZE)) * (parallel and not large)
        rows = {4: 4, 3: 6}.get(vectors, min(8, most_rows(target, 2)))
        unroll = unroll_factor(points([*kernel.axes, key], hints) // lanes)
        tallest = min(QUERY_BLOCKS, BLOCK_BYTES // (2 * row_bytes * lanes * vectors))
        row_block = _query_blocks(parts, lanes * vectors, tallest, target.threads if parallel else 1, hints)
        return cls(lanes, parallel, fewest, rows, vectors, widest, row_block, key_block, unroll)

    def task_grid(self, kernel: Kernel) -> tuple[Index, ...]:
        parts, queries = _parts_of(kernel), self.lanes * self.vectors * self.row_block
        return (*(axis.extent for axis in parts.batch), ceildiv(parts.query.extent, queries))

    def feature_tiles(self, parts: AttentionParts) -> tuple[int, int]:
        """How many register tiles cover the features, and the features in each."""
        features = int(parts.feature.high) + 1
        panels = ceil(features, self.lanes * self.column_block)
        return panels, _rounded(ceil(features, panels), self.lanes)

    def result_rows(self, parts: AttentionParts) -> int:
        """Of a tile of results. A narrow head needs a tall tile to hide the latency of its sums."""
        return max(1, min(8, self.rows * max(self.vectors, 2) * self.lanes // self.feature_tiles(parts)[1]))

    def score_pitch(self, parts: AttentionParts) -> int:
        """An odd number of vectors spreads a column over all the sets of the cache, but no tile may read the gap."""
        width = self.vectors * self.lanes
        return width if width % self.result_rows(parts) else (self.vectors | 1) * self.lanes

    def blocks(self, kernel: Kernel) -> Blocks:
        parts, lanes, width = _parts_of(kernel), self.lanes, self.lanes * self.vectors
        (panels, panel), depth = self.feature_tiles(parts), int(parts.product.bound[0].high) + 1
        keys, features = self.depth_block + lanes + self.rows, panels * panel
        lengths = {"values": keys * features, "scores": keys * self.score_pitch(parts), "fades": width + 2 * lanes}
        lengths |= {} if _is_in_place(parts) else {"keys": keys * _rounded(depth, lanes)}
        kept = (depth + lanes) * width, _rounded(width, self.result_rows(parts)) * features, width, width
        lengths |= {name: length * self.row_block for name, length in zip(_KEPT, kept, strict=True)}
        blocks: dict[Any, Any] = {name: (parts.node.dtype, length) for name, length in lengths.items()}
        blocks |= {mask: (mask.dtype, keys * width) for mask in _masks(parts)}
        return blocks | dict(skipping_blocks(parts, lanes, self.row_block))

    def choices(self, problem: Problem) -> Choices:
        return {
            "parallel": self.thread_choices(problem),
            "rows": range(2, 9),
            "vectors": range(1, 7),
            "column_block": range(1, 7),
            "row_block": range(1, 9),
            "depth_block": sorted({16, 32, 64, 128, 256, 512, self.depth_block}),
            "unroll": (1, 2, 4),
        }

    def repaired(self, problem: Problem) -> Self:
        keys, block = _parts_of(problem.kernel).node.key.extent, self.depth_block
        rows = min(self.rows, most_rows(problem.target, max(self.vectors, 2)))
        return replace(self, rows=rows, depth_block=ceil(keys, ceil(keys, block)) if isinstance(keys, int) else block)

    def emit(self, point: Point, kernel: Kernel, scratch: Mapping[Any, int]) -> None:
        _AttentionEmitter(point, kernel, self, scratch).emit(point)


def _parts_of(kernel: Kernel) -> AttentionParts:
    parts = attention_of(kernel)
    assert parts is not None
    return parts


def _masks(parts: AttentionParts) -> list[Scalar]:
    """The loads in the score that have a row for each query, and so are transposed first."""
    nodes = walk(parts.node.args[:1], lambda x: isinstance(x, Scalar) and x.op not in ("dot", "guard", "reduce"))
    return [node for node in nodes if node.op == "load" and {parts.query, parts.node.key} <= node.free]


def _is_in_place(parts: AttentionParts) -> bool:
    """Whether the keys need no copy. Each is read once for a block of queries, whereas the values are read often."""
    return parts.keys.op == "load" and stride_along(parts.keys.args[1], parts.product.bound[0]) == 1


def _query_blocks(parts: AttentionParts, width: int, tallest: int, threads: int, hints: Hints) -> int:
    """How many query blocks share a task's copy of the keys and values. The copy costs about as much as 8 queries."""
    length = parts.query.extent
    blocks = ceil(length if isinstance(length, int) else max(guess(length, hints), TYPICAL_SIZE), width)

    def time(each: int) -> int:
        return ceil(points(parts.batch, hints) * ceil(blocks, each), threads) * (each * width + 8)

    return min(range(1, max(1, tallest) + 1), key=time)


def _rounded(count: int, step: int) -> int:
    return ceil(count, step) * step


class _AttentionEmitter:
    def __init__(self, point: Point, kernel: Kernel, schedule: Attention, scratch: Mapping[Any, int]) -> None:
        parts, lanes, blocks = _parts_of(kernel), schedule.lanes, schedule.blocks(kernel)
        self.frame, self.code, self.kernel, self.schedule, self.parts = point.frame, point.code, kernel, schedule, parts
        self.dtype, self.key, (self.depth,) = parts.node.dtype, parts.node.key, parts.product.bound
        self.zero = constant(0, ELEMENTS[self.dtype], lanes)
        self.width = lanes * schedule.vectors  # queries in a block
        panels, self.panel = schedule.feature_tiles(parts)
        self.features, self.depths = panels * self.panel, _rounded(int(self.depth.high) + 1, lanes)
        self.values, self.scores, self.fades = (scratch[name] for name in ("values", "scores", "fades"))
        self.keys, self.pitch = scratch.get("keys"), schedule.score_pitch(parts)
        self.masks = {mask: scratch[mask] for mask in _masks(parts)}
        self.kept = [(scratch[name], blocks[name][1] // schedule.row_block) for name in _KEPT]
        self.has_one_block = self.key.high < schedule.depth_block  # of keys, so that nothing is ever rescaled
        self.skipping = Skipping(point, parts, lanes, scratch)

    def emit(self, point: Point) -> None:
        frame, skipping, size = self.frame, self.skipping, self.schedule.depth_block
        for *batch, number in frame.tasks(self.schedule.task_grid(self.kernel)):
            task = point.at(dict(zip(self.parts.batch, batch, strict=True)))
            for _ in skipping.attempts():
                for queries in self.query_blocks(task, number):
                    with skipping.when_pending(task):
                        self.begin(task, queries)
                seen = skipping.seen_by(task, self.query_span(number, self.width * self.schedule.row_block))
                for at in frame.steps(ceildiv(self.key.extent, size), 0, ceildiv(seen, size)):
                    length = size if seen % size == 0 else least(size, seen - at * size)
                    self.attend(task, number, TileRange(self.key, at * size, length, size))
                for queries in self.query_blocks(task, number) if skipping.active else ():
                    skipping.check(task, queries, self.tops)
            for queries in self.query_blocks(task, number):
                self.finish(task, queries)

    def attend(self, task: Point, number: Index, block: TileRange) -> None:
        """Take one block of keys into the results of the task's queries."""
        parts, lanes = self.parts, self.schedule.lanes
        for copied in self.skipping.needed(task, self.query_blocks(task, number), block):
            if self.keys is not None:
                copy_block(task, parts.keys, copied, _whole(self.depth, self.depths), lanes, self.keys, 0)
            copy_block(task, parts.node.args[1], copied, _whole(parts.feature, self.features), lanes, self.values, 0)
            for queries in self.query_blocks(task, number):
                for keys in self.skipping.shown(task, queries, block):
                    self.multiply_keys(task, keys, copied.start)
                    self.softmax(task, queries, keys)
                    self.multiply_values(task, queries, keys, copied.start)

    def query_span(self, number: Index, size: int) -> TileRange:
        return TileRange.within(self.parts.query, number * size, size)

    def query_blocks(self, task: Point, number: Index) -> Iterator[TileRange]:
        """A loop over the task's blocks of queries, which points `queries`, `results`, `tops` and `totals` at each."""
        frame, each, blocks = self.frame, self.schedule.row_block, ceildiv(self.parts.query.extent, self.width)
        for at in frame.steps(each, 0, each if blocks % each == 0 else least(each, blocks - number * each)):
            starts = (pointer_to(task, buffer, self.zero.element, at * size) for buffer, size in self.kept)
            self.queries, self.results, self.tops, self.totals = map(frame.buffer_at, starts)
            self.skipping.block = at
            yield self.query_span(number if each == 1 else frame.named(number * each + at, blocks), self.width)

    def begin(self, task: Point, queries: TileRange) -> None:
        lanes = self.schedule.lanes
        if queries.length != self.width:
            with self.code.when(task.nonnegative(self.width - lanes - queries.length)):
                self.fill(task, self.queries, self.depth.extent * self.width, 0)
        depth = _whole(self.depth, int(self.depth.high) + 1)
        copy_block(task, self.parts.queries, depth, queries, lanes, self.queries, 0)
        if not self.has_one_block:
            self.fill(task, self.results, self.kept[_KEPT.index("results")][1], 0)
        self.fill(task, self.tops, self.width, -inf)
        self.fill(task, self.totals, self.width, 0)
        self.skipping.begin(task)

    def fill(self, task: Point, buffer: int, count: Index, number: float) -> None:
        lanes = self.schedule.lanes
        for at in self.frame.steps(count // lanes):
            put(task, buffer, at * lanes, constant(number, self.zero.element, lanes))

    def multiply_keys(self, task: Point, keys: TileRange, first_copied: Index) -> None:
        frame, height, starts = self.frame, self.schedule.rows, range(0, self.width, self.schedule.lanes)
        left = self.parts.keys
        if self.keys is not None:
            left = scalar.load(self.keys, self.dtype, (self.key - first_copied) * self.depths + self.depth)
        for tile in frame.steps(ceildiv(keys.most, height), 0, ceildiv(keys.length, height)):
            places = [keys.start + tile * height + i for i in range(height)]
            if self.keys is None and keys.length % height != 0:
                places = [frame.named(least(place, self.key.extent - 1), self.key.extent) for place in places]
            sums = [self.zero] * (height * len(starts))
            for at, _ in unrolled(task, self.depth.extent, self.depth.extent, self.schedule.unroll, sums):
                columns = [get(task, self.queries, at * self.width + start, self.zero) for start in starts]
                rows = [task.at({self.key: place, self.depth: at}) for place in places]
                add_products(self.code, sums, (row.value(left) for row in rows), columns)
            for (i, start), total in zip(product(range(height), starts), sums, strict=True):
                put(task, self.scores, (tile * height + i) * self.pitch + start, total)

    def score(self, task: Point, queries: TileRange, keys: TileRange) -> Scalar:
        """The score, on the stored products."""
        parts, row, column = self.parts, self.key - keys.start, self.parts.query - queries.start
        score, _, visible = parts.node.args[:3]
        done = {parts.product: scalar.load(self.scores, self.dtype, row * self.pitch + column)}
        for mask, buffer in self.masks.items():
            copy_block(task, mask, keys, queries, self.schedule.lanes, buffer, 0)
            done[mask] = scalar.load(buffer, mask.dtype, row * self.width + column)
        score = rewrite(score, done, lambda node: isinstance(node, Scalar))
        return scalar.where(self.key < visible, score, -inf)

    def softmax(self, task: Point, queries: TileRange, keys: TileRange) -> None:
        """Turn products into weights, and store the factor that rescales earlier ones to the new maximum.

        A turn of each loop takes all the vectors of queries, whose chains of operations overlap.
        """
        code, starts = self.code, range(0, self.width, self.schedule.lanes)
        olds = [get(task, self.tops, at, self.zero) for at in starts]
        shifts, totals = [], [self.zero] * len(starts)
        for i, (at, top) in enumerate(zip(starts, self.scale_and_mask(task, queries, keys, olds), strict=True)):
            shifts.append(code.select(code.compare("oeq", top, -inf), 0, top))
            put(task, self.tops, at, top)
            if not self.has_one_block:
                fade = self.weight(task, olds[i], shifts[i])
                put(task, self.fades, at, fade)
                totals[i] = code.binary("fmul", get(task, self.totals, at, self.zero), fade)
        for key in self.frame.steps(keys.most, 0, keys.length, totals):
            for i, at in enumerate(starts):
                weight = self.weight(task, get(task, self.scores, key * self.pitch + at, self.zero), shifts[i])
                put(task, self.scores, key * self.pitch + at, weight)
                totals[i] = code.binary("fadd", totals[i], weight)
        for at, total in zip(starts, totals, strict=True):
            put(task, self.totals, at, total)

    def weight(self, task: Point, score: Reg, shift: Reg) -> Reg:
        gap = scalar.load(self.scores, self.dtype, 0)  # stands for the register
        return task.at({}).knowing(gap, self.code.binary("fsub", score, shift)).value(exp_of_nonpositive(gap))

    def scale_and_mask(self, task: Point, queries: TileRange, keys: TileRange, tops: list[Reg]) -> list[Reg]:
        """Turn products into scores, and return each query's new maximum."""
        lanes, query, score, tops = self.schedule.lanes, queries.variable, self.score(task, queries, keys), [*tops]
        firsts = [queries.start + at for at in range(0, self.width, lanes)]
        if query.extent % self.width != 0:  # a vector past the last query repeats the last one that exists
            count = ceildiv(query.extent, lanes)
            firsts = [self.frame.named(least(first // lanes, count - 1), count) * lanes for first in firsts]
        columns = [task.across(query, first, lanes, query.extent % lanes == 0) for first in firsts]
        for key in self.frame.steps(keys.most, 0, keys.length, tops):
            for i, column in enumerate(columns):
                logits = column.at({self.key: keys.start + key}).vector(score)
                put(task, self.scores, key * self.pitch + i * lanes, logits)
                tops[i] = ordered_extreme(self.code, "max", tops[i], logits)
        return tops

    def multiply_values(self, task: Point, queries: TileRange, keys: TileRange, first_copied: Index) -> None:
        code, frame, query, height = self.code, self.frame, self.parts.query, self.schedule.result_rows(self.parts)
        starts = range(0, self.panel, self.schedule.lanes)
        left, fade = (
            scalar.load(self.scores, self.dtype, self.key * self.pitch + query),
            scalar.load(self.fades, self.dtype, query),
        )
        for panel in frame.steps(self.features // self.panel):
            for tile in frame.steps(ceildiv(self.width, height), 0, ceildiv(queries.length, height)):
                rows, count = [task.at({query: tile * height + i}) for i in range(height)], keys.length
                places = [(row, query * self.features + panel * self.panel + start) for row in rows for start in starts]
                sums = [self.zero] * len(places)
                if not self.has_one_block:
                    sums = [
                        code.binary("fmul", get(task, self.results, row.bound(at), self.zero), row.value(fade))
                        for row, at in places
                    ]
                if is_causal(self.parts):
                    own = TileRange(
                        query, queries.start + tile * height, least(height, queries.length - tile * height), 0
                    )
                    seen = self.skipping.seen_by(task, own)
                    count = frame.named(most(0, least(count, seen - keys.start)), keys.most + 1)
                for key, _ in unrolled(task, keys.most, count, self.schedule.unroll, sums):
                    first = (keys.start - first_copied + key) * self.features + panel * self.panel
                    columns = [get(task, self.values, first + start, self.zero) for start in starts]
                    add_products(code, sums, (row.at({self.key: key}).value(left) for row in rows), columns)
                for (row, at), total in zip(places, sums, strict=True):
                    put(task, self.results, row.bound(at), total)

    def finish(self, task: Point, queries: TileRange) -> None:
        parts, dtype = self.parts, self.dtype
        for at in self.frame.steps(self.width, 0, queries.length):
            total = scalar.load(self.totals, dtype, at)
            row, share = task.at({parts.query: queries.start + at}), 1 / total
            mean = scalar.load(self.results, dtype, at * self.features + parts.feature) * share
            stores = stores_reading(self.kernel, scalar.where(total.eq(0), parts.node.hidden_row, mean))
            once = row.value(share)
            for point in row.sweep(parts.feature, self.schedule.lanes):
                emit_stores(point.knowing(share, once), stores)


def _whole(variable: Formula, pitch: int) -> TileRange:
    return TileRange(variable, 0, variable.extent, pitch)
