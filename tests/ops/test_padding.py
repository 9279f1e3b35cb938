import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_eager

aten = torch.ops.aten


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_modes(mode):
    def pads(x):
        last = x.to(memory_format=torch.channels_last)
        return F.pad(x, (3, 2, 0, 1), mode), F.pad(last, (1, 1, 2, 2), mode), F.pad(x[0], (4, -2), mode)

    assert_matches_eager(pads, torch.randn(2, 3, 4, 19))


def test_constants_and_cuts():
    def pads(x):
        return F.pad(x, (2, -3, 1, 0), value=-torch.inf), F.pad(x.T, (-1, 0)), F.pad(x[:0] > 0, (0, 0, 1, 1), value=1)

    assert_matches_eager(pads, torch.randn(4, 19))


def test_gradients():
    def gradients(grad, x):
        return aten.reflection_pad2d_backward(grad, x, (2, 1, 0, 3)), aten.replication_pad2d_backward(
            grad, x, (2, 1, 0, 3)
        )

    assert_matches_eager(gradients, torch.randn(2, 3, 7, 21), torch.randn(2, 3, 4, 18))


def test_patches_there_and_back():
    def patches(x):
        geometry = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": 1, "stride": (1, 2)}
        cut = F.unfold(x, **geometry)
        return cut, F.fold(cut, x.shape[2:], **geometry)

    assert_matches_eager(patches, torch.randn(2, 3, 5, 9))
