"""`firesteel bench`: measure engines side by side."""

import importlib.util
import math
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from firesteel.cli import BadInput
from firesteel.cli.model_options import model_options
from firesteel.cli.output import duration, json_option, print_json, print_rows, print_table

_INTERRUPTED = 130


def finite(ctx: click.Context, parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter("it is not a finite number.")
    return value


def measuring_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` an option for each field of `Settings`."""
    positive: dict[str, Any] = {"type": click.FloatRange(0, min_open=True), "callback": finite, "show_default": True}
    for option in (
        click.option("--timeout", default=900.0, metavar="S", help="Longest wait for one step.", **positive),
        click.option("--seconds", default=1.5, metavar="S", help="Time to spend timing each engine.", **positive),
        click.option("--turns", type=click.IntRange(6, 1000), default=15, show_default=True, help="Turns at timing."),
        click.option("--tolerance", metavar="X", help="Largest error that passes.  [default: by dtype]", **positive),
        click.option("--dynamic/--static", help="Compile for symbolic or for fixed sizes.  [default: static]"),
        click.option("--device", type=click.Choice(["cpu", "cuda"]), help="Move the model and its inputs here."),
        model_options,
    ):
        command = option(command)
    return command


def check_engines(engines: list[str], device: str | None) -> None:
    if device != "cuda" and importlib.util.find_spec("psutil") is None:
        raise BadInput('Measuring needs psutil: pip install "firesteel[bench]".')
    import torch

    from firesteel.bench.engines import why_unavailable

    if device == "cuda" and not torch.cuda.is_available():
        raise BadInput(f"--device cuda needs an NVIDIA GPU, and torch {torch.__version__} finds none here.")
    for engine in engines:
        if reason := why_unavailable(engine, device):
            raise BadInput(reason)


@contextmanager
def stoppable() -> Iterator[None]:
    """A request to end unwinds as Ctrl-C does, so that no process or worktree stays behind."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    for number, handler in handlers.items():
        if handler == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        click.echo("\nStopped.", err=True)
        sys.exit(_INTERRUPTED)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@click.command("bench")
@click.argument("models", nargs=-1, metavar="MODEL...")
@click.option("--engines", metavar="A,B", help="What to measure beside eager.  [default: ours and installed rivals]")
@measuring_options
@click.option("--warm", is_flag=True, help="Also time the first call of a second process, on the first one's cache.")
@click.option("--csv", "-o", "path", type=click.Path(dir_okay=False), help="Write the results to this file.")
@click.option("--list", "listing", is_flag=True, help="Name the suite's groups and programs.")
@json_option
def command(
    models: tuple[str, ...],
    engines: str | None,
    warm: bool,
    path: str | None,
    listing: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure engines side by side, each in a process of its own.

    MODEL is named as for `firesteel run`, or is a group from --list. The engines are firesteel_direct
    (firesteel.compile), firesteel (the torch.compile backend), firesteel_space_0, _1 and _2 (that search
    space, from an empty tuning database), inductor_best, onnxruntime, openvino and any torch.compile backend.

    \b
    Examples:
      firesteel bench overhead --threads 1 --csv new.csv
      firesteel bench resnet50 my_model.py:build --engines inductor,firesteel_direct --warm
      firesteel bench gpu --device cuda --engines inductor,firesteel_space_0
    """
    from firesteel.bench.suite import GROUPS, expand_groups

    if listing and as_json:
        return print_json(GROUPS)
    if listing:
        members = {group: " ".join(programs) for group, programs in GROUPS.items()}
        return print_rows((members | {"all": "every program but those of gpu"}).items())
    if not models:
        raise BadInput("Name a model or a group, as in `firesteel bench overhead`. --list shows the suite.")
    from firesteel.bench.engines import default_engines

    named = default_engines(options["device"]) if engines is None else [name.strip() for name in engines.split(",")]
    chosen = [name for name in dict.fromkeys(named) if name != "eager"]
    check_engines(chosen, options["device"])
    if not chosen:
        raise BadInput("Eager is always measured. Name another engine to set beside it.")
    from tqdm import tqdm

    from firesteel.bench.results import benchmark, write_csv
    from firesteel.bench.runner import Settings

    rows: list[dict[str, Any]] = []
    if path:
        with _writing(path), open(path, "a"):
            pass
    with stoppable(), tqdm(expand_groups(models), unit="model", disable=None, leave=False) as bar:
        for model in bar:
            rows += benchmark(model, chosen, Settings(**options), warm, bar.set_description_str)
            if path:  # after each model, so that stopping loses only the one under way
                with _writing(path):
                    write_csv(path, rows)
    if all(row["accuracy"].startswith("model_fail_to_load") for row in rows):
        raise BadInput(rows[0]["accuracy"].partition(": ")[2])
    if as_json:
        print_json({"rows": [row | {"error": None} if row["error"] == math.inf else row for row in rows]})
    else:
        print_results(rows, warm)
    if any(row["accuracy"] != "pass" for row in rows):
        sys.exit(1)


@contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from None


def print_results(rows: list[dict[str, Any]], warm: bool) -> None:
    def latency(*milliseconds: float) -> list[str]:
        middle, low, high = (duration(x / 1e3) for x in milliseconds)
        return [middle, f"{low} - {high}"]

    heads = ["model", "engine", "latency", "95% interval", "speed-up", "peak memory", "error", "first call"]
    heads += ["warm start"] * warm
    lines, notes, seen = [], [], set()
    for row in rows:
        name, engine = row["name"], row["engine"]
        if name not in seen and row["eager_latency"]:
            seen.add(name)
            times = latency(row["eager_latency"], row["eager_latency_low"], row["eager_latency_high"])
            lines.append([name, "eager", *times, "", f"{1e3 * row['eager_peak_mem']:.0f} MB"])
        notes += [f"{name}, {engine}: PyTorch runs {fallback}" for fallback in row["fallbacks"]]
        if row["accuracy"] != "pass":
            lines.append([name, engine, "failed"])
            notes.append(f"{name}, {engine}: {row['accuracy']}")
            continue
        times = latency(row["abs_latency"], row["latency_low"], row["latency_high"])
        figures = f"{row['speedup']:.2f}x", f"{1e3 * row['dynamo_peak_mem']:.0f} MB", f"{row['error']:.1e}"
        starts = [duration(x) for x in (row["compilation_latency"], row["warm_latency"]) if x]
        lines.append([name, engine, *times, *figures, *starts])
    print_table(heads, [line + [""] * (len(heads) - len(line)) for line in lines], left=(0, 1))
    sample = next(row for row in rows if not row["accuracy"].startswith("model_fail_to_load"))
    setting = "{cpu}, threads: {threads}, firesteel {firesteel_version}, torch {torch_version}".format(**sample)
    click.echo("\n".join(["", *notes, setting]))
