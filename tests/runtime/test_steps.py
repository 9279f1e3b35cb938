"""Running a plan: writes, failures, calls to PyTorch, threads and memory."""

import gc
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_same
from variants import MISS, variant_of


def accumulate(total, x):
    return total.add_(x)


def wide(x):
    return (x - x.mean(0)).softmax(1).sum(0) * x


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_a_written_argument_is_returned_with_its_version_bumped():
    total, x = torch.zeros(4), torch.ones(4)
    assert variant_of(accumulate, total, x).function(total, x) is total
    assert (total.tolist(), total._version, x._version) == ([1, 1, 1, 1], 1, 0)


def test_overlap_with_a_written_argument_must_be_as_traced():
    memory = torch.arange(12.0)
    apart = variant_of(accumulate, memory[:4], memory[4:8]).function
    assert apart(memory[:4], memory[3:7]) is MISS
    assert apart(memory[3:7], memory[:4]) is MISS
    assert apart(memory[4:8], memory[:4]).tolist() == [4, 6, 8, 10]

    def shift(target, source):
        return target.copy_(source + 1).sum()

    overlapping = variant_of(shift, memory[1:5], memory[:4]).function
    assert overlapping(memory[2:6], memory[:4]) is MISS
    ours, theirs = torch.arange(12.0), torch.arange(12.0)
    assert_same((overlapping(ours[4:8], ours[3:7]), ours), (shift(theirs[4:8], theirs[3:7]), theirs))


def test_a_write_does_not_reach_a_copy_on_write_twin():
    original = torch.ones(4)
    twin = original._lazy_clone()
    variant_of(accumulate, torch.zeros(4), torch.ones(4)).function(twin, torch.ones(4))
    assert (original.tolist(), twin.tolist()) == ([1] * 4, [2] * 4)


def test_an_inference_tensor_is_written_only_in_inference_mode():
    function = variant_of(accumulate, torch.zeros(4), torch.ones(4)).function
    with torch.inference_mode():
        total = function(torch.zeros(4), torch.ones(4))
    with pytest.raises(RuntimeError, match="inference tensor outside InferenceMode"):
        function(total, torch.ones(4))
    assert total.tolist() == [1] * 4


@pytest.mark.parametrize("rows", [4, 4000])
def test_a_failed_check_raises_and_the_next_call_works(rows, threads):
    def look_up(table, at):
        return wide(torch.nn.functional.embedding(at, table))

    table, at = torch.randn(10, 64), torch.randint(10, (rows,))
    function, wrong = variant_of(look_up, table, at).function, at.clone()
    wrong[-1] = 10
    with pytest.raises(IndexError):
        function(table, wrong)
    assert_same(function(table, at), look_up(table, at))


def test_a_failed_branch_is_a_miss_that_restores_the_random_state():
    def noisy(x):
        noise = torch.rand(3)
        return x + noise if (x + noise).sum() > 0 else x

    function, state = variant_of(noisy, torch.ones(3)).function, torch.get_rng_state()
    assert function(torch.full((3,), -5.0)) is MISS
    assert torch.equal(torch.get_rng_state(), state)
    got = function(torch.ones(3))
    torch.set_rng_state(state)
    assert_same(got, noisy(torch.ones(3)))


def test_pytorch_runs_between_kernels_and_views_are_returned():
    def program(x):
        q, r = torch.linalg.qr(x * 2)
        product = (q @ r).relu()
        return product, product[1:, ::2], x.t()[1], r[0], product.sum().item()

    x = torch.randn(9, 4)[4:]
    assert_same(variant_of(program, x).function(x), program(x))


def test_a_steady_call_runs_no_python_and_leaks_no_reference():
    def program(items, *, scale):
        return {"sum": items[0] + items[1] * scale, "items": [items[0], 3]}

    items = [torch.randn(4), torch.randn(4)]
    function, events = variant_of(program, items, scale=2.5).function, []
    function(items, scale=2.5)
    counts = [sys.getrefcount(x) for x in items]
    sys.setprofile(lambda frame, event, _: events.append(event))
    result = function(items, scale=2.5)
    sys.setprofile(None)
    assert "call" not in events
    output = weakref.ref(result["sum"])
    del result
    assert function(items, scale=1.0) is MISS
    assert output() is None
    assert [sys.getrefcount(x) for x in items] == counts


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_any_number_of_threads_gives_the_answer(count, threads):
    x = torch.randn(700, 515)
    function, want = variant_of(wide, x).function, wide(x)
    threads(count)
    assert_same(function(x), want)


def test_concurrent_calls_do_not_share_an_arena(threads):
    inputs = [torch.randn(700, 515) for _ in range(8)]
    function = variant_of(wide, inputs[0]).function
    alone = [function(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(function, inputs * 4), alone * 4))


def test_a_forked_child_runs_on_one_thread(threads):
    x = torch.randn(700, 515)
    function = variant_of(wide, x).function
    want = function(x).numpy().tobytes()
    if (child := os.fork()) == 0:
        os._exit(int(function(x).numpy().tobytes() != want))
    assert os.waitpid(child, 0)[1] == 0


def test_a_profile_times_each_launch(threads):
    x = torch.randn(700, 515)
    seconds = variant_of(wide, x).profile(x)
    assert len(seconds) > 1 and all(value >= 0 for value in seconds.values())


def test_a_dropped_variant_is_freed_at_once_and_keeps_no_argument():
    x = torch.randn(700, 515)
    variant, argument = variant_of(wide, x), weakref.ref(x)
    variant.function(x)
    del x
    gc.collect()
    assert argument() is None
    variant.on_miss = following = lambda: None
    alive = weakref.ref(following)
    del following, variant
    assert alive() is None
