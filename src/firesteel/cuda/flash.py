"""Attention on tensor cores: an online softmax over tiles of keys, which stops where a causal mask hides the rest."""

from math import inf

from firesteel.cuda import arithmetic
from firesteel.cuda.code import Tile
from firesteel.cuda.frame import LANES, ROWS, BlockFrame, BlockRange
from firesteel.cuda.products import dot, factor, zeros
from firesteel.cuda.stores import emit_stores
from firesteel.ir import scalar
from firesteel.ir.dtypes import F32
from firesteel.ir.elementary.floats import LOG2_E
from firesteel.ir.grid import SMALLEST_DOT, allows_tf32, block_grid, covering, narrowest
from firesteel.ir.index import Index, ceildiv, indirect, least
from firesteel.ir.kernel import Kernel, Schedule, stores_reading
from firesteel.ir.node import free_in, rewrite, substitute
from firesteel.ir.tiling import AttentionParts, attention_of


def emit_flash(frame: BlockFrame, kernel: Kernel, schedule: Schedule) -> None:
    code, parts, block = frame.code, attention_of(kernel), schedule.depth_block
    assert parts is not None
    score, value, count, hidden_row, key = parts.node.args
    batch, queries, features = frame.own_spans(block_grid(kernel, schedule))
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
