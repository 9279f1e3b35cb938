import pytest
import torch

from firesteel.bench import networks


@pytest.mark.parametrize(("ours", "theirs"), [("resnet", "resnet50"), ("densenet", "densenet121")])
def test_the_defaults_have_torchvisions_parameters(ours, theirs):
    models = pytest.importorskip("torchvision.models")
    with torch.device("meta"):
        pair = getattr(networks, ours)(), getattr(models, theirs)()
    assert [p.shape for p in pair[0].parameters()] == [p.shape for p in pair[1].parameters()]


@pytest.mark.parametrize("make", [networks.resnet, networks.densenet])
def test_activations_stay_well_inside_the_range_of_float16(make):
    torch.manual_seed(0)
    model, x = make(), torch.randn(2, 3, 64, 64)
    assert not model.training
    with torch.no_grad():
        for layer in model:
            x = layer(x)
            assert x.std() > 0.1 and x.abs().max() < 500
    assert (x[0] - x[1]).abs().max() > 0.01 * x.abs().max()  # the input still matters
