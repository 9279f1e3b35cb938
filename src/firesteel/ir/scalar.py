"""Scalar expressions: what one element is, as a function of its indices.

Operands of an operation have one dtype, and a Python number takes the dtype of its partner. Float
arithmetic is IEEE and never reordered; integers wrap. Nothing traps: an integer divided by zero
gives an arbitrary value, and a `Check` in the graph raises the error. There is no arithmetic on the
16-bit floats, only casts, `where` and memory access.

Comparing indices gives a scalar, so `index.py` builds on this file, which uses an index only through its methods.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, Union

from firesteel.ir import dtypes
from firesteel.ir.dtypes import BOOL, F32, F64, FLOATS, HALVES, I64, INTEGERS, DType
from firesteel.ir.node import Node, intern, substitute
from firesteel.ir.notation import expression

if TYPE_CHECKING:
    from firesteel.ir.index import Formula, Index

# Functions of float32 and float64 that each back end supplies, with their operand counts.
FUNCTIONS = dict.fromkeys(
    [
        "exp",
        "exp2",
        "exp_of_nonpositive",
        "expm1",
        "log",
        "log2",
        "log10",
        "log1p",
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "acosh",
        "atanh",
        "erf",
        "erfc",
        "lgamma",
        "sigmoid",
        "gelu",
    ],
    1,
) | dict.fromkeys(("pow", "atan2", "hypot", "fmod", "nextafter"), 2)
ROUNDINGS = ("floor", "ceil", "trunc", "round")  # `round` takes ties to even
COMBINERS = ("add", "mul", "min", "max")  # on bools: or, and, and, or
# Operations that bind loop variables, which they list from the given operand on.
BINDERS = {"reduce": 2, "dot": 2, "attention": 4, "scan": 3, "sort": 3}
# Each of these shapes the loops around it, so a kernel holds at most one.
ANCHORS = frozenset({"dot", "attention", "scan", "sort"})


class Scalar(Node):
    __slots__ = ()

    def finish(self) -> None:
        super().finish()
        if self.op in ("read", "load"):
            self.loads = True
        elif self.op in BINDERS:
            self.free = self.free.difference(self.bound)

    def rebuilt(self, args: list[Any]) -> Scalar:
        if self.op in _SIMPLIFIERS:
            return _SIMPLIFIERS[self.op](*args)
        if self.op == "cast":
            return cast(args[0], self.dtype)
        return make(self.op, self.dtype, *args)

    @property
    def bound(self) -> tuple[Formula, ...]:
        """The loop variables that a reduction or an anchor runs over, outermost first."""
        return self.args[BINDERS[self.op] :]

    @property
    def otherwise(self) -> Scalar:
        """What a guard gives where its condition fails."""
        return self.args[2]

    @property
    def key(self) -> Any:
        """The variable over an attention's keys."""
        return self.args[4]

    @property
    def visible(self) -> Index:
        """How many keys an attention's query sees."""
        return self.args[2]

    @property
    def hidden_row(self) -> Scalar:
        """An attention's result for a query that sees no key."""
        return self.args[3]

    @property
    def position(self) -> Index:
        """The element of a scan or a sort that is wanted."""
        return self.args[2]

    @property
    def value(self) -> Any:
        """The Python number of a constant."""
        return float(self.args[0]) if self.dtype in FLOATS else self.args[0]

    def to(self, dtype: DType) -> Scalar:
        return cast(self, dtype)

    def eq(self, other: Operand) -> Scalar:
        return compare("eq", self, other)

    def ne(self, other: Operand) -> Scalar:
        return ~self.eq(other)

    def __lt__(self, other: Operand) -> Scalar:
        return compare("lt", self, other)

    def __le__(self, other: Operand) -> Scalar:
        return compare("le", self, other)

    def __gt__(self, other: Operand) -> Scalar:
        return compare("lt", other, self)

    def __ge__(self, other: Operand) -> Scalar:
        return compare("le", other, self)

    def __add__(self, other: Operand) -> Scalar:
        return binary("add", self, other)

    def __radd__(self, other: Operand) -> Scalar:
        return binary("add", other, self)

    def __sub__(self, other: Operand) -> Scalar:
        return binary("sub", self, other)

    def __rsub__(self, other: Operand) -> Scalar:
        return binary("sub", other, self)

    def __mul__(self, other: Operand) -> Scalar:
        return binary("mul", self, other)

    def __rmul__(self, other: Operand) -> Scalar:
        return binary("mul", other, self)

    def __truediv__(self, other: Operand) -> Scalar:
        """Integers round toward zero."""
        return binary("div", self, other)

    def __rtruediv__(self, other: Operand) -> Scalar:
        return binary("div", other, self)

    def __and__(self, other: Operand) -> Scalar:
        return both(self, other)

    def __or__(self, other: Operand) -> Scalar:
        return either(self, other)

    __rand__ = __and__
    __ror__ = __or__

    def __xor__(self, other: Operand) -> Scalar:
        return binary("xor", self, other)

    def __lshift__(self, other: Operand) -> Scalar:
        """The count must lie within the width of the type; so too for `>>`, which keeps the sign."""
        return binary("shl", self, other)

    def __rshift__(self, other: Operand) -> Scalar:
        return binary("shr", self, other)

    def __invert__(self) -> Scalar:
        return invert(self)

    def __neg__(self) -> Scalar:
        return make("neg", self.dtype, self)

    def __abs__(self) -> Scalar:
        return make("abs", self.dtype, self)

    def __repr__(self) -> str:
        return expression(self, BINDERS)


