"""The command line. Entries run in child processes, so that a crash is one more result."""

import json
import multiprocessing
import random
import re
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import click
import torch

from .check import DTYPES, FAILED, Outcome, check, gradient_pairs, pairs

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
CPU_SECONDS = 300  # for one entry in one dtype


def _limited(name: str, dtype: str, cap: int | None) -> Outcome:
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    return check(name, dtype, cap)


def _child() -> ProcessPoolExecutor:
    """A fork has the entries already, which take seconds to import."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))


def _read(log: Path | None) -> dict[tuple[str, str], tuple[Outcome, int | None]]:
    rows = map(json.loads, log.read_text().splitlines()) if log and log.exists() else ()
    return {(row[0], row[1]): (Outcome(*row), cap) for row, cap in rows}


@click.command()
@click.option("--samples", type=click.IntRange(1), help="The most samples of an entry, a seeded choice. Default: all.")
@click.option("--name", default="", help="Only entries whose name matches this regular expression.")
@click.option("--dtype", "dtypes", multiple=True, type=click.Choice(DTYPES), help="Only this dtype. May be repeated.")
@click.option("--gradients", is_flag=True, help="Check the backward and double backward passes instead, in float32.")
@click.option("--entries", type=click.IntRange(1), help="Only this many pairs of entry and dtype, a seeded choice.")
@click.option("--log", type=click.Path(path_type=Path), help="Append results here, and skip what has passed in it.")
def main(
    samples: int | None, name: str, dtypes: tuple[str, ...], gradients: bool, entries: int | None, log: Path | None
) -> None:
    """Compare firesteel with eager on PyTorch's OpInfo samples. Writes docs/operators.md once all have a result."""
    torch.set_num_threads(1)
    if gradients and dtypes:
        raise click.UsageError("--gradients checks float32 only, and takes no --dtype.")
    every = gradient_pairs() if gradients else pairs()
    chosen = [pair for pair in every if re.search(name, pair[0]) and (not dtypes or pair[1] in dtypes)]
    if not chosen:
        raise click.UsageError("No entry matches.")
    if entries:
        chosen = random.Random(0).sample(chosen, min(entries, len(chosen)))
    results, child = _read(log), _child()
    for pair in chosen:
        if pair in results and results[pair][0].verdict != FAILED:
            continue
        try:
            outcome = child.submit(_limited, *pair, samples).result()
        except BrokenProcessPool:
            outcome, child = Outcome(*pair, FAILED, 0, "the process crashed or ran out of time"), _child()
        except Exception as error:
            outcome = Outcome(*pair, FAILED, 0, f"the samples could not be made: {error!r}")
        results[pair] = outcome, samples
        click.echo(f"{outcome.name} {outcome.dtype}: {outcome.verdict} {outcome.detail}")
        if log:
            with log.open("a") as file:
                print(json.dumps(results[pair]), file=file)
    child.shutdown()
    if all(pair in results for pair in every):
        from .page import updated

        PAGE.write_text(updated(PAGE.read_text(), [results[pair] for pair in every], gradients))
    failures = sum(results[pair][0].verdict == FAILED for pair in chosen)
    click.echo(f"{failures} of {len(chosen)} failed")
    sys.exit(failures > 0)


main()
