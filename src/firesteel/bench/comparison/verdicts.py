"""What happened to one model between two runs."""

import math
from dataclasses import dataclass, field
from enum import StrEnum

from firesteel.bench.comparison.results import Interval, Result

# Compile time and memory are single samples with no interval, and small ones swing by more than any threshold.
LEAST_COMPILE_SECONDS = 0.5
LEAST_MEMORY_GB = 0.01


class Verdict(StrEnum):
    """Members are in the order that a report lists them."""

    NEWLY_FAILING = "newly failing"
    REGRESSION = "regression"
    MISSING = "missing"
    SLOWER_COMPILE = "slower compile"
    SLOWER_MACHINE = "slower machine"
    OTHER_SETTINGS = "other settings"
    NOISE = "noise"
    EAGER_FASTER = "eager faster"
    STILL_FAILING = "still failing"
    NOT_COMPARABLE = "not comparable"
    IMPROVEMENT = "improvement"
    FASTER_MACHINE = "faster machine"
    FIXED = "fixed"
    ADDED = "added"
    STEADY = "steady"


@dataclass(frozen=True)
class Thresholds:
    threshold: float = 0.10
    compile_threshold: float | None = None  # one compile can take twice as long as the next, so it is opt-in
    fail_on_missing: bool = False


@dataclass(frozen=True)
class Ratios:
    """New over old."""

    speedup: float | None = None
    eager_latency: float | None = None
    latency: float | None = None
    compile_time: float | None = None
    memory: float | None = None


@dataclass(frozen=True)
class Change:
    label: str
    old: Result | None
    new: Result | None
    verdict: Verdict
    reason: str = ""
    ratios: Ratios = field(default_factory=Ratios)


def judge(label: str, old: Result | None, new: Result | None, limits: Thresholds) -> Change:
    if new is None:
        return Change(label, old, new, Verdict.MISSING, "only in the old file")
    if old is None:
        return Change(label, old, new, Verdict.ADDED, f"fails: {new.failure}" if new.failure else "")
    if new.failure:
        return Change(label, old, new, Verdict.STILL_FAILING if old.failure else Verdict.NEWLY_FAILING, new.failure)
    if old.failure:
        return Change(label, old, new, Verdict.FIXED, f"was: {old.failure}")

    ratios = Ratios(
        _ratio(new.speedup, old.speedup),
        _ratio(new.eager_latency, old.eager_latency),
        _ratio(new.latency, old.latency),
        _ratio(new.compile_time, old.compile_time),
        _ratio(new.memory, old.memory) or _ratio(old.compression, new.compression),
    )
    if ratios == Ratios() and not (old.accurate and new.accurate):
        return Change(label, old, new, Verdict.NOT_COMPARABLE, "no measure in both files")
    verdict, reason = _speed(old, new, ratios, limits.threshold)
    settings = [key for key in old.differences(new) if key not in ("cpu", "tag")]
    if settings and verdict in (Verdict.SLOWER_MACHINE, Verdict.FASTER_MACHINE):
        verdict, reason = Verdict.OTHER_SETTINGS, f"{reason}; {', '.join(settings)} changed"
    costs = [] if limits.compile_threshold is None else _compile_time(old, new, ratios, limits.compile_threshold)
    if costs := costs + _memory(old, new, ratios, limits.threshold):
        verdict, reason = Verdict.REGRESSION, "; ".join([reason, *costs] if verdict is Verdict.REGRESSION else costs)
    elif verdict is Verdict.STEADY and (slower := _compile_time(old, new, ratios, limits.threshold)):
        verdict, reason = Verdict.SLOWER_COMPILE, f"{slower[0]}, in one sample"
    return Change(label, old, new, verdict, reason, ratios)


def _speed(old: Result, new: Result, ratios: Ratios, threshold: float) -> tuple[Verdict, str]:
    latency, eager = ratios.latency, ratios.eager_latency
    if latency is None:
        if ratios.speedup and _past(1 / ratios.speedup, threshold):
            return Verdict.REGRESSION, f"speedup {percent(ratios.speedup)}"
        if ratios.speedup and _past(ratios.speedup, threshold):
            return Verdict.IMPROVEMENT, f"speedup {percent(ratios.speedup)}"
        return Verdict.STEADY, ""

    moved = f"latency {percent(latency)}" + (f", eager {percent(eager)}" if eager else "")
    if not _past(max(latency, 1 / latency), threshold):
        if eager and _past(latency / eager, threshold) and _past(1 / eager, threshold):
            return Verdict.NOISE if _overlap(old.eager_interval, new.eager_interval) else Verdict.EAGER_FASTER, moved
        return Verdict.STEADY, ""
    if _overlap(old.interval, new.interval):
        return Verdict.NOISE, f"latency {percent(latency)}, but the intervals overlap"

    slower = latency > 1
    # The machine is the cause if eager made at least half of the move, and the rest is small or within the noise.
    if eager and math.log(eager) / math.log(latency) >= 0.5:
        rest = latency / eager if slower else eager / latency
        if not _past(rest, threshold) or _overlap(_speedup_interval(old), _speedup_interval(new)):
            return Verdict.SLOWER_MACHINE if slower else Verdict.FASTER_MACHINE, moved
    return Verdict.REGRESSION if slower else Verdict.IMPROVEMENT, moved


def _compile_time(old: Result, new: Result, ratios: Ratios, threshold: float) -> list[str]:
    if not ratios.compile_time or not _grew(old.compile_time, new.compile_time, LEAST_COMPILE_SECONDS):
        return []
    machine = max(1.0, ratios.eager_latency or 1.0)
    return [f"compile time {percent(ratios.compile_time)}"] if _past(ratios.compile_time / machine, threshold) else []


def _memory(old: Result, new: Result, ratios: Ratios, threshold: float) -> list[str]:
    if not ratios.memory or not _grew(old.memory, new.memory, LEAST_MEMORY_GB):
        return []
    beyond_eager = _ratio(old.compression, new.compression) or ratios.memory
    return [f"memory {percent(ratios.memory)}"] if _past(min(ratios.memory, beyond_eager), threshold) else []


def percent(ratio: float) -> str:
    return f"{ratio - 1:+.1%}".replace("-0.0%", "+0.0%")


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def _past(ratio: float, threshold: float) -> bool:
    return ratio > 1 + threshold + 1e-9  # rounding must not push a change of just the threshold over it


def _grew(old: float | None, new: float | None, least: float) -> bool:
    return old is None or new is None or new - old >= least


def _overlap(a: Interval | None, b: Interval | None) -> bool:
    return a is not None and b is not None and a[0] <= b[1] and b[0] <= a[1]


def _speedup_interval(result: Result) -> Interval | None:
    if result.interval is None or result.eager_interval is None:
        return None
    return result.eager_interval[0] / result.interval[1], result.eager_interval[1] / result.interval[0]
