"""A variant as C sees it: dense inputs and outputs, each with memory of its own, and no Python around them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import torch

from firesteel.api.rebuilding import captured_again
from firesteel.backends import backend_of
from firesteel.capture.record import INPUT, Ref, Step
from firesteel.capture.result import Capture
from firesteel.driver.compilation import Source
from firesteel.driver.options import Options
from firesteel.errors import UnsupportedError
from firesteel.export.interface import Interface, Layout, interface_of
from firesteel.export.numbers import Numbers
from firesteel.export.schedules import with_weight_packed
from firesteel.ir import access
from firesteel.ir.calls import Named, Window
from firesteel.ir.dtypes import BOOL, I64
from firesteel.ir.index import Formula, dense_strides, product
from firesteel.ir.plan import Invoke, Owned, Plan
from firesteel.ir.schedule import Problem, Schedule
from firesteel.ir.signature import (
    Container,
    Guard,
    InputSpec,
    Known,
    NumberOutput,
    Object,
    Pattern,
    Plain,
    Same,
    Tensor,
    parts_of,
)
from firesteel.ir.target import Target
from firesteel.pytorch.eager import dtype_name
from firesteel.runtime.table import Table
from firesteel.tune.choices import Choices

_ROW_MAJOR = (("memory_format", Named("memory_format", "contiguous_format")),)


def is_dense(x: InputSpec | Window) -> bool:
    steps = zip(x.shape, x.strides, dense_strides(x.shape), strict=True)
    return 0 in x.shape or all(size == 1 or stride == dense for size, stride, dense in steps)


def flattened(sources: Sequence[Source], names: Sequence[str], options: Options) -> tuple[Interface, list["Flat"]]:
    if fallbacks := list(dict.fromkeys(x for source in sources for x in source.fallbacks)):
        raise _needs_pytorch(fallbacks)
    arguments = [
        {names[at] if at < len(names) else f"input_{at}": x for at, x in enumerate(source.signature.args)}
        | dict(source.signature.kwargs)
        for source in sources
    ]
    interface = interface_of(arguments, [*map(_result_of, sources)])
    return interface, [Flat(source, interface, at, options) for at, source in enumerate(sources)]


def _needs_pytorch(operators: Sequence[object]) -> UnsupportedError:
    return UnsupportedError(f"it needs PyTorch to run {'; '.join(map(str, operators))}")


class Flat:
    """Variant `number` of an interface. `ports` says which input each of the tensors that a call supplies is."""

    def __init__(self, source: Source, interface: Interface, number: int, options: Options) -> None:
        if source.signature.effects:
            raise UnsupportedError("it changes a list, a dict or an object among its arguments. Return the new values")
        if source.modes.default_dtype != dtype_name(torch.get_default_dtype()):
            raise UnsupportedError(f"the default dtype must be that of its calls, {source.modes.default_dtype}")
        self.source, self._options, self.fixed = _without_passed_weights(source), options, _fixed_symbols(source)
        self.inputs: list[Layout] = []
        self.numbers: dict[int, Pattern] = {}
        self.ports: dict[int, int] = {}
        for at, (name, patterns) in enumerate(interface.inputs):
            if isinstance(x := patterns[number], Tensor):
                spec, other = source.signature.inputs[x.position], self.ports.setdefault(x.position, at)
                if other != at:
                    both = f"{interface.inputs[other].name!r} and {name!r}"
                    raise UnsupportedError(f"a call has passed one tensor as both {both}. Compile it with two")
                if spec.anchor or not is_dense(spec):
                    raise UnsupportedError(f"{name!r} must be contiguous, and overlap nothing that is written")
                self.inputs.append(Layout(spec.dtype, spec.shape))
            else:
                self.numbers[at] = x
                self.inputs.append(Layout(I64, ()))
        self.guards = [x for x in source.signature.guards if not _holds_for_arrays(x)]
        Numbers(Table(), self.numbers, self.guards)  # what it cannot follow is refused before anything is built
        self._results = [leaf.patterns[number] for leaf in interface.outputs]
        self._copied: set[int] = set()
        self._capture = self._captured()

    def plan(self, target: Target) -> Plan:
        """An output that turns out to be a view, or to have another layout, is copied by one more kernel."""
        choices = Choices()

        def choose(problem: Problem) -> Schedule:
            tuned, schedule = choices.used, choices(problem)
            return schedule if choices.used > tuned else with_weight_packed(problem, schedule)

        backend = backend_of(choices.adjusted(self.source.record.fingerprint(self.source.signature.conditions), target))
        plan = backend.plan(self._capture.lower(), choose)
        if calls := [x.call for x in plan.steps if isinstance(x, Invoke)]:
            raise _needs_pytorch([f"{call.operator} ({call.origin})" for call in calls])
        firsts = {x.source: at for at, x in reversed(list(enumerate(plan.outputs))) if _is_whole(plan, x)}
        if not (others := set(range(len(plan.outputs))) - set(firsts.values())):
            return plan
        assert not others <= self._copied, "a copy is a buffer of its own"
        self._copied |= others
        self._capture = self._captured()
        return self.plan(target)

    def _captured(self) -> Capture:
        """With one output for each of the interface's."""
        record = self.source.record
        steps, outputs = list(record.steps), []
        tensors = dict(enumerate(record.outputs))
        tensors |= {len(record.outputs) + x.args[0]: x.results[0] or 0 for x in steps if x.operator == INPUT}
        fresh = count(1 + max((x or 0 for step in steps for x in step.results), default=0))
        for at, x in enumerate(self._results):
            if isinstance(x, (Tensor, NumberOutput)):
                result = tensors[x.position]
            else:
                value: Any = x.value  # type: ignore[union-attr]
                dtype = Named("dtype", BOOL if type(value) is bool else I64)
                steps.append(
                    Step("aten.scalar_tensor.default", (value,), (("dtype", dtype),), (result := next(fresh),))
                )
            if at in self._copied:
                steps.append(Step("aten.clone.default", (Ref(result),), _ROW_MAJOR, (result := next(fresh),)))
            outputs.append(result)
        source = self.source._replace(record=record._replace(steps=tuple(steps), outputs=tuple(outputs)))
        capture = captured_again(source, self._options)
        if capture.fallbacks:
            raise _needs_pytorch(capture.fallbacks)
        return capture


