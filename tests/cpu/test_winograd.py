from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from plans import algorithms, on_each_target, plan_of
from support import assert_matches_eager, assert_same
from torch import nn

import firesteel
from firesteel.cpu.algorithms import Amx, Matmul, Winograd
from firesteel.cpu.contraction import TiledContraction
from firesteel.ir.plan import Prepared

LARGEST = torch.finfo(torch.float32).max
MARKERS = (100.0, 300.0, -9999.0, -1e9, 1e20, LARGEST, -LARGEST)


def with_tile(size):
    def chosen(problem):
        direct = Matmul.default(problem)
        shared = direct and [getattr(direct, name) for name in TiledContraction.__match_args__]
        return direct and replace(Winograd(*shared, winograd=size), row_block=1)

    return patch.object(Winograd, "default", chosen)


@pytest.fixture(params=[2, 4])
def tile(request, tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path))  # the cache's keys do not cover a patch
    monkeypatch.setattr(Amx, "default", lambda _: None)  # it would take bfloat16
    with with_tile(request.param):
        yield request.param


def regions(side):
    """Pixels at each place in a tile and at the edges, rows, columns, blocks, and all that lies around a block."""
    spans = [(at, at + 1) for at in (0, 3, 4, 5, 6, side - 1)] + [(0, side), (2, 7), (5, side)]
    masks = torch.zeros(len(spans), len(spans), side, side, dtype=torch.bool)
    for row, rows in zip(masks, spans, strict=True):
        for mask, columns in zip(row, spans, strict=True):
            mask[slice(*rows), slice(*columns)] = True
    return torch.cat([masks.flatten(0, 1), ~masks[-2:, -2:].flatten(0, 1)])[:, None]


def assert_markers_stay_in_their_windows(conv, x, fast, scale=1.0, markers=MARKERS):
    marked = regions(x.shape[-1])
    clean = F.max_pool2d(marked.float(), 3, 1, 1) == 0
    for marker in markers:
        for channels in (marked, marked & (torch.arange(x.shape[1]) == 5)[:, None, None]):
            given = x.masked_fill(channels, marker * scale)
            with torch.no_grad():
                got, want = (f(given).float().where(clean, 0) / scale for f in (fast, conv))
            assert_same(got, want, **({} if x.dtype == torch.float32 else {"rtol": 2e-2, "atol": 1e-3}))


@on_each_target
@pytest.mark.parametrize(("channels", "side"), [(64, 27), (72, 6)])
def test_nan_and_infinity_reach_only_the_pixels_whose_window_holds_them(target, channels, side):
    conv, x = nn.Conv2d(channels, channels - 6, 3, padding=1), torch.randn(6, channels, side, side)
    for image, special in zip(x, [torch.nan, torch.inf, -torch.inf] * 2, strict=True):
        image[(torch.randint(channels, (2,)), *torch.randint(side, (2, 2)))] = special
    assert "winograd" in algorithms(plan_of(conv, x, target=target))
    assert_matches_eager(conv, x, target=target)


@on_each_target
def test_a_no_data_marker_spoils_no_output_whose_window_misses_it(target, tile):
    conv, x = nn.Conv2d(24, 33, 3, padding=1, bias=False), torch.randn(85, 24, 11, 11)
    assert "winograd" in algorithms(plan_of(conv, x, target=target))
    fast = firesteel.compile(conv, strict=True, target=target)
    for background in (x, x.relu(), torch.ones_like(x), torch.zeros_like(x)):
        assert_markers_stay_in_their_windows(conv, background, fast)
    for scale in (1e-25, 1e22):
        assert_markers_stay_in_their_windows(conv, x * scale, fast, scale, MARKERS[:4])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_markers_in_16_bits(dtype, tile):
    conv, x = nn.Conv2d(32, 32, 3, padding=1).to(dtype), torch.randn(85, 32, 11, 11, dtype=dtype)
    assert "winograd" in algorithms(plan_of(conv, x))
    markers = (-9999.0, torch.finfo(dtype).max)
    assert_markers_stay_in_their_windows(conv, x, firesteel.compile(conv, strict=True), markers=markers)


def test_a_marker_is_found_beside_a_channel_of_another_scale_and_through_sparse_weights(tile):
    conv, x = nn.Conv2d(32, 32, 3, padding=1).requires_grad_(False), torch.randn(85, 32, 11, 11)
    fast = firesteel.compile(conv, strict=True)
    conv.weight[:, 0] /= 1e8
    assert_markers_stay_in_their_windows(conv, torch.cat([x[:, :1] * 1e8, x[:, 1:]], 1), fast)
    nn.init.dirac_(conv.weight)
    assert_markers_stay_in_their_windows(conv, x, fast)


@pytest.mark.parametrize(("channels", "columns", "side"), [(200, 256, 7), (256, 192, 10)])
def test_a_small_image_with_many_channels_keeps_its_filters_untransformed(channels, columns, side):
    conv, x = nn.Conv2d(channels, columns, 3, padding=1, bias=False), torch.randn(1, channels, side, side)
    plan = plan_of(conv, x)
    assert "compact_winograd" in algorithms(plan)
    assert not any(buffer.packing.winograd for buffer in plan.buffers if isinstance(buffer, Prepared))
    fast = firesteel.compile(conv, strict=True)
    for marker in (1.0, 1e9, torch.nan):
        x[0, 5, 1, 2] = marker
        clean = F.max_pool2d((x[:, 5:6] == 1e9).float(), 3, 1, 1) == 0
        with torch.no_grad():
            assert_same(fast(x).where(clean, 0), conv(x).where(clean, 0))
