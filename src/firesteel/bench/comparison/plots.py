"""The report's plots, as inline SVG. The page's style sheet colours them, and a mark's title is its tooltip."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape

from firesteel.bench.comparison.text import printable, shorten
from firesteel.bench.comparison.verdicts import Change, Verdict

_TONES = {
    **dict.fromkeys((Verdict.REGRESSION, Verdict.NEWLY_FAILING), "bad"),
    **dict.fromkeys((Verdict.IMPROVEMENT, Verdict.FIXED), "good"),
    **dict.fromkeys((Verdict.STEADY, Verdict.ADDED), "plain"),
}
_ROW, _WIDTH, _GAP, _LETTER = 20, 1120, 28, 7.3


def tone(verdict: Verdict) -> str:
    return _TONES.get(verdict, "unsure")


@dataclass(frozen=True)
class _Axis:
    """Logarithmic, with a ratio of 1 in the middle."""

    start: float
    end: float
    reach: float

    def at(self, ratio: float) -> float:
        share = max(-1.0, min(1.0, math.log(ratio) / self.reach))
        return round(self.start + (self.end - self.start) * (share + 1) / 2, 1)

    def ticks(self) -> list[float]:
        steps = (1.05, 1.1, 1.25, 1.5, 2, 3, 5, 10, 100, 1e3, 1e6)
        far = max((step for step in steps if math.log(step) <= self.reach), default=1)
        near = [step for step in steps if 0.4 <= math.log(step) / self.reach <= 0.6 and step * 1.1 < far]
        kept = [far, *near[:1]] if abs(self.end - self.start) > 300 else [far]
        return sorted({1, *kept, *(1 / step for step in kept)})


def _axis(start: float, end: float, ratios: Iterable[float | None], threshold: float) -> _Axis:
    return _Axis(start, end, 1.1 * max(abs(math.log(ratio)) for ratio in (1.25, 1 + threshold, *ratios) if ratio))


def _line(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
    return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" class="{style}"/>'


def _text(x: float, y: float, text: str, anchor: str = "middle", style: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" class="{style}">{escape(text)}</text>'


def _dot(x: float, y: float, style: str, title: str) -> str:
    return f'<circle cx="{x}" cy="{y}" r="4.5" class="{style}"><title>{escape(printable(title))}</title></circle>'


def _svg(width: int, height: int, label: str, parts: list[str]) -> str:
    return f'<svg viewBox="0 0 {width} {height}" width="{width}" role="img" aria-label="{label}">{"".join(parts)}</svg>'


def ratio_plot(changes: list[Change], threshold: float, compile_threshold: float) -> str:
    """A row for each model, and a panel for each measure that both files have."""
    panels = [
        (title, measure, limit, share)
        for title, measure, limit, share in (
            ("latency", "latency", threshold, 2),
            ("speedup", "speedup", threshold, 1),
            ("compile time", "compile_time", compile_threshold, 1),
            ("memory", "memory", threshold, 1),
        )
        if any(getattr(change.ratios, measure) for change in changes)
    ]
    if not panels:
        return ""
    changes = [change for change in changes if any(getattr(change.ratios, panel[1]) for panel in panels)]
    top, bottom = 40, 40 + _ROW * len(changes)
    middles = range(top + _ROW // 2, bottom, _ROW)
    names = [shorten(printable(change.label), 44) for change in changes]
    left = round(_LETTER * max(map(len, names))) + 12
    unit = (_WIDTH - left + _GAP // 2) // sum(panel[3] for panel in panels)
    parts = [_text(left - 10, y + 4, name, "end", "name") for y, name in zip(middles, names, strict=True)]
    for title, measure, limit, share in panels:
        ratios = [getattr(change.ratios, measure) for change in changes]
        eagers = [change.ratios.eager_latency if measure == "latency" else None for change in changes]
        width = unit * share - _GAP
        axis = _axis(left, left + width, ratios + eagers, limit)
        parts += [_line(left, y, left + width, y, "grid") for y in middles]
        parts.append(f'<rect x="{left}" y="{top}" width="{width}" height="{bottom - top}" class="frame"/>')
        left += unit * share
        low, high = axis.at(1 / (1 + limit)), axis.at(1 + limit)
        parts.append(f'<rect x="{low}" y="{top}" width="{high - low:.1f}" height="{bottom - top}" class="band"/>')
        parts.append(_text(axis.at(1), 14, title, style="heading"))
        for tick in axis.ticks():
            parts.append(_line(axis.at(tick), top, axis.at(tick), bottom, "unity" if tick == 1 else "grid"))
            parts += [_text(axis.at(tick), y, f"{round(tick, 2) or tick:.3g}") for y in (top - 6, bottom + 14)]
        for y, change, ratio, eager in zip(middles, changes, ratios, eagers, strict=True):
            if ratio and eager:
                parts.append(_line(axis.at(eager), y, axis.at(ratio), y, "unity"))
                parts.append(_dot(axis.at(eager), y, "eager", f"{change.label}: eager {eager:.2f}"))
            if ratio:
                parts.append(_dot(axis.at(ratio), y, tone(change.verdict), f"{change.label}: {title} {ratio:.2f}"))
    return _svg(_WIDTH, bottom + 22, "Ratios of each model", parts)


def machine_plot(changes: list[Change], threshold: float) -> str:
    """Compiled against eager latency: a change of machine moves a model along the diagonal."""
    points = [
        (c, c.ratios.eager_latency, c.ratios.latency) for c in changes if c.ratios.eager_latency and c.ratios.latency
    ]
    if not points:
        return ""
    ratios = [ratio for _, eager, latency in points for ratio in (eager, latency)]
    left, right, top, bottom = 60, 420, 10, 370
    across, up = _axis(left, right, ratios, threshold), _axis(bottom, top, ratios, threshold)
    gap = round(across.at(1 + threshold) - across.at(1), 1)
    corners = (left, bottom, left, bottom - gap, right - gap, top, right, top, right, top + gap, left + gap, bottom)
    parts = [f'<polygon points="{" ".join(map(str, corners))}" class="band"/>']
    parts.append(f'<rect x="{left}" y="{top}" width="{right - left}" height="{bottom - top}" class="frame"/>')
    for tick in across.ticks():
        style, label = "unity" if tick == 1 else "grid", f"{round(tick, 2) or tick:.3g}"
        parts += [
            _line(across.at(tick), top, across.at(tick), bottom, style),
            _text(across.at(tick), bottom + 16, label),
        ]
        parts += [_line(left, up.at(tick), right, up.at(tick), style), _text(left - 6, up.at(tick) + 4, label, "end")]
    parts += [
        _text(left + 8, top + 16, "lost to eager", "start"),
        _text(right - 8, bottom - 8, "gained on eager", "end"),
    ]
    parts.append(_text(across.at(1), bottom + 36, "eager latency, new over old", style="heading"))
    parts.append(
        f'<g transform="rotate(-90)">{_text(-up.at(1), 14, "compiled latency, new over old", style="heading")}</g>'
    )
    for change, eager, latency in reversed(points):  # the worst are drawn on top
        title = f"{change.label}: compiled {latency:.2f}, eager {eager:.2f}"
        parts.append(_dot(across.at(eager), up.at(latency), tone(change.verdict), title))
    return _svg(right + 20, bottom + 44, "Compiled against eager latency", parts)
