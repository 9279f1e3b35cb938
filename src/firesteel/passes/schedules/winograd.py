"""When Winograd's algorithm pays: it trades multiplications for larger weights, which come from memory."""

from dataclasses import replace

from firesteel.ir.cost import Hints, ceil, divisors, guess, points, volume
from firesteel.ir.dtypes import BYTES, F32
from firesteel.ir.kernel import Schedule
from firesteel.ir.target import Target
from firesteel.ir.tiling import Contraction, is_3x3, tile_rows

MEMORY_BYTES_A_CYCLE = 7  # memory bandwidth of one core
CACHE_BYTES_A_CYCLE = 16  # from the cache that the cores share
LARGEST_BLOCK_BYTES = 768 << 10  # of transformed inputs and outputs, on the stack
FEWEST_CHANNELS = 16


def winograd_schedule(direct: Schedule, conv: Contraction, target: Target, hints: Hints) -> Schedule | None:
    """The fastest form of Winograd's algorithm, if that is clearly faster than `direct`."""
    if not (target.winograd and direct.packed and conv.node.dtype == F32 and is_3x3(conv)):
        return None
    if min(guess(axis.extent, hints) for axis in (conv.depth[2], conv.column)) < FEWEST_CHANNELS:
        return None
    base = replace(direct, algorithm="winograd", paired=False, depth_block=0, stage_left=False)
    options = [option for size in (2, 4) for option in _options(replace(base, winograd=size), conv, target, hints)]
    cycles, best = min(options, key=lambda option: option[0], default=(0, None))
    vectors = ceil(guess(conv.column.extent, hints), direct.lanes * direct.vectors) * direct.vectors
    products = points((*conv.batch, *conv.rows, *conv.depth), hints) * vectors
    return (
        best
        if cycles < 0.9 * products / (4 if direct.paired else 2) / (target.threads if direct.parallel else 1)
        else None
    )


def _options(base: Schedule, conv: Contraction, target: Target, hints: Hints) -> list[tuple[float, Schedule]]:
    threads, positions = target.threads if base.parallel else 1, (base.winograd + 2) ** 2
    channels, panel = guess(conv.depth[2].extent, hints), base.lanes * base.vectors
    patches, column_tiles = volume(tile_rows(conv, base), hints), ceil(guess(conv.column.extent, hints), panel)
    tallest = min(12, (target.registers - 2) // base.vectors - 1)
    room = min(LARGEST_BLOCK_BYTES, target.l2_bytes * 3 // 4) // (positions * (channels + panel) * BYTES[F32])
    options = []
    for height in range(max(1, min(patches, tallest) - 3), min(patches, tallest) + 1):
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
                products = steps * rows * (max(base.vectors * height, 8) + 1.5) / height / 2
                transforms = rows * positions * 3 * (channels + column_block * panel) / base.lanes
                weights = steps * panel * BYTES[F32]
                again = 0 if weights < target.l2_bytes // 4 else weights / CACHE_BYTES_A_CYCLE
                # Threads that share the weights share the wait for them.
                first = weights / MEMORY_BYTES_A_CYCLE / (1.5 if column_parts == 1 and threads > 1 else 1)
                cycles = _overlapped(products, first) + (turns - 1) * _overlapped(products, again) + turns * transforms
                schedule = replace(base, rows=height, row_block=row_block, column_block=column_block)
                options.append((cycles, replace(schedule, columns_first=column_parts > 1)))
    return options


def _overlapped(computing: float, waiting: float) -> float:
    return max(computing, waiting) + 0.2 * min(computing, waiting)
