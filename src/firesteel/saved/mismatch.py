"""Why a saved variant does not answer a call, in words."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from firesteel.capture import patterns
from firesteel.capture.fallback import is_dense
from firesteel.capture.record import GUARD
from firesteel.compilation import Source
from firesteel.eager import dtype_name
from firesteel.ir.index import SMALLEST_SYMBOL, Formula, Index, with_sizes
from firesteel.ir.scalar import FALSE
from firesteel.ir.signature import Container, Pattern, Plain, Signature, Size, Tensor
from firesteel.runtime.arguments import current_modes
from firesteel.torch_private import in_dispatch_mode


def in_saved_order(signature: Signature, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    names = [name for name, _ in signature.kwargs]
    return {name: kwargs[name] for name in names} if set(names) == set(kwargs) else kwargs


def differences(source: Source, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    """The first thing that differs."""
    return next(_Comparison(source).call(args, kwargs))


class _Comparison:
    """Each method yields differences, and may count on there having been none so far."""

    def __init__(self, source: Source) -> None:
        self.source, self.signature = source, source.signature
        self.tensors: dict[int, tuple[str, torch.Tensor]] = {}
        self.sizes: list[tuple[str, Index, int]] = []  # what it is, what is expected, and what was given

    def call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Iterator[str]:
        signature, names = self.signature, [name for name, _ in self.signature.kwargs]
        if len(args) != len(signature.args) or list(kwargs) != names:
            yield (
                f"it takes {len(signature.args)} positional arguments and the keywords {names}, "
                f"not {len(args)} and {list(kwargs)}"
            )
        expected: list[tuple[int | str, Pattern]] = [*enumerate(signature.args), *signature.kwargs]
        for key, pattern in expected:
            given = kwargs[key] if isinstance(key, str) else args[key]
            yield from self.argument(f"argument {key!r}", pattern, patterns.pattern_of(given, Plain))
        yield from self.symbolic_sizes()
        modes, saved = current_modes(), self.source.modes
        if modes.default_dtype != saved.default_dtype:
            yield f"the default dtype is {modes.default_dtype}, not {saved.default_dtype}"
        if modes.autocast != saved.autocast:
            yield f"autocast is {modes.autocast or 'off'}, not {saved.autocast or 'off'}"
        if in_dispatch_mode() or modes != saved:
            yield "a TorchDispatchMode or forward-mode differentiation is active"
        if len({id(x) for _, x in self.tensors.values()}) < len(self.tensors):
            yield "one tensor is given twice, where it takes different ones"
        if branches := dict.fromkeys(step.origin for step in self.source.record.steps if step.operator == GUARD):
            yield f"a branch on a tensor's value goes another way ({'; '.join(branches)})"
        yield "the tensors overlap in memory, or lie in their storage, in another way"

    def argument(self, name: str, expected: Pattern, given: Any) -> Iterator[str]:
        kind = given.kind if isinstance(given, Container) else type(given.value)
        wanted = self.kind_of(expected)
        if kind is not wanted:
            yield f"{name} is a {kind.__name__}, not a {wanted.__name__}"
        elif isinstance(expected, Tensor):
            yield from self.tensor(name, expected.position, given.value)
        elif isinstance(expected, Size):
            self.sizes.append((name, expected.value, given.value))
        elif isinstance(expected, Plain) and repr(given.value) != repr(expected.value):
            yield f"{name} is {given.value!r}, not {expected.value!r}"
        elif isinstance(expected, Container):
            if given.keys != expected.keys:
                yield f"{name} has the keys {given.keys}, not {expected.keys}"
            if len(given.children) != len(expected.children):
                yield f"{name} has {len(given.children)} items, not {len(expected.children)}"
            for at, pair in enumerate(zip(expected.children, given.children, strict=True)):
                yield from self.argument(f"{name}[{expected.keys[at] if kind is dict else at!r}]", *pair)

    def kind_of(self, pattern: Pattern) -> type:
        if isinstance(pattern, Tensor):
            return type(self.source.inputs[pattern.position])
        if isinstance(pattern, Container):
            return pattern.kind
        return type(pattern.value) if isinstance(pattern, Plain) else int

    def tensor(self, name: str, position: int, x: torch.Tensor) -> Iterator[str]:
        spec = self.signature.inputs[position]
        first_name, first = self.tensors.setdefault(position, (name, x))
        if first is not x:
            yield f"{name} must be the same tensor as {first_name}"
        if not is_dense(x) or not x.is_cpu or x.is_conj() or x.is_neg():
            yield f"{name} is not a plain, dense tensor on the CPU"
        if dtype_name(x.dtype) != spec.dtype:
            yield f"{name} has dtype {dtype_name(x.dtype)}, not {spec.dtype}"
        pairs = list(zip(spec.shape, x.shape, strict=False))
        if x.ndim != len(spec.shape) or any(isinstance(a, int) and a != b for a, b in pairs):
            yield f"{name} has shape {list(x.shape)}, not {list(spec.shape)}"
        if x.requires_grad and torch.is_grad_enabled():
            yield f"{name} requires grad, and a saved program is for inference"
        self.sizes += [(f"size {axis} of {name}", *pair) for axis, pair in enumerate(pairs)]
        steps = [axis for axis, size in enumerate(x.shape) if size != 1]
        self.sizes += [(f"stride {axis} of {name}", spec.strides[axis], x.stride(axis)) for axis in steps]

    def symbolic_sizes(self) -> Iterator[str]:
        known: dict[Formula, Index] = {}
        for what, expected, given in self.sizes:
            if isinstance(expected, Formula) and expected.op == "symbol" and expected not in known:
                known[expected] = given
                if given < SMALLEST_SYMBOL:
                    yield f"{what} is {given}, and must be at least {SMALLEST_SYMBOL}"
        for what, expected, given in self.sizes:
            if isinstance(wanted := with_sizes(expected, known), int) and wanted != given:
                yield f"{what} is {given}, not {wanted}"
        for condition in self.signature.conditions:
            if with_sizes(condition, known) is FALSE:
                yield f"the sizes {known} do not meet the condition {condition}"
