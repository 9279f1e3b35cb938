"""What the tiled algorithms share: the loops of a register tile, and copying an operand into a dense block."""

from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

from firesteel.cpu.arithmetic import IN_MEMORY, to_memory
from firesteel.cpu.code import Code, Reg, bytes_of
from firesteel.cpu.memory import pointer_to
from firesteel.cpu.point import Point
from firesteel.cpu.schedule import WORTH_THREADS
from firesteel.ir.cost import ceil
from firesteel.ir.dtypes import BYTES, DType
from firesteel.ir.index import Formula, Index, ceildiv, dense_strides, high, least, offset_of
from firesteel.ir.lanes import step_cost
from firesteel.ir.node import walk
from firesteel.ir.scalar import Scalar
from firesteel.ir.target import Target

LINE_BYTES = 64
LONG_SUM = 64  # steps


class TileRange(NamedTuple):
    """`length` values of `variable` from `start`. The length is never more than `most`."""

    variable: Formula
    start: Index
    length: Index
    most: int

    @staticmethod
    def within(variable: Formula, start: Index, size: int) -> "TileRange":
        """A block that starts at a multiple of `size`, and is cut short at the variable's end."""
        length = size if variable.extent % size == 0 else least(size, variable.extent - start)
        return TileRange(variable, start, length, size)


def get(point: Point, buffer: int, address: Index, like: Reg) -> Reg:
    """A whole vector of a scratch buffer."""
    return point.code.load(pointer_to(point, buffer, like.element, address), like.element, like.lanes)


def put(point: Point, buffer: int, address: Index, value: Reg) -> None:
    value = to_memory(point.code, value)
    point.code.store(pointer_to(point, buffer, value.element, address), value)


def even_part(count: Index, parts: Index, part: Index) -> tuple[Index, Index]:
    """Where the `part`th of `parts` nearly equal runs of `range(count)` starts and stops."""
    return part * count // parts, (part + 1) * count // parts


def flat(variables: tuple[Formula, ...]) -> Index:
    return offset_of(variables, dense_strides([variable.extent for variable in variables]))


def tile_heights(point: Point, total: Index, height: int, tile: Index) -> Iterator[tuple[Index, int]]:
    """The first row and the height of a tile. A last, shorter tile gets code of its own.

    If the count of rows is symbolic, a tile may reach past the last one. A lone size, such as a batch, is
    often small, and so is worth a tile of half the height.
    """
    code, short = point.code, total % height if isinstance(total, int) else height // 2 * (total.op == "symbol")
    if not short or short == total:
        yield tile * height, short or height
        return
    tall = (total - short + height - 1) // height  # how many tiles have the full height
    whole = point.nonnegative(tall - 1 - tile)
    with code.when(whole):
        yield (point.frame.named(tile, tall) if isinstance(tall, int) else tile) * height, height
    with code.when(code.binary("xor", whole, 1)):
        yield total - short if isinstance(total, int) else tile * height, short


