"""Kernels touch no memory outside their tensors, and survive sizes far from the example's."""

import pytest
import torch
import torch.nn.functional as F
from plans import algorithms, on_each_target, plan_of
from support import assert_calls_match, assert_matches_eager, assert_same, fenced, threads

import firesteel


def whole(*shape):
    return torch.randint(-2, 3, shape).float()


def assert_stays_inside(function, calls, **options):
    compiled = firesteel.compile(function, strict=True, **options)
    for args in calls:
        for at_end in (True, False):
            assert_same(compiled(*(fenced(x, at_end) for x in args)), function(*args))


@on_each_target
def test_a_tail_that_is_empty_at_run_time_loads_nothing(target):
    def stretch(x, y):
        return x[torch.arange(y.size(0)) // 16] + y, x.repeat_interleave(16)[: y.size(0)] * y

    assert_stays_inside(stretch, [(whole(3), whole(n)) for n in (41, 48)], dynamic=True, target=target)


@on_each_target
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.uint8])
def test_a_masked_load_stays_masked_under_a_masked_sum(target, dtype):
    calls = [(whole(5).to(dtype), whole(48, 5).to(dtype))]
    assert_stays_inside(lambda x, w: (F.linear(x.relu(), w), (w * x).sum(1, dtype=dtype)), calls, target=target)


@on_each_target
def test_columns_past_the_edge_of_a_tile_load_nothing(target):
    def product(x, w):
        return torch.einsum("iab,baj->ij", x, w.repeat_interleave(16, 2)[..., :-3])

    calls = [(whole(9, a, b), whole(b, a, n)) for a, b, n in ((4, 6, 7), (3, 2, 5), (3, 2, 2))]
    assert_stays_inside(product, calls, dynamic=True, target=target)


@on_each_target
def test_a_symbolic_size_may_be_zero(target):
    def rest(x):
        y = x[:, 3:]
        return y.sum(1), y.sort().values, y @ y.t(), y.t().flatten() + 1, y.cumsum(1), F.pad(y, (1, 1)), y.tile(2)

    with threads(3):
        calls = [(whole(*shape),) for shape in ((300, 170), (5, 3), (2, 4))]
        assert_stays_inside(rest, calls, dynamic=True, target=target)


def test_a_schedule_for_a_small_example_serves_large_sizes():
    def products(x):
        return x.relu() @ x.t(), x.t() @ x, x.t().contiguous(), x.sort().values

    compiled = assert_matches_eager(products, whole(4, 5), dynamic=True)
    assert_calls_match(compiled, products, whole(300, 1100))


def test_a_very_deep_product_fits_the_stack():
    assert_matches_eager(lambda x, w: x.relu() @ w.abs(), whole(7, 300_001), whole(300_001, 9))


@on_each_target
def test_a_tail_of_one_strided_element_loads_only_that(target):
    assert_stays_inside(lambda x: x.diff() * 2, [(whole(91)[::3],)], target=target)


@on_each_target
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int16, torch.int8])
def test_a_narrowed_tail_of_one_element_stores_only_that(target, dtype):
    def fill(rows, x):
        rows[:, :33] = x

    assert_matches_eager(fill, torch.ones(600, 40, dtype=dtype), whole(600, 33), target=target)


@on_each_target
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_short_rows_of_a_long_formula_run_as_one_axis(target, dtype):
    def formula(x, column, row):
        return torch.erf(torch.sin(x * row) + torch.cos(column)).exp().tanh().log1p().atan().sinh()

    args = [torch.rand(shape, dtype=dtype) for shape in ((700, 9), (700, 1), (9,))]
    args[1] = args[1].expand(700, 9).contiguous()
    assert algorithms(plan_of(formula, *args, target=target)) == ["flattened"]
    assert_stays_inside(formula, [args], target=target)


@on_each_target
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8])
def test_lanes_at_a_wide_stride_stop_at_the_tail(target, dynamic, dtype):
    def ends(x):
        first, last = x[:, 0].double(), x[:, -1].float()
        return (first.exp() * first.sin()).float(), last.tanh() * last.cos(), (last * 2).exp2().sum()

    shapes = [(37, 7), (2, 2), (16, 3), (65, 40)] if dynamic else [(37, 7)]
    assert_stays_inside(ends, [(whole(*shape).abs().to(dtype),) for shape in shapes], dynamic=dynamic, target=target)


@on_each_target
@pytest.mark.parametrize("dynamic", [False, True])
def test_column_sums_mask_only_their_last_strip(target, dynamic):
    shapes = [(700, 1000), (650, 1024), (900, 963)]
    assert_stays_inside(lambda x: x.sum(0), [(whole(*shape),) for shape in shapes], dynamic=dynamic, target=target)
