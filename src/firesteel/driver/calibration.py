"""What the example calls have shown of a program, for as long as its weights stay the same."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from firesteel.capture.result import Capture
from firesteel.driver.compilation import Compilation
from firesteel.driver.examples import Example
from firesteel.driver.observation import Observation
from firesteel.ir.quantized import Calibration
from firesteel.pytorch import torch_private


class Findings(NamedTuple):
    """The keys are the addresses of weights."""

    ranges: dict[int, tuple[float, ...]]
    in_float: frozenset[int] = frozenset()

    def for_capture(self, capture: Capture) -> Calibration:
        """A layer's weight may lie inside one of the capture's inputs."""
        ranges, in_float = [], []
        for position, (spec, x) in enumerate(zip(capture.signature.inputs, capture.inputs, strict=True)):
            if spec.weight and x.dim() > 1:
                start = torch_private.read_address(x)
                inside = range(start, start + x.nbytes)
                places = {at: (position, (at - start) // x.itemsize) for at in self._addresses() if at in inside}
                ranges += [(place, self.ranges[at]) for at, place in places.items() if at in self.ranges]
                in_float += [place for at, place in places.items() if at in self.in_float]
        return Calibration(tuple(sorted(ranges)), tuple(sorted(in_float)))

    def _addresses(self) -> Iterable[int]:
        return self.ranges.keys() | self.in_float if self.in_float else self.ranges


class Calibrator:
    """All the variants and parts of a program share one. `find_program` gives what the examples are calls of."""

    def __init__(self, examples: Sequence[Example], find_program: Callable[[], Any] = lambda: None) -> None:
        self.examples, self.find_program = examples, find_program
        self.observation = Observation()
        self.findings = Findings({})
        self.is_measured = False
        self._variants: weakref.WeakSet[Any] = weakref.WeakSet()  # those that rely on the findings
        self._weights: dict[int, tuple[weakref.ref[torch.Tensor], str]] | None = None

    def __iter__(self) -> Iterator[Example]:
        return iter(self.examples)

    def __reduce__(self) -> Any:
        return Calibrator, (self.examples,)

    def of(self, find_program: Callable[[], Any]) -> "Calibrator":
        return Calibrator(self.examples, find_program)

    def findings_for(self, capture: Capture) -> Findings:
        """It runs the examples, unless that has been done with these very weights."""
        weights = [x for spec, x in zip(capture.signature.inputs, capture.inputs, strict=True) if spec.weight]
        if not self.has_seen(weights):
            self._calibrate(weights)
        return self.findings

    def has_seen(self, weights: Iterable[torch.Tensor]) -> bool:
        """Whether these are among the calibrated weights, and none of those has changed."""
        known = self._weights
        if known is None or not all(id(x) in known and known[id(x)][0]() is x for x in weights):
            return False
        written = self.observation.written
        return all(key in written or (x := held()) is None or _digest(x) == was for key, (held, was) in known.items())

    def watch(self, compilation: Compilation, findings: Findings, recheck: bool) -> None:
        """It takes no more calls once its weights change. With `recheck`, they may have done so during its build."""
        variant: Any = compilation.variant
        owner = weakref.proxy(compilation)

        def admits(weights: Sequence[torch.Tensor]) -> bool:
            owner.is_outdated = owner.is_outdated or findings is not self.findings or not self.has_seen(weights)
            return not owner.is_outdated

        variant.admit_only(admits)
        self._variants.add(variant)
        if recheck and not admits(()):
            variant.refresh()

    def adopt(self, findings: Findings) -> None:
        self.findings = findings
        for variant in list(self._variants):
            variant.refresh()  # so that it asks whether it still holds

    def _calibrate(self, weights: Sequence[torch.Tensor]) -> None:
        observation = Observation()
        observation.run(self.find_program(), self.examples)
        found = ((key, layer.ranges()) for key, layer in observation.layers.items())
        ranges = {key: tuple(sizes.tolist()) for key, sizes in found if sizes is not None}
        weights = [*weights, *observation.held.values()]
        if self._weights is not None and ranges == self.findings.ranges:  # as for a branch that no example takes
            weights += [x for held, _ in self._weights.values() if (x := held()) is not None]
        else:
            self.adopt(Findings(ranges))
        self.is_measured &= _are_equal(observation.results, self.observation.results)
        self.observation = observation
        self._weights = {key: (weakref.ref(x), _digest(x)) for key, x in {id(x): x for x in weights}.items()}


def _are_equal(ours: Sequence[Sequence[torch.Tensor]], theirs: Sequence[Sequence[torch.Tensor]]) -> bool:
    return bool(ours and theirs) and len(ours[0]) == len(theirs[0]) and all(map(torch.equal, ours[0], theirs[0]))


def _digest(x: torch.Tensor) -> str:
    """It tells a change of values from a mere chance to write, as when a checkpoint is saved."""
    if x.layout != torch.strided or not x.numel() or x.is_quantized or x.is_meta:
        return ""
    with torch_private.plain_eager(), torch.no_grad():
        x = torch.atleast_2d(x.detach())
        kind = x.dtype if x.is_complex() else torch.float32
        sums = x.sum([*range(1, x.dim())], dtype=kind), x.sum(0, dtype=kind).flatten()
        weighted = [(part * torch.linspace(1, 2, len(part), device=x.device)).sum().item() for part in sums]
    return repr((torch_private.read_address(x), weighted))
