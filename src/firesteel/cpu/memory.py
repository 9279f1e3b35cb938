"""Loads and stores, by how the address moves from lane to lane."""

from typing import TYPE_CHECKING

from firesteel.cpu.arithmetic import IN_MEMORY, any_lane, from_memory, to_memory
from firesteel.cpu.code import Code, Reg, bytes_of, constant
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Index, high, linear, low, stride_along, terms
from firesteel.ir.lanes import LONGEST_SHUFFLED_STRIDE

if TYPE_CHECKING:
    from firesteel.cpu.point import Point

MOST_ZERO_BYTES = 32 << 10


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
    found, start = terms(address)
    steps = sorted(((point.integer(term * scale), term * scale) for term, scale in found.items()), key=_depth)
    if valid is not None:
        inner = [step for step in steps if step[0].depth > valid.depth]
        reach = linear((term, 1) for _, term in inner)
        if low(reach) < 0 or (high(reach) + span) * bytes_of(element) > MOST_ZERO_BYTES:
            inner, reach = [], 0
        for step, _ in steps[: len(steps) - len(inner)]:
            pointer = code.offset(pointer, element, step)
        zeros = code.zeros(1 << (int(high(reach) + span) * bytes_of(element) - 1).bit_length())
        pointer, steps, start = code.select(valid, code.offset(pointer, element, start), zeros), inner, 0
    for step, _ in steps:
        pointer = code.offset(pointer, element, step)
    return code.offset(pointer, element, start)


def _depth(step: tuple[Reg, Index]) -> int:
    return step[0].depth


def _split(point: "Point", address: Index) -> tuple[Index, Index, Index | None]:
    """The part of `address` that all lanes share, the rest, and the stride between lanes."""
    if point.lane is None:
        return address, 0, 0
    varying = linear((term, scale) for term, scale in terms(address)[0].items() if point.lane in term.free)
    return address - varying, varying, stride_along(varying, point.lane)


def _spread(code: Code, x: Reg, stride: int, filler: Reg) -> Reg:
    """`x` at every `stride`th place of a longer vector."""
    length = x.lanes << (stride - 1).bit_length()
    picks = [at // stride if at % stride == 0 and at < stride * x.lanes else x.lanes for at in range(length)]
    return code.shuffle(x, filler, picks)


def _spread_mask(code: Code, mask: Reg | None, lanes: int, stride: int) -> Reg:
    return _spread(code, mask or constant(1, "i1", lanes), stride, constant(0, "i1", lanes))


def _reversed(code: Code, x: Reg) -> Reg:
    return code.shuffle(x, x, range(x.lanes)[::-1])


def load(point: "Point", buffer: int, dtype: DType, address: Index) -> Reg:
    """Zero in the lanes, and at the points, where a guard does not hold."""
    code, element, lanes = point.code, IN_MEMORY[dtype], point.lanes
    fixed = buffer not in point.frame.mutable
    shared, varying, stride = _split(point, address)
    mask = conjoin(code, point.tail, point.lane_guard)
    if stride == 0:
        valid = conjoin(code, point.guard, point.lane_guard and any_lane(code, mask))  # type: ignore[arg-type]
        x = code.load(pointer_to(point, buffer, element, shared, valid), element, fixed=fixed)
    elif stride == 1:
        x = code.load(pointer_to(point, buffer, element, shared, point.guard, lanes), element, lanes, mask, fixed)
    elif stride == -1:
        pointer = pointer_to(point, buffer, element, shared - lanes + 1, point.guard, lanes)
        x = _reversed(code, code.load(pointer, element, lanes, mask and _reversed(code, mask), fixed))
    elif isinstance(stride, int) and 1 < stride <= LONGEST_SHUFFLED_STRIDE:
        wanted = _spread_mask(code, mask, lanes, stride)
        pointer = pointer_to(point, buffer, element, shared, point.guard, wanted.lanes)
        run = code.load(pointer, element, wanted.lanes, wanted, fixed)
        x = code.shuffle(run, run, range(0, stride * lanes, stride))
    else:
        pointers = code.offset(pointer_to(point, buffer, element, shared), element, point.lane_integer(varying))
        mask = conjoin(code, mask, point.guard and code.splat(point.guard, lanes))
        x = code.load(pointers, element, lanes, mask, fixed)
    return from_memory(code, x, dtype)


def store(point: "Point", buffer: int, address: Index, value: Reg) -> None:
    code, lanes = point.code, point.lanes
    shared, varying, stride = _split(point, address)
    value = to_memory(code, value)
    if stride == 0:
        code.store(pointer_to(point, buffer, value.element, shared), value)
        return
    value, mask = code.splat(value, lanes), conjoin(code, point.tail, point.lane_guard)
    pointer = pointer_to(point, buffer, value.element, shared)
    if stride == 1:
        code.store(pointer, value, mask)
    elif point.frame.has_masks and isinstance(stride, int) and 1 < stride <= LONGEST_SHUFFLED_STRIDE:
        code.store(pointer, _spread(code, value, stride, value), _spread_mask(code, mask, lanes, stride))
    else:
        code.store(code.offset(pointer, value.element, point.lane_integer(varying)), value, mask)
