"""Hugging Face's `generate()` on a published model, with the key-value cache on."""

import pytest
import torch

import firesteel


@pytest.fixture
def model():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()


def greedy(model, count):
    prompt = torch.tensor([[464, 3139, 286, 4881, 318]])
    mask = torch.ones_like(prompt)
    return model.generate(prompt, attention_mask=mask, max_new_tokens=count, do_sample=False, pad_token_id=0)


def test_greedy_tokens_are_eagers_and_no_token_compiles(model, compile_with_backend):
    want = greedy(model, 24)
    model.forward = compile_with_backend(model.forward, strict=True)
    greedy(model, 4)
    variants = firesteel.backend_report().variants
    assert torch.equal(greedy(model, 24), want)
    report = firesteel.backend_report()
    assert 0 < report.variants == variants <= 3
    assert not report.fallbacks and not report.eager_calls


def test_the_direct_path_takes_the_cache(model):
    want, fast = greedy(model, 24), firesteel.compile(model, strict=True)
    assert torch.equal(greedy(fast, 24), want)
    assert 0 < fast.report().variants <= 3 and not fast.report().eager_calls
