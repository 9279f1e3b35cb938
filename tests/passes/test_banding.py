from collections import defaultdict
from dataclasses import replace
from itertools import product
from random import Random
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from plans import launches, plan_of
from support import assert_calls_match, threads
from torch import nn

import firesteel
from firesteel.driver import pipeline
from firesteel.ir.graph import reads_in
from firesteel.ir.index import high, low, with_sizes
from firesteel.ir.loop import FIRST_TURN, TURN
from firesteel.passes import banding
from firesteel.tune import whole_model
from firesteel.tune.session import tune_program


def inverted_residual(stride=1, size=3, dilation=1, channels=8):
    wide, padding = 6 * channels, dilation * (size // 2)
    depthwise = nn.Conv2d(wide, wide, size, stride, padding, dilation, groups=wide)
    return nn.Sequential(nn.Conv2d(channels, wide, 1), nn.ReLU6(), depthwise, nn.SiLU(), nn.Conv2d(wide, channels, 1))


def test_a_chain_with_large_values_inside_needs_a_small_arena():
    model, x = inverted_residual(2, channels=16), torch.randn(1, 16, 112, 112)
    plan = plan_of(model, x)
    assert len({step.loop for step in launches(plan)} - {None}) == 1 and plan.arena_bytes < 112 * 112 * 96 * 2
    assert not any(step.loop for step in launches(plan_of(model, x, threads=16)))


@pytest.fixture
def banded(tmp_path, monkeypatch, no_grad):
    """Compiles as if the cache were tiny and bands cost little, and checks that some kernels are in a loop."""
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path))
    for name, value in {"FEWEST_ROWS": 4, "LAUNCH_CYCLES": 1, "SHARED_CYCLES": 100, "MEMORY_CYCLES": 100}.items():
        monkeypatch.setattr(banding, name, value)
    target_for, building, plans = pipeline.target_for, pipeline.building, []
    monkeypatch.setattr(
        pipeline, "target_for", lambda *args: replace(target_for(*args), l2_bytes=1 << 19, threads=2, band_percent=5)
    )

    def check(model, *calls, **options):
        with patch.object(pipeline, "building", lambda plan, *rest: plans.append(plan) or building(plan, *rest)):
            fast = firesteel.compile(model, strict=True, **options)
            for x in calls:
                assert_calls_match(fast, model, x)
        assert any(step.loop for step in launches(plans[0]))

    return check


@pytest.mark.parametrize(
    ("stride", "size", "dilation", "height"),
    [(1, 3, 1, 40), (2, 3, 1, 41), (2, 5, 1, 38), (1, 3, 2, 37), (3, 7, 1, 53)],
)
def test_rows_of_an_image_with_the_rows_around_them(banded, stride, size, dilation, height):
    banded(inverted_residual(stride, size, dilation), torch.randn(1, 8, height, 21))


def test_windows_upon_windows(banded):
    layers = [nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
    banded(nn.Sequential(*layers, nn.Conv2d(32, 8, 2)), torch.randn(1, 3, 75, 19))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = inverted_residual(), inverted_residual(), nn.Conv2d(8, 48, 1)

    def forward(self, x):
        wide = self.third(x)
        x = x + self.first(x)
        return torch.cat([x + self.second(x), x], 1), wide.mean((2, 3))


@pytest.mark.parametrize("dynamic", [False, True])
def test_samples_of_a_batch_with_values_that_outlive_the_chain(banded, dynamic):
    banded(Block(), torch.randn(7, 8, 12, 13), *[torch.randn(2, 8, 9, 20)] * dynamic, dynamic=dynamic)


def test_tokens_through_a_feed_forward_pair_a_norm_and_a_scan(banded):
    up, down = nn.Linear(24, 200), nn.Linear(200, 24)
    banded(lambda x: down(F.layer_norm(F.gelu(up(x)), (200,)).cumsum(1) / 9) + x, torch.randn(301, 24))


def test_tuning_picks_the_size_of_bands_and_later_compiles_follow_it(monkeypatch, tmp_path, no_grad):
    def profile(self, program):
        return defaultdict(lambda: 1.0, {None: 2.0 if any(step.loop for step in launches(program.plan)) else 1.0})

    monkeypatch.setenv("FIRESTEEL_DATABASE", str(tmp_path / "tuning.sqlite"))
    monkeypatch.setattr(banding, "FEWEST_ROWS", 4)  # so that bands pay with any cache
    monkeypatch.setattr(whole_model._Example, "_profile", profile)
    model, x, plans, building = inverted_residual(2, channels=16), torch.randn(1, 16, 200, 200), [], pipeline.building
    monkeypatch.setattr(pipeline, "building", lambda plan, *rest: plans.append(plan) or building(plan, *rest))
    with threads(1):
        assert_calls_match(firesteel.compile(model), model, x)
        tune_program(model, (x,), search_space=1, budget_seconds=0.5)
        assert_calls_match(firesteel.compile(model), model, x)
    assert [any(step.loop for step in launches(plan)) for plan in plans] == [True, False]


@pytest.mark.parametrize("seed", range(12))
def test_no_kernel_reads_beyond_a_band(seed, banded, monkeypatch):
    """Only the last layer pads, so that no guard hides a read, and the bands before it move inwards at the edges."""
    random, looped, chains = Random(seed), banding._Banding.looped, []
    monkeypatch.setattr(banding._Banding, "looped", lambda *args: chains.append(looped(*args)) or chains[-1])
    layers = [nn.Conv2d(4, 32, 1)]
    for _ in range(2):
        size, stride, crop = random.randint(1, 3), (random.randint(1, 3), 1), random.randint(0, 2)
        layers += [nn.ZeroPad2d((0, 0, -crop, -random.randint(0, 2))), nn.Conv2d(32, 32, size, stride)]
    banded(nn.Sequential(*layers, nn.Conv2d(32, 4, 5, padding=2)), torch.randn(1, 4, random.randint(200, 230), 24))
    for group in (group for chain in chains for group in chain[1:]):
        for read, turn in product(reads_in(group.roots), range(group.loop.turns)):
            row = with_sizes(read.args[3], {TURN: FIRST_TURN + turn}) if read.args[0].loop else None
            assert row is None or 0 <= low(row) <= high(row) < read.args[0].shape[2]
