"""Weights that are read in place, and weights that are prepared."""

import copy
import ctypes
import gc
import weakref

import pytest
import torch
from support import assert_same
from torch import nn
from variants import MISS, variant_of

from firesteel import FiresteelError
from firesteel.ir.kernel import Packing
from firesteel.ir.winograd import FILTER
from firesteel.runtime.packing import pack, packed_shape

pytestmark = pytest.mark.usefixtures("no_grad")


def network():
    return nn.Sequential(nn.Conv2d(32, 64, 3), nn.BatchNorm2d(64), nn.Flatten(), nn.Linear(576, 96)).eval()


def pieces_of(variant):
    return [piece for prepared in variant._weights.sets for piece in prepared.pieces]


def image(batch=2):
    return torch.randn(batch, 32, 5, 5)


CHANGES = {
    "one element in place": lambda weight: weight.view(-1)[5].add_(10),
    "through data": lambda weight: weight.data.mul_(2),
    "other data": lambda weight: setattr(weight, "data", torch.rand_like(weight)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_any_weight_takes_effect(change):
    model, x = network(), image()
    variant = variant_of(model, x)
    variant.function(x)
    for weight in model.parameters():
        CHANGES[change](weight)
        assert_same(variant.function(x), model(x), rtol=1e-3, atol=1e-2)
    assert len(variant._weights.sets) == 1


@pytest.mark.parametrize("freeze", [False, True])
def test_weights_of_another_dtype_are_a_miss(freeze):
    model, x = network(), image()
    function = variant_of(model, x, freeze=freeze).function
    function(x)
    model.double()
    assert function(x) is MISS


def test_a_weight_without_memory_is_never_read():
    model, x = network(), image()
    variant = variant_of(model, x)
    variant.function(x)
    model[0].weight.untyped_storage().resize_(0)
    assert variant.function(x) is MISS
    with pytest.raises(FiresteelError, match="lost its memory"):
        variant._weights.prepare_from(model[0].weight)


def test_frozen_weights_change_only_on_refresh():
    model, x = network(), image()
    variant = variant_of(model, x, freeze=True)
    before = variant.function(x)
    model[0].weight.neg_()
    assert_same(variant.function(x), before)
    variant.refresh()
    assert_same(variant.function(x), model(x))


def test_refresh_finds_a_write_through_a_bare_address():
    model, x = network(), image()
    element = ctypes.c_float.from_address(model[0].weight.data_ptr() + 400)
    variant, other = variant_of(model, x), variant_of(model, x)
    variant.function(x), other.function(x)
    element.value += 10
    variant.refresh()
    assert_same(variant.function(x), model(x))


def test_weights_made_in_inference_mode_are_watched():
    with torch.inference_mode():
        model, x = network(), image()
        function = variant_of(model, x).function
        function(x)
        model[0].weight.neg_()
        assert_same(function(x), model(x))


def test_variants_share_prepared_weights_until_the_last_is_dropped():
    model, x = network(), image()
    first, second = variant_of(model, x), variant_of(model, x)
    first.function(x), second.function(x)
    assert pieces_of(first) and pieces_of(first) == pieces_of(second)
    piece = weakref.ref(pieces_of(first)[0])
    del first
    assert piece() is not None
    del second
    assert piece() is None


def test_weights_passed_as_arguments_are_prepared_once_each_and_die_with_them():
    def layer(weight, x):
        return x @ (weight * 2).t()

    weights, x = [torch.randn(96, 576) for _ in range(3)], torch.randn(8, 576)
    variant = variant_of(layer, copy.deepcopy(weights[0]), x, weights=[0], trusted=True)
    for weight in weights * 2:
        assert_same(variant.function(weight, x), layer(weight, x), rtol=1e-3, atol=1e-3)
    gc.collect()
    assert len(variant._weights.sets) == 3
    del weights[0]
    assert len(variant._weights.sets) == 2


@pytest.mark.parametrize("columns", [3, 8, 21, 256])
@pytest.mark.parametrize("tile", [0, *FILTER])
def test_packing_follows_its_definition(columns, tile, monkeypatch):
    monkeypatch.setattr("firesteel.runtime.packing._SHUFFLED_AT_ONCE", 5000)
    weight = torch.randn(3, 2, columns, 5, 3, 3)[1]
    source = weight.permute(0, 3, 4, 2, 1)
    packing = Packing(tuple(source.shape), source.stride(), 0, 1, 8, "float32", tile)
    packed = torch.zeros(packed_shape(packing))
    pack(weight, packing, packed.view(-1))
    if tile:
        matrix = torch.tensor(FILTER[tile], dtype=torch.float32)
        source = torch.einsum("ai,bj,gijdc->gabdc", matrix, matrix, source)
        source = source[..., torch.arange(columns + -columns % 8) % columns]
    want = nn.functional.pad(source, (0, -source.shape[-1] % 8)).unflatten(-1, (-1, 8)).movedim(-2, 1)
    torch.testing.assert_close(packed, want)
