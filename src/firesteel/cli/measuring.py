"""What the commands that measure share."""

import importlib.util
import math
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from firesteel.bench.result_file import Row
from firesteel.cli import INTERRUPTED, BadInput
from firesteel.cli.model_options import model_options
from firesteel.driver.platforms import refuse


def finite(ctx: click.Context, parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter("it is not a finite number.")
    return value


def seconds_option(default: float, most: float) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    kind = click.FloatRange(0, most)
    return click.option(
        "--seconds", type=kind, callback=finite, default=default, metavar="S", help="Time to spend timing."
    )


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


def check_engines(engines: list[str], device: str | None, train: bool = False) -> None:
    import torch

    from firesteel.bench import engines as inference
    from firesteel.bench import training
    from firesteel.driver.host import obstacle_in_host

    refuse(obstacle_in_host())
    if device != "cuda" and importlib.util.find_spec("psutil") is None:
        raise BadInput('Measuring needs psutil: pip install "firesteel[bench]".')
    if device == "cuda" and not torch.cuda.is_available():
        raise BadInput(f"--device cuda needs an NVIDIA GPU, and torch {torch.__version__} finds none here.")
    for engine in engines:
        if reason := (training if train else inference).why_unavailable(engine, device):
            raise BadInput(reason)


def require_a_model(rows: list[Row]) -> None:
    if all(row["accuracy"].startswith("model_fail_to_load") for row in rows):
        raise BadInput(rows[0]["accuracy"].partition(": ")[2])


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
        sys.exit(INTERRUPTED)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
