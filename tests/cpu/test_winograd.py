import pytest
import torch
from plans import algorithms, on_each_target, plan_of
from support import assert_matches_eager
from torch import nn


@on_each_target
@pytest.mark.parametrize(("channels", "side"), [(64, 27), (72, 6)])
def test_nan_and_infinity_reach_only_the_pixels_whose_window_holds_them(target, channels, side):
    conv, x = nn.Conv2d(channels, channels - 6, 3, padding=1), torch.randn(6, channels, side, side)
    for image, special in zip(x, [torch.nan, torch.inf, -torch.inf] * 2, strict=True):
        image[(torch.randint(channels, (2,)), *torch.randint(side, (2, 2)))] = special
    assert "winograd" in algorithms(plan_of(conv, x, target=target))
    assert_matches_eager(conv, x, target=target)
