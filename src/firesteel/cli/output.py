"""How every command prints: a table for people, or JSON for programs."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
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


def print_table(heads: Sequence[str], rows: Iterable[Sequence[object]], left: Sequence[int] = (0,)) -> None:
    """The columns in `left` are aligned to the left, and the others to the right. A row may end early."""
    lines = [[*map(str, row), *[""] * (len(heads) - len(row))] for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (x.ljust(widths[at]) if at in left else x.rjust(widths[at]) for at, x in enumerate(line))
        click.echo("  ".join(cells).rstrip())


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.2f} {unit}"
    return f"{seconds * 1e6:.2f} us"
