"""A compiled variant, with what it was made from."""

from collections.abc import Collection, Hashable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from firesteel.capture.record import GUARD, Record, Step
from firesteel.ir.quantized import Calibration
from firesteel.ir.signature import InputSpec, Modes, Signature
from firesteel.pytorch.eager import Sizes, dtype_name, shape_of
from firesteel.pytorch.torch_private import plain_eager

if TYPE_CHECKING:
    from firesteel.runtime.gpu.variant import GpuVariant
    from firesteel.runtime.matching import Matcher
    from firesteel.runtime.variant import Variant

_LINES_SHOWN = 3


class Source(NamedTuple):
    """All that saving a variant needs. Among `inputs`, each one that a call supplies is a `stand_in`."""

    signature: Signature
    record: Record
    inputs: tuple[torch.Tensor, ...]
    modes: Modes
    fallbacks: tuple[str, ...]
    code: bytes | None  # the plan and the images
    names: tuple[str, ...] = ()  # of the inputs, if it was compiled with `quantize`
    calibration: Calibration | None = None  # likewise
    traced_for: Any = None  # while saving, the form of the variant that this trace replaces or accompanies

    def held(self) -> dict[int, torch.Tensor]:
        """The inputs that no call supplies, by position."""
        supplied = self.signature.supplied()
        return {at: x for at, x in enumerate(self.inputs) if at not in supplied}

    def branches(self) -> list[Step]:
        """The steps that bind it to a tensor's value."""
        return [step for step in self.record.steps if step.operator == GUARD]

    def other_branch(self) -> str:
        """Why it has not answered a call that its signature matches."""
        lines = list(dict.fromkeys(step.origin for step in self.branches()))[:_LINES_SHOWN]
        if lines:
            return f"a branch on a tensor's value goes another way ({'; '.join(lines)})"
        return "other tensors require grad"


class Compilation:
    """`written` has the positions of the inputs that it writes. `trusted` says that Dynamo guards its calls."""

    def __init__(
        self, variant: "Variant | GpuVariant", source: Source, written: Collection[int], device: str = "cpu",
        trusted: bool = False,
    ) -> None:  # fmt: skip
        if trusted:  # its weights are arguments, and it cannot be saved
            supplied = source.signature.supplied()
            inputs: Any = [None if at in supplied else x for at, x in enumerate(source.inputs)]
            source = source._replace(inputs=tuple(inputs), code=None)
        self.variant, self.source, self.device = variant, source, device
        self.is_replan = False  # whether an earlier variant differs from it only in the sizes that it is planned for
        self.is_outdated = False  # whether its calibration was for other weights
        self.form: Hashable = None  # of the call that it was compiled for
        self._written, self._trusted = written, trusted

    @cached_property
    def matcher(self) -> "Matcher":
        from firesteel.runtime.matching import Matcher

        signature, _, inputs, modes, *_ = self.source
        own = getattr(self.variant, "matcher", None)  # a GPU variant has its own
        return own or Matcher(signature, inputs, self._written, None if self._trusted else modes)


def stand_in(spec: InputSpec, sizes: Sizes, parameter: bool) -> torch.Tensor:
    """A tensor with an argument's class, device, dtype and shape, and the memory of one element."""
    shape = shape_of(spec.shape, sizes)
    with plain_eager():
        x = torch.empty_strided(shape, [0] * len(shape), dtype=getattr(torch, spec.dtype), device=spec.device)
        return torch.nn.Parameter(x, requires_grad=False) if parameter else x


def fits(x: torch.Tensor, spec: InputSpec) -> bool:
    """Whether a weight is still as it was traced."""
    if str(x.device) != spec.device or dtype_name(x.dtype) != spec.dtype or x.shape != spec.shape:
        return False
    return all(size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), spec.strides, strict=True))
