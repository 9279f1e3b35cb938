"""Exports of random programs give eager's results exactly. `RANDOM_PROGRAMS` picks the seeds, as in the other test."""

import os

import pytest
import torch
from exports import arrays, assert_close, loader_of
from random_programs import random_program
from support import fenced

import firesteel

SEEDS = range(*map(int, os.environ.get("RANDOM_PROGRAMS", "0:12").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.filterwarnings("ignore::UserWarning")
@torch.no_grad()
def test_random_program_matches_eager(seed, tmp_path):
    program = random_program(seed)
    calls = [x for x in program.calls if (program.values(x) or {}).keys() >= set(program.results)]
    eager, fast = program.function(), firesteel.compile(program.function(), dynamic=bool(seed % 2))

    def arguments(sizes):
        return [fenced(x.contiguous()) if isinstance(x, torch.Tensor) else x for x in program.arguments(sizes)]

    for sizes in calls:
        fast(*arguments(sizes))
    if fast.report().fallbacks:
        pytest.skip("it needs PyTorch")
    model = loader_of(fast.export(tmp_path, threads=2)).load(threads=1 + seed % 3)
    for sizes in calls:
        ours, theirs = arrays(arguments(sizes)), arguments(sizes)
        assert_close((model(*ours), ours), (eager(*theirs), theirs), rtol=0, atol=0, equal_nan=True)
