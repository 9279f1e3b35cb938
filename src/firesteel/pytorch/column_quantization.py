"""The operators that prepare the weights of `passes/integer_products.py`."""

from math import prod

import torch

from firesteel.ir.quantized import STEP
from firesteel.pytorch.quantization import NotFinite

_AT_ONCE = 1 << 17  # elements, so that each pass finds them in the cache
_TOP = 127


def quantize_columns(
    weight: torch.Tensor, factors: torch.Tensor | None, depth_axes: int, zero: int, paired: bool = False
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The codes of `weight * factors`, whose last `depth_axes` are summed over and whose last is padded to whole steps.

    For each column there is also a scale, and what takes `zero` times its codes out of a sum.
    With `paired`, codes 2n and 2n + 1 add up to 128 at most in size: 127, and a half for each rounding.
    """
    kept, depth = weight.shape[:-depth_axes], tuple(range(-depth_axes, 0))
    codes = torch.zeros(*weight.shape[:-1], -(-weight.shape[-1] // STEP) * STEP, dtype=torch.int8, device="cpu")
    scales = torch.empty(kept, dtype=torch.float32, device="cpu")
    sums = torch.zeros(kept, dtype=torch.float32, device="cpu")
    step = max(1, _AT_ONCE // prod(weight.shape[1:]))
    for rows in (slice(start, start + step) for start in range(0, len(weight), step)):
        part = weight[rows].float() if factors is None else weight[rows] * factors[rows]
        sizes = part.abs()
        if paired:
            sizes[..., 1::2].clamp_(min=(part[..., :-1:2] + part[..., 1::2]).abs_())
        scale = sizes.amax(depth, keepdim=True).clamp_(min=1e-35).div_(_TOP)
        whole = (part / scale).round_()
        codes[rows, ..., : weight.shape[-1]], scales[rows] = whole, scale.view(scales[rows].shape)
        if zero:
            sums[rows] = whole.sum(depth)
    if not scales.isfinite().all():
        raise NotFinite("The weight holds NaN or infinity, so it cannot be quantised.")
    return codes, scales, sums.int() * -zero


def dequantize_columns(
    earlier: torch.Tensor | None, codes: torch.Tensor, scales: torch.Tensor, offsets: torch.Tensor, shape: list[int],
    strides: list[int], dtype: torch.dtype, part_shape: list[int], part_strides: list[int], part_offset: int, zero: int,
    steps: list[float] | None, step_strides: list[int], step_offset: int,
) -> torch.Tensor:  # fmt: skip
    """A weight with one part filled in from what `quantize_columns` gave. The rest is `earlier`, or zeros."""
    weight = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    weight.copy_(0 if earlier is None else earlier)  # type: ignore[arg-type]
    part = codes[..., : part_shape[-1]] * scales.view(*scales.shape, *[1] * (codes.dim() - scales.dim()))
    if steps is not None:
        part /= vector(steps).as_strided(part_shape, step_strides, step_offset)
    weight.as_strided(part_shape, part_strides, part_offset).copy_(part)
    return weight


def vector(numbers: list[float]) -> torch.Tensor:
    return torch.tensor(numbers, dtype=torch.float32, device="cpu")


_library = torch.library.Library("firesteel", "FRAGMENT")
_library.define(
    "quantize_columns(Tensor weight, Tensor? factors, int depth_axes, int zero, bool paired=False)"
    " -> (Tensor, Tensor, Tensor)"
)
_library.impl("quantize_columns", quantize_columns, "CPU")
_library.define(
    "dequantize_columns(Tensor? earlier, Tensor codes, Tensor scales, Tensor offsets, int[] shape, int[] strides, "
    "ScalarType dtype, int[] part_shape, int[] part_strides, int part_offset, int zero, float[]? steps, "
    "int[] step_strides, int step_offset) -> Tensor"
)
_library.impl("dequantize_columns", dequantize_columns, "CPU")
_library.define("vector(float[] numbers) -> Tensor")
_library.impl("vector", vector, "CompositeExplicitAutograd")
