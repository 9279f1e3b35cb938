"""`native_dropout` as a draw, which PyTorch makes, and a product, which can be fused."""

from typing import Any

import torch

aten = torch.ops.aten


def draw_and_multiply(tracer: Any, x: torch.Tensor, p: float, train: bool | None) -> Any:
    """The steps of eager's CPU kernel. That of a GPU draws other numbers than `bernoulli_`, so it stays whole."""
    if x.is_cuda or not x.is_floating_point() or x.numel() == 0 or not 0 <= p <= 1:
        return tracer.call_whole(aten.native_dropout.default, (x, p, train), {})
    with tracer:
        if train is False:
            return x.clone(), torch.ones_like(x, dtype=torch.bool)
        kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
        return (x * kept).mul_(0 if p == 1 else 1 / (1 - p)), kept