def panel_vectors(point: Point, column: Formula, tile: Index, lanes: int, vectors: int) -> Iterator[Point]:
    """A loop over the vectors of one tile of columns."""
    width, panel = column.extent, lanes * vectors
    # Several vectors at once, where none is wasted, overlap the latencies of a long epilogue.
    lanes *= gcd(vectors, point.frame.target.registers // 8) if width % panel == 0 else 1
    steps = panel // lanes
    for at in point.frame.steps(
        steps, 0, steps if width % panel == 0 else least(steps, ceildiv(width, lanes) - tile * steps)
    ):
        yield point.across(column, tile * panel + at * lanes, lanes, width % lanes == 0)


def unrolled(
    point: Point, most: Index, count: Index, unroll: int, sums: list[Reg], stride: int = 1
) -> Iterator[tuple[Index, int]]:
    """A loop over `range(0, count, stride)` with up to `unroll` steps a turn, and another for the rest of a long one.

    The first step of a turn comes with the turn's length, and the others with 0.
    """
    dividing = next(steps for steps in range(unroll, 0, -1) if steps == 1 or count % (steps * stride) == 0)
    turn = stride * (unroll if high(most) >= LONG_SUM else dividing)
    for at in point.frame.steps(most // turn, 0, count // turn, sums):
        yield at * turn, turn
        for within in range(stride, turn, stride):
            point.code.fence()
            yield at * turn + within, 0
    for at in point.frame.steps(turn // stride, 0, count % turn // stride, sums):
        yield point.frame.named(count // turn * turn + at * stride, most), stride


def unroll_factor(products: int, vectors: int = 2) -> int:
    """A loop's own instructions take issue slots from the products, above all when two threads share a core.

    A tile of one vector multiplies straight from memory, which on x86 takes two slots if the address has an index.
    """
    return 1 if products <= WORTH_THREADS else 4 if vectors > 1 else 16


def streams_for(vectors: int, threads: int, most: int) -> int:
    """How many vectors of columns to read at once: enough to keep memory busy, and so that the threads get the same."""
    return min(range(most, most // 2 - 1, -1), key=lambda each: ceil(ceil(vectors, each), threads) * each)


def most_rows(target: Target, vectors: int, spare: int = 0) -> int:
    """Of a register tile. Beside the sums, a step holds one row of the right operand and one number of the left."""
    return max(1, (target.registers - 1 - spare - vectors) // vectors)


def prefetch_share(
    point: Point, buffer: int, dtype: DType, start: Index, step: Index, panel: int, tiles: int, stride: int = 1
) -> None:
    """Prefetch part of the block of weights at `start`, so that all of it is fetched after `tiles` row tiles."""
    share, line = ceil(panel, tiles), LINE_BYTES // BYTES[dtype]
    for at in range(0, share * stride, line):
        point.code.prefetch(pointer_to(point, buffer, IN_MEMORY[dtype], point.bound(start + step * share + at)))


def copy_block(
    point: Point, source: Scalar, rows: TileRange, columns: TileRange, lanes: int, goal: int, start: Index
) -> None:
    """Copy `source` into buffer `goal` from `start` on, in rows of `columns.most` elements.

    The last vector of a row is padded with arbitrary values, which may also fill up to `lanes - 1` more rows.
    """
    frame, code, pitch = point.frame, point.code, columns.most
    nodes = walk([source])
    if step_cost(nodes, columns.variable, lanes) <= step_cost(nodes, rows.variable, lanes) + lanes or rows.most < 4:
        for row in frame.steps(rows.most, 0, rows.length):
            line = point.at({rows.variable: rows.start + row})
            for at in frame.steps(pitch // lanes, 0, ceildiv(columns.length, lanes)):
                inner = line.across(columns.variable, columns.start + at * lanes, lanes, columns.length % lanes == 0)
                put(point, goal, start + row * pitch + at * lanes, inner.vector(source))
        return
    for across in frame.steps(pitch // lanes, 0, ceildiv(columns.length, lanes)):
        for down in frame.steps(ceildiv(rows.most, lanes), 0, ceildiv(rows.length, lanes)):
            line = point.across(rows.variable, rows.start + down * lanes, lanes, rows.length % lanes == 0)
            places = [across * lanes + at for at in range(lanes)]
            if columns.length % lanes != 0:
                places = [least(place, columns.length - 1) for place in places]
            vectors = [to_memory(code, line.at({columns.variable: columns.start + at}).vector(source)) for at in places]
            for at, vector in enumerate(_transposed(code, vectors)):
                put(point, goal, start + (down * lanes + at) * pitch + across * lanes, vector)


def _transposed(code: Code, vectors: list[Reg]) -> list[Reg]:
    """First within blocks of 128 bits and then between them, since those shuffles are one instruction everywhere."""
    lanes = len(vectors)
    size = min(lanes, 16 // bytes_of(vectors[0].element))
    half, blocks = size // 2, lanes // size
    zips = [[at // size * size + start + at % size // 2 + at % 2 * lanes for at in range(lanes)] for start in (0, half)]
    unzips = [[(2 * (at // size) + start) * size + at % size for at in range(lanes)] for start in (0, 1)]
    groups = [vectors[at : at + size] for at in range(0, lanes, size)]
    for _ in range(size.bit_length() - 1):
        groups = [[code.shuffle(x[at], x[at + half], picks) for at in range(half) for picks in zips] for x in groups]
    lines = [list(line) for line in zip(*groups, strict=True)]
    for _ in range(blocks.bit_length() - 1):
        lines = [
            [code.shuffle(x[at], x[at + 1], picks) for picks in unzips for at in range(0, blocks, 2)] for x in lines
        ]
    return [line[block] for block in range(blocks) for line in lines]
