"""Sizes and indices: integer polynomials over loop variables and symbolic sizes.

What is known is a plain `int`, so static programs never pay for the algebra. `==` asks whether two
expressions are the same one; `<` and its kin build a condition, which is a `Scalar`.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from functools import lru_cache
from math import gcd, inf
from operator import attrgetter
from typing import Any, TypeAlias
from zlib import crc32

from firesteel.ir.dtypes import BOOL
from firesteel.ir.node import Node, free_in, intern, rewrite, walk
from firesteel.ir.scalar import FALSE, TRUE, Scalar, make, nonnegative

SMALLEST_SYMBOL = 2  # sizes 0 and 1 change what operators do, so they are always static
REMEMBERED = 2048  # cache size of each costly function; a program repeats the same queries about its sizes


class Formula(Node):
    """One of: var, symbol, sum, product, floordiv, mod, least, most, indirect."""

    __slots__ = ("high", "low", "rank")

    low: float
    high: float
    rank: int  # orders the terms of a sum, alike in every process

    def finish(self) -> None:
        super().finish()
        if self.op == "var":
            self.free = frozenset((self,))
        elif self.op == "symbol":
            self.symbolic = True
        elif self.op == "indirect":
            self.loads = True  # it holds a scalar expression, whether or not that reads memory
        self.low, self.high = _range(self.op, self.args)
        self.rank = hash((crc32(self.op.encode()), *map(_rank, self.args)))

    def rebuilt(self, args: list[Any]) -> "Index":
        if self.op == "sum":
            return linear(zip(args[1::2], args[2::2], strict=True), args[0])
        if self.op == "product":
            return product(args)
        return _CONSTRUCTORS[self.op](*args)

    @property
    def extent(self) -> "Index":
        """How many values a loop variable takes."""
        return self.args[1]

    def __add__(self, other: "Index") -> "Index":
        return _add(self, other, 1) if isinstance(other, _INDEX) else NotImplemented

    def __sub__(self, other: "Index") -> "Index":
        return _add(self, other, -1) if isinstance(other, _INDEX) else NotImplemented

    def __rsub__(self, other: int) -> "Index":
        return linear(((self, -1),), other) if isinstance(other, _INDEX) else NotImplemented

    def __neg__(self) -> "Index":
        return _multiply(self, -1)

    def __mul__(self, other: "Index") -> "Index":
        return _multiply(self, other) if isinstance(other, _INDEX) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, other: "Index") -> "Index":
        return floordiv(self, other)

    def __rfloordiv__(self, other: int) -> "Index":
        return floordiv(other, self)

    def __mod__(self, other: "Index") -> "Index":
        return mod(self, other)

    def __rmod__(self, other: int) -> "Index":
        return mod(other, self)

    def nonnegative(self) -> Scalar:
        """The condition `self >= 0`, which is a constant where the ranges decide it."""
        if never_negative(self):
            return TRUE
        return FALSE if never_negative(-1 - self) else make("nonnegative", BOOL, self)

    def __ge__(self, other: "Index") -> Scalar:
        return nonnegative(self - other)

    def __gt__(self, other: "Index") -> Scalar:
        return self >= other + 1

    def __lt__(self, other: "Index") -> Scalar:
        return ~(self >= other)

    def __le__(self, other: "Index") -> Scalar:
        return ~(self > other)

    def __repr__(self) -> str:
        if self.op in ("var", "symbol"):
            return str(self.args[0])
        if self.op == "sum":
            parts = [f"{term}" if c == 1 else f"{c}*{term}" for term, c in terms(self)[0].items()]
            return "(" + " + ".join(parts + [str(self.args[0])] * bool(self.args[0])) + ")"
        if self.op == "product":
            return "*".join(map(str, self.args))
        return f"{self.op}({', '.join(map(str, self.args))})"


Index: TypeAlias = int | Formula
Shape: TypeAlias = tuple[Index, ...]
_INDEX = (int, Formula)
_RANK = attrgetter("rank")


def _rank(arg: object) -> int:
    if isinstance(arg, Formula):
        return arg.rank
    return crc32(arg.encode()) if isinstance(arg, str) else 2 * arg if isinstance(arg, int) else 0


def _make(op: str, *args: Any) -> Formula:
    return intern(Formula, op, "index", args)


def var(name: str, extent: Index) -> Index:
    """A loop variable that runs from 0 up to `extent`."""
    return 0 if extent == 1 else _make("var", name, extent)


def axes_in(shape: Sequence[Index], used: Container[Any]) -> tuple[Formula, ...]:
    """Those of the standard loop variables that are `used`."""
    return tuple(axis for axis in axes_of(shape) if isinstance(axis, Formula) and axis in used)


def axes_of(shape: Sequence[Index]) -> Shape:
    """The standard loop variables over `shape`."""
    return _axes_of(tuple(shape))


@lru_cache(REMEMBERED)
def _axes_of(shape: Shape) -> Shape:
    return tuple(var(f"i{axis}", extent) for axis, extent in enumerate(shape))


def symbol(name: str) -> Formula:
    """A size that is known only at the call, and is at least `SMALLEST_SYMBOL`."""
    return _make("symbol", name)


def indirect(value: Scalar, extent: Index) -> Index:
    """An int64 read from data, as an index. It is clamped to `extent`, so it is always safe."""
    if extent == 1:
        return 0
    if value.op in ("index", "const"):
        return most(0, least(value.args[0], extent - 1))
    return _make("indirect", value, extent)


def low(x: Index) -> float:
    return x if isinstance(x, int) else x.low


def high(x: Index) -> float:
    return x if isinstance(x, int) else x.high


def _range(op: str, args: tuple[Any, ...]) -> tuple[float, float]:
    if op in ("var", "indirect", "mod"):
        return 0, high(args[1]) - 1
    if op == "symbol":
        return SMALLEST_SYMBOL, inf
    if op == "sum":
        bottom = top = args[0]
        for term, c in zip(args[1::2], args[2::2], strict=True):
            bottom += c * (term.low if c > 0 else term.high)
            top += c * (term.high if c > 0 else term.low)
        return bottom, top
    if op == "product":
        if any(factor.low < 0 for factor in args):
            return -inf, inf
        bottom = top = 1
        for factor in args:
            bottom, top = bottom * factor.low, top * (factor.high or 1)
        return bottom, top
    a, b = args
    if op == "floordiv":
        if isinstance(b, int):
            return tuple(end if abs(end) == inf else end // b for end in (a.low, a.high))  # type: ignore[return-value]
        return min(low(a), 0), max(high(a), 0)
    pick = min if op == "least" else max
    return pick(low(a), low(b)), pick(high(a), high(b))


def terms(x: Index) -> tuple[dict[Formula, int], int]:
    """The coefficient of each term, and the constant."""
    if isinstance(x, int):
        return {}, x
    if x.op == "sum":
        return dict(zip(x.args[1::2], x.args[2::2], strict=True)), x.args[0]
    return {x: 1}, 0


def linear(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    """The sum of `parts`, each times its whole coefficient."""
    scales: dict[Formula, int] = {}
    for part, scale in parts:
        if isinstance(part, int):
            constant += part * scale
        elif part.op == "sum":
            args = part.args
            constant += args[0] * scale
            for at in range(1, len(args), 2):
                scales[args[at]] = scales.get(args[at], 0) + args[at + 1] * scale
        else:
            scales[part] = scales.get(part, 0) + scale
    flat: list[Any] = [constant]
    for term in sorted(scales, key=_RANK) if len(scales) > 1 else scales:
        if scales[term]:
            flat += (term, scales[term])
    if len(flat) == 1:
        return constant
    if len(flat) == 3 and constant == 0 and flat[2] == 1:
        return flat[1]
    return intern(Formula, "sum", "index", tuple(flat))


def factors(term: Formula) -> tuple[Formula, ...]:
    return term.args if term.op == "product" else (term,)


def _monomial(parts: Sequence[Formula]) -> Index:
    if len(parts) < 2:
        return parts[0] if parts else 1
    return _make("product", *sorted(parts, key=_RANK))


@lru_cache(REMEMBERED)
def _add(a: Formula, b: Index, sign: int) -> Index:
    if isinstance(b, int) and a.op == "sum" and len(a.args) > 3:  # the commonest case needs no sorting
        return intern(Formula, "sum", "index", (a.args[0] + sign * b, *a.args[1:]))
    return linear(((a, 1), (b, sign)))


@lru_cache(REMEMBERED)
def _multiply(a: Formula, b: Index) -> Index:
    if isinstance(b, int):
        return a if b == 1 else linear(((a, b),))
    (left, p), (right, q) = terms(a), terms(b)
    parts = [(_monomial(factors(s) + factors(t)), c * d) for s, c in left.items() for t, d in right.items()]
    parts += [(s, c * q) for s, c in left.items()] + [(t, d * p) for t, d in right.items()]
    return linear(parts, p * q)


def product(sizes: Iterable[Index]) -> Index:
    total: Index = 1
    for size in sizes:
        total = total * size
    return total


def offset_of(coords: Sequence[Index], strides: Sequence[Index], start: Index = 0) -> Index:
    """The flat position of `coords`. Quotients and remainders that belong together are rejoined."""
    return _offset_of(tuple(coords), tuple(strides), start)


@lru_cache(REMEMBERED)
def _offset_of(coords: Shape, strides: Shape, start: Index) -> Index:
    parts = [(c, s) if isinstance(s, int) else (c * s, 1) for c, s in zip(coords, strides, strict=True)]
    return rejoin(linear([*parts, (start, 1)]))


def rejoin(x: Index) -> Index:
    """Turn `a // b * b + a % b` back into `a`, wherever `a` varies inside a kernel."""
    scales = terms(x)[0]
    for division in dict.fromkeys(f for term in scales for f in _divisions(term)):
        # Either half may have been simplified into another form, so search from both.
        a, b = division.args
        stride = _coefficient(scales, division)
        scale = stride if division.op == "mod" else exact_quotient(stride, b)
        if scale is None or scale == 0 or free_in(scale):
            continue
        other = scale * (a // b * b if division.op == "mod" else a % b)
        wanted = [(term, c) for term, c in terms(other)[0].items() if _divisions(term)]
        if (wanted or division.op == "mod") and all(scales.get(term) == c for term, c in wanted):
            return rejoin(x - stride * division - other + scale * a)
    return x


def _divisions(term: Formula) -> list[Formula]:
    return [f for f in factors(term) if f.op in ("floordiv", "mod") and (f.free or f.loads)]


def _coefficient(scales: dict[Formula, int], factor: Formula) -> Index:
    """What `factor` is multiplied by, over all the terms that hold it once."""
    holders = [(factors(term), c) for term, c in scales.items() if factors(term).count(factor) == 1]
    return linear((_monomial([f for f in parts if f is not factor]), c) for parts, c in holders)


def unflatten(flat: Index, shape: Sequence[Index]) -> Shape:
    """The row-major coordinates of position `flat` in `shape`."""
    coords: list[Index] = []
    for size in shape[:0:-1]:
        coords.append(flat % size)
        flat = flat // size
    return (flat, *coords[::-1]) if shape else ()


def dense_strides(shape: Sequence[Index], order: Sequence[int] | None = None) -> Shape:
    """Strides with no gaps. `order` lists the axes from the outermost in; row-major by default."""
    return _dense_strides(tuple(shape), None if order is None else tuple(order))


@lru_cache(REMEMBERED)
def _dense_strides(shape: Shape, order: tuple[int, ...] | None) -> Shape:
    strides: list[Index] = [1] * len(shape)
    step: Index = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step = step * (1 if shape[axis] == 0 else shape[axis])
    return tuple(strides)


def extreme(x: Index, upward: bool) -> Index | None:
    """A bound on `x` in which no loop variable occurs, if one can be found."""
    if isinstance(x, int) or not (x.free or x.loads):
        return x
    scales, total = terms(x)
    result: Index = total
    for term, c in scales.items():
        bound: Index = c
        for factor in factors(term):
            end = _factor_extreme(factor, upward == (c > 0))
            if end is None or (term.op == "product" and factor.low < 0):
                return None
            bound = bound * end
        result = result + bound
    return result


def _factor_extreme(x: Formula, upward: bool) -> Index | None:
    if not (x.free or x.loads):
        return x
    if x.op in ("var", "indirect", "mod"):
        return extreme(x.args[1] - 1, True) if upward else 0
    a, b = (extreme(arg, upward) for arg in x.args)
    if a is None or b is None:
        return None
    if x.op == "floordiv":
        return None if free_in(x.args[1]) else floordiv(a, b)
    return _CONSTRUCTORS[x.op](a, b)


def never_negative(x: Index) -> bool:
    """Whether `x >= 0` can be proved."""
    if low(x) >= 0:
        return True
    return isinstance(x, Formula) and x.symbolic and x.high >= 0 and _never_negative_for_any_size(x)


@lru_cache(REMEMBERED)
def _never_negative_for_any_size(x: Formula) -> bool:
    bottom = extreme(x, upward=False)
    if bottom is None:
        return False
    if low(bottom) >= 0 or _never_negative_undivided(bottom):
        return True
    # Counted from its least value, each factor is non-negative; so is a sum of their products.
    scales, constant = terms(bottom)
    if any(factor.low < 0 for term in scales for factor in factors(term)):
        return False
    moved = [(product(f + int(f.low) for f in factors(term)), c) for term, c in scales.items()]
    scales, constant = terms(linear(moved, constant))
    return constant >= 0 and all(c > 0 for c in scales.values())


def _never_negative_undivided(x: Index) -> bool:
    """With a quotient `a // b` replaced by its bound in the worse direction, `a / b` or `(a - b + 1) / b`."""
    for term, c in terms(x)[0].items():
        if term.op == "floordiv" and isinstance(b := term.args[1], int):
            return never_negative(b * (x - c * term) + c * (term.args[0] - (b - 1) * (c > 0)) + b - 1)
    return False


def _within(x: Index, extent: Index) -> bool:
    return never_negative(x) and never_negative(extent - 1 - x)


def exact_quotient(a: Index, b: Index) -> Index | None:
    """`a / b`, if `b` divides `a` as a polynomial."""
    if isinstance(b, int):
        scales, constant = terms(a)
        if b == 0 or constant % b or any(c % b for c in scales.values()):
            return None
        return linear(((term, c // b) for term, c in scales.items()), constant // b)

    def leading(x: Formula) -> tuple[Formula, int]:
        return max(terms(x)[0].items(), key=lambda t: (len(factors(t[0])), [f.rank for f in factors(t[0])]))

    lead, scale = leading(b)
    quotient: Index = 0
    while isinstance(a, Formula):
        term, c = leading(a)
        rest = list(factors(term))
        for factor in factors(lead):
            if factor not in rest:
                return None
            rest.remove(factor)
        if c % scale:
            return None
        step = _monomial(rest) * (c // scale)
        quotient, a = quotient + step, a - step * b
    return quotient if a == 0 else None


def by_variable(x: Index) -> dict[Index, Index]:
    """`x` as a sum of parts that vary inside a kernel, each with its stride. The key 1 holds the rest."""
    scales, constant = terms(x)
    groups: dict[Index, Index] = {1: constant}
    for term, c in scales.items():
        varying = _monomial([f for f in factors(term) if f.free or f.loads])
        stride = _monomial([f for f in factors(term) if not (f.free or f.loads)]) * c
        groups[varying] = groups.get(varying, 0) + stride
    return groups


def _split(a: Index, b: Index) -> tuple[Index, Index]:
    """Some `q` and `r` with `a == q * b + r`, and as much as possible in `q`."""
    if isinstance(b, int):
        scales, constant = terms(a)
        whole = linear(((t, c // b) for t, c in scales.items() if c % b == 0), constant // b)
        return whole, linear(((t, c) for t, c in scales.items() if c % b), constant % b)
    whole = 0
    for varying, stride in by_variable(a).items():
        part = exact_quotient(stride, b)
        if part is not None:
            whole = whole + part * varying
    return whole, a - whole * b


def _common_step(a: Index, b: Index) -> tuple[Index, Index, Index, Index] | None:
    """`(g, x, y, n)` with `a == g * x + y`, `0 <= y < g` and `b == g * n`."""
    for stride in by_variable(a).values():
        step = gcd(stride, b) if isinstance(stride, int) and isinstance(b, int) else stride
        if step not in (1, b) and low(step) > 0 and (count := exact_quotient(b, step)) is not None:
            coarse, fine = _split(a, step)
            if _within(fine, step):
                return step, coarse, fine, count
    return None


def floordiv(a: Index, b: Index) -> Index:
    """Division that rounds down. A symbolic divisor must be positive."""
    if isinstance(b, int):
        if isinstance(a, int):
            return a // b
        if b <= 1:
            return a if b == 1 else floordiv(-a, -b) if b else 0
    return _quotient(a, b)


@lru_cache(REMEMBERED)
def _quotient(a: Index, b: Index) -> Index:
    whole, rest = _split(a, b)
    if _within(rest, b):
        return whole
    if isinstance(b, int) and high(rest) - low(rest) < b and low(rest) // b == high(rest) // b:
        return whole + int(low(rest)) // b
    if factored := _common_step(rest, b):
        return whole + floordiv(factored[1], factored[3])
    if isinstance(rest, Formula) and rest.op == "floordiv":
        return whole + floordiv(rest.args[0], rest.args[1] * b)
    return whole + _make("floordiv", rest, b)


def mod(a: Index, b: Index) -> Index:
    """The remainder that goes with `floordiv`."""
    if isinstance(b, int):
        if isinstance(a, int):
            return a % b
        if b <= 1:
            return -mod(-a, -b) if b < 0 else 0
    return _remainder(a, b)


@lru_cache(REMEMBERED)
def _remainder(a: Index, b: Index) -> Index:
    rest = _split(a, b)[1]
    if _within(rest, b):
        return rest
    if isinstance(b, int) and high(rest) - low(rest) < b and low(rest) // b == high(rest) // b:
        return rest - int(low(rest)) // b * b
    if factored := _common_step(rest, b):
        step, coarse, fine, count = factored
        return mod(coarse, count) * step + fine
    if isinstance(rest, Formula) and rest.op == "mod" and exact_quotient(rest.args[1], b) is not None:
        return mod(rest.args[0], b)
    if isinstance(rest, Formula) and rest.op == "floordiv" and _within(rest.args[0], rest.args[1] * b):
        return rest
    return _make("mod", rest, b)


def ceildiv(a: Index, b: Index) -> Index:
    return (a + b - 1) // b


def least(a: Index, b: Index) -> Index:
    if never_negative(b - a):
        return a
    return b if never_negative(a - b) else _make("least", *sorted((a, b), key=_rank))


def most(a: Index, b: Index) -> Index:
    if never_negative(b - a):
        return b
    return a if never_negative(a - b) else _make("most", *sorted((a, b), key=_rank))


def stride_along(x: Index, variable: Index) -> Index | None:
    """How far `x` moves when `variable` grows by one, or None if that is not the same everywhere."""
    if variable not in free_in(x):
        return 0
    return _stride_along(x, variable)


@lru_cache(REMEMBERED)
def _stride_along(x: Formula, variable: Formula) -> Index | None:
    stride: Index = 0
    for term, c in terms(x)[0].items():
        if term is variable:
            stride = stride + c
        elif variable in term.free:
            others = [factor for factor in factors(term) if factor is not variable]
            if len(others) != len(factors(term)) - 1 or any(variable in f.free for f in others):
                return None
            stride = stride + _monomial(others) * c
    return stride


def symbols_in(roots: Iterable[Any]) -> list[Formula]:
    return [node for node in walk(roots, lambda node: node.symbolic) if node.op == "symbol"]


def with_sizes(root: Any, sizes: Mapping[Formula, Index]) -> Any:
    """`root` with values, or other sizes, in the place of its symbols."""
    return rewrite(root, dict(sizes), lambda node: node.symbolic) if isinstance(root, Node) else root


_CONSTRUCTORS: dict[str, Any] = {
    "var": var,
    "symbol": symbol,
    "indirect": indirect,
    "floordiv": floordiv,
    "mod": mod,
    "least": least,
    "most": most,
}
