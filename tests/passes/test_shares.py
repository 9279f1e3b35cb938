"""The split of work for many threads, by simulation: each thread takes an equal run of a launch's tasks."""

from dataclasses import replace

import pytest
import torch
from plans import launches, plan_of
from support import assert_matches_eager
from torch import nn

from firesteel.backends import backend_of
from firesteel.capture.trace import capture
from firesteel.ir.cost import guess, points
from firesteel.ir.target import TARGETS


def stage(channels, stride=1):
    return nn.Sequential(
        nn.Conv2d(4 * channels, channels, 1),
        nn.Conv2d(channels, channels, 3, stride, 1),
        nn.Conv2d(channels, 4 * channels, 1),
        nn.AdaptiveAvgPool2d(1),
    )


def busy_share(plan, threads):
    """The share of all threads' time in which they work, if tasks take equally long."""
    work = waiting = 0
    for step in launches(plan):
        kernel = plan.kernels[step.kernel][0]
        amount = points(kernel.axes, {}) * (1 if kernel.anchor is None else points(kernel.anchor.bound, {}))
        turns = -(-step.tasks // threads) if step.parallel else step.tasks
        work, waiting = work + amount, waiting + amount * turns / step.tasks * threads
    return work / waiting


@pytest.mark.parametrize(("threads", "least"), [(2, 0.95), (16, 0.8), (64, 0.7)])
@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (lambda: stage(64), (1, 256, 56, 56)),
        (lambda: stage(256), (1, 1024, 14, 14)),
        (lambda: stage(512, 2), (1, 2048, 14, 14)),
        (lambda: stage(128), (16, 512, 28, 28)),
        (lambda: nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True).eval(), (1, 128, 768)),
    ],
)
def test_threads_get_even_shares(model, shape, threads, least):
    assert busy_share(plan_of(model(), torch.randn(shape), threads=threads), threads) >= least


def test_a_small_example_uses_threads_once_its_sizes_have_grown():
    model = nn.Sequential(nn.Linear(32, 64), nn.Softmax(-1))
    with torch.no_grad():
        graph = capture(model, (torch.randn(3, 32),), {}, symbolic=lambda _, axis, __: axis == 0, strict=True).lower()
    (rows,), steps = graph.hints, launches(backend_of(replace(TARGETS["avx512"], threads=2)).plan(graph))
    assert {guess(step.parallel, {rows: 3}) for step in steps} == {0}
    assert all(guess(step.parallel, {rows: 5000}) > 0 and guess(step.tasks, {rows: 5000}) > 1 for step in steps)


LONG_SUMS = {
    "one result": (torch.sum, (300_001,)),
    "three rows": (lambda x: x.sum(1), (3, 100_003)),
    "columns": (lambda x: x.mean(0), (50_001, 20)),
    "channels": (lambda x: x.amax((0, 2, 3)), (70, 3, 30, 31)),
    "dot product": (lambda x: x[0] @ x[1], (2, 200_001)),
    "covariance": (lambda x: x.t() @ x / len(x), (40_001, 12)),
    "gram matrix": (lambda x: x @ x.t(), (9, 32_768)),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_a_long_sum_with_few_results_is_shared_between_threads(name):
    program, shape = LONG_SUMS[name]
    x = torch.rand(shape)
    first = launches(plan_of(program, x, threads=16))[0]
    assert first.parallel and first.tasks >= 16
    for dynamic in (False, True):
        assert_matches_eager(program, x, dynamic=dynamic)
