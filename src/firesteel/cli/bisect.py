"""`firesteel bisect`: find the commit that slowed a benchmark."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from firesteel.cli import BadInput
from firesteel.cli.measuring import check_engines, finite, measuring_options, stoppable
from firesteel.cli.output import duration, json_option, print_json

if TYPE_CHECKING:
    from firesteel.bench.bisection import Probe


@click.command("bisect")
@click.argument("good")
@click.argument("bad")
@click.argument("model")
@click.option("--engine", default="firesteel_direct", show_default=True, help="Any of `firesteel bench`, or eager.")
@click.option(
    "--threshold",
    type=click.FloatRange(0),
    callback=finite,
    default=5.0,
    show_default=True,
    metavar="PERCENT",
    help="How much slower BAD must be.",
)
@measuring_options
@json_option
def command(good: str, bad: str, model: str, engine: str, threshold: float, as_json: bool, **options: Any) -> None:
    """Find the commit between GOOD and BAD that slowed MODEL.

    Run it in a git repository that holds the model (file.py:function) or firesteel itself. MODEL is
    named as for `firesteel run`. Your checkout stays as it is.

    \b
    Examples:
      firesteel bisect v1.2 HEAD my_model.py:build
      firesteel bisect HEAD~16 HEAD lennard_jones --threads 1
    """
    check_engines([engine], options["device"])
    from firesteel.bench import bisection
    from firesteel.bench.runner import Settings

    def show(step: "Probe") -> None:
        click.echo(f"{step.commit[:10]}  {step.verdict:4}  {_figures(step)}  {step.subject}", err=as_json)

    try:
        with stoppable():
            root = bisection.repository_root(Path.cwd())
            measure = bisection.measurer(root, (good, bad), model, engine, Settings(**options))
            suspects, steps = bisection.bisect(root, good, bad, measure, threshold / 100, show)
    except bisection.CannotBisect as error:
        raise BadInput(str(error)) from None
    first_bad = suspects[0] if len(suspects) == 1 else None
    if as_json:
        print_json({"first_bad": first_bad, "suspects": suspects, "steps": [step._asdict() for step in steps]})
    else:
        click.echo("\nThe first slow commit is" + (":" if first_bad else " one of these, which skipped commits hide:"))
        for commit in suspects:
            click.echo(f"{commit[:10]}  {bisection.subject(root, commit)}")
    if not first_bad:
        sys.exit(1)


def _figures(step: "Probe") -> str:
    if step.seconds is None or step.good_seconds is None:
        return f"({step.reason})"
    change = step.seconds - step.good_seconds
    signed = "+-"[change < 0] + duration(abs(change))
    return f"{duration(step.seconds):>9} beside {duration(step.good_seconds):>9}  {signed:>10}"
