"""Draws standings as bars on a log axis: a win reaches to the right of 1x, and a loss to the left."""

import math
from collections.abc import Sequence
from itertools import groupby

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from firesteel.bench.standings import Margin, Standing, times

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#777777", "#000000")
_LOSS = "#c00000"
_INCHES_A_BAR, _GAP = 0.16, 0.6  # the gap between programs, in bars
_ROOM_FOR_TEXT = 0.5  # of the span that the bars take


def draw_standings(standings: Sequence[Standing]) -> Figure:
    engines = dict.fromkeys(standing.engine for standing in standings)
    colours = {engine: _COLOURS[at % len(_COLOURS)] for at, engine in enumerate(engines)}
    places: list[float] = []
    middles: list[tuple[float, str]] = []
    for program, members in groupby(standings, key=lambda standing: standing.program):
        start, count = len(places) + _GAP * len(middles), len(list(members))
        places += [start + at for at in range(count)]
        middles.append((start + (count - 1) / 2, program))

    figure = Figure(figsize=(10, 1.4 + _INCHES_A_BAR * (places[-1] + 2)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, title, margins in (
        (left, "Speed: the fastest peer's time over ours", [x.latency for x in standings]),
        (right, "First call: the soonest compiler's time over ours", [x.first_call for x in standings]),
    ):
        _frame(axes, title, [margin.ratio for margin in margins if margin])
        for place, standing, margin in zip(places, standings, margins, strict=True):
            _bar(axes, place, margin, standing.passed, colours[standing.engine])
    left.set_yticks(*zip(*middles, strict=True), parse_math=False)
    left.set_ylim(places[-1] + 1, -1)
    keys = [Patch(color=colour, label=engine) for engine, colour in colours.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=min(len(keys), 6), frameon=False)
    return figure


def _frame(axes: Axes, title: str, ratios: list[float]) -> None:
    low, high = min([0.5, *ratios]) / 1.2, max([2.0, *ratios])
    high *= (high / low) ** _ROOM_FOR_TEXT
    steps = (1, 2, 5) if high / low < 300 else (1,)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    ticks = [tick for power in powers for step in steps if low <= (tick := step * 10.0**power) <= high]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_xlim(low, high)
    axes.minorticks_off()
    axes.tick_params(left=False, labelsize=9)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.axvspan(low, 1, color="#fbeaea", linewidth=0, zorder=0)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_title(title, fontsize=10, loc="left")


def _bar(axes: Axes, place: float, margin: Margin | None, passed: bool, colour: str) -> None:
    if margin:
        axes.barh(place, margin.ratio - 1, left=1, height=0.8, color=colour)
        end, lost, text = max(margin.ratio, 1), margin.ratio < 1, f"{times(margin.ratio)} {margin.peer}"
    else:
        end, lost, text = 1, not passed, "no peer" if passed else "failed"
    axes.annotate(
        text, (end, place), (3, 0), textcoords="offset points", va="center", fontsize=8,
        color=_LOSS if lost else "black", parse_math=False,
    )  # fmt: skip
