"""A comparison as a table's cells, as Markdown and as JSON."""

import re
from dataclasses import asdict, astuple
from typing import Any

from firesteel.bench.comparison.runs import Comparison
from firesteel.bench.comparison.verdicts import Change, Verdict

RATIO_HEADS = ("speedup", "eager", "compiled", "compile time", "memory")
HEADS = ("model", *RATIO_HEADS, "verdict", "why")
KEY = "Ratios are new over old. Above 1 is better for speedup, and worse for latencies, compile time and memory."
_LONGEST_REASON = 120


def printable(text: str) -> str:
    """Spells out the control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shorten(text: str, length: int) -> str:
    """Drops the middle, since names that begin alike differ at the end."""
    return text if len(text) <= length else f"{text[: length // 2 - 1]}...{text[2 - length // 2 :]}"


def cells(change: Change) -> list[str]:
    ratios = ("-" if ratio is None else f"{ratio:.2f}" for ratio in astuple(change.ratios))
    return [printable(change.label), *ratios, change.verdict, shorten(printable(change.reason), _LONGEST_REASON)]


def headline(comparison: Comparison) -> str:
    outcome = "Regression" if comparison.regressed else "No regression"
    return f"{outcome} at a threshold of {comparison.limits.threshold * 100:g}%"


def tally(comparison: Comparison) -> str:
    countable = (Verdict.REGRESSION, Verdict.IMPROVEMENT)
    counts = comparison.counts.items()
    return ", ".join(f"{n} {verdict}{'s' if n > 1 and verdict in countable else ''}" for verdict, n in counts)


def markdown(comparison: Comparison) -> str:
    """Steady rows fold away when there are others, so that a pull request shows what changed."""
    files = f"{_code(printable(str(comparison.old_path)))} to {_code(printable(str(comparison.new_path)))}"
    blocks = [f"### {headline(comparison)}", f"{files}: {tally(comparison)}."]
    blocks += [f"> **Warning:** {_escape(printable(warning))}" for warning in comparison.warnings]
    steady = [change for change in comparison.changes if change.verdict is Verdict.STEADY]
    others = [change for change in comparison.changes if change.verdict is not Verdict.STEADY]
    blocks.append(_table(others or steady))
    if others and steady:
        blocks += [f"<details><summary>{len(steady)} steady</summary>", _table(steady), "</details>"]
    return "\n\n".join([*blocks, KEY])


def _table(changes: list[Change]) -> str:
    rows = [list(HEADS), ["---", *["---:"] * len(RATIO_HEADS), "---", "---"]]
    for change in changes:
        label, *ratios, verdict, reason = cells(change)
        if change.verdict in (Verdict.REGRESSION, Verdict.NEWLY_FAILING):
            verdict = f"**{verdict}**"
        rows.append([cell.replace("|", r"\|") for cell in (_code(label), *ratios, verdict, _code(reason))])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _code(text: str) -> str:
    """`text` as a code span, the only escaping that also stops auto-linking of addresses, @names and #numbers."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return text and f"{fence}{padding}{text}{padding}{fence}"


def _escape(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&~$|]", r"\\\g<0>", text)


def facts(comparison: Comparison) -> dict[str, Any]:
    return {
        "status": "regression" if comparison.regressed else "steady",
        "old": str(comparison.old_path),
        "new": str(comparison.new_path),
        **asdict(comparison.limits),
        "counts": dict(comparison.counts),
        "warnings": comparison.warnings,
        "models": [asdict(change) for change in comparison.changes],
    }
