"""Each anchor rewritten as plain reductions, for when no algorithm tiles it."""

from collections.abc import Callable
from math import inf

from firesteel.ir import scalar
from firesteel.ir.dtypes import F32, F64, FLOATS, HALVES, I64, DType, highest
from firesteel.ir.index import Formula, var
from firesteel.ir.node import substitute
from firesteel.ir.scalar import Scalar


def decomposed(node: Scalar) -> Scalar:
    """One rewriting step towards plain reductions in a type that has arithmetic, or `node` if it is one already."""
    if node.op != "reduce":
        return _PLAIN_FORMS[node.op](*node.args)
    combiner, body = node.args[:2]
    return scalar.reduce(combiner, body.to(F32), *node.bound).to(node.dtype) if node.dtype in HALVES else node


def _plain_attention(score: Scalar, value: Scalar, keys: Formula | int, hidden_row: Scalar, key: Formula) -> Scalar:
    def total(combiner: str, name: str, body: Scalar) -> Scalar:
        other = var(f"{key}{name}", key.extent)
        return scalar.reduce(combiner, substitute(body, {key: other}), other)

    seen = scalar.where(key < keys, score, -inf)
    top = total("max", "top", seen)
    weight = scalar.exp(seen - top)
    return scalar.where(top.eq(-inf), hidden_row, total("add", "mean", weight * value) / total("add", "all", weight))


def _plain_scan(combiner: str, body: Scalar, position: Formula | int, variable: Formula) -> Scalar:
    term = scalar.where(variable <= position, body, scalar.identity(combiner, body.dtype))
    return scalar.reduce(combiner, term, variable)


def _plain_sort(descending: int, key: Scalar, position: Formula | int, variable: Formula) -> Scalar:
    """The element that has exactly `position` others before it."""
    has_rank = rank_of(descending, key, variable).eq(position)
    return scalar.reduce("max", scalar.where(has_rank, scalar.from_index(variable), 0), variable)


def rank_of(descending: int, key: Scalar, variable: Formula) -> Scalar:
    """How many elements a stable sort puts before that at `variable`."""
    other = var(f"{variable}other", variable.extent)
    mine = sort_key(key, descending)
    theirs = substitute(mine, {variable: other})
    return scalar.reduce("add", ((theirs < mine) | (theirs.eq(mine) & (other < variable))).to(I64), other)


def sort_key(key: Scalar, descending: int, dtype: DType = I64) -> Scalar:
    """An integer whose ascending order is the sort order of `key`. `dtype` may be int32 if `key` is no wider."""
    if key.dtype in FLOATS:
        bits = scalar.bitcast(abs(key.to(F64 if dtype == I64 else F32)), dtype)
        key = scalar.where(scalar.isnan(key), highest(dtype), scalar.where(key < 0, -bits, bits))
    return ~key.to(dtype) if descending else key.to(dtype)


_PLAIN_FORMS: dict[str, Callable[..., Scalar]] = {
    "dot": lambda a, b, *variables: scalar.reduce("add", a * b, *variables),
    "attention": _plain_attention,
    "scan": _plain_scan,
    "sort": _plain_sort,
}
