import pytest
import torch
import torch.nn.functional as F
from quantizing import BOUNDS, error, parameter
from torch import nn

import firesteel
from firesteel.driver import pipeline
from firesteel.driver.options import resolve_options
from firesteel.inspection.program import plan_program
from firesteel.ir.dtypes import F32, I32, U8
from firesteel.ir.graph import Map
from firesteel.ir.plan import Launch

pytestmark = pytest.mark.usefixtures("no_grad")

# A program of `x` and `w`, and their shapes.
PRODUCTS = {
    "odd sizes": (F.linear, (5, 75), (37, 75)),
    "transposed": (lambda x, w: torch.addmm(x[0, :48], x, w), (5, 64), (64, 48)),
    "on the left": (lambda x, w: w @ x, (64, 20), (48, 64)),
    "times a vector": (lambda x, w: w @ x, (64,), (48, 64)),
    "a slice": (lambda x, w: F.linear(x[:, 3:43], w[1::2, 8:48]), (5, 64), (48, 64)),
    "a stack": (torch.bmm, (3, 5, 64), (3, 64, 20)),
}
CONVOLUTIONS = {
    "three channels": (lambda x, w: F.conv2d(x, w, stride=2, padding=3), (2, 3, 15, 13), (20, 3, 7, 7)),
    "after a ReLU": (lambda x, w: F.conv2d(x.relu(), w, padding=2, dilation=2), (2, 10, 7, 9), (16, 10, 3, 3)),
    "in groups": (lambda x, w: F.conv2d(x, w, padding=1, groups=2), (1, 16, 6, 6), (24, 8, 3, 3)),
    "one axis": (lambda x, w: F.conv1d(x, w, padding=1), (2, 12, 17), (16, 12, 3)),
    "transposed": (lambda x, w: F.conv_transpose2d(x, w, stride=2), (1, 16, 5, 5), (16, 12, 2, 2)),
}
IN_FLOAT = {
    "a short sum": (F.linear, (5, 15), (48, 15)),
    "a few outputs": (F.linear, (5, 64), (7, 64)),
    "a sum that could overflow": (F.linear, (1, 2**16 + 4), (8, 2**16 + 4)),
    "depthwise, with no ranges": (lambda x, w: F.conv2d(x, w, groups=16), (1, 16, 8, 8), (16, 1, 3, 3)),
}


def program_of(function, x_shape, w_shape):
    w = parameter(*w_shape)
    return (lambda x: function(x, w)), torch.randn(x_shape)


def planned(program, x):
    return plan_program(program, (x,), {}, resolve_options({"quantize": "int8"}))


def dtypes_of_sums(program, x):
    nodes = planned(program, x).stages["graph"].nodes
    return {node.body.dtype for node in nodes if isinstance(node, Map) and node.body.op == "dot"}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_sums_integers(name):
    program, x = program_of(*PRODUCTS[name])
    assert dtypes_of_sums(program, x) == {I32}
    assert 0 < error(firesteel.compile(program, quantize="int8", strict=True)(x), program(x)) < BOUNDS["int8"]


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_sums_integers(name, calibrated):
    program, x = program_of(*CONVOLUTIONS[name])
    assert dtypes_of_sums(program, x) == {I32}
    fast = firesteel.compile(program, quantize="int8", strict=True, calibration=[x] if calibrated else None)
    assert 0 < error(fast(x), program(x)) < BOUNDS["int8"] and not fast.report().unquantized


@pytest.mark.parametrize("name", IN_FLOAT)
def test_a_layer_that_it_cannot_take_stays_in_float(name):
    (weight,) = planned(*program_of(*IN_FLOAT[name])).stages["graph"].stored_weights
    assert weight.bits is None


@pytest.mark.parametrize("case", [PRODUCTS["odd sizes"], CONVOLUTIONS["three channels"]])
def test_each_sample_has_a_scale_of_its_own(case):
    program, x = program_of(*case)
    fast = firesteel.compile(program, quantize="int8", strict=True)
    want = fast(x)
    for other in (0.0, 1e20, torch.nan, torch.inf):
        x[0] = other
        got = fast(x)
        assert torch.equal(got[1:], want[1:]) and torch.equal(got[0].isfinite(), program(x)[0].isfinite())


