import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_eager


@pytest.mark.parametrize(("padding", "corners"), [("zeros", False), ("border", True), ("reflection", False)])
def test_points_inside_and_outside(padding, corners):
    def sampled(x, grid):
        images = [
            F.grid_sample(x[:, :, 0], grid[:, 0, ..., :2], mode, padding, corners) for mode in ("nearest", "bicubic")
        ]
        return images, F.grid_sample(x, grid, "bilinear", padding, corners)

    assert_matches_eager(sampled, torch.randn(2, 3, 3, 4, 5), torch.randn(2, 2, 3, 9, 3))


def test_wild_points_touch_no_memory():
    grid = torch.tensor([torch.nan, 0, 1e30, -1e30, torch.inf, 0.5, 0.1, 0.2]).view(1, 1, 4, 2)
    assert_matches_eager(lambda x, grid: F.grid_sample(x, grid, align_corners=False), torch.randn(1, 2, 4, 5), grid)


def test_affine_grids():
    def grids(theta):
        return F.affine_grid(theta[:, :2, :3], (2, 1, 5, 7), True), F.affine_grid(theta, (2, 1, 1, 3, 6), False)

    assert_matches_eager(grids, torch.randn(2, 3, 4))
