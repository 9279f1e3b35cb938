import pytest
import torch
from support import assert_calls_match, assert_matches_eager
from torch import nn

import firesteel


@pytest.mark.parametrize("target", [None, "avx2"])
def test_tiles_and_their_tails(target):
    sizes = [(1, 1, 1), (1, 40, 33), (13, 7, 1), (5, 1, 9), (17, 31, 15), (29, 70, 97), (3, 600, 65)]
    pairs = [(torch.randn(m, k) / k, torch.randn(k, n)) for m, k, n in sizes]
    assert_matches_eager(lambda pairs: [a @ b for a, b in pairs], pairs, target=target)


def test_batches_broadcast_and_operands_may_be_strided():
    def products(a, b, v):
        return a @ b, a @ b[0], a[0, 0] @ b, v @ b, a @ v, v @ v, b.mT @ a.mT, a[..., ::2] @ b[:, ::2]

    assert_matches_eager(products, torch.randn(2, 1, 5, 19), torch.randn(3, 19, 18), torch.randn(19))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32])
def test_scaled_sums(dtype):
    def sums(c, a, b):
        return (
            torch.addmm(c, a[0], b[0], beta=2, alpha=3),
            torch.baddbmm(c[0], a, b, alpha=-1),
            torch.addbmm(c, a, b),
            torch.addmv(c[:, 0], a[0], b[0, :, 0], beta=-2),
            torch.addr(c, a[0, :, 0], b[0, 0]),
        )

    assert_matches_eager(sums, *((torch.randn(shape) * 3).to(dtype) for shape in [(5, 18), (2, 5, 7), (2, 7, 18)]))


def test_a_beta_of_zero_hides_nan():
    operands = torch.full((3, 4), torch.nan), torch.randn(3, 5), torch.randn(5, 4)
    assert_matches_eager(lambda c, a, b: torch.addmm(c, a, b, beta=0), *operands)


def test_empty_operands():
    assert_matches_eager(lambda a, b: (a @ b, b.T @ b, b @ b.T), torch.randn(3, 0), torch.randn(0, 4))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_are_summed_in_float32(dtype):
    assert_matches_eager(nn.Linear(300, 21).to(dtype), torch.randn(2, 5, 300).to(dtype), rtol=1e-2, atol=1e-3)


def test_bilinear():
    assert_matches_eager(nn.Bilinear(5, 7, 9), torch.randn(2, 3, 5), torch.randn(2, 3, 7))


def test_one_variant_serves_every_length():
    layer = nn.Linear(20, 35)
    compiled = firesteel.compile(lambda x: layer(x) @ layer(x).mT, strict=True, dynamic=True)
    for batch, length in [(3, 9), (2, 2), (4, 37)]:
        assert_calls_match(compiled, lambda x: layer(x) @ layer(x).mT, torch.randn(batch, length, 20))
    assert compiled.report().variants == 1


def test_mismatched_sizes_raise_eagers_error():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        firesteel.compile(torch.matmul)(torch.randn(2, 3), torch.randn(4, 2))
