import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_eager

import firesteel

aten = torch.ops.aten


@pytest.mark.parametrize("target", [None, "avx2"])
def test_layer_rms_and_group_norm(target):
    def norms(x, w, b):
        by_channel = w[:6], b[:6]
        return (
            F.layer_norm(x, (37,), w, b),
            aten.native_layer_norm(x, (5, 37), None, None, 1e-3),
            F.rms_norm(x, (37,), w),
            F.group_norm(x, 2, *by_channel),
            F.group_norm(x.to(memory_format=torch.channels_last), 3),
        )

    assert_matches_eager(norms, torch.randn(2, 6, 5, 37), torch.randn(37), torch.randn(37), target=target)


def test_a_large_mean_costs_no_digits():
    x = torch.randn(3, 500) + 1000
    got = firesteel.compile(lambda x: F.layer_norm(x, (500,)), strict=True)(x)
    torch.testing.assert_close(got.double(), F.layer_norm(x.double(), (500,)), rtol=0, atol=5e-4)


def test_halves_with_float32_parameters():
    def norm(x, w):
        return aten.native_layer_norm(x, (20,), w, w, 1e-5)

    assert_matches_eager(norm, torch.randn(3, 20).bfloat16(), torch.randn(20), rtol=1e-2, atol=1e-2)


def test_gradients():
    def gradients(grad, x, w):
        _, mean, scale = aten.native_layer_norm(x, (6,), w, w, 1e-5)
        of_layer = aten.native_layer_norm_backward(grad, x, (6,), mean, scale, w, w, [True] * 3)
        _, mean, scale = aten.native_group_norm(x, w, w, 3, 6, 30, 2, 1e-5)
        return of_layer, aten.native_group_norm_backward(grad, x, mean, scale, w, 3, 6, 30, 2, [True] * 3)

    assert_matches_eager(gradients, torch.randn(3, 6, 5, 6), torch.randn(3, 6, 5, 6), torch.randn(6))


def test_weight_norm():
    assert_matches_eager(aten._weight_norm_interface, torch.randn(4, 3, 5), torch.randn(4, 1, 1))