Operand: TypeAlias = Union[Scalar, "Formula", float]


def make(op: str, dtype: DType, *args: Any) -> Scalar:
    return intern(Scalar, op, dtype, args)


def const(value: float, dtype: DType) -> Scalar:
    if dtype in HALVES:
        return make("cast", dtype, const(value, F32))
    if dtype in FLOATS:
        # As text, -0.0 differs from 0.0 and NaN equals itself.
        return make("const", dtype, repr(_single(value) if dtype == F32 else float(value)))
    if dtype == BOOL:
        return make("const", dtype, int(bool(value)))
    start = int(dtypes.lowest(dtype))
    return make("const", dtype, (int(value) - start) % (1 << 8 * dtypes.BYTES[dtype]) + start)


def _single(value: float) -> float:
    try:
        return struct.unpack("f", struct.pack("f", value))[0]
    except OverflowError:
        return math.copysign(math.inf, value)


TRUE, FALSE = const(True, BOOL), const(False, BOOL)


def from_index(index: Index) -> Scalar:
    return const(index, I64) if isinstance(index, int) else make("index", I64, index)


def lift(x: Operand, dtype: DType) -> Scalar:
    """A number, an index or a scalar as a scalar of `dtype`."""
    if isinstance(x, Scalar):
        return cast(x, dtype)
    return cast(from_index(x), dtype) if isinstance(x, Node) else const(x, dtype)


def _alike(*operands: Operand) -> list[Scalar]:
    kinds = {x.dtype for x in operands if isinstance(x, Scalar)}
    if len(kinds) != 1:
        raise TypeError(f"operands need one dtype, not {sorted(kinds)}")
    dtype = kinds.pop()
    return [x if isinstance(x, Scalar) else lift(x, dtype) for x in operands]


def cast(x: Scalar, dtype: DType) -> Scalar:
    """Conversion as C does it; to bool it is `x != 0`."""
    if x.dtype == dtype:
        return x
    if x.op == "const" and (dtype not in INTEGERS or abs(x.value) < 2**31):
        return const(x.value, dtype)
    if F32 not in (x.dtype, dtype) and (x.dtype in HALVES or dtype in HALVES):
        return cast(cast(x, F32), dtype)
    if x.op == "cast" and x.args[0].dtype == dtype and dtype in FLOATS and x.dtype in (F64, dtypes.widened(dtype)):
        return x.args[0]
    return make("cast", dtype, x)


