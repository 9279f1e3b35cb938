"""Kernels that use no tensor cores: maps, reductions, gathers, scatters and scans."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar, Self

from firesteel.cuda import arithmetic
from firesteel.cuda.frame import BlockFrame
from firesteel.cuda.grid import WARP, Variables, count_of, covering
from firesteel.cuda.schedule import GpuSchedule, Grid
from firesteel.cuda.stores import emit_stores
from firesteel.ir import scalar
from firesteel.ir.cost import Hints, operations, points
from firesteel.ir.dtypes import BF16, F16, F32, F64, I32, I64, widened
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Formula, stride_along
from firesteel.ir.kernel import Kernel, stores_reading
from firesteel.ir.lanes import TYPICAL_SIZE
from firesteel.ir.node import substitute, walk
from firesteel.ir.scalar import BINDERS, Scalar
from firesteel.ir.schedule import Problem
from firesteel.ir.target import DETERMINISTIC, INTERPRETED, Target
from firesteel.ir.tiling import crossing_loads, running_axis

TILE = 1024  # points; with four warps, each thread moves 16 bytes of float16 at a time
LONGEST_ROW = 4096  # the longest row that one tile takes whole
SHORT_SUM = 64  # terms that one thread adds up alone, if there are results enough for all threads
# The dtypes for which each combiner has an atomic instruction.
ATOMIC = {"add": (F16, BF16, F32, F64, I32, I64), "min": (F32, F64, I32, I64), "max": (F32, F64, I32, I64)}


@frozen
class _Nest(GpuSchedule):
    """A block takes `rows` points of the outer axes, and loops over the inner ones."""

    def split_axes(self, kernel: Kernel) -> tuple[Variables, Variables]:
        raise NotImplementedError

    def block_grid(self, kernel: Kernel) -> Grid:
        return [(self.split_axes(kernel)[0], self.rows)]

    def sized(self, problem: Problem, lanes: int, tile: int, fewest: int = 1) -> Self:
        """As many rows as fill a tile, or fewer if there would not be a block for each multiprocessor."""
        kernel, target, hints = problem
        outer, _ = self.split_axes(kernel)
        rows = covering(count_of(outer), max(1, tile // lanes))
        while rows * lanes > 4 * WARP and rows > fewest and points(outer, hints) < rows * target.threads:
            rows //= 2
        size = rows * lanes
        return replace(self, rows=rows, lanes=lanes, warps=max(1, min(size // WARP, max(4, size * 4 // tile), 16)))


@frozen
class _CutNest(_Nest):
    task_axes: int = 0  # how many of the leading axes are outer

    def split_axes(self, kernel: Kernel) -> tuple[Variables, Variables]:
        return kernel.axes[: self.task_axes], kernel.axes[self.task_axes :]


@frozen
class Tiles(_CutNest):
    """It takes `lanes` points at once of the inner axes, and of long sums."""

    algorithm: ClassVar[str] = "tiles"

    @classmethod
    def default(cls, problem: Problem) -> Self:
        kernel, target, hints = problem
        if not (sums := [node for node in walk(kernel.expressions) if node.op in BINDERS]):
            return cls.for_map(problem)
        cut = min(range(len(kernel.axes), -1, -1), key=lambda cut: _time(kernel, sums, cut, target, hints))
        outer, inner = kernel.axes[:cut], kernel.axes[cut:]
        longest = max([inner, *(node.bound for node in sums)], key=lambda loops: points(loops, hints))
        most, fewest_rows = LONGEST_ROW if isinstance(count_of(longest), int) else TILE, 1
        if not inner and outer and _runs_along(sums, outer[-1]):  # neighbouring results read neighbouring elements
            plenty = points(outer, hints) >= target.threads * 4 * WARP
            most, fewest_rows = 1 if plenty and points(longest, hints) <= SHORT_SUM else 2 * WARP, 16
        lanes = _lanes(longest, most, hints)
        return cls(task_axes=cut).sized(problem, lanes, _tile(kernel), fewest_rows)

    @classmethod
    def for_map(cls, problem: Problem) -> Self:
        return cls(task_axes=len(problem.kernel.axes)).sized(problem, 1, _tile(problem.kernel))

    def frame(self, kernel: Kernel) -> BlockFrame:
        return BlockFrame(kernel, self.lanes)

    def emit(self, frame: BlockFrame, kernel: Kernel) -> None:
        (rows,), inner = frame.own_spans(self.block_grid(kernel)), self.split_axes(kernel)[1]
        for lanes in frame.sweep(inner, covering(count_of(inner), self.lanes)):
            emit_stores(frame, rows | lanes, kernel.stores, atomic=bool(kernel.ordered))


@frozen
class Squares(_CutNest):
    """A transposition: a tile is contiguous one way for its loads, and the other way for its stores."""

    algorithm: ClassVar[str] = "squares"

    @classmethod
    def default(cls, problem: Problem) -> Self | None:
        kernel, (row, _) = problem.kernel, crossing_loads(problem.kernel)
        if row is None or kernel.ordered or any(node.op in BINDERS for node in walk(kernel.expressions)):
            return None
        cut = kernel.axes.index(row) + 1
        return cls(task_axes=cut).sized(problem, _lanes(kernel.axes[cut:], WARP, problem.hints), _tile(kernel), WARP)

    def block_grid(self, kernel: Kernel) -> Grid:
        return list(zip(self.split_axes(kernel), (self.rows, self.lanes), strict=True))

    def emit(self, frame: BlockFrame, kernel: Kernel) -> None:
        rows, lanes = frame.own_spans(self.block_grid(kernel))
        emit_stores(frame, rows | lanes, kernel.stores)


@frozen
class InOrder(_Nest):
    """It takes the ordered axes step by step."""

    algorithm: ClassVar[str] = "in_order"

    @classmethod
    def default(cls, problem: Problem) -> Self | None:
        kernel, target, _ = problem
        return (
            cls().sized(problem, 1, 4 * WARP) if kernel.ordered and not _may_collide_at_once(kernel, target) else None
        )

    def split_axes(self, kernel: Kernel) -> tuple[Variables, Variables]:
        return [x for x in kernel.axes if x not in kernel.ordered], [x for x in kernel.axes if x in kernel.ordered]

    def emit(self, frame: BlockFrame, kernel: Kernel) -> None:
        (rows,) = frame.own_spans(self.block_grid(kernel))
        for step in frame.sweep(self.split_axes(kernel)[1], 1):
            emit_stores(frame, rows | step, kernel.stores)
            frame.code.statement("tl.debug_barrier()")  # another thread may have this address in the next step


@frozen
class Running(_Nest):
    """A scan, in steps of `lanes`."""

    algorithm: ClassVar[str] = "running"

    @classmethod
    def default(cls, problem: Problem) -> Self | None:
        kernel, _, hints = problem
        if kernel.ordered or (along := running_axis(kernel)) is None:
            return None
        return cls().sized(problem, _lanes([along], TILE // 2 if along is kernel.axes[-1] else 16, hints), TILE // 2)

    def split_axes(self, kernel: Kernel) -> tuple[Variables, Variables]:
        along = running_axis(kernel)
        return [x for x in kernel.axes if x is not along], [x for x in kernel.axes if x is along]

    def emit(self, frame: BlockFrame, kernel: Kernel) -> None:
        code, node, (rows,) = frame.code, kernel.anchor, frame.own_spans(self.block_grid(kernel))
        assert node is not None
        combiner, body, along, variable = node.args
        dtype = widened(node.dtype)
        term = substitute(body, {variable: along}).to(dtype)
        before = [code.broadcast(arithmetic.identity(code, combiner, dtype), rows.shape)]
        for lanes in frame.sweep([along], self.lanes, before):
            terms = frame.over(rows | lanes, term, scalar.identity(combiner, dtype), lanes.limits)
            totals = arithmetic.combine(code, combiner, before[0], arithmetic.scanned(code, combiner, terms))
            emit_stores(frame, rows | lanes, stores_reading(kernel, frame.held(totals).to(node.dtype)))
            before[0] = arithmetic.combine(code, combiner, before[0], arithmetic.folded(code, combiner, terms))


def loop_candidates(problem: Problem) -> Iterator[GpuSchedule]:
    best = InOrder.default(problem) or Running.default(problem) or Squares.default(problem) or Tiles.default(problem)
    yield best
    for rows, lanes, warps in ((2, 1, 1), (0.5, 1, 1), (2, 1, 2), (1, 1, 0.5), (0.25, 1, 1), (1, 0.5, 1), (4, 1, 2)):
        sizes = (max(1, int(size)) for size in (best.rows * rows, best.lanes * lanes, min(best.warps * warps, 16)))
        yield replace(best, **dict(zip(("rows", "lanes", "warps"), sizes, strict=True)))  # type: ignore[arg-type]


def _may_collide_at_once(kernel: Kernel, target: Target) -> bool:
    """As in eager, writes to one address land in any order, unless PyTorch is set to be deterministic."""
    lacking = target.has(INTERPRETED) and BF16 in kernel.buffers  # the interpreter has no such atomic sum
    return not (lacking or target.has(DETERMINISTIC)) and all(
        store.combiner is None or store.value.dtype in ATOMIC.get(store.combiner, ()) for store in kernel.stores
    )


def _time(kernel: Kernel, sums: Sequence[Scalar], cut: int, target: Target, hints: Hints) -> float:
    """Estimated time with the first `cut` axes spread over blocks. Each of their points repeats the sums it needs."""
    outer, inner = set(kernel.axes[:cut]), points(kernel.axes[cut:], hints)
    shared = [node.free.isdisjoint(kernel.axes[cut:]) for node in sums]
    work = inner + sum(
        points(node.bound, hints) * (1 if once else inner) for node, once in zip(sums, shared, strict=True)
    )
    return work * max(1, points(outer, hints) / target.threads) * (1 if all(shared) else 2)


def _runs_along(sums: Sequence[Scalar], axis: Formula) -> bool:
    loads = [node for node in walk(sums) if node.op == "load" and axis in node.free]
    return any(stride_along(load.args[1], axis) in (1, 2) for load in loads)


def _lanes(loops: Sequence[Formula], most: int, hints: Hints) -> int:
    count = count_of(loops)
    return covering(count if isinstance(count, int) else max(points(loops, hints), TYPICAL_SIZE), most)


def _tile(kernel: Kernel) -> int:
    """Points per tile: fewer for a long expression, which needs more registers for each point."""
    nodes = walk(kernel.expressions)
    size = sum(map(operations, nodes)) + 8 * sum(node.op == "load" for node in nodes)
    return TILE if size < 100 else TILE // 2 if size < 200 else TILE // 8
