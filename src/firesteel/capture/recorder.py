"""Recording the steps of a program. Each operator goes to its rule, or failing that to PyTorch."""

import math
from typing import Any

import torch

from firesteel.capture import fallback, rules
from firesteel.capture.application import Application
from firesteel.capture.dataflow import ARGUMENT, WEIGHT, Dataflow
from firesteel.capture.devices import Devices, home_of, surely_accepts
from firesteel.capture.handles import Cell, Handle, Held, number_of, recorded
from firesteel.capture.operators import Operator, leaves, map_leaves
from firesteel.capture.record import ADOPT, GUARD, INPUT, Ref, Step
from firesteel.capture.result import Untraceable
from firesteel.ir import dtypes, scalar
from firesteel.ir.calls import Failure
from firesteel.ops import builder
from firesteel.ops.array import Array, Number
from firesteel.pytorch.eager import CPU, dtype_name
from firesteel.pytorch.torch_private import plain_eager


class Recorder:
    """Use it while `builder.current` is its `builder`. Arguments are as in a schema, with handles for tensors."""

    def __init__(self) -> None:
        self.builder = builder.GraphBuilder(self._apply_within_rule)
        self.flow = Dataflow(self.builder)
        self.devices = Devices(self.flow)
        self.steps: list[Step] = []
        self.guards: list[int] = []  # the number of each one's value
        self.outcomes: list[bool] = []  # which way the next branches go, whatever the example holds
        self.most_guards = math.inf
        self.faults: dict[Application, Exception] = {}  # why a rule did not take a call
        self.place = ""  # the user's line
        self.grad: bool | None = True  # as in `Step`
        self.effect = ""  # an operator so far whose effect must not be repeated

    def add_input(self, position: int, view: Array, cell: Cell | None, example: torch.Tensor, held: bool) -> Handle:
        """The caller's tensor, as a view of `cell` if it overlaps another. `example` is that of the view's value."""
        self.flow.depends[view.value] = WEIGHT if held else ARGUMENT
        self.flow.examples.give(view.value, example, lasting=True)
        self.devices.meet(example.device)
        memory = self.flow.memory
        handle = memory.handle(view, cell or Cell(view.value, memory.count, example.device, view.value))
        self.steps.append(Step(INPUT, (position,), (), (handle.number,)))
        return handle

    def apply(
        self,
        operator: Operator,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        call: bool = True,
        layouts: Any = None,
    ) -> Any:
        """The operator's result. If no rule takes it and `call` is false, nothing is done: `NotImplemented`.

        With the `layouts` of an earlier `Step`, PyTorch gets the call and the example is not consulted.
        """
        handles: list[Handle] = []

        def operand(x: Any) -> Any:
            if type(x) is Handle:
                handles.append(x)
                return x.array()
            if type(x) is Held:
                return Number(x.handle.array())
            return dtype_name(x) if type(x) is torch.dtype else x

        arrays = map_leaves(operand, args)
        named = {name: map_leaves(operand, x) for name, x in kwargs.items()}
        written = operator.written(args, kwargs)
        for handle in written:
            if handle.cell.frozen:
                raise Untraceable(f"{operator.family} writes to memory that is shared with a view that PyTorch makes")
        self.builder.origin = f"{operator.family} ({self.place})"
        result = NotImplemented
        fault: Exception | None = None
        home = CPU  # where eager puts the results
        if self.devices.gpus:
            home = home_of(operator, handles, named.pop("device", None) if operator.builtin else None)
            self.builder.on_gpu = home != CPU
            if not surely_accepts(operator, handles, written):
                fault = builder.Decline("its operands are on different devices")
        if layouts is None and fault is None and (rule := operator.rule()) is not None:
            application = self._begin(operator, arrays, named, handles, home)
            result, fault = rules.try_rule(self.flow, rule, application, handles, written, home)
        if result is NotImplemented:
            if not call and (fault is None or isinstance(fault, builder.Decline)):
                return NotImplemented
            if operator.changes_layout:
                raise Untraceable(f"{operator.family} changes the size or the storage of a tensor")
            application = self._begin(operator, arrays, named, handles, home)
            self.devices.require_one_gpu(application, handles)
            given, gpu = operator.bind(args, kwargs), self.flow.examples.device if home == CPU else home
            result = fallback.call_in_pytorch(self.flow, application, handles, written, given, layouts, gpu)
            layouts = tuple(x and _layout(application, x, gpu) for x in application.results)
            if operator.effect:
                self.effect = operator.family
            if fault is not None:
                self.faults[application] = fault
        numbers = tuple([number_of(x) for x in leaves(result)])
        keywords = tuple([(name, map_leaves(recorded, x)) for name, x in kwargs.items()])
        positional = map_leaves(recorded, args)
        self.steps.append(Step(operator.name, positional, keywords, numbers, layouts, self.place, self.grad))
        return result

    def adopt(self, handle: Handle, source: Handle) -> None:
        handle.cell, handle.view = source.cell, source.view
        self.flow.memory.changes.append(handle.number)
        self.steps.append(Step(ADOPT, (Ref(handle.number), Ref(source.number)), grad=self.grad))

    def decide(self, handle: Handle) -> Any:
        """The number that a 0-dim bool, int64 or float64 holds in the example. The variant is bound to it."""
        with plain_eager():
            number = self.example(handle).item()
        if self.outcomes and self.flow.depends[handle.cell.value] and type(number) is bool:
            number = self.outcomes.pop(0)
        self.guard(handle, number)
        return number

    def guard(self, handle: Handle, number: float) -> None:
        x = handle.array()
        if not self.flow.depends[x.value]:
            return
        if len(self.guards) >= self.most_guards:
            raise Untraceable("the program branches on tensors again and again")
        if self.effect:
            raise Untraceable(f"the program branches on a tensor after {self.effect}, which has an effect")
        self.builder.origin = f"branch ({self.place})"
        builder.check((), lambda: _equals(x, number), Failure())
        self.guards.append(self.builder.values[-1].number)
        self.steps.append(Step(GUARD, (Ref(handle.number), number), origin=self.place))

    def example(self, handle: Handle) -> torch.Tensor:
        """The tensor's contents in the example. They must not be written."""
        self.flow.examples.compute([handle.cell.value])
        return self.flow.examples.tensor(handle.array())

    def close(self) -> None:
        """Let go of the example's tensors. The builder lives on, for lowering."""
        self.builder.dispatch = builder.no_dispatch
        self.flow.examples.known.clear()
        self.faults.clear()

    def mark(self) -> tuple[int, ...]:
        flow, memory = self.flow, self.flow.memory
        return len(self.builder.values), len(flow.applications), len(self.steps), len(memory.changes), memory.count

    def undo(self, mark: tuple[int, ...]) -> bool:
        """Forget what was done since `mark`. False if it cannot be undone, as when it wrote an earlier tensor."""
        values, applications, steps, changes, count = mark
        if any(owner < count for owner in self.flow.memory.changes[changes:]):
            return False
        self.flow.forget(values, applications)
        while self.guards and self.guards[-1] >= values:
            self.guards.pop()
        del self.steps[steps:]
        return True

    def _begin(
        self, operator: Operator, args: Any, kwargs: Any, handles: list[Handle], home: torch.device
    ) -> Application:
        application = Application(operator, args, kwargs, self.place, len(self.builder.values))
        if self.devices.gpus:
            application.host_operands = frozenset(x.cell.value.number for x in handles if x.cell.device == CPU)
            application.on_host = home == CPU
        return application

    def _apply_within_rule(self, overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return rules.apply_within_rule(self.flow, self.place, overload, args, kwargs)


def _layout(call: Application, x: Array, home: torch.device) -> tuple[Any, ...]:
    layout = x.dtype, x.shape, x.strides
    return (*layout, str(home)) if x.value in call.gpu_results and home != CPU else layout


def _equals(x: Array, number: float) -> scalar.Scalar:
    """Of floats, a NaN equals a NaN, and the sign of a zero counts."""
    actual, wanted = x.at(), scalar.const(number, x.dtype)
    if x.dtype != dtypes.F64:
        return actual.eq(wanted)
    if number != number:
        return scalar.isnan(actual)
    return actual.eq(wanted) & scalar.copysign(1, actual).eq(scalar.copysign(1, wanted))
