"""The tensors that a program is given or holds: their specs, their symbols and their overlaps."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

import torch

from firesteel.capture.fallback import is_dense
from firesteel.capture.result import Untraceable
from firesteel.ir.index import SMALLEST_SYMBOL, Formula, Index, Shape, symbol
from firesteel.ir.signature import InputSpec
from firesteel.pytorch import roomy
from firesteel.pytorch.eager import byte_range, dtype_name

# Whether the stride of an axis becomes a symbol. It is given the axis and its *pitch*: the stride, counted in steps of
# the next axis inwards. Where the tensor is a slice, that is the size that was sliced.
Pitched = Callable[[int, int], bool]


class Symbols:
    """Equal sizes of different arguments share a symbol; those within one tensor do not."""

    def __init__(self, hints: dict[Formula, int]) -> None:
        self.hints = hints
        self.shared: dict[tuple[int, int], Formula] = {}

    def new(self, size: int) -> Formula:
        made = symbol(f"s{len(self.hints)}")
        self.hints[made] = size
        return made

    def of(self, size: int, occurrence: int = 0) -> Formula:
        if (size, occurrence) not in self.shared:
            self.shared[size, occurrence] = self.new(size)
        return self.shared[size, occurrence]

    def spec(
        self, tensor: torch.Tensor, axes: Collection[int], weight: bool, pitched: Pitched | None = None
    ) -> InputSpec:
        """The spec of `tensor`, with symbols for the sizes along `axes`."""
        roomy.settle(tensor)  # it may be from another thread
        if not is_dense(tensor) or tensor.is_conj() or tensor.is_neg():
            raise Untraceable(f"only plain, dense CPU and CUDA tensors are compiled, not {_describe(tensor)}")
        shape: list[Index] = list(tensor.shape)
        seen: Counter[int] = Counter()
        for axis in axes:
            size = tensor.shape[axis]
            shape[axis] = self.of(size, seen[size])
            seen[size] += 1
        strides = self._strides(tensor, shape, pitched) if axes or pitched else tensor.stride()
        return InputSpec(dtype_name(tensor.dtype), tuple(shape), strides, weight, device=str(tensor.device))

    def _strides(self, tensor: torch.Tensor, shape: Sequence[Index], pitched: Pitched | None) -> Shape:
        """A stride that spans an inner axis follows its size. One that leaves a gap is a symbol if either varies."""
        sizes, steps = tensor.shape, tensor.stride()
        strides: list[Index] = list(steps)
        spans: dict[int, Index] = {}
        inner = 0  # the stride of the next axis inwards
        for axis in sorted(range(len(sizes)), key=lambda axis: (steps[axis], sizes[axis] > 1)):
            varies = any(isinstance(span, Formula) for span in spans.values())
            is_outer = inner and sizes[axis] > 1 and steps[axis] >= SMALLEST_SYMBOL
            if steps[axis] in spans:
                strides[axis] = spans[steps[axis]]
            elif is_outer and (varies or (pitched and pitched(axis, steps[axis] // inner))):
                strides[axis] = self.new(steps[axis])
            if sizes[axis] > 1 and steps[axis]:
                inner = steps[axis]
                spans[steps[axis] * sizes[axis]] = strides[axis] * shape[axis]
        return tuple(strides)


def _describe(tensor: torch.Tensor) -> str:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return f"a {type(tensor).__name__}"
    if not tensor.is_cpu and (not tensor.is_cuda or torch.version.hip):
        return f"one on {tensor.device}"
    return f"a {tensor.layout} one" if tensor.layout != torch.strided else "a nested, quantized or conjugate one"


def overlapping(tensors: Sequence[torch.Tensor], written: Collection[int]) -> list[list[int]]:
    """Each group of positions whose memory overlaps and of which one is written, the lowest address first."""
    if not written:
        return []
    groups: list[list[int]] = []
    end = 0
    for start, position, stop in sorted(
        (start, position, stop) for position, x in enumerate(tensors) if x.numel() for start, stop in [byte_range(x)]
    ):
        if start >= end:
            groups.append([])
        groups[-1].append(position)
        end = max(end, stop)
    return [group for group in groups if len(group) > 1 and any(position in written for position in group)]


def joint_memory(group: Sequence[torch.Tensor]) -> torch.Tensor:
    """All the memory of overlapping tensors, from the start of the first, as one row."""
    first, start = group[0], group[0].data_ptr()
    count = (max(byte_range(x)[1] for x in group) - start) // first.itemsize
    alike = all(x.dtype == first.dtype and (x.data_ptr() - start) % first.itemsize == 0 for x in group)
    if not alike or (first.storage_offset() + count) * first.itemsize > first.untyped_storage().nbytes():
        raise Untraceable("a written tensor overlaps one of another dtype or storage")
    return first.detach().as_strided((count,), (1,))
