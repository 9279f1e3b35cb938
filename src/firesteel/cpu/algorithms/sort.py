"""Sorting along an axis: a stable merge sort, or insertion when only the first few places are wanted."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from firesteel.cpu.code import Code, Reg, constant
from firesteel.cpu.nest import LoopNest, instructions
from firesteel.cpu.point import Point
from firesteel.cpu.stores import emit_stores
from firesteel.ir import scalar
from firesteel.ir.decomposition import sort_key
from firesteel.ir.dtypes import I64
from firesteel.ir.frozen import frozen
from firesteel.ir.kernel import Kernel, stores_reading
from firesteel.ir.schedule import Problem
from firesteel.ir.tiling import loop_order, running_axis

MOST_INSERTED = 64


@frozen
class Sort(LoopNest):
    algorithm: ClassVar[str] = "sort"
    anchor: ClassVar[str] = "sort"

    @classmethod
    def default(cls, problem: Problem) -> Self | None:
        return None if running_axis(problem.kernel) is None else cls().spread(problem, instructions(problem, -1, 1))

    def emit(self, point: Point, kernel: Kernel, scratch: Mapping[Any, int]) -> None:
        code, frame = point.code, point.frame
        node, (*outer, along) = kernel.anchor, loop_order(kernel)
        assert node is not None
        descending, key, _, variable = node.args
        count, inserting = frame.integer(variable.extent), along.high < MOST_INSERTED
        # An entry is two words: a key, and where it came from.
        size = frame.integer(16 * (along.extent + 1) if inserting else 32 * variable.extent)
        entries = code.call(code.imported("malloc"), "ptr", size)
        for line in self.points(point, kernel, outer):
            for at in frame.steps(variable.extent):
                inner = line.at({variable: at})
                entry = code.vector([inner.value(sort_key(key, descending)), frame.integer(at)])
                if inserting:
                    _insert(
                        code, entries, code.intrinsic("smin", frame.integer(at), frame.integer(along.extent)), entry
                    )
                else:
                    code.store(_entry(code, entries, frame.integer(at)), entry)
            result = frame.buffer_at(entries if inserting else _merge_sort(code, entries, count))
            for inner in line.nest([along]):
                emit_stores(inner, stores_reading(kernel, scalar.load(result, I64, 2 * along + 1)))
        code.call(code.imported("free"), "void", entries)


def _entry(code: Code, entries: Reg, at: Reg) -> Reg:
    return code.offset(entries, "i64", code.binary("mul", at, 2))


def _insert(code: Code, entries: Reg, count: Reg, entry: Reg) -> None:
    """Insert `entry` among `count` sorted entries. The one that sorts last ends up at index `count`."""
    last = code.load(_entry(code, entries, code.intrinsic("smax", code.binary("sub", count, 1), 0)), "i64")
    code.store(_entry(code, entries, count), entry)
    with code.when(code.compare("slt", code.lane(entry, 0), last)), code.loop(0, count) as loop:
        later = _entry(code, entries, code.binary("sub", count, loop.counter))
        earlier = code.offset(later, "i64", -2)
        a, b = code.load(earlier, "i64", 2), code.load(later, "i64", 2)
        swap = code.compare("slt", code.lane(b, 0), code.lane(a, 0))
        code.store(earlier, code.select(swap, b, a))
        code.store(later, code.select(swap, a, b))


def _merge_sort(code: Code, entries: Reg, count: Reg) -> Reg:
    """Sort between `entries` and as much room after them, and return the half that holds the result."""
    last = code.binary("sub", count, 1)
    rounds = code.binary("sub", 64, code.named_intrinsic("ctlz.i64", last, last, constant(0, "i1")))
    with code.loop(0, rounds, [entries, _entry(code, entries, count)]) as doubling:
        source, goal = doubling.carried
        width = code.binary("shl", 1, doubling.counter)
        pairs = code.binary("add", code.binary("lshr", last, code.binary("add", doubling.counter, 1)), 1)
        with code.loop(0, pairs) as pair:
            start = code.binary("mul", pair.counter, code.binary("mul", width, 2))
            middle = code.intrinsic("smin", code.binary("add", start, width), count)
            stop = code.intrinsic("smin", code.binary("add", middle, width), count)
            with code.loop(start, stop, [start, middle]) as merging:
                left, right = merging.carried
                places = [_entry(code, source, code.intrinsic("smin", at, last)) for at in (left, right)]
                smaller = code.compare("slt", code.load(places[1], "i64"), code.load(places[0], "i64"))
                smaller = code.binary("and", smaller, code.compare("slt", right, stop))
                take_right = code.binary("or", smaller, code.compare("sge", left, middle))
                taken = code.load(code.select(take_right, places[1], places[0]), "i64", 2)
                code.store(_entry(code, goal, merging.counter), taken)
                step = code.convert("zext", take_right, "i64")
                merging.carried = [
                    code.binary("add", left, code.binary("sub", 1, step)),
                    code.binary("add", right, step),
                ]
        doubling.carried = [goal, source]
    return doubling.carried[0]
