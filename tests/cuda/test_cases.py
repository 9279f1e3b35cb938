"""The programs that compilers get wrong, and small networks, through the GPU's kernels."""

import pytest
import torch
from gpu_programs import tolerance
from hard_case_runs import CASES, assert_case_matches_eager
from support import assert_calls_match, assert_matches_eager
from torch import nn

import firesteel
from firesteel.bench.networks import densenet, resnet

in_each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_case_matches_eager(case, device):
    if device.type == "cuda":
        pytest.skip("some of these fail on purpose, and eager's failed assertion on a GPU would end the run")
    assert_case_matches_eager(case, firesteel.compile)


@in_each_dtype
@pytest.mark.parametrize(
    "network", [lambda: resnet((1, 2), 16, 10), lambda: densenet((2, 2), 8, 10)], ids=["res", "dense"]
)
def test_image_network_matches_eager(network, dtype, device):
    x = torch.randn(2, 3, 32, 32).to(device, dtype)
    assert_matches_eager(network().to(device, dtype), x, **tolerance(dtype))


@in_each_dtype
def test_encoder_matches_eager(dtype, device):
    layer = nn.TransformerEncoderLayer(64, 2, 96, activation="gelu", batch_first=True)
    model = nn.Sequential(nn.Embedding(50, 64), nn.LayerNorm(64), layer, nn.Linear(64, 3)).eval()
    assert_matches_eager(model.to(device, dtype), torch.randint(50, (2, 21), device=device), **tolerance(dtype))


@in_each_dtype
def test_bert_matches_eager(dtype, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval().to(device, dtype)
    tokens, mask = torch.randint(50, (2, 21)), (torch.arange(21) < torch.tensor([[21], [13]])).long()
    assert_matches_eager(model, tokens.to(device), mask.to(device), **tolerance(dtype))


def test_the_backend_takes_the_same_path(device, compile_with_backend):
    model, x = resnet((1,), 16, 10).to(device), torch.randn(1, 3, 16, 16, device=device)
    with torch.no_grad():
        torch.testing.assert_close(compile_with_backend(model, strict=True)(x), model(x), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_takes_any_length(kind, strict, device):
    layer = kind(6, 18, bidirectional=True).to(device)
    fast = firesteel.compile(layer, dynamic=True, strict=strict)
    for length, batch in ((3, 2), (5, 4)):
        assert_calls_match(fast, layer, torch.randn(length, batch, 6, device=device))
    assert fast.report().variants == 1 and not fast.report().eager_calls
