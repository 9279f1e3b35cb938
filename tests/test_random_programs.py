"""Random programs give eager's results exactly, and touch no memory outside their arguments.

`RANDOM_PROGRAMS=1000:5000 pytest tests/test_random_programs.py` runs those seeds in place of the usual few.
"""

import os
import random

import pytest
import torch
from random_programs import random_program
from support import assert_same, threads

import firesteel
from firesteel.driver.host import runnable_targets

SEEDS = range(*map(int, os.environ.get("RANDOM_PROGRAMS", "0:80").split(":")))


def settings(seed):
    rng = random.Random(f"settings {seed}")
    return rng.choice([1, 2, 2, 3, 7, 16, 64]), {
        "dynamic": rng.random() < 0.35,
        "target": rng.choice(runnable_targets()),
    }


def failure_of(program, options):
    """What goes wrong, if anything does."""
    eager = program.function()
    compiled = firesteel.compile(program.function(), **options)
    for sizes in program.calls if options["dynamic"] else program.calls[:1]:
        names = program.values(sizes)
        if names is None or not names.keys() >= set(program.results):
            continue
        ours, theirs = program.arguments(sizes), program.arguments(sizes)
        want = eager(*theirs)
        try:
            assert_same((ours, compiled(*ours)), (theirs, want), rtol=0, atol=0)
        except Exception as error:
            return error
    return None


def shrunk(program, options):
    while smaller := next((other for other in program.smaller() if failure_of(other, options)), None):
        program = smaller
    return program


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.filterwarnings("ignore::UserWarning")
@torch.no_grad()
def test_random_program_matches_eager(seed):
    program, (count, options) = random_program(seed), settings(seed)
    with threads(count):
        if failure_of(program, options):
            program = shrunk(program, options)
            raise AssertionError(f"{count} threads, {options}\n{program}") from failure_of(program, options)
