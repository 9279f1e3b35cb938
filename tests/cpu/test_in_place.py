from dataclasses import replace
from random import Random
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from plans import algorithms, on_each_target, plan_of
from support import assert_calls_match, assert_same, fenced
from torch import nn
from tuning import only_task

import firesteel
from firesteel.cpu.algorithms import in_place
from firesteel.driver import pipeline
from firesteel.ir.plan import Prepared
from firesteel.ir.target import TARGETS
from firesteel.tune import search
from firesteel.tune.runner import LocalExecutor


def whole(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(dtype)


@pytest.fixture
def at_any_size(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path))  # the cache's keys do not cover a patch
    with patch.object(in_place, "SMALLEST", 0), patch.object(in_place, "MOST_OVERHEAD", 1e9):
        yield


def test_a_large_linear_layer_holds_no_copy_and_sees_every_write(no_grad):
    model, x = nn.Sequential(nn.Linear(768, 1536), nn.GELU()), torch.randn(1, 128, 768)
    plan = plan_of(model, x)
    assert algorithms(plan) == ["in_place"] and not any(isinstance(buffer, Prepared) for buffer in plan.buffers)
    fast = firesteel.compile(model, strict=True)
    assert_calls_match(fast, model, x)
    model[0].weight.data[5, 7] = 30
    assert_calls_match(fast, model, x)


@on_each_target
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(3, 9, 8), (64, 48, 96), (70, 33, 101), (130, 2100, 50), (300, 70, 250)]
)
def test_tails_on_every_side_stay_inside_the_operands(target, rows, depth, columns, at_any_size):
    def program(x, w, b):
        return F.linear(x.relu(), w, b) * 2

    args = whole(rows, depth), whole(columns, depth), whole(columns)
    assert algorithms(plan_of(program, *args, target=target)) == ["in_place"]
    fast = firesteel.compile(program, strict=True, target=target)
    for at_end in (True, False):
        assert torch.equal(fast(*(fenced(x, at_end) for x in args)), program(*args))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_batches_strided_rows_and_special_values(dtype, at_any_size):
    def program(x, w, y):
        return x @ w.mT, F.linear(y[:, 1::2], w[0]) + 1

    x, w, y = whole(3, 40, 37, dtype=dtype), whole(3, 60, 37, dtype=dtype), whole(5, 19, 37, dtype=dtype)
    x[0, 39, 2], w[1, 59, 36], y[4, 17, 0] = torch.nan, torch.inf, -torch.inf
    assert set(algorithms(plan_of(program, x, w, y))) == {"in_place"}
    assert_same(firesteel.compile(program, strict=True)(x, w, y), program(x, w, y))


@on_each_target
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_weights_are_widened_tile_by_tile(target, dtype, at_any_size, monkeypatch):
    monkeypatch.setattr(pipeline, "target_for", lambda *_: replace(TARGETS[target], threads=2))
    args = [whole(*shape, dtype=dtype) for shape in ((70, 33), (101, 33), (130, 2101), (50, 2101))]

    def program(x, w, y, v):
        return F.linear(x, w), F.linear(y, v)

    assert set(algorithms(plan_of(program, *args, target=target))) == {"in_place"}
    fast, want = firesteel.compile(program, strict=True), [y.to(dtype) for y in program(*(x.float() for x in args))]
    for at_end in (True, False):
        assert all(map(torch.equal, fast(*(fenced(x, at_end) for x in args)), want))


@on_each_target
@pytest.mark.parametrize(("dtype", "depth", "columns"), [(torch.float32, 2101, 59), (torch.float16, 70, 192)])
def test_a_symbolic_count_of_rows_may_end_anywhere_in_a_panel(target, dtype, depth, columns, at_any_size, monkeypatch):
    plans, may_run, weight = [], pipeline.may_run, whole(columns, depth)
    monkeypatch.setattr(pipeline, "may_run", lambda plan, target: plans.append(plan) or may_run(plan, target))
    monkeypatch.setattr("firesteel.passes.reach.reach_of", lambda *_: None)  # or short calls would get another plan
    stored = fenced(weight.to(dtype))
    fast = firesteel.compile(lambda x: F.linear(x[:, 2:], stored), strict=True, dynamic=True, target=target)
    for batch, rows in ((2, 66), (3, 4), (5, 5), (2, 10), (3, 13), (2, 26), (7, 9), (5, 15), (3, 103)):
        x = whole(batch, rows, depth)
        assert torch.equal(fast(fenced(x.to(dtype), rows % 2)), F.linear(x[:, 2:], weight).to(dtype))
    assert [algorithms(plan) for plan in plans] == [["in_place"]]


def test_its_search_space_agrees_with_the_default(at_any_size):
    task = only_task(nn.Linear(200, 150), torch.randn(100, 200))
    picks = search.random_picks(task.space, {}, 24, Random(0))
    assert {pick.algorithm for pick in picks} == {"in_place", "matmul"}
    executor = LocalExecutor()
    trials = [task.trial(pick) for pick in (replace(task.space.default, depth_parts=3), *picks[:12])]
    assert {outcome.status for _, outcome in executor.measure(trials)} == {"ok"}
    executor.close()
