"""Compares two whole runs: pairs their rows and gives the overall verdict."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from firesteel.bench.comparison.results import SETTINGS, Result, read_results
from firesteel.bench.comparison.sheet import ResultsError
from firesteel.bench.comparison.verdicts import Change, Thresholds, Verdict, judge

_NO_EVIDENCE = (Verdict.MISSING, Verdict.ADDED, Verdict.STILL_FAILING, Verdict.NOT_COMPARABLE)


@dataclass(frozen=True)
class Comparison:
    old_path: Path
    new_path: Path
    limits: Thresholds
    changes: list[Change]
    warnings: list[str]

    @property
    def counts(self) -> Counter[Verdict]:
        return Counter(change.verdict for change in self.changes)

    @property
    def regressed(self) -> bool:
        counts = self.counts
        missing = self.limits.fail_on_missing and counts[Verdict.MISSING]
        return bool(counts[Verdict.REGRESSION] or counts[Verdict.NEWLY_FAILING] or missing)


def compare(old_path: Path, new_path: Path, limits: Thresholds, engine: str | None = None) -> Comparison:
    old, new = read_results(old_path), read_results(new_path)
    if engine is not None:
        old, new = _only(old_path, old, engine.casefold()), _only(new_path, new, engine.casefold())
    elif _engines(old) and not _engines(new):
        old, new = _only_engine(old_path, old, new_path, new)
    elif _engines(new) and not _engines(old):
        new, old = _only_engine(new_path, new, old_path, old)

    changes = [judge(label, before, after, limits) for label, before, after in _pairs(old, new)]
    if not any(change.old and change.new for change in changes):
        raise ResultsError(
            f"{old_path} and {new_path} have no model in common, under one engine and with the same settings: "
            f"the first has {_some(old)}, and the second {_some(new)}."
        )
    if all(change.verdict in _NO_EVIDENCE for change in changes):
        failing = not any(change.verdict is Verdict.NOT_COMPARABLE for change in changes)
        cause = "every model that they share fails in both" if failing else "they have no measure in common"
        raise ResultsError(f"{old_path} and {new_path} cannot be compared: {cause}.")
    order = list(Verdict)
    changes.sort(key=lambda change: order.index(change.verdict))
    return Comparison(old_path, new_path, limits, changes, list(_warnings(changes)))


def _engines(results: list[Result]) -> list[str]:
    return list(dict.fromkeys(result.engine for result in results if result.engine))


def _only(path: Path, results: list[Result], engine: str) -> list[Result]:
    """The results of `engine`. A file that names no engine is assumed to hold that engine's."""
    engines = _engines(results)
    if not engines:
        return [replace(result, engine=engine) for result in results]
    if engine not in engines:
        raise ResultsError(f"{path} has no engine {engine}; it has {', '.join(engines)}.")
    return [result for result in results if result.engine == engine]


def _only_engine(
    path: Path, results: list[Result], other_path: Path, others: list[Result]
) -> tuple[list[Result], list[Result]]:
    engines = _engines(results)
    if len(engines) > 1:
        raise ResultsError(f"{other_path} names no engine, and {path} has {', '.join(engines)}. Choose with --engine.")
    return _only(path, results, engines[0]), _only(other_path, others, engines[0])


def _pairs(old: list[Result], new: list[Result]) -> Iterator[tuple[str, Result | None, Result | None]]:
    """Rows pair by model and engine, and also by any setting that tells one file's rows of that model apart."""
    groups: dict[tuple[str, str], tuple[list[Result], list[Result]]] = {}
    for side, results in enumerate((old, new)):
        for result in results:
            groups.setdefault((result.name, result.engine), ([], []))[side].append(result)
    several_engines = len(_engines(old + new)) > 1
    for befores, afters in groups.values():
        varied = {key for rows in (befores, afters) for a in rows for b in rows for key in a.differences(b)}
        for before in befores:
            matches = [after for after in afters if varied.isdisjoint(before.differences(after))]
            label = _label(before, varied, several_engines)
            if len(matches) > 1:
                raise ResultsError(_unclear(before, matches[0].differences(matches[1])[0], "old"))
            rivals = [other for other in befores if matches and varied.isdisjoint(other.differences(matches[0]))]
            if len(rivals) > 1 and not matches[0].failure:
                raise ResultsError(_unclear(before, rivals[0].differences(rivals[1])[0], "new"))
            yield label, before, matches[0] if matches else None
        for after in afters:
            if not any(varied.isdisjoint(before.differences(after)) for before in befores):
                yield _label(after, varied, several_engines), None, after


def _unclear(result: Result, setting: str, side: str) -> str:
    return f"One file has {result.name} for each {setting}, and the {side} file does not say which it is. Keep one row."


def _label(result: Result, varied: set[str], with_engine: bool) -> str:
    details = [result.engine] if with_engine and result.engine else []
    details += [f"{key} {result.facts[key]}" for key in SETTINGS if key in varied and key in result.facts]
    return f"{result.name} ({', '.join(details)})" if details else result.name


def _some(results: list[Result]) -> str:
    labels = list(dict.fromkeys(_label(result, set(), with_engine=True) for result in results))
    return ", ".join(labels[:3]) + (f" and {len(labels) - 3} more" if len(labels) > 3 else "")


def _warnings(changes: list[Change]) -> Iterator[str]:
    pairs = [(change.old, change.new) for change in changes if change.old and change.new]
    for key in SETTINGS:
        moves = [f"{a.facts[key]} before, {b.facts[key]} now" for a, b in pairs if key in a.differences(b)]
        if moves and key != "tag":
            example = moves[0] if len(set(moves)) == 1 else f"such as {moves[0]}"
            yield f"The column {key} differs in {len(moves)} of {len(pairs)} rows ({example})."
    slower = [change for change in changes if change.verdict is Verdict.REGRESSION]
    if any((change.ratios.latency or change.ratios.speedup) and not change.ratios.eager_latency for change in slower):
        yield "Eager's latency is not in both files, so a change in the machine or in eager can pass for a regression."
    if any(not (a and a.interval and b and b.interval) for a, b in ((change.old, change.new) for change in slower)):
        yield "Confidence intervals are not in both files, so only the threshold tells a regression from noise."
