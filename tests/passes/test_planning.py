import torch
from plans import algorithms, launches, plan_of
from support import assert_matches_eager
from torch import nn


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(8, 16, 1)
        self.layers = nn.ModuleList(nn.Conv2d(16 * count, 16, 1) for count in (1, 2, 3))

    def forward(self, x):
        features = [self.stem(x)]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1).relu()))
        return torch.cat(features, 1).mean((2, 3))


def test_a_growing_concatenation_copies_nothing():
    model, x = Dense().eval(), torch.randn(2, 8, 7, 7)
    assert algorithms(plan_of(model, x)) == ["matmul"] * 4 + ["loops"]
    assert_matches_eager(model, x)


def test_a_piece_outlives_a_write_to_the_whole():
    def program(x):
        piece = x + 1
        whole = torch.cat([piece, piece, x])
        whole[::2] = 0
        return whole * 2, piece * 2

    assert_matches_eager(program, torch.randn(21))


def test_equal_layers_are_built_once_and_share_two_slots():
    model = nn.Sequential(*(layer for _ in range(20) for layer in (nn.Linear(32, 32), nn.Tanh())))
    plan = plan_of(model, torch.randn(16, 32))
    assert (len(launches(plan)), len(plan.kernels), plan.arena_bytes) == (20, 1, 2 * 16 * 32 * 4)


def test_slices_at_different_places_share_a_kernel():
    def program(x, w):
        state = x[0] @ w
        for row in x[1:]:
            state = state @ w + row
        return state

    assert len(plan_of(program, torch.randn(9, 4, 16), torch.randn(16, 16)).kernels) == 2


def test_a_precomputed_value_is_never_returned_or_written_itself():
    weight = nn.Parameter(torch.randn(5), requires_grad=False)

    def program(x):
        written = weight * 2
        written[1:] += x
        return weight + 1, written

    compiled = assert_matches_eager(program, torch.randn(4))
    compiled(torch.randn(4))[0].zero_()
    torch.testing.assert_close(compiled(torch.ones(4)), program(torch.ones(4)))
