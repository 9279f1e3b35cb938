"""Published models, with their real weights, compile whole and give eager's answer."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

TOLERANCE = 2e-4  # of the largest output


def resnet():
    import timm

    model = timm.create_model("hf_hub:timm/resnet50.a1_in1k", pretrained=True)
    return model, lambda: {"x": torch.randn(1, 3, 224, 224)}


def bert():
    from transformers import AutoModel

    def padded_batch():
        mask = (torch.arange(32) < torch.tensor([[32], [int(torch.randint(4, 28, ()))]])).long()
        return {"input_ids": torch.randint(1000, 30000, (2, 32)) * mask, "attention_mask": mask}

    return AutoModel.from_pretrained("google-bert/bert-base-uncased"), padded_batch


def gpt2():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return model, lambda: {"input_ids": torch.randint(0, 50000, (1, 24)), "use_cache": False}


@pytest.fixture(scope="module", params=[resnet, bert, gpt2], ids=lambda load: load.__name__)
def pretrained(request):
    model, draw_inputs = request.param()
    return model.eval(), draw_inputs


@torch.no_grad()
def test_model_matches_eager(pretrained, compile_with):
    model, draw_inputs = pretrained
    compiled = compile_with(model, strict=True)
    for _ in range(2):
        inputs = draw_inputs()
        got, want = compiled(**inputs), model(**inputs)
        assert type(got) is type(want)
        for ours, theirs in zip(tree_leaves(got), tree_leaves(want), strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=TOLERANCE * theirs.abs().max().item())
