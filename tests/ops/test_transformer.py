import pytest
import torch
from support import assert_matches_eager
from torch import nn

aten = torch.ops.aten


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_encoder_layer(norm_first):
    layer = nn.TransformerEncoderLayer(16, 2, 24)
    attention = [*layer.self_attn.parameters()]
    rest = [weight for part in (layer.norm1, layer.norm2, layer.linear1, layer.linear2) for weight in part.parameters()]

    def encode(x, padding):
        return aten._transformer_encoder_layer_fwd(
            x, 16, 2, *attention, norm_first, norm_first, 1e-5, *rest, padding, 1
        )

    assert_matches_eager(encode, torch.randn(2, 7, 16), torch.arange(7) >= torch.tensor([[7], [4]]))


def test_fused_attention_gives_its_weights_and_nan_for_a_hidden_row():
    weights = [*nn.MultiheadAttention(16, 4).parameters()]
    mask = torch.ones(5, 5, dtype=torch.bool).triu()
    assert_matches_eager(
        lambda x, mask: aten._native_multi_head_attention(x, x, x, 16, 4, *weights, mask, True, True, 0),
        torch.randn(2, 5, 16),
        mask,
    )


def test_the_whole_module():
    model = nn.Transformer(16, 2, 1, 1, 24, batch_first=True).eval()
    assert_matches_eager(model, torch.randn(2, 6, 16), torch.randn(2, 5, 16))
