"""Show how the cost of compiling grows with the graph.

Each shape is compiled at one size and at ten times that, each in a fresh process with an empty cache. A small program
is compiled first, so imports do not count. Time is the CPU time of the process; memory is the rise of its peak. Workers
count for neither: they see one kernel at a time.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import torch

import firesteel

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from large_programs import SHAPES

FACTOR = 10


def measure(shape: str, size: int, dynamic: bool, backend: bool) -> tuple[float, float]:
    """CPU seconds and megabytes."""

    def compile_and_call(program, args):
        with torch.no_grad():
            if backend:
                torch.compile(program, backend="firesteel", dynamic=dynamic)(*args)
            else:
                firesteel.compile(program, dynamic=dynamic)(*args)

    torch.set_num_threads(1)
    compile_and_call(*SHAPES[shape](24))
    program, args = SHAPES[shape](size)
    memory, start = _peak_megabytes(), time.process_time()
    compile_and_call(program, args)
    return time.process_time() - start, _peak_megabytes() - memory


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def _in_fresh_process(shape: str, size: int, flags: list[str]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, "--once", "--size", str(size), *flags, shape]
        return json.loads(subprocess.check_output(command, env=os.environ | {"FIRESTEEL_CACHE_DIR": cache}))


@click.command(help=__doc__)
@click.argument("shapes", nargs=-1, type=click.Choice(list(SHAPES)))
@click.option("--size", type=click.IntRange(1), default=600, help="Operators in the smaller graph.")
@click.option("--dynamic", is_flag=True, help="Make every size symbolic.")
@click.option("--backend", is_flag=True, help="Go through torch.compile, whose time then counts.")
@click.option("--once", is_flag=True, hidden=True)
def main(shapes: tuple[str, ...], size: int, dynamic: bool, backend: bool, once: bool) -> None:
    if once:
        return click.echo(json.dumps(measure(shapes[0], size, dynamic, backend)))
    flags = ["--dynamic"] * dynamic + ["--backend"] * backend
    click.echo(f"{'operators':14}{size:>18}{size * FACTOR:>18}  time ratio")
    for shape in shapes or SHAPES:
        small, large = (_in_fresh_process(shape, count, flags) for count in (size, size * FACTOR))
        cells = "".join(f"{seconds:8.2f} s{memory:5.0f} MB" for seconds, memory in (small, large))
        click.echo(f"{shape:14}{cells}{large[0] / small[0]:12.1f}")


if __name__ == "__main__":
    main()
