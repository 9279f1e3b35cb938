"""Rows of results as CSV, in the columns of PyTorch's dynamo benchmarks and then ours."""

import csv
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]

TRAINING = " (training)"  # ends the name in a row of training steps, so that none is compared with a forward pass
COLUMNS = (
    "dev", "name", "batch_size", "speedup", "abs_latency", "compilation_latency", "compression_ratio",
    "eager_peak_mem", "dynamo_peak_mem", "calls_captured", "unique_graphs", "graph_breaks", "unique_graph_breaks",
    "autograd_captures", "autograd_compiles",
    "engine", "eager_latency", "latency_low", "latency_high", "eager_latency_low", "eager_latency_high", "accuracy",
    "error", "warm_latency", "threads", "dtype", "dynamic", "firesteel_version", "torch_version", "cpu",
)  # fmt: skip
_WORDS = ("dev", "name", "engine", "accuracy", "dtype", "firesteel_version", "torch_version", "cpu")
_OF_EAGER = ("eager_latency", "eager_latency_low", "eager_latency_high", "eager_peak_mem")
_OF_ENGINE = ("speedup", "abs_latency", "latency_low", "latency_high", "compilation_latency", "dynamo_peak_mem")


def write_csv(path: Path, rows: Iterable[Row]) -> None:
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS)
        for row in rows:
            writer.writerow(f"{x:.6g}" if isinstance(x, float) else x for x in map(row.get, COLUMNS))


def read_csv(path: Path) -> list[Row]:
    """The rows of one run, as `write_csv` or a spreadsheet saved them. Raises `ResultsError`."""
    from firesteel.bench.comparison.sheet import ResultsError, decimal_mark, number, read_sheet
    from firesteel.bench.comparison.text import printable

    sheet = read_sheet(path, COLUMNS)
    if absent := [column for column in ("engine", "accuracy", *_OF_ENGINE) if column not in sheet.columns]:
        raise ResultsError(f"{path} has no column {absent[0]}. Give a file that `firesteel bench --csv` wrote.")
    numeric = [column for column in COLUMNS if column not in (*_WORDS, "dynamic")]
    cells = ((line.line, line.cells.get(column, "").casefold()) for line in sheet.rows for column in numeric)
    mark = decimal_mark(path, sheet.separator, cells)
    rows: dict[tuple[str, str], Row] = {}
    for line in sheet.rows:
        where = f"{path}, line {line.line}"
        row: Row = {column: printable(line.cells.get(column, "")) for column in _WORDS}
        values = {column: number(line.cells.get(column, "").casefold(), mark) for column in numeric}
        row |= {column: None if value == math.inf else value for column, value in values.items()}
        row["dynamic"] = line.cells.get("dynamic", "").casefold() in ("true", "1")
        timed = row["accuracy"] == "pass"
        needed = "name", "engine", "accuracy", *_OF_ENGINE * timed, *_OF_EAGER * bool(timed or row["eager_latency"])
        if lacking := [column for column in needed if not row[column]]:
            kind = "given" if lacking[0] in _WORDS else "a positive number"
            raise ResultsError(f"{where}: {lacking[0]} is not {kind}.")
        if rows.setdefault((row["name"], row["engine"]), row) != row:
            raise ResultsError(f"{where}: a second result for {row['name']}. Keep each run in a file of its own.")
    if not rows:
        raise ResultsError(f"{path} has a header and no results.")
    return list(rows.values())
