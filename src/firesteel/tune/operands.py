"""Made-up buffers for one kernel, and the check of what a schedule writes to them."""

from collections.abc import Mapping
from math import inf, prod, sqrt

import torch

from firesteel.ir import dtypes
from firesteel.ir.cost import Hints, points
from firesteel.ir.index import high, low, with_sizes
from firesteel.ir.kernel import Kernel, Packing
from firesteel.ir.node import walk
from firesteel.ir.quantized import GROUP, QuantizedWeight, loads_among
from firesteel.pytorch.eager import CPU
from firesteel.runtime.packing import pack, packed_shape

MARGIN = 1024  # elements on each side of a buffer: kernels may read a little beyond one, and must not write there
_PERIOD = 262_139  # of a long buffer's random numbers; a prime, so that no stride lines up with it
_LONGEST = 1 << 30
# As a share of the result and of its typical size. The order of a sum differs between schedules.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 3e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Operands:
    """A flat tensor for each buffer, in which `starts` has the place of address 0."""

    def __init__(self, kernel: Kernel, hints: Hints, positive: bool, device: torch.device = CPU) -> None:
        nodes, anchor = walk(kernel.expressions), kernel.anchor
        self.written = sorted({store.buffer for store in kernel.stores})
        reaches = _reaches(kernel, hints)
        self.starts = [MARGIN - first // MARGIN * MARGIN for first, _ in reaches]
        scales = [1.0] * len(reaches)
        if anchor is not None and anchor.op == "dot":  # large sums would saturate the activation that follows
            if anchor.args[1].op == "dequantized":
                weight = QuantizedWeight(*anchor.args[1].args)
                scales[weight.scales.args[0]] = 1 / sqrt(points(anchor.bound, hints) * GROUP) / weight.zero
            for load in [node for node in walk(anchor.args[1:2]) if node.op == "load"][:1]:
                scales[load.args[0]] = 1 / sqrt(points(anchor.bound, hints))
        indexes, generator = any(node.op == "indirect" for node in nodes), torch.Generator().manual_seed(0)
        self.tensors: list[torch.Tensor] = []
        self._packed: dict[tuple[int, Packing], torch.Tensor] = {}
        for dtype, start, (_, last), scale in zip(kernel.buffers, self.starts, reaches, scales, strict=True):
            count = start + last + MARGIN
            shape = (min(count, _PERIOD),)
            if dtype in dtypes.FLOATS:
                values = torch.randn(shape, generator=generator) * scale
                values = values.abs() if positive else values
            elif dtype == dtypes.BOOL:
                values = torch.rand(shape, generator=generator) < 0.7
            else:  # 0 is the one index that is always in range
                values = torch.zeros(shape) if indexes else torch.randint(1, 8, shape, generator=generator)
            self.tensors.append(values.to(device, getattr(torch, dtype)).repeat(-(-count // _PERIOD))[:count])

    def arguments(self, packings: Mapping[int, Packing]) -> tuple[list[torch.Tensor], list[int]]:
        """The tensors and starts for one run: the weights packed, and a copy of each buffer that is written."""
        tensors, starts = self.tensors[:], self.starts[:]
        for at, packing in packings.items():
            if (at, packing) not in self._packed:
                count = prod(packed_shape(packing))
                flat = tensors[at].new_zeros(count + MARGIN, dtype=getattr(torch, packing.dtype))
                pack(tensors[at][starts[at] :], packing, flat[:count])
                self._packed = {(at, packing): flat}
            tensors[at], starts[at] = self._packed[at, packing], 0
        for at in self.written:
            tensors[at] = tensors[at].clone()
        return tensors, starts


class Expected:
    """What the reference left in a buffer that held `before`. `tolerance` may loosen that of its dtype."""

    def __init__(self, before: torch.Tensor, after: torch.Tensor, tolerance: float = 0.0) -> None:
        self.values, self.is_finite = after, bool(after.isfinite().all())
        self._tolerance, self._typical = _TOLERANCES.get(after.dtype, 0.0), 0.0
        if self._tolerance:
            self._tolerance = max(self._tolerance, tolerance)
            changed = after != before
            sizes = after.double().abs().nan_to_num(0, 0, 0) * changed
            self._typical = float(sizes.sum()) / max(1, int(changed.sum()))

    def mismatch(self, actual: torch.Tensor) -> str:
        if torch.equal(actual, self.values):
            return ""
        close = torch.isclose(actual, self.values, self._tolerance, self._tolerance * self._typical, equal_nan=True)
        if close.all():
            return ""
        at = int(close.logical_not().byte().argmax())
        return f"{int((~close).sum())} elements differ, such as {actual[at].item()} for {self.values[at].item()}"


def _reaches(kernel: Kernel, hints: Hints) -> list[tuple[int, int]]:
    """The lowest and the highest address of each buffer."""
    accesses = [load.args[:2] for load in loads_among(walk(kernel.expressions))]
    reaches = [(0, 0)] * len(kernel.buffers)
    for buffer, address in accesses + [(store.buffer, store.address) for store in kernel.stores]:
        address = with_sizes(address, hints)
        first, last = min(reaches[buffer][0], low(address)), max(reaches[buffer][1], high(address))
        if last - first == inf or last - first > _LONGEST:
            raise ValueError(f"buffer {buffer} is too large to make up")
        reaches[buffer] = int(first), int(last)
    return reaches
