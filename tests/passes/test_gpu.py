"""The graph passes for a GPU. They need neither a GPU nor Triton; `tests/cuda` runs what comes out of them."""

import pytest
import torch
import torch.nn.functional as F
from plans import graph_of
from torch import nn

from firesteel.ir.dtypes import F16, F32
from firesteel.ir.graph import Map
from firesteel.ir.target import TF32_CONV, TF32_MATMUL, gpu_target
from firesteel.ir.tiling import allows_tf32, narrowest
from firesteel.passes.gpu import choose_precisions, stage_filters


def products(graph):
    return [node.body for node in graph.nodes if isinstance(node, Map) and node.body.op == "dot"]


def stored(graph):
    return [node.result.dtype for node in graph.nodes if isinstance(node, Map) and node.stored]


def convolution_then_product(x, filters, matrix):
    return F.conv2d(x, filters) @ matrix


def operands(dtype):
    return [torch.randn(shape, dtype=dtype) for shape in ((1, 4, 10, 10), (8, 4, 3, 3), (8, 8))]


@pytest.mark.parametrize("features", [[], [TF32_CONV], [TF32_MATMUL], [TF32_CONV, TF32_MATMUL]], ids=str)
def test_each_kind_of_product_follows_its_own_tf32_setting(features):
    graph = choose_precisions(graph_of(convolution_then_product, *operands(torch.float32)), gpu_target(80, features))
    assert [*map(allows_tf32, products(graph))] == [TF32_CONV in features, TF32_MATMUL in features]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_only_float32_becomes_tf32(dtype):
    target = gpu_target(80, [TF32_CONV, TF32_MATMUL])
    graph = choose_precisions(graph_of(convolution_then_product, *operands(dtype)), target)
    assert [*map(allows_tf32, products(graph))] == [False, False]


def test_a_padded_copy_of_halves_stays_in_halves():
    graph = graph_of(lambda x, filters: F.conv2d(x, filters, padding=1), *operands(torch.float16)[:2])
    chosen = choose_precisions(graph, gpu_target(80))
    assert (stored(graph), stored(chosen)) == ([F32], [F16])
    (before,), (after,) = products(graph), products(chosen)
    assert [narrowest(*x.args[:2])[0].dtype for x in (before, after)] == [F32, F16]
    assert after.dtype == F32  # the sum itself is no narrower


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_filters_are_copied_with_their_channels_adjacent(dtype):
    graph = graph_of(F.conv2d, *operands(dtype)[:2])
    staged = stage_filters(graph)
    (copy,) = {node.result for node in staged.nodes} - {node.result for node in graph.nodes}
    assert (copy.shape, copy.strides) == ((8, 3, 3, 4), (36, 12, 4, 1))
    assert copy.dtype == (F16 if dtype == torch.float16 else F32)
    assert narrowest(products(staged)[0].args[1])[0].args[0] == copy


def test_filters_stay_where_a_copy_would_not_pay():
    x, filters, matrix = operands(torch.float32)
    for graph in (
        graph_of(F.conv2d, x, filters.contiguous(memory_format=torch.channels_last)),
        graph_of(F.conv2d, x[..., :4, :4], filters),  # four rows
        graph_of(nn.Conv2d(4, 8, 3), x),  # prepared once, as under `freeze`
        graph_of(torch.matmul, torch.randn(64, 8), matrix),
    ):
        assert stage_filters(graph).nodes == graph.nodes
