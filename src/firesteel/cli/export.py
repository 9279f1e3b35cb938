"""`firesteel export`: write a model as a shared library that needs no PyTorch."""

import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path

import click

from firesteel.cli import BadInput, targets
from firesteel.cli.files import writing
from firesteel.cli.model_options import takes_model
from firesteel.cli.output import json_option, print_json, print_rows
from firesteel.driver.platforms import refuse
from firesteel.errors import FiresteelError


@click.command("export")
@takes_model
@click.option("--output", "-o", "folder", type=click.Path(file_okay=False, path_type=Path), default="exported",
              help="The folder to write.  [default: exported]")  # fmt: skip
@click.option("--name", default="model", help="Names the files and begins the C functions.  [default: model]")
@click.option("--targets", "named", metavar="A,B", help="avx512, avx2 or neon, with any +feature.  [default: this CPU]")
@click.option("--dynamic", is_flag=True, help="Take any sizes, and any batch if --batch applies to the model.")
@targets.quantize_option
@json_option
def command(
    load: targets.Load, folder: Path, name: str, named: str | None, dynamic: bool, quantize: str | None, as_json: bool
) -> None:
    """Write a model as a shared library, a C header, its weights and a loader for NumPy.

    MODEL is named as for `firesteel run`. With --threads, the schedules are made for that many.

    \b
    Examples:
      firesteel export resnet50 -o out --name classifier --targets avx2,avx512
      firesteel export sentence-transformers/all-MiniLM-L6-v2 --dynamic --quantize int8
    """
    import torch

    import firesteel
    from firesteel.api.direct import precompile
    from firesteel.bench.models import ModelError, blaming_eager, describe_inputs
    from firesteel.driver.host import obstacle_in_host
    from firesteel.export.library import check_name
    from firesteel.export.targets import targets_named

    refuse(obstacle_in_host())
    chosen = None if named is None else [x.strip() for x in named.split(",")]
    try:
        check_name(name)
        targets_named(chosen or ["avx2"])
    except ValueError as error:
        raise BadInput(str(error)) from None
    workload = load()
    calls = [workload]
    for batch in (1, 2) if dynamic else ():  # a size of 1 needs a variant of its own
        with suppress(ModelError):
            calls.append(load(batch=batch)._replace(model=workload.model))
    with torch.no_grad(), redirect_stdout(sys.stderr):
        fast = firesteel.compile(workload.model, dynamic=dynamic, quantize=quantize)
        for call in calls:
            try:
                precompile(fast, call.args, call.kwargs)  # a call would move the model's state on
            except FiresteelError:
                raise
            except Exception:
                with blaming_eager(call):
                    raise
        with writing(folder):
            paths = fast.export(folder, name, chosen)
    files = {role: {"path": str(path), "bytes": path.stat().st_size} for role, path in paths.items()}
    facts = {"model": workload.name, "inputs": describe_inputs(workload)}
    if as_json:
        return print_json(facts | files)
    print_rows([*facts.items(), *((role, "{path} ({bytes:,} bytes)".format(**x)) for role, x in files.items())])
