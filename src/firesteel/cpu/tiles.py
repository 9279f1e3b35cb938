"""What the tiled algorithms share: the product of a register tile, and copying an operand into a dense block."""

from collections.abc import Sequence
from typing import NamedTuple

from firesteel.cpu.arithmetic import to_memory
from firesteel.cpu.code import Code, Reg
from firesteel.cpu.memory import pointer_to
from firesteel.cpu.point import Point
from firesteel.ir.index import Formula, Index, ceildiv, least
from firesteel.ir.lanes import step_cost
from firesteel.ir.node import walk
from firesteel.ir.scalar import Scalar


class Span(NamedTuple):
    """`count` values of `variable` from `start`. The count is never more than `most`."""

    variable: Formula
    start: Index
    count: Index
    most: int


def get(point: Point, buffer: int, address: Index, like: Reg) -> Reg:
    """A whole vector of a scratch buffer."""
    return point.code.load(pointer_to(point, buffer, like.element, address), like.element, like.lanes)


def put(point: Point, buffer: int, address: Index, value: Reg) -> None:
    value = to_memory(point.code, value)
    point.code.store(pointer_to(point, buffer, value.element, address), value)


def even_part(count: Index, parts: Index, part: Index) -> tuple[Index, Index]:
    """Where the `part`th of `parts` nearly equal runs of `range(count)` starts and stops."""
    return part * count // parts, (part + 1) * count // parts


def add_products(code: Code, sums: list[Reg], left: Scalar, rows: Sequence[Point], columns: Sequence[Reg]) -> None:
    """One step of a sum, for a tile that is kept row by row in `sums`."""
    for i, row in enumerate(rows):
        x = row.value(left)
        for j, column in enumerate(columns):
            at = i * len(columns) + j
            sums[at] = code.intrinsic("fma", x, column, sums[at])


def copy_block(point: Point, source: Scalar, rows: Span, columns: Span, lanes: int, goal: int, start: Index) -> None:
    """Copy `source` into buffer `goal` from `start` on, in rows of `columns.most` elements.

    The last vector of a row is filled up with anything, and as many as `lanes - 1` more rows may be.
    """
    frame, code, pitch = point.frame, point.code, columns.most
    nodes = walk([source])
    if step_cost(nodes, columns.variable, lanes) <= step_cost(nodes, rows.variable, lanes) + lanes or rows.most < 4:
        for row in frame.steps(rows.most, 0, rows.count):
            line = point.at({rows.variable: rows.start + row})
            for at in frame.steps(pitch // lanes, 0, ceildiv(columns.count, lanes)):
                inner = line.across(columns.variable, columns.start + at * lanes, lanes, columns.count % lanes == 0)
                put(point, goal, start + row * pitch + at * lanes, inner.vector(source))
        return
    for across in frame.steps(pitch // lanes, 0, ceildiv(columns.count, lanes)):
        for down in frame.steps(ceildiv(rows.most, lanes), 0, ceildiv(rows.count, lanes)):
            line = point.across(rows.variable, rows.start + down * lanes, lanes)
            places = [across * lanes + at for at in range(lanes)]
            if columns.count % lanes != 0:
                places = [least(place, columns.count - 1) for place in places]
            vectors = [to_memory(code, line.at({columns.variable: columns.start + at}).vector(source)) for at in places]
            for at, vector in enumerate(_transposed(code, vectors)):
                put(point, goal, start + (down * lanes + at) * pitch + across * lanes, vector)


def _transposed(code: Code, vectors: list[Reg]) -> list[Reg]:
    lanes, half = len(vectors), len(vectors) // 2
    zips = [[start + at // 2 + at % 2 * lanes for at in range(lanes)] for start in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        vectors = [code.shuffle(vectors[at], vectors[at + half], picks) for at in range(half) for picks in zips]
    return vectors
