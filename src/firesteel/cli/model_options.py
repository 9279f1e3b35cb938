"""The argument and options with which a command names a model."""

import functools
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import click

from firesteel.cli import BadInput

DEFAULT_MODEL = "timm/resnet50.a1_in1k"

_DTYPES = ("float32", "float64", "bfloat16", "float16")
_POSITIVE = click.IntRange(min=1)


def _parse_shape(ctx: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is not None and not re.fullmatch(r"[1-9][0-9]*([x,][1-9][0-9]*)*", text):
        raise click.BadParameter(f"{text!r} is not positive sizes joined by x, such as 3x224x224.")
    return None if text is None else tuple(map(int, re.split("[x,]", text)))


_MODEL_OPTIONS = (
    click.option("--batch", type=_POSITIVE, metavar="N", help="Batch size.  [default: 1]"),
    click.option("--shape", callback=_parse_shape, metavar="[Cx]HxW", help="Image size.  [default: the model's]"),
    click.option("--length", type=_POSITIVE, metavar="N", help="Tokens of text or samples of audio."),
    click.option("--dtype", type=click.Choice(_DTYPES), help="Convert the weights and inputs."),
    click.option("--threads", type=click.IntRange(1, 1024), metavar="N", help="Threads.  [default: PyTorch's]"),
)


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` the options `batch`, `shape`, `length`, `dtype` and `threads`."""
    return functools.reduce(lambda inner, option: option(inner), reversed(_MODEL_OPTIONS), command)


def takes_model(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` a first argument that loads the `Workload`, so that it can check its own options first."""

    @click.argument("model", default=DEFAULT_MODEL)
    @model_options
    @functools.wraps(command)
    def with_model(model: str, dtype: str | None, threads: int | None, **options: Any) -> None:
        import torch

        from firesteel.bench.models import InputSizes, ModelError, Workload, load_model

        sizes = InputSizes(*(options.pop(name) for name in InputSizes._fields))
        if threads:
            torch.set_num_threads(threads)

        def load(device: str | None = None, **other_sizes: Any) -> Workload:
            with redirect_stdout(sys.stderr):  # what a model prints must not spoil --json
                kind = getattr(torch, dtype) if dtype else None
                return load_model(model, sizes._replace(**other_sizes), kind, device)

        try:
            command(load, **options)
        except ModelError as error:
            raise BadInput(str(error)) from None

    return with_model
