"""What the columns of a result file mean, in ours and in those of PyTorch's dynamo benchmarks."""

import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from firesteel.bench.comparison.sheet import ResultsError, Row, decimal_mark, number, read_sheet

SETTINGS = ("dev", "batch_size", "threads", "dtype", "dynamic", "cpu", "tag")
VERSIONS = ("firesteel_version", "torch_version")
# Each column of figures, with what may follow its number. PyTorch once wrote speedups as "1.234x p=0.00".
_FIGURES = {
    "speedup": r"[x\u00d7]( p=.*)?",
    "compression_ratio": r"[x\u00d7]",
    "compilation_latency": "s",
    **dict.fromkeys(("eager_peak_mem", "dynamo_peak_mem"), "gb"),
    **dict.fromkeys(("abs_latency", "latency_low", "latency_high"), "ms"),
    **dict.fromkeys(("eager_latency", "eager_latency_low", "eager_latency_high"), "ms"),
}
_MEASURES = ("speedup", "abs_latency", "compilation_latency", "dynamo_peak_mem", "compression_ratio")
_BLANK = frozenset(("", "-", "\u2013", "\u2014", "n/a", "#n/a", "na", "nan", "none", "null"))
_STATUS = re.compile(r"fail|error|oom|time_?out|crash|exception|incorrect|differ|skip")
_SPELLINGS = {"true": "yes", "1": "yes", "dynamic": "yes", "false": "no", "0": "no", "static": "no"}

Interval = tuple[float, float]


@dataclass(frozen=True)
class Result:
    """One model under one engine. What the file does not give is None, or absent from `facts`."""

    name: str
    engine: str
    facts: dict[str, str]
    line: int = field(compare=False)
    failure: str | None = None
    accurate: bool = False
    speedup: float | None = None
    latency: float | None = None
    eager_latency: float | None = None
    interval: Interval | None = None
    eager_interval: Interval | None = None
    compile_time: float | None = None
    memory: float | None = None
    compression: float | None = None

    def differences(self, other: "Result") -> list[str]:
        """The settings that both rows give, with other values."""
        shared = (key for key in SETTINGS if key in self.facts and key in other.facts)
        return [key for key in shared if self.facts[key].casefold() != other.facts[key].casefold()]


def read_results(path: Path) -> list[Result]:
    sheet = read_sheet(path, ("name", "engine", "accuracy", *SETTINGS, *VERSIONS, *_FIGURES))
    if sheet.columns.isdisjoint((*_MEASURES, "accuracy")):
        raise ResultsError(f"{path} has none of the columns {', '.join(_MEASURES)} and accuracy.")
    figures = ((row.line, _bare(row, column)) for row in sheet.rows for column in _FIGURES)
    mark = decimal_mark(path, sheet.separator, figures)
    groups: dict[tuple[str, str], list[Result]] = {}
    for row in sheet.rows:
        if not row.cells.get("name"):
            if any(_bare(row, column) not in _BLANK for column in (*_MEASURES, "accuracy")):
                raise ResultsError(f"{path}, line {row.line}: a row of results has no name.")
            continue  # a note under the table
        result = _result(path, row, mark)
        group = groups.setdefault((result.name, result.engine), [])
        if result in group:
            continue
        if twin := next((other for other in group if not other.differences(result)), None):
            raise ResultsError(
                f"{path}, lines {twin.line} and {row.line}: two different results for {result.name}. "
                "A run may have been appended to an older file; keep one of the rows."
            )
        group.append(result)
    if not groups:
        raise ResultsError(f"{path} has a header and no results.")
    return sorted((result for group in groups.values() for result in group), key=lambda result: result.line)


def _bare(row: Row, column: str) -> str:
    text = row.cells.get(column, "").casefold()
    return re.sub(rf"(?<=\d) ?(?:{_FIGURES[column]})$", "", text) if column in _FIGURES else text


def _result(path: Path, row: Row, mark: str) -> Result:
    values: dict[str, float] = {}
    statuses = []
    for column in _FIGURES:
        text = _bare(row, column)
        value = number(text, mark)
        if value is not None and math.isfinite(value):
            values[column] = value
        elif _STATUS.search(text):
            statuses.append(row.cells[column])
        elif text not in _BLANK and not (text == "inf" and column == "compression_ratio"):
            problem = "is negative" if text[0] == "-" and number(text[1:], mark) else "is not a number"
            raise ResultsError(f"{path}, line {row.line}: {column} {row.cells[column]!r} {problem}.")

    named = Result(row.cells["name"], _bare(row, "engine"), _facts(row, mark), row.line)
    if failure := _failure(row, values, statuses):
        return replace(named, failure=failure)

    given = {column: value for column, value in values.items() if value}  # PyTorch pads short rows with zeros
    speedup, latency, eager = given.get("speedup"), given.get("abs_latency"), given.get("eager_latency")
    if latency and eager:
        speedup = speedup or eager / latency
    elif speedup and latency:
        eager = speedup * latency
    elif speedup and eager:
        latency = eager / speedup
    memory, eager_memory = given.get("dynamo_peak_mem"), given.get("eager_peak_mem")
    return replace(
        named,
        accurate=_bare(row, "accuracy").startswith("pass"),
        speedup=speedup,
        latency=latency,
        eager_latency=eager,
        interval=_interval(given, "latency"),
        eager_interval=_interval(given, "eager_latency"),
        compile_time=given.get("compilation_latency"),
        memory=memory,
        compression=eager_memory / memory if memory and eager_memory else given.get("compression_ratio"),
    )


def _failure(row: Row, values: dict[str, float], statuses: list[str]) -> str | None:
    accuracy = _bare(row, "accuracy")
    if accuracy not in _BLANK and not accuracy.startswith("pass"):
        return row.cells["accuracy"]
    if statuses:
        return statuses[0]
    timings = [column for column in ("speedup", "abs_latency") if column in values]
    if timings and not any(values[column] for column in timings) and accuracy != "pass_due_to_skip":
        return f"{timings[0]} is 0"
    if accuracy in _BLANK and not any(values.get(column) for column in _MEASURES):
        return "no result"
    return None


def _interval(given: dict[str, float], of: str) -> Interval | None:
    low, high = given.get(f"{of}_low"), given.get(f"{of}_high")
    return (min(low, high), max(low, high)) if low and high else None


def _facts(row: Row, mark: str) -> dict[str, str]:
    facts = {}
    for column in (*SETTINGS, *VERSIONS):
        text = _bare(row, column)
        value = number(text, mark)
        if column == "dynamic" and text not in _BLANK:
            facts[column] = _SPELLINGS.get(text, text)
        elif text not in _BLANK and value != 0:  # a failed model's batch size is 0
            counted = value is not None and column in ("batch_size", "threads")
            facts[column] = f"{value:.15g}" if counted else row.cells[column].removeprefix("torch.")
    return facts
