"""Pretrained models on real text and photographs, for the engines that quantise.

Each gives the model, its inputs, calls to calibrate on, and held-out calls that share no text or photograph with them.
"""

import random
from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import nn

Calls = tuple[tuple[torch.Tensor, ...], ...]
Pretrained = tuple[nn.Module, tuple[torch.Tensor], Calls, Calls]

_CALIBRATION_CALLS, _HELD_OUT_CALLS = 16, 8


class _Encoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens).last_hidden_state


def _with_calls(model: nn.Module, seen: Sequence[torch.Tensor], unseen: Sequence[torch.Tensor]) -> Pretrained:
    calibration, held_out = (tuple((x.clone(),) for x in part) for part in (seen, unseen))
    return model.eval(), (unseen[0].clone(),), calibration, held_out


def text_encoder(name: str, rows: int, tokens: int) -> Pretrained:
    """On Python's reference manual."""
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    prose = " ".join(" ".join(topics[topic].split()) for topic in sorted(topics)[:40])
    words = torch.tensor(tokenizer(prose, add_special_tokens=False, verbose=False).input_ids)
    calls = _CALIBRATION_CALLS + _HELD_OUT_CALLS
    batches = nn.functional.pad(words[: calls * rows * (tokens - 2)].view(calls, rows, -1), (1, 1))
    batches[..., 0], batches[..., -1] = tokenizer.cls_token_id, tokenizer.sep_token_id
    model = _Encoder(transformers.AutoModel.from_pretrained(name, dtype=torch.float32))
    return _with_calls(model, list(batches[:_CALIBRATION_CALLS]), list(batches[_CALIBRATION_CALLS:]))


def image_classifier(name: str) -> Pretrained:
    """On the photographs that come with scikit-image and scikit-learn."""
    import timm
    from skimage import data
    from sklearn.datasets import load_sample_images

    model: Any = timm.create_model(name, pretrained=True)
    china, flower = load_sample_images().images
    seen = _crops([china, data.astronaut(), data.coffee()], _CALIBRATION_CALLS, model.pretrained_cfg)
    unseen = _crops([data.chelsea(), flower, data.rocket()], _HELD_OUT_CALLS, model.pretrained_cfg)
    return _with_calls(model, list(seen), list(unseen))


def _crops(photographs: list[Any], count: int, config: dict[str, Any]) -> Iterator[torch.Tensor]:
    draws, side = random.Random(0), config["input_size"][-1]
    mean, spread = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
    for at in range(count):
        image = torch.tensor(photographs[at % len(photographs)]).permute(2, 0, 1) / 255
        size = int(min(image.shape[1:]) * draws.uniform(0.6, 1.0))
        top, left = (draws.randrange(extent - size + 1) for extent in image.shape[1:])
        patch = image[None, :, top : top + size, left : left + size]
        yield ((nn.functional.interpolate(patch, side, mode="bilinear", antialias=True) - mean) / spread).contiguous()
