"""Finding, from example calls, how large the inputs of each product and convolution get."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from firesteel.pytorch import torch_private

# Where each operator has its input and its weight, and which axis of the input has the channels.
_PRODUCTS = {"convolution": (0, 1, 1), "mm": (0, 1, -1), "addmm": (1, 2, -1)}


class _Ranges(torch_private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.largest: dict[int, torch.Tensor] = {}  # by the address of the weight

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if places := _PRODUCTS.get(operator.overloadpacket.__name__):
            x, key = args[places[0]], torch_private.read_address(args[places[1]])
            sizes = x.abs().amax([axis for axis in range(x.dim()) if axis != places[2] % x.dim()]).float()
            self.largest[key] = torch.maximum(self.largest.get(key, sizes), sizes)
        return operator(*args, **(kwargs or {}))


def calibrate(program: Callable[..., Any], examples: Iterable[tuple[Any, ...]]) -> dict[int, tuple[float, ...]]:
    with torch.no_grad(), _Ranges() as ranges:
        for args in examples:
            program(*args)
    return {key: tuple(sizes.tolist()) for key, sizes in ranges.largest.items()}
