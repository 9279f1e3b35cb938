"""Applying operators to symbolic tensors: rules add to the builder, and views and writes become pure values."""

import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch

from firesteel.capture import devices, fallback, writes
from firesteel.capture.application import FILLS, Application
from firesteel.capture.examples import Examples
from firesteel.capture.handles import Cell, Handle, Held, number_of, recorded
from firesteel.capture.operators import Operator, describe, leaves, map_leaves
from firesteel.capture.record import ADOPT, GUARD, INPUT, Ref, Step
from firesteel.capture.result import Untraceable
from firesteel.ir import dtypes, scalar
from firesteel.ir.calls import Failure
from firesteel.ir.graph import Value
from firesteel.ir.index import Formula
from firesteel.ops import builder
from firesteel.ops.array import Array, Number
from firesteel.ops.registry import Rule
from firesteel.pytorch.eager import CPU, dtype_name
from firesteel.pytorch.torch_private import plain_eager

# What a value depends on.
HELD, ARGUMENT, SIZES, CHANCE = 1, 2, 4, 8


class Recorder:
    """Use it while `builder.current` is its `builder`. Arguments are as in a schema, with handles for tensors."""

    def __init__(self) -> None:
        self.builder = builder.GraphBuilder(self._apply_within_rule)
        self.steps: list[Step] = []
        self.applications: list[Application] = []
        self.makers: dict[Value, Application] = {}
        self.depends: dict[Value, int] = {}  # for each value that eager can compute
        self.examples = Examples(self.makers, self.builder.hints)
        self.cells: WeakValueDictionary[int, Cell] = WeakValueDictionary()  # by value; not those of unwritten inputs
        self.guards: list[Value] = []
        self.outcomes: list[bool] = []  # which way the next branches go, whatever the example holds
        self.most_guards = math.inf
        self.faults: dict[Application, Exception] = {}  # why a rule did not take a call
        self.place = ""  # the user's line
        self.grad: bool | None = True  # as in `Step`
        self.effect = ""  # an operator so far whose effect must not be repeated
        self.count = 0  # of handles
        self.changes: list[int] = []  # the owner of each cell that was written, and -1 for a draw or an effect
        self.gpus: list[torch.device] = []  # those met so far. The first is the program's device.
        self.home = CPU  # where eager puts the results of the operator being applied
        self.on_host: frozenset[int] = frozenset()  # with a GPU, the numbers of its operands on the CPU

    @property
    def device(self) -> torch.device:
        return self.examples.device

    def meet(self, device: torch.device) -> None:
        """Note that the program uses `device`."""
        if device.type == "cpu" or device in self.gpus:
            return
        if not self.gpus:
            torch.cuda.init()
            self.examples.device, self.builder.gpu_program = device, True
            self.examples.watch_generators()
            for application in self.applications:
                application.move_to_host()
        self.gpus.append(device)

    # Steps

    def add_input(self, position: int, view: Array, cell: Cell | None, example: torch.Tensor, held: bool) -> Handle:
        """The caller's tensor, as a view of `cell` if it overlaps another. `example` is that of the view's value."""
        self.depends[view.value] = HELD if held else ARGUMENT
        self.examples.give(view.value, example, lasting=True)
        self.meet(example.device)
        handle = self._handle(view, cell or Cell(view.value, self.count, example.device, view.value))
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
        if self.gpus:
            self._place(operator, handles, named.pop("device", None) if operator.builtin else None)
            if not devices.surely_accepts(operator, handles, written):
                fault = builder.Decline("its operands are on different devices")
        if layouts is None and fault is None:
            result, fault = self._try_rule(operator, arrays, named, handles, written)
        if result is NotImplemented:
            if not call and (fault is None or isinstance(fault, builder.Decline)):
                return NotImplemented
            application = self._begin(operator, arrays, named)
            result = self._call(application, handles, written, operator.bind(args, kwargs), layouts)
            layouts = tuple(x and self._layout(application, x) for x in application.results)
            if fault is not None:
                self.faults[application] = fault
        numbers = tuple([number_of(x) for x in leaves(result)])
        keywords = tuple([(name, map_leaves(recorded, x)) for name, x in kwargs.items()])
        positional = map_leaves(recorded, args)
        self.steps.append(Step(operator.name, positional, keywords, numbers, layouts, self.place, self.grad))
        return result

    def adopt(self, handle: Handle, source: Handle) -> None:
        handle.cell, handle.view = source.cell, source.view
        self.changes.append(handle.number)
        self.steps.append(Step(ADOPT, (Ref(handle.number), Ref(source.number)), grad=self.grad))

    def decide(self, handle: Handle) -> Any:
        """The number that a 0-dim bool, int64 or float64 holds in the example. The variant is bound to it."""
        with plain_eager():
            number = self.example(handle).item()
        if self.outcomes and self.depends[handle.cell.value] and type(number) is bool:
            number = self.outcomes.pop(0)
        self.guard(handle, number)
        return number

    def guard(self, handle: Handle, number: float) -> None:
        x = handle.array()
        if not self.depends[x.value]:
            return
        if len(self.guards) >= self.most_guards:
            raise Untraceable("the program branches on tensors again and again")
        if self.effect:
            raise Untraceable(f"the program branches on a tensor after {self.effect}, which has an effect")

        def equal() -> scalar.Scalar:
            actual, wanted = x.at(), scalar.const(number, x.dtype)
            if x.dtype != dtypes.F64:
                return actual.eq(wanted)
            if number != number:
                return scalar.isnan(actual)
            return actual.eq(wanted) & scalar.copysign(1, actual).eq(scalar.copysign(1, wanted))

        self.builder.origin = f"branch ({self.place})"
        builder.check((), equal, Failure())
        self.guards.append(self.builder.values[-1])
        self.steps.append(Step(GUARD, (Ref(handle.number), number), origin=self.place))

    def example(self, handle: Handle) -> torch.Tensor:
        """The tensor's contents in the example. They must not be written."""
        self._compute([handle.cell.value])
        return self.examples.tensor(handle.array())

    def close(self) -> None:
        """Let go of the example's tensors. The builder lives on, for lowering."""
        self.builder.dispatch = _no_dispatch
        self.examples.known.clear()
        self.faults.clear()

    def mark(self) -> tuple[int, ...]:
        return len(self.builder.values), len(self.applications), len(self.steps), len(self.changes), self.count

    def undo(self, mark: tuple[int, ...]) -> bool:
        """Forget what was done since `mark`. False if it cannot be undone, as when it wrote an earlier tensor."""
        values, applications, steps, changes, count = mark
        if any(owner < count for owner in self.changes[changes:]):
            return False
        self._forget(values, applications)
        del self.steps[steps:]
        return True

    def _forget(self, values: int, applications: int) -> None:
        self.builder.required.difference_update(self.builder.values[values:])
        while self.guards and self.guards[-1].number >= values:
            self.guards.pop()
        del self.applications[applications:]

    # Devices

    def _place(self, operator: Operator, operands: list[Handle], asked: torch.device | None) -> None:
        self.home = devices.home_of(operator, operands, asked)
        self.on_host = frozenset(x.cell.value.number for x in operands if x.cell.device == CPU)
        self.builder.on_gpu = self.home != CPU

    def _device_of(self, call: Application, result: Array) -> torch.device:
        return CPU if result.value not in call.gpu_results else self.device if self.home == CPU else self.home

    def _layout(self, call: Application, x: Array) -> tuple[Any, ...]:
        device = self._device_of(call, x)
        return (x.dtype, x.shape, x.strides) if device == CPU else (x.dtype, x.shape, x.strides, str(device))

    def _refuse_across_gpus(self, application: Application, operands: list[Handle]) -> None:
        """Refuse an operator that spans GPUs. If eager raises an error for it, that comes first."""
        homes = {x.cell.value.number: x.cell.device for x in operands}
        if len(set(homes.values()) - {CPU}) > 1:
            self._compute([x.value for x in application.operands])
            if not application.operator.random and application.operator.builtin:
                numbers = {x.value.number: self.device for x in application.operands}
                self.examples.run_across(application, numbers | homes)
            devices.require_one_home(self.gpus, (), ())

    # Rules

    def _try_rule(
        self, operator: Operator, args: Any, kwargs: Any, handles: list[Handle], written: list[Handle]
    ) -> tuple[Any, Exception | None]:
        rule = operator.rule()
        if rule is None:
            return NotImplemented, None
        application = self._begin(operator, args, kwargs)
        count = len(self.applications)
        try:
            if written and operator.writes == operator.names[:1]:
                return self._update(rule, application, written[0]), None
            builder.require(len({handle.cell for handle in written}) == len(written), "the written operands overlap")
            self.builder.assigned.clear()
            result = self._run_rule(rule, application, written)
        except (Untraceable, RecursionError):
            raise
        except Exception as fault:  # PyTorch gets the call, and raises if the arguments are to blame
            self._forget(application.first, count)
            # A traceback would keep the program's frames, and so its tensors, alive.
            return NotImplemented, fault.with_traceback(None) if isinstance(fault, builder.Decline) else fault
        cells = {handle.cell.value: handle.cell for handle in handles}

        def handle_for(x: Any) -> Any:
            if type(x) is not Array:
                return x
            if operator.composite and handles and x is handles[0].view:
                return handles[0]  # as `to`, `contiguous` and `dropout` return their argument
            handle = self._handle(x, cells.get(x.value), self.home)
            cells[x.value] = handle.cell
            return handle

        return map_leaves(handle_for, result), None

    def _run_rule(self, rule: Rule, application: Application, written: Sequence[Handle] = ()) -> Any:
        if not rule.is_view:
            _require_computable(application)
        result = rule.function(*application.args, **application.kwargs)
        seen: set[Value] = set()

        def own(x: Any) -> Any:
            if type(x) is not Array:
                application.results.append(None)
                return x
            shared = x.value.number < application.first or x.value in seen
            if shared and (rule.is_view or (application.operator.composite and x is application.args[0])):
                application.results.append(None)
                return x
            if shared or (x.steps is not None and not writes.covers_value(x)):
                x = builder.copy(x, strides=x.strides)
            elif x.steps is not None:
                application.whole[x.value] = self.builder.new_value(x.dtype, x.shape, x.strides)
            seen.add(x.value)
            application.results.append(x)
            return x

        result = map_leaves(own, result)
        for old, new in self.builder.assigned if written else ():
            cell = next(handle.cell for handle in written if handle.view is old)
            self._change(cell, writes.store(old, new, cell.source is not None).value)
            application.written.append((old.value, cell.value))
        if seen or len(self.builder.values) > application.first:
            if application.operator.family in FILLS:
                application.operands = [x.array for x in application.args if type(x) is Number]
            self._finish(application)
        return result

    def _update(self, rule: Rule, application: Application, target: Handle) -> Handle:
        """The in-place form of a rule."""
        old, cell = target.view, target.cell
        if application.operator.changes_layout:
            builder.require(rule.is_view)
            target.view = rule.function(*application.args, **application.kwargs)
            self.changes.append(target.number)
            return target
        _require_computable(application)
        writes.require_writable(old, application.operands)
        # An operand in the same memory must be read before the write, so then the rule works on a copy.
        alone = sum(x.value is old.value for x in application.operands) == 1
        self.builder.in_place = old if alone else None
        try:
            new = rule.function(*application.args, **application.kwargs)
            updated = alone and self.builder.in_place is None
        finally:
            self.builder.in_place = None
        if not updated and new is not old:
            fresh = new.value.number >= application.first
            new = writes.store(old, new if fresh else builder.copy(new), cell.source is not None)
        if new.value is not old.value:
            application.written.append((old.value, new.value))
            self._change(cell, new.value)
        self._finish(application)
        return target

    def _apply_within_rule(self, overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operator = describe(overload)
        builder.require(not operator.writes, "a rule may apply only functional operators")
        args = map_leaves(_rule_form, args)
        kwargs = {name: map_leaves(_rule_form, x) for name, x in kwargs.items()}
        target, self.builder.in_place = self.builder.in_place, None
        try:
            if rule := operator.rule():
                application, count = self._begin(operator, args, kwargs, inner=True), len(self.applications)
                try:
                    return self._run_rule(rule, application)
                except builder.Decline:
                    self._forget(application.first, count)
            application = self._begin(operator, args, kwargs, inner=True)
            known = all(x.value in self.depends for x in application.operands)
            builder.require(known and not (operator.random or operator.is_view), f"{operator.family} has no rule")
            return self._run_call(application)[0]
        finally:
            self.builder.in_place = target

    # Calls to PyTorch

    def _call(
        self, application: Application, handles: list[Handle], written: list[Handle], given: Any, layouts: Any
    ) -> Any:
        operator = application.operator
        if operator.changes_layout:
            raise Untraceable(f"{operator.family} changes the size or the storage of a tensor")
        if len(self.gpus) > 1:
            self._refuse_across_gpus(application, handles)
        cells = {handle.cell.value: handle.cell for handle in written}
        application.written = [(old, self.builder.new_value(old.dtype, old.shape, old.strides)) for old in cells]
        result, aliased = self._run_call(application, layouts)
        for old, new in application.written:
            self._change(cells[old], new)
        if application.random or operator.effect:
            self.changes.append(-1)
        if operator.effect:
            self.effect = operator.family

        def handle_for(x: Any) -> Any:
            if type(x) is not Array:
                return Held(self._handle(x.array)) if type(x) is Number else x
            handle = self._handle(x, device=self._device_of(application, x))
            handle.cell.frozen = bool(aliased)
            return handle

        for handle in handles:
            handle.cell.frozen |= handle.cell.value in aliased
        if not any(operator.returned):
            return map_leaves(handle_for, result)
        parts = zip(operator.returned, leaves(result), strict=True)
        outputs = tuple(given[name] if name else handle_for(part) for name, part in parts)
        return outputs if len(outputs) > 1 else outputs[0]

    def _run_call(self, application: Application, layouts: Any = None) -> tuple[Any, set[Value]]:
        """The result as arrays, and the operands that it shares memory with."""
        operator = application.operator
        application.is_call = True
        result, aliased = None, set[Value]()
        if layouts is not None:
            application.results = [layout and Array.of(self.builder.new_value(*layout[:3])) for layout in layouts]
            pairs = zip(application.results, layouts, strict=True)
            application.gpu_results = {x.value for x, layout in pairs if x and layout[3:]}
            application.random = operator.random or not operator.builtin
            result = tuple(application.results)
        elif operator.return_types or application.written:
            if fallback.has_data_shaped_result(application) and self._dependence(application) & ~HELD:
                raise fallback.DataShaped(f"the shape of the result of {operator.family} depends on the data")
            self._compute([x.value for x in application.operands])
            fallback.require_foreseeable_shapes(application, self.examples)
            result, aliased = fallback.run_on_example(application, self.examples)
        if len(self.builder.values) == application.first:
            self.builder.new_value(dtypes.BOOL, ())  # gives the call its place among the values
        self._finish(application)
        return result, aliased

    # Bookkeeping

    def _begin(self, operator: Operator, args: Any, kwargs: Any, inner: bool = False) -> Application:
        """An `inner` application is a rule's own, and runs wholly where the rule's operator does."""
        application = Application(operator, args, kwargs, self.place, len(self.builder.values))
        if self.gpus and not inner:
            application.host_operands, application.on_host = self.on_host, self.home == CPU
        elif self.gpus and self.home == CPU:
            application.move_to_host()
        return application

    def _finish(self, application: Application) -> None:
        application.last = len(self.builder.values)
        self.applications.append(application)
        if self.builder.hints and not application.symbolic:
            arrays = application.operands + [x for x in application.results if x is not None]
            sizes = (size for x in arrays for size in (*x.shape, *x.strides, x.offset))
            application.symbolic = any(type(size) is Formula for size in sizes)
        if all(x.value in self.depends for x in application.operands):
            depends = self._dependence(application)
            for value in application.made():
                if value not in self.makers:  # otherwise the rule got it from another operator
                    self.makers[value], self.depends[value] = application, depends

    def _dependence(self, application: Application) -> int:
        depends = SIZES * application.symbolic | CHANCE * (application.random or not application.operator.builtin)
        for x in application.operands:
            depends |= self.depends[x.value]
        return depends

    def _handle(self, view: Array, cell: Cell | None = None, device: torch.device = CPU) -> Handle:
        if cell is None:
            cell = Cell(view.value, self.count, device)
            self.cells[view.value.number] = cell
        self.count += 1
        return Handle(self.count - 1, cell, view)

    def _change(self, cell: Cell, value: Value) -> None:
        cell.value = value
        self.cells[value.number] = cell
        self.changes.append(cell.owner)

    def _compute(self, values: list[Value]) -> None:
        self.examples.compute(values, self._is_live)

    def _is_live(self, number: int) -> bool:
        return (cell := self.cells.get(number)) is not None and cell.value.number == number


def _require_computable(application: Application) -> None:
    for x in application.operands:
        if x.dtype not in dtypes.COMPUTABLE or x.value.dtype not in dtypes.COMPUTABLE:
            raise builder.Decline(f"no kernel computes in {x.value.dtype}")


def _no_dispatch(*_: object) -> None:
    raise RuntimeError("the body of a rule may not apply an operator")


def _rule_form(x: Any) -> Any:
    return dtype_name(x) if type(x) is torch.dtype else x
