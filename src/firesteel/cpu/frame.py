"""A kernel's function while it is written: its buffers, its loops, and indices as registers.

Loops are generators, so that an emitter reads as the nest that it writes. A counter is a variable
of the index algebra, which then drops the divisions and bounds checks that its range rules out.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from math import prod

from firesteel.cpu.arithmetic import IN_MEMORY
from firesteel.cpu.code import Code, Reg, constant
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Formula, Index, high, least, most, never_negative, product, var
from firesteel.ir.kernel import Kernel
from firesteel.ir.node import walk
from firesteel.ir.target import Target

UNBOUNDED = 1 << 48
SMALL_KERNEL = 1 << 14  # points
MOST_TURNS = 64  # cap on a loop's expected trip count; deep nests would overflow LLVM's frequencies


class Frame:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.code = code = Code("kernel", ("i64", "i64", "ptr"))
        self.target, code.hides_masks = target, target.triple.startswith("x86")
        # Masking every turn of a loop halves its code, but masked loads come from memory at half the speed.
        self.is_small = _most_points(kernel) <= SMALL_KERNEL
        begin, end, arguments = code.parameters

        def argument(at: int, element: str) -> Reg:
            return code.load(code.offset(arguments, "i64", at), element, fixed=True)

        self.pointers = [argument(at, "ptr") for at in range(len(kernel.buffers))]
        self.mutable = {store.buffer for store in kernel.stores}
        self.registers = {size: argument(at, "i64") for at, size in enumerate(kernel.symbols, len(kernel.buffers))}
        self.begin, self.end = self.variable(begin, UNBOUNDED), self.variable(end, UNBOUNDED)

    @property
    def has_masks(self) -> bool:
        """Whether a masked access costs no more than a whole one."""
        return self.target.vector_bytes == 64

    def variable(self, register: Reg, extent: Index) -> Index:
        """`register`, which is known to lie in `range(extent)`, as an index."""
        index = var(register.text, extent)
        if isinstance(index, Formula):
            self.registers[index] = register
        return index

    def scratch(self, dtype: DType, count: int) -> int:
        """A new buffer on the stack."""
        return self.buffer_at(self.code.allocate(IN_MEMORY[dtype], count))

    def buffer_at(self, pointer: Reg) -> int:
        self.mutable.add(len(self.pointers))
        self.pointers.append(pointer)
        return len(self.pointers) - 1

    def integer(self, index: Index) -> Reg:
        """An index that reads no memory and is the same in every lane."""
        if isinstance(index, int):
            return constant(index)
        known = self.registers.get(index) or self.code.recall(index)
        return known or self.code.remember(index, evaluate_index(self.code, index, self.integer))

    def named(self, index: Index, extent: Index) -> Index:
        """`index`, which lies in `range(extent)`, as one variable: expressions built on it stay small."""
        return index if isinstance(index, int) else self.variable(self.integer(index), extent)

    def steps(
        self, extent: Index, start: Index = 0, stop: Index | None = None, carried: list[Reg] | None = None
    ) -> Iterator[Index]:
        """A loop over `range(start, stop)`, within `range(extent)`. The body may assign to items of `carried`."""
        stop = extent if stop is None else stop
        if stop - start in (0, 1):
            yield from [start] * (stop - start)  # type: ignore[operator]
            return
        state = [] if carried is None else carried
        turns = int(min(high(stop - start), high(extent), MOST_TURNS))
        maybe_empty = not never_negative(stop - start - 1)
        with self.code.loop(self.integer(start), self.integer(stop), state, maybe_empty, turns) as loop:
            state[:] = loop.carried
            yield self.variable(loop.counter, extent)
            loop.carried = list(state)
        state[:] = loop.carried

    def nest(self, extents: Sequence[Index], carried: list[Reg] | None = None) -> Iterator[tuple[Index, ...]]:
        if not extents:
            yield ()
            return
        for at in self.steps(extents[0], carried=carried):
            for inner in self.nest(extents[1:], carried):
                yield at, *inner

    def share(self, grid: Sequence[Index], outer: Sequence[Index]) -> tuple[Index, Index]:
        """The range of the next loop of `grid` that this call's tasks cover, inside the loops at `outer`."""
        level = len(outer)
        size = product(grid[level + 1 :])
        before: Index = 0
        for at, extent in zip(outer, grid[1:], strict=False):
            before = (before + at) * extent
        start, stop = self.begin // size - before, (self.end + size - 1) // size - before
        return most(start, 0), least(stop, grid[level])

    def tasks(self, grid: Sequence[Index], outer: tuple[Index, ...] = ()) -> Iterator[tuple[Index, ...]]:
        """The loops over this call's part of `grid`."""
        if len(outer) == len(grid):
            yield outer
            return
        extent = grid[len(outer)]
        for at in [0] if extent == 1 else self.steps(extent, *self.share(grid, outer)):
            yield from self.tasks(grid, (*outer, at))


def _most_points(kernel: Kernel) -> float:
    """Of the axes, times the terms of a reduction that runs within the innermost one."""
    inside = [x.bound for x in walk(kernel.expressions) if x.op == "reduce" and not x.free.isdisjoint(kernel.axes[-1:])]
    return max(prod(axis.high + 1 for axis in (*kernel.axes, *bound)) for bound in [(), *inside])


def scaled(code: Code, x: Reg, scale: int) -> Reg:
    return x if scale == 1 else code.binary("mul", x, scale)


def evaluate_index(code: Code, index: Formula, operand: Callable[[Index], Reg]) -> Reg:
    """One operation of the index algebra, on the registers that `operand` gives."""
    if index.op == "sum":
        pairs = zip(index.args[1::2], index.args[2::2], strict=True)
        parts = [scaled(code, operand(term), scale) for term, scale in pairs]
        # Outermost first, so that partial sums leave the inner loops.
        parts.sort(key=lambda part: (part.depth, part.lanes))
        total = reduce(lambda a, b: code.binary("add", a, b), parts)
        return code.binary("add", total, index.args[0]) if index.args[0] else total
    args = [operand(arg) for arg in index.args]
    if index.op == "product":
        return reduce(lambda a, b: code.binary("mul", a, b), sorted(args, key=lambda part: part.depth))
    if index.op in ("least", "most"):
        return code.intrinsic("smin" if index.op == "least" else "smax", *args)
    if never_negative(index.args[0]):
        return code.binary("udiv" if index.op == "floordiv" else "urem", *args)
    remainder = code.binary("srem", *args)
    below = code.compare("slt", remainder, 0)
    if index.op == "mod":
        return code.select(below, code.binary("add", remainder, args[1]), remainder)
    quotient = code.binary("sdiv", *args)
    return code.select(below, code.binary("sub", quotient, 1), quotient)
