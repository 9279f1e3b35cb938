"""Attention for a block of queries at a time, with a softmax that is updated block of keys by block.

Scores are kept with the queries across the lanes, so that the softmax needs no sum across a vector.
A task takes several blocks of queries, which share its copies of the keys and the values.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import inf
from typing import Any, ClassVar, Self

from firesteel.cpu.arithmetic import ELEMENTS, ordered_extreme
from firesteel.cpu.code import constant
from firesteel.cpu.dots import add_products
from firesteel.cpu.memory import pointer_to
from firesteel.cpu.point import Point
from firesteel.cpu.schedule import BLOCK_BYTES, WORTH_THREADS, Blocks, Choices, CpuSchedule, may_grow
from firesteel.cpu.stores import emit_stores
from firesteel.cpu.tiles import TileRange, copy_block, get, most_rows, put, unroll_factor, unrolled
from firesteel.ir import dtypes, scalar
from firesteel.ir.cost import Hints, ceil, guess, points
from firesteel.ir.elementary import exp_of_nonpositive
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Formula, Index, ceildiv, least, most
from firesteel.ir.kernel import Kernel, stores_reading
from firesteel.ir.lanes import TYPICAL_SIZE
from firesteel.ir.node import free_in, rewrite, walk
from firesteel.ir.scalar import Scalar
from firesteel.ir.schedule import Problem
from firesteel.ir.tiling import AttentionParts, attention_of

KEY_BLOCK = 256
QUERY_BLOCKS = 8  # the most per task
_KEPT = ("queries", "results", "tops", "totals")  # by each block of queries, from one block of keys to the next


@frozen
class Attention(CpuSchedule):
    algorithm: ClassVar[str] = "attention"
    anchor: ClassVar[str] = "attention"
    tile_fields: ClassVar[tuple[str, ...]] = ("rows", "vectors")

    rows: int = 1  # of both register tiles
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
        vectors = min(range(widest, 0, -1), key=lambda count: ceil(needed, count) * (max(count, 2) + 0.4))
        key, (depth,) = parts.node.key, parts.product.bound
        row_bytes = (max(points([depth], hints), points([parts.feature], hints)) + lanes) * size
        if row_bytes * lanes * vectors > BLOCK_BYTES:
            return None
        key_block = min(KEY_BLOCK, BLOCK_BYTES // 2 // row_bytes)
        if isinstance(key.extent, int):
            key_block = ceil(key.extent, ceil(key.extent, key_block))
        large = points([*kernel.axes, key], hints) * 2 > WORTH_THREADS * lanes
        parallel = target.threads > 1 and (large or may_grow(kernel))
        fewest = ceil(WORTH_THREADS * lanes, 2 * max(guess(key.extent, hints), TYPICAL_SIZE)) * (parallel and not large)
        rows = 4 if vectors == 4 else 6
        unroll = unroll_factor(target, points([*kernel.axes, key], hints) // lanes)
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

    def blocks(self, kernel: Kernel) -> Blocks:
        parts, lanes, width = _parts_of(kernel), self.lanes, self.lanes * self.vectors
        (panels, panel), depth = self.feature_tiles(parts), int(parts.product.bound[0].high) + 1
        keys, features = self.depth_block + lanes + self.rows, panels * panel
        lengths = {"keys": keys * _rounded(depth, lanes), "values": keys * features}
        lengths |= {"scores": keys * width, "fades": width + lanes}
        kept = (depth + lanes) * width, (width + self.rows) * features, width + lanes, width + lanes
        lengths |= {name: length * self.row_block for name, length in zip(_KEPT, kept, strict=True)}
        blocks: dict[Any, Any] = {name: (parts.node.dtype, length) for name, length in lengths.items()}
        return blocks | {mask: (mask.dtype, keys * width) for mask in _masks(parts)}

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
        rows = min(self.rows, most_rows(problem.target, max(self.vectors, self.column_block)))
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
        self.keys, self.values, self.scores, self.fades = (scratch[x] for x in ("keys", "values", "scores", "fades"))
        self.masks = {mask: scratch[mask] for mask in _masks(parts)}
        self.kept = [(scratch[name], blocks[name][1] // schedule.row_block) for name in _KEPT]

    def emit(self, point: Point) -> None:
        frame, parts, lanes, size = self.frame, self.parts, self.schedule.lanes, self.schedule.depth_block
        for *batch, number in frame.tasks(self.schedule.task_grid(self.kernel)):
            task = point.at(dict(zip(parts.batch, batch, strict=True)))
            for queries in self.query_blocks(task, number):
                self.begin(task, queries)
            seen = self.seen_by(task, self.query_span(number, self.width * self.schedule.row_block))
            for at in frame.steps(ceildiv(self.key.extent, size), 0, ceildiv(seen, size)):
                keys = TileRange(self.key, at * size, least(size, seen - at * size), size)
                copy_block(task, parts.keys, keys, _whole(self.depth, self.depths), lanes, self.keys, 0)
                copy_block(task, parts.node.args[1], keys, _whole(parts.feature, self.features), lanes, self.values, 0)
                for queries in self.query_blocks(task, number):
                    shown = keys._replace(length=least(size, most(0, self.seen_by(task, queries) - keys.start)))
                    shown = shown if parts.query in free_in(parts.node.visible) else keys
                    self.multiply_keys(task, shown)
                    self.softmax(task, queries, shown)
                    self.multiply_values(task, queries, shown)
            for queries in self.query_blocks(task, number):
                self.finish(task, queries)

    def query_span(self, number: Index, size: int) -> TileRange:
        query, start = self.parts.query, number * size
        return TileRange(query, start, size if query.extent % size == 0 else least(size, query.extent - start), size)

    def query_blocks(self, task: Point, number: Index) -> Iterator[TileRange]:
        """A loop over the task's blocks of queries, which points `queries`, `results`, `tops` and `totals` at each."""
        frame, each, blocks = self.frame, self.schedule.row_block, ceildiv(self.parts.query.extent, self.width)
        for at in frame.steps(each, 0, each if blocks % each == 0 else least(each, blocks - number * each)):
            starts = (pointer_to(task, buffer, self.zero.element, at * size) for buffer, size in self.kept)
            self.queries, self.results, self.tops, self.totals = map(frame.buffer_at, starts)
            yield self.query_span(number if each == 1 else frame.named(number * each + at, blocks), self.width)

    def seen_by(self, task: Point, queries: TileRange) -> Index:
        """How many keys there are up to the last that one of `queries` sees. The others are skipped."""
        ends = queries.start, queries.start + queries.length - 1
        seen = most(*(task.at({queries.variable: at}).bound(self.parts.node.visible) for at in ends))
        return self.frame.named(seen, self.key.extent + 1) if free_in(seen) else seen

    def begin(self, task: Point, queries: TileRange) -> None:
        lanes = self.schedule.lanes
        if queries.length != self.width:
            self.fill(task, self.queries, self.depth.extent * self.width, 0)
        depth = _whole(self.depth, int(self.depth.high) + 1)
        copy_block(task, self.parts.queries, depth, queries, lanes, self.queries, 0)
        self.fill(task, self.results, (self.width + self.schedule.rows) * self.features, 0)
        self.fill(task, self.tops, self.width, -inf)
        self.fill(task, self.totals, self.width, 0)

    def fill(self, task: Point, buffer: int, count: Index, number: float) -> None:
        lanes = self.schedule.lanes
        for at in self.frame.steps(count // lanes):
            put(task, buffer, at * lanes, constant(number, self.zero.element, lanes))

    def multiply_keys(self, task: Point, keys: TileRange) -> None:
        height, starts = self.schedule.rows, range(0, self.width, self.schedule.lanes)
        left = scalar.load(self.keys, self.dtype, self.key * self.depths + self.depth)
        for tile in self.frame.steps(ceildiv(keys.most, height), 0, ceildiv(keys.length, height)):
            sums = [self.zero] * (height * len(starts))
            for at, _ in unrolled(task, self.depth.extent, self.depth.extent, self.schedule.unroll, sums):
                columns = [get(task, self.queries, at * self.width + start, self.zero) for start in starts]
                rows = [task.at({self.key: tile * height + i, self.depth: at}) for i in range(height)]
                add_products(self.code, sums, (row.value(left) for row in rows), columns)
            for place, total in enumerate(sums):
                put(task, self.scores, tile * height * self.width + place * self.schedule.lanes, total)

    def score(self, task: Point, queries: TileRange, keys: TileRange) -> Scalar:
        """The score, on the stored products."""
        parts, query = self.parts, self.parts.query
        address = (self.key - keys.start) * self.width + query - queries.start
        score, _, visible = parts.node.args[:3]
        done = {parts.product: scalar.load(self.scores, self.dtype, address)}
        for mask, buffer in self.masks.items():
            copy_block(task, mask, keys, queries, self.schedule.lanes, buffer, 0)
            done[mask] = scalar.load(buffer, mask.dtype, address)
        score = rewrite(score, done, lambda node: isinstance(node, Scalar))
        return scalar.where(self.key < visible, score, -inf)

    def softmax(self, task: Point, queries: TileRange, keys: TileRange) -> None:
        """Turn products into weights, and store the factor that rescales earlier ones to the new maximum."""
        code, frame, lanes, dtype = self.code, self.frame, self.schedule.lanes, self.dtype
        score, query = self.score(task, queries, keys), self.parts.query
        for vector in frame.steps(self.schedule.vectors, 0, ceildiv(queries.length, lanes)):
            at = vector * lanes
            column = task.across(query, queries.start + at, lanes, query.extent % lanes == 0)
            top = [get(task, self.tops, at, self.zero)]
            put(task, self.fades, at, top[0])
            for key in frame.steps(keys.most, 0, keys.length, top):
                logits = column.at({self.key: keys.start + key}).vector(score)
                put(task, self.scores, key * self.width + at, logits)
                top[0] = ordered_extreme(code, "max", top[0], logits)
            put(task, self.tops, at, top[0])
            place = query - queries.start
            newest = scalar.load(self.tops, dtype, place)
            shift = scalar.where(newest.eq(-inf), 0, newest)
            column = task.across(query, queries.start + at, lanes, whole=True)
            fade = column.vector(exp_of_nonpositive(scalar.load(self.fades, dtype, place) - shift))
            put(task, self.fades, at, fade)
            total = [code.binary("fmul", get(task, self.totals, at, self.zero), fade)]
            shifted = column.value(shift)  # read from the stack, so it would not be hoisted automatically
            for key in frame.steps(keys.most, 0, keys.length, total):
                stored = scalar.load(self.scores, dtype, key * self.width + place)
                weight = column.at({}).knowing(shift, shifted).vector(exp_of_nonpositive(stored - shift))
                put(task, self.scores, key * self.width + at, weight)
                total[0] = code.binary("fadd", total[0], weight)
            put(task, self.totals, at, total[0])

    def multiply_values(self, task: Point, queries: TileRange, keys: TileRange) -> None:
        code, frame, height, query = self.code, self.frame, self.schedule.rows, self.parts.query
        starts = range(0, self.panel, self.schedule.lanes)
        left, fade = (
            scalar.load(self.scores, self.dtype, self.key * self.width + query),
            scalar.load(self.fades, self.dtype, query),
        )
        for panel in frame.steps(self.features // self.panel):
            for tile in frame.steps(ceildiv(self.width, height), 0, ceildiv(queries.length, height)):
                rows = [task.at({query: tile * height + i}) for i in range(height)]
                places = [(row, query * self.features + panel * self.panel + start) for row in rows for start in starts]
                sums = [
                    code.binary("fmul", get(task, self.results, row.bound(at), self.zero), row.value(fade))
                    for row, at in places
                ]
                for key, _ in unrolled(task, keys.most, keys.length, self.schedule.unroll, sums):
                    first = key * self.features + panel * self.panel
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
