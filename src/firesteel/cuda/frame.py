"""Evaluating expressions over the tiles of one block.

A loop variable is replaced by an index of registers: variables of the algebra that stand for tiles. A register that
runs along a tile may reach past its extent, and then has a limit, which masks each access that depends on it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from firesteel.cuda import arithmetic
from firesteel.cuda.code import SCALAR, Shape, Tile, TritonCode, covering_both, joint_depth, joint_shape
from firesteel.cuda.grid import Variables, count_of, covering, laid_out, turns
from firesteel.cuda.indices import evaluate_index, index_type
from firesteel.ir import scalar
from firesteel.ir.decomposition import decomposed
from firesteel.ir.dtypes import F32, F64, I32, I64, DType
from firesteel.ir.index import Formula, Index, ceildiv, high, product, rejoin, unflatten, var
from firesteel.ir.kernel import Kernel
from firesteel.ir.node import free_in, substitute
from firesteel.ir.scalar import BINDERS, Scalar

ROWS, LANES = 0, 1  # the two axes of a tile
LONGEST_SINGLE_SUM = 1024  # float32 terms in one accumulator; more are added in float64

Guard = tuple[Tile, ...]  # memory is touched only where all of these hold


class BlockRange(NamedTuple):
    """One tile of some loop variables."""

    bindings: dict[Formula, Index]
    shape: Shape = SCALAR
    limits: Guard = ()  # which of its points exist

    def __or__(self, other: "BlockRange") -> "BlockRange":
        return BlockRange(
            self.bindings | other.bindings, covering_both(self.shape, other.shape), self.limits + other.limits
        )


class BlockFrame:
    def __init__(self, kernel: Kernel, lanes: int) -> None:
        self.code = code = TritonCode()
        self.lanes = lanes  # the most lanes that share one reduction
        self._registers = {size: code.pure(f"tl.cast(s{at}, tl.int64)", I64) for at, size in enumerate(kernel.symbols)}
        self._limits: dict[Formula, Tile] = {}
        self._known: dict[tuple[Scalar | Formula, Guard], Tile] = {}

    # Loops

    def register(self, tile: Tile, extent: Index) -> Index:
        """`tile`, which lies in `range(extent)`, as an index."""
        index = var(f"_{self.code.name()}", extent)
        if isinstance(index, Formula):
            self._registers[index] = tile
        return index

    def held(self, tile: Tile) -> Scalar:
        """`tile` as an expression."""
        return scalar.make("held", tile.dtype, self.register(tile, 2))

    def steps(self, count: Index, carried: list[Tile] | None = None) -> Iterator[Index]:
        """A loop over `range(count)`. The body may assign to items of `carried`."""
        if count == 1:
            yield 0
            return
        for counter in self.code.loop(self.index(count), [] if carried is None else carried):
            yield self.register(counter, count)

    def span(self, variables: Variables, size: int, axis: int, turn: Index) -> BlockRange:
        """Tile number `turn` of `variables`, with `size` points along `axis`."""
        code, (fixed, spread) = self.code, laid_out(variables, size)
        count = count_of(spread)
        *coords, part = unflatten(turn, [*(variable.extent for variable in fixed), ceildiv(count, size)])
        bindings = dict(zip(fixed, coords, strict=True))
        if size == 1:
            return BlockRange(bindings)
        shape, dtype = (size, 1) if axis == ROWS else (1, size), index_type(count)
        lanes = code.pure(f"tl.arange(0, {size})[{':, None' if axis == ROWS else 'None, :'}]", I32, shape=shape)
        tile = code.convert(lanes, dtype)
        if part != 0:
            tile = code.binary(code.convert(self.index(part * size), dtype), "+", tile)
        position = self.register(tile, count)
        limits = () if count % size == 0 else (code.binary(tile, "<", code.convert(self.index(count), dtype)),)
        if limits and isinstance(position, Formula):
            self._limits[position] = limits[0]
        bindings |= zip(spread, unflatten(position, [variable.extent for variable in spread]), strict=True)
        return BlockRange(bindings, shape, limits)

    def sweep(self, variables: Variables, size: int, carried: list[Tile] | None = None) -> Iterator[BlockRange]:
        """A loop over `variables`, `size` lanes at a time."""
        for turn in self.steps(turns(variables, size), carried):
            yield self.span(variables, size, LANES, turn)

    def own_spans(self, groups: Sequence[tuple[Variables, int]]) -> list[BlockRange]:
        """This block's tile of each group. The last of several lies along the lanes."""
        counts = [turns(*group) for group in groups]
        total = product(counts)
        block = self.code.convert(self.code.pure("tl.program_id(0)", I32), index_type(total))
        parts = unflatten(self.register(block, total), counts)
        axes = [LANES if at and at == len(groups) - 1 else ROWS for at in range(len(groups))]
        return [self.span(*group, axis, part) for group, axis, part in zip(groups, axes, parts, strict=True)]

    # Expressions of registers

    def index(self, index: Index, guard: Guard = ()) -> Tile:
        if isinstance(index, int):
            return self.code.constant(index, index_type(index))
        if index in self._registers:
            return self._registers[index]
        key = index, guard if index.loads else ()
        if key not in self._known:
            if index.op == "indirect":
                value, extent = index.args
                clamped = scalar.maximum(scalar.minimum(value, scalar.from_index(extent - 1)), 0)
                self._known[key] = self.code.convert(self.value(clamped, guard), index_type(index))
            else:
                self._known[key] = evaluate_index(self.code, index, lambda part: self.index(part, guard))
        return self._known[key]

    def value(self, node: Scalar, guard: Guard = ()) -> Tile:
        guard = guard if node.loads else ()
        if (node, guard) not in self._known:
            self._known[node, guard] = self._evaluate(node, guard)
        return self._known[node, guard]

    def over(self, span: BlockRange, node: Scalar, otherwise: Scalar, limits: Guard, guard: Guard = ()) -> Tile:
        """`node` at each point of `span`, and `otherwise` outside `limits`."""
        node = substitute(node, span.bindings)
        if _masking_gives(node, otherwise):
            tile = self.value(node, guard + limits)
        else:
            tile = self.value(node, guard)
            if (inside := self.code.all_of(limits)) is not None:
                tile = self.code.where(inside, tile, self.value(otherwise))
        return self.code.broadcast(tile, span.shape)

    def pointer(self, buffer: int, address: Index, guard: Guard, shape: Shape = SCALAR) -> Tile:
        offset = self.index(rejoin(address), guard)
        offset = self.code.broadcast(offset, covering_both(joint_shape(guard), shape))
        return self.code.pure(f"b{buffer} + {offset}", "pointer", offset)

    def _limits_of(self, node: Scalar | Index) -> Guard:
        return tuple(sorted(self._limits[register] for register in free_in(node) if register in self._limits))

    def _evaluate(self, node: Scalar, guard: Guard) -> Tile:
        code, op, args = self.code, node.op, node.args
        if op == "const":
            return code.constant(node.value, node.dtype)
        if op == "held":
            return self._registers[args[0]]
        if op == "load":
            return self._load(args[0], node.dtype, args[1], guard + self._limits_of(node))
        if op == "index":
            return code.convert(self.index(args[0], guard), I64)
        if op == "nonnegative":
            index = self.index(args[0], guard)
            return code.binary(index, ">=", code.constant(0, index.dtype))
        if op == "guard":
            return self._guarded(args[0], args[1], args[2], guard)
        if op == "libm":  # the device library handles the rare cases itself
            name = args[0].removesuffix("f") if node.dtype == F32 else args[0]
            return code.call(f"libdevice.{name}", *(self.value(arg, guard) for arg in args[3:]))
        simpler = decomposed(node) if op in BINDERS else arithmetic.expanded(node)
        if simpler is node:
            return self._reduced(node, guard)
        if simpler is not None:
            return self.value(simpler, guard)
        return arithmetic.operate(code, node, [self.value(arg, guard) for arg in args])

    def _load(self, buffer: int, dtype: DType, address: Index, guard: Guard) -> Tile:
        code, pointer, mask = self.code, self.pointer(buffer, address, guard), self.code.all_of(guard)
        text = f"tl.load({pointer})" if mask is None else f"tl.load({pointer}, {mask}, other=0)"
        return arithmetic.cast(code, code.pure(text, arithmetic.in_memory(dtype), pointer, *guard), dtype)

    def _guarded(self, condition: Scalar, body: Scalar, otherwise: Scalar, guard: Guard) -> Tile:
        holds = self.value(condition, guard)
        result = self.value(body, (*guard, holds, *self._limits_of(condition)))
        if _masking_gives(body, otherwise):
            return result
        return self.code.where(holds, result, self.value(otherwise, guard))

    def _reduced(self, node: Scalar, guard: Guard) -> Tile:
        """The lanes share the work of a reduction, unless each needs a result of its own."""
        code, (combiner, body) = self.code, node.args[:2]
        outside = [*guard, *(self._registers[register] for register in node.free)]
        rows, columns = joint_shape(outside)
        lanes = covering(count_of(node.bound), self.lanes) if columns == 1 else 1
        long_sum = (combiner, node.dtype) == ("add", F32) and high(turns(node.bound, lanes)) > LONGEST_SINGLE_SUM
        dtype = F64 if long_sum else node.dtype
        with code.hoisted(joint_depth(outside)):
            total = [code.broadcast(arithmetic.identity(code, combiner, dtype), (rows, columns * lanes))]
            for span in self.sweep(node.bound, lanes, total):
                tile = self.over(span, body.to(dtype), scalar.identity(combiner, dtype), span.limits, guard)
                total[0] = arithmetic.combine(code, combiner, total[0], tile)
            result = arithmetic.folded(code, combiner, total[0]) if lanes > 1 else total[0]
        return arithmetic.cast(code, result, node.dtype)


def _masking_gives(node: Scalar, otherwise: Scalar) -> bool:
    """Whether `node` already equals `otherwise` wherever its loads are masked off."""
    if otherwise is not scalar.const(0, otherwise.dtype):
        return False
    if node.op == "guard":
        return _masking_gives(*node.args[1:])
    return node.op == "load" or (node.op == "cast" and _masking_gives(node.args[0], otherwise))
