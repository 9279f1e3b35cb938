"""`firesteel cache`: show or clear the disk cache."""

import click

from firesteel.cli import BadInput
from firesteel.cli.output import json_option, print_json, print_rows


@click.command("cache")
@click.option("--clear", is_flag=True, help="Remove every entry first.")
@json_option
def command(clear: bool, as_json: bool) -> None:
    """Show or clear the cache of compiled code.

    FIRESTEEL_CACHE_DIR moves the cache, and FIRESTEEL_CACHE_MB sets its size.

    \b
    Examples:
      firesteel cache
      firesteel cache --clear
    """
    from firesteel.build import cache

    try:
        before = usage = cache.usage()
    except ValueError as error:
        raise BadInput(str(error)) from None
    if clear:
        cache.clear()
        usage = cache.usage()
    removed = [("removed", max(0, before.entries - usage.entries))] if clear else []
    if as_json:
        print_json(usage._asdict() | dict(removed))
    else:
        size = f"{usage.bytes / 2**20:.1f} MB of {usage.limit_bytes >> 20} MB"
        print_rows([("directory", usage.directory), *removed, ("entries", usage.entries), ("size", size)])
    if clear and before.entries and usage.entries >= before.entries:
        raise click.ClickException(f"Could not remove the entries. Is {usage.directory} read-only?")
