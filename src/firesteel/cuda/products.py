"""Contractions on tensor cores. A convolution is one too: its rows are pixels, and it gathers each tap in place."""

from firesteel.cuda.code import Tile
from firesteel.cuda.frame import LANES, ROWS, BlockFrame, BlockRange
from firesteel.cuda.stores import emit_stores
from firesteel.ir import scalar
from firesteel.ir.dtypes import F32
from firesteel.ir.grid import allows_tf32, block_grid, narrowest, turns
from firesteel.ir.index import dense_strides, offset_of
from firesteel.ir.kernel import Kernel, Schedule, stores_reading
from firesteel.ir.node import rewrite
from firesteel.ir.scalar import Scalar
from firesteel.ir.tiling import Contraction, contraction_of, weight_load


def emit_products(frame: BlockFrame, kernel: Kernel, schedule: Schedule) -> None:
    contraction = contraction_of(kernel, schedule.vector_axis)
    batch, rows, columns = frame.own_spans(block_grid(kernel, schedule))
    left, right = narrowest(contraction.left, _packed(kernel, contraction) if schedule.packed else contraction.right)
    total = [zeros(frame, rows | columns)]
    for turn in frame.steps(turns(contraction.depth, schedule.depth_block), total):
        across, down = (frame.span(contraction.depth, schedule.depth_block, axis, turn) for axis in (LANES, ROWS))
        a, b = factor(frame, left, batch | rows, across), factor(frame, right, batch | columns, down)
        total[0] = dot(frame, a, b, total[0], allows_tf32(contraction.node))
    emit_stores(frame, batch | rows | columns, stores_reading(kernel, frame.held(total[0])))


def _packed(kernel: Kernel, contraction: Contraction) -> Scalar:
    load, axes = weight_load(kernel, contraction), (*contraction.batch, contraction.column, *contraction.depth)
    assert load is not None
    moved = scalar.load(load.args[0], load.dtype, offset_of(axes, dense_strides([axis.extent for axis in axes])))
    return rewrite(contraction.right, {load: moved}, lambda node: node.loads)


def zeros(frame: BlockFrame, span: BlockRange) -> Tile:
    return frame.code.broadcast(frame.code.constant(0.0, F32), span.shape)


def factor(frame: BlockFrame, operand: Scalar, kept: BlockRange, summed: BlockRange) -> Tile:
    """One side of a product. Past the end of the sum it is zero."""
    return frame.over(kept | summed, operand, scalar.const(0, operand.dtype), summed.limits)


def dot(frame: BlockFrame, a: Tile, b: Tile, total: Tile, tf32: bool) -> Tile:
    precision = f', input_precision="{"tf32" if tf32 else "ieee"}"' if a.dtype == F32 else ""
    return frame.code.pure(f"tl.dot({a}, {b}, {total}{precision})", F32, a, b, total, shape=total.shape)
