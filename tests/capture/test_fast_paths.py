import pytest
import torch
from support import assert_matches_eager
from torch import nn


def test_attention_has_the_strides_of_the_fused_path():
    attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    assert_matches_eager(lambda x: attention(x, x, x), torch.randn(2, 5, 8))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("hidden", [slice(3, None), slice(1, 2)])
def test_encoder_treats_padded_positions_as_eager_does(hidden):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    padding = torch.zeros(2, 5, dtype=torch.bool)
    padding[1, hidden] = True
    assert_matches_eager(lambda x, mask: encoder(x, src_key_padding_mask=mask), torch.randn(2, 5, 8), padding)
