"""The `firesteel` command. Each subcommand is the `command` of the module that has its name."""

import importlib
from typing import Any

import click

from firesteel.errors import FiresteelError

COMMANDS = ("run", "export", "bench", "bisect", "compare", "profile", "explain", "tune", "database", "cache", "serve")
INTERRUPTED = 130  # the exit status after Ctrl-C


class BadInput(click.ClickException):
    """The user's mistake, shown as one line."""

    exit_code = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"{__name__}.{cmd_name}").command if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            raise BadInput(error.format_message()) from None
        except FiresteelError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="firesteel", message="firesteel %(version)s")
def main() -> None:
    """A compiler for PyTorch programs.

    \b
    Example:
      firesteel run timm/resnet50.a1_in1k
    """
