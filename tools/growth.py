"""Show how the cost of compiling grows with the graph.

    python tools/growth.py [--size 600] [--dynamic] [--backend] [SHAPE ...]

Each shape is compiled at one size and at ten times that, each in a fresh process with an empty cache. A small program
is compiled first, so imports do not count. Time is the CPU time of the process; memory is the rise of its peak. Workers
count for neither: they see one kernel at a time.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

FACTOR = 10


def measure(shape: str, size: int, dynamic: bool, backend: bool) -> tuple[float, float]:
    """CPU seconds and megabytes."""
    import torch
    from large_programs import SHAPES

    import firesteel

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
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _in_fresh_process(shape: str, size: int, flags: list[str]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, "--once", "--size", str(size), *flags, shape]
        return json.loads(subprocess.check_output(command, env=os.environ | {"FIRESTEEL_CACHE_DIR": cache}))


def main() -> None:
    from large_programs import SHAPES

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"of {', '.join(SHAPES)}; all by default")
    parser.add_argument("--size", type=int, default=600, help="operators in the smaller graph")
    parser.add_argument("--dynamic", action="store_true", help="make every size symbolic")
    parser.add_argument("--backend", action="store_true", help="go through torch.compile, whose time then counts")
    parser.add_argument("--once", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := [shape for shape in args.shapes if shape not in SHAPES]:
        parser.error(f"there is no shape {unknown[0]}")
    if args.once:
        print(json.dumps(measure(args.shapes[0], args.size, args.dynamic, args.backend)))
        return
    flags = ["--dynamic"] * args.dynamic + ["--backend"] * args.backend
    print(f"{'operators':14}{args.size:>18}{args.size * FACTOR:>18}  time ratio")
    for shape in args.shapes or SHAPES:
        small, large = (_in_fresh_process(shape, size, flags) for size in (args.size, args.size * FACTOR))
        cells = "".join(f"{seconds:8.2f} s{memory:5.0f} MB" for seconds, memory in (small, large))
        print(f"{shape:14}{cells}{large[0] / small[0]:12.1f}", flush=True)


if __name__ == "__main__":
    main()
