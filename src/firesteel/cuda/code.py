"""A builder for one Triton function. Equal statements are shared, and invariant ones are hoisted out of loops."""

import math
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from firesteel.ir.dtypes import BOOL, F32, F64, FLOATS, I32, I64, DType

Shape = tuple[int, int]
SCALAR: Shape = (1, 1)


class Tile(NamedTuple):
    """A variable: a tensor with two axes, or a scalar if both have size 1."""

    name: str
    dtype: DType
    shape: Shape = SCALAR
    depth: int = 0  # how many loops are around its definition

    def __str__(self) -> str:
        return self.name


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype}"


def covering_both(a: Shape, b: Shape) -> Shape:
    return max(a[0], b[0]), max(a[1], b[1])


def joint_shape(tiles: Iterable[Tile]) -> Shape:
    return reduce(covering_both, (tile.shape for tile in tiles), SCALAR)


def joint_depth(tiles: Iterable[Tile]) -> int:
    return max((tile.depth for tile in tiles), default=0)


class TritonCode:
    def __init__(self) -> None:
        self._blocks: list[list[str]] = [[]]  # the function's body, and that of each open loop
        self._known: dict[str, Tile] = {}
        self._names = 0

    @property
    def depth(self) -> int:
        return len(self._blocks) - 1

    @property
    def lines(self) -> list[str]:
        return self._blocks[0]

    def name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def statement(self, text: str) -> None:
        self._blocks[-1].append(text)

    def assigned(self, text: str, dtype: DType, shape: Shape, depth: int | None = None) -> Tile:
        """A new variable, defined at the current position unless `depth` is given."""
        tile = Tile(self.name(), dtype, shape, self.depth if depth is None else depth)
        self._blocks[tile.depth].append(f"{tile} = {text}")
        return tile

    def pure(self, text: str, dtype: DType, *operands: Tile, shape: Shape | None = None) -> Tile:
        """An expression whose value follows from `operands` alone."""
        if text not in self._known:
            self._known[text] = self.assigned(text, dtype, shape or joint_shape(operands), joint_depth(operands))
        return self._known[text]

    def constant(self, value: float, dtype: DType) -> Tile:
        if dtype in FLOATS and (not math.isfinite(value) or (value == 0 and math.copysign(1, value) < 0)):
            codes, integer = {F32: ("fi", I32), F64: ("dq", I64)}[dtype]  # these have no literal that Triton keeps
            return self.bitcast(self.constant(struct.unpack(codes[1], struct.pack(codes[0], value))[0], integer), dtype)
        return self.pure(f"tl.full([], {value!r}, {type_name(dtype)})", dtype)

    def binary(self, a: Tile, symbol: str, b: Tile) -> Tile:
        if symbol not in ("<", "<=", "==", "!=", ">="):
            return self.pure(f"{a} {symbol} {b}", a.dtype, a, b)
        holds = self.pure(f"{a} {symbol} {b}", BOOL, a, b)
        if holds.shape == SCALAR:  # Triton's interpreter would spread it over a tile in the type of its operands
            return self.where(holds, self.constant(1, BOOL), self.constant(0, BOOL))
        return holds

    def call(self, function: str, *operands: Tile) -> Tile:
        return self.pure(f"{function}({', '.join(map(str, operands))})", operands[-1].dtype, *operands)

    def where(self, condition: Tile, a: Tile, b: Tile) -> Tile:
        return self.call("tl.where", condition, a, b)

    def convert(self, x: Tile, dtype: DType) -> Tile:
        return x if x.dtype == dtype else self.pure(f"{x}.to({type_name(dtype)})", dtype, x)

    def bitcast(self, x: Tile, dtype: DType) -> Tile:
        return x if x.dtype == dtype else self.pure(f"{x}.to({type_name(dtype)}, bitcast=True)", dtype, x)

    def broadcast(self, x: Tile, shape: Shape) -> Tile:
        shape = covering_both(x.shape, shape)
        return x if x.shape == shape else self.pure(f"tl.broadcast_to({x}, {list(shape)})", x.dtype, x, shape=shape)

    def all_of(self, conditions: Iterable[Tile]) -> Tile | None:
        result = None
        for condition in outermost_first(set(conditions)):
            result = condition if result is None else self.binary(result, "&", condition)
        return result

    def loop(self, count: Tile, carried: list[Tile]) -> Iterator[Tile]:
        """Yields the counter once. The body may put other tiles, of the same shape and dtype, in `carried`."""
        names = [self.assigned(tile.name, tile.dtype, tile.shape) for tile in carried]
        counter = self.name()
        self._blocks.append([])
        carried[:] = [tile._replace(depth=self.depth) for tile in names]
        yield self.assigned(f"tl.cast({counter}, {type_name(count.dtype)})", count.dtype, SCALAR)
        body = self._blocks.pop() + [f"{name} = {tile}" for name, tile in zip(names, carried, strict=True)]
        self._blocks[-1] += [f"for {counter} in range({count}):", *(f"    {line}" for line in body)]
        # Rename them, since expressions cached in the loop under the old names are now stale.
        carried[:] = [self.assigned(tile.name, tile.dtype, tile.shape) for tile in names]

    @contextmanager
    def hoisted(self, depth: int) -> Iterator[None]:
        """Emit statements before the open loops that are deeper than `depth`."""
        inner, self._blocks = self._blocks[depth + 1 :], self._blocks[: depth + 1]
        yield
        self._blocks += inner


def outermost_first(tiles: Iterable[Tile]) -> list[Tile]:
    """The order in which to combine `tiles`, so that partial results are small and can be hoisted."""
    return sorted(tiles, key=lambda tile: (tile.depth, tile.shape, tile.name))
