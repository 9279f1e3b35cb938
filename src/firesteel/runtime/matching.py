"""A signature's arguments and guards, evaluated in Python. `arguments.py` and `inputs.py` do the same natively.

It matches calls to GPU variants, and reports for any variant how a call differs from its signature.
"""

import math
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

import torch

from firesteel.errors import first_line
from firesteel.ir.access import ABSENT
from firesteel.ir.index import SMALLEST_SYMBOL, Formula, Index, low
from firesteel.ir.signature import (
    Container,
    Guard,
    Known,
    Modes,
    NumberOutput,
    Object,
    Pattern,
    Plain,
    Same,
    Signature,
    Size,
    Tensor,
)
from firesteel.pytorch import containers, roomy, torch_private
from firesteel.pytorch.eager import byte_range, dtype_name
from firesteel.runtime.packing import span_of
from firesteel.runtime.sizes import Sizes
from firesteel.runtime.snapshots import Snapshot
from firesteel.runtime.watchpoints import Watchpoints, matches

_SNAPSHOTS_KEPT = 128  # Dynamo calls one variant with the weights of each of a model's equal layers


class Difference(NamedTuple):
    name: str
    text: str  # what follows the name in a sentence
    guard: Guard | None = None
    weight: float = 1  # how far it puts the call from the variant
    resized: bool = False  # whether it is a container with other items

    def __str__(self) -> str:
        return f"{self.name} {self.text}" + (f" ({self.guard.line})" if self.guard and self.guard.line else "")


OUT_OF_REACH = Difference("the sizes", "are far from those that it was planned for")


