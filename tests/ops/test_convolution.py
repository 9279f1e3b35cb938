import pytest
import torch
import torch.nn.functional as F
from support import assert_calls_match, assert_matches_eager
from torch import nn

import firesteel

aten = torch.ops.aten


def assert_layers_match(layers, x, **options):
    return assert_matches_eager(lambda x: [layer(x) for layer in layers], x, **options)


@pytest.mark.parametrize("target", [None, "avx2"])
def test_strided_padded_dilated_and_grouped(target):
    layers = [
        nn.Conv2d(18, 35, 1),
        nn.Conv2d(18, 16, 3, padding=1, bias=False),
        nn.Conv2d(18, 7, (2, 5), stride=(2, 3), padding=(0, 3), dilation=(3, 1)),
        nn.Conv2d(18, 40, 3, padding=2, groups=2),
        nn.Conv2d(18, 12, 3, stride=2, groups=6),
        nn.Conv2d(18, 18, 3, stride=2, padding=1, groups=18),
        nn.Conv2d(18, 36, 5, padding=2, groups=18),
        nn.Conv2d(18, 1, (2, 4), padding="same"),
    ]
    assert_layers_match(layers, torch.randn(2, 18, 9, 11), target=target)


@pytest.mark.parametrize("target", [None, "avx2"])
def test_a_chain_stays_channels_last_inside(target):
    model = nn.Sequential(
        *(nn.Conv2d(3, 24, 7, stride=2, padding=3), nn.BatchNorm2d(24), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(24, 64, 3, padding=1), nn.ReLU6(), nn.Conv2d(64, 64, 3, padding=1, groups=64)),
        *(nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 64, 3, padding=1, groups=2), nn.Conv2d(64, 19, 1)),
    )
    assert_matches_eager(model.eval(), torch.randn(1, 3, 57, 61), target=target)


def test_transposed():
    layers = [
        nn.ConvTranspose2d(10, 17, 4, stride=2, padding=1),
        nn.ConvTranspose2d(10, 6, 3, stride=2, padding=1, output_padding=1, groups=2),
        nn.ConvTranspose2d(10, 5, (1, 3), stride=(3, 1), padding=(0, 2)),
        nn.ConvTranspose2d(10, 10, (3, 2), stride=(2, 4), dilation=(3, 2), groups=10),
    ]
    assert_layers_match(layers, torch.randn(2, 10, 5, 6))


def test_sequences_volumes_and_unbatched_inputs():
    lines = [nn.Conv1d(9, 5, 3, stride=2, padding=1), nn.ConvTranspose1d(9, 4, 5, stride=3)]
    volume = nn.Conv3d(9, 6, (2, 3, 1), padding=(1, 0, 1))
    assert_matches_eager(
        lambda x: ([layer(y) for layer in lines for y in (x[:, :, 0, 0], x[0, :, 0, 0])], volume(x)),
        torch.randn(2, 9, 3, 4, 7),
    )


def test_channels_last_operands_give_a_channels_last_result():
    def both(x, w):
        return F.conv2d(x.to(memory_format=torch.channels_last), w), F.conv2d(
            x, w.to(memory_format=torch.channels_last)
        )

    assert_matches_eager(both, torch.randn(2, 8, 5, 5), torch.randn(4, 8, 2, 2))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 1e-2)])
def test_other_dtypes(dtype, tolerance):
    layers = [nn.Conv2d(8, 8, 3, padding=1, groups=groups).to(dtype) for groups in (1, 2, 8)]
    assert_layers_match(layers, torch.randn(1, 8, 6, 5).to(dtype), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("transposed", "groups", "stride"), [(False, 1, 2), (False, 2, 1), (False, 8, 2), (True, 1, 2)]
)
def test_gradients(transposed, groups, stride):
    x, w = torch.randn(2, 8, 7, 6), torch.randn(8, 8 // groups, 3, 3)
    geometry = ([stride] * 2, [1, 1], [1, 1], transposed, [0, 0], groups)
    grad = torch.randn_like(aten.convolution(x, w, None, *geometry))
    assert_matches_eager(lambda *operands: aten.convolution_backward(*operands, [8], *geometry, [True] * 3), grad, x, w)


def test_one_variant_serves_every_batch_and_image_size():
    model = nn.Sequential(nn.Conv2d(3, 16, 3, stride=2, padding=1), nn.MaxPool2d(2), nn.Conv2d(16, 5, 3, padding=1))
    compiled = firesteel.compile(model, strict=True, dynamic=True)
    for shape in [(2, 3, 17, 20), (5, 3, 30, 13)]:
        assert_calls_match(compiled, model, torch.randn(shape))
    assert compiled.report().variants == 1


def test_wrong_channels_raise_eagers_error():
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        firesteel.compile(nn.Conv2d(3, 4, 1))(torch.randn(1, 2, 5, 5))
