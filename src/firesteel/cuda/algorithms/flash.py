"""Attention on tensor cores: an online softmax over tiles of keys, which stops where a causal mask hides the rest."""

from collections.abc import Iterator
from itertools import product
from math import inf
from typing import ClassVar, Self

from firesteel.cuda import arithmetic
from firesteel.cuda.algorithms.products import dot, factor, zeros
from firesteel.cuda.code import Tile
from firesteel.cuda.frame import LANES, ROWS, BlockFrame, BlockRange
from firesteel.cuda.grid import SMALLEST_DOT, covering
from firesteel.cuda.schedule import GpuSchedule, Grid
from firesteel.cuda.stores import emit_stores
from firesteel.ir import dtypes, scalar
from firesteel.ir.dtypes import F32
from firesteel.ir.elementary.floats import LOG2_E
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Index, ceildiv, indirect, least
from firesteel.ir.kernel import Kernel, stores_reading
from firesteel.ir.node import free_in, rewrite, substitute
from firesteel.ir.schedule import Problem
from firesteel.ir.tiling import AttentionParts, allows_tf32, attention_of, narrowest

WIDEST_HEAD = 256


@frozen
class Flash(GpuSchedule):
    """A block takes `rows` queries."""

    algorithm: ClassVar[str] = "flash"

    depth_block: int = 0  # keys at once

    @classmethod
    def candidates(cls, problem: Problem) -> Iterator[Self]:
        kernel, target, _ = problem
        parts = attention_of(kernel)
        if parts is None or parts.node.dtype != F32:
            return
        head = max(SMALLEST_DOT, covering(parts.feature.extent), covering(parts.product.bound[0].extent))
        size = max(
            dtypes.BYTES[x.dtype] for x in (*narrowest(parts.queries, parts.keys), *narrowest(parts.node.args[1]))
        )
        if size == 4 and not allows_tf32(parts.product):
            tiles = [(32, 32, 4), (32, 16, 4), (16, 16, 4)] if head <= 64 else [(16, 16, 8), (32, 16, 8)]
        elif head * size <= 128:
            tiles = [(64, 64, 4), (128, 64, 8), (128, 64, 4), (128, 128, 8), (64, 32, 4)]
        else:
            tiles = [(64, 32, 4), (128, 32, 8), (128, 64, 8)] if head * size <= 256 else [(32, 16, 4), (64, 16, 8)]
        for (rows, keys, warps), stages in product(tiles, (2, 3, 1)):
            rows = max(SMALLEST_DOT, covering(parts.query.extent, rows))
            keys = max(SMALLEST_DOT, covering(parts.node.key.extent, keys))
            needed = (rows * head + stages * keys * 2 * head) * size + (stages + 1) * rows * keys * 4
            if head <= WIDEST_HEAD and needed <= target.l1_bytes:
                yield cls(rows=rows, depth_block=keys, warps=warps, stages=stages)

    def block_grid(self, kernel: Kernel) -> Grid:
        parts = attention_of(kernel)
        assert parts is not None
        features = max(SMALLEST_DOT, covering(parts.feature.extent))
        return [(parts.batch, 1), ((parts.query,), self.rows), ((parts.feature,), features)]

    def emit(self, frame: BlockFrame, kernel: Kernel) -> None:
        code, parts, block = frame.code, attention_of(kernel), self.depth_block
        assert parts is not None
        score, value, count, hidden_row, key = parts.node.args
        batch, queries, features = frame.own_spans(self.block_grid(kernel))
        rows, tf32, hidden = batch | queries, allows_tf32(parts.product), scalar.const(-inf, F32)
        depth = max(SMALLEST_DOT, covering(parts.product.bound[0].extent))
        (q, k), (v,) = narrowest(parts.queries, parts.keys), narrowest(value)
        asking = factor(frame, q, rows, frame.span(parts.product.bound, depth, LANES, 0))
        state = [code.broadcast(frame.value(hidden), rows.shape), zeros(frame, rows), zeros(frame, rows | features)]
        for turn in frame.steps(_key_tiles(frame, parts, batch, queries, block), state):
            top, mass, total = state
            keys = frame.span([key], block, LANES, turn)
            asked = factor(frame, k, batch | keys, frame.span(parts.product.bound, depth, ROWS, 0))
            products = frame.held(dot(frame, asking, asked, zeros(frame, rows | keys), tf32))
            seen = scalar.where(key < count, rewrite(score, {parts.product: products}, lambda node: node.loads), hidden)
            scores = frame.over(rows | keys, seen, hidden, keys.limits)
            higher = arithmetic.combine(code, "max", top, arithmetic.folded(code, "max", scores))
            shift = frame.value(scalar.where((peak := frame.held(higher)).eq(-inf), 0, peak))
            weights, fading = _exp_below(frame, scores, shift), _exp_below(frame, top, shift)
            values = factor(frame, v, batch | features, frame.span([key], block, ROWS, turn))
            mass = code.binary(code.binary(mass, "*", fading), "+", arithmetic.folded(code, "add", weights))
            total = dot(frame, code.convert(weights, v.dtype), values, code.binary(total, "*", fading), tf32)
            state[:] = higher, mass, total
        weight, weighted = map(frame.held, state[1:])
        mean = scalar.where(weight.eq(0), hidden_row, weighted * (1 / weight))
        emit_stores(frame, rows | features, stores_reading(kernel, mean))


def _exp_below(frame: BlockFrame, x: Tile, shift: Tile) -> Tile:
    return frame.code.call("tl.exp2", frame.value((frame.held(x) - frame.held(shift)) * LOG2_E))


def _key_tiles(frame: BlockFrame, parts: AttentionParts, batch: BlockRange, queries: BlockRange, block: int) -> Index:
    """How many tiles hold a key that one of the block's queries sees."""
    _, _, count, _, key = parts.node.args
    if parts.query not in free_in(count):
        return ceildiv(substitute(least(count, key.extent), batch.bindings), block)
    counts = frame.over(batch | queries, scalar.from_index(count), scalar.from_index(0), queries.limits)
    most = frame.code.pure(f"reduce({counts}, None, combine_max)", counts.dtype, counts, shape=(1, 1))
    return ceildiv(indirect(frame.held(most), key.extent + 1), block)
