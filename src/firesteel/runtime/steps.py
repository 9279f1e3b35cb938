"""The middle of a program: a plan's steps, with PyTorch's tensors and calls around the launches."""

import builtins
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch

from firesteel.ir import bytecode
from firesteel.ir.bytecode import Op
from firesteel.ir.calls import EagerCall, Failure, Item, Window
from firesteel.ir.index import Formula, symbols_in
from firesteel.ir.plan import Allocate, External, Invoke, Launch, Owned, Plan, Release, Step
from firesteel.pytorch import eager, torch_private
from firesteel.runtime.assembler import Assembler
from firesteel.runtime.inputs import Inputs
from firesteel.runtime.launches import Launches, either
from firesteel.runtime.layout import layout
from firesteel.runtime.loader import LoadedCode
from firesteel.runtime.memory import stack_key
from firesteel.runtime.native import function_address


class Steps:
    """`addresses` and `tensors` have the slot of each buffer's first byte and of its tensor."""

    def __init__(self, code: Assembler, plan: Plan, inputs: Inputs, kernels: LoadedCode, long: bool) -> None:
        self._code, self._plan, self._inputs, self._kernels = code, plan, inputs, kernels.offsets
        code.frame[bytecode.CODE], code.frame[bytecode.STACK_KEY] = kernels.base, stack_key()
        code.frame[bytecode.PARALLEL_FOR] = function_address("torch_parallel_for")
        self._long = either([long, *(step.parallel for step in plan.steps if isinstance(step, Launch))])
        self._random_state: int | None = None
        self.addresses: dict[int, int] = {}
        self.tensors: dict[int, int] = {}
        self.allocated: set[int] = set()
        for number, buffer in enumerate(plan.buffers):
            if isinstance(buffer, External):
                self.addresses[number] = inputs.slots[buffer.position] + bytecode.DATA
                self.tensors[number] = inputs.objects[buffer.position]

    def pin_inputs(self) -> None:
        """Where the steps will let other threads run."""
        code, invokes = self._code, any(isinstance(step, Invoke) for step in self._plan.steps)
        with code.when(code.size(1 if invokes else self._long), code.zero, equal=False):
            self._inputs.pin()

    def write(self) -> None:
        """Between two calls to PyTorch, allocations come first and releases last, so the launches are one run."""
        steps = self._plan.steps
        branches = [at for at, step in enumerate(steps) if isinstance(step, Launch) and _is_branch(step.failure)]
        waiting: list[tuple[int, Step]] = []
        for at, step in enumerate(steps):
            if isinstance(step, Allocate):
                self._code.mark("allocation", at)
                self._allocate(step.buffer)
            elif isinstance(step, Invoke):
                self._flush(waiting)
                self._code.mark("PyTorch", at)
                if step.call.random and self._random_state is None and branches and at < branches[-1]:
                    self._random_state = self._code.apply(torch.default_generator.get_state)
                self._invoke(step.call)
            else:
                waiting.append((at, step))
        self._flush(waiting)

    def _flush(self, waiting: list[tuple[int, Step]]) -> None:
        if launches := [at for at, step in waiting if isinstance(step, Launch)]:
            self._code.mark("launching")
            self._run(launches)
        for _, step in waiting:
            if isinstance(step, Release):
                self._code.drop(self.tensors[step.buffer])
        waiting.clear()

    def _allocate(self, number: int) -> None:
        code, fields, buffer = self._code, layout(), self._plan.buffers[number]
        assert isinstance(buffer, Owned)
        empty, dtype = torch_private.empty_strided_cpu, getattr(torch, buffer.dtype)
        if all(isinstance(size, int) for size in (*buffer.shape, *buffer.strides)):
            tensor = code.apply_to_constants(empty, tuple(buffer.shape), tuple(buffer.strides), dtype)
        else:
            tensor = code.apply(empty, *map(code.boxed_shape, (buffer.shape, buffer.strides)), code.constant(dtype))
        storage = code.load(code.load(tensor, fields.tensor_impl), fields.impl_storage)
        self.tensors[number], self.addresses[number] = tensor, code.load(storage, fields.storage_data)
        self.allocated.add(number)

    def _invoke(self, call: EagerCall) -> None:
        code, sources = self._code, eager.sources_of(call)
        symbols = symbols_of((call.args, call.kwargs, call.results))
        operands = [self.tensors[source] for source in sources] + [code.boxed_size(symbol) for symbol in symbols]
        made = code.apply(partial(_call_pytorch, call, sources, symbols), *operands)
        for at, window in enumerate(window for window in call.results if window is not None):
            self.tensors[window.source] = code.hold(code.tuple_item(made, 2 * at))
            self.addresses[window.source] = code.native("PyLong_AsVoidPtr", code.tuple_item(made, 2 * at + 1))
        code.drop(made)
        for old, new in call.written:
            if new != old:
                self.tensors[new], self.addresses[new] = code.hold(self.tensors[old]), self.addresses[old]

    def _run(self, positions: Sequence[int]) -> None:
        code = self._code
        launches = Launches(code, self._plan, positions, self._kernels, self.addresses)
        code.emit(Op.RUN, 3 + len(launches.words), code.size(self._long), *launches.words)
        for status, failure in launches.checks:
            with code.when(status, code.zero, equal=False):
                self._fail(status, failure)

    def _fail(self, status: int, failure: Failure) -> None:
        code = self._code
        if failure.exception is not None:
            self._inputs.count_writes(self._plan.written)
            code.apply(partial(raise_failure, failure), code.box(status + 1), *map(code.boxed_size, failure.sizes))
        elif self._random_state is not None:
            code.apply(torch.default_generator.set_state, self._random_state)
        code.miss()


def _is_branch(failure: Failure | None) -> bool:
    return failure is not None and failure.exception is None


def symbols_of(argument: Any) -> list[Formula]:
    """The symbolic sizes in an argument of a call."""
    sizes, waiting = [], [argument]
    while waiting:
        x = waiting.pop()
        if isinstance(x, Formula):
            sizes.append(x)
        elif isinstance(x, Window):
            waiting += (*x.shape, *x.strides, x.offset)
        elif isinstance(x, (Item, tuple)):
            waiting += (x.window,) if isinstance(x, Item) else x
    return symbols_in(sizes)


def raise_failure(failure: Failure, *details: int) -> NoReturn:
    kind = getattr(builtins, failure.exception or "", None)
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        kind = RuntimeError
    raise kind(failure.message.format(*details))


def _call_pytorch(call: EagerCall, sources: Sequence[int], symbols: Sequence[Formula], *operands: Any) -> Any:
    """Each new tensor, followed by the address of its data."""
    known: Mapping[int, torch.Tensor] = dict(zip(sources, operands, strict=False))
    sizes = dict(zip(symbols, operands[len(sources) :], strict=True))
    made: list[Any] = []
    with torch.no_grad(), torch_private.no_autocast():
        for tensor in eager.new_results(call, eager.call_operator(call, known, sizes), sizes).values():
            if not tensor.data_ptr() and tensor.numel():  # a tensor of zeros may have no memory
                tensor = eager.copy_with_strides(tensor, tensor.stride())
            made += (tensor, tensor.data_ptr())
    return tuple(made)
