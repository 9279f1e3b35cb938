"""Loads and stores, by how the address moves from lane to lane."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from firesteel.cpu.arithmetic import IN_MEMORY, any_lane, from_memory, resize, to_memory
from firesteel.cpu.code import Code, Reg, bytes_of, constant, constants
from firesteel.cpu.frame import scaled
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Index, high, linear, low, stride_along, terms
from firesteel.ir.lanes import is_mostly_local, lane_offsets, split_by_lane

if TYPE_CHECKING:
    from firesteel.cpu.point import Point

MOST_ZERO_BYTES = 32 << 10
MOST_SINGLE_LOADS = 16  # lanes
NEAR = 4096  # elements; loads this near to each other share one choice between memory and zeros


def conjoin(code: Code, *conditions: Reg | None) -> Reg | None:
    result = None
    for condition in sorted(filter(None, conditions), key=lambda condition: condition.depth):
        result = condition if result is None else code.binary("and", result, condition)
    return result


def pointer_to(
    point: "Point", buffer: int, element: str, address: Index, valid: Reg | None = None, span: int = 1
) -> Reg:
    """Where `valid` is false, the result points at `span` zeros instead.

    That choice is made outside the loops that `valid` does not depend on, so padding costs nothing within them.
    """
    code, pointer = point.code, point.frame.pointers[buffer]
    scales, start = terms(address)
    key = (pointer.text, element, *scales.items())
    shareable = valid is None and (isinstance(address, int) or not address.loads)
    if shareable and (known := code.recall(key)):
        return code.offset(known, element, start)
    steps = sorted(((scaled(code, point.integer(term), c), (term, c)) for term, c in scales.items()), key=_depth)
    if valid is not None:
        inner = [step for step in steps if step[0].depth > valid.depth]
        reach = linear(part for _, part in inner)
        if low(reach) < 0 or (high(reach) + span) * bytes_of(element) > MOST_ZERO_BYTES:
            inner, reach = [], 0
        for step, _ in steps[: len(steps) - len(inner)]:
            pointer = code.offset(pointer, element, step)
        near = start % NEAR if inner or span > 1 else 0
        zeros = code.zeros(int(near + high(reach) + span) * bytes_of(element))
        pointer, steps, start = code.select(valid, code.offset(pointer, element, start - near), zeros), inner, near
    for step, _ in steps:
        pointer = code.offset(pointer, element, step)
    return code.offset(code.remember(key, pointer) if shareable else pointer, element, start)


def _depth(step: tuple[Reg, object]) -> int:
    return step[0].depth


class _Run(NamedTuple):
    """Lanes that lie within a short run of memory."""

    start: int
    picks: list[int]  # where in the run each lane lies
    sources: list[int]  # the first lane at each place of the run; one past the last lane where there is none

    def spread(self, code: Code, x: Reg, filler: Reg) -> Reg:
        return code.shuffle(x, filler, self.sources)

    def mask(self, code: Code, mask: Reg | None) -> Reg | None:
        lanes = len(self.picks)
        if mask is None and lanes not in self.sources:
            return None
        return self.spread(code, mask or constant(1, "i1", lanes), constant(0, "i1", lanes))

    @property
    def repeats(self) -> bool:
        return len(set(self.picks)) < len(self.picks)


def _run_of(point: "Point", varying: Index) -> _Run | None:
    if point.lane is None or (offsets := lane_offsets(varying, point.lane)) is None:
        return None
    picks = [offset - min(offsets) for offset in offsets]
    length = max(2, 1 << max(picks).bit_length())
    return _Run(min(offsets), picks, [picks.index(at) if at in picks else len(picks) for at in range(length)])


def load(point: "Point", buffer: int, dtype: DType, address: Index) -> Reg:
    """Zero at the points, and in the lanes, where a guard does not hold."""
    code, element, lanes = point.code, IN_MEMORY[dtype], point.lanes
    fixed = buffer not in point.frame.mutable
    shared, varying = (address, 0) if point.lane is None else split_by_lane(address, point.lane)
    mask = conjoin(code, point.tail, point.lane_guard)
    if varying == 0:
        valid = conjoin(code, point.guard, point.lane_guard and any_lane(code, mask))  # type: ignore[arg-type]
        x = code.load(pointer_to(point, buffer, element, shared, valid), element, fixed=fixed)
    elif varying is point.lane:
        x = code.load(pointer_to(point, buffer, element, shared, point.guard, lanes), element, lanes, mask, fixed)
        x = _kept_masked(point, x) if mask else x
    # A tail that keeps a lane keeps the earlier ones too, which a guard need not.
    elif (run := _run_of(point, varying)) and not (run.repeats and point.lane_guard):
        pointer = pointer_to(point, buffer, element, shared + run.start, point.guard, len(run.sources))
        x = code.load(pointer, element, len(run.sources), run.mask(code, mask), fixed)
        x = code.shuffle(x, x, run.picks)
    elif (stride := _even_stride(point, varying)) is not None:
        x = _load_singly(point, pointer_to(point, buffer, element, shared), element, stride, fixed)
    else:
        pointer, offsets = pointer_to(point, buffer, element, shared), point.lane_integer(varying)
        mask = conjoin(code, mask, point.guard and code.splat(point.guard, lanes))
        if is_mostly_local(varying, point.lane) and bytes_of(element) * lanes == point.frame.target.vector_bytes:
            x = _load_if_near(code, pointer, element, offsets, mask)
        else:
            x = code.load(code.offset(pointer, element, offsets), element, lanes, mask, fixed)
    return from_memory(code, x, dtype)


def _even_stride(point: "Point", varying: Index) -> Index | None:
    """The distance between lanes, if it is even and they may be loaded one by one."""
    if point.lane is None or point.guard or point.lane_guard or point.lanes > MOST_SINGLE_LOADS:
        return None
    return stride_along(varying, point.lane)


def _load_singly(point: "Point", pointer: Reg, element: str, stride: Index, fixed: bool) -> Reg:
    """Many processors take several times as long over a gather. A lane past the tail loads the first one's element."""
    code, tail = point.code, point.tail
    steps = [point.integer(stride * at) for at in range(point.lanes)]
    if tail:
        steps[1:] = [code.select(code.lane(tail, at), steps[at], 0) for at in range(1, point.lanes)]
    x = code.vector([code.load(code.offset(pointer, element, step), element, fixed=fixed) for step in steps])
    return code.select(tail, x, 0) if tail else x


