"""`firesteel bench --export`: exported models called from C, beside ONNX Runtime's C interface."""

from collections.abc import Sequence

import click

from firesteel.bench.result_file import Row
from firesteel.cli import BadInput
from firesteel.cli.measuring import check_engines
from firesteel.cli.output import duration, print_table


def engines() -> list[str]:
    from firesteel.bench.export import why_unavailable

    check_engines([], None)
    if reason := why_unavailable("firesteel_export"):
        raise BadInput(reason)
    if reason := why_unavailable("onnxruntime_c"):
        click.echo(f"onnxruntime_c is missing: {reason}", err=True)
    return ["firesteel_export", *["onnxruntime_c"] * (not reason), "firesteel_direct"]


def print_results(rows: Sequence[Row]) -> None:
    lines, notes = [], []
    for row in rows:
        cells = [duration(row["abs_latency"] / 1e3)] if row["accuracy"] == "pass" else ["failed"]
        if "first_answer_seconds" in row:
            cells.append(duration(row["first_answer_seconds"]))
            cells += [f"{row[f'{part}_bytes'] / 1e6:.2f} MB" for part in ("process", "library", "weights")]
        lines.append([row["name"], row["engine"], *cells])
        notes += ["{name}, {engine}: {accuracy}".format(**row)] * (row["accuracy"] != "pass")
    print_table(["model", "engine", "latency", "first answer", "peak memory", "library", "weights"], lines, left=(0, 1))
    click.echo("\n".join(["", *notes]), nl=bool(notes))