def test_an_input_that_cannot_be_negative_has_256_levels():
    w, x = nn.Parameter(torch.eye(256)), torch.arange(256.0)[None]
    torch.testing.assert_close(firesteel.compile(lambda x: x.relu() @ w, quantize="int8")(x), x)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_state_that_starts_at_zero_may_turn_negative(kind):
    model, x = kind(32, 32), torch.randn(9, 3, 32)
    fast = firesteel.compile(model, quantize="int8", dynamic=True, strict=True)
    assert error(fast(x)[0], model(x)[0]) < BOUNDS["int8"] and len(fast.report().quantized) == 2


def test_a_flattened_image_of_symbolic_size_meets_a_quantised_weight():
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Flatten(), nn.Linear(256, 16))
    quantized, plain = (firesteel.compile(model, quantize=x, dynamic=True, strict=True) for x in ("int8", None))
    for x in (torch.randn(3, 8, 6, 6), torch.randn(5, 8, 4, 10)):
        assert error(quantized(x), model(x)) < BOUNDS["int8"] and error(plain(x), model(x)) < 1e-5
    assert not quantized.report().unquantized


def test_an_integer_may_wrap_round_to_a_negative_one():
    program, x = program_of(lambda x, w: (x.abs() * 100).int().to(torch.int8).float() @ w, (5, 32), (32, 16))
    assert error(firesteel.compile(program, quantize="int8")(x), program(x)) < BOUNDS["int8"]


def test_ranges_move_a_large_channel_into_the_weights():
    sizes = torch.tensor([100.0] + [1.0] * 63)
    w, (x, *examples) = nn.Parameter(torch.randn(32, 64) / sizes), torch.randn(3, 40, 64) * sizes

    def error_with(calibration):
        fast = firesteel.compile(lambda x: F.linear(x, w), (x,), quantize="int8", calibration=calibration)
        assert fast.report().quantized
        return error(fast(x), F.linear(x, w))

    assert error_with(examples) < error_with(None) / 4


def test_a_value_beyond_a_fixed_scale_is_clipped_and_does_not_wrap():
    w, x = nn.Parameter(torch.eye(16).view(16, 16, 1, 1)), torch.linspace(-1, 1, 256).view(1, 16, 4, 4)
    fast = firesteel.compile(lambda x: F.conv2d(x, w), quantize="int8", calibration=[x])
    torch.testing.assert_close(fast(x * 5), (x * 5).clamp(-1.25, 1.25), rtol=0, atol=0.02)


def test_values_stay_in_bytes_between_calibrated_convolutions(monkeypatch):
    stem, last = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 1)
    block = nn.Sequential(nn.Conv2d(16, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1, groups=16))

    def program(x):
        y = stem(x).relu()
        return last((y + block(y)).relu())

    plans, build, x = [], pipeline.building, torch.randn(2, 12, 12, 3).permute(0, 3, 1, 2)
    monkeypatch.setattr(pipeline, "building", lambda plan, *rest: plans.append(plan) or build(plan, *rest))
    fast = firesteel.compile(program, quantize="int8", calibration=[x], strict=True)
    assert error(fast(x), program(x)) < BOUNDS["int8"] and len(fast.report().quantized) == 4
    kernels = [plans[0].kernels[step.kernel][0] for step in plans[0].steps if isinstance(step, Launch)]
    assert [store.value.dtype for kernel in kernels[-4:] for store in kernel.stores] == [U8, U8, U8, F32]


def test_an_embedding_has_a_scale_for_each_row():
    table, ids = nn.Embedding(40, 30), torch.tensor([0, 39, 7])
    table.weight[7] *= 1e6
    fast = firesteel.compile(table, quantize="int8", strict=True)
    assert all(0 < error(got, want) < 0.01 for got, want in zip(fast(ids), table(ids), strict=True))
    with pytest.raises(IndexError):
        fast(ids + 1)
