"""`firesteel tune`: search for faster schedules of a model's kernels, and keep them for later compiles."""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from firesteel.cli import INTERRUPTED, BadInput, targets
from firesteel.cli.database import database_option
from firesteel.cli.files import plot_option, write_plot
from firesteel.cli.model_options import takes_model
from firesteel.cli.output import duration, json_option, print_json, print_rows, print_table
from firesteel.errors import UnsupportedError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from firesteel.bench.models import Workload
    from firesteel.ir.schedule import Schedule
    from firesteel.ir.target import Target
    from firesteel.tune.session import Progress, TuningResult

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}


def _parse_budget(ctx: click.Context, parameter: click.Parameter, text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smh]?)", text)
    if not match or not float(match[1]):
        raise click.BadParameter(f"{text!r} is not a positive time, such as 90s, 2m or 1.5h.")
    return float(match[1]) * _UNITS[match[2]]


@click.command("tune")
@takes_model
@click.option("--budget", default="2m", callback=_parse_budget, metavar="TIME", help="Such as 90s.  [default: 2m]")
@click.option(
    "--search-space",
    type=click.IntRange(1, 2),
    default=2,
    metavar="1|2",
    help="1: tens of trials a kernel. 2: a guided search.  [default: 2]",
)
@database_option
@plot_option("latency against trials", extra="tune")
@targets.target_option
@targets.quantize_option
@click.option("--cluster", metavar="ADDRESS", help="Build and measure on this Dask scheduler's workers.")
@click.option("--cpu", metavar="TEXT", help="Tune for the workers whose CPU's description contains this.")
@json_option
def command(
    load: Callable[[], "Workload"],
    budget: float,
    search_space: int,
    path: str | None,
    plot: Path | None,
    target: str | None,
    quantize: str | None,
    cluster: str | None,
    cpu: str | None,
    as_json: bool,
) -> None:
    """Search for faster schedules, and keep them for later compiles.

    MODEL is named as for `firesteel run`. Ctrl-C loses nothing, and the same command resumes.

    \b
    Examples:
      firesteel tune timm/resnet50.a1_in1k --budget 2m --plot tuning.png
      firesteel tune my_model.py:build --cluster tcp://10.0.0.1:8786
    """
    if cpu is not None and (cluster is None or target):
        raise BadInput("--cpu chooses among a cluster's workers: it needs --cluster, and excludes --target.")
    if quantize and cluster is not None:
        raise BadInput(
            "A cluster tunes float kernels only. To tune with --quantize on this machine, leave --cluster out."
        )
    from firesteel.bench.models import describe_inputs
    from firesteel.tune.database import Database, cpu_model

    options = targets.options_for(target, quantize=quantize)
    machine, database = targets.machine_for(options), Database(path)
    database.check()
    with ExitStack() as stack:
        executor = None
        try:
            if cluster is not None:
                _require_cpu(machine)
                from firesteel.tune.cluster import ClusterExecutor

                executor = stack.enter_context(closing(ClusterExecutor(cluster)))
                logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # our error says it in one line
                if not target:
                    threads = click.get_current_context().params["threads"]
                    machine = replace(executor.target(machine, cpu, threads), winograd=machine.winograd)
            workload = targets.placing(load, options)()
            if (local := targets.machine_for(options, workload)).is_gpu:
                machine = local
            if cluster is not None:
                _require_cpu(machine)
            database.check(writable=True)
            settings = {"search_space": search_space, "database": database, "executor": executor, "quantize": quantize}
            with _progress_bar(budget) as progress, redirect_stdout(sys.stderr):
                result = _tune(workload, machine, budget_seconds=budget, progress=progress, **settings)
        except KeyboardInterrupt:
            click.echo(f"\nStopped. What was measured is in {database.path}; the same command resumes.", err=True)
            sys.exit(INTERRUPTED)
    facts: dict[str, Any] = {"model": workload.name, "inputs": describe_inputs(workload), "cpu": cpu_model(machine)}
    facts |= {"threads": machine.threads, "database": database.path}
    if as_json:
        kernels = [
            row._asdict()
            | {"default_schedule": _fields(row.default_schedule), "best_schedule": _fields(row.best_schedule)}
            for row in result.kernels
        ]
        print_json(facts | result._asdict() | {"kernels": kernels})
    else:
        _print_result(facts, result, "multiprocessor" if machine.is_gpu else "thread")
    if plot:
        write_plot(plot, _draw(result, workload.name))


