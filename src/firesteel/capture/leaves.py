"""The caller's tensors in a trace that autograd sees: what it reads of them, and what it changes."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from firesteel.capture.bindings import Bindings
from firesteel.capture.python.entry import GRAD, Entry, Field
from firesteel.capture.python.outcome import Effects
from firesteel.capture.result import Untraceable
from firesteel.capture.tracer import Traced
from firesteel.pytorch import torch_private
from firesteel.pytorch.history import Node, leaves_of, nodes_behind

_REQUIRES_GRAD = Field("requires_grad")


class Leaves:
    """A real tensor is changed like any object, and changed back afterwards. A stand-in is changed in its place."""

    def __init__(self, bindings: Bindings) -> None:
        self.bindings, self.heap, self.assembly = bindings, bindings.heap, bindings.assembly
        self.marked: set[int] = set()  # the positions of the inputs that the program makes require grad
        self._grads: dict[int, tuple[Tensor, Tensor | None]] = {}  # by id: a stand-in, and the `grad` that it came with

    def handlers(self) -> dict[Any, Any]:
        """For `Escapes`."""
        return {Tensor.requires_grad_: self._set_flag, Tensor.requires_grad.__set__: self._set_flag}  # type: ignore[attr-defined]

    def entry_of(self, x: Tensor) -> Entry | None:
        return self.heap.entries.get(id(self.bindings.original(x)))

    def _set_flag(self, x: Tensor, requires_grad: bool = True) -> Tensor:
        if entry := self.entry_of(x):
            self.heap.field(entry, _REQUIRES_GRAD, replaceable=False)
            if requires_grad != torch_private.requires_grad(x):
                if not entry.value.is_leaf:
                    raise Untraceable("the program changes whether a tensor with a history requires grad")
                if entry.value is x:
                    self.heap.write(entry, _REQUIRES_GRAD)
                if requires_grad:
                    self.bindings.handle(x)
                    self.marked.add([*map(id, self.assembly.tensors)].index(id(entry.value)))
        return Tensor.requires_grad_(x, requires_grad)

    def use_grad(self, x: Tensor, writing: bool) -> None:
        """The program or the engine is about to read the `grad` of `x`, or to assign to it."""
        entry = self.entry_of(x)
        if entry is None:
            return
        with torch_private.no_torch_function():
            self._require_leaf(entry)
            if entry.value is not x and id(x) not in self._grads:
                self.heap.field(entry, GRAD, replaceable=False)
                x.grad = entry.value.grad
                self._grads[id(x)] = x, x.grad
            elif entry.value is x and writing:
                self.heap.write(entry, GRAD)
            elif entry.value is x:
                self.heap.field(entry, GRAD, replaceable=False)

    def receive_gradient(self, leaf: Tensor, accumulate: bool) -> None:
        """The engine is about to run the hooks of `leaf`, and perhaps to add to its `grad`."""
        entry = self.entry_of(leaf)
        if entry is None:
            return
        for name in torch_private.TENSOR_HOOKS:
            self.heap.field(entry, Field(name), replaceable=False)
            self.heap.everything([hooks := entry.get(Field(name))])
            if hooks and entry.value is not leaf:
                raise Untraceable(f"{entry.name} has a hook for its gradient")
        if accumulate:
            self.use_grad(leaf, writing=False)
            self.use_grad(leaf, writing=True)

    def enter_earlier_graph(self, nodes: Collection[Node], executed: Collection[Node], freed: Collection[Node]) -> None:
        """A held tensor may have a history, as `linspace(..., requires_grad=True).view(-1, 1)` has.

        The engine may go one node into it. Any further, it could run hooks of tensors that no guard can reach.
        """
        for x in [x for x in self.assembly.tensors if x.grad_fn in nodes]:
            entry, node = self.heap.entries.get(id(x)), x.grad_fn
            behind = nodes_behind([node])
            ends = leaves_of(behind)
            is_plain = len(behind) == len(ends) + 1 and node not in freed and not isinstance(node, BackwardCFunction)
            is_watched = x.retains_grad or any(getattr(x, name) for name in torch_private.TENSOR_HOOKS)
            if entry is None or not entry.pinned or is_watched or (node in executed and not is_plain):
                raise Untraceable("the program differentiates through a tensor that was computed before the call")
            for name in ("grad_fn", "retains_grad", *torch_private.TENSOR_HOOKS):
                self.heap.field(entry, Field(name), replaceable=False)
                self.heap.everything([entry.get(Field(name))] * (name != "grad_fn"))
            for leaf in ends:
                self.heap.field(self.heap.pin(leaf, f"a leaf behind {entry.name}"), _REQUIRES_GRAD, replaceable=False)

    def require_own_graph(self, leaves: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """The engine must end at leaves that each call has. `inputs` are those that it is asked about."""
        if not {*map(id, self.bindings.originals.values())}.isdisjoint(map(id, leaves)):
            raise Untraceable("the program differentiates by a tensor that is both an argument and held")
        given = [entry.value for x in inputs if (entry := self.entry_of(x))]
        for leaf in leaves:
            if entry := self.entry_of(leaf):
                if not inputs or any(x is not entry.value for x in given):
                    self._require_leaf(entry)
            elif type(leaf) is not Traced and not torch_private.is_transformed(leaf):
                raise Untraceable("the program differentiates by a tensor that only another's history leads to")

    def _require_leaf(self, entry: Entry) -> None:
        if not entry.pinned:
            self.heap.field(entry, Field("is_leaf"), replaceable=False)
        if not entry.value.is_leaf:
            raise Untraceable(f"the program differentiates through {entry.name}, which was computed before the call")

    def guard(self) -> None:
        """Which inputs require grad has decided what autograd recorded."""
        seen = self.bindings.tracer.seen_by_autograd
        for x, handle in zip(self.assembly.tensors, self.assembly.handles, strict=True):
            matters = x.requires_grad or (handle in seen and (x.is_floating_point() or x.is_complex()))
            if matters and (entry := self.heap.entries.get(id(x))):
                self.heap.field(entry, _REQUIRES_GRAD, replaceable=False)
                if x.requires_grad and not entry.pinned:
                    self.heap.field(entry, Field("is_leaf"), replaceable=False)

    def hand_back(self, outcome: Effects) -> None:
        """Each call does to its own arguments what the trace has done to their stand-ins."""
        for x in self.bindings.stand_ins.values():
            if (flag := torch_private.requires_grad(x)) != self.bindings.originals[id(x)].requires_grad:
                outcome.assign(x, "requires_grad", flag)
        for leaf, before in self._grads.values():
            if leaf.grad is not before:
                outcome.assign(leaf, "grad", leaf.grad)
