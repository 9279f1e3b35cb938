"""`firesteel database`: show, merge or export what tuning has found."""

import os

import click

from firesteel.cli import BadInput
from firesteel.cli.output import json_option, print_json, print_rows, print_table

database_option = click.option(
    "--database",
    "path",
    type=click.Path(dir_okay=False),
    help="The tuning database.  [default: FIRESTEEL_DATABASE, or in the cache's directory]",
)


@click.command("database")
@database_option
@click.option(
    "--merge", type=click.Path(exists=True, dir_okay=False), multiple=True, help="Add this database's records."
)
@click.option("--export", type=click.Path(dir_okay=False), help="Add all records to this file, which may be new.")
@json_option
def command(path: str | None, merge: tuple[str, ...], export: str | None, as_json: bool) -> None:
    """Show, merge or export the tuning database.

    \b
    Examples:
      firesteel database
      firesteel database --export tuned.sqlite
      firesteel database --merge tuned.sqlite --merge more.sqlite
    """
    from firesteel.tune.database import Database

    database, others = Database(path), [Database(other) for other in merge]
    if not merge and (path or export) and not os.path.exists(database.path):
        raise BadInput(f"There is no tuning database at {database.path}. `firesteel tune` makes one.")
    for each in (database, *others):
        each.check()
    for other in others:
        database.merge(other)
    if export:
        Database(export).merge(database)
    holdings = database.holdings()
    if as_json:
        print_json({"path": database.path, "machines": [machine._asdict() for machine in holdings]})
        return
    print_rows([("database", database.path), *([("exported to", export)] if export else [])])
    click.echo()
    if holdings:
        print_table(holdings[0]._fields, holdings)
    else:
        click.echo("It has no records. `firesteel tune` makes some.")
