"""Quantised weights: how their codes and scales are stored, and the expression that reads one element.

A matrix has `columns` (its outputs) of `depth` elements. Each column is cut into groups of 32. A group is rotated by
a Hadamard matrix, which spreads an outlier over all 32, and then stored as integer codes with one scale. A product
rotates the other operand likewise, so that it can be rounded to 8 bits with little loss.

Sixteen columns make a panel. For each panel and group there are `bits` lines of 64 bytes, and 16 bfloat16 scales. A
line has four neighbouring codes of each column, which is what an integer dot instruction takes. With 4 bits, the high
halves of the bytes hold the second half of the group. A code is unsigned, with zero at `2 ** (bits - 1)`.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from firesteel.ir import scalar
from firesteel.ir.cost import ceil
from firesteel.ir.dtypes import BF16, F32, I32, U8
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Index, var
from firesteel.ir.scalar import Scalar

GROUP, PANEL, STEP = 32, 16, 4
LINE = PANEL * STEP  # bytes
QUANTIZE = "firesteel.quantize.default"  # the operator that makes codes and scales
DEQUANTIZE = "firesteel.dequantize.default"  # the step of a saved program that stands for a weight
QUANTIZE_COLUMNS, VECTOR = "firesteel.quantize_columns.default", "firesteel.vector.default"
DEQUANTIZE_COLUMNS = "firesteel.dequantize_columns.default"  # in a saved program, a weight with a scale for each output

_PARITIES = 0x96696996  # bit n says whether n has an odd number of ones


@frozen
class StoredWeight:
    """For the report. `bits` is None for a weight that stays in floating point."""

    name: str
    shape: tuple[int, ...]
    bits: int | None
    bytes_before: int
    bytes_after: int


@frozen
class Calibration:
    """What example calls have shown. A key is the position of a weight among the inputs, and an offset into it."""

    ranges: tuple[tuple[tuple[int, int], tuple[float, ...]], ...] = ()  # the largest size in each input channel
    in_float: tuple[tuple[int, int], ...] = ()  # the layers that cause too much error


class Matrices(NamedTuple):
    """The sizes of a weight, which is one matrix or a stack of them."""

    count: int  # type: ignore[assignment]
    columns: int
    depth: int

    @staticmethod
    def of(shape: Sequence[Any], along: int) -> "Matrices":
        return Matrices(*depth_last(shape, along, 1))

    @property
    def panels(self) -> int:
        return ceil(self.columns, PANEL)

    @property
    def groups(self) -> int:
        return ceil(self.depth, GROUP)

    def lengths(self, bits: int) -> tuple[int, int]:
        """Of the codes and of the scales."""
        groups = self.count * self.panels * self.groups
        return groups * bits * LINE, groups * PANEL

    def element(self, codes: Scalar, scales: Scalar, bits: int, coords: Sequence[Index]) -> Scalar:
        """At a matrix, a column and a depth. Each matrix starts a new panel."""
        matrix, column, at = coords
        return QuantizedWeight(codes, scales, bits, self.groups, matrix * self.panels * PANEL + column, at).element()


def depth_last(parts: Sequence[Any], along: int, single: int) -> tuple[Any, ...]:
    """A weight's sizes, strides or coordinates as the matrix's, the column's and the depth's, which is axis `along`."""
    return (single, *parts[:along], *parts[along + 1 :], parts[along])[-3:]


class QuantizedWeight(NamedTuple):
    """The operands of a `dequantized` node. `codes` and `scales` read the first element of each."""

    codes: Scalar
    scales: Scalar
    bits: int
    groups: int  # in a column
    column: Index
    position: Index

    def element(self) -> Scalar:
        """As a factor of a `dot`, it lets the other factor be rounded to 8 bits in groups."""
        return scalar.make("dequantized", F32, *self)

    @property
    def zero(self) -> int:
        return 1 << self.bits - 1

    def line_address(self, column: Index, group: Index, line: Index) -> Index:
        first = (column // PANEL * self.groups + group) * self.bits
        return self.codes.args[1] + (first + line) * LINE + column % PANEL * STEP

    def scale_address(self, column: Index, group: Index) -> Index:
        return self.scales.args[1] + (column // PANEL * self.groups + group) * PANEL + column % PANEL

    def loads(self) -> list[Scalar]:
        """Of all the codes and scales of the column, which the node's own operands do not show."""
        group, line, byte = var("group", self.groups), var("line", self.bits), var("byte", STEP)
        codes = scalar.load(self.codes.args[0], U8, self.line_address(self.column, group, line) + byte)
        return [codes, scalar.load(self.scales.args[0], BF16, self.scale_address(self.column, group))]

    def expanded(self) -> Scalar:
        """The element in plain operations, which rotate its group back."""
        at, group = var("rotated", GROUP), self.position // GROUP
        address = self.line_address(self.column, group, at // STEP % self.bits) + at % STEP
        byte = scalar.load(self.codes.args[0], U8, address).to(I32)
        code = byte >> scalar.lift(at // (STEP * self.bits) * self.bits, I32) & 2 * self.zero - 1
        shared = scalar.lift(at, I32) & scalar.lift(self.position % GROUP, I32)
        sign = 1 - 2 * (scalar.const(_PARITIES, I32) >> shared & 1)
        scale = scalar.load(self.scales.args[0], BF16, self.scale_address(self.column, group))
        return scalar.reduce("add", sign * (code - self.zero), at).to(F32) * scale.to(F32)


def loads_among(nodes: Iterable[Any]) -> list[Scalar]:
    """A kernel's loads, with those that its `dequantized` nodes stand for."""
    loads: list[Scalar] = []
    for node in nodes:
        loads += QuantizedWeight(*node.args).loads() if node.op == "dequantized" else [node] * (node.op == "load")
    return loads
