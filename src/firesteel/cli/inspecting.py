"""What `firesteel profile` and `firesteel explain` share."""

import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from firesteel.cli import BadInput
from firesteel.errors import UnsupportedError

if TYPE_CHECKING:
    from firesteel.bench.models import Workload
    from firesteel.options import Options

OUTPUT_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)

target_option = click.option(
    "--target", metavar="NAME", help="avx512, avx2 or neon.  [default: the best that this CPU runs]"
)


def options_for(target: str | None) -> "Options":
    from firesteel.host import resolve_target
    from firesteel.options import resolve_options

    try:
        options = resolve_options({"background": False, "search_space": 0} | ({"target": target} if target else {}))
        resolve_target(options.target, 1)
    except (ValueError, UnsupportedError) as error:
        raise BadInput(str(error)) from None
    return options


def check_in_eager(workload: "Workload") -> None:
    """So that a model's own error is not taken for firesteel's."""
    from firesteel.bench.models import blaming, describe_inputs

    with blaming(f"{workload.name} fails in eager PyTorch on inputs {describe_inputs(workload)}"):
        args, kwargs = copy.deepcopy((workload.args, workload.kwargs))
        workload.model(*args, **kwargs)


def setting_of(workload: "Workload", options: "Options") -> dict[str, Any]:
    from firesteel.bench.models import describe_inputs
    from firesteel.pipeline import target_for

    target = target_for(options)
    return {
        "model": workload.name,
        "inputs": describe_inputs(workload),
        "target": target.name,
        "threads": target.threads,
    }


def setting_rows(facts: dict[str, Any]) -> list[tuple[str, object]]:
    machine = f"{facts['target']}, {facts['threads']} thread{'s' * (facts['threads'] > 1)}"
    return [("model", facts["model"]), ("inputs", facts["inputs"]), ("machine", machine)]


def require_folder(path: Path | None) -> None:
    if path is not None and not path.parent.is_dir():
        raise BadInput(f"Cannot write {path}: there is no folder {path.parent}.")


def write_file(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from None
