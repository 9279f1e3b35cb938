"""Kernels that use no tensor cores: maps, reductions, gathers, scatters and scans."""

from firesteel.cuda import arithmetic
from firesteel.cuda.frame import BlockFrame
from firesteel.cuda.stores import emit_stores
from firesteel.ir import scalar
from firesteel.ir.dtypes import widened
from firesteel.ir.grid import block_grid, count_of, covering, split_axes
from firesteel.ir.kernel import Kernel, Schedule, stores_reading
from firesteel.ir.node import substitute


def emit_tiles(frame: BlockFrame, kernel: Kernel, schedule: Schedule) -> None:
    (rows,), inner = frame.own_spans(block_grid(kernel, schedule)), split_axes(kernel, schedule)[1]
    for lanes in frame.sweep(inner, covering(count_of(inner), schedule.lanes)):
        emit_stores(frame, rows | lanes, kernel.stores, atomic=bool(kernel.ordered))


def emit_squares(frame: BlockFrame, kernel: Kernel, schedule: Schedule) -> None:
    rows, lanes = frame.own_spans(block_grid(kernel, schedule))
    emit_stores(frame, rows | lanes, kernel.stores)


def emit_in_order(frame: BlockFrame, kernel: Kernel, schedule: Schedule) -> None:
    (rows,) = frame.own_spans(block_grid(kernel, schedule))
    for step in frame.sweep(split_axes(kernel, schedule)[1], 1):
        emit_stores(frame, rows | step, kernel.stores)
        frame.code.statement("tl.debug_barrier()")  # another thread may have this address in the next step


def emit_running(frame: BlockFrame, kernel: Kernel, schedule: Schedule) -> None:
    code, node, (rows,) = frame.code, kernel.anchor, frame.own_spans(block_grid(kernel, schedule))
    assert node is not None
    combiner, body, along, variable = node.args
    dtype = widened(node.dtype)
    term = substitute(body, {variable: along}).to(dtype)
    before = [code.broadcast(arithmetic.identity(code, combiner, dtype), rows.shape)]
    for lanes in frame.sweep([along], schedule.lanes, before):
        terms = frame.over(rows | lanes, term, scalar.identity(combiner, dtype), lanes.limits)
        totals = arithmetic.combine(code, combiner, before[0], arithmetic.scanned(code, combiner, terms))
        emit_stores(frame, rows | lanes, stores_reading(kernel, frame.held(totals).to(node.dtype)))
        before[0] = arithmetic.combine(code, combiner, before[0], arithmetic.folded(code, combiner, terms))