def _kept_masked(point: "Point", x: Reg) -> Reg:
    """LLVM 22 folds a masked load into an AVX-512 operation under the same mask, and may unfold it without the mask."""
    return point.code.opaque(x) if point.frame.has_masks and bytes_of(x.element) * x.lanes >= 4 else x


def _load_if_near(code: Code, pointer: Reg, element: str, offsets: Reg, mask: Reg | None) -> Reg:
    """One load and a shuffle if the lanes turn out to lie within a vector, and a gather if not."""
    lanes, ends = offsets.lanes, (code.lane(offsets, 0), code.lane(offsets, offsets.lanes - 1))
    start = code.intrinsic("smin", *ends)
    last = code.intrinsic("smin", code.binary("sub", code.intrinsic("smax", *ends), start), lanes - 1)
    picks = code.binary("sub", offsets, start)
    near = conjoin(code, code.compare("ule", picks, last), mask)
    assert near is not None
    far, slot = any_lane(code, code.binary("xor", near, 1)), code.allocate(element, lanes)
    with code.when(far):
        code.store(slot, code.load(code.offset(pointer, element, offsets), element, lanes, mask))
    with code.when(code.binary("xor", far, 1)):
        wanted = code.compare("ule", constants(range(lanes), offsets.element), last)
        run = code.load(code.offset(pointer, element, start), element, lanes, wanted)
        picks = code.opaque(resize(code, picks, f"i{8 * max(4, bytes_of(element))}"))  # so that LLVM sees a permutation
        parts = [code.here(element, 1, f"extractelement {run}, {code.lane(picks, at)}") for at in range(lanes)]
        code.store(slot, code.vector(parts))
    return code.load(slot, element, lanes)


def store_interleaved(point: "Point", buffer: int, address: Index, values: Sequence[Reg]) -> None:
    """Each lane stores its element of every value, side by side from `address`. There are two or four values."""
    code, lanes, count = point.code, point.lanes, len(values)
    assert point.lane is not None
    parts = [code.splat(to_memory(code, value), lanes) for value in values]
    if count == 4:
        parts = [code.shuffle(parts[at], parts[at + 1], range(2 * lanes)) for at in (0, 2)]
    whole = code.shuffle(parts[0], parts[1], [at % count * lanes + at // count for at in range(count * lanes)])
    mask = point.tail and code.shuffle(point.tail, point.tail, [at // count for at in range(count * lanes)])
    code.store(pointer_to(point, buffer, whole.element, split_by_lane(address, point.lane)[0]), whole, mask)


def store(point: "Point", buffer: int, address: Index, value: Reg) -> None:
    code, value = point.code, to_memory(point.code, value)
    shared, varying = (address, 0) if point.lane is None else split_by_lane(address, point.lane)
    pointer = pointer_to(point, buffer, value.element, shared)
    if varying == 0:
        code.store(pointer, value)
        return
    value, mask = code.splat(value, point.lanes), conjoin(code, point.tail, point.lane_guard)
    if varying is point.lane:
        code.store(pointer, value, mask)
    elif point.frame.has_masks and (run := _run_of(point, varying)) and not run.repeats:
        code.store(code.offset(pointer, value.element, run.start), run.spread(code, value, value), run.mask(code, mask))
    else:
        code.store(code.offset(pointer, value.element, point.lane_integer(varying)), value, mask)
