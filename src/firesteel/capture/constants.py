"""Which values eager PyTorch computes once, ahead of the calls."""

from collections.abc import Iterable, Sequence
from math import prod

from firesteel.capture.application import FILLS, Application
from firesteel.ir.graph import Value

_PURE, _WEIGHTS, _VARYING = range(3)  # what a value depends on
_BLOAT, _SMALL = 4, 4096  # a result is too large to keep beyond this many times its operands, and elements
_CHEAP = frozenset(
    f"aten.{name}{ending}"
    for names in (
        "to _to_copy type_as clone contiguous reshape flatten copy fill zero repeat tril triu",
        "add sub rsub mul div neg abs eq ne lt le gt ge where masked_fill clamp minimum maximum",
        "logical_and logical_or logical_not bitwise_and bitwise_or bitwise_not __and__ __or__",
    )
    for name in names.split()
    for ending in ("", "_")
)


def find_precomputed(applications: Sequence[Application], weights: Iterable[Value]) -> list[Application]:
    """The applications that depend on `weights` alone, or on nothing and are not cheap enough to fuse."""
    levels = dict.fromkeys(weights, _WEIGHTS)
    precomputed = []
    for application in applications:
        operator, made = application.operator, application.made()
        level = max([levels.get(x.value, _VARYING) for x in application.operands], default=_PURE)
        if application.symbolic or application.random or not operator.builtin or not made:
            level = _VARYING
        if level != _VARYING and (application.is_call or _is_worth_keeping(application, level)):
            precomputed.append(application)
            level = _WEIGHTS
        for value in made:
            levels[value] = level
    return precomputed


def _is_worth_keeping(application: Application, level: int) -> bool:
    operator = application.operator
    if not application.operands or operator.family in FILLS or (level == _PURE and operator.family in _CHEAP):
        return False
    if not (operator.pointwise or operator.family in _CHEAP):
        return True
    read = sum(_count(x.value) for x in application.operands)
    return sum(map(_count, application.made())) <= _BLOAT * read + _SMALL


def _count(value: Value) -> int:
    return prod(size for size in value.shape if isinstance(size, int))
