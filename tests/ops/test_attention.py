import pytest
import torch
import torch.nn.functional as F
from plans import plan_of
from support import assert_calls_match, assert_matches_eager

import firesteel

aten = torch.ops.aten

attend = F.scaled_dot_product_attention


def operands(batch, queries, keys, depth, dtype=torch.float32):
    return [torch.randn(*batch, length, depth).to(dtype) for length in (queries, keys, keys)]


@pytest.mark.parametrize("target", [None, "avx2"])
def test_plain_causal_and_masked(target):
    def forms(q, k, v, bias):
        padding = bias[:1, :1, :1] > -0.5
        return (
            attend(q, k, v, scale=0.3),
            attend(q, k, v, is_causal=True),
            attend(q, k, v, bias),
            attend(q, k, v, padding),
        )

    assert_matches_eager(forms, *operands((2, 3), 19, 37, 20), torch.randn(2, 1, 19, 37), target=target)


def test_long_sequences_and_more_queries_than_keys():
    assert_matches_eager(lambda *qkv: attend(*qkv, is_causal=True), *operands((1, 2), 310, 290, 16))


def test_a_query_that_sees_no_key_gets_zeros():
    mask = torch.rand(6, 7) > 0.5
    mask[0] = False
    assert_matches_eager(
        lambda q, k, v, mask: (attend(q, k, v, mask), attend(q[:, :, :1], k, v, mask[:1])),
        *operands((1, 2), 6, 7, 8),
        mask,
    )


def test_single_queries_keys_and_features():
    cases = [operands((2, 2), *sizes) for sizes in [(1, 21, 8), (5, 1, 8), (4, 6, 1)]]
    assert_matches_eager(lambda cases: [attend(*qkv) for qkv in cases], cases)


def test_grouped_heads_and_the_layout_of_the_queries():
    def grouped(q, k, v):
        return attend(q.transpose(1, 2), k, v, enable_gqa=True), attend(q.transpose(1, 2), k[:, :1], v[:, :1, :, :5])

    assert_matches_eager(grouped, torch.randn(2, 9, 6, 8), torch.randn(2, 2, 11, 8), torch.randn(2, 2, 11, 8))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 2e-2)])
def test_other_dtypes(dtype, tolerance):
    assert_matches_eager(attend, *operands((1, 2), 7, 9, 12, dtype), rtol=tolerance, atol=tolerance)


def test_gradients():
    def both_ways(grad, q, k, v):
        result, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True)
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return result, logsumexp, backward(grad, q, k, v, result, logsumexp, 0.0, True)

    assert_matches_eager(both_ways, torch.randn(2, 3, 9, 8), *operands((2, 3), 9, 9, 8))


def test_one_variant_serves_every_length():
    def causal(x):
        return attend(x, x, x, is_causal=True)

    compiled = firesteel.compile(causal, strict=True, dynamic=True)
    for length in (11, 2, 70):
        assert_calls_match(compiled, causal, torch.randn(1, 3, length, 8))
    assert compiled.report().variants == 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(531, 300), (290, 531)])
def test_blocks_of_queries_that_share_a_task_keep_their_own_sums(queries, keys, dynamic):
    def three_ways(q, k, mask):
        return attend(q, k, k), attend(q, k, k, is_causal=True), attend(q, k, k, mask)

    args = torch.randn(1, 2, queries, 20), torch.randn(1, 2, keys, 20), torch.rand(queries, keys) < 0.8
    assert all(x.row_block > 1 for _, x in plan_of(three_ways, *args).kernels if x.algorithm == "attention")
    assert_matches_eager(three_ways, *args, dynamic=dynamic)
