"""The files that commands write. A path is checked before the work starts, and a failure is one line."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from firesteel.cli import BadInput

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OUTPUT_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)

# Each format, with the metadata to drop so that equal plots are equal files.
_PLOT_FORMATS: dict[str, dict[str, None]] = {".png": {}, ".svg": {"Date": None}, ".pdf": {"CreationDate": None}}


def require_folder(path: Path | None) -> None:
    if path is not None and not path.parent.is_dir():
        raise BadInput(f"Cannot write {path}: there is no folder {path.parent}.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from None


def write_file(path: Path, text: str) -> None:
    with writing(path):
        path.write_text(text, encoding="utf-8")


def plot_option(what: str, extra: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`--plot FILE`, for a command whose `extra` installs matplotlib."""

    def check(ctx: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
        if path is None:
            return None
        if path.suffix.lower() not in _PLOT_FORMATS:
            raise click.BadParameter(f"{path} does not end in {', '.join(_PLOT_FORMATS)}.")
        if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
            raise click.BadParameter(f"{path.parent} is not a folder that can be written.")
        if importlib.util.find_spec("matplotlib") is None:
            raise click.BadParameter(f'drawing needs matplotlib: pip install "firesteel[{extra}]".')
        return path

    return click.option("--plot", type=OUTPUT_FILE, callback=check, help=f"Draw {what}.")


def write_plot(path: Path, figure: "Figure") -> None:
    import matplotlib

    with writing(path), matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "firesteel"}):
        figure.savefig(path, metadata=_PLOT_FORMATS[path.suffix.lower()])
