"""The sums of one group of a quantised product, in the best integer instructions that a target has.

In each 32-bit lane, a step multiplies four codes of a column by four bytes of a row. No row's byte is -128.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from firesteel.cpu.code import Code, Reg, constant
from firesteel.cpu.rounding import folded
from firesteel.ir.target import SDOT, VNNI, Target

Steps = Iterator[tuple[int, Sequence[Reg]]]  # each with its codes, one to a byte, for each vector of columns

_SIGN = -128  # as a byte, the bit in which a code of 8 bits differs from the signed number that it stands for


class EncodedRow(NamedTuple):
    """A group of a row, as an instruction wants it."""

    planes: list[list[Reg]]  # each has vectors with one byte for each element, in the low bits of its lane
    offset: Reg  # what each sum lacks


class GroupOperands(NamedTuple):
    """Each function loads what it returns, so that nothing stays in a register for longer than it must."""

    steps: Steps
    rows: Callable[[int, int], Iterator[Reg]]  # of a step and a plane: each row's four bytes, in every lane
    offsets: Callable[[], Iterator[Reg]]  # for each sum


class IntegerDot(NamedTuple):
    encoded: Callable[[Code, list[Reg]], EncodedRow]  # from whole numbers
    sums: Callable[[Code, GroupOperands], Iterator[Reg]]  # of a tile, row by row: exact, and with the offsets
    steps_a_load: int = 1  # of a row; more where the instruction picks a lane itself


def integer_dot(target: Target, bits: int) -> IntegerDot:
    unsigned = partial(for_unsigned_codes, bits)
    if not target.triple.startswith("x86"):
        add, steps = (_sdot, 4) if target.has(SDOT) else (_widening, 1)
        if bits == 4:  # such codes are the same as signed bytes
            return IntegerDot(unsigned, partial(_stepwise, add), steps)
        return IntegerDot(_for_signed_codes, partial(_signed, add), steps)
    if any(map(target.has, VNNI)):
        return IntegerDot(unsigned, partial(_stepwise, _vnni))
    return IntegerDot(unsigned, _in_16_bits) if bits == 4 else IntegerDot(_for_flipped_codes, _flipped)


def halves(code: Code, x: Reg) -> list[Reg]:
    """The low and the high four bits of each byte."""
    high = code.reinterpret(code.binary("lshr", code.reinterpret(x, "i16"), 4), "i8")  # x86 cannot shift bytes
    return [code.binary("and", half, 15) for half in (x, high)]


def for_unsigned_codes(bits: int, code: Code, row: list[Reg]) -> EncodedRow:
    return EncodedRow([row], code.binary("mul", _total(code, row), -(1 << bits - 1)))


def _for_signed_codes(code: Code, row: list[Reg]) -> EncodedRow:
    return EncodedRow([row], constant(0, "i32"))


def _for_flipped_codes(code: Code, row: list[Reg]) -> EncodedRow:
    """The sizes, and masks that turn a code into its number `n`, or into `-n - 1` where the row is negative."""
    negated = [code.negate(x) for x in row]
    sizes = [code.intrinsic("smax", *pair) for pair in zip(row, negated, strict=True)]
    masks = [code.binary("xor", code.binary("ashr", x, 31), _SIGN) for x in row]
    return EncodedRow([sizes, masks], _total(code, [code.intrinsic("smax", x, 0) for x in negated]))


def _total(code: Code, vectors: list[Reg]) -> Reg:
    return folded(code, vectors, partial(code.binary, "add"))


def _stepwise(add: Callable[[Code, Reg, Reg, Reg], Reg], code: Code, operands: GroupOperands) -> Iterator[Reg]:
    sums = list(operands.offsets())
    for step, columns in operands.steps:
        for i, row in enumerate(operands.rows(step, 0)):
            for at, column in enumerate(columns, i * len(columns)):
                sums[at] = add(code, sums[at], column, row)
    return iter(sums)


# x86


def _vnni(code: Code, total: Reg, column: Reg, row: Reg) -> Reg:
    return code.named_intrinsic(f"x86.avx512.vpdpbusd.{32 * total.lanes}", total, total, column, row)


def _pairs(code: Code, unsigned: Reg, signed: Reg) -> Reg:
    """The sums of neighbouring products, which saturate at 16 bits."""
    name = "x86.avx512.pmaddubs.w.512" if signed.lanes == 64 else "x86.avx2.pmadd.ub.sw"
    return code.named_intrinsic(name, constant(0, "i16", signed.lanes // 2), unsigned, signed)


def _plus_pairs(code: Code, total: Reg, pairs: Reg) -> Reg:
    name = "x86.avx512.pmaddw.d.512" if total.lanes == 16 else "x86.avx2.pmadd.wd"
    return _plus(code, total, code.named_intrinsic(name, total, pairs, constant(1, "i16", pairs.lanes)))


def _plus(code: Code, total: Reg, term: Reg) -> Reg:
    """Left to itself, LLVM would do all the products first, and spill them."""
    return code.opaque(code.binary("add", total, term))


def _in_16_bits(code: Code, operands: GroupOperands) -> Iterator[Reg]:
    """With codes of 4 bits, half a group sums to 16 * 15 * 127 at most."""
    sums: list[Reg] = []
    for step, columns in operands.steps:
        terms = (_pairs(code, column, row) for row in operands.rows(step, 0) for column in columns)
        sums = [_plus(code, *pair) for pair in zip(sums, terms, strict=True)] if sums else list(terms)
    return (_plus_pairs(code, *pair) for pair in zip(operands.offsets(), sums, strict=True))


def _flipped(code: Code, operands: GroupOperands) -> Iterator[Reg]:
    """A pair of unsigned codes of 8 bits would saturate. A pair of signed ones stays within 2 * 128 * 127."""
    sums = list(operands.offsets())
    for step, columns in operands.steps:
        for i, (size, mask) in enumerate(zip(operands.rows(step, 0), operands.rows(step, 1), strict=True)):
            for at, column in enumerate(columns, i * len(columns)):
                sums[at] = _plus_pairs(code, sums[at], _pairs(code, size, code.binary("xor", column, mask)))
    return iter(sums)


# Arm


def _signed(add: Callable[[Code, Reg, Reg, Reg], Reg], code: Code, operands: GroupOperands) -> Iterator[Reg]:
    steps = ((step, [code.binary("xor", x, _SIGN) for x in columns]) for step, columns in operands.steps)
    return _stepwise(add, code, operands._replace(steps=steps))


def _sdot(code: Code, total: Reg, column: Reg, row: Reg) -> Reg:
    return code.named_intrinsic("aarch64.neon.sdot.v4i32.v16i8", total, total, column, row)


def _widening(code: Code, total: Reg, column: Reg, row: Reg) -> Reg:
    like, parts = constant(0, "i16", 8), (range(8), range(8, 16))
    factors = ([code.shuffle(x, x, part) for x in (column, row)] for part in parts)
    products = (code.named_intrinsic("aarch64.neon.smull.v8i16", like, *pair) for pair in factors)
    pairs = code.named_intrinsic("aarch64.neon.addp.v8i16", like, *products)
    return code.binary("add", total, code.named_intrinsic("aarch64.neon.saddlp.v4i32.v8i16", total, pairs))
