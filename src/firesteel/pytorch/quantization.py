"""The operators between a float weight and the codes and scales that `ir/quantized.py` describes."""

from collections.abc import Sequence
from functools import cache

import torch
from torch.nn import functional

from firesteel.errors import FiresteelError
from firesteel.ir.quantized import GROUP, PANEL, STEP, Matrices
from firesteel.pytorch.eager import copy_with_strides

_AT_ONCE = 1 << 18  # elements: each pass finds them in the cache, and is long beside Python's overhead
_MOST_BALANCE = 16.0
_WHOLE, _WHOLE_BITS = 2.0**23, 0x4B000000  # a float just above this is whole, and its low bits say by how much


class NotFinite(FiresteelError):
    """A weight holds NaN or infinity."""


def quantize(weight: torch.Tensor, bits: int, balanced: bool) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The flat codes and scales of `weight`, which is (matrices, columns, depth), and a factor for each depth.

    With `balanced`, the weight is first divided by those factors. Otherwise they are 1.
    """
    sizes = Matrices(*weight.shape)
    codes = weight.new_empty((sizes.count, sizes.panels, sizes.groups, bits, PANEL), dtype=torch.int32)
    scales = weight.new_empty((sizes.count, sizes.panels, sizes.groups, PANEL), dtype=torch.bfloat16)
    step, padding = -(-sizes.panels // -(-sizes.columns * sizes.depth // _AT_ONCE)), -sizes.depth % GROUP
    room = weight.new_empty(step * PANEL * sizes.groups * GROUP, dtype=torch.float32)  # fresh memory is slow to touch
    balance = _balance(weight, step * PANEL, room) if balanced else weight.new_ones(sizes.depth, dtype=torch.float32)
    rotations = _rotation(bits) / functional.pad(balance, (0, padding), value=1.0).view(-1, 1, GROUP)
    for matrix, its_codes, its_scales in zip(weight, codes, scales, strict=True):
        for part, lines, steps in zip(
            matrix.split(step * PANEL), its_codes.split(step), its_scales.split(step), strict=True
        ):
            if len(part) % PANEL or padding:
                part = functional.pad(part, (0, padding, 0, -len(part) % PANEL))
            groups = part.float().t().unflatten(0, (-1, GROUP))
            _encode(torch.bmm(rotations, groups, out=room[: part.numel()].view(groups.shape)), lines, steps)
    if not all(bound.isfinite() for bound in scales.aminmax()):
        raise NotFinite("The weight holds NaN or infinity, so it cannot be quantised.")
    return codes.view(-1).view(torch.uint8), scales.view(-1), balance


def _balance(weight: torch.Tensor, rows: int, room: torch.Tensor) -> torch.Tensor:
    """The typical size of the weights on each input. Those on a large input are small, and would be rounded away."""
    total = weight.new_zeros(weight.shape[-1], dtype=torch.float32)
    for part in (part.float() for matrix in weight for part in matrix.split(rows)):
        squares = torch.mul(part, part, out=room[: part.numel()].view(part.shape))
        total.addmv_(squares.t(), squares.sum(1).clamp_(min=1e-30).reciprocal_())
    return (total / total.mean().clamp_(min=1e-30)).sqrt_().clamp_(1 / _MOST_BALANCE, _MOST_BALANCE)


def _encode(rotated: torch.Tensor, lines: torch.Tensor, scales: torch.Tensor) -> None:
    """`rotated` is (groups, 32, columns), so that every pass runs along the columns, in vectors."""
    panels, groups, bits, _ = lines.shape
    zero, top, bottom = 1 << bits - 1, rotated.amax(1, keepdim=True), rotated.amin(1, keepdim=True)
    # The element that is furthest from zero takes the lowest code, since that has no positive twin.
    scale = torch.maximum(top, -bottom).copysign_(top.add_(bottom)).mul_(-1 / zero).bfloat16()
    scales.copy_(scale.view(groups, panels, PANEL).transpose(0, 1))
    inverse = scale.float().reciprocal_().nan_to_num_(0, 0, 0)
    torch.addcmul(rotated.new_tensor(_WHOLE + zero), rotated, inverse, out=rotated).clamp_(
        _WHOLE, _WHOLE + 2 * zero - 1
    )
    words, excess, shift = rotated.view(torch.int32), _WHOLE_BITS, bits
    while shift < 32:  # each turn puts the second half of the codes above the first
        words, high = words.chunk(2, 1)
        words.add_(high, alpha=1 << shift)
        excess, shift = (excess + (excess << shift)) % (1 << 32), 2 * shift
    excess -= (excess >> 31) << 32
    torch.sub(words.unflatten(2, (panels, PANEL)).permute(2, 0, 1, 3), excess, out=lines)


def _hadamard() -> torch.Tensor:
    signs = [[(-1) ** (i & j).bit_count() for j in range(GROUP)] for i in range(GROUP)]
    return torch.tensor(signs, dtype=torch.float32, device="cpu")


@cache
def _rotation(bits: int) -> torch.Tensor:
    """The inverse of Sylvester's Hadamard matrix, with its rows in the order that `_encode` folds into lines."""
    halves = range(0, GROUP, STEP * bits)
    order = [half + line * STEP + byte for half in halves for byte in (0, 2, 1, 3) for line in range(bits)]
    return _hadamard()[order] / GROUP


def dequantize(
    codes: torch.Tensor, scales: torch.Tensor, balance: torch.Tensor | None, bits: int, shape: Sequence[int],
    strides: Sequence[int], along: int, dtype: torch.dtype,
) -> torch.Tensor:  # fmt: skip
    """The weight that the codes stand for. Its axis `along` runs over the depth."""
    sizes = Matrices.of(shape, along)
    lines = codes.view(sizes.count, sizes.panels, sizes.groups, bits, PANEL, STEP)
    if bits == 4:
        lines = torch.cat([lines & 15, lines >> 4], 3)
    whole = lines.permute(0, 1, 4, 2, 3, 5).flatten(4).float() - (1 << bits - 1)
    steps = scales.view(sizes.count, sizes.panels, sizes.groups, PANEL).mT.float()
    padded = (whole @ _hadamard() * steps[..., None]).view(sizes.count, sizes.panels * PANEL, -1)
    weight = padded[:, : sizes.columns, : sizes.depth] * (1 if balance is None else balance)
    return copy_with_strides((weight if len(shape) == 3 else weight[0]).movedim(-1, along).to(dtype), strides)


_library = torch.library.Library("firesteel", "FRAGMENT")
_library.define("quantize(Tensor weight, int bits, bool balanced) -> (Tensor, Tensor, Tensor)")
_library.define(
    "dequantize(Tensor codes, Tensor scales, Tensor? balance, int bits, int[] shape, int[] strides, int along, "
    "ScalarType dtype) -> Tensor"
)
_library.impl("quantize", quantize, "CPU")
_library.impl("dequantize", dequantize, "CPU")
