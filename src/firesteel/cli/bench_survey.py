"""`firesteel bench --survey`: every section several times, as Markdown tables and one plot."""

import importlib.util
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from statistics import median

import click
from tqdm import tqdm

from firesteel.bench.standings import times
from firesteel.bench.survey import runs
from firesteel.bench.survey.runs import Run, Setting
from firesteel.bench.survey.sections import SECTIONS, Figure, Section
from firesteel.bench.survey.summary import Summary, plotted_standings, summarize
from firesteel.cli import BadInput
from firesteel.cli.files import write_file, write_plot, writing
from firesteel.cli.measuring import check_engines, stoppable
from firesteel.cli.output import duration

_METHOD = (
    "Each figure is the median of the runs. A ratio sets ours against the best peer's in the same run, and is shown "
    "as the median with its range. Over 1x is a win, and a loss is in bold. Eager PyTorch is also a peer for latency."
)


def survey(folder: Path, count: int, only: str | None, threads: int | None) -> None:
    names = list(dict.fromkeys(map(str.strip, only.split(",")))) if only is not None else list(SECTIONS)
    if unknown := [name for name in names if name not in SECTIONS]:
        raise BadInput(f"There is no section {unknown[0]!r}. Choose from {', '.join(SECTIONS)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise BadInput('The survey\'s plot needs matplotlib: pip install "firesteel[bench]".')
    try:
        if count:
            _measure(folder, count, names, threads)
        found = _render(folder)
    except runs.SurveyError as error:
        raise BadInput(str(error)) from None
    click.echo((folder / "tables.md").read_text(encoding="utf-8"), nl=False)
    if any(row["accuracy"].partition(":")[0] not in ("pass", runs.MISSING) for run in found for row in run.rows):
        sys.exit(1)


def _measure(folder: Path, count: int, names: list[str], threads: int | None) -> None:
    check_engines([], None)
    setting = runs.this_setting(threads)
    runs.common_setting(chain(*runs.read_runs(folder).values()), setting)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    wanted = [(name, runs.path_of(folder, name, number + 1)) for number in range(count) for name in names]
    with stoppable(), tqdm([x for x in wanted if not x[1].exists()], unit="section", disable=None, leave=False) as bar:
        for name, path in bar:
            rows = runs.measure(SECTIONS[name], setting["threads"], bar.set_description_str)
            with writing(path):
                runs.write_run(Run(path, setting, rows))
            bar.write(f"Wrote {path}.", file=sys.stderr)
            _render(folder)  # so that stopping loses only the section under way


def _render(folder: Path) -> list[Run]:
    from firesteel.bench.plot import draw_standings

    if not (found := runs.read_runs(folder)):
        raise BadInput(f"{folder} holds no run of the survey.")
    every = list(chain(*found.values()))
    write_file(folder / "tables.md", _page(found, runs.common_setting(every, {})))
    if standings := plotted_standings(found):
        write_plot(folder / "summary.svg", draw_standings(standings))
    return every


def _page(found: Mapping[str, Sequence[Run]], setting: Setting) -> str:
    versions = ", ".join(f"{key} {value}" for key, value in setting.items() if key not in ("CPU", "threads"))
    parts = [f"{setting['CPU']}, threads: {setting['threads']}. Versions: {versions}.", _METHOD]
    for name, own in found.items():
        section = SECTIONS[name]
        parts += [f"## {section.title}", section.remark, _table(section, own), _notes(own)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _table(section: Section, own: Sequence[Run]) -> str:
    lines = [["figure", "program", "engine", "ours", "best peer", "theirs", "ratio", "runs"]]
    lines.append(["---", "---", "---", "---:", "---", "---:", "---:", "---:"])
    for figure in section.figures:
        entries = [(job, engine) for job in section.jobs for engine in job.engines if engine != figure.leaves_out]
        for at, (job, engine) in enumerate(entries):
            labels = ["" if at else figure.title, job.model.rpartition("/")[2], engine]
            lines.append(labels + _cells(summarize(job, engine, figure, own), figure))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cells(summary: Summary, figure: Figure) -> list[str]:
    if summary.ours is None:
        return ["**no result**", "", "", "", "0"]
    if summary.theirs is None:
        return [_amount(summary.ours, figure.unit), "none", "", "", str(summary.runs)]
    middle, low, high = (f(summary.ratios) for f in (median, min, max))
    ratio = times(middle) + f" ({times(low)[:-1]} to {times(high)[:-1]})" * (summary.runs > 1)
    ours, theirs = (_amount(x, figure.unit) for x in (summary.ours, summary.theirs))
    return [ours, " or ".join(summary.peers), theirs, f"**{ratio}**" if middle < 1 else ratio, str(summary.runs)]


def _amount(value: float, unit: str) -> str:
    return duration(value) if unit == "s" else f"{value:{',.0f' if value >= 100 else '.3g'}} {unit}".rstrip()


def _notes(own: Sequence[Run]) -> str:
    """Each engine that was missing or failed, and whatever firesteel left to PyTorch."""
    notes: Counter[str] = Counter()
    for row in chain(*(run.rows for run in own)):
        remarks = [row["accuracy"]] * (row["accuracy"] != "pass")
        remarks += [f"PyTorch runs {fallback}" for fallback in row.get("fallbacks", ())]
        notes.update({f"{row['name']}, {row['engine']}: {remark.rstrip('.')}": 1 for remark in remarks})
    return "\n".join(f"- {note} (in {count} of {len(own)} runs)" for note, count in notes.items())