def current_modes(device: str = "cpu") -> Modes:
    autocast = dtype_name(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None
    table, level = torch_private.dual_level()
    return Modes(dtype_name(torch.get_default_dtype()), autocast, table[level], len(torch_private.function_modes()))


class Match:
    """The inputs, registers and sizes bound while matching a call."""

    def __init__(self, held: Sequence[Any]) -> None:
        self.inputs: list[Any] = list(held)  # as the signature lists them
        self.names: dict[int, tuple[str, Guard | None]] = {}  # of the supplied ones, with the guards that find them
        self.registers: dict[int, Any] = {}
        self.claims: list[tuple[Index, int, Index, Any]] = []  # size, value, size that waives the check if 1, owner
        self.sizes = Sizes()
        self.weights: Snapshot | None = None  # the same object for as long as the weights lie where they did

    def operand(self, pattern: Pattern) -> Any:
        """`LookupError` if the guard that would have found it has failed."""
        if isinstance(pattern, Tensor):
            return self.inputs[pattern.position] if self.names[pattern.position] else None
        return self.registers[pattern.register] if isinstance(pattern, Known) else pattern.value  # type: ignore[union-attr]

    def built(self, pattern: Pattern, outputs: Sequence[torch.Tensor]) -> Any:
        """A result, or the operand of an effect."""
        if isinstance(pattern, (Tensor, NumberOutput)):
            return outputs[pattern.position] if isinstance(pattern, Tensor) else outputs[pattern.position].item()
        if isinstance(pattern, Container):
            children = [self.built(child, outputs) for child in pattern.children]
            return containers.assembled(pattern.kind, pattern.keys, children)
        return self.sizes.of(pattern.value) if isinstance(pattern, Size) else self.operand(pattern)

    def finish(self, signature: Signature, outputs: Sequence[torch.Tensor]) -> Any:
        """Apply the effects and return the result."""
        for operation, operands, register in signature.effects:
            made = operation(*[self.built(x, outputs) for x in operands])
            if register is not None:
                self.registers[register] = made
        return self.built(signature.result, outputs)


class Matcher:
    """With no `modes`, Dynamo has guarded them. `written` has the positions of the inputs that a call writes.

    `settings` returns the differences in a GPU's settings.
    """

    def __init__(
        self,
        signature: Signature,
        examples: Sequence[torch.Tensor],
        written: Collection[int],
        modes: Modes | None,
        device: str = "cpu",
        settings: Callable[[], Iterable[Difference]] = tuple,
    ) -> None:
        specs, supplied = signature.inputs, signature.supplied()
        self._signature, self._modes, self._device = signature, modes, device
        self._settings = settings
        self._held: list[Any] = [None if at in supplied else x for at, x in enumerate(examples)]
        self._kinds = [(type(x), torch.Tensor, torch.nn.Parameter) for x in examples]
        self._groups = [at if spec.anchor is None else spec.anchor[0] for at, spec in enumerate(specs)]
        self._changing = {self._groups[at] for at in written}
        # A model has hundreds of weights, which are checked in full only when a quick check finds a change.
        static = [all(isinstance(size, int) for size in (*spec.shape, *spec.strides)) for spec in specs]
        self._steady = [at for at, spec in enumerate(specs) if static[at] and (at not in supplied or spec.weight)]
        self._varying = sorted(set(range(len(specs))).difference(self._steady))
        self._anchored = [(at, *spec.anchor) for at, spec in enumerate(specs) if spec.anchor]
        self._accepted: dict[tuple[int, ...], Snapshot] = {}

    @cached_property
    def _watchpoints(self) -> Watchpoints:
        return Watchpoints(self._signature.guards)

    def match(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Match | None:
        match = Match(self._held)
        return (
            match
            if self._watchpoints.hold() and not any(self._compare(match, args, kwargs, self._watchpoints.others))
            else None
        )

    def differences(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Difference]:
        with torch_private.no_torch_function():
            return list(self._compare(Match(self._held), args, kwargs, self._signature.guards))

    def state(self) -> tuple[Match, list[Difference]]:
        """Evaluate the guards that depend on no argument."""
        match = Match(self._held)
        differences = [*self._guarded(match, self._signature.guards)]
        known = [at for at, x in enumerate(match.inputs) if x is not None]
        return match, differences + [x for at in known for x in self._tensor(match, at)]

    def _compare(
        self, match: Match, args: tuple[Any, ...], kwargs: Mapping[str, Any], guards: Sequence[Guard]
    ) -> Iterator[Difference]:
        signature, names = self._signature, [name for name, _ in self._signature.kwargs]
        if len(args) != len(signature.args) or (
            list(kwargs) != names if signature.ordered else kwargs.keys() != {*names}
        ):
            yield Difference(
                "the call",
                f"has {len(args)} positional arguments and the keywords {list(kwargs)}, "
                f"where the variant takes {len(signature.args)} positional and {names}",
                weight=math.inf,
            )
            return
        yield from chain(self._in_modes(), self._settings())
        whole = True
        for difference in chain(self._arguments(match, args, kwargs), self._guarded(match, guards)):
            whole = False
            yield difference
        for at in self._varying if whole and self._steady_fit(match) else range(len(match.inputs)):
            for difference in self._tensor(match, at) if match.inputs[at] is not None else ():
                whole = False
                yield difference
                break
        if whole:
            yield from islice(self._together(match), 1)

    def _arguments(self, match: Match, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Iterator[Difference]:
        for at, pattern in enumerate(self._signature.args):
            yield from self._pattern(match, pattern, args[at], f"argument {at}", None)
        for name, pattern in self._signature.kwargs:
            yield from self._pattern(match, pattern, kwargs[name], f"argument {name!r}", None)

    def _in_modes(self) -> Iterator[Difference]:
        if self._modes is None:
            return
        now, then = current_modes(self._device), self._modes
        if now.default_dtype != then.default_dtype:
            yield Difference("the default dtype", f"is {now.default_dtype}, not {then.default_dtype}")
        if now.autocast != then.autocast:
            yield Difference("autocast", f"is {now.autocast or 'off'}, not {then.autocast or 'off'}")
        if now.dual_level != then.dual_level:
            yield Difference("forward-mode differentiation", "is " + ("on" if now.dual_level >= 0 else "off"))
        if torch_private.in_dispatch_mode() or then.function_modes not in (None, now.function_modes):
            yield Difference("a TorchDispatchMode or a TorchFunctionMode", "has begun or ended")
        if torch.jit.is_tracing():
            yield Difference("torch.jit.trace", "is running")

    def _guarded(self, match: Match, guards: Sequence[Guard]) -> Iterator[Difference]:
        for guard in guards:
            try:
                operands = [x.value if type(x) in (Same, Plain) else match.operand(x) for x in guard.operands]  # type: ignore[union-attr]
            except LookupError:
                continue
            try:
                value = guard.operation(*operands)
            except Exception as error:
                yield Difference(guard.name, f"raises {first_line(error)}", guard)
                continue
            if type(expected := guard.expected) not in (Same, Plain) or not matches(expected, value):
                yield from self._pattern(match, expected, value, guard.name, guard)

    def _pattern(self, match: Match, expected: Any, x: Any, name: str, guard: Guard | None) -> Iterator[Difference]:
        kind = type(expected)
        if kind is Size and not isinstance(expected.value, Formula):
            expected, kind = Plain(expected.value), Plain
        if kind in (Same, Plain):
            if not matches(expected, x):
                yield Difference(name, _contrast(x, expected.value), guard)
        elif kind is Known:
            if match.registers.get(expected.register, x) is not x:
                yield Difference(name, "is another object than the one that it has to be", guard)
        elif not (isinstance(x, torch.Tensor) if kind is Tensor else type(x) is getattr(expected, "kind", int)):
            wanted = "Tensor" if kind is Tensor else getattr(expected, "kind", int).__name__
            yield Difference(name, f"is {_article(x)}, not {_with_article(wanted)}", guard)
        elif kind is Tensor:
            if expected.position not in match.names:
                match.inputs[expected.position], match.names[expected.position] = x, (name, guard)
            elif match.inputs[expected.position] is not x:
                yield Difference(name, f"must be the same tensor as {match.names[expected.position][0]}", guard)
        elif kind is Size:
            match.claims.append((expected.value, x if x.bit_length() < 64 else 0, 0, (name, guard)))
        else:
            if expected.register is not None:
                match.registers[expected.register] = x
            if kind is not Object:
                yield from self._container(match, expected, x, name, guard)

    def _container(self, match: Match, expected: Container, x: Any, name: str, guard: Any) -> Iterator[Difference]:
        children = containers.children_of(expected.kind, expected.keys, x)
        if children is None:
            keys = containers.parts_of(x)[1]  # type: ignore[index]
            yield Difference(name, f"has the keys {keys}, not {expected.keys}", guard, resized=True)
        elif len(children) != len(expected.children):
            yield Difference(name, f"has {len(children)} items, not {len(expected.children)}", guard, resized=True)
        else:
            keys = expected.keys if expected.kind is dict else range(len(children))
            for key, pattern, child in zip(keys, expected.children, children, strict=True):
                yield from self._pattern(match, pattern, child, f"{name}[{key!r}]", guard)

    def _steady_fit(self, match: Match) -> bool:
        steady = [match.inputs[at] for at in self._steady]
        match.weights = self._accepted.get(ids := tuple(map(id, steady)))
        if match.weights is None or not match.weights.holds():
            if any(x is None or any(self._tensor(match, at)) for at, x in zip(self._steady, steady, strict=True)):
                return False
            if len(self._accepted) >= _SNAPSHOTS_KEPT:
                self._accepted.clear()
            match.weights = self._accepted[ids] = Snapshot(steady)
        return True

    def _name(self, match: Match, position: int) -> tuple[str, Guard | None]:
        if position in match.names:
            return match.names[position]
        x = match.inputs[position]
        guard = next((g for g in self._signature.guards if type(g.expected) is Same and g.expected.value is x), None)
        return (guard.name, guard._replace(place=None)) if guard else ("a weight", None)

    def _tensor(self, match: Match, position: int) -> Iterator[Difference]:
        spec, x, text = self._signature.inputs[position], match.inputs[position], ""
        roomy.settle(x)  # it may be from another thread
        if type(x) not in self._kinds[position]:
            text = f"is a {type(x).__name__}, not a Tensor"
        elif x.device != _plain_tensors(spec.device)[0]:
            text = f"is on {x.device}, not {spec.device}"
        elif torch_private.dispatch_keys(x) not in _plain_tensors(spec.device)[1]:
            text = "is not a plain, dense tensor"  # but of another layout, a wrapper, negative or conjugate
        elif x.dtype != getattr(torch, spec.dtype):
            text = f"has dtype {dtype_name(x.dtype)}, not {spec.dtype}"
        elif x.ndim != len(spec.shape) or any(
            type(a) is int and a != b for a, b in zip(spec.shape, x.shape, strict=True)
        ):
            text = f"has shape {list(x.shape)}, not {list(spec.shape)}"
        elif spec.starts_storage and x.storage_offset():
            text = "does not start its storage"
        elif (
            x.numel()
            and (x.storage_offset() + span_of(x.shape, x.stride())) * x.itemsize > x.untyped_storage().nbytes()
        ):
            text = "has lost its memory"
        if text:
            name, guard = self._name(match, position)
            yield Difference(name, text, guard)
            return
        for axis, (size, stride) in enumerate(zip(spec.shape, spec.strides, strict=True)):
            if type(size) is not int:
                match.claims.append((size, x.shape[axis], 0, ("size", axis, position)))
            if type(stride) is not int:
                match.claims.append((stride, x.stride(axis), size if x.numel() else 1, ("stride", axis, position)))
            elif stride != x.stride(axis) and x.shape[axis] != 1 and x.numel():
                name, guard = self._name(match, position)
                yield Difference(f"stride {axis} of {name}", f"is {x.stride(axis)}, not {stride}", guard)

    def _together(self, match: Match) -> Iterator[Difference]:
        """The checks that span several tensors. Each may assume that the earlier ones passed."""

        def about(whose: Any, text: str) -> Difference:
            name, guard = whose if len(whose) == 2 else self._name(match, whose[2])
            return Difference(name if len(whose) == 2 else f"{whose[0]} {whose[1]} of {name}", text, guard)

        sizes = match.sizes
        symbols = [claim for claim in match.claims if isinstance(claim[0], Formula) and claim[0].op == "symbol"]
        for symbol, value, _, whose in sorted(symbols, key=lambda claim: claim[2] != 0 and low(claim[2]) <= 1):
            if sizes.setdefault(symbol, value) < SMALLEST_SYMBOL:  # type: ignore[arg-type]
                yield about(whose, f"is {value}, and must be at least {SMALLEST_SYMBOL}")
        bound = dict(sizes)
        for size, value, along, whose in match.claims:
            if sizes.of(size) != value and sizes.of(along) != 1:
                yield about(whose, f"is {value}, not {sizes.of(size)}")
        for condition in self._signature.conditions:
            if not sizes.holds(condition):
                yield Difference("the sizes", f"{bound} do not meet the condition {condition}")
        if self._modes and len({id(match.inputs[at]) for at in match.names}) < len(match.names):
            yield Difference("one tensor", "is given twice, where the variant takes different ones")
        if not self._lie_apart(match.inputs):
            yield Difference("a tensor that is written", "overlaps the others in another way")
        if (reach := self._signature.reach) and not reach.least <= sizes.of(reach.footprint) <= reach.most:
            yield OUT_OF_REACH

    def _lie_apart(self, inputs: Sequence[torch.Tensor]) -> bool:
        """Whether the written inputs overlap other inputs exactly as they did in the trace."""
        if not self._changing and not self._anchored:
            return True
        for x, group in zip(inputs, self._groups, strict=True):
            if group in self._changing:
                x.data_ptr()  # a copy-on-write storage gets memory of its own before any address is compared
        ranges = [(group, *byte_range(x)) for x, group in zip(inputs, self._groups, strict=True)]
        if any(ranges[at][1] != ranges[first][1] + skip for at, first, skip in self._anchored):
            return False
        return not any(
            other != group and max(start, first) < min(end, last)
            for group, start, end in ranges
            if group in self._changing
            for other, first, last in ranges
        )


def _contrast(now: Any, then: Any) -> str:
    shown = [_shown(x) for x in (now, then)]
    if shown[0] != shown[1]:
        return f"is {shown[0]}, not {shown[1]}"
    return "has changed" if isinstance(now, (tuple, frozenset)) else "has been replaced"


def _shown(x: Any) -> str:
    simple = (type(None), int, float, complex, str, torch.dtype, torch.device, type(ABSENT))
    if isinstance(x, simple) or (type(x) is tuple and all(isinstance(part, simple) for part in x)):
        return reprlib.repr(x)
    return getattr(x, "__qualname__", None) or _article(x)


def _article(x: Any) -> str:
    return repr(x) if x is None or x is ABSENT else _with_article(type(x).__name__)


def _with_article(name: str) -> str:
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


@cache
def _plain_tensors(name: str) -> tuple[torch.device, set[int]]:
    keys = set()
    for inference in (False, True):
        with torch_private.no_torch_dispatch(), torch.inference_mode(inference):
            keys.add(torch_private.dispatch_keys(torch.empty(0, device=name)))
    return torch.device(name), keys
