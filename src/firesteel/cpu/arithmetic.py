"""Scalar operations on registers. A bool is an `i1`, and a 16-bit float is kept as its bits."""

from firesteel.cpu.code import Code, Reg, bytes_of, constant
from firesteel.ir.dtypes import BF16, BOOL, F16, F32, F64, FLOATS, HALVES, I8, I16, I32, I64, U8, DType
from firesteel.ir.scalar import Scalar

ELEMENTS = {BOOL: "i1", U8: "i8", I8: "i8", I16: "i16", I32: "i32", I64: "i64"}
ELEMENTS |= {F16: "i16", BF16: "i16", F32: "float", F64: "double"}
IN_MEMORY = ELEMENTS | {BOOL: "i8"}

_UNSIGNED = (BOOL, U8)
_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTEGER_INSTRUCTIONS = ("add", "sub", "mul", "and", "or", "xor", "shl")
_INTRINSICS = {name: name for name in ("sqrt", "floor", "ceil", "trunc", "fma", "copysign")}
_INTRINSICS |= {"round": "roundeven", "abs": "fabs"}


def operate(code: Code, node: Scalar, args: list[Reg]) -> Reg:
    op, dtype = node.op, node.args[-1].dtype
    if op == "cast":
        return cast(code, args[0], dtype, node.dtype)
    if op == "bitcast":
        x = to_memory(code, args[0])
        return from_memory(
            code, x if x.element == IN_MEMORY[node.dtype] else code.reinterpret(x, IN_MEMORY[node.dtype]), node.dtype
        )
    if op == "where":
        return code.select(*args)
    if op in ("lt", "le", "eq"):
        return code.compare(_predicate(op, dtype), *args)
    if op == "neg":
        return code.negate(args[0])
    if op in ("min", "max") and dtype in FLOATS:
        numbers = [at for at, arg in enumerate(node.args) if arg.op == "const" and arg.value == arg.value]
        if numbers:
            return ordered_extreme(code, op, args[1 - numbers[0]], args[numbers[0]])
    if op in _INTRINSICS and dtype in FLOATS:
        return code.intrinsic(_INTRINSICS[op], *args)
    if op == "not":
        return code.binary("xor", args[0], 1 if dtype == BOOL else -1)
    if op == "abs":
        return args[0] if dtype in _UNSIGNED else code.intrinsic("smax", args[0], code.negate(args[0]))
    return combine(code, op, dtype, *args)


def _predicate(op: str, dtype: DType) -> str:
    if dtype in FLOATS:
        return f"o{op}"
    return op if op == "eq" else ("u" if dtype in _UNSIGNED else "s") + op


def ordered_extreme(code: Code, op: str, a: Reg, b: Reg) -> Reg:
    """The minimum or maximum in one instruction. It is `a` if either is NaN."""
    return code.select(code.compare("olt" if op == "min" else "ogt", b, a), b, a)


def combine(code: Code, op: str, dtype: DType, a: Reg, b: Reg) -> Reg:
    if dtype in HALVES:
        wide = combine(code, op, F32, cast(code, a, dtype, F32), cast(code, b, dtype, F32))
        return cast(code, wide, F32, dtype)
    if dtype in FLOATS:
        if op in ("min", "max"):
            return code.select(code.compare("uno", b, b), b, ordered_extreme(code, op, a, b))
        return code.binary(_FLOAT_INSTRUCTIONS[op], a, b)
    if dtype == BOOL:
        return code.binary({"add": "or", "max": "or", "mul": "and", "min": "and", "sub": "xor"}.get(op, op), a, b)
    sign = "u" if dtype in _UNSIGNED else "s"
    if op in _INTEGER_INSTRUCTIONS:
        return code.binary(op, a, b)
    if op in ("min", "max"):
        return code.intrinsic(sign + op, a, b)
    if op == "shr":
        return code.binary("lshr" if sign == "u" else "ashr", a, b)
    return _divide(code, sign, op, a, b)


