import pytest
import torch
from support import assert_matches_eager, assert_same
from torch import nn
from torch.nn import functional

import firesteel


@pytest.mark.parametrize(
    ("program", "draws"),
    [
        (nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.Tanh(), nn.Dropout1d(0.5)), {"aten.bernoulli_"}),
        (lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.2), {"aten.bernoulli_"}),
        (lambda x: [torch.native_dropout(x.mT, p, on) for p in (0.3, 1) for on in (True, False)], {"aten.bernoulli_"}),
        (lambda x: x * torch.randn_like(x) + torch.randperm(8), {"aten.randn_like", "aten.randperm"}),
    ],
)
def test_strict_accepts_draws_and_they_follow_the_seed(program, draws, no_grad):
    x, fast = torch.randn(2, 5, 8), firesteel.compile(program, strict=True)
    runs = []
    for function in (fast, program):
        torch.manual_seed(3)
        runs.append([function(x), function(x), torch.rand(2)])
    assert_same(*runs)
    assert {fallback.partition(" ")[0] for fallback in fast.report().fallbacks} == draws


def test_dropout_in_training_has_eagers_gradients(compile_with):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.4)), torch.randn(5, 8)
    runs = []
    for function in (compile_with(model, strict=True), model):
        torch.manual_seed(3)
        runs.append(torch.autograd.grad(function(x).square().sum(), model[0].weight))
    assert_same(*runs)


def test_strict_accepts_a_transform_and_the_report_lists_it():
    (fallback,) = assert_matches_eager(lambda x: torch.fft.rfft(x).abs(), torch.randn(8)).report().fallbacks
    assert fallback.startswith("aten._fft_r2c")


def test_strict_refuses_a_whole_layer_that_is_tagged_as_random():
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    assert torch.Tag.nondeterministic_seeded in flash.tags
    with pytest.raises(firesteel.UnsupportedError, match=r"flash_attention_for_cpu .* has no kernel"):
        firesteel.compile(lambda x: flash(x, x, x), strict=True)(torch.randn(1, 2, 4, 3).mT)
