"""What `firesteel profile` and `firesteel explain` share."""

import copy
from pathlib import Path
from typing import TYPE_CHECKING

import click

from firesteel.cli import BadInput, targets

if TYPE_CHECKING:
    from firesteel.bench.models import Workload
    from firesteel.options import Options

OUTPUT_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


def options_for(target: str | None) -> "Options":
    return targets.options_for(target, background=False, search_space=0)


def check_in_eager(workload: "Workload") -> None:
    """So that a model's own error is not taken for firesteel's."""
    from firesteel.bench.models import blaming, describe_inputs

    with blaming(f"{workload.name} fails in eager PyTorch on inputs {describe_inputs(workload)}"):
        args, kwargs = copy.deepcopy((workload.args, workload.kwargs))
        workload.model(*args, **kwargs)


def require_folder(path: Path | None) -> None:
    if path is not None and not path.parent.is_dir():
        raise BadInput(f"Cannot write {path}: there is no folder {path.parent}.")


def write_file(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from None
