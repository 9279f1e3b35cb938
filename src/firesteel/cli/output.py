"""How every command prints: a table for people, or JSON for programs."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def print_json(facts: Mapping[str, Any]) -> None:
    """JSON has no infinity, so a figure that is not finite prints as null."""
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in facts.items()}
    click.echo(json.dumps(finite, indent=2))


def print_rows(rows: Iterable[tuple[str, object]]) -> None:
    for name, value in rows:
        click.echo(f"{name:14}{value}")


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.2f} {unit}"
    return f"{seconds * 1e6:.2f} us"
