"""The work of compiling is linear in the graph. It is counted in calls, so no clock is involved."""

import cProfile
import pstats
from contextlib import nullcontext
from dataclasses import replace

import pytest
from large_programs import SHAPES
from support import assert_matches_eager

import firesteel
from firesteel.build import cache
from firesteel.driver import pipeline
from firesteel.driver.host import resolve_target
from firesteel.ir import serial

SIZE = 120
# A shorter sum fits in one kernel, and so skips merging. The arena's offsets are a small part of a short program.
LARGER = {"summed": 480, "uneven": 300}


@pytest.fixture
def calls_to_compile(monkeypatch):
    """Counts all that the user's process does. The entry point's code stands in for each kernel's, and is not run."""
    entry = pipeline._submit_runtime(resolve_target(None, 1)).result()[0]

    def build(plan, *_):
        serial.dumps(plan.kernels)
        return nullcontext(lambda _: [entry, *[replace(entry, imports=())] * len(plan.kernels)])

    monkeypatch.setattr(pipeline, "building", build)
    monkeypatch.setattr(cache, "fetch", lambda key: None)
    monkeypatch.setattr(cache, "store", lambda key, data: None)
    monkeypatch.setattr(pipeline, "_start_workers_if_new", lambda *_: None)

    def count(program, args, dynamic):
        with cProfile.Profile() as profile:
            assert firesteel.compile(program, args, dynamic=dynamic).report().variants == 1
        return pstats.Stats(profile).total_calls

    return count


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_four_times_the_graph_takes_about_four_times_the_calls(calls_to_compile, shape, dynamic):
    size = LARGER.get(shape, SIZE)
    _, small, large = (calls_to_compile(*SHAPES[shape](each), dynamic) for each in (24, size, 4 * size))
    assert large / small < 4.4


@pytest.mark.parametrize("shape", ["uneven", "growing", "branches", "fallbacks"])
def test_the_programs_give_eagers_answers(shape):
    program, args = SHAPES[shape](36)
    assert_matches_eager(program, *args, strict=False, dynamic=True)
