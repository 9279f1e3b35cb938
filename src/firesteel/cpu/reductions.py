"""Reductions inside an expression. An anchor that no algorithm has tiled is also computed here, plainly."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import TYPE_CHECKING

from firesteel.cpu.arithmetic import ELEMENTS, cast, combine
from firesteel.cpu.code import Code, Reg, constant
from firesteel.cpu.frame import Frame
from firesteel.ir import scalar
from firesteel.ir.cost import ceil
from firesteel.ir.decomposition import decomposed
from firesteel.ir.dtypes import F32, F64, FLOATS, DType
from firesteel.ir.index import Formula, Index, ceildiv, least, most
from firesteel.ir.lanes import across_lanes
from firesteel.ir.node import walk
from firesteel.ir.scalar import Scalar

if TYPE_CHECKING:
    from firesteel.cpu.point import Point

LONGEST_SINGLE_SUM = 1024  # float32 terms in one accumulator; more are added in float64
RUN = 32  # of those, the terms that are first added in float32
MOST_UNROLLED = 160  # nodes in all the copies of a body
ACCUMULATORS = 4  # enough to hide the latency of an addition


def emit_reduction(point: "Point", node: Scalar) -> Reg:
    if (plain := decomposed(node)) is not node:
        if plain.op != "reduce":
            return point.value(plain)
        node = plain
    if point.varies(node):
        return side_by_side([point], node, point.lanes)[0]
    variable, lanes, _ = across_lanes(node, point.frame.target.vector_bytes)
    return side_by_side([point], node, 1)[0] if variable is None else _across(point, node, variable, lanes)


def _sum_type(node: Scalar, spread: int) -> DType:
    terms = prod(variable.high + 1 for variable in node.bound) / spread
    return F64 if (node.args[0], node.dtype) == ("add", F32) and terms > LONGEST_SINGLE_SUM else node.dtype


def _start(node: Scalar, dtype: DType, lanes: int) -> Reg:
    return constant(scalar.identity(node.args[0], dtype).value, ELEMENTS[dtype], lanes)


def _accumulate(point: "Point", node: Scalar, total: Reg) -> Reg:
    code, dtype, (combiner, body) = point.code, node.dtype, node.args[:2]
    if combiner == "add" and body.op == "mul" and body.dtype == dtype and dtype in FLOATS:
        return code.intrinsic("fma", *map(point.value, body.args), total)
    return combine(code, combiner, dtype, total, cast(code, point.value(body), body.dtype, dtype))


def _runs(
    frame: Frame, node: Scalar, totals: list[Reg], extent: Index, run: int, each: int = 1
) -> Iterator[tuple[Index, Index, list[Reg]]]:
    """`range(extent)` in runs, each with the accumulators of `node.dtype` to add it to.

    Those are `totals` themselves, unless these are wider. Then each total takes in `each` of them after a run.
    """
    if totals[0].element == ELEMENTS[node.dtype]:
        yield 0, extent, totals
        return
    for block in frame.steps(ceildiv(extent, run), carried=totals):
        parts = [_start(node, node.dtype, totals[0].lanes)] * (each * len(totals))
        yield block * run, least(extent, block * run + run), parts
        for at, total in enumerate(totals):
            part = _folded(frame.code, "add", node.dtype, parts[at * each : at * each + each])
            totals[at] = frame.code.binary("fadd", total, cast(frame.code, part, node.dtype, F64))


def _folded(code: Code, combiner: str, dtype: DType, xs: list[Reg]) -> Reg:
    while len(xs) > 1:
        xs = [combine(code, combiner, dtype, a, b) for a, b in zip(xs[::2], xs[1::2], strict=True)]
    return xs[0]


def side_by_side(points: Sequence["Point"], node: Scalar, lanes: int) -> list[Reg]:
    """The reduction at each point, in one set of loops, so that they share loads. Each lane has a result of its own.

    Short inner loops, such as a filter's taps, are unrolled.
    """
    dtype, looped, frame = _sum_type(node, 1), list(node.bound), points[0].frame
    copies = len(points) * sum(isinstance(part, Scalar) and part.op != "const" for part in walk([node.args[1]]))
    unrolled: list[Formula] = []
    while looped and copies * (looped[-1].high + 1) <= (
        MOST_UNROLLED if unrolled or len(points) == 1 else 4 * MOST_UNROLLED
    ):
        copies *= int(looped[-1].high) + 1
        unrolled.insert(0, looped.pop())
    totals = [_start(node, dtype, lanes)] * len(points)
    taps = list(product(*(range(int(variable.high) + 1) for variable in unrolled)))
    *extents, extent = [variable.extent for variable in looped] or [1]
    for outer in frame.nest(extents, totals):
        for start, stop, sums in _runs(frame, node, totals, extent, ceil(RUN, len(taps))):
            for last in frame.steps(extent, start, stop, sums):
                for inner in taps:
                    step = dict(zip(looped, (*outer, last), strict=False)) | dict(zip(unrolled, inner, strict=True))
                    sums[:] = [_accumulate(x.at(step), node, old) for x, old in zip(points, sums, strict=True)]
    return [cast(frame.code, total, dtype, node.dtype) for total in totals]


def _across(point: "Point", node: Scalar, variable: Formula, lanes: int) -> Reg:
    """The lanes share the work of one result."""
    code, frame, extent = point.code, point.frame, variable.extent
    width = ACCUMULATORS if variable.high >= 2 * ACCUMULATORS * lanes - 1 else 1
    dtype = _sum_type(node, width * lanes)
    totals = [_start(node, dtype, lanes)] * (width if dtype == node.dtype else 1)
    blocks, vectors = extent // (width * lanes), ceildiv(extent, lanes)
    for outer in point.nest([other for other in node.bound if other is not variable], totals):
        for start, stop, sums in _runs(frame, node, totals, vectors, RUN * width, width):
            for block in frame.steps(blocks, start // width, least(blocks, stop // width), sums):
                for at in range(width):
                    inner = outer.across(variable, (block * width + at) * lanes, lanes, whole=True)
                    sums[at] = _accumulate(inner, node, sums[at])
            for vector in frame.steps(vectors, most(start, blocks * width), stop, sums):
                inner = outer.across(variable, vector * lanes, lanes)
                total = _accumulate(inner, node, sums[0])
                sums[0] = total if inner.tail is None else code.select(inner.tail, total, sums[0])
    total = _folded(code, node.args[0], dtype, totals)
    return cast(code, fold_lanes(code, node.args[0], dtype, total), dtype, node.dtype)


def fold_lanes(code: Code, combiner: str, dtype: DType, x: Reg) -> Reg:
    while x.lanes > 1:
        half = x.lanes // 2
        x = combine(code, combiner, dtype, code.shuffle(x, x, range(half)), code.shuffle(x, x, range(half, x.lanes)))
    return x
