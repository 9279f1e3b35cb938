"""Architectures of many families, small and with random weights, compile whole and give eager's answer."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import firesteel

TOLERANCE = 2e-4  # of the largest output
WIDTH, VOCABULARY = 32, 99
SMALL = {  # each setting under all the names that transformers has for it
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embedding_size", "pooler_hidden_size"), WIDTH),
    **dict.fromkeys(("intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "d_inner"), 48),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer", "encoder_layers", "decoder_layers"), 1),
    **dict.fromkeys(("num_attention_heads", "num_heads", "n_head", "encoder_attention_heads"), 4),
    **dict.fromkeys(("head_dim", "d_kv", "rotary_dim"), 8),
    "decoder_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "use_cache": False,
}


def image(size, key="x"):
    return {key: torch.randn(2, 3, size, size)}


def text():
    mask = (torch.arange(13) < torch.tensor([[13], [9]])).long()
    return {"input_ids": torch.randint(3, VOCABULARY, (2, 13)) * mask, "attention_mask": mask}


def decoded():
    return {"decoder_input_ids": torch.randint(3, VOCABULARY, (2, 5))}


def translation():
    return text() | decoded()


def sound():
    return {"input_values": torch.randn(2, 400)}


def pixels():
    return image(32, "pixel_values")


def from_torchvision(name, size=32, key="x", **settings):
    def build():
        import torchvision

        return torchvision.models.get_model(name, weights=None, **settings), image(size, key)

    return build


def from_timm(name, size=64, **settings):
    def build():
        import timm

        return timm.create_model(name, num_classes=10, **settings), image(size)

    return build


def from_transformers(name, inputs=text, small=SMALL, **settings):
    def build():
        from transformers import CONFIG_MAPPING, AutoModel

        known = CONFIG_MAPPING[name]().to_dict()
        config = CONFIG_MAPPING[name](**{key: x for key, x in small.items() if key in known} | settings)
        return AutoModel.from_config(config), inputs()

    return build


def feature_pyramid():
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    return resnet_fpn_backbone(backbone_name="resnet18", weights=None), image(40)


def lstm():
    return nn.LSTM(12, 20, num_layers=2, bidirectional=True), {"input": torch.randn(5, 2, 12)}


WAVE = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 16}
PATCHES = {"image_size": 32, "patch_size": 8}
TOWER = {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
TOWERS = {"text_config": TOWER | {"vocab_size": VOCABULARY}, "vision_config": TOWER | PATCHES}
ARCHITECTURES = {
    "bert": from_transformers("bert"),
    "deberta": from_transformers(
        "deberta-v2", relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"]
    ),
    "mpnet": from_transformers("mpnet"),
    "modernbert": from_transformers("modernbert", num_hidden_layers=2, local_attention=4),
    "xlnet": from_transformers("xlnet", d_head=8, use_mems_eval=False),
    "t5": from_transformers("t5", translation, num_decoder_layers=1),
    "bart": from_transformers("bart", translation),
    "llama": from_transformers("llama"),
    "qwen3": from_transformers("qwen3"),
    "mistral": from_transformers("mistral", sliding_window=4),
    "gemma2": from_transformers("gemma2"),
    "gpt_neox": from_transformers("gpt_neox"),
    "bloom": from_transformers("bloom"),
    "mamba": from_transformers("mamba", intermediate_size=64),
    "mixtral": from_transformers("mixtral", experts_implementation="batched_mm"),
    "whisper": from_transformers(
        "whisper", lambda: decoded() | {"input_features": torch.randn(2, 80, 20)}, max_source_positions=10
    ),
    "wav2vec2": from_transformers("wav2vec2", sound, **WAVE),
    "conformer": from_transformers("wav2vec2-conformer", sound, **WAVE),
    "clip": from_transformers("clip", lambda: text() | pixels(), **TOWERS),
    "lstm": lstm,
    "feature_pyramid": feature_pyramid,
    "squeezenet": from_torchvision("squeezenet1_1", 48),
    "shufflenet": from_torchvision("shufflenet_v2_x0_5"),
    "lraspp": from_torchvision("lraspp_mobilenet_v3_large", key="input", weights_backbone=None),
    "efficientnet": from_timm("test_efficientnet"),
    "nfnet": from_timm("test_nfnet"),
    "convnext": from_timm("test_convnext"),
    "densenet": from_timm("densenet121", block_config=(2, 2), growth_rate=8),
    "vit": from_timm("test_vit", img_size=64),
    "swin": from_timm(
        "swin_tiny_patch4_window7_224", 32, img_size=32, window_size=4, embed_dim=12, depths=(2, 1), num_heads=(2, 4)
    ),
    "levit": from_timm("levit_128s", img_size=64, embed_dim=(32, 48, 64), depth=(1, 1, 1), num_heads=(2, 3, 4)),
    "maxvit": from_timm("maxvit_pico_rw_256", img_size=64, depths=(1, 1), embed_dim=(32, 64)),
}


def prepared(build):
    """The model in eval mode, with no statistic or zeroed scale that would hide a fault."""
    model, inputs = build()
    with torch.no_grad():
        for name, x in [*model.named_parameters(), *model.named_buffers()]:
            if name.endswith("running_var"):
                x.uniform_(0.5, 1.5)
            elif x.is_floating_point() and x.numel() and x.abs().max() < 1e-4:
                x.normal_(std=0.1)
    return model.eval(), inputs


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_architecture_matches_eager(name):
    assert_agrees(ARCHITECTURES[name], firesteel.compile, strict=True)


@pytest.mark.parametrize("name", ["t5", "llama", "wav2vec2", "shufflenet", "levit"])
@torch.no_grad()
def test_architecture_matches_eager_under_dynamo(name, compile_with_backend):
    assert_agrees(ARCHITECTURES[name], compile_with_backend, strict=True)


@pytest.mark.parametrize("name", ["deberta", "mistral", "conformer", "convnext"])
@torch.no_grad()
def test_architecture_matches_eager_with_symbolic_sizes(name):
    assert_agrees(ARCHITECTURES[name], firesteel.compile, strict=True, dynamic=True)


@torch.no_grad()
def test_grouped_experts_match_eager():
    assert_agrees(from_transformers("mixtral"), firesteel.compile, strict=True)


def assert_agrees(build, compile, **options):
    model, inputs = prepared(build)
    got, want = compile(model, **options)(**inputs), model(**inputs)
    for ours, theirs in zip(tree_leaves(got), tree_leaves(want), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=TOLERANCE * theirs.abs().max().item())
