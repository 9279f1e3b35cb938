"""One eager pass over the example calls, which finds how large the inputs of each product and convolution get."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from firesteel.driver.examples import Example, tensors_in
from firesteel.driver.rehearsal import Rehearsal
from firesteel.errors import FiresteelError, first_line
from firesteel.pytorch import torch_private

MEASURED = 3  # the examples whose results are kept

_PRODUCTS = {"convolution": (0, 1), "mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2)}  # the input and the weight
# The values of a convolution's channel from which its range can be told. A deep channel has few for each image, and
# may answer only to things that no example shows, so it gets the range of the widest one.
_TELLING = 10_000
# A product finds its scales at run time, and its ranges only have to show the outliers. That takes few rows.
_FEWEST_ROWS, _ENOUGH_ROWS = 32, 512
_SAMPLED_ROWS, _SAMPLED_COLUMNS, _SAMPLED_MARGIN = 16, 32, 3


@dataclass
class Layer:
    """`sample` is a little of its first input, and `weight` a few of its outputs' weights, one to a row."""

    sample: torch.Tensor
    weight: torch.Tensor
    groups: int | None  # of a convolution
    highest: torch.Tensor  # in each input channel
    lowest: torch.Tensor
    rows: int = 0  # the values that each channel has had
    work: int = 0  # multiply-adds

    def ranges(self) -> torch.Tensor | None:
        sizes = torch.maximum(self.highest, -self.lowest)
        if self.groups is None:
            return sizes if self.rows >= _FEWEST_ROWS and sizes.any() else None
        return None if not sizes.any() else sizes if self.rows >= _TELLING else sizes.max().expand_as(sizes)


class Observation(Rehearsal):
    def __init__(self) -> None:
        super().__init__()
        self.layers: dict[int, Layer] = {}  # by the address of the weight
        self.results: list[list[torch.Tensor]] = []  # of the first examples
        self._ambiguous: set[int] = set()  # weights that are read in two shapes

    def run(self, program: Callable[..., Any], examples: Sequence[Example]) -> None:
        forms = set()
        for at, example in enumerate(examples):
            if example.form() in forms and self._has_enough():
                continue
            forms.add(example.form())
            self._run_one(program, example, at)
        self.layers = {key: layer for key, layer in self.layers.items() if key not in self._ambiguous}

    def _has_enough(self) -> bool:
        layers = self.layers.values()
        return all(x.groups is None for x in layers) and any(x.rows >= _ENOUGH_ROWS for x in layers)

    def _run_one(self, program: Callable[..., Any], example: Example, at: int) -> None:
        args, kwargs = call = example.copied()
        self.disown(list(tensors_in(call)))
        with torch.no_grad(), self.undone(getattr(program, "__self__", program)):
            try:
                with self:
                    result = program(*args, **kwargs)
            except Exception as error:
                raise FiresteelError(
                    f"Calibration example {at} ({example}) is not a call that the model takes: it raised "
                    f"{first_line(error)}. Give each example the arguments and shapes of a real call."
                ) from error
            if at == len(self.results) < MEASURED:
                self.results.append([x.detach().clone() for x in tensors_in(result)])
        if self.layers and not torch.cat([x.highest - x.lowest for x in self.layers.values()]).isfinite().all():
            raise FiresteelError(
                f"Calibration example {at} leads to NaN or infinity inside the model. Check it, and the weights."
            )

    def observe(self, name: str, args: Sequence[Any]) -> None:
        if name not in _PRODUCTS:
            return
        x, weight = (args[at] for at in _PRODUCTS[name])
        is_plain = x.layout == torch.strided and x.is_floating_point() and x.is_cpu and x.numel() and weight.numel()
        if not is_plain or not self.is_held(weight):
            return
        key, is_convolution = torch_private.read_address(weight), name == "convolution"
        axes = [0, *range(2, x.dim())] if is_convolution else [*range(x.dim() - 1)]
        highest, lowest = x.amax(axes).float(), x.amin(axes).float()
        if key not in self.layers:
            samples = _of_convolution(x, weight, args[8], args[6]) if is_convolution else _of_product(x, weight)
            self.layers[key] = Layer(*samples, args[8] if is_convolution else None, highest, lowest)
        layer, rows = self.layers[key], x.numel() // len(highest)
        if len(layer.highest) != len(highest):
            self._ambiguous.add(key)
            return
        layer.highest, layer.lowest = torch.maximum(layer.highest, highest), torch.minimum(layer.lowest, lowest)
        layer.rows += rows
        strided = torch.Size(args[3]).numel() if is_convolution and not args[6] else 1
        layer.work += rows * (weight.numel() if is_convolution else weight.shape[-2:].numel()) // strided


def _spread(x: torch.Tensor, count: int) -> torch.Tensor:
    return x[:: -(-len(x) // count)].to(torch.float32, copy=True)


def _of_product(x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    x, weight = (x[0], weight[0]) if x.dim() == 3 else (x, weight)
    return _spread(x, _SAMPLED_ROWS), _spread(weight.t(), _SAMPLED_COLUMNS)


def _of_convolution(
    x: torch.Tensor, weight: torch.Tensor, groups: int, transposed: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """A patch from the middle of the first image."""
    if transposed:
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    for axis in range(2, x.dim()):
        size = min(x.shape[axis], weight.shape[axis] + _SAMPLED_MARGIN)
        x = x.narrow(axis, (x.shape[axis] - size) // 2, size)
    return _spread(x, 1), _spread(weight, _SAMPLED_COLUMNS if groups == 1 else len(weight))
