"""Whether a variant may answer a call. These are the checks of the native entry point, and those of a GPU."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from firesteel import torch_private
from firesteel.ir.index import SMALLEST_SYMBOL, Formula, Index, low
from firesteel.ir.signature import LENGTH, InputSpec, Modes, Signature, Size, Tensor
from firesteel.ir.target import Target
from firesteel.runtime.arguments import State, current_modes
from firesteel.runtime.gpu.patterns import Leaves, is_same, take_apart
from firesteel.runtime.gpu.settings import SETTINGS, settings_as_features, thread_settings
from firesteel.runtime.gpu.sizes import Sizes
from firesteel.runtime.packing import span_of

_FACTS = (type, torch_private.read_address, attrgetter("dtype"), torch.Tensor.size, torch.Tensor.stride)


class Match(NamedTuple):
    inputs: list[torch.Tensor]  # as the signature lists them
    sizes: Sizes


class Surroundings(NamedTuple):
    """All that a variant relies on beside its tensors. With no `modes`, Dynamo has guarded them."""

    state: State
    modes: Modes | None
    target: Target
    device: torch.device
    thread: tuple[Any, ...] = ()  # `thread_settings()`, but for the interpreter

    def hold(self) -> bool:
        if self.thread and thread_settings() != self.thread:
            return False
        if settings_as_features() != tuple(filter(self.target.has, SETTINGS)):
            return False
        if self.modes and (torch_private.in_dispatch_mode() or current_modes(self.device.type) != self.modes):
            return False
        for table, key, expected in self.state:
            if len(table) != expected if key is LENGTH else table.get(key) is not expected:
                return False
        return True


class Guards:
    def __init__(
        self,
        signature: Signature,
        examples: Sequence[torch.Tensor],
        supplied: Collection[int],
        written: Collection[int],
        surroundings: Surroundings,
    ) -> None:
        specs = signature.inputs
        self._signature, self._surroundings = signature, surroundings
        self._keywords = tuple(name for name, _ in signature.kwargs)
        self._patterns = (*signature.args, *(pattern for _, pattern in signature.kwargs))
        self._held: list[Any] = [None if at in supplied else x for at, x in enumerate(examples)]
        self._kinds = [(type(x), torch.Tensor, torch.nn.Parameter) for x in examples]
        self._groups = [at if spec.anchor is None else spec.anchor[0] for at, spec in enumerate(specs)]
        self._changing = {self._groups[at] for at in written}
        # A model has hundreds of weights, which get a closer look only when a quick one finds them changed.
        self._steady = [at for at, spec in enumerate(specs) if at not in supplied or spec.weight]
        self._varying = [at for at, spec in enumerate(specs) if at in supplied and not spec.weight]
        self._anchored = [(at, *spec.anchor) for at, spec in enumerate(specs) if spec.anchor]
        self._accepted: list[list[Any]] | None = None

    def match(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Match | None:
        if len(args) != len(self._signature.args) or tuple(kwargs) != self._keywords or not self._surroundings.hold():
            return None
        leaves: Leaves = []
        given = zip(self._patterns, (*args, *kwargs.values()), strict=True)
        if not all(take_apart(pattern, value, leaves) for pattern, value in given):
            return None
        tensors: dict[int, Any] = {}
        claims: list[tuple[Index, int, Index]] = []  # a size, its value here, and a size that excuses it if 1
        for pattern, value in leaves:
            if isinstance(pattern, Tensor):
                if tensors.setdefault(pattern.position, value) is not value:
                    return None
            elif isinstance(pattern, Size) and isinstance(pattern.value, Formula):
                if type(value) is not int or value.bit_length() > 63:
                    return None
                claims.append((pattern.value, value, 0))
            elif not is_same(value, pattern.value):
                return None
        inputs = self._held[:]
        for at, x in tensors.items():
            inputs[at] = x
        if not all(self._fits(at, inputs[at], claims) for at in self._varying) or not self._steady_fit(inputs):
            return None
        sizes = _bound(claims)
        if sizes is None or not all(map(sizes.holds, self._signature.conditions)) or not self._lie_apart(inputs):
            return None
        if self._surroundings.modes:
            if len({*map(id, tensors.values())}) < len(tensors):  # the program may have asked whether two are one
                return None
            if torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values()):
                return None
        return Match(inputs, sizes)

    def _steady_fit(self, inputs: Sequence[Any]) -> bool:
        steady = [inputs[at] for at in self._steady]
        try:
            facts = [list(map(fact, steady)) for fact in _FACTS]
        except (AttributeError, RuntimeError, TypeError):  # one is no dense tensor
            return False
        if facts != self._accepted:
            claims: list[tuple[Index, int, Index]] = []
            if not all(self._fits(at, inputs[at], claims) for at in self._steady) or _bound(claims) is None:
                return False
            self._accepted = facts
        return True

    def _fits(self, position: int, x: Any, claims: list[tuple[Index, int, Index]]) -> bool:
        spec = self._signature.inputs[position]
        if type(x) not in self._kinds[position] or not _is_plain(x, spec):
            return False
        shape, strides, offset = x.shape, x.stride(), x.storage_offset()
        if len(shape) != len(spec.shape) or (spec.starts_storage and offset):
            return False
        claims += ((size, actual, 0) for size, actual in zip(spec.shape, shape, strict=True))
        claims += zip(spec.strides, strides, spec.shape if x.numel() else [1] * len(shape), strict=True)
        # A storage may have been resized under its tensor.
        return not x.numel() or (offset + span_of(shape, strides)) * x.itemsize <= x.untyped_storage().nbytes()

    def _lie_apart(self, inputs: Sequence[torch.Tensor]) -> bool:
        """Whether what is written overlaps just what it did in the trace."""
        address = torch_private.read_address
        if any(address(inputs[at]) != address(inputs[first]) + skip for at, first, skip in self._anchored):
            return False
        if not self._changing:
            return True
        for x, group in zip(inputs, self._groups, strict=True):
            if group in self._changing:
                x.data_ptr()  # a copy-on-write storage gets memory of its own before any address is compared
        ranges = [(group, *byte_range(x)) for x, group in zip(inputs, self._groups, strict=True)]
        return not any(
            other != group and max(start, first) < min(end, last)
            for group, start, end in ranges
            if group in self._changing
            for other, first, last in ranges
        )


def byte_range(x: torch.Tensor) -> tuple[int, int]:
    start = torch_private.read_address(x)
    return start, start + span_of(x.shape, x.stride()) * x.itemsize


def _bound(claims: Sequence[tuple[Index, int, Index]]) -> Sizes | None:
    """The symbols' values, if all the claims then hold."""
    sizes = Sizes()
    symbols = [claim for claim in claims if isinstance(claim[0], Formula) and claim[0].op == "symbol"]
    for symbol, value, _ in sorted(symbols, key=lambda claim: claim[2] != 0 and low(claim[2]) <= 1):
        sizes.setdefault(symbol, value)  # type: ignore[arg-type]
    if any(value < SMALLEST_SYMBOL for value in sizes.values()):
        return None
    return sizes if all(sizes.of(size) == value or sizes.of(along) == 1 for size, value, along in claims) else None


def _is_plain(x: torch.Tensor, spec: InputSpec) -> bool:
    """Another layout, a wrapper, or a negative or conjugate bit shows in the dispatch keys."""
    device, keys = _plain_tensors(spec.device)
    return torch_private.dispatch_keys(x) in keys and x.device == device and x.dtype == getattr(torch, spec.dtype)


@cache
def _plain_tensors(name: str) -> tuple[torch.device, set[int]]:
    keys = set()
    for inference in (False, True):
        with torch_private.no_torch_dispatch(), torch.inference_mode(inference):
            keys.add(torch_private.dispatch_keys(torch.empty(0, device=name)))
    return torch.device(name), keys
