"""Operands are small whole numbers, so that every order of a sum gives what eager does."""

from contextlib import closing
from random import Random

import pytest
import torch
import torch.nn.functional as F
from plans import algorithms, on_each_target, plan_of
from support import assert_same, fenced, threads
from tuning import only_task

import firesteel
from firesteel.driver import pipeline
from firesteel.tune.runner import LocalExecutor
from firesteel.tune.search import random_picks

pytestmark = pytest.mark.usefixtures("no_grad")


def whole(*shape, dtype=torch.float32):
    return torch.randint(-2, 3, shape).to(dtype)


@pytest.fixture
def built(monkeypatch, tmp_path):
    """The algorithms of the kernels that compiles have built."""
    names, building = [], pipeline.building
    monkeypatch.setattr(pipeline, "building", lambda plan, *x: names.extend(algorithms(plan)) or building(plan, *x))
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path))
    return names


def assert_exact(program, *calls, **options):
    fast = firesteel.compile(program, strict=True, **options)
    for args in calls:
        for at_end in (True, False):
            assert_same(fast(*(fenced(x, at_end) for x in args)), program(*args), rtol=0, atol=0)


@on_each_target
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_each_count_of_rows_with_tails_on_every_side(built, target, dtype):
    sizes = [(1, 128, 64), (2, 33, 17), (3, 95, 50), (4, 49, 130), (5, 32, 16), (6, 200, 31), (7, 81, 33), (8, 67, 45)]
    args = [whole(*shape, dtype=dtype) for rows, depth, columns in sizes for shape in ((rows, depth), (columns, depth))]
    assert_exact(lambda *xs: [F.linear(*xs[at : at + 2]) for at in range(0, 16, 2)], args, target=target)
    assert built == ["matvec"] * len(sizes)


@on_each_target
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_symbolic_columns_and_depths_may_be_short_or_empty(built, target, dtype):
    sizes = [(100, 73), (4, 2), (3, 40), (35, 16), (67, 17), (1000, 301)]
    calls = [[whole(depth, dtype=dtype), whole(columns, depth, dtype=dtype)] for depth, columns in sizes]
    with threads(3):
        assert_exact(lambda x, w: F.linear(x[3:].relu(), w[2:, 3:]), *calls, dynamic=True, target=target)
    assert "matvec" in built


@on_each_target
def test_nan_and_infinity_reach_only_their_own_sums(built, target):
    x, w = whole(3, 37), whole(35, 37)
    x[1, 36], w[34, 0], w[5, 0], w[17, 36] = torch.inf, torch.nan, torch.inf, -torch.inf
    assert_exact(lambda x, w: F.linear(1 / (x.abs() * 0.5).clamp(0.5, 1) + x, w), [x, w], target=target)
    assert built[-1] == "matvec"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_weight_is_read_in_place_and_a_small_one_is_packed(dtype):
    large, small, x = torch.nn.Linear(250, 301, dtype=dtype), torch.nn.Linear(250, 40, dtype=dtype), whole(1, 250)
    assert algorithms(plan_of(large, x.to(dtype))) == ["matvec"]
    assert algorithms(plan_of(small, x.to(dtype))) == ["matmul"]
    for parameter in large.parameters():
        parameter.copy_(whole(*parameter.shape))
    assert_exact(large, [x.to(dtype)])


@on_each_target
def test_grouped_attention_with_one_query_at_any_length(built, target):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(
            q.view(1, 6, 1, 40), k.view(1, 2, -1, 40), v.view(1, 2, -1, 40), enable_gqa=True
        )

    def plain(q, k, v):
        return (q.view(2, 3, 40) @ k.view(2, -1, 40).mT).softmax(-1) @ v.view(2, -1, 40)

    fast = firesteel.compile(lambda *xs: (attend(*xs), plain(*xs)), strict=True, dynamic=True, target=target)
    for keys in (50, 2, 16, 33, 700):
        args = torch.randn(240) / 4, torch.randn(keys, 80), torch.randn(keys, 80)
        assert_same(fast(*map(fenced, args)), (attend(*args), plain(*args)))
    assert "matvec" in built


def test_its_search_space_agrees_with_the_default():
    task = only_task(F.linear, whole(3, 150), whole(203, 150))
    picks = [x for x in random_picks(task.space, {}, 24, Random(0)) if x.algorithm == "matvec"][:5]
    with closing(LocalExecutor()) as executor:
        assert {outcome.status for _, outcome in executor.measure([task.trial(x) for x in picks])} == {"ok"}
