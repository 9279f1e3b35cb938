"""A compiled variant, with what it was made from and the state of the modules that it needs."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from firesteel.capture.record import Record
from firesteel.eager import Sizes, dtype_name, shape_of
from firesteel.ir.signature import LENGTH, Container, InputSpec, Modes, Signature, Tensor
from firesteel.torch_private import plain_eager

if TYPE_CHECKING:
    from firesteel.runtime.gpu.variant import GpuVariant
    from firesteel.runtime.variant import Variant


class Source(NamedTuple):
    """All that saving a variant needs. Among `inputs`, each argument is a `stand_in`."""

    signature: Signature
    record: Record
    inputs: tuple[torch.Tensor, ...]
    modes: Modes
    fallbacks: tuple[str, ...]
    code: bytes | None  # the plan and the images

    def held(self) -> dict[int, torch.Tensor]:
        """The inputs that no argument supplies, by position."""
        supplied = supplied_positions(self.signature)
        return {at: x for at, x in enumerate(self.inputs) if at not in supplied}


class Compilation(NamedTuple):
    variant: "Variant | GpuVariant"
    state: tuple[tuple[dict[Any, Any], Any, Any], ...]  # as in `Capture`
    source: Source | None  # a graph of Dynamo's cannot be saved

    def is_current(self) -> bool:
        """Whether the modules and their weights are as this variant needs them now."""
        held = self.source.held() if self.source else {}
        return all(
            len(table) == expected if key is LENGTH else table.get(key) is expected
            for table, key, expected in self.state
        ) and (self.source is None or all(fits(x, self.source.signature.inputs[at]) for at, x in held.items()))

    def changed_state(self) -> str:
        """The first thing about the modules that is not as this variant needs it. Empty if there is none."""
        for table, key, expected in self.state:
            if key is LENGTH:
                if len(table) != expected:
                    return "a module has gained or lost a hook, a child or a weight"
            elif (now := table.get(key)) is not expected:
                plain = all(isinstance(x, (int, float, str)) for x in (now, expected))
                return f"a module's {key!r} " + (f"is {now!r}, and was {expected!r}" if plain else "was replaced")
        return ""

    def is_outdated(self) -> bool:
        """Whether a weight or a child was replaced. A flag may well change back, and these seldom do."""
        return any(
            table.get(key) is not expected and isinstance(expected, (torch.Tensor, torch.nn.Module))
            for table, key, expected in self.state
        )


def stand_in(spec: InputSpec, sizes: Sizes, parameter: bool) -> torch.Tensor:
    """A tensor with an argument's class, device, dtype and shape, and the memory of one element."""
    shape = shape_of(spec.shape, sizes)
    with plain_eager():
        x = torch.empty_strided(shape, [0] * len(shape), dtype=getattr(torch, spec.dtype), device=spec.device)
        return torch.nn.Parameter(x, requires_grad=False) if parameter else x


def supplied_positions(signature: Signature) -> set[int]:
    found, pending = set(), [*signature.args, *(pattern for _, pattern in signature.kwargs)]
    while pending:
        pattern = pending.pop()
        if isinstance(pattern, Tensor):
            found.add(pattern.position)
        elif isinstance(pattern, Container):
            pending += pattern.children
    return found


def fits(x: torch.Tensor, spec: InputSpec) -> bool:
    """Whether a weight is still as it was traced."""
    if str(x.device) != spec.device or dtype_name(x.dtype) != spec.dtype or x.shape != spec.shape:
        return False
    return all(size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), spec.strides, strict=True))