def _divide(code: Code, sign: str, op: str, a: Reg, b: Reg) -> Reg:
    """Dividing by 0, or the least integer by -1, would trap."""
    by_minus_one = code.compare("eq", b, -1) if sign == "s" else constant(0, "i1")
    traps = code.binary("or", code.compare("eq", b, 0), by_minus_one)
    result = code.binary(sign + op, a, code.select(traps, 1, b))
    return code.select(by_minus_one, code.negate(a), result) if op == "div" else result


def cast(code: Code, x: Reg, source: DType, goal: DType) -> Reg:
    if source == goal:
        return x
    if source in HALVES:
        return cast(code, _widen(code, x, source), F32, goal)
    if goal in HALVES:
        return _narrow(code, cast(code, x, source, F32), goal)
    element = ELEMENTS[goal]
    if goal == BOOL:
        return code.compare("une" if x.is_float else "ne", x, 0)
    if x.is_float and goal in FLOATS:
        return code.convert("fpext" if goal == F64 else "fptrunc", x, element)
    if x.is_float:
        # Out of range the result is undefined, and must still be some number.
        whole = code.convert("fptosi", x, "i64" if goal in (I64, U8) else "i32")
        return resize(code, code.pure(whole.element, whole.lanes, f"freeze {whole}", whole), element)
    if goal in FLOATS:
        whole = x if source == I64 else resize(code, x, "i32", source not in _UNSIGNED)
        return code.convert("sitofp", whole, element)
    return resize(code, x, element, source not in _UNSIGNED)


def resize(code: Code, x: Reg, element: str, signed: bool = True) -> Reg:
    if x.element == element:
        return x
    narrower = bytes_of(element) < bytes_of(x.element)
    return code.convert("trunc" if narrower else "sext" if signed else "zext", x, element)


def _widen(code: Code, x: Reg, dtype: DType) -> Reg:
    if dtype == F16:
        return code.convert("fpext", code.reinterpret(x, "half"), "float")
    return code.reinterpret(code.binary("shl", code.convert("zext", x, "i32"), 16), "float")


def _narrow(code: Code, x: Reg, dtype: DType) -> Reg:
    if dtype == F16:
        return code.reinterpret(code.convert("fptrunc", x, "half"), "i16")
    bits = code.reinterpret(x, "i32")
    odd = code.binary("and", code.binary("lshr", bits, 16), 1)
    rounded = code.binary("lshr", code.binary("add", code.binary("add", bits, 0x7FFF), odd), 16)
    return code.convert("trunc", code.select(code.compare("uno", x, x), 0x7FC0, rounded), "i16")


def to_memory(code: Code, x: Reg) -> Reg:
    return code.convert("zext", x, "i8") if x.element == "i1" else x


def from_memory(code: Code, x: Reg, dtype: DType) -> Reg:
    return code.compare("ne", x, 0) if dtype == BOOL else x


def any_lane(code: Code, mask: Reg) -> Reg:
    if mask.lanes == 1:
        return mask
    return code.named_intrinsic(f"vector.reduce.or.v{mask.lanes}i1", constant(0, "i1"), mask)


def call_library(code: Code, name: str, rare: Reg, quick: Reg, args: list[Reg]) -> Reg:
    """`quick`, but the C library's answer in the lanes where `rare` holds."""
    lanes = max(x.lanes for x in (rare, quick, *args))
    spilled = [code.splat(x, lanes) for x in (quick, to_memory(code, rare), *args)]
    slots = [code.allocate(x.element, lanes) for x in spilled]
    code.store(slots[0], spilled[0])
    with code.when(any_lane(code, rare)):
        for slot, x in zip(slots[1:], spilled[1:], strict=True):
            code.store(slot, x)
        with code.loop(0, lanes, maybe_empty=False) as loop:
            places = [code.offset(slot, x.element, loop.counter) for slot, x in zip(slots, spilled, strict=True)]
            flag, *operands = (code.load(place, x.element) for place, x in zip(places[1:], spilled[1:], strict=True))
            with code.when(code.compare("ne", flag, 0)):
                code.store(places[0], code.call(code.imported(name), quick.element, *operands))
    return code.load(slots[0], quick.element, lanes)
