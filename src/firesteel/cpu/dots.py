"""The code of each row of `ir.target.DOTS` that is for vectors: `total + row . column`, lane by lane.

Where a step takes several elements, each 32-bit lane of `row` and of `column` holds their bits.
"""

from collections.abc import Callable, Iterable, Sequence

from firesteel.cpu.code import Code, Reg, constant
from firesteel.ir.target import FMA, Dot


def _fma(code: Code, total: Reg, row: Reg, column: Reg) -> Reg:
    if not total.is_float:
        return code.binary("add", total, code.binary("mul", row, column))
    return code.intrinsic("fma", row, column, total)


def _dpbf16ps(code: Code, total: Reg, row: Reg, column: Reg) -> Reg:
    operands = (code.reinterpret(x, "bfloat") for x in (row, column))
    return code.named_intrinsic(f"x86.avx512bf16.dpbf16ps.{32 * total.lanes}", total, total, *operands)


def _dpbusd(code: Code, total: Reg, row: Reg, column: Reg) -> Reg:
    return code.named_intrinsic(
        f"x86.avx512.vpdpbusd.{32 * total.lanes}", total, total, code.reinterpret(row, "i8"), column
    )


def _plus_pairs(code: Code, total: Reg, a: Reg, b: Reg) -> Reg:
    """Left to itself, LLVM would do the products of several steps first, and spill them."""
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[total.lanes]
    return code.opaque(code.binary("add", total, code.named_intrinsic(f"x86.{name}", total, a, b)))


def _pmaddwd(code: Code, total: Reg, row: Reg, column: Reg) -> Reg:
    """In 16 bits, so that no weight saturates it."""
    return _plus_pairs(code, total, code.reinterpret(row, "i16"), code.convert("sext", column, "i16"))


def _pmaddubsw(code: Code, total: Reg, row: Reg, column: Reg) -> Reg:
    name = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[total.lanes]
    ones = constant(1, "i16", 2 * total.lanes)
    return _plus_pairs(
        code, total, code.named_intrinsic(f"x86.{name}", ones, code.reinterpret(row, "i8"), column), ones
    )


def _sdot(code: Code, total: Reg, row: Reg, column: Reg) -> Reg:
    return code.named_intrinsic("aarch64.neon.sdot.v4i32.v16i8", total, total, column, code.reinterpret(row, "i8"))


EMITTERS: dict[str, Callable[[Code, Reg, Reg, Reg], Reg]] = {"fma": _fma, "dpbf16ps": _dpbf16ps}
EMITTERS |= {"pmaddwd": _pmaddwd, "pmaddubsw": _pmaddubsw, "sdot": _sdot, "dpbusd": _dpbusd, "dpbusd.avx": _dpbusd}


def add_products(code: Code, sums: list[Reg], rows: Iterable[Reg], columns: Sequence[Reg], dot: Dot = FMA) -> None:
    """One step of a sum, for a tile that is kept row by row in `sums`. Each of `rows` has `dot.depth` elements."""
    for i, row in enumerate(rows):
        if dot.depth > 1:
            row = code.splat(code.reinterpret(code.splat(row, dot.depth), "i32"), sums[0].lanes)
        for at, column in enumerate(columns, i * len(columns)):
            sums[at] = EMITTERS[dot.name](code, sums[at], row, column)
