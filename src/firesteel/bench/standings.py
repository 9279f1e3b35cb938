"""How each of firesteel's engines stands against the best peer that was measured beside it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from firesteel.bench.result_file import Row

_SETTINGS: dict[str, Callable[[Row], str]] = {
    "dev": lambda row: row["dev"],
    "batch_size": lambda row: f"batch {row['batch_size']:.0f}",
    "dtype": lambda row: row["dtype"],
    "threads": lambda row: f"{row['threads']:.0f} thread{'s' * (row['threads'] > 1)}",
    "dynamic": lambda row: "dynamic",
}


class Margin(NamedTuple):
    seconds: float
    peer: str
    ratio: float  # the peer's time over ours, so that a loss is under 1


class Standing(NamedTuple):
    """A margin is None where the engine failed, or where no peer has that figure."""

    program: str
    engine: str
    passed: bool
    latency: Margin | None
    first_call: Margin | None
    warm_start: Margin | None


def is_ours(engine: str) -> bool:
    return engine.removeprefix("backend:").startswith("firesteel")


def standings(runs: Mapping[str, Sequence[Row]]) -> list[Standing]:
    """`runs` has each run's rows by its name. Only rows of one run are set against each other."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for run, rows in runs.items():
        for row in rows:
            groups.setdefault((row["name"], run), []).append(row)
    groups = {key: rows for key, rows in groups.items() if any(is_ours(row["engine"]) for row in rows)}
    table = []
    for (name, run), rows in groups.items():
        namesakes = [others for key, others in groups.items() if key[0] == name and others is not rows]
        program = _label(name, run, rows, namesakes)
        peers = [row for row in rows if row["accuracy"] == "pass" and not is_ours(row["engine"])]
        table += [_standing(program, row, peers) for row in rows if is_ours(row["engine"])]
    return table


def best_peer(ours: Row, peers: Sequence[Row], column: str, rising: bool = False) -> Row | None:
    """The one with the least in that column, or with `rising` the most. For latency, eager is one too."""
    eager = {"engine": "eager", "abs_latency": ours.get("eager_latency")}
    rivals = [row for row in (eager, *peers) if row.get(column)]
    return (max if rising else min)(rivals, key=lambda row: row[column], default=None)


def _standing(program: str, ours: Row, peers: list[Row]) -> Standing:
    if ours["accuracy"] != "pass":
        return Standing(program, ours["engine"], False, None, None, None)

    def margin(column: str, rivals: list[Row], unit: float = 1.0) -> Margin | None:
        best = best_peer(ours, rivals, column)
        if best is None or not ours[column]:
            return None
        return Margin(unit * ours[column], best["engine"], best[column] / ours[column])

    compilers = [row for row in peers if "eager" not in row["engine"]]  # backend:eager and aot_eager build no code
    starts = margin("compilation_latency", compilers), margin("warm_latency", compilers)
    return Standing(program, ours["engine"], True, margin("abs_latency", peers, 1e-3), *starts)


def _label(name: str, run: str, rows: list[Row], namesakes: list[list[Row]]) -> str:
    """A program that several runs hold is told apart by its settings, or else by the run's name."""
    own, others = _setting(rows), [_setting(other) for other in namesakes]
    details = [text for key, text in own.items() if any(other.get(key) != text for other in others)]
    details += [run] * (own in others)
    return f"{name} ({', '.join(details)})" if details else name


def _setting(rows: list[Row]) -> dict[str, str]:
    return {key: text(rows[0]) for key, text in _SETTINGS.items() if all(row[key] for row in rows)}


def times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 0}f}x" if ratio >= 0.1 else f"{ratio:.2g}x"
