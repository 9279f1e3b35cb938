import pytest
import torch
import torch.nn.functional as F
from plans import launches

from firesteel.driver.options import resolve_options
from firesteel.inspection.program import plan_program
from firesteel.inspection.roofline import Roofline
from firesteel.inspection.work import Work, work_of


def heaviest(model, *args):
    """The schedule and the work of the launch with the most arithmetic."""
    with torch.no_grad():
        program = plan_program(model, args, {}, resolve_options({}))
    found = [(program.plan.kernels[x.step.kernel][1], work_of(program.plan, x.step)) for x in program.pieces]
    return max(found, key=lambda pair: pair[1].flops)


def test_a_linear_layer_counts_its_products_and_each_byte_once():
    _, work = heaviest(torch.nn.Linear(64, 32, bias=False), torch.randn(8, 64))
    assert work == Work(2 * 8 * 64 * 32, 2 * 8 * 64 * 32, 1.0, 4 * (8 * 64 + 64 * 32 + 8 * 32), 4 * 64 * 32)


def test_a_quantised_layer_counts_its_codes_and_scales():
    model = torch.nn.Sequential(torch.nn.Embedding(100, 64), torch.nn.Linear(64, 32, bias=False))
    with torch.no_grad():
        plan = plan_program(model, (torch.tensor([1, 7, 9]),), {}, resolve_options({"quantize": "int8"})).plan
    lookup, product = filter(None, (work_of(plan, step).weight_bytes for step in launches(plan)))
    assert lookup == 3 * (64 + 4) and product == 32 * (64 + 4 + 4)  # with an offset for each output


def test_a_repeated_launch_counts_every_turn():
    plan = plan_program(torch.nn.GRU(8, 16), (torch.randn(50, 2, 8),), {}, resolve_options({})).plan
    assert sum(work_of(plan, step).flops for step in launches(plan)) == 2 * 50 * 2 * (8 + 16) * 48


def test_winograd_counts_the_multiplications_that_it_does():
    schedule, work = heaviest(torch.nn.Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 32, 32))
    assert work.flops == 2 * 32 * 32 * 64 * 64 * 9
    assert work.flops / work.real_flops == {2: 2.25, 4: 4}[schedule.winograd]


def test_a_depthwise_convolution_counts_its_products():
    _, work = heaviest(torch.nn.Conv2d(32, 32, 3, groups=32), torch.randn(1, 32, 18, 18))
    assert work.flops == 2 * 32 * 16 * 16 * 9


@pytest.mark.parametrize(("causal", "pairs"), [(False, 64 * 64), (True, 64 * 65 // 2)])
def test_attention_counts_the_pairs_that_its_mask_leaves(causal, pairs):
    _, work = heaviest(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=causal), torch.randn(1, 2, 64, 32))
    assert (work.flops, work.real_flops) == (2 * 64 * 64 * 4 * 32, 2 * pairs * 4 * 32)


def test_the_limit_is_that_of_arithmetic_or_of_the_memory_that_holds_the_data():
    roofline = Roofline(100.0, {10: 50.0, 1000: 5.0})
    assert roofline.limit(Work(800, 200, 1.0, 20, 0), 0) == (2.0, "compute")
    assert roofline.limit(Work(0, 0, 1.0, 100, 0), 0) == (2.0, "memory")
    assert roofline.limit(Work(0, 0, 1.0, 100, 50), 2000) == (10.0, "memory")
