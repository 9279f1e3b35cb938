"""The operator that turns a float weight into the codes and scales that `ir/quantized.py` describes."""

from functools import cache

import torch
from torch.nn import functional

from firesteel.errors import FiresteelError
from firesteel.ir.quantized import GROUP, PANEL, STEP

_AT_ONCE = 1 << 17  # elements, so that each pass finds them in the cache
_MOST_BALANCE = 16.0


def quantize(weight: torch.Tensor, bits: int, balanced: bool) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The flat codes and scales of `weight`, which is (matrices, columns, depth), and a factor for each depth.

    With `balanced`, the weight is first divided by those factors. Otherwise they are 1.
    """
    count, columns, depth = weight.shape
    panels, groups = -(-columns // PANEL), -(-depth // GROUP)
    codes = torch.empty(count, panels, groups, bits, PANEL, dtype=torch.int32, device="cpu")
    scales = torch.empty(count, panels, groups, PANEL, dtype=torch.bfloat16, device="cpu")
    step = max(1, _AT_ONCE // (PANEL * depth))
    balance = _balance(weight, step * PANEL) if balanced else torch.ones(depth, dtype=torch.float32, device="cpu")
    for matrix, its_codes, its_scales in zip(weight, codes, scales, strict=True):
        for part, lines, steps in zip(
            matrix.split(step * PANEL), its_codes.split(step), its_scales.split(step), strict=True
        ):
            part = part / balance if balanced else part.float()
            if len(part) % PANEL or depth % GROUP:
                part = functional.pad(part, (0, -depth % GROUP, 0, -len(part) % PANEL))
            _encode(part.reshape(-1, GROUP) @ _rotation(), bits, lines, steps)
    if not scales.isfinite().all():
        raise FiresteelError(
            f"A weight of shape {list(weight.squeeze(0).shape)} holds NaN or infinity, so it cannot be quantised."
        )
    return codes.view(-1).view(torch.uint8), scales.view(-1), balance


def _balance(weight: torch.Tensor, rows: int) -> torch.Tensor:
    """The typical size of the weights on each input. Those on a large input are small, and would be rounded away."""
    total = torch.zeros(weight.shape[-1], dtype=torch.float32, device="cpu")
    for part in (part for matrix in weight for part in matrix.split(rows)):
        squares = part.float().square()
        total.addmv_(squares.t(), 1 / squares.sum(1).clamp_(min=1e-30))
    return (total / total.mean().clamp_(min=1e-30)).sqrt_().clamp_(1 / _MOST_BALANCE, _MOST_BALANCE)


def _encode(groups: torch.Tensor, bits: int, lines: torch.Tensor, scales: torch.Tensor) -> None:
    """The element that is furthest from zero takes the lowest code, since that has no positive twin."""
    zero, top, bottom = 1 << bits - 1, groups.amax(1, keepdim=True), groups.amin(1, keepdim=True)
    scale = (torch.where(top > -bottom, top, bottom) / -zero).bfloat16()
    scales.copy_(scale.view(len(scales), PANEL, -1).mT)
    inverse = (1 / scale.float()).nan_to_num_(0, 0, 0)
    codes = torch.addcmul(groups.new_tensor(zero + 0.5), groups, inverse, out=groups).clamp_(0, 2 * zero - 1)
    words = codes.to(torch.uint8).view(torch.int32)  # each has the codes of one step
    if bits == 4:
        words = torch.add(words[:, :STEP], words[:, STEP:], alpha=16)
    lines.copy_(words.view(len(lines), PANEL, -1, bits).permute(0, 2, 3, 1))


@cache
def _rotation() -> torch.Tensor:
    """The inverse of Sylvester's Hadamard matrix."""
    signs = [[(-1) ** (i & j).bit_count() for j in range(GROUP)] for i in range(GROUP)]
    return torch.tensor(signs, dtype=torch.float32, device="cpu") / GROUP


_library = torch.library.Library("firesteel", "FRAGMENT")
_library.define("quantize(Tensor weight, int bits, bool balanced) -> (Tensor, Tensor, Tensor)")
_library.impl("quantize", quantize, "CPU")
