"""`--target`, and the machine that a command's model is compiled for."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from firesteel.cli import BadInput
from firesteel.driver.platforms import refuse
from firesteel.errors import UnsupportedError

if TYPE_CHECKING:
    from firesteel.bench.models import Workload
    from firesteel.driver.options import Options
    from firesteel.ir.target import Target

Load = Callable[..., "Workload"]

target_option = click.option(
    "--target", metavar="NAME", help="avx512, avx2, neon or cuda.  [default: the best for the model's device]"
)
quantize_option = click.option(
    "--quantize", type=click.Choice(["int8", "int4"]), help="Store the weights of products and embeddings as integers."
)


def options_for(target: str | None, **given: Any) -> "Options":
    """It fails now, before a model is loaded, if this machine cannot run the target."""
    from firesteel.driver.host import obstacle_in_host
    from firesteel.driver.options import resolve_options

    refuse(obstacle_in_host())
    try:
        options = resolve_options(given | ({"target": target} if target else {}))
    except ValueError as error:
        raise BadInput(str(error)) from None
    machine_for(options)
    return options


def machine_for(options: "Options", workload: "Workload | None" = None) -> "Target":
    import torch

    from firesteel.bench.models import device_of
    from firesteel.capture.result import Untraceable
    from firesteel.driver.host import target_for

    try:
        return target_for(options, device_of(workload) if workload else None)
    except Untraceable as error:
        raise BadInput(f"Cannot compile for the GPU: {error}.") from None
    except UnsupportedError as error:
        absent = options.target == "cuda" and not torch.cuda.is_available()
        raise BadInput("PyTorch finds no GPU here. " * absent + str(error).replace("\n", " ")) from None


def placing(load: Load, options: "Options") -> Load:
    """The target cuda moves the model to the GPU, unless the interpreter is to run it."""
    from firesteel.ir.target import INTERPRETED

    machine = machine_for(options)
    return partial(load, device="cuda") if machine.is_gpu and not machine.has(INTERPRETED) else load


def setting_of(workload: "Workload", options: "Options") -> dict[str, Any]:
    from firesteel.bench.models import describe_inputs

    machine = machine_for(options, workload)
    facts = {"model": workload.name, "inputs": describe_inputs(workload), "target": machine.name}
    if machine.is_gpu:
        return facts | {"gpu": f"{machine.tune} ({machine.cpu})" if machine.tune else "Triton's interpreter"}
    return facts | {"threads": machine.threads}


def setting_rows(facts: dict[str, Any]) -> list[tuple[str, object]]:
    detail = facts.get("gpu") or f"{facts['threads']} thread{'s' * (facts['threads'] > 1)}"
    return [("model", facts["model"]), ("inputs", facts["inputs"]), ("machine", f"{facts['target']}, {detail}")]
