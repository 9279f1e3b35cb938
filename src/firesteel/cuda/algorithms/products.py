"""Contractions on tensor cores. A convolution is one too: its rows are pixels, and it gathers each tap in place."""

from itertools import product
from math import nan
from typing import ClassVar, Self

from firesteel.cuda.code import Tile
from firesteel.cuda.frame import LANES, ROWS, BlockFrame, BlockRange
from firesteel.cuda.grid import SMALLEST_DOT, WARP, Variables, count_of, covering, turns
from firesteel.cuda.schedule import GpuSchedule, Grid
from firesteel.cuda.stores import emit_stores
from firesteel.ir import dtypes, scalar
from firesteel.ir.cost import ceil, guess
from firesteel.ir.cubin import ALIGNMENT
from firesteel.ir.dtypes import F32, HALVES
from firesteel.ir.elementary.floats import bits
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Index, dense_strides, offset_of, stride_along, unflatten
from firesteel.ir.kernel import Kernel, Packing, stores_reading
from firesteel.ir.node import rewrite, walk
from firesteel.ir.scalar import Scalar
from firesteel.ir.schedule import Problem
from firesteel.ir.tiling import Contraction, allows_tf32, contraction_of, narrowest, weight_load, weight_packing

SUMS_A_THREAD = 64  # more would not leave an epilogue enough registers


