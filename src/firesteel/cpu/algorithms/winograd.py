"""3x3 convolutions by Winograd's minimal filtering.

A task transforms the input of its patches into scratch memory. For each panel of output channels it then
does one small matrix product for each position in a patch, and transforms those back into pixels.

The transforms spread a large input's rounding errors, or a NaN, to pixels whose window misses it. So a
patch whose outputs are not finite, or too small beside its products, is summed again directly.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, ClassVar, Self

from firesteel.cpu.algorithms.matmul import Matmul
from firesteel.cpu.arithmetic import ELEMENTS, any_lane
from firesteel.cpu.code import Code, Reg, constant
from firesteel.cpu.contraction import TiledContraction
from firesteel.cpu.dots import add_products
from firesteel.cpu.point import Point
from firesteel.cpu.reductions import fold_lanes
from firesteel.cpu.schedule import BOTH, Blocks, Choices, grown
from firesteel.cpu.stores import emit_stores
from firesteel.cpu.tiles import TileRange, flat, get, panel_vectors, prefetch_share, put, tile_heights, unrolled
from firesteel.ir import scalar
from firesteel.ir.cost import ceil, divisors, guess, points, volume
from firesteel.ir.dtypes import BYTES, F32, I32
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Index, ceildiv, least, product, unflatten
from firesteel.ir.kernel import Kernel, Packing, stores_reading
from firesteel.ir.node import substitute
from firesteel.ir.schedule import Problem
from firesteel.ir.target import DOTS, Target
from firesteel.ir.tiling import Contraction, is_3x3, weight_packing
from firesteel.ir.winograd import FILTER, INPUT, OUTPUT, Matrix

MEMORY_BYTES_A_CYCLE = 4  # memory bandwidth of one core
CACHE_BYTES_A_CYCLE = 16  # from the cache that the cores share
LARGEST_BLOCK_BYTES = 768 << 10  # of transformed inputs and outputs
FEWEST_CHANNELS = 16
WIDEST_RANGE = 24  # from a pixel's largest output to its patch's largest product; in real networks it is 2 to 8
_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000  # in the bits of a float32


@frozen
class Winograd(TiledContraction):
    """It trades multiplications for larger weights, which come from memory. A row of a tile is a patch of the image."""

    algorithm: ClassVar[str] = "winograd"
    tile_fields: ClassVar[tuple[str, ...]] = ("winograd", "rows", "vectors")
    sizes: ClassVar[Sequence[int]] = tuple(FILTER)

    winograd: int = 0  # the side of a patch of outputs

    @classmethod
    def default(cls, problem: Problem) -> Self | None:
        """The fastest form, if that is clearly faster than the direct sum."""
        return min(cls.estimates(problem), key=lambda pair: pair[0], default=(0, None))[1]

    @classmethod
    def seeds(cls, problem: Problem) -> Sequence[Self]:
        slowest_first = sorted(cls.estimates(problem, float("inf")), key=lambda pair: -pair[0])
        return list({x.winograd: x for _, x in slowest_first}.values())

    @classmethod
    def estimates(cls, problem: Problem, most: float = 0.9) -> Iterator[tuple[float, Self]]:
        """Schedules with their cycles, if those are at most `most` times the direct sum's."""
        kernel, target, hints = problem
        assert kernel.anchor is not None
        if not (target.winograd and kernel.anchor.dtype == F32 and len(kernel.anchor.bound) == 3):
            return
        if (
            not (direct := Matmul.default(problem))
            or not direct.packed
            or not is_3x3(conv := direct.contraction(kernel))
        ):
            return
        hints = grown(kernel, hints, direct.fewest_points)
        if min(guess(axis.extent, hints) for axis in (conv.depth[2], conv.column)) < FEWEST_CHANNELS:
            return
        vectors = ceil(guess(conv.column.extent, hints), direct.panel) * direct.vectors
        products = points((*conv.batch, *conv.rows, *conv.depth), hints) * vectors
        limit = most * products / (2 * DOTS[direct.instruction].rate) / (target.threads if direct.parallel else 1)
        shared = {name: getattr(direct, name) for name in TiledContraction.__match_args__}
        for size in cls.sizes:
            options = cls(**shared, winograd=size)._blockings(problem._replace(hints=hints))
            yield from (option for option in options if option[0] < limit)

    def _blockings(self, problem: Problem) -> Iterator[tuple[float, Self]]:
        conv, (_, target, hints) = self.contraction(problem.kernel), problem
        threads, positions = target.threads if self.parallel else 1, (self.winograd + 2) ** 2
        channels, panel = guess(conv.depth[2].extent, hints), self.panel
        patches, column_tiles = volume(self.row_extents(conv), hints), ceil(guess(conv.column.extent, hints), panel)
        room = min(LARGEST_BLOCK_BYTES, target.l2_bytes * 3 // 4) // (positions * (channels + panel) * BYTES[F32])
        for height in self.heights(problem, patches):
            row_tiles = ceil(patches, height)
            fewest = ceil(row_tiles, max(1, room // height))
            for row_parts in {ceil(fewest * more, step) * step for step in divisors(threads) for more in (1, 2)}:
                for column_parts in divisors(threads):
                    row_block, column_block = ceil(row_tiles, row_parts), ceil(column_tiles, column_parts)
                    if row_block * height > room:
                        continue
                    row_blocks = ceil(row_tiles, row_block)
                    turns = ceil(points(conv.batch, hints) * row_blocks * ceil(column_tiles, column_block), threads)
                    rows = min(row_block * height, patches) if turns == 1 else patches / row_blocks
                    steps = column_block * positions * channels
                    products = steps * rows * self.step_cycles(height)
                    transforms = rows * positions * 3 * (channels + column_block * panel) / self.lanes
                    weights = column_block * self.filter_size() * channels * panel * BYTES[F32]
                    again = 0 if weights < target.l2_bytes // 4 else weights / CACHE_BYTES_A_CYCLE
                    # Threads that share the weights share the wait for them.
                    first = weights / MEMORY_BYTES_A_CYCLE / (1.5 if column_parts == 1 and threads > 1 else 1)
                    cycles = (
                        _overlapped(products, first) + (turns - 1) * _overlapped(products, again) + turns * transforms
                    )
                    schedule = replace(self, rows=height, row_block=row_block, column_block=column_block)
                    yield cycles, replace(schedule, columns_first=column_parts > 1)

    def heights(self, problem: Problem, patches: int) -> Sequence[int]:
        tallest = min(patches, 12, (problem.target.registers - 2) // self.vectors - 1)
        return range(max(1, tallest - 3), tallest + 1)

    def step_cycles(self, height: int) -> float:
        """For one position of one patch, one channel and one panel."""
        return (max(self.vectors * height, 8) + 1.5) / height / 2

    def filter_size(self) -> int:
        return (self.winograd + 2) ** 2

    def row_extents(self, dot: Contraction) -> tuple[Index, ...]:
        *outer, y, x = (axis.extent for axis in dot.rows)
        return *outer, ceildiv(y, self.winograd), ceildiv(x, self.winograd)

    def packings(self, kernel: Kernel) -> dict[int, Packing]:
        return weight_packing(kernel, self.contraction(kernel), panel=self.panel, dtype=F32, winograd=self.winograd)

    def pitches(self, conv: Contraction) -> tuple[int, int]:
        """Of a patch's inputs and of its outputs: a vector more, so that the rows of a tile fall in different sets."""
        channels, positions = ceil(int(conv.depth[2].high) + 1, self.lanes) * self.lanes, (self.winograd + 2) ** 2
        return positions * channels + self.lanes, positions * self.panel + self.lanes

    def blocks(self, kernel: Kernel) -> Blocks:
        (inputs, outputs), rows = self.pitches(self.contraction(kernel)), self.row_block * self.rows
        return {"inputs": (F32, rows * inputs), "outputs": (F32, rows * outputs), "patch": (F32, inputs)}

    def fma_count(self, kernel: Kernel, defined: int) -> tuple[int, float]:
        conv = self.contraction(kernel)
        each = (self.winograd + 2) ** 2 * points((*conv.batch, conv.depth[2], conv.column), {})
        return volume(self.row_extents(conv), {}) * each, 1.0

    def suits(self, kernel: Kernel, target: Target) -> bool:
        return target.winograd and self.winograd in FILTER and is_3x3(self.contraction(kernel))

    def choices(self, problem: Problem) -> Choices:
        return self.tile_choices(problem) | {"winograd": tuple(FILTER), "prefetch": BOTH}

    def repaired(self, problem: Problem) -> Self | None:
        even = self.contraction(problem.kernel).depth[2].extent % self.unroll == 0
        return replace(self, unroll=self.unroll if even else 1).within_limits(problem)

    def features(self, problem: Problem) -> dict[str, float]:
        steps = points(self.contraction(problem.kernel).depth[2:], problem.hints) * (self.winograd + 2) ** 2
        return self.tile_features(problem, steps, steps)

    def emit(self, point: Point, kernel: Kernel, scratch: Mapping[Any, int]) -> None:
        WinogradEmitter(point, kernel, self, scratch).emit(point)


def _overlapped(computing: float, waiting: float) -> float:
    return max(computing, waiting) + 0.2 * min(computing, waiting)


class WinogradEmitter:
    def __init__(self, point: Point, kernel: Kernel, schedule: Winograd, scratch: Mapping[Any, int]) -> None:
        self.frame, self.code, self.kernel, self.schedule = point.frame, point.code, kernel, schedule
        self.conv = conv = schedule.contraction(kernel)
        self.dtype, lanes = conv.node.dtype, schedule.lanes
        self.zero = constant(0, ELEMENTS[self.dtype], lanes)
        self.panel, self.side = lanes * schedule.vectors, schedule.winograd + 2
        self.channel, self.grid = conv.depth[2], schedule.row_extents(conv)
        self.channels = ceil(int(self.channel.high) + 1, lanes) * lanes
        self.input_pitch, self.output_pitch = schedule.pitches(conv)
        (self.weights,) = schedule.packings(kernel)
        self.block_rows = schedule.row_block * schedule.rows
        self.inputs, self.outputs, self.patch = scratch["inputs"], scratch["outputs"], scratch["patch"]

    def emit(self, point: Point) -> None:
        frame, column_tiles = self.frame, self.schedule.tile_counts(self.conv)[1]
        for task, rows, columns in self.schedule.task_blocks(point, self.kernel):
            for patch, at in self.patches(rows):
                self.transform_input(task, patch, at * self.input_pitch)
            for column_tile in frame.steps(column_tiles, columns.start, columns.start + columns.length):
                self.multiply_all(task, rows, column_tile)
                for patch, at in self.patches(rows):
                    start = at * self.output_pitch
                    floor = self.smallest_trusted(task, start)
                    self.transform_output(task, start)
                    with self.code.when(self.is_spoilt(task, patch, start, floor)):
                        self.sum_directly(task, patch, column_tile, start)
                    self.finish(task, patch, column_tile, start)

    def patches(self, rows: TileRange) -> Iterator[tuple[Sequence[Index], Index]]:
        """The coordinates of each patch's first pixel, and its place in the task."""
        first, total, size = rows.start * self.schedule.rows, product(self.grid), self.schedule.winograd
        for at in self.frame.steps(self.block_rows, 0, least(rows.length * self.schedule.rows, total - first)):
            coords = unflatten(self.frame.named(first + at, total), self.grid)
            *outer, y, x = (self.frame.named(coord, extent) for coord, extent in zip(coords, self.grid, strict=True))
            yield (*outer, y * size, x * size), at

    def columns(self, task: Point, patch: Sequence[Index]) -> Iterator[tuple[list[Index], list[Reg]]]:
        """Each column of a patch's input, a vector of channels at a time, with where its pixels go."""
        conv, side, lanes = self.conv, self.side, self.schedule.lanes
        (*outer, y, x), (down, across, channel) = conv.rows, conv.depth
        task = task.at(dict(zip(outer, patch, strict=False)))
        for j in self.frame.steps(side):
            pixels = []
            for i in range(side):
                pixel = substitute(conv.left, {down: 0, across: 0, y: patch[-2] + i, x: patch[-1] + j})
                within = scalar.inside(patch[-2] + i, y.extent + 2) & scalar.inside(patch[-1] + j, x.extent + 2)
                pixels.append(_within(within, pixel))
            for at in self.frame.steps(self.channels // lanes):
                point = task.across(channel, at * lanes, lanes, channel.extent % lanes == 0)
                places = [(i * side + j) * self.channels + at * lanes for i in range(side)]
                yield places, [point.vector(pixel) for pixel in pixels]

    def transform_input(self, task: Point, patch: Sequence[Index], start: Index) -> None:
        side, matrix = self.side, INPUT[self.schedule.winograd]
        for places, pixels in self.columns(task, patch):
            for place, result in zip(places, transform(self.code, matrix, pixels), strict=True):
                put(task, self.inputs, start + place, result)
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

    def multiply_all(self, task: Point, rows: TileRange, column_tile: Index) -> None:
        frame, column_tiles = self.frame, self.schedule.tile_counts(self.conv)[1]
        for position in frame.steps(self.side**2):
            block = (task.bound(flat(self.conv.batch)) * column_tiles + column_tile) * self.side**2 + position
            for tile in frame.steps(rows.most, 0, rows.length):
                for _, height in tile_heights(task, product(self.grid), self.schedule.rows, rows.start + tile):
                    self.multiply(task, block, position, tile, height)

    def multiply(self, task: Point, block: Index, position: Index, tile: Index, height: int) -> None:
        depth, starts = self.channel.extent, range(0, self.panel, self.schedule.lanes)
        first, weights = tile * self.schedule.rows, self.weights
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

    def peak(self, task: Point, starts: Sequence[Index]) -> Reg:
        """Each lane's largest magnitude over some panels, as bits: these order as numbers do, with NaN on top."""
        code, lanes = self.code, self.schedule.lanes
        places = [start + at for start in starts for at in range(0, self.panel, lanes)]
        bits = (code.reinterpret(get(task, self.outputs, place, self.zero), "i32") for place in places)
        return reduce(partial(code.intrinsic, "smax"), [code.binary("and", x, _MAGNITUDE) for x in bits])

    def smallest_trusted(self, task: Point, start: Index) -> Reg:
        """A patch's rounding errors scale with its largest product. Together, these positions cover every input."""
        code, lines = self.code, (0, 1, self.side - 1)
        peak = self.peak(task, [start + (i * self.side + j) * self.panel for i in lines for j in lines])
        largest = code.reinterpret(fold_lanes(code, "max", I32, peak), "float")
        return code.reinterpret(code.binary("fmul", largest, 1 / WIDEST_RANGE), "i32")

    def is_spoilt(self, task: Point, patch: Sequence[Index], start: Index, floor: Reg) -> Reg:
        """Whether an output is not finite, or all of a pixel's are below `floor`. A window of zeros is fixed here."""
        code, conv, infinite = self.code, self.conv, constant(_INFINITY, "i32", self.schedule.lanes)
        worst = [constant(0, "i32", self.schedule.lanes)]
        flag = code.allocate("i8", 1)
        code.store(flag, constant(0, "i8"))
        for pixel, place in self.pixels(task, patch, start, worst):
            peak = self.peak(task, [place])
            worst[0] = code.intrinsic("smax", worst[0], peak)
            with code.when(code.binary("xor", any_lane(code, code.compare("sge", peak, floor)), 1)):
                window = pixel.at({}).value(scalar.reduce("add", abs(conv.left), *conv.depth))
                with code.when(code.compare("une", window, 0.0)):
                    code.store(flag, constant(1, "i8"))
                for at in range(0, self.panel, self.schedule.lanes):
                    put(task, self.outputs, place + at, self.zero)
        drowned = code.compare("ne", code.load(flag, "i8"), 0)
        return code.binary("or", drowned, any_lane(code, code.compare("sge", worst[0], infinite)))

    def sum_directly(self, task: Point, patch: Sequence[Index], column_tile: Index, start: Index) -> None:
        """As many rows of pixels at a time as the registers hold, since they share the work of recovering a tap."""
        conv, frame, size, lanes = self.conv, self.frame, self.schedule.winograd, self.schedule.lanes
        (down, across, channel), weight = conv.depth, self.original_weight(column_tile)
        for places, pixels in self.columns(task, patch):
            for place, pixel in zip(places, pixels, strict=True):
                put(task, self.patch, place, pixel)
        height = min(size, frame.target.registers // 2 // size)
        for part, vector in frame.nest([size // height, self.schedule.vectors]):
            positions = [(part * height + i) * self.side + j for i in range(height) for j in range(size)]
            sums = [self.zero] * len(positions)
            for step in task.across(conv.column, vector * lanes, lanes, whole=True).nest(conv.depth, sums):
                addresses = [(at + down * self.side + across) * self.channels + channel for at in positions]
                inputs = (step.value(scalar.load(self.patch, self.dtype, address)) for address in addresses)
                add_products(self.code, sums, inputs, [step.vector(weight)])
            for at, total in zip(positions, sums, strict=True):
                put(task, self.outputs, start + at * self.panel + vector * lanes, total)

    def original_weight(self, column_tile: Index) -> scalar.Scalar:
        """The filter's tap, from its transformed form. The column counts from the start of its panel."""
        conv, matrix = self.conv, FILTER[self.schedule.winograd]
        down, across, channel = conv.depth
        block = (flat(conv.batch) * self.schedule.tile_counts(conv)[1] + column_tile) * self.side**2

        def stored(i: Index, j: Index) -> scalar.Scalar:
            address = ((block + i * self.side + j) * channel.extent + channel) * self.panel + conv.column
            return scalar.load(self.weights, self.dtype, address)

        def tap(at: Index, row: Callable[[Index], scalar.Scalar]) -> scalar.Scalar:
            """The first and the last row each hold one tap, and the next two differ by the middle one."""
            first, middle = at + at // 2 * (self.side - 3), scalar.same_index(at, 1)
            ends = scalar.where(at < 1, scalar.const(1 / matrix[0][0], self.dtype), 1)  # type: ignore[arg-type]
            rows = row(first) - scalar.where(middle, row(first + at % 2), 0)
            return rows * scalar.where(middle, 0.5 / matrix[1][1], ends)

        return tap(down, lambda i: tap(across, lambda j: stored(i, j)))

    def pixels(
        self, task: Point, patch: Sequence[Index], start: Index, carried: list[Reg] | None = None
    ) -> Iterator[tuple[Point, Index]]:
        """Each pixel of a patch that lies within the image, and where its panel of outputs starts."""
        (*outer, y, x), size = self.conv.rows, self.schedule.winograd
        for i in self.frame.steps(size, 0, least(size, y.extent - patch[-2]), carried):
            for j in self.frame.steps(size, 0, least(size, x.extent - patch[-1]), carried):
                pixel = task.at(dict(zip(outer, patch, strict=False)) | {y: patch[-2] + i, x: patch[-1] + j})
                yield pixel, start + (i * self.side + j) * self.panel

    def finish(self, task: Point, patch: Sequence[Index], column_tile: Index, start: Index) -> None:
        column = self.conv.column
        for pixel, place in self.pixels(task, patch, start):
            stores = stores_reading(self.kernel, scalar.load(self.outputs, self.dtype, place + column % self.panel))
            for point in panel_vectors(pixel, column, column_tile, self.schedule.lanes, self.schedule.vectors):
                emit_stores(point, stores)


def _within(condition: scalar.Scalar, pixel: scalar.Scalar) -> scalar.Scalar:
    """The pixel, or zero where a patch hangs over the edge of the image."""
    if pixel.op == "guard" and pixel.otherwise is scalar.const(0, pixel.dtype):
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
