import pytest
import torch
from support import assert_matches_eager
from torch import nn


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "batch_first": True}),
        (nn.LSTM, {"proj_size": 5, "bias": False}),
        (nn.GRU, {"bidirectional": True}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_layers(kind, options):
    assert_matches_eager(kind(6, 18, **options), torch.randn(3, 4, 6))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells_carry_their_state(kind):
    cell = kind(6, 18)
    assert_matches_eager(lambda x: cell(x[1], cell(x[0])), torch.randn(2, 3, 6))
