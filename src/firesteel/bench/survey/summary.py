"""Sums up a section's runs. A ratio is taken within each run, so a machine that drifts between runs cancels out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

from firesteel.bench.result_file import Row
from firesteel.bench.standings import Margin, Standing, best_peer
from firesteel.bench.survey.runs import Run
from firesteel.bench.survey.sections import SECTIONS, Figure, Job


class Summary(NamedTuple):
    """Medians over the runs. `ours` is None if the engine never passed, and `theirs` if no peer passed beside it."""

    ours: float | None
    theirs: float | None
    peers: list[str]  # those that were best in some run, the commonest first
    ratios: list[float]  # a loss is under 1
    runs: int


def summarize(job: Job, engine: str, figure: Figure, runs: Sequence[Run]) -> Summary:
    column, rising = figure.column, figure.unit == "tokens/s"
    alone: list[float] = []
    pairs: list[tuple[float, Row]] = []
    for run in runs:
        passed = {row["engine"]: row for row in run.rows if row["name"] == job.model and row["accuracy"] == "pass"}
        if value := passed.get(engine, {}).get(column):
            alone.append(value)
            peers = [passed[peer] for peer in job.engines[engine] if peer in passed]
            if best := best_peer(passed[engine], peers, column, rising):
                pairs.append((value, best))
    if not pairs:
        return Summary(figure.scale * median(alone) if alone else None, None, [], [], len(alone))
    ours, theirs = [value for value, _ in pairs], [best[column] for _, best in pairs]
    names = [name for name, _ in Counter(best["engine"] for _, best in pairs).most_common()]
    ratios = [a / b if rising else b / a for a, b in zip(ours, theirs, strict=True)]
    return Summary(figure.scale * median(ours), figure.scale * median(theirs), names, ratios, len(pairs))


def plotted_standings(runs: Mapping[str, Sequence[Run]]) -> list[Standing]:
    """The section stands where the engine would, so that it chooses the colour."""
    table = []
    for name, own in runs.items():
        section = SECTIONS[name]
        jobs = {job.model: job for job in section.jobs}
        for label, model, engine in section.plotted:
            speed, start = (summarize(jobs[model], engine, figure, own) for figure in section.figures[:2])
            table.append(Standing(label, name, speed.ours is not None, _margin(speed), _margin(start), None))
    return table


def _margin(summary: Summary) -> Margin | None:
    return Margin(summary.ours, summary.peers[0], median(summary.ratios)) if summary.ours and summary.peers else None
