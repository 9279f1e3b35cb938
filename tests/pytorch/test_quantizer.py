import pytest
import torch
from quantizing import error
from support import assert_matches_eager

from firesteel.ir.quantized import Matrices
from firesteel.pytorch import quantization
from firesteel.pytorch.quantization import dequantize, quantize


def round_trip(weight, bits, balanced):
    return dequantize(*quantize(weight, bits, balanced), bits, weight.shape, weight.stride(), 2, torch.float32)


@pytest.mark.parametrize(("bits", "bound"), [(8, 0.006), (4, 0.09)])
def test_codes_stand_for_the_weight_however_it_is_cut_into_parts(bits, bound, monkeypatch):
    weight = torch.randn(2, 75, 50).mT
    assert error(whole := round_trip(weight, bits, False), weight) < bound
    monkeypatch.setattr(quantization, "_AT_ONCE", 1000)
    assert error(round_trip(weight, bits, False), whole) < bound / 10


def test_balancing_keeps_the_small_weights_on_one_input():
    weight = torch.randn(1, 64, 64)
    weight[..., 5] /= 10
    plain, balanced = (error(round_trip(weight, 4, on)[..., 5].clone(), weight[..., 5].clone()) for on in (False, True))
    assert balanced < 0.15 and plain > 0.5


@pytest.mark.parametrize(("shape", "along"), [((20, 70), 1), ((70, 20), 0), ((3, 40, 17), 1)])
def test_the_rule_of_dequantize_agrees_with_its_operator(shape, along):
    weight = torch.randn(shape)
    parts = quantize(weight.movedim(along, -1).reshape(Matrices.of(shape, along)), 4, True)

    def program(codes, scales, balance):
        return torch.ops.firesteel.dequantize(codes, scales, balance, 4, shape, weight.stride(), along, torch.float32)

    assert error(program(*parts), weight) < 0.1
    assert_matches_eager(program, *parts)


@pytest.mark.parametrize("bits", [8, 4])
def test_codes_lie_as_the_format_says(bits):
    column, group, code, zero = 18, 1, 22, 1 << bits - 1
    weight = torch.zeros(1, 32, 64)
    weight[0, column, 32:] = torch.tensor([3.0 * (-1) ** (code & at).bit_count() for at in range(32)])
    codes, scales, _ = quantize(weight, bits, False)
    assert scales.nonzero().tolist() == [[(column // 16 * 2 + group) * 16 + column % 16]] and scales.sum() == -3 / zero
    want = torch.full((2, 2, bits, 16, 4), 0x80 if bits == 8 else 0x88, dtype=torch.uint8)
    want[column // 16, group, code // 4 % bits, column % 16, code % 4] = 0 if bits == 8 else 0x08
    assert torch.equal(codes, want.flatten())
