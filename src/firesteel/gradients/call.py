"""The nodes that stand for a compiled call in autograd's graph: one for each cut, all served by one rerun."""

import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch.autograd.graph import GradientEdge

from firesteel.capture.record import INPUT, Record
from firesteel.capture.rerun import OUTPUT, Point, Rerun, copies_for, random_state, saving_nothing
from firesteel.errors import UnsupportedError
from firesteel.gradients.cuts import find_cuts
from firesteel.gradients.kept import Copying, Kept
from firesteel.pytorch import eager, torch_private


class _Cut(NamedTuple):
    point: Point
    earlier: list[Point]
    inputs: list[int]


class Gradients:
    """`grad_mode` is that of the trace. `counts` is told of each pass that PyTorch makes.

    With `quantized` weights there are no derivatives: the rerun would give those of the float weights' function.
    The program makes the inputs at the `marked` positions require grad.
    """

    def __init__(
        self, record: Record, written: Collection[int], grad_mode: bool, dual: bool, counts: Counter[str],
        quantized: bool = False, marked: Sequence[int] = (),
    ) -> None:  # fmt: skip
        self._quantized, self._marked = quantized, marked
        self.record, self.written, self._dual, self.counts = record, written, dual, counts
        self.symbols = [symbol for symbol, _ in record.hints]
        # The program may turn grad mode on by itself, and tangents take no notice of it.
        self.in_any_mode = dual or (not grad_mode and any(step.grad is False for step in record.steps))
        self.for_any_input = dual or bool(marked)
        self._cuts: dict[tuple[bool, ...], list[_Cut] | None] = {}  # by the grad mode and what requires grad
        self._copying: Copying | None = None
        self._aliases: set[int] | None = None
        self._draws = False

    def begin(self, *operands: Any) -> "_Recording | _Given | bool":
        """Before the kernels, with the symbols' values and the inputs. False if they must not run."""
        if torch_private.in_transform():
            return False
        sizes, inputs = dict(zip(self.symbols, operands, strict=False)), operands[len(self.symbols) :]
        if torch.is_inference_mode_enabled():
            return _Given({})
        grad_mode = torch.is_grad_enabled()
        for at in self._marked:
            inputs[at].requires_grad_()
        if self._dual:
            rerun = self.rerun(inputs, sizes, grad_mode)
            if any(_has_derivative(rerun.inputs[at]) for at in self.written):
                return False
            outputs = [rerun.known[number] for number in self.record.outputs]
            if self._quantized and not any(map(torch_private.has_tangent, outputs)):
                return _Given({})
            self.count_pass()
            return _Given({at: y for at, y in enumerate(outputs) if _has_derivative(y)})
        if self._copying is None:
            self._draws = draws(self.record)
            self._copying = Copying.of(self.record.inputs, inputs)
        flags = [x.requires_grad for x in inputs]
        if (key := (grad_mode, *flags)) not in self._cuts:
            self._cuts[key] = self._probe(inputs, sizes, grad_mode)
        if not (cuts := self._cuts[key]):
            return False if cuts is None else _Given({})
        kept, state = Kept(self.record.inputs, self._copying, inputs), random_state(inputs) if self._draws else None
        return _Recording(self, cuts, inputs, _Saved(self, kept, flags, sizes, grad_mode, state))

    def count_pass(self) -> None:
        if self._quantized:
            raise UnsupportedError(
                "A program with quantised weights has no gradients. To train it, compile it without quantize=. "
                "To train only what follows it, call it under torch.no_grad()."
            )
        self.counts["eager_gradients"] += 1

    def rerun(self, inputs: Sequence[torch.Tensor], sizes: eager.Sizes, grad_mode: bool, state: Any = None) -> Rerun:
        rerun = Rerun(copies_for(inputs, self.written), sizes, grad_mode)
        with rerun.drawing(state), torch.inference_mode(False):
            rerun.run(self.record.steps, self.record.outputs)
        return rerun

    def _probe(self, inputs: Sequence[torch.Tensor], sizes: eager.Sizes, grad_mode: bool) -> list[_Cut] | None:
        """None if the call changes the history of an input."""
        leaves = [x.detach().requires_grad_() if x.requires_grad else x for x in inputs]
        with saving_nothing():
            rerun = self.rerun(leaves, sizes, grad_mode)
        for at, (x, after) in enumerate(zip(inputs, rerun.inputs, strict=True)):
            if after.requires_grad != x.requires_grad or (x.requires_grad and at in self.written):
                return None
        return [
            _Cut(point, [x for x in reached if x[0] != INPUT], [at for kind, at in reached if kind == INPUT])
            for point, reached in find_cuts(rerun.edges).items()
        ]

    def aliases(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> set[int]:
        """The outputs that share their memory with an input or with another. They are the same at every call."""
        if self._aliases is None:
            storages = [torch_private.impl_address(x.untyped_storage()) for x in (*outputs, *inputs)]
            owners = Counter(storages)
            self._aliases = {at for at in range(len(outputs)) if owners[storages[at]] > 1}
        return self._aliases


def draws(record: Record) -> bool:
    """Whether it may use a random generator."""
    calls = {step.operator for step in record.steps if step.layouts is not None}
    seeded = torch.Tag.nondeterministic_seeded
    return any(not name.startswith("aten.") or seeded in eager.operator_named(name).tags for name in calls)


def _has_derivative(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (x.requires_grad or torch_private.has_tangent(x))


class _Given(NamedTuple):
    outputs: dict[int, torch.Tensor]  # eager's own, which replace the kernels'

    def finish(self, *outputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple([self.outputs.get(at, x) for at, x in enumerate(outputs)])


class _Recording(NamedTuple):
    owner: Gradients
    cuts: list[_Cut]
    inputs: Sequence[torch.Tensor]
    saved: "_Saved"

    def finish(self, *outputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """After the kernels: the outputs, with their history."""
        inputs, aliases = self.inputs, self.owner.aliases(self.inputs, outputs)
        made: dict[Point, torch.Tensor] = {}
        with torch.enable_grad():
            for cut in self.cuts:
                kind, at = cut.point
                if kind != OUTPUT:  # this value only orders the nodes
                    value = torch.empty((), device="cpu")
                else:  # an alias stays a view, so that PyTorch refuses to change it in place
                    value = outputs[at].view_as(outputs[at]) if at in aliases else outputs[at].detach()
                reached = [made[point] for point in cut.earlier] + [inputs[position] for position in cut.inputs]
                made[cut.point] = _Compiled.apply((self.saved, cut, value), *reached)
        return tuple([made.get((OUTPUT, at), x) for at, x in enumerate(outputs)])


@dataclass
class _Pass:
    """Eager's graph of the call, for one `backward()`."""

    edges: dict[Point, GradientEdge]
    # The gradients of the cuts that are no outputs, whose shapes the caller's graph does not know.
    waiting: defaultdict[Point, list[torch.Tensor]] = field(default_factory=lambda: defaultdict(list))

    def differentiate(self, cut: Point, seed: torch.Tensor, reached: list[Point]) -> dict[Point, torch.Tensor | None]:
        points = {self.edges[point][:2]: point for point in reached}.values()  # no edge may count twice
        with ExitStack() as hooks:
            for node, result, *_ in (self.edges[point] for point in points if point[0] != INPUT):
                hooks.enter_context(node.register_prehook(partial(_without, result)))  # the rest is another node's job
            ends: Any = [self.edges[point] for point in points]
            grads = torch.autograd.grad(
                [self.edges[cut]], ends, [seed], True, create_graph=torch.is_grad_enabled(), allow_unused=True
            )
        return dict(zip(points, grads, strict=True))


def _without(result: int, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*gradients[:result], None, *gradients[result + 1 :])


@dataclass
class _Saved:
    """What a call leaves for `backward()`."""

    owner: Gradients
    kept: Kept
    differentiable: list[bool]  # for each input
    sizes: eager.Sizes
    grad_mode: bool
    random_state: Any
    passes: WeakValueDictionary[int, _Pass] = field(default_factory=WeakValueDictionary)
    lock: Any = field(default_factory=threading.Lock)  # the nodes of each device have their own thread

    def current_pass(self) -> _Pass:
        with self.lock:
            if (current := self.passes.get(number := torch_private.backward_number())) is None:
                current = self.passes[number] = _Pass(self._rerun().edges)
                torch_private.keep_during_backward(current)
            return current

    def _rerun(self) -> Rerun:
        inputs, changed = self.kept.restored(self.differentiable, attached=torch.is_grad_enabled())
        self.owner.count_pass()
        rerun = self.owner.rerun(inputs, self.sizes, self.grad_mode, self.random_state)
        # As in eager, updating a weight before `backward()` is an error if an operator has saved that weight.
        torch.autograd.graph.increment_version([inputs[at] for at in changed if self.differentiable[at]])
        return rerun


class _Compiled(torch.autograd.Function):
    """The nodes of a call share what it has saved, and `save_for_backward` would serve only one."""

    @staticmethod
    def forward(context: Any, facts: Any, *_: torch.Tensor) -> torch.Tensor:
        context.saved, context.cut, value = facts
        context.set_materialize_grads(False)
        return value

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        saved, cut = context.saved, context.cut
        if saved is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, but a compiled call has freed what it saved. "
                "Specify retain_graph=True in the first backward()."
            )
        if not torch_private.backward_keeps_graph():
            context.saved = None
        current, reached = saved.current_pass(), [*cut.earlier, *[(INPUT, at) for at in cut.inputs]]
        seeds = [x for x in (*gradients, *current.waiting.pop(cut.point, ())) if x is not None]
        grads = current.differentiate(cut.point, sum(seeds[1:], seeds[0]), reached) if seeds else {}
        for point in cut.earlier:
            if point[0] != OUTPUT:
                current.waiting[point].append(grads.pop(point, None))
        return None, *map(grads.get, reached)
