"""Attention skips the keys that a mask hides, and no result may show it."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from plans import on_each_target
from support import assert_calls_match, assert_same, fenced

import firesteel

attend = F.scaled_dot_product_attention
LOWEST = torch.finfo(torch.float32).min


def operands(queries, keys, dtype=torch.float32):
    return [torch.randn(2, 2, length, 12, dtype=dtype) for length in (queries, keys, keys)]


def patterns(queries, keys):
    i, j = torch.arange(queries)[:, None], torch.arange(keys)
    masks = [j >= 0, j < 0, j < keys // 3, j > keys // 2, j == keys - 1, (i - j).abs() < 9, (i > j + 20) | (j < 2)]
    masks += [(j <= i) & (j > 70), (i // 50 == j // 50) & (i % 7 > 0), torch.rand(queries, keys) < 0.002]
    return [mask.expand(queries, keys).contiguous() for mask in masks]


def forms(mask, dtype=torch.float32):
    bias = torch.randn(mask.shape, dtype=dtype)
    return [mask, *(torch.where(mask, bias, hidden) for hidden in (-inf, torch.finfo(dtype).min, -1e9))]


@on_each_target
@pytest.mark.parametrize(
    ("dynamic", "sizes"), [(False, [(133, 301), (49, 49)]), (True, [(70, 150), (3, 5), (600, 257)])]
)
def test_hidden_runs_and_hidden_rows(target, dynamic, sizes):
    compiled = firesteel.compile(attend, strict=True, dynamic=dynamic, target=target)
    for size in sizes:
        qkv = [fenced(x) for x in operands(*size)]
        for pattern in patterns(*size):
            for mask in forms(pattern):
                assert_same(compiled(*qkv, fenced(mask)), attend(*qkv, mask))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_sequence_has_its_own_padding(dtype):
    compiled, qkv = firesteel.compile(attend, strict=True), operands(40, 200, dtype)
    for lengths in ([200, 17], [0, 129], [100, 1]):
        for mask in forms(torch.arange(200) < torch.tensor(lengths).view(2, 1, 1, 1), dtype):
            assert_calls_match(compiled, attend, *qkv, mask)


@on_each_target
def test_a_mask_that_is_computed_in_the_score(target):
    def windows(q, k, v, starts):
        i, j = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
        return attend(q, k, v, (i - j).abs() < 20), attend(q, k * 2, v, j >= starts.repeat_interleave(16)[:, None])

    qkv, starts = operands(208, 300), torch.arange(13) * 25
    assert_same(firesteel.compile(windows, strict=True, target=target)(*qkv, fenced(starts)), windows(*qkv, starts))


@on_each_target
@pytest.mark.parametrize("number", [nan, inf, -inf])
def test_a_hidden_operand_that_is_not_finite_still_counts(target, number):
    compiled = firesteel.compile(attend, strict=True, target=target)
    for mask in forms(torch.arange(200).expand(70, 200) < 30):
        for spoiled in [2] if mask.dtype == torch.bool else [1, 2, 3]:
            args = [*operands(70, 200), mask.expand(2, 2, 70, 200).clone()]
            args[spoiled][(1, 0, 11, 190) if spoiled == 3 else (1, 0, 190, 11)] = number
            assert_calls_match(compiled, attend, *args)


def test_a_score_may_outweigh_its_mask():
    (q, k, v), compiled = operands(70, 200), firesteel.compile(attend, strict=True)
    for hidden, size in ((-1e4, 1e5), (LOWEST, 3e38)):
        k[0, 1, 150], q[0, 1] = size / 12, 1
        mask = torch.where(torch.arange(200) < 30, hidden * 0.75, hidden).view(1, 200)
        assert_calls_match(compiled, attend, q, k, v, mask, rtol=1e-2, atol=1e-2)


@on_each_target
@pytest.mark.parametrize("length", [100, 600])
def test_a_nan_value_reaches_earlier_queries_as_it_does_in_eager(target, length):
    def causal(q, k, v):
        return attend(q, k, v, is_causal=True)

    q, k, v = operands(length, length)
    v[0, 1, -1, 3] = nan
    assert_calls_match(firesteel.compile(causal, strict=True, target=target), causal, q, k, v)
