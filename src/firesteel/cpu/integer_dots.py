"""The sums of one group of a quantised product, in the best integer instructions that a target has.

In each 32-bit lane, a step multiplies four unsigned codes of a column by four signed bytes of a row.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from firesteel.cpu.code import Code, Reg, constant
from firesteel.ir.quantized import STEP
from firesteel.ir.target import SDOT, VNNI, Target


class GroupOperands(NamedTuple):
    """Each function loads what it returns, so that nothing stays in a register for longer than it must."""

    bits: int
    line: Callable[[int], Sequence[Reg]]  # its bytes for each vector of columns
    step: Callable[[int], Iterator[Reg]]  # each row's four bytes, in every lane
    offsets: Callable[[], Sequence[Reg]]  # for each sum, minus the codes' zero times the total of the row's bytes


def group_sums(code: Code, target: Target, operands: GroupOperands) -> list[Reg]:
    """The exact sums of a tile, row by row."""
    if not target.triple.startswith("x86"):
        return _signed(code, operands, _sdot if target.has(SDOT) else _widening)
    return (_vnni if any(map(target.has, VNNI)) else _pairs)(code, operands)


def _halves(code: Code, x: Reg) -> list[Reg]:
    high = code.reinterpret(code.binary("lshr", code.reinterpret(x, "i16"), 4), "i8")  # x86 cannot shift bytes
    return [code.binary("and", half, 15) for half in (x, high)]


def _steps(code: Code, operands: GroupOperands) -> Iterator[tuple[int, Sequence[Reg]]]:
    """Each step with its codes, one to a byte."""
    for line in range(operands.bits):
        vectors = operands.line(line)
        if operands.bits == 8:
            yield line, vectors
        else:
            yield from zip((line, line + STEP), zip(*(_halves(code, x) for x in vectors), strict=True), strict=True)


def _add(sums: list[Reg], rows: Iterator[Reg], columns: Sequence[Reg], add: Callable[[Reg, Reg, Reg], Reg]) -> None:
    for i, row in enumerate(rows):
        for at, column in enumerate(columns, i * len(columns)):
            sums[at] = add(sums[at], column, row)


def _vnni(code: Code, operands: GroupOperands) -> list[Reg]:
    def add(total: Reg, column: Reg, row: Reg) -> Reg:
        return code.named_intrinsic(f"x86.avx512.vpdpbusd.{32 * total.lanes}", total, total, column, row)

    sums = list(operands.offsets())
    for step, columns in _steps(code, operands):
        _add(sums, operands.step(step), columns, add)
    return sums


def _pairs(code: Code, operands: GroupOperands) -> list[Reg]:
    """`pmaddubsw` saturates at 16 bits, which a whole group of 4-bit codes stays within. So 8 bits go as two halves."""
    sums = list(operands.offsets())
    lanes = sums[0].lanes
    names = ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512") if lanes == 16 else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")

    def add(total: Reg, column: Reg, row: Reg) -> Reg:
        # Left to itself, LLVM would do all the products first, and spill them.
        return code.opaque(code.binary("add", total, code.named_intrinsic(f"x86.{names[0]}", total, column, row)))

    for half in range(operands.bits // 4):
        pairs = [constant(0, "i16", 2 * lanes)] * len(sums)
        for step, columns in _steps(code, operands):
            columns = [_halves(code, x)[half] for x in columns] if operands.bits == 8 else columns
            _add(pairs, operands.step(step), columns, add)
        factor = constant(16**half, "i16", 2 * lanes)
        for at, pair in enumerate(pairs):
            sums[at] = code.binary("add", sums[at], code.named_intrinsic(f"x86.{names[1]}", sums[at], pair, factor))
    return sums


def _signed(code: Code, operands: GroupOperands, add: Callable[[Code, Reg, Reg, Reg], Reg]) -> list[Reg]:
    sums = [constant(0, "i32", x.lanes) for x in operands.offsets()]
    for step, columns in _steps(code, operands):
        columns = [code.binary("add", x, -(1 << operands.bits - 1)) for x in columns]
        _add(sums, operands.step(step), columns, lambda *args: add(code, *args))
    return sums


def _sdot(code: Code, total: Reg, column: Reg, row: Reg) -> Reg:
    return code.named_intrinsic("aarch64.neon.sdot.v4i32.v16i8", total, total, column, row)


def _widening(code: Code, total: Reg, column: Reg, row: Reg) -> Reg:
    """No row's byte is -128, so a pair of products fits 16 bits."""
    like, halves = constant(0, "i16", 8), (range(8), range(8, 16))
    factors = ([code.shuffle(x, x, half) for x in (column, row)] for half in halves)
    products = (code.named_intrinsic("aarch64.neon.smull.v8i16", like, *pair) for pair in factors)
    pairs = code.named_intrinsic("aarch64.neon.addp.v8i16", like, *products)
    return code.binary("add", total, code.named_intrinsic("aarch64.neon.saddlp.v4i32.v8i16", total, pairs))
