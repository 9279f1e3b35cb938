"""`firesteel compare`: what changed between two files of benchmark results."""

import math
from pathlib import Path

import click

from firesteel.cli import BadInput
from firesteel.cli.files import writing
from firesteel.cli.output import json_option, print_json, print_table


def _share(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise click.BadParameter(f"{text!r} is not a percentage, such as 10%.")
    if 0 < percent < 1 and not text.endswith("%"):
        raise click.BadParameter(f"{text} could mean {text}% or {percent * 100:g}%. Write one of those.")
    return percent / 100


@click.command("compare")
@click.argument("old", type=click.Path(path_type=Path))
@click.argument("new", type=click.Path(path_type=Path))
@click.option(
    "--threshold",
    default="10%",
    show_default=True,
    metavar="PERCENT",
    callback=_share,
    help="How far latency or memory may grow.",
)
@click.option(
    "--compile-threshold",
    metavar="PERCENT",
    callback=_share,
    help="How far compile time may grow.  [default: no limit]",
)
@click.option("--engine", metavar="NAME", help="Compare this engine's rows alone.")
@click.option("--fail-on-missing", is_flag=True, help="Count a model that NEW lacks as a regression.")
@click.option("--markdown", "as_markdown", is_flag=True, help="Print Markdown, for a pull request.")
@click.option("--html", type=click.Path(path_type=Path), metavar="FILE", help="Also write a report with plots.")
@json_option
def command(
    old: Path,
    new: Path,
    threshold: float,
    compile_threshold: float | None,
    engine: str | None,
    fail_on_missing: bool,
    as_markdown: bool,
    html: Path | None,
    as_json: bool,
) -> None:
    """Compare two files of benchmark results.

    OLD and NEW are CSV files from `firesteel bench` or from PyTorch's dynamo benchmarks. The exit status is 0 if
    the results are steady, 1 for a regression or a newly failing model, and 2 for bad input.

    \b
    Examples:
      firesteel compare old.csv new.csv
      firesteel compare old.csv new.csv --threshold 5% --markdown --html report.html
    """
    from firesteel.bench.comparison import page, runs, text
    from firesteel.bench.comparison.sheet import ResultsError
    from firesteel.bench.comparison.verdicts import Thresholds

    if as_json and as_markdown:
        raise BadInput("Choose one of --json and --markdown.")
    try:
        comparison = runs.compare(old, new, Thresholds(threshold, compile_threshold, fail_on_missing), engine)
    except ResultsError as error:
        raise BadInput(text.printable(str(error))) from None
    if html is not None:
        with writing(html):
            if html.exists() and (html.samefile(old) or html.samefile(new)):
                raise BadInput(f"The report would overwrite the results in {html}. Give --html another file.")
            html.write_text(page.page(comparison), encoding="utf-8")

    if as_json:
        print_json(text.facts(comparison))
    elif as_markdown:
        click.echo(text.markdown(comparison))
    else:
        print_table(text.HEADS, map(text.cells, comparison.changes), left=(0, len(text.HEADS) - 2, len(text.HEADS) - 1))
        click.echo(f"\n{text.KEY}\n{text.headline(comparison)}: {text.tally(comparison)}.")
        for warning in comparison.warnings:
            click.echo(f"Warning: {text.printable(warning)}", err=True)
    if comparison.regressed:
        click.get_current_context().exit(1)
