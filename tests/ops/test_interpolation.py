import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_eager

aten = torch.ops.aten


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_picks_eagers_pixels(mode):
    def resized(x):
        factors = [F.interpolate(x, scale_factor=factor, mode=mode) for factor in (2, 1.05, 0.6)]
        return factors, F.interpolate(x, (7, 150), mode=mode), F.interpolate(x[0], 82, mode=mode)

    assert_matches_eager(resized, torch.randn(1, 3, 14, 6), rtol=0, atol=0)


@pytest.mark.parametrize("corners", [False, True])
def test_smooth_modes(corners):
    def resized(x):
        last = x.to(memory_format=torch.channels_last)
        return (
            F.interpolate(x[0], 23, mode="linear", align_corners=corners),
            F.interpolate(last, scale_factor=2, mode="bilinear", align_corners=corners),
            F.interpolate(x, (1, 20), mode="bicubic", align_corners=corners),
            F.interpolate(x[None], (3, 6, 4), mode="trilinear", align_corners=corners),
        )

    assert_matches_eager(resized, torch.randn(2, 5, 6, 9))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing(mode):
    assert_matches_eager(lambda x: F.interpolate(x, (5, 19), mode=mode, antialias=True), torch.randn(1, 2, 17, 11))


def test_gradients():
    def gradients(grad):
        sizes = (8, 18), (2, 3, 4, 7)
        return aten.upsample_nearest2d_backward(grad, *sizes), aten.upsample_bilinear2d_backward(grad, *sizes, False)

    assert_matches_eager(gradients, torch.randn(2, 3, 8, 18))
