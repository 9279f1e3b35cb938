"""Whole models take any batch and length with a few variants."""

import pytest
import torch

import firesteel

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
