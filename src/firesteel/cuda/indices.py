"""Indices as tiles: in 32 bits where their range allows, since a GPU is slow at wider ones."""

from collections.abc import Callable
from functools import reduce

from firesteel.cuda.code import Tile, TritonCode, outermost_first
from firesteel.ir.dtypes import I32, I64, DType
from firesteel.ir.index import Formula, Index, high, low, never_negative, terms

_NARROW = (1 << 31) - (1 << 20)  # leaves room for the lanes of a last tile that lie past the end


def index_type(index: Index) -> DType:
    """The type that holds `index`, and each partial sum of it."""
    scales, constant = terms(index)
    reach = abs(constant) + sum(abs(scale) * max(1, -low(term), high(term)) for term, scale in scales.items())
    return I32 if reach < _NARROW else I64


def evaluate_index(code: TritonCode, index: Formula, operand: Callable[[Index], Tile]) -> Tile:
    """One operation of the index algebra, on the tiles that `operand` gives."""
    dtype = index_type(index)
    if index.op == "sum":
        scales, constant = terms(index)
        parts = [code.constant(constant, dtype)] if constant else []
        for term, scale in scales.items():
            part = code.convert(operand(term), dtype)
            parts.append(part if scale == 1 else code.binary(part, "*", code.constant(scale, dtype)))
        return reduce(lambda a, b: code.binary(a, "+", b), outermost_first(parts))
    work = I64 if I64 in (dtype, *map(index_type, index.args)) else I32
    args = [code.convert(operand(arg), work) for arg in index.args]
    if index.op == "product":
        result = reduce(lambda a, b: code.binary(a, "*", b), outermost_first(args))
    elif index.op in ("least", "most"):
        result = code.call("tl.minimum" if index.op == "least" else "tl.maximum", *args)
    elif never_negative(index.args[0]):
        result = code.binary(args[0], "//" if index.op == "floordiv" else "%", args[1])
    else:
        result = _rounding_down(code, index.op, *args)
    return code.convert(result, dtype)


def _rounding_down(code: TritonCode, op: str, a: Tile, b: Tile) -> Tile:
    """Floor division or modulo. Triton truncates, and its contiguity analysis assumes a non-negative dividend."""
    sign = code.binary(a, ">>", code.constant(31 if a.dtype == I32 else 63, a.dtype))
    quotient = code.binary(code.binary(code.binary(a, "^", sign), "//", b), "^", sign)
    return quotient if op == "floordiv" else code.binary(a, "-", code.binary(quotient, "*", b))