@frozen
class Products(GpuSchedule):
    algorithm: ClassVar[str] = "products"

    vector_axis: int = -1  # the position of the column in `Kernel.axes`
    depth_block: int = 0  # steps of the sum at once
    packed: bool = False  # whether the weight is stored with each column's elements side by side

    @classmethod
    def candidates(cls, problem: Problem, axis: int) -> list[Self]:
        kernel, target, hints = problem
        dot = contraction_of(kernel, axis)
        left, right = narrowest(dot.left, dot.right)
        size, on_cores = dtypes.BYTES[left.dtype], left.dtype in HALVES or allows_tf32(dot.node)
        weight = weight_load(kernel, dot)
        packed = weight is not None and all(stride_along(weight.args[1], x) != 1 for x in (dot.depth[-1], dot.column))
        run = dot.depth[-1].extent
        runs = dot.depth[-1:] if isinstance(run, int) and run >= SMALLEST_DOT else dot.depth
        widest = 256 if on_cores else 64
        heights, widths, depths = (
            [n for n in (16, 32, 64, 128, 256) if n <= max(SMALLEST_DOT, covering(count_of(group), most))]
            for group, most in ((dot.rows, widest), ((dot.column,), widest), (runs, widest if on_cores else 16))
        )
        # A non-contiguous operand is fetched element by element, and each address takes registers.
        loads = [x for x in walk([left, right]) if x.op == "load" and x.free and not (packed and x is weight)]
        gathered = not all(_comes_in_runs(load, dot) for load in loads)
        options = []
        for rows, lanes, depth in product(heights, widths, depths):
            for warps in {max(4, rows * lanes // (WARP * most)) for most in (SUMS_A_THREAD, 2 * SUMS_A_THREAD)}:
                steps = guess(_steps(dot, depth), hints)
                stages = max(1, min(3 if depth * size >= 128 else 4, steps))
                schedule = cls(rows, lanes, warps, stages, axis, depth_block=depth, packed=packed)
                if warps <= 8 and stages * (rows + lanes) * depth * size <= target.l1_bytes * 7 // 8:
                    fetched = (rows + lanes) * depth // (WARP * warps)
                    tight = rows * lanes > WARP * warps * SUMS_A_THREAD or fetched > (24 if gathered else 192 // size)
                    options.append((tight, schedule._cycles(problem, steps, size), schedule))
        options.sort(key=lambda option: option[:2])
        roomy, others = ([schedule for kind, _, schedule in options if kind == wanted] for wanted in (False, True))
        return [*roomy[:3], *others[:2], *roomy[3:9], *others[2:5]]

    def _cycles(self, problem: Problem, steps: int, size: int) -> float:
        """Each step multiplies, fetches and waits, and blocks run in waves."""
        rows, lanes, depth = self.rows, self.lanes, self.depth_block
        step = rows * lanes * depth * size / 2048 + (rows + lanes) * depth * size / 64 + 60
        waves = ceil(guess(self.task_count(problem.kernel), problem.hints), problem.target.threads)
        return waves * (steps * step + rows * lanes / 16 + 200)

    def block_grid(self, kernel: Kernel) -> Grid:
        contraction = contraction_of(kernel, self.vector_axis)
        return [(contraction.batch, 1), (contraction.rows, self.rows), ((contraction.column,), self.lanes)]

    def packings(self, kernel: Kernel) -> dict[int, Packing]:
        return weight_packing(kernel, contraction_of(kernel, self.vector_axis), panel=1) if self.packed else {}

    def emit(self, frame: BlockFrame, kernel: Kernel) -> None:
        contraction = contraction_of(kernel, self.vector_axis)
        batch, rows, columns = frame.own_spans(self.block_grid(kernel))
        left, right = narrowest(contraction.left, _packed(kernel, contraction) if self.packed else contraction.right)
        total = [zeros(frame, rows | columns)]
        taps, run = _split_depth(contraction, self.depth_block)
        for turn in frame.steps(_steps(contraction, self.depth_block), total):
            at_tap, part = unflatten(turn, [count_of(taps), turns(run, self.depth_block)])
            tap = frame.span(taps, 1, ROWS, at_tap)
            across, down = (tap | frame.span(run, self.depth_block, axis, part) for axis in (LANES, ROWS))
            a, b = factor(frame, left, batch | rows, across), factor(frame, right, batch | columns, down)
            total[0] = dot(frame, a, b, total[0], allows_tf32(contraction.node))
        emit_stores(frame, batch | rows | columns, stores_reading(kernel, frame.held(total[0])))


def _split_depth(dot: Contraction, block: int) -> tuple[Variables, Variables]:
    """The axes of the sum that are fixed in a tile, and those that it spans. One that spans several has gaps."""
    run = dot.depth[-1].extent
    is_long = isinstance(run, int) and 4 * run >= 3 * ceil(run, block) * block
    return (dot.depth[:-1], dot.depth[-1:]) if is_long else ((), dot.depth)


def _steps(dot: Contraction, block: int) -> Index:
    taps, run = _split_depth(dot, block)
    return count_of(taps) * turns(run, block)


def _comes_in_runs(load: Scalar, dot: Contraction) -> bool:
    """Whether `load` reads at least 8 aligned bytes at a time, along the sum or across it."""
    strides = {variable: stride_along(load.args[1], variable) for variable in load.free}
    along = [x for x in (*dot.rows[-1:], dot.depth[-1], dot.column) if strides.get(x) == 1][-1:]
    steps = [x.extent if x in along else stride for x, stride in strides.items()]
    return bool(along) and all(
        isinstance(n, int) and n * dtypes.BYTES[load.dtype] % (ALIGNMENT // 2) == 0 for n in steps
    )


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


def _rounded_to_tf32(x: Scalar) -> Scalar:
    """Tensor cores drop the last 13 bits, so every product would be too small. The carry could unmake a NaN."""
    return scalar.where(scalar.isnan(x), nan, scalar.bitcast(bits(x) + (1 << 12), F32))


def dot(frame: BlockFrame, a: Tile, b: Tile, total: Tile, tf32: bool) -> Tile:
    if tf32 and a.dtype == F32:
        a, b = (frame.value(_rounded_to_tf32(frame.held(x))) for x in (a, b))
    precision = f', input_precision="{"tf32" if tf32 else "ieee"}"' if a.dtype == F32 else ""
    return frame.code.pure(f"tl.dot({a}, {b}, {total}{precision})", F32, a, b, total, shape=total.shape)
