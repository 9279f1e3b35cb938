"""Compile, call and drop many different programs, and show the memory of the process and of its workers.

    python tools/soak.py [--builds 2000] [--backend]

The cache starts empty, and every program has a kernel that no other has. Memory is resident memory.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

import firesteel

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

WARM_UP = 5
ROWS = 10
IDLE_SECONDS = 10


def build(number: int, backend: bool) -> None:
    from large_programs import numbered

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--builds", type=int, default=2000)
    parser.add_argument("--backend", action="store_true", help="go through torch.compile, and reset it each time")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FIRESTEEL_CACHE_DIR"] = cache
        for number in range(WARM_UP):
            build(number, args.backend)
        print(f"{'builds':>8}{'process MB':>12}{'workers':>9}{'their MB':>12}")
        show(0)
        for done in range(1, args.builds + 1):
            build(WARM_UP + done, args.backend)
            if done % max(1, args.builds // ROWS) == 0:
                show(done)
        time.sleep(IDLE_SECONDS)
        show("idle")


if __name__ == "__main__":
    main()
