"""Compile, call and drop many different programs, and show the memory of the process and of its workers.

The cache starts empty, and every program has a kernel that no other has. Memory is resident memory.
"""

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import click
import psutil
import torch

import firesteel

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from large_programs import numbered

WARM_UP = 5
ROWS = 10
IDLE_SECONDS = 10


def build(number: int, backend: bool) -> None:
    model, args = numbered(number)
    with torch.no_grad():
        fast = torch.compile(model, backend="firesteel") if backend else firesteel.compile(model, strict=True)
        torch.testing.assert_close(fast(*args), model(*args), rtol=2e-4, atol=5e-5)
    if backend:
        torch.compiler.reset()


def show(label: object) -> None:
    process, workers = psutil.Process(), []
    for child in process.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            workers.append(child.memory_info().rss)
    own = process.memory_info().rss
    print(f"{label!s:>8}{own / 2**20:12.1f}{len(workers):9}{sum(workers) / 2**20:12.1f}", flush=True)


@click.command(help=__doc__)
@click.option("--builds", type=click.IntRange(1), default=2000)
@click.option("--backend", is_flag=True, help="Go through torch.compile, and reset it each time.")
def main(builds: int, backend: bool) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FIRESTEEL_CACHE_DIR"] = cache
        for number in range(WARM_UP):
            build(number, backend)
        print(f"{'builds':>8}{'process MB':>12}{'workers':>9}{'their MB':>12}")
        show(0)
        for done in range(1, builds + 1):
            build(WARM_UP + done, backend)
            if done % max(1, builds // ROWS) == 0:
                show(done)
        time.sleep(IDLE_SECONDS)
        show("idle")


if __name__ == "__main__":
    main()