def _without_passed_weights(source: Source) -> Source:
    """A parameter among the arguments is an input like any other, so nothing is prepared from it."""
    supplied = source.signature.supplied()
    specs = tuple(replace(x, weight=False) if at in supplied else x for at, x in enumerate(source.signature.inputs))
    return source._replace(
        signature=replace(source.signature, inputs=specs), record=source.record._replace(inputs=specs)
    )


def _is_whole(plan: Plan, x: Window) -> bool:
    buffer = plan.buffers[x.source]
    if not isinstance(buffer, Owned) or buffer.dtype != x.dtype:
        return False
    return x.offset == 0 and is_dense(x) and product(x.shape) == product(buffer.shape)


def _result_of(source: Source) -> Pattern:
    """With the pattern of each argument that it hands back. The inputs are then numbered after the outputs."""
    signature = source.signature
    known: dict[int | None, Pattern] = {
        x.register: x for x in parts_of(signature.expectations()) if type(x) is Container
    }
    for operation, operands, expected, *_ in signature.guards:
        if operation is access.itself and type(operands[0]) is Known:
            known[operands[0].register] = expected

    def resolved(x: Pattern, first: int) -> Pattern:
        if type(x) is Container:
            return replace(x, children=tuple(resolved(child, first) for child in x.children))
        if (type(x) is Known or type(x) is Object) and x.register in known:
            return resolved(known[x.register], len(source.record.outputs))
        if type(x) is Known or type(x) is Object:
            raise UnsupportedError(
                "its result holds an object that C cannot give, or a number that no operator has used. "
                "Return tensors, alone or in tuples, lists and dicts"
            )
        return Tensor(first + x.position) if type(x) is Tensor else x

    return resolved(signature.result, 0)


def _holds_for_arrays(guard: Guard) -> bool:
    """They are not one Python object, have no attributes of their own, and need no gradients."""
    if guard.operation is access.field_of and type(guard.operands[0]) is Tensor and type(guard.expected) is Same:
        is_grad = guard.operands[1] == Plain("requires_grad")
        return guard.expected.value is (False if is_grad else access.ABSENT)
    return guard.operation is access.are_apart


def _fixed_symbols(source: Source) -> Mapping[Formula, int]:
    """Those that are sizes of what the program holds."""
    specs, pairs = source.signature.inputs, list[tuple[Any, Any]]()
    for at, x in source.held().items():
        pairs += zip(specs[at].shape, x.shape, strict=True)
        pairs += [(a, b) for size, a, b in zip(x.shape, specs[at].strides, x.stride(), strict=True) if size > 1]
    return {size: value for size, value in pairs if isinstance(size, Formula) and size.op == "symbol"}
