"""The compile stages and one call, in Chrome's Trace Event Format."""

from typing import Any

from firesteel.inspection.program import Program
from firesteel.runtime.variant import Span

_COMPILE, _CALL = 1, 2  # each is a track


def chrome_trace(name: str, program: Program, call: list[Span]) -> dict[str, Any]:
    """Complete events, in microseconds. Those of one track must nest, and a parent goes before its children."""
    stages, pieces = program.stopwatch.spans, {piece.position: piece for piece in program.pieces}
    events = [_name("process_name", _COMPILE, f"firesteel: {name}")]
    events += [_name("thread_name", _COMPILE, "compile"), _name("thread_name", _CALL, "one call")]
    events += [_event(span.phase, "compile", _COMPILE, span, stages[0].begin) for span in stages]
    whole = Span("call", None, call[0].begin, max(span.end for span in call))
    zero = whole.begin - (stages[-1].end - stages[0].begin)  # the call is shown straight after compiling
    for span in sorted([whole, *call], key=lambda span: (span.begin, -span.end)):
        event = _event(span.phase, span.phase, _CALL, span, zero)
        if span.step is not None and (piece := pieces.get(span.step)):
            event["name"] = f"{piece.number}: {piece.origin}"
            event["args"] = {"algorithm": program.algorithm(piece), "operators": piece.operators}
        events.append(event)
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def _name(kind: str, track: int, name: str) -> dict[str, Any]:
    return {"name": kind, "ph": "M", "pid": 1, "tid": track, "args": {"name": name}}


def _event(name: str, category: str, track: int, span: Span, zero: int) -> dict[str, Any]:
    times = {"ts": (span.begin - zero) / 1e3, "dur": (span.end - span.begin) / 1e3}
    return {"name": name, "cat": category, "ph": "X", "pid": 1, "tid": track, **times}
