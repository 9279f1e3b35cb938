import pytest
import torch

from firesteel.ir import winograd


def transformed_correlation(side, tiles, filters, dtype):
    """One output tile for each of `tiles` and `filters`. As in a kernel, only the filter is prepared in float64."""
    b, g, a = (torch.tensor(m[side], dtype=torch.float64) for m in (winograd.INPUT, winograd.FILTER, winograd.OUTPUT))
    b, a = b.to(dtype), a.to(dtype)
    products = torch.einsum("ncij,kcij->nkij", b @ tiles.to(dtype) @ b.T, (g @ filters @ g.T).to(dtype))
    return a @ products @ a.T


@pytest.mark.parametrize(
    ("side", "dtype", "bound"),
    [(2, torch.float64, 1e-14), (4, torch.float64, 1e-14), (2, torch.float32, 5e-7), (4, torch.float32, 1.3e-6)],
)
def test_matrices_reproduce_a_correlation(side, dtype, bound):
    tiles, filters = torch.randn(32, 128, side + 2, side + 2).double(), torch.randn(16, 128, 3, 3).double()
    want = torch.nn.functional.conv2d(tiles, filters)
    got = transformed_correlation(side, tiles, filters, dtype)
    assert (got - want).norm() < bound * want.norm()


@pytest.mark.parametrize("side", [2, 4])
def test_float32_holds_the_transforms_that_kernels_apply(side):
    for matrix in (winograd.INPUT[side], winograd.OUTPUT[side]):
        exact = torch.tensor(matrix, dtype=torch.float64)
        assert torch.equal(exact.float().double(), exact)
