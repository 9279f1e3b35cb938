"""Finding, from example calls, how large the inputs of each product and convolution get."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from firesteel.capture.result import Capture
from firesteel.ir.quantized import Calibration
from firesteel.pytorch import torch_private

# Where each operator has its input and its weight, and which axis of the input has the channels.
_PRODUCTS = {"convolution": (0, 1, 1), "mm": (0, 1, -1), "addmm": (1, 2, -1)}
# The values of a convolution's channel from which its range can be told. A deep channel has few for each image, and
# may answer only to things that no example shows, so it gets the range of the widest one.
_TELLING = 10_000


class _Ranges(torch_private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.largest: dict[int, torch.Tensor] = {}  # by the address of the weight
        self.counts: Counter[int] = Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if places := _PRODUCTS.get(operator.overloadpacket.__name__):
            x, key = args[places[0]], torch_private.read_address(args[places[1]])
            sizes = x.abs().amax([axis for axis in range(x.dim()) if axis != places[2] % x.dim()]).float()
            self.counts[key] += x.numel() // len(sizes) if x.dim() > 2 else _TELLING
            self.largest[key] = torch.maximum(self.largest.get(key, sizes), sizes)
        return operator(*args, **(kwargs or {}))


def calibrate(program: Callable[..., Any], examples: Iterable[tuple[Any, ...]]) -> dict[int, tuple[float, ...]]:
    with torch.no_grad(), _Ranges() as ranges:
        for args in examples:
            program(*args)
    return {
        key: tuple((sizes if ranges.counts[key] >= _TELLING else sizes.max().expand_as(sizes)).tolist())
        for key, sizes in ranges.largest.items()
    }


def calibration_of(capture: Capture, ranges: Mapping[int, tuple[float, ...]]) -> Calibration:
    """`ranges` is by the address of each weight, which may lie inside one of the capture's inputs."""
    found = []
    for position, (spec, x) in enumerate(zip(capture.signature.inputs, capture.inputs, strict=True)):
        if ranges and spec.weight and x.dim() > 1:
            start = torch_private.read_address(x)
            inside = [at for at in ranges if start <= at < start + x.nbytes]
            found += [((position, (at - start) // x.itemsize), ranges[at]) for at in sorted(inside)]
    return Calibration(tuple(found))
