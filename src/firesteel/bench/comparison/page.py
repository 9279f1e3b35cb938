"""A comparison as one HTML file, with no script and no request to anywhere."""

from html import escape

from firesteel.bench.comparison.plots import machine_plot, ratio_plot, tone
from firesteel.bench.comparison.results import SETTINGS, VERSIONS, Result
from firesteel.bench.comparison.runs import Comparison
from firesteel.bench.comparison.text import KEY, RATIO_HEADS, cells, headline, printable, shorten, tally
from firesteel.bench.comparison.verdicts import Change, Verdict

_STYLE = """
:root { color-scheme: light dark; --ink: #1f2328; --paper: #fff; --plain: #59636e; --rule: #e1e5ea;
  --bad: #c8222e; --good: #0a62c9; --unsure: #a06800; }
@media (prefers-color-scheme: dark) { :root { --ink: #e6edf3; --paper: #0d1117; --plain: #9aa4af; --rule: #2c333b;
  --bad: #ff7b72; --good: #6cb6ff; --unsure: #e3b341; } }
body { font: 14px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1120px;
  margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.7em; margin-bottom: 0; } h2 { font-size: 1.15em; margin: 1.8em 0 .2em; }
p { margin: .4em 0; overflow-wrap: anywhere; } .key { color: var(--plain); }
.warning { border-left: 4px solid var(--unsure); padding: .2em .8em; }
.wide { overflow-x: auto; } .pair { display: flex; flex-wrap: wrap; gap: 0 3em; } .pair > * { flex: 1 1 440px; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .25em .55em; border-bottom: 1px solid var(--rule); vertical-align: top; }
td { overflow-wrap: anywhere; min-width: 9em; } th, .figure, .verdict { white-space: nowrap; min-width: 0; }
.figure { text-align: right; } .verdict { font-weight: 600; }
.bad { color: var(--bad); } .good { color: var(--good); } .unsure { color: var(--unsure); }
.plain { color: var(--plain); } .verdict.plain { font-weight: 400; }
svg { display: block; } .pair svg { max-width: 100%; } text { font-size: 11px; fill: var(--plain); }
text.name { font: 12px monospace; fill: var(--ink); }
text.heading { font-size: 12px; font-weight: 600; fill: var(--ink); }
circle { fill: currentColor; stroke: var(--paper); } circle.eager { fill: var(--paper); stroke: var(--plain); }
.grid { stroke: var(--rule); } .unity { stroke: var(--plain); } .frame { fill: none; stroke: var(--plain); }
.band { fill: var(--plain); opacity: .13; }
"""
_LEGEND = (
    '<span class="bad">&#9679;</span> regression &ensp; <span class="unsure">&#9679;</span> machine or noise'
    ' &ensp; <span class="good">&#9679;</span> improvement &ensp; <span class="plain">&#9679;</span> steady'
)


def page(comparison: Comparison) -> str:
    changes, limits = comparison.changes, comparison.limits
    machine = _section(
        "The code or the machine?",
        f"A change of machine moves a model along the shaded diagonal.<br>{_LEGEND}",
        machine_plot(changes, limits.threshold),
    )
    ratios = _section(
        "Each model, new over old",
        f"{_LEGEND} &ensp; &#9675; eager. A model's verdict colours its row; the shade is the threshold.",
        ratio_plot(changes, limits.threshold, limits.compile_threshold or limits.threshold),
    )
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<link rel="icon" href="data:,"><title>{headline(comparison)}</title><style>{_STYLE}</style></head><body>',
        f'<h1 class="{"bad" if comparison.regressed else "good"}">{headline(comparison)}</h1>',
        f"<p>{tally(comparison)}</p>",
        *(_roll(changes, verdict) for verdict in (Verdict.NEWLY_FAILING, Verdict.MISSING)),
        *(f'<p class="warning">{_safe(warning)}</p>' for warning in comparison.warnings),
        f'<div class="pair">{machine}{_section("The two runs", "", _runs(comparison))}</div>',
        ratios,
        _section("Figures", KEY, _figures(changes)),
        "</body></html>\n",
    ]
    return "\n".join(parts)


def _safe(text: object) -> str:
    return escape(printable(str(text)))


def _roll(changes: list[Change], verdict: Verdict) -> str:
    """Names the models that no plot can show."""
    names = ", ".join(change.label for change in changes if change.verdict is verdict)
    return names and f'<p><b class="{tone(verdict)}">{verdict.capitalize()}:</b> {_safe(names)}</p>'


def _section(title: str, key: str, content: str) -> str:
    return content and f'<section><h2>{title}</h2><p class="key">{key}</p><div class="wide">{content}</div></section>'


def _runs(comparison: Comparison) -> str:
    olds = [change.old for change in comparison.changes if change.old]
    news = [change.new for change in comparison.changes if change.new]
    rows = [("file", str(comparison.old_path), str(comparison.new_path))]
    rows += [(key, _values(olds, key), _values(news, key)) for key in ("engine", *SETTINGS, *VERSIONS)]
    body = "".join(
        f"<tr><th>{key.replace('_', ' ')}</th><td>{_safe(old or '-')}</td><td>{_safe(new or '-')}</td></tr>"
        for key, old, new in rows
        if old or new
    )
    return f"<table><tr><th></th><th>old</th><th>new</th></tr>{body}</table>"


def _values(results: list[Result], key: str) -> str:
    values = (result.engine if key == "engine" else result.facts.get(key) for result in results)
    return shorten(", ".join(sorted({value for value in values if value}, key=lambda x: (len(x), x))), 160)


def _figures(changes: list[Change]) -> str:
    heads = "".join(f'<th class="figure">{head}</th>' for head in ("old ms", "new ms", *RATIO_HEADS))
    rows = [f"<tr><th>model</th>{heads}<th>verdict</th><th>why</th></tr>"]
    for change in changes:
        label, *ratios, verdict, reason = map(escape, cells(change))
        latencies = [_milliseconds(side.latency) if side and side.latency else "-" for side in (change.old, change.new)]
        figures = "".join(f'<td class="figure">{figure}</td>' for figure in (*latencies, *ratios))
        judged = f'<td class="verdict {tone(change.verdict)}">{verdict}</td>'
        rows.append(f"<tr><td>{label}</td>{figures}{judged}<td>{reason}</td></tr>")
    return f"<table>{''.join(rows)}</table>"


def _milliseconds(value: float) -> str:
    return f"{value:.4g}" if value < 1000 else f"{value:.0f}"
