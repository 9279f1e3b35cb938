"""The inputs that each call looks up again, in its arguments or through its guards, and their stand-ins."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch

from firesteel.capture.handles import Handle
from firesteel.capture.python import values
from firesteel.capture.python.entry import Entry, copy_of
from firesteel.capture.python.heap import Heap
from firesteel.capture.python.scalars import RuntimeScalar, scalar_of
from firesteel.capture.symbols import node_of
from firesteel.capture.tracer import Traced, Tracer
from firesteel.ir.index import SMALLEST_SYMBOL
from firesteel.ir.signature import Container, InputSpec, Known, Pattern, Plain, Size, Tensor
from firesteel.pytorch import containers, torch_private

# Whether a size becomes a symbol. It is given an argument's number among the leaves or a guard's place, then an axis
# or None for an int, then the size.
Symbolic = Callable[[Any, int | None, int], bool]


class Bindings:
    def __init__(
        self,
        tracer: Tracer,
        symbolic: Symbolic,
        weights: Collection[int],
        changing: Collection[Hashable],
        scalars: bool,
    ) -> None:
        self.tracer, self.assembly, self.symbolic, self.weights = tracer, tracer.assembly, symbolic, weights
        self.heap = Heap(self, changing, scalars)
        self.leaves, self.has_scalars = 0, False
        self.are_sizes = False  # whether int arguments are sizes, as Dynamo's are, rather than any ints
        self.stand_ins: dict[int, Traced] = {}  # by position
        self.originals: dict[int, torch.Tensor] = {}  # by the id of the stand-in
        self._call = Entry(None, Plain(None), "", None, pinned=False, rooted=True)

    def close(self) -> None:
        """Let go of the stand-ins and of the caller's objects."""
        self.stand_ins.clear()
        self.originals.clear()
        self.heap.close()

    def add_overlapping(self, tensors: Sequence[torch.Tensor]) -> None:
        specs = [self.tracer.symbols.spec(x, (), weight=False) for x in tensors]
        for x, handle in zip(tensors, self.assembly.add_overlapping(specs, tensors), strict=True):
            self.tracer.held[id(x)] = handle

    def argument(self, x: Any, name: str) -> tuple[Pattern, Any]:
        """The pattern that later calls must match, and the value that the program gets. Containers are copied."""
        parts = containers.parts_of(x)
        if parts is None:
            return self._leaf(x, name)
        if name in self.heap.changing and type(x) in (list, dict):  # its length keeps changing, and may not matter
            self.leaves += len(containers.leaves_of(x))
            return self.heap.describe(x, name, name, self._call, replaceable=True)
        kind, keys = type(x), parts[1] if type(x) is dict else range(len(parts[0]))
        children = [self.argument(child, f"{name}[{key!r}]") for key, child in zip(keys, parts[0], strict=True)]
        copy, register = containers.assembled(kind, parts[1], [seen for _, seen in children]), None
        if not issubclass(kind, tuple):
            register = self.heap.register(x)
            entry = self.heap.enter(copy, Known(register), name, name, pinned=False, rooted=True)
            entry.copied = True
            if isinstance(copy, values.CONTAINERS):
                entry.whole, entry.before = True, copy_of(copy)
        return Container(kind, tuple([pattern for pattern, _ in children]), parts[1], register), copy

    def _leaf(self, x: Any, name: str) -> tuple[Pattern, Any]:
        leaf, self.leaves = self.leaves, self.leaves + 1
        if isinstance(x, torch.Tensor):
            position = self._position(x, leaf, name, weight=leaf in self.weights)
            spec = self.assembly.specs[position]
            # An optimizer knows its parameters by their identity, and autograd finds their hooks on them.
            if self.tracer.differentiates and x.requires_grad and x.is_leaf and _is_fixed(spec, x):
                return Tensor(position), x
            return Tensor(position), self._stand_in(position)
        if type(x) is int:
            varies = self.symbolic(leaf, None, x) if x >= SMALLEST_SYMBOL else leaf in self.heap.changing
            if not varies or not self.heap.scalars:
                return Plain(x), x
            if self.are_sizes and x >= SMALLEST_SYMBOL:
                return Size(symbol := self.tracer.symbols.of(x)), self.tracer.size(symbol)
        elif type(x) in values.INERT and type(x) is not float:
            return Plain(x), x
        pattern, seen = self.heap.describe(x, name, leaf, self._call, replaceable=True, changes=type(x) is int)
        if scalar := scalar_of(seen):
            scalar.is_shared = True
        return pattern, seen

    def _position(self, x: torch.Tensor, place: Hashable, name: str, weight: bool = False, fixed: bool = False) -> int:
        tracer, assembly = self.tracer, self.assembly
        if id(x) not in tracer.held:
            sizes = [] if weight or fixed or x.is_nested else list(enumerate(x.shape))
            axes = [axis for axis, size in sizes if self.symbolic(place, axis, size) and size >= SMALLEST_SYMBOL]
            pitched = functools.partial(self.symbolic, (place, "pitch")) if sizes else None
            tracer.held[id(x)] = assembly.add_input(tracer.symbols.spec(x, axes, weight, pitched), x)
        position = assembly.position_of(tracer.held[id(x)])
        if id(x) not in self.heap.entries:
            self.heap.enter(x, Tensor(position), name, place, pinned=False, rooted=True)
        return position

    def _stand_in(self, position: int) -> Traced:
        if position not in self.stand_ins:
            self.stand_ins[position] = made = self.tracer.tensor(self.assembly.handles[position])
            self.originals[id(made)] = original = self.assembly.tensors[position]
            if self.tracer.differentiates and original.requires_grad:
                with torch_private.no_torch_function():
                    made.requires_grad_()
        return self.stand_ins[position]

    def handle(self, x: torch.Tensor) -> Handle:
        with torch_private.no_torch_function():
            return self.tracer.handle(x)

    def original(self, x: torch.Tensor) -> torch.Tensor | None:
        return self.originals.get(id(x)) if type(x) is Traced else x

    # For the heap

    def supply(self, x: torch.Tensor, name: str, place: Hashable, replaceable: bool) -> tuple[Pattern, torch.Tensor]:
        with torch_private.no_torch_function(), torch_private.no_torch_dispatch():
            position = self._position(x, place, name, fixed=not replaceable)
            replaced = replaceable and (not _is_fixed(self.assembly.specs[position], x) or position in self.stand_ins)
            return Tensor(position), self._stand_in(position) if replaced else x

    def use(self, x: torch.Tensor) -> None:
        if type(x) is not Traced and id(x) not in self.tracer.held and id(x) in self.heap.entries:
            self.handle(x)

    def scalar(self, register: int, example: Any, name: str) -> Any:
        self.has_scalars = True
        return RuntimeScalar(self.tracer, self.heap, register, example, name).wrapped()

    def is_stand_in(self, x: Any) -> bool:
        return type(x) is Traced or node_of(x) is not None


def _is_fixed(spec: InputSpec, x: torch.Tensor) -> bool:
    return (spec.shape, spec.strides) == (x.shape, x.stride())
