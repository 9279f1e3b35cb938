"""Where the time of a call goes, and how near each kernel comes to the machine's limits."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from statistics import median
from typing import Any, NamedTuple

from firesteel.inspection.program import Program
from firesteel.inspection.roofline import Probes, Roofline
from firesteel.inspection.work import Work, work_of
from firesteel.ir.plan import Launch
from firesteel.runtime.variant import Span, Variant

_LEAST_ROUNDS = 3
_ROUND_SECONDS = 0.1
_MOST_CALLS_A_ROUND = 200


class Measured(NamedTuple):
    calls: list[list[Span]]
    roofline: Roofline

    def typical_call(self) -> list[Span]:
        return sorted(self.calls, key=seconds_of)[len(self.calls) // 2]


def seconds_of(call: list[Span]) -> float:
    return (max(span.end for span in call) - call[0].begin) / 1e9


def measure(
    program: Program, variant: Variant, args: tuple[Any, ...], kwargs: Mapping[str, Any], seconds: float
) -> Measured:
    probes, calls = Probes(program.traced.target), []
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < _LEAST_ROUNDS or time.perf_counter() < deadline:
        probes.sample()
        variant.timeline(*args, **kwargs)  # the probes have emptied the caches
        end = time.perf_counter() + min(_ROUND_SECONDS, seconds / _LEAST_ROUNDS)
        for _ in range(_MOST_CALLS_A_ROUND):
            calls.append(variant.timeline(*args, **kwargs))
            if time.perf_counter() > end:
                break
        rounds += 1
    return Measured(calls, probes.roofline())


def summarise(program: Program, measured: Measured) -> dict[str, Any]:
    """The figures, as `--json` prints them. Each time is a median over the calls."""
    roofline, total = measured.roofline, median(map(seconds_of, measured.calls))
    steps, phases = _medians(measured.calls)
    works = {x.number: work_of(program.plan, x.step) for x in program.pieces if isinstance(x.step, Launch)}
    weights = _weight_bytes(program, works)
    rows, least = [], 0.0
    for piece in program.pieces:
        seconds = max(steps[piece.position], 1e-9)
        row = {"number": piece.number, "algorithm": program.algorithm(piece), "origin": piece.origin}
        row |= {"operators": piece.operators, "seconds": seconds, "share": seconds / total}
        if work := works.get(piece.number):
            limit, bound = roofline.limit(work, weights)
            least += limit
            row |= {"flops": work.flops, "real_flops": work.real_flops, "bytes": work.bytes}
            row |= {"gflops": work.flops / seconds / 1e9, "gb_per_second": work.bytes / seconds / 1e9}
            row |= {"bound": bound, "roofline_share": limit / seconds}
        rows.append(row)
    flops = sum(work.flops for work in works.values())
    return {
        "calls": len(measured.calls),
        "call_seconds": total,
        "gflops": flops / total / 1e9,
        "roofline_share": least / total,
        "peak_gflops": roofline.flops / 1e9,
        "memory_gb_per_second": roofline.bandwidths[max(roofline.bandwidths)] / 1e9,
        "gb_per_second_by_bytes": {size: speed / 1e9 for size, speed in roofline.bandwidths.items()},
        "stage_seconds": program.stopwatch.seconds,
        "phase_seconds": phases,
        "steps": rows,
    }


def _weight_bytes(program: Program, works: Mapping[int, Work]) -> int:
    """A layer that runs many times has its weights once."""
    layers = {}
    for number, work in works.items():
        step: Any = program.pieces[number].step
        layers[tuple(step.buffers[at] for at in program.plan.kernels[step.kernel][0].weights)] = work.weight_bytes
    return sum(layers.values())


def _medians(calls: list[list[Span]]) -> tuple[dict[int | None, float], dict[str, float]]:
    """The seconds of each step of the plan, and of each kind of phase."""
    steps, phases = defaultdict(list), defaultdict(list)
    for call in calls:
        totals: Counter[str] = Counter()
        for span in call:
            steps[span.step].append((span.end - span.begin) / 1e9)
            totals[span.phase] += span.end - span.begin
        if "kernel" in totals:
            totals["launching"] -= totals["kernel"]
        for phase, nanoseconds in totals.items():
            phases[phase].append(nanoseconds / 1e9)
    return {key: median(x) for key, x in steps.items()}, {key: median(x) for key, x in phases.items()}