def _require_cpu(machine: "Target") -> None:
    if machine.is_gpu:
        raise BadInput("A cluster tunes for CPUs only. To tune for this machine's GPU, leave --cluster out.")


def _tune(workload: "Workload", target: "Target", **settings: Any) -> "TuningResult":
    from firesteel.bench.models import check_in_eager
    from firesteel.capture.result import Untraceable
    from firesteel.tune.session import tune_program

    check_in_eager(workload)
    try:
        return tune_program(workload.model, workload.args, workload.kwargs, target=target, **settings)
    except Untraceable as error:
        raise UnsupportedError(f"{workload.name} has no kernels, since it runs in PyTorch: {error}") from None


@contextmanager
def _progress_bar(budget: float) -> Iterator[Callable[["Progress"], None]]:
    """Shown only on a terminal."""
    from tqdm import tqdm

    layout = "{desc} {bar} {n:.0f} of {total:.0f} s{postfix}"
    with tqdm(total=budget, desc="tracing", bar_format=layout, disable=None, leave=False, miniters=0) as bar:

        def show(now: "Progress") -> None:
            bar.set_description_str(now.stage, refresh=False)
            latency = f"{duration(now.default_seconds)} -> {duration(now.best_seconds)}"
            bar.set_postfix_str(f"{now.trials} trials, {latency}", refresh=False)
            bar.update(min(now.elapsed_seconds, budget) - bar.n)

        yield show


def _print_result(facts: dict[str, Any], result: "TuningResult", unit: str) -> None:
    rows = []
    for row in result.kernels:
        before, after = row.default_seconds, row.best_seconds
        times = (duration(before), duration(after), f"{before / after:.2f}x") if before and after else ("-",) * 3
        changes = _changes(row.default_schedule, row.best_schedule)
        rows.append((re.sub(r", in [^)]*", "", row.origin) or "-", row.uses, row.trials, *times, changes))
    print_table(("kernel", "uses", "trials", "before", "after", "speed-up", "changes"), rows, left=(0, 6))
    before = sum(row.uses * row.default_seconds for row in result.kernels)
    after = sum(row.uses * row.best_seconds for row in result.kernels)
    totals = [("all kernels", (before, after)), ("whole call", result.model_seconds)]
    failures = "".join(f", {count} {status}" for status, count in result.failures.items())
    click.echo()
    print_rows(
        [
            ("model", facts["model"]),
            ("inputs", facts["inputs"]),
            ("machine", f"{facts['cpu']}, {facts['threads']} {unit}{'s' * (facts['threads'] > 1)}"),
            ("trials", f"{result.trials} in {duration(result.seconds)}{failures}"),
            *((name, f"{duration(x[0])} -> {duration(x[1])} ({x[0] / x[1]:.2f}x)") for name, x in totals if x and x[1]),
            ("verdict", result.note),
            ("database", facts["database"]),
        ]
    )


def _fields(schedule: "Schedule") -> dict[str, Any]:
    return {"algorithm": schedule.algorithm, **asdict(schedule)}


def _changes(default: "Schedule", best: "Schedule") -> str:
    before = _fields(default)
    return " ".join(f"{name}={value}" for name, value in _fields(best).items() if value != before.get(name))


def _draw(result: "TuningResult", title: str) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    trials, seconds = zip(*result.history, strict=True) if result.history else ((), ())
    axes.step(trials, [1e3 * x for x in seconds], where="post", label="best so far, as measured in the search")
    default = sum(row.uses * row.default_seconds for row in result.kernels)
    confirmed = sum(row.uses * row.best_seconds for row in result.kernels)
    axes.axhline(1e3 * default, color="gray", linestyle=":", label="default")
    axes.axhline(1e3 * confirmed, color="green", linestyle="--", label="confirmed")
    axes.set(xlabel="trials", ylabel="latency of all kernels (ms)")
    axes.set_title(title, parse_math=False)
    axes.legend()
    return figure