def bitcast(x: Scalar, dtype: DType) -> Scalar:
    """The same bits as another type of the same width."""
    return x if x.dtype == dtype else make("bitcast", dtype, x)


def binary(op: str, a: Operand, b: Operand) -> Scalar:
    """add, sub, mul, div, rem (integers, with the dividend's sign), min, max, xor, shl, shr or copysign."""
    a, b = _alike(a, b)
    if a.dtype in HALVES:
        raise TypeError(f"{op} on {a.dtype}: widen it first")
    if a.dtype == BOOL and op in COMBINERS:
        return either(a, b) if op in ("add", "max") else both(a, b)
    if op in ("mul", "div") and b.op == "const" and b.value == 1:
        return a
    return make(op, a.dtype, a, b)


def compare(op: str, a: Operand, b: Operand) -> Scalar:
    a, b = _alike(a, b)
    wide = dtypes.widened(a.dtype)
    return make(op, BOOL, cast(a, wide), cast(b, wide))


def nonnegative(index: Index) -> Scalar:
    if isinstance(index, int):
        return TRUE if index >= 0 else FALSE
    return index.nonnegative()


def inside(index: Index, extent: Index) -> Scalar:
    """Whether `0 <= index < extent`."""
    return nonnegative(index) & nonnegative(extent - 1 - index)


def same_index(a: Index, b: Index) -> Scalar:
    return inside(a - b, 1)


def both(a: Operand, b: Operand) -> Scalar:
    a, b = _alike(a, b)
    if a is FALSE or b is TRUE or a is b:
        return a
    return b if a is TRUE or b is FALSE else make("and", a.dtype, a, b)


def either(a: Operand, b: Operand) -> Scalar:
    a, b = _alike(a, b)
    if a is TRUE or b is FALSE or a is b:
        return a
    return b if a is FALSE or b is TRUE else make("or", a.dtype, a, b)


def all_of(conditions: Sequence[Scalar]) -> Scalar:
    result = TRUE
    for condition in conditions:
        result = result & condition
    return result


def conjuncts(condition: Scalar) -> list[Scalar]:
    return [part for arg in condition.args for part in conjuncts(arg)] if condition.op == "and" else [condition]


def invert(x: Scalar) -> Scalar:
    if x.op == "nonnegative":
        return nonnegative(-1 - x.args[0])
    if x.op == "const" and x.dtype == BOOL:
        return const(not x.value, BOOL)
    return x.args[0] if x.op == "not" else make("not", x.dtype, x)


def where(condition: Scalar, a: Operand, b: Operand) -> Scalar:
    """Both sides are evaluated, so both must read within bounds."""
    a, b = _alike(a, b)
    if condition is TRUE or a is b:
        return a
    return b if condition is FALSE else make("where", a.dtype, condition, a, b)


def guard(condition: Scalar, a: Scalar, otherwise: Operand) -> Scalar:
    """Like `where`, but `a` touches memory only where `condition` holds."""
    a, b = _alike(a, otherwise)
    if condition.op == "const" or not a.loads:
        return where(condition, a, b)
    return make("guard", a.dtype, condition, a, b)


def minimum(a: Operand, b: Operand) -> Scalar:
    """A NaN on either side is the result; so too for `maximum`."""
    return binary("min", a, b)


def maximum(a: Operand, b: Operand) -> Scalar:
    return binary("max", a, b)


def clamp(x: Scalar, bottom: Operand, top: Operand) -> Scalar:
    return minimum(maximum(x, bottom), top)


def copysign(magnitude: Operand, sign: Operand) -> Scalar:
    return binary("copysign", magnitude, sign)


