"""Following PyTorch's transformer layers down the fused paths that eager takes, whose results differ a little."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from firesteel.capture.result import Untraceable
from firesteel.ops.transformer import KEY_PADDING
from firesteel.pytorch import torch_private

FUSED_FORWARDS = tuple(
    layer.forward.__code__ for layer in (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
)
_LAYER_OPERANDS = 18  # those before the mask


class PaddedBatches:
    """`nn.TransformerEncoder` makes a nested tensor of a padded batch. Here the batch keeps its mask instead."""

    def __init__(self) -> None:
        self.batch: Any = None
        self.padding: Any = None

    def apply(self, family: str, args: Sequence[Any]) -> Any:
        """The result of one of the encoder's operators, or None if it needs no special care."""
        is_aligned, nest, layer, pad = torch_private.NESTED_ENCODER_OPERATORS
        x = args[0]
        if family == is_aligned:
            return bool((args[1][:, 1:] <= args[1][:, :-1]).all())
        if family == nest:
            present = torch.arange(x.shape[1], device=x.device) < args[1].sum(1, keepdim=True)
            self.padding = ~present
            self.batch = x.masked_fill(self.padding.unsqueeze(-1), 0)
            return self.batch
        if x is not self.batch:
            if family == pad:
                raise Untraceable("the program uses a nested tensor")
            return None
        self.batch = None
        if family == layer:
            self.batch = torch_private.encoder_layer(*args[:_LAYER_OPERANDS], self.padding, KEY_PADDING)
            return self.batch
        padding, self.padding = self.padding, None
        return x.masked_fill(padding.unsqueeze(-1), args[1])
