import pytest
import torch
from operands import (
    DTYPES,
    assert_each_matches,
    assert_each_matches_at_any_size,
    assert_raises_like_eager,
    each_dtype,
    sample,
)


@each_dtype(DTYPES)
def test_conversion_to_every_dtype(dtype):
    x = torch.tensor([0, 1, -1, 2.7, -2.7, 0.4, 127, 200, -129, 1000.5]).to(dtype)
    assert_each_matches([lambda x: [x.to(other) for other in DTYPES]], x, rtol=0, atol=0)


def test_copies_keep_or_change_the_layout():
    functions = [
        torch.clone,
        torch.zeros_like,
        lambda x: x.contiguous(),
        lambda x: x[:, :, ::2].double(),
        lambda x: x.mT.contiguous(memory_format=torch.channels_last),
        lambda x: torch.full_like(x, 3, dtype=torch.int8, memory_format=torch.contiguous_format),
        lambda x: torch.empty_like(x).copy_(x[0].long()),
        lambda x: (x.clone().fill_(2), x.clone().fill_(x[0, 0, 0, 0]), x.clone().zero_()),
        lambda x: torch.empty_strided((2, 3), (1, 2)).fill_(1) + x[0, 0, 0, 0],
    ]
    assert_each_matches(functions, sample(2, 4, 5, 3).permute(0, 3, 1, 2))


def test_new_tensors_take_any_size():
    functions = [
        lambda x: (torch.zeros(x.shape), x.new_ones(x.shape[1], 2), torch.full(x.shape, True), x.new_full((2,), 7)),
        lambda x: (torch.arange(x.shape[1]), torch.arange(x.shape[1], -3, -2, dtype=torch.float32)),
        lambda x: torch.eye(*x.shape),
        lambda x: torch.full((2,), x.shape[0]),
    ]
    assert_each_matches_at_any_size(functions, (sample(3, 5),), (sample(4, 18),))


def test_spaced_values():
    functions = [
        lambda x: torch.linspace(x[0], x[1], 9),
        lambda x: torch.linspace(x[0], 2, 1),
        lambda x: torch.logspace(x[0], x[1], 6, base=2),
        lambda x: torch.arange(0.5, 3, 0.3) + x[0],
    ]
    assert_each_matches(functions, sample(2))


@pytest.mark.parametrize(
    "function",
    [lambda x: x.new_zeros(-1), lambda x: torch.arange(3, 0), lambda x: x.char().fill_(300), lambda x: x[:2].copy_(x)],
)
def test_what_eager_rejects_is_rejected(function):
    assert_raises_like_eager(function, sample(3))
