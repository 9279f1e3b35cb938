"""A schedule as a tuning database holds it: its algorithm, and by name the fields that differ from their defaults."""

import json
from typing import Any

from firesteel.backends import schedule_named
from firesteel.ir.schedule import Schedule

# Fields that records may hold, though the algorithm always has one value for them.
_IMPLIED = {"transposing": ("vector_axis", "task_axes"), "winograd": ("packed",)}
_MAY_BE_ZERO = {"depth_block": 0, "task_axes": 0, "fewest_points": 0, "winograd": 0, "vector_axis": -1}


def encode(schedule: Schedule) -> str:
    return json.dumps({"algorithm": schedule.algorithm, **schedule.settings()}, sort_keys=True)


def decode(text: str | None) -> Schedule | None:
    """None for a record with an algorithm, a field or a kind of value that this release does not have."""
    try:
        fields: dict[str, Any] = json.loads(text or "")
        kind = schedule_named(fields.pop("algorithm", "loops"))
        for name in _IMPLIED.get(kind.algorithm, ()):
            fields.pop(name, None)
        if fields.pop("paired", False):
            fields["instruction"] = "dpbf16ps"
        schedule, plain = kind(**fields), kind()
    except (ValueError, TypeError, AttributeError, KeyError):
        return None
    for name, x in fields.items():
        if type(x) is not type(getattr(plain, name)) or (type(x) is int and x < _MAY_BE_ZERO.get(name, 1)):
            return None
    return schedule
