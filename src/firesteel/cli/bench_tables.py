"""The tables that `firesteel bench` prints."""

from collections.abc import Sequence

import click

from firesteel.bench.result_file import TRAINING, Row
from firesteel.bench.standings import Margin, Standing, times
from firesteel.cli.output import duration, print_table


def print_results(rows: Sequence[Row]) -> None:
    """What one run measured."""

    def latency(*milliseconds: float) -> list[str]:
        middle, low, high = (duration(x / 1e3) for x in milliseconds)
        return [middle, f"{low} - {high}"]

    training = all(row["name"].endswith(TRAINING) for row in rows)
    drifts = any("drift" in row for row in rows)  # a result file does not hold them
    heads = ["model", "engine", "step" if training else "latency", "95% interval", "speed-up", "peak memory", "error"]
    heads += ["drift"] * drifts + ["first 3 steps" if training else "first call"]
    heads += ["warm start"] * any(row["warm_latency"] for row in rows)
    lines, notes, seen = [], [], set()
    for row in rows:
        name, engine = row["name"], row["engine"]
        if name not in seen and row["eager_latency"]:
            seen.add(name)
            span = latency(row["eager_latency"], row["eager_latency_low"], row["eager_latency_high"])
            lines.append([name, "eager", *span, "", f"{1e3 * row['eager_peak_mem']:.0f} MB"])
        notes += [f"{name}, {engine}: PyTorch runs {fallback}" for fallback in row.get("fallbacks", ())]
        if row["accuracy"] != "pass":
            lines.append([name, engine, "failed"])
            notes.append(f"{name}, {engine}: {row['accuracy']}")
            continue
        span = latency(row["abs_latency"], row["latency_low"], row["latency_high"])
        errors = ["" if row[key] is None else f"{row[key]:.1e}" for key in ("error", *["drift"] * drifts)]
        starts = [duration(x) for x in (row["compilation_latency"], row["warm_latency"]) if x]
        memory = f"{1e3 * row['dynamo_peak_mem']:.0f} MB"
        lines.append([name, engine, *span, f"{row['speedup']:.2f}x", memory, *errors, *starts])
    print_table(heads, lines, left=(0, 1))
    if sample := next((row for row in rows if row["threads"] and row["eager_latency"]), None):
        notes += ["{cpu}, threads: {threads:g}, firesteel {firesteel_version}, torch {torch_version}".format(**sample)]
    click.echo("\n".join(["", *notes]))


def print_standings(standings: Sequence[Standing]) -> None:
    measured = [name for name in ("first_call", "warm_start") if any(getattr(x, name) for x in standings)]
    figures = ["latency", *measured]
    heads = ["model", "engine", *(head for name in figures for head in (name.replace("_", " "), "ratio", "best peer"))]
    lines = []
    for standing in standings:
        cells = [cell for name in figures for cell in _cells(getattr(standing, name))]
        lines.append([standing.program, standing.engine, *(cells if standing.passed else ["failed"])])
    print_table(heads, lines, left=(0, 1, 4, 7, 10))
    click.echo("\nA ratio is the peer's time over ours in the same run. Under 1x is a loss.")


def _cells(margin: Margin | None) -> list[str]:
    return [duration(margin.seconds), times(margin.ratio), margin.peer] if margin else ["-", "-", "-"]
