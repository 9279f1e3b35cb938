import pytest
import torch
import torch.nn.functional as F
from quantizing import BOUNDS, error, parameter

import firesteel
from firesteel.driver.options import resolve_options
from firesteel.inspection.program import plan_program

pytestmark = pytest.mark.usefixtures("no_grad")
PICKS = torch.tensor([2, 0, 2, 1, 0])

# A program of `x` and `w`, and their shapes.
QUANTISED = {
    "odd sizes": (F.linear, (5, 75), (37, 75)),
    "transposed, as GPT-2's": (lambda x, w: torch.addmm(x[0, :48], x, w), (5, 64), (64, 48)),
    "on the left": (lambda x, w: (w @ x).relu(), (64, 20), (48, 64)),
    "times a vector": (lambda x, w: w @ x, (64,), (48, 64)),
    "along both axes": (lambda x, w: x @ w + x @ w.t(), (3, 48), (48, 48)),
    "whole panels": (lambda x, w: F.linear(x, w[16:40]), (5, 64), (48, 64)),
    "chunks": (lambda x, w: sum(F.linear(x, part) for part in w.chunk(3)), (2, 3, 64), (60, 64)),
    "every other column": (lambda x, w: F.linear(x, w[1::2]), (5, 64), (48, 64)),
    "concatenated": (lambda x, w: F.linear(x, torch.cat([w, w * 2])), (5, 64), (20, 64)),
    "heads as axes": (lambda x, w: torch.einsum("bi,hoi->bho", x, w.view(3, 20, 64)), (5, 64), (60, 64)),
    "heads in the epilogue": (lambda x, w: (x @ w) * x[0, :3, None].expand(3, 20).flatten(), (5, 64), (64, 60)),
    "divided epilogue": (lambda x, w: (x @ w) + x[:, :3].repeat_interleave(20, 1), (5, 64), (64, 60)),
    "transposed result": (lambda x, w: (x @ w).t().contiguous(), (20, 64), (64, 40)),
    "a stack": (torch.bmm, (3, 5, 64), (3, 64, 20)),
    "a stack with one input": (lambda x, w: x @ w.mT, (5, 64), (3, 20, 64)),
    "one of a stack": (lambda x, w: F.linear(x, w[1]), (5, 64), (3, 20, 64)),
    "picked experts": (lambda x, w: w[PICKS + (x[:, 0] > 9)] @ x[..., None], (5, 64), (3, 20, 64)),
}
IN_FLOAT = {
    "a slice of the depth": (lambda x, w: F.linear(x, w[:, :40]), (5, 40), (48, 64)),
    "one column": (lambda x, w: x @ w[3], (5, 64), (48, 64)),
    "a few scattered columns": (lambda x, w: F.linear(x, w[::20]), (5, 64), (48, 64)),
    "a row for each column": (lambda x, w: w[:, None] @ x[..., None], (48, 64), (48, 64)),
}


def planned(function, x_shape, w_shape):
    x, w = torch.randn(x_shape), parameter(*w_shape)

    def program(x):
        return function(x, w)

    return program, x, plan_program(program, (x,), {}, resolve_options({"quantize": "int4"}))


@pytest.mark.parametrize("name", QUANTISED)
def test_a_quantised_product_gets_the_integer_kernel(name):
    program, x, compiled = planned(*QUANTISED[name])
    products = {schedule.algorithm for kernel, schedule in compiled.plan.kernels if kernel.anchor is not None}
    assert products == {"quantized"}
    fast = firesteel.compile(program, quantize="int4", strict=True)
    assert error(fast(x), program(x)) < BOUNDS["int4"] and not fast.report().unquantized


@pytest.mark.parametrize("name", IN_FLOAT)
def test_a_product_that_it_cannot_take_stays_in_float(name):
    (weight,) = planned(*IN_FLOAT[name])[2].stages["graph"].stored_weights
    assert weight.bits is None and weight.bytes_after == weight.bytes_before


def test_a_symbolic_run_of_columns():
    w = parameter(48, 64)

    def program(x):
        return F.linear(x, w[: x.shape[0]]), F.linear(x, w[3 : 3 + x.shape[0]])

    fast = firesteel.compile(program, quantize="int8", strict=True, dynamic=True)
    for x in (torch.randn(20, 64), torch.randn(45, 64), torch.randn(2, 64)):
        assert max(map(error, fast(x), program(x))) < BOUNDS["int8"]
    assert fast.report().variants == 1 and not fast.report().unquantized


def test_last_and_narrow_layers_keep_eight_bits():
    sizes = [(32, 128), (128, 16), (16, 32), (32, 32), (32, 32)]
    model = torch.nn.Sequential(*(torch.nn.Linear(*pair) for pair in sizes))
    graph = plan_program(model, (torch.randn(32),), {}, resolve_options({"quantize": "int4"})).stages["graph"]
    assert [x.bits for x in sorted(graph.stored_weights, key=lambda x: x.name)] == [4, 8, None, 4, 8]
