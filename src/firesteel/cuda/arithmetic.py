"""Scalar operations on tiles, with IEEE's results where Triton's own operators are looser."""

from firesteel.cuda.code import Tile, TritonCode
from firesteel.ir import dtypes, elementary, scalar
from firesteel.ir.dtypes import BOOL, F32, FLOATS, HALVES, I32, I64, U8, DType
from firesteel.ir.elementary.floats import FORMATS, bits, flipped, sign_bit
from firesteel.ir.scalar import FUNCTIONS, Scalar

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_SYMBOLS |= {"lt": "<", "le": "<=", "eq": "==", "div": "//", "rem": "%"}
_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and", "sub": "xor"}
_CALLS = {"where": "tl.where", "fma": "fma", "floor": "tl.floor", "ceil": "tl.ceil", "rsqrt": "libdevice.rsqrt"}
_EXTREME = "tl.{}imum({}, {}, propagate_nan=tl.PropagateNan.ALL)"
# The combining function of each reduction or scan. A module defines only those that it uses.
COMBINING = {"add": "a + b", "mul": "a * b"} | {name: _EXTREME.format(name, "a", "b") for name in ("min", "max")}


def expanded(node: Scalar) -> Scalar | None:
    """`node` in simpler operations, if Triton has no equivalent."""
    op, x = node.op, node.args[0]
    if op in FUNCTIONS:
        return elementary.expand(op, node.args)
    if op == "tf32":
        return x
    if op == "div" and x is scalar.const(1, F32) and node.args[1].op == "sqrt":
        return scalar.make("rsqrt", F32, node.args[1].args[0])  # one instruction, and the one that eager uses
    if op == "copysign":
        return scalar.bitcast(bits(abs(x)) | sign_bit(node.args[1]), x.dtype)
    if op == "trunc":
        return flipped(scalar.apply("floor", abs(x)), sign_bit(x))
    if op == "round":
        whole = 2.0 ** FORMATS[x.dtype].fraction  # from here on, every float is a whole number
        return scalar.where(abs(x) < whole, flipped(abs(x) + whole - whole, sign_bit(x)), x)
    if op == "neg":
        return x * -1 if x.dtype in FLOATS else 0 - x  # Triton's minus subtracts from zero, which loses -0.0
    if op == "not":
        return x ^ -1
    if op in ("lt", "le") and x.dtype == BOOL:
        return scalar.compare(op, x.to(I32), node.args[1].to(I32))
    return None


def operate(code: TritonCode, node: Scalar, args: list[Tile]) -> Tile:
    op, x = node.op, args[0]
    if op == "cast":
        return cast(code, x, node.dtype)
    if op == "bitcast":
        return cast(code, code.bitcast(to_memory(code, x), in_memory(node.dtype)), node.dtype)
    if op == "abs":
        return x if x.dtype in (BOOL, U8) else code.call("tl.abs", x)
    if op == "sqrt":
        return code.call("tl.sqrt_rn" if x.dtype == F32 else "tl.sqrt", x)
    return code.call(_CALLS[op], *args) if op in _CALLS else combine(code, op, *args)


def combine(code: TritonCode, op: str, a: Tile, b: Tile) -> Tile:
    dtype = a.dtype
    if dtype in HALVES:
        return cast(code, combine(code, op, cast(code, a, F32), cast(code, b, F32)), dtype)
    op = _ON_BOOLS.get(op, op) if dtype == BOOL else op
    if op in ("min", "max"):
        return code.pure(_EXTREME.format(op, a, b), dtype, a, b)
    if op == "div" and dtype in FLOATS:
        return code.call("tl.div_rn", a, b) if dtype == F32 else code.binary(a, "/", b)
    if op in ("div", "rem"):
        b = code.where(cast(code, b, BOOL), b, code.constant(1, dtype))  # division by zero is undefined
    return code.binary(a, _SYMBOLS[op], b)


def cast(code: TritonCode, x: Tile, dtype: DType) -> Tile:
    if x.dtype == dtype:
        return x
    if F32 not in (x.dtype, dtype) and (x.dtype in HALVES or dtype in HALVES):
        return cast(code, cast(code, x, F32), dtype)
    if dtype == BOOL:
        return code.binary(x, "!=", code.constant(0, x.dtype))
    if x.dtype in FLOATS and dtype not in FLOATS:
        x = code.convert(x, I64 if dtype in (I64, U8) else I32)  # narrow integers wrap
    return code.convert(x, dtype)


def identity(code: TritonCode, combiner: str, dtype: DType) -> Tile:
    return code.constant(scalar.identity(combiner, dtype).value, dtype)


def folded(code: TritonCode, combiner: str, x: Tile) -> Tile:
    """Each row of `x`, combined into one number."""
    if x.shape[1] == 1:
        return x
    wide = _combinable(code, x)
    over = f"1, combine_{_for_integers(combiner, x)}, keep_dims=True"
    if x.shape[0] == 1:
        over = f"None, combine_{_for_integers(combiner, x)}"
    return cast(code, code.pure(f"reduce({wide}, {over})", wide.dtype, wide, shape=(x.shape[0], 1)), x.dtype)


def scanned(code: TritonCode, combiner: str, x: Tile) -> Tile:
    """Each element of `x`, combined with those before it in its row."""
    if x.shape[1] == 1:
        return x
    wide = _combinable(code, x)
    text = f"associative_scan({wide}, 1, combine_{_for_integers(combiner, x)})"
    return cast(code, code.pure(text, wide.dtype, wide), x.dtype)


def _combinable(code: TritonCode, x: Tile) -> Tile:
    return x if dtypes.BYTES[x.dtype] >= 4 else cast(code, x, F32 if x.dtype in HALVES else I32)


def _for_integers(combiner: str, x: Tile) -> str:
    return {"add": "max", "mul": "min"}.get(combiner, combiner) if x.dtype == BOOL else combiner


def in_memory(dtype: DType) -> DType:
    return U8 if dtype == BOOL else dtype


def to_memory(code: TritonCode, x: Tile) -> Tile:
    return code.convert(x, in_memory(x.dtype))
