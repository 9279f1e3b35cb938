"""Whether and why a call gets another variant, and which variants that one replaces."""

import re
import sys
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import torch

from firesteel.capture.origin import UNKNOWN, line_of
from firesteel.driver.compilation import Compilation
from firesteel.ir.signature import Guard, Plain, Same

if TYPE_CHECKING:
    from firesteel.runtime.matching import Difference

VARIANT_LIMIT = 16  # for each form of call
OVERALL_LIMIT = 64
_DIFFERENCES_SHOWN = 3

Compared: TypeAlias = list[tuple[Compilation, list["Difference"]]]  # each variant, with how a call differs from it


def needs_replan(compared: Compared) -> bool:
    """Whether a variant would take the call, but for the sizes that its plan was made for."""
    if sum(x.is_replan for x, _ in compared) >= 2 * VARIANT_LIMIT:  # sizes that trace as fixed would never stop
        return False
    return all(x for _, x in compared) and any(_is_out_of_reach(x) for _, x in compared)


def why_another(compared: Compared) -> str:
    nearest, differences = _nearest(compared)
    if differences:
        return "; ".join(f"{x.name} {x.text}{_at(x)}" for x in _telling(differences)[:_DIFFERENCES_SHOWN])
    return nearest.source.other_branch()


def why_no_more(compared: Compared, form: Hashable) -> str:
    """Empty while there is room for another variant, for a call of this `form`."""
    forms = [x.form for x, differences in compared if not x.is_replan and not any(map(_is_replaced, differences))]
    if forms.count(form) < VARIANT_LIMIT and len(forms) < OVERALL_LIMIT:
        return ""
    limit = VARIANT_LIMIT if len(forms) < OVERALL_LIMIT else OVERALL_LIMIT
    _, differences = _nearest(compared)
    cause = f"{differences[0].name} keeps changing{_at(differences[0])}" if differences else why_another(compared)
    return f"it has reached the limit of {limit} variants, as {cause}"


def superseded(compared: Compared, guards: Sequence[Guard]) -> list[Compilation]:
    """The variants that are bound to a replaced object, or to a value that the new variant's `guards` leave open."""
    opened = {x.place for x in guards if type(x.expected) not in (Same, Plain)} - {None}
    return [x for x, found in compared if any(_is_replaced(y) or _is_bound_at(y.guard, opened) for y in found)]


def _nearest(compared: Compared) -> tuple[Compilation, list["Difference"]]:
    return min(reversed(compared), key=lambda x: sum(y.weight for y in x[1]))


def _telling(differences: list["Difference"]) -> list["Difference"]:
    """The arguments' own come first, and one stands for all that differ only in an index, as a model's layers do."""
    kept: dict[Hashable, Difference] = {}
    for x in sorted(differences, key=lambda x: x.guard is not None):
        kept.setdefault((re.sub(r"\[\d+\]", "", x.name), x.text), x)
    return list(kept.values())


def _is_replaced(difference: "Difference") -> bool:
    """Whether a weight or a module was replaced. Unlike a flag, these seldom change back."""
    guard = difference.guard
    held = guard.expected.value if guard and guard.place is not None and type(guard.expected) is Same else None
    return isinstance(held, (torch.Tensor, torch.nn.Module))


def _is_bound_at(guard: Guard | None, places: set[Hashable]) -> bool:
    return guard is not None and guard.place in places and getattr(guard.expected, "value", None) is not None


def _at(difference: "Difference") -> str:
    """Where the value is read, or for an argument where it is passed."""
    line = difference.guard.line if difference.guard else line_of(sys._getframe())
    return f" ({line})" * (line != UNKNOWN)


def _is_out_of_reach(differences: list["Difference"]) -> bool:
    from firesteel.runtime.matching import OUT_OF_REACH

    return len(differences) == 1 and differences[0] is OUT_OF_REACH
