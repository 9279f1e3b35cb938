"""`firesteel bench`: measure engines side by side."""

import math
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from firesteel.bench.result_file import Row, read_csv, write_csv
from firesteel.bench.standings import is_ours, standings
from firesteel.cli import BadInput, bench_export, bench_generation
from firesteel.cli.bench_tables import print_results, print_standings
from firesteel.cli.files import OUTPUT_FILE, plot_option, write_plot, writing
from firesteel.cli.measuring import check_engines, measuring_options, require_a_model, stoppable
from firesteel.cli.output import json_option, print_json, print_rows

_NOTHING_TO_DRAW = "--plot draws firesteel's engines against their peers, and none of firesteel's is here."


@click.command("bench")
@click.argument("models", nargs=-1, metavar="MODEL...")
@click.option("--engines", metavar="A,B", help="What to measure beside eager.  [default: ours and installed rivals]")
@measuring_options
@click.option("--generate", type=click.IntRange(min=1), metavar="N", help="Time generate() for N new tokens instead.")
@click.option("--train", is_flag=True, help="Time whole training steps instead.")
@click.option("--export", is_flag=True, help="Time exported models from C instead.")
@click.option("--warm", is_flag=True, help="Also time the first call of a second process, on the first one's cache.")
@click.option("--csv", "-o", "path", type=OUTPUT_FILE, help="Write the results to this file.")
@plot_option("each of our engines against its best peer", extra="bench")
@click.option("--from", "sources", type=Path, multiple=True, metavar="CSV", help="Show saved runs; measure nothing.")
@click.option(
    "--survey",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Measure every job, into FOLDER.",
)
@click.option("--runs", "count", type=click.IntRange(0, 1000), default=5, show_default=True, help="Of the survey.")
@click.option("--only", metavar="A,B", help="The survey's sections to measure.  [default: all]")
@click.option("--list", "listing", is_flag=True, help="Name the suite's groups and programs.")
@json_option
def command(
    models: tuple[str, ...],
    engines: str | None,
    export: bool,
    warm: bool,
    path: Path | None,
    plot: Path | None,
    sources: tuple[Path, ...],
    survey: Path | None,
    count: int,
    only: str | None,
    listing: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure engines side by side, each in a process of its own.

    MODEL is named as for `firesteel run`, or is a group from --list. The engines are firesteel_direct
    (firesteel.compile), firesteel (the torch.compile backend), firesteel_dynamic (symbolic sizes),
    firesteel_space_0, _1 and _2 (that search space, from an empty tuning database), inductor_best, onnxruntime,
    openvino, firesteel_int8, onnxruntime_int8, openvino_int8 and any torch.compile backend. With --generate, MODEL is
    a causal language model, and the engines are firesteel_direct, firesteel_int8, firesteel_int4, llama_f32,
    llama_q8_0, llama_q4_0 and any torch.compile backend. With --train, a module is trained with Adam, a function is a
    whole step that returns its loss, and jax is an engine too.

    --survey takes no MODEL. It runs the sections inference, first_call, overhead, int8, generation, training and
    export, and writes tables.md and summary.svg. It continues from the runs in FOLDER, and --runs 0 only renders them.

    \b
    Examples:
      firesteel bench overhead --threads 1 --csv new.csv
      firesteel bench resnet50 my_model.py:build --engines inductor,firesteel_direct --warm
      firesteel bench gpu --device cuda --engines inductor,firesteel_space_0
      firesteel bench HuggingFaceTB/SmolLM2-135M-Instruct --generate 32
      firesteel bench training --train
      firesteel bench resnet50 --export
      firesteel bench --survey results --runs 3
      firesteel bench --from small.csv --from large.csv --plot results.svg
    """
    if listing:
        return _print_suite(as_json)
    if survey:
        from firesteel.cli import bench_survey

        _refuse_all_but(("survey", "count", "only", "threads"), "with --survey")
        return bench_survey.survey(survey, count, only, options["threads"])
    _refuse(("count", "only"), "without --survey")
    if sources:
        runs = _read(sources)
    elif not models:
        raise BadInput("Name a model or a group, as in `firesteel bench overhead`. --list shows the suite.")
    elif export:
        return _export(models, as_json, options)
    elif options["generate"]:
        return _generate(models, engines, warm, as_json, options)
    elif "training" in models and not options["train"]:
        raise BadInput("The group `training` is for timing training steps. Add --train.")
    else:
        chosen = _engines(engines, models, options["device"], options["train"])
        if plot and not any(map(is_ours, chosen)):
            raise BadInput(_NOTHING_TO_DRAW)
        runs = {"": _measure(models, chosen, warm, path, options)}
    rows, margins = [row for run in runs.values() for row in run], standings(runs)
    if plot and not margins:
        raise BadInput(_NOTHING_TO_DRAW)
    if as_json:
        _print_json(rows)
    else:
        for at, run in enumerate(runs.values()):
            click.echo(nl=at > 0)
            print_results(run)
        if margins and not all(is_ours(row["engine"]) for row in rows):  # with eager alone, speed-up suffices
            click.echo()
            print_standings(margins)
    if plot:
        from firesteel.bench.plot import draw_standings

        write_plot(plot, draw_standings(margins))
    if any(row["accuracy"] != "pass" for row in rows):
        sys.exit(1)


def _generate(models: tuple[str, ...], engines: str | None, warm: bool, as_json: bool, options: dict[str, Any]) -> None:
    _refuse(("path", "plot", "shape", "dynamic", "device", "seconds", "train"), "with --generate")
    rows = bench_generation.measure(models, engines, warm, options)
    print_json({"rows": rows}) if as_json else bench_generation.print_results(rows)
    if any(row["accuracy"] != "pass" for row in rows):
        sys.exit(1)


def _export(models: tuple[str, ...], as_json: bool, options: dict[str, Any]) -> None:
    _refuse(("engines", "path", "plot", "dynamic", "device", "generate", "train", "warm"), "with --export")
    rows = _measure(models, bench_export.engines(), False, None, options)
    _print_json(rows) if as_json else bench_export.print_results(rows)
    if any(row["accuracy"] != "pass" for row in rows):
        sys.exit(1)


def _print_json(rows: list[Row]) -> None:
    print_json({"rows": [{key: None if x == math.inf else x for key, x in row.items()} for row in rows]})


def _refuse(names: Collection[str | None], when: str) -> None:
    for parameter in _given():
        if parameter.name in names:
            raise BadInput(f"{'MODEL' if parameter.name == 'models' else parameter.opts[0]} does not apply {when}.")


def _refuse_all_but(names: Collection[str], when: str) -> None:
    _refuse([parameter.name for parameter in _given() if parameter.name not in names], when)


def _given() -> list[click.Parameter]:
    context = click.get_current_context()
    return [
        x for x in context.command.params if context.get_parameter_source(x.name or "") is ParameterSource.COMMANDLINE
    ]


def _print_suite(as_json: bool) -> None:
    from firesteel.bench.suite import GROUPS

    if as_json:
        return print_json(GROUPS)
    members = {group: " ".join(programs) for group, programs in GROUPS.items()}
    print_rows((members | {"all": "every program but those of gpu, training and pretrained"}).items())


def _engines(named: str | None, models: tuple[str, ...], device: str | None, train: bool) -> list[str]:
    from firesteel.bench import engines, training
    from firesteel.bench.suite import expand_groups
    from firesteel.bench.twins import TWINS

    names = (training if train else engines).default_engines(device) if named is None else named.split(",")
    chosen = [name for name in dict.fromkeys(map(str.strip, names)) if name != "eager"]
    if named and "jax" in chosen:
        twinned = [model in TWINS for model in expand_groups(models)]
        if not (train and (all if chosen == ["jax"] else any)(twinned)):
            raise BadInput(f"jax is measured with --train, and only on {', '.join(TWINS)}.")
    check_engines(chosen, device, train)
    if not chosen:
        raise BadInput("Eager is always measured. Name another engine to set beside it.")
    return chosen


def _measure(
    models: tuple[str, ...], engines: list[str], warm: bool, path: Path | None, options: dict[str, Any]
) -> list[Row]:
    from tqdm import tqdm

    from firesteel.bench.results import benchmark
    from firesteel.bench.runner import Settings
    from firesteel.bench.suite import expand_groups

    rows: list[Row] = []
    if path:
        with writing(path), open(path, "a"):
            pass
    with stoppable(), tqdm(expand_groups(models), unit="model", disable=None, leave=False) as bar:
        for model in bar:
            rows += benchmark(model, engines, Settings(**options), warm, bar.set_description_str)
            if path:  # after each model, so that stopping loses only the one under way
                with writing(path):
                    write_csv(path, rows)
    require_a_model(rows)
    return rows


def _read(sources: tuple[Path, ...]) -> dict[str, list[Row]]:
    from firesteel.bench.comparison.sheet import ResultsError

    for parameter in _given():
        if parameter.name not in ("sources", "plot", "as_json"):
            what = "MODEL" if parameter.name == "models" else parameter.opts[0]
            raise BadInput(f"--from measures nothing, so {what} does not apply. Give each file a --from of its own.")
    stems_differ = len({path.stem for path in sources}) == len(sources)
    try:
        return {path.stem if stems_differ else str(path): read_csv(path) for path in sources}
    except ResultsError as error:
        raise BadInput(str(error)) from None
