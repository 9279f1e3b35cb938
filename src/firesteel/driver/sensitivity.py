"""Guessing which layers cause most of a quantised program's error, by rounding a sample of each one's operands."""

from collections.abc import Mapping

import torch

from firesteel.driver.observation import Layer
from firesteel.passes.integer_products import FAINTEST, FAINTEST_FIXED, HEADROOM

# For an error of at least so much, the share of the multiply-adds that may stay in float, at thrice the time.
_BUDGETS = ((0.2, 0.5), (0.03, 0.05))
_STANDING_OUT = 10  # a suspect's squared error, over the median layer's
_SMALLEST = 1e-30


def suspects(layers: Mapping[int, Layer], error: float) -> frozenset[int]:
    """Those that stand out, if they are cheap enough and together have most of the layers' own error."""
    share = next((share for least, share in _BUDGETS if error >= least), 0)
    if not share or not layers:
        return frozenset()
    errors = {key: _squared_error(layer) for key, layer in layers.items()}
    usual, total = sorted(errors.values())[(len(errors) - 1) // 2], sum(errors.values())
    budget, chosen = share * sum(x.work for x in layers.values()), []
    for key in sorted(errors, key=lambda key: -errors[key]):
        if errors[key] > _STANDING_OUT * usual and layers[key].work <= budget:
            budget -= layers[key].work
            chosen.append(key)
    return frozenset(chosen if 2 * sum(errors[key] for key in chosen) > total else ())


def _squared_error(layer: Layer) -> float:
    """Relative to its outputs. It rounds as `passes/integer_products.py` does."""
    x, weight, groups, ranges = layer.sample, layer.weight, layer.groups, layer.ranges()
    top, ones = 127 if layer.lowest.min() < 0 else 255, [1] * (x.dim() - 2)
    steps = torch.ones_like(layer.highest)
    if ranges is not None:
        steps = (ranges / ranges.max()).sqrt().clamp(min=FAINTEST if groups is None else FAINTEST_FIXED)
    x = x / steps.view(-1, *ones)
    weight = weight * steps.view(groups or 1, -1, *ones).repeat_interleave(len(weight) // (groups or 1), 0)
    size = _row_sizes(x) if groups is None or ranges is None else HEADROOM * ranges.max()

    def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if groups is None:
            return x @ weight.t()
        padding = [max(0, taps - size) for taps, size in zip(weight.shape[2:], x.shape[2:], strict=True)]
        return torch.convolution(x, weight, None, ones, padding, ones, False, [0] * len(ones), groups)

    want, got = product(x, weight), product(_rounded(x, size / top), _rounded(weight, _row_sizes(weight) / 127))
    return float((got - want).square().sum() / want.square().sum().clamp(min=_SMALLEST))


def _row_sizes(x: torch.Tensor) -> torch.Tensor:
    return x.abs().amax([*range(1, x.dim())], keepdim=True).clamp(min=_SMALLEST)


def _rounded(x: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
    return (x / step).round() * step