def fma(a: Operand, b: Operand, c: Operand) -> Scalar:
    """`a * b + c`, rounded once."""
    a, b, c = _alike(a, b, c)
    return make("fma", a.dtype, a, b, c) if a.dtype in FLOATS else a * b + c


def tf32(x: Scalar) -> Scalar:
    """`x`, as a factor of a `dot` that may keep only the first 10 bits of each factor's fraction."""
    return make("tf32", x.dtype, x)


def isnan(x: Scalar) -> Scalar:
    return x.ne(x) if x.dtype in FLOATS else FALSE


def apply(name: str, *operands: Operand) -> Scalar:
    """`sqrt`, or one of `FUNCTIONS` or `ROUNDINGS`."""
    args = _alike(*operands)
    if args[0].dtype not in (F32, F64):
        raise TypeError(f"{name} takes float32 or float64, not {args[0].dtype}")
    return make(name, args[0].dtype, *args)


def sqrt(x: Scalar) -> Scalar:
    return apply("sqrt", x)


def exp(x: Scalar) -> Scalar:
    return apply("exp", x)


def log(x: Scalar) -> Scalar:
    return apply("log", x)


def load(buffer: int, dtype: DType, address: Index) -> Scalar:
    """Element `address` of a kernel's buffer. Graphs use `Value.read` instead."""
    return make("load", dtype, buffer, address)


def identity(combiner: str, dtype: DType) -> Scalar:
    values = {"add": 0, "mul": 1, "min": dtypes.highest(dtype), "max": dtypes.lowest(dtype)}
    return const(values[combiner], dtype)


def _loops(variables: Sequence[Index]) -> list[Formula]:
    return [variable for variable in variables if isinstance(variable, Node)]


def reduce(combiner: str, body: Scalar, *variables: Index) -> Scalar:
    """`body` combined over all values of `variables`, in any order."""
    loops = _loops(variables)
    if any(variable.extent == 0 for variable in loops):
        return identity(combiner, body.dtype)
    return make("reduce", body.dtype, combiner, body, *loops) if loops else body


def dot(a: Scalar, b: Scalar, *variables: Index) -> Scalar:
    """The sum of `a * b` as a tiled contraction, in float32, float64 or int32.

    The loop variables that only `a` depends on are rows, and those that only `b` depends on are
    columns. The last of `variables` should be the one along which `a` is contiguous.
    """
    loops = _loops(variables)
    if not loops or any(variable.extent == 0 for variable in loops):
        return reduce("add", a * b, *loops)
    return make("dot", a.dtype, a, b, *loops)


def attention(score: Scalar, value: Scalar, keys: Index, hidden_row: float, key: Index) -> Scalar:
    """The mean of `value`, weighted by the softmax of `score` along `key`, over the first `keys` keys.

    `score` holds the `dot` of a query and a key. Where every score is -inf, the result is
    `hidden_row`. The extent of `key` is at least 2.
    """
    return make("attention", value.dtype, score, value, keys, const(hidden_row, value.dtype), key)


def scan(combiner: str, body: Scalar, position: Index, variable: Index) -> Scalar:
    """`body` combined in order, with `variable` running from 0 through `position`."""
    if isinstance(variable, int) or position == 0:
        return substitute(body, {variable: 0})
    return make("scan", body.dtype, combiner, body, position, variable)


def sort(descending: bool, key: Scalar, position: Index, variable: Index) -> Scalar:
    """The value of `variable` that a stable sort by `key` puts at `position`. NaN is the largest key."""
    if isinstance(variable, int):
        return const(0, I64)
    return make("sort", I64, int(descending), key, position, variable)


_SIMPLIFIERS: dict[str, Any] = {
    "index": from_index,
    "nonnegative": nonnegative,
    "and": both,
    "or": either,
    "not": invert,
    "where": where,
    "guard": guard,
    "reduce": reduce,
    "dot": dot,
}
