"""Whole models take any batch and length with a few variants."""

from dataclasses import replace

import pytest
import torch
from support import assert_calls_match
from variants import MISS, variant_of

import firesteel
from firesteel.backends import backend_of
from firesteel.capture.trace import capture
from firesteel.ir.cost import guess
from firesteel.ir.index import symbol
from firesteel.ir.target import TARGETS

LONGEST = 512
SHAPES = [(4, 4), (1, LONGEST), (8, 2), (1, 2), (3, 17), (2, LONGEST), (7, 129), (1, 64), (5, 511), (2, 2)]


def variants_of(compiled):
    return (compiled.report() if hasattr(compiled, "report") else firesteel.backend_report()).variants


def narrow_bert():
    from transformers import BertConfig, BertModel

    config = BertConfig(vocab_size=99, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=48)
    return BertModel(config).eval()


def sentences(batch, length, padded):
    mask = torch.ones(batch, length, dtype=torch.int64)
    if padded:
        mask[-1, length // 2 :] = 0
    return {"input_ids": torch.randint(1, 99, (batch, length)), "attention_mask": mask}


def assert_bert_matches(compiled, model, inputs):
    torch.testing.assert_close(dict(compiled(**inputs)), dict(model(**inputs)), rtol=2e-4, atol=5e-5)


@pytest.mark.parametrize(("dynamic", "padded"), [(True, True), (True, False), (None, True)])
@torch.no_grad()
def test_bert_takes_any_batch_and_length(compile_with, dynamic, padded):
    model = narrow_bert()
    compiled = compile_with(model, dynamic=dynamic, strict=True)
    for batch, length in SHAPES:
        assert_bert_matches(compiled, model, sentences(batch, length, padded))
    assert variants_of(compiled) <= 4


@torch.no_grad()
def test_marked_length_needs_one_variant(compile_with):
    model = narrow_bert()
    compiled = compile_with(model, strict=True)
    for length in (20, 2, 77, 300):
        inputs = sentences(2, length, padded=True)
        for x in inputs.values():
            torch._dynamo.mark_dynamic(x, 1)
        assert_bert_matches(compiled, model, inputs)
    assert variants_of(compiled) == 1


@torch.no_grad()
def test_resnet_takes_any_batch(compile_with):
    from torchvision.models.resnet import Bottleneck, ResNet

    model = ResNet(Bottleneck, [1, 1, 1, 1], num_classes=10, width_per_group=16).eval()
    compiled = compile_with(model, strict=True)
    for batch in (3, 2, 9):
        x = torch.randn(batch, 3, 40, 40)
        torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(compiled(x), model(x), rtol=2e-4, atol=5e-5)
    assert variants_of(compiled) == 1


def test_sizes_that_move_far_get_one_more_plan_and_a_file_gets_the_largest(tmp_path):
    def program(x):
        return (x.sin() * 2).softmax(-1)

    fast = firesteel.compile(program, dynamic=True, strict=True)
    for rows, replans in ((3, 0), (40, 0), (5000, 1), (4, 1), (20_000, 1), (1000, 1)):
        assert_calls_match(fast, program, torch.randn(rows, 300))
        assert (fast.report().variants, fast.report().replans, fast.report().recompiles) == (1, replans, ())
    fast.save(tmp_path / "program")
    loaded = firesteel.load(tmp_path / "program")
    assert loaded.report().variants == 1 and dict(loaded._variants[0].source.record.hints)[symbol("s0")] == 5000
    for rows in (2, 9000):
        assert_calls_match(loaded, program, torch.randn(rows, 300))


def test_a_small_call_after_a_large_one_gets_its_own_plan():
    fast = firesteel.compile(torch.nn.Softmax(-1), (torch.randn(5000, 300),), dynamic=True)
    assert_calls_match(fast, torch.nn.Softmax(-1), torch.randn(3, 5))
    assert fast.report().replans == 1


def test_a_branch_on_a_number_cannot_pass_for_plans_without_end():
    fast = firesteel.compile(lambda x, n: x * 2 if [0] * int(n) else x, dynamic=True)
    fast(torch.ones(3), torch.tensor(1))
    with pytest.warns(firesteel.FallbackWarning, match="limit"):
        for n in range(1, 20):
            fast(torch.ones(200_000), torch.tensor(n))
    assert fast.report().replans == 1


def test_a_tiny_example_with_several_symbolic_axes_leaves_threads_to_larger_calls():
    def program(x):
        return (x[:, 1:, 0] - x[:, :-1, 0]) / x[:, 1:, 1] + x[:, 1:, 2]

    graph = capture(program, (torch.randn(6, 11, 3).double(),), {}, symbolic=lambda *_: True, strict=True).lower()
    ((kernel, schedule),) = backend_of(replace(TARGETS["avx512"], threads=2)).plan(graph).kernels
    assert guess(schedule.uses_threads(kernel), graph.hints) == 0
    assert guess(schedule.uses_threads(kernel), dict.fromkeys(graph.hints, 500)) > 0


def test_sizes_that_are_kept_between_calls_follow_each_symbol():
    def program(x, y):
        torch._check(x.size(1) < 9)
        return (x - x.mean(0)).sum(1)[1:], torch.cat([y, x.flatten()]).cumsum(0)

    def call(rows, columns, length):
        return torch.randn(rows, columns), torch.randn(length)

    function = variant_of(program, *call(3, 4, 5), dynamic=True).function
    for sizes in ((3, 4, 5), (3, 4, 5), (6, 4, 5), (6, 7, 5), (6, 7, 2), (7, 6, 2), (3, 4, 5)):
        assert_calls_match(function, program, *call(*sizes))
        assert_calls_match(function, program, *call(*sizes))
        if sizes[0] == 6:
            assert function(*call(6, 10, 5)) is function(*call(6, 10, 5)) is MISS


def test_attention_over_symbolic_sizes_is_tiled_and_may_use_threads():
    def program(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    x = torch.randn(1, 2, 3, 16)
    graph = capture(program, (x,), {}, symbolic=lambda *_: True, strict=True).lower()
    plan = backend_of(replace(TARGETS["avx2"], threads=2)).plan(graph)
    assert [(schedule.algorithm, schedule.parallel) for _, schedule in plan.kernels] == [("attention", True)]
    fast = firesteel.compile(program, (x,), dynamic=True)
    for shape in ((1, 4, 70, 16), (1, 2, 9, 24)):
        assert_calls_match(fast, program, torch.randn(shape))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_sliding_window_takes_images_smaller_than_its_run(memory_format):
    model = torch.nn.Conv2d(32, 32, 3, padding=1, groups=32)
    fast = firesteel.compile(model, dynamic=True, strict=True)
    for height, width in ((9, 17), (2, 2), (3, 7), (8, 8), (7, 20), (13, 5)):
        assert_calls_match(fast, model, torch.randn(2, 32, height, width).contiguous(memory_format=memory_format))
    assert fast.report().variants == 1
