"""3x3 convolutions by Winograd's minimal filtering.

A task transforms the input of its patches onto the stack. For each panel of output channels it then
does one small matrix product for each position in a patch, and transforms those back into pixels.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

from firesteel.cpu.arithmetic import ELEMENTS, any_lane
from firesteel.cpu.code import Code, Reg, constant
from firesteel.cpu.loops import emit_stores
from firesteel.cpu.point import Point
from firesteel.cpu.tiles import (
    Span,
    add_products,
    flat,
    get,
    panel_vectors,
    prefetch_share,
    put,
    task_blocks,
    tile_heights,
    unrolled,
)
from firesteel.ir import scalar
from firesteel.ir.cost import ceil
from firesteel.ir.index import Index, least, product, unflatten
from firesteel.ir.kernel import Kernel, Schedule, stores_reading
from firesteel.ir.node import substitute
from firesteel.ir.tiling import contraction_of, tile_counts, tile_rows, weight_load
from firesteel.ir.winograd import FILTER, INPUT, OUTPUT, Matrix


def emit_winograd(point: Point, kernel: Kernel, schedule: Schedule) -> None:
    _Winograd(point, kernel, schedule).emit(point)


class _Winograd:
    def __init__(self, point: Point, kernel: Kernel, schedule: Schedule) -> None:
        self.frame, self.code, self.kernel, self.schedule = point.frame, point.code, kernel, schedule
        self.found = found = contraction_of(kernel, schedule.vector_axis)
        self.dtype, lanes = found.node.dtype, schedule.lanes
        self.zero = constant(0, ELEMENTS[self.dtype], lanes)
        self.panel, self.side = lanes * schedule.vectors, schedule.winograd + 2
        self.channel, self.grid = found.depth[2], tile_rows(found, schedule)
        self.channels = ceil(int(self.channel.high) + 1, lanes) * lanes
        # A vector more, so that the rows of a tile fall in different sets of the cache.
        self.input_pitch = self.side**2 * self.channels + lanes
        self.output_pitch = self.side**2 * self.panel + lanes
        self.block_rows = schedule.row_block * schedule.rows
        self.inputs = self.frame.scratch(self.dtype, self.block_rows * self.input_pitch)
        self.outputs = self.frame.scratch(self.dtype, self.block_rows * self.output_pitch)

    def emit(self, point: Point) -> None:
        frame, column_tiles = self.frame, tile_counts(self.found, self.schedule)[1]
        for task, rows, columns in task_blocks(point, self.kernel, self.schedule):
            for patch, at in self.patches(rows):
                self.transform_input(task, patch, at * self.input_pitch)
            for column_tile in frame.steps(column_tiles, columns.start, columns.start + columns.length):
                for position in frame.steps(self.side**2):
                    block = (task.bound(flat(self.found.batch)) * column_tiles + column_tile) * self.side**2 + position
                    for tile in frame.steps(rows.most, 0, rows.length):
                        for _, height in tile_heights(task, product(self.grid), self.schedule.rows, rows.start + tile):
                            self.multiply(task, block, position, tile, height)
                for patch, at in self.patches(rows):
                    self.transform_output(task, at * self.output_pitch)
                    self.repair(task, patch, column_tile, at * self.output_pitch)
                    self.finish(task, patch, column_tile, at * self.output_pitch)

    def patches(self, rows: Span) -> Iterator[tuple[Sequence[Index], Index]]:
        """The coordinates of each patch's first pixel, and its place in the task."""
        first, total, size = rows.start * self.schedule.rows, product(self.grid), self.schedule.winograd
        for at in self.frame.steps(self.block_rows, 0, least(rows.length * self.schedule.rows, total - first)):
            coords = unflatten(self.frame.named(first + at, total), self.grid)
            *outer, y, x = (self.frame.named(coord, extent) for coord, extent in zip(coords, self.grid, strict=True))
            yield (*outer, y * size, x * size), at

    def transform_input(self, task: Point, patch: Sequence[Index], start: Index) -> None:
        found, side, lanes, matrix = self.found, self.side, self.schedule.lanes, INPUT[self.schedule.winograd]
        (*outer, y, x), (down, across, channel) = found.rows, found.depth
        task = task.at(dict(zip(outer, patch, strict=False)))
        for j in self.frame.steps(side):
            pixels = []
            for i in range(side):
                pixel = substitute(found.left, {down: 0, across: 0, y: patch[-2] + i, x: patch[-1] + j})
                within = scalar.inside(patch[-2] + i, y.extent + 2) & scalar.inside(patch[-1] + j, x.extent + 2)
                pixels.append(_within(within, pixel))
            for at in self.frame.steps(self.channels // lanes):
                point = task.across(channel, at * lanes, lanes, channel.extent % lanes == 0)
                for i, x_i in enumerate(transform(self.code, matrix, [point.vector(pixel) for pixel in pixels])):
                    put(task, self.inputs, start + (i * side + j) * self.channels + at * lanes, x_i)
        for line in self.frame.steps(side):
            self.transform_line(
                task, matrix, self.inputs, start + line * side * self.channels, self.channels, self.channels
            )

    def transform_line(self, task: Point, matrix: Matrix, buffer: int, start: Index, step: int, length: int) -> None:
        """Transform, in place, runs of `length` elements that lie `step` apart."""
        for at in self.frame.steps(length // self.schedule.lanes):
            places = [start + i * step + at * self.schedule.lanes for i in range(self.side)]
            results = transform(self.code, matrix, [get(task, buffer, place, self.zero) for place in places])
            for place, result in zip(places, results, strict=False):
                put(task, buffer, place, result)

    def multiply(self, task: Point, block: Index, position: Index, tile: Index, height: int) -> None:
        load, depth, starts = (
            weight_load(self.kernel, self.found),
            self.channel.extent,
            range(0, self.panel, self.schedule.lanes),
        )
        assert load is not None
        first, weights = tile * self.schedule.rows, load.args[0]
        sums = [self.zero] * (height * len(starts))
        for k, turn in unrolled(task, depth, depth, self.schedule.unroll if height == self.schedule.rows else 1, sums):
            columns = [get(task, weights, (block * depth + k) * self.panel + start, self.zero) for start in starts]
            if self.schedule.prefetch and turn:
                following = (block + 1) * depth * self.panel
                prefetch_share(
                    task, weights, self.dtype, following, tile * depth + k, self.panel, self.schedule.row_block, turn
                )
            places = [(first + i) * self.input_pitch + position * self.channels + k for i in range(height)]
            add_products(
                self.code, sums, (task.value(scalar.load(self.inputs, self.dtype, at)) for at in places), columns
            )
        places = [(first + i) * self.output_pitch + position * self.panel + at for i in range(height) for at in starts]
        for place, total in zip(places, sums, strict=True):
            put(task, self.outputs, place, total)

    def transform_output(self, task: Point, start: Index) -> None:
        matrix, line = OUTPUT[self.schedule.winograd], self.side * self.panel
        self.transform_line(task, matrix, self.outputs, start, line, line)
        for i in self.frame.steps(self.schedule.winograd):
            self.transform_line(task, matrix, self.outputs, start + i * line, self.panel, self.panel)

    def repair(self, task: Point, patch: Sequence[Index], column_tile: Index, start: Index) -> None:
        """The transforms spread a NaN or an infinity over a whole patch, so such a patch is summed directly."""
        found, frame, code, size = self.found, self.frame, self.code, self.schedule.winograd
        # Every input reaches one of the corners, in every channel.
        corners = [start + (i * self.side + j) * self.panel for i in (0, size - 1) for j in (0, size - 1)]
        total = reduce(partial(code.binary, "fadd"), (get(task, self.outputs, at, self.zero) for at in corners))
        with code.when(any_lane(code, code.compare("une", code.binary("fsub", total, total), 0.0))):
            direct = scalar.reduce("add", found.left * self.original_weight(column_tile), *found.depth)
            for pixel, place in self.pixels(task, patch, start):
                for at in frame.steps(self.schedule.vectors):
                    first = at * self.schedule.lanes
                    point = pixel.across(found.column, first, self.schedule.lanes, whole=True)
                    put(task, self.outputs, place + first, point.vector(direct))

    def original_weight(self, column_tile: Index) -> scalar.Scalar:
        """The filter's tap, from its transformed form. The column counts from the start of its panel."""
        found, matrix, load = self.found, FILTER[self.schedule.winograd], weight_load(self.kernel, self.found)
        assert load is not None
        down, across, channel = found.depth
        block = (flat(found.batch) * tile_counts(found, self.schedule)[1] + column_tile) * self.side**2

        def stored(i: Index, j: Index) -> scalar.Scalar:
            address = ((block + i * self.side + j) * channel.extent + channel) * self.panel + found.column
            return scalar.load(load.args[0], self.dtype, address)

        def tap(at: Index, row: Callable[[Index], scalar.Scalar]) -> scalar.Scalar:
            """The first and the last row each hold one tap, and the next two differ by the middle one."""
            end, middle = row(at // 2 * (self.side - 1)), (row(1) - row(2)) * (0.5 / matrix[1][1])
            return scalar.where(at < 1, end * (1 / matrix[0][0]), scalar.where(at < 2, middle, end))  # type: ignore[arg-type]

        return tap(down, lambda i: tap(across, lambda j: stored(i, j)))

    def pixels(self, task: Point, patch: Sequence[Index], start: Index) -> Iterator[tuple[Point, Index]]:
        """Each pixel of a patch that lies within the image, and where its panel of outputs starts."""
        (*outer, y, x), size = self.found.rows, self.schedule.winograd
        for i in self.frame.steps(size, 0, least(size, y.extent - patch[-2])):
            for j in self.frame.steps(size, 0, least(size, x.extent - patch[-1])):
                pixel = task.at(dict(zip(outer, patch, strict=False)) | {y: patch[-2] + i, x: patch[-1] + j})
                yield pixel, start + (i * self.side + j) * self.panel

    def finish(self, task: Point, patch: Sequence[Index], column_tile: Index, start: Index) -> None:
        column = self.found.column
        for pixel, place in self.pixels(task, patch, start):
            stores = stores_reading(self.kernel, scalar.load(self.outputs, self.dtype, place + column % self.panel))
            for point in panel_vectors(pixel, column, column_tile, self.schedule):
                emit_stores(point, stores)


def _within(condition: scalar.Scalar, pixel: scalar.Scalar) -> scalar.Scalar:
    """The pixel, or zero where a patch hangs over the edge of the image."""
    if pixel.op == "guard" and pixel.args[2] is scalar.const(0, pixel.dtype):
        condition, pixel = condition & pixel.args[0], pixel.args[1]
    return scalar.guard(condition, pixel, 0)


def transform(code: Code, matrix: Matrix, xs: Sequence[Reg]) -> list[Reg]:
    """`matrix @ xs`. Neighbouring rows or columns that differ only in signs share their work."""

    def total(parts: Sequence[tuple[float, Reg]]) -> Reg:
        (scale, result), *rest = sorted(parts, key=lambda part: part[0] != 1)
        result = result if scale == 1 else code.binary("fmul", result, scale)
        for scale, x in rest:
            simple = {1.0: "fadd", -1.0: "fsub"}.get(scale)
            result = code.binary(simple, result, x) if simple else code.intrinsic("fma", x, scale, result)
        return result

    def mirrored(a: Sequence[float], b: Sequence[float]) -> bool:
        return [abs(x) for x in a] == [abs(x) for x in b]

    results: list[Reg] = []
    columns = list(zip(*matrix, strict=True))
    for row, following in zip(matrix, [*matrix[1:], ()], strict=True):
        if len(results) > matrix.index(row):
            continue
        if mirrored(row, following):
            even = total([(a, x) for a, b, x in zip(row, following, xs, strict=True) if a and a == b])
            odd = total([(a, x) for a, b, x in zip(row, following, xs, strict=True) if a != b])
            results += [code.binary("fadd", even, odd), code.binary("fsub", even, odd)]
            continue
        parts = dict(enumerate(zip(row, xs, strict=True)))
        for at in range(len(row) - 1):
            if at in parts and row[at] and mirrored(columns[at], columns[at + 1]):
                pair = code.binary("fadd" if row[at] == row[at + 1] else "fsub", xs[at], parts.pop(at + 1)[1])
                parts[at] = (row[at], pair)
        results.append(total([part for part in parts.values() if part[0]]))
    return results
