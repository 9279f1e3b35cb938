"""Reductions inside an expression. An anchor that no algorithm has tiled is also computed here, plainly."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import TYPE_CHECKING

from firesteel.cpu.arithmetic import ELEMENTS, cast, combine
from firesteel.cpu.code import Code, Reg, constant
from firesteel.ir import scalar
from firesteel.ir.decomposition import decomposed
from firesteel.ir.dtypes import F32, F64, FLOATS, DType
from firesteel.ir.index import Formula, ceildiv
from firesteel.ir.lanes import across_lanes
from firesteel.ir.node import walk
from firesteel.ir.scalar import Scalar

if TYPE_CHECKING:
    from firesteel.cpu.point import Point

LONGEST_SINGLE_SUM = 1024  # float32 terms in one accumulator; more are added in float64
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


def _accumulate(point: "Point", node: Scalar, dtype: DType, total: Reg) -> Reg:
    code, (combiner, body) = point.code, node.args[:2]
    if combiner == "add" and body.op == "mul" and body.dtype == dtype and dtype in FLOATS:
        return code.intrinsic("fma", *map(point.value, body.args), total)
    return combine(code, combiner, dtype, total, cast(code, point.value(body), body.dtype, dtype))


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
    for outer in frame.nest([variable.extent for variable in looped], totals):
        for inner in product(*(range(int(variable.high) + 1) for variable in unrolled)):
            step = dict(zip([*looped, *unrolled], [*outer, *inner], strict=True))
            totals[:] = [
                _accumulate(point.at(step), node, dtype, total) for point, total in zip(points, totals, strict=True)
            ]
    return [cast(frame.code, total, dtype, node.dtype) for total in totals]


def _across(point: "Point", node: Scalar, variable: Formula, lanes: int) -> Reg:
    """The lanes share the work of one result."""
    code, frame, extent = point.code, point.frame, variable.extent
    width = ACCUMULATORS if variable.high >= 2 * ACCUMULATORS * lanes - 1 else 1
    dtype = _sum_type(node, width * lanes)
    totals = [_start(node, dtype, lanes)] * width
    blocks, vectors = extent // (width * lanes), ceildiv(extent, lanes)
    for outer in point.nest([other for other in node.bound if other is not variable], totals):
        for block in frame.steps(blocks, carried=totals):
            for at in range(width):
                inner = outer.across(variable, (block * width + at) * lanes, lanes, whole=True)
                totals[at] = _accumulate(inner, node, dtype, totals[at])
        for vector in frame.steps(vectors, blocks * width, carried=totals):
            inner = outer.across(variable, vector * lanes, lanes)
            total = _accumulate(inner, node, dtype, totals[0])
            totals[0] = total if inner.tail is None else code.select(inner.tail, total, totals[0])
    while len(totals) > 1:
        totals = [combine(code, node.args[0], dtype, a, b) for a, b in zip(totals[::2], totals[1::2], strict=True)]
    return cast(code, fold_lanes(code, node.args[0], dtype, totals[0]), dtype, node.dtype)


def fold_lanes(code: Code, combiner: str, dtype: DType, x: Reg) -> Reg:
    while x.lanes > 1:
        half = x.lanes // 2
        x = combine(code, combiner, dtype, code.shuffle(x, x, range(half)), code.shuffle(x, x, range(half, x.lanes)))
    return x
