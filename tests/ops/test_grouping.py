import math

import pytest
import torch
from operands import assert_each_matches, assert_raises_like_eager, each_dtype, sample
from plans import algorithms, graph_of, plan_of
from support import assert_matches_eager, assert_same

import firesteel
from firesteel.ir.quantized import QUANTIZE, Calibration
from firesteel.passes.quantization import quantize


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


@each_dtype([torch.float32, torch.float64])
def test_a_histogram_puts_its_edges_where_eager_does(dtype):
    edges = torch.linspace(-1.3, 2.9, 24, dtype=dtype)
    others = torch.tensor([math.nan, math.inf, -math.inf, 1e30, 0, 1, 2, 3], dtype=dtype)
    x = torch.cat([edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1), others]).view(8, 10).t()
    functions = [
        lambda x: (x.histc(23, -1.3, 2.9), x.histc(4, 0, 3), x.histc(1, 0, 1)),
        lambda x: (x[0, 0].histc(3, -2, 2), x[:0].histc(3, -2, 2)),
    ]
    assert_each_matches(functions, x)


def test_a_histogram_of_the_datas_own_range_is_left_to_eager():
    assert assert_matches_eager(lambda x: x.histc(5), sample(30), strict=False).report().fallbacks


@each_dtype([torch.float32, torch.bfloat16])
@pytest.mark.parametrize("example", [3, 9, 40], ids=["rows", "pairs", "blocks"])
def test_one_variant_multiplies_groups_of_any_sizes(dtype, example):
    weight = sample(4, 24, 32, dtype=dtype)

    def both_layouts(x, ends):
        return torch._grouped_mm(x, weight.mT, ends), torch._grouped_mm(x[:, :24], weight, ends)

    fast = firesteel.compile(both_layouts, strict=True, dynamic=True)
    for rows in (example, 2, 17, 33):
        cuts = torch.randint(0, rows + 1, (3,)).sort().values.tolist()
        for ends in (offsets(*cuts, rows), offsets(0, 0, 0, rows), offsets(1, rows + 5, rows + 5, rows + 9)):
            x = sample(rows, 32, dtype=dtype)
            assert_same(fast(x, ends), both_layouts(x, ends))
    assert fast.report().variants == 1


def test_bad_groups_raise():
    assert_raises_like_eager(torch._grouped_mm, sample(5, 6), sample(2, 6, 4), offsets(2, 5))
    assert_raises_like_eager(torch._grouped_mm, sample(5, 4), sample(2, 4, 4), offsets(2, 3, 5))
    with pytest.raises(RuntimeError, match="nor decrease"):
        firesteel.compile(torch._grouped_mm, strict=True)(sample(5, 4), sample(3, 4, 4), offsets(3, 1, 5))


@pytest.mark.parametrize("rows", [2, 200])
def test_the_chosen_matrices_are_read_in_place_or_quantised(rows):
    weight, args = sample(8, 128, 256), (sample(rows, 256), offsets(0, 1, 1, 1, 1, 1, 1, rows))

    def experts(x, ends):
        return torch._grouped_mm(x, weight.mT, ends)

    assert "matvec" in algorithms(plan_of(experts, *args))
    assert [x.operator for x in quantize(graph_of(experts, *args), 8, ["input"] * 9, Calibration()).recipes] == [
        QUANTIZE
    ]
    got, want = firesteel.compile(experts, strict=True, quantize="int8")(*args), experts(*args)
    assert 0 < (got - want).norm() < 0.02 * want.norm()


def test_the_picks_of_a_top_k_are_sorted_into_groups():
    def route(scores):
        picks = scores.topk(2).indices.flatten()
        groups, order = picks.sort()
        return groups, picks[order], order.sort(stable=True).values

    assert_matches_eager(route, sample(30, 4))
    assert assert_matches_eager(lambda x: x.argsort(), sample(60, dtype=torch.int64), strict=False).report().fallbacks
