"""Watching a program's own instructions, as CPython runs them, for what they read and write outside the call.

Nothing is interpreted. A trace function looks at the operands of each instruction that can touch an object, just before
it runs, and tells the heap.
"""

import contextlib
import contextvars
import dis
import functools
import gc
import inspect
import operator
import sys
import types
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, NoReturn

import numpy
import torch

from firesteel.capture.bindings import Bindings
from firesteel.capture.fast_paths import FUSED_FORWARDS
from firesteel.capture.origin import line_of
from firesteel.capture.python import calls, frames, scalars, values
from firesteel.capture.python.arrays import Arrays
from firesteel.capture.python.entry import CONTENTS, Entry, Field
from firesteel.capture.python.frames import NULL, Stack
from firesteel.capture.python.modules import Shortcuts
from firesteel.capture.python.output import Output
from firesteel.capture.python.scalars import concrete, scalar_of
from firesteel.capture.python.settings import TorchSettings
from firesteel.capture.python.values import INERT
from firesteel.capture.result import Untraceable
from firesteel.capture.symbols import SYMBOLIC_TYPES, node_of
from firesteel.capture.tracer import Traced
from firesteel.errors import first_line
from firesteel.ir import access
from firesteel.ir.access import ABSENT
from firesteel.ir.signature import Plain, Same
from firesteel.pytorch import torch_private

active: contextvars.ContextVar["Observer | None"] = contextvars.ContextVar("observer", default=None)

# How a function is treated. One that is muted, with all that it calls, counts as pure: it reads its arguments.
# A silent one reads nothing, a passed one only calls another, and one that is asked is called again as a guard.
_OBSERVED, _MUTED, _SILENT, _PASSED, _ASKED = range(5)
_SILENT_HOMES = ("logging.", "warnings.", "_py_warnings.", "importlib.", "_frozen_importlib", "firesteel.", "abc.")
_MUTED_HOMES = ("inspect.", "typing.", "typing_extensions.", "re.", "traceback.", "packaging.")
_WEAK_HOMES, _CALLBACKS = ("weakref.", "_weakrefset.", "torch.utils.weak."), ("remove", "_remove", "__call__")
_PASSED_HOMES = (f"{calls.__name__}.", f"{__name__}.")
_OF_HISTORY = frozenset({"grad", "grad_fn", "is_leaf", "retains_grad"})
_OF_AUTOGRAD = _OF_HISTORY | {"_grad", "_version", "_base"}
_BUILTIN_CONTAINERS = frozenset({tuple, list, dict, set, torch.Size})
_SUBSCRIPT, _ADD_IN_PLACE = 26, 13  # among the operators of BINARY_OP
_VARARGS, _VARKEYWORDS, _GENERATOR = inspect.CO_VARARGS, inspect.CO_VARKEYWORDS, inspect.CO_GENERATOR
_MODULE_CALL, _MODULE_ATTRIBUTE = torch_private.call_module.__code__, torch.nn.Module.__getattr__.__code__
_INSPECT = vars(inspect)
_FUSED = frozenset(map(id, FUSED_FORWARDS))


class _RaisingOperand:
    """Replaces an operand to deliver a refusal, since raising from a trace function would turn tracing off."""

    def __init__(self, refusal: Untraceable) -> None:
        object.__setattr__(self, "refusal", refusal)

    def _raise(self, *_: Any, **__: Any) -> NoReturn:
        raise self.refusal

    refusal: Untraceable
    __call__ = __iter__ = __getattr__ = __setattr__ = __delattr__ = __getitem__ = __setitem__ = _raise  # type: ignore[assignment]


class _ItemProxy:
    """Replaces a container for one instruction that gets or sets an item."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    __getitem__ = __setitem__ = property(operator.attrgetter("method"))


class _ClassProxy:
    """Replaces a stand-in whose `__class__` is read."""

    def __init__(self, kind: type) -> None:
        self.kind = kind

    __class__ = property(operator.attrgetter("kind"))  # type: ignore[assignment]


class Observer:
    def __init__(self, bindings: Bindings, keywords: Collection[str]) -> None:
        self.heap, self.tracer, self.original = bindings.heap, bindings.tracer, bindings.original
        self.settings, self._shortcuts = TorchSettings(self.heap, keywords), Shortcuts(self.heap)
        self._of_any_tensor: set[str] = set()  # attributes whose guards do not depend on the tensor
        self.custom_function: Callable[[Any], calls.Replacement] = lambda _: None
        self.use_grad: Callable[[torch.Tensor, bool], None] | None = None  # if autograd sees the trace
        self.asks_autograd = False  # whether code outside PyTorch has read what autograd knows of a tensor
        self.has_followed = False  # Dynamo's graphs run no Python of the user's
        self.made_code: set[int] = set()  # of the functions that the program has made
        self.output, self.arrays = Output(self.tracer.refuse), Arrays(self.heap)
        self.suppressing: list[Any] = []  # the `contextlib.suppress` that are in force
        self.root: types.FrameType | None = None
        self._treatments: dict[int, tuple[int, types.CodeType]] = {}
        self._muted = False
        self._hidden: types.FrameType | None = None  # a fused layer's frame, which sees no function mode
        self._chained: Any = None  # a debugger's or a coverage tool's trace function
        self._thread = frames.thread_state()
        self.suspend = functools.partial(frames.suspend_tracing, self._thread)
        self.resume = functools.partial(frames.resume_tracing, self._thread)

    def close(self) -> None:
        (output := self.output).close()
        vars(self).clear()
        self.output = output

    # Running the program

    def run(self, function: Any, args: Any, kwargs: Any) -> Any:
        if not frames.is_readable():
            raise Untraceable(f"firesteel cannot follow Python {sys.version.split()[0]}")
        self._chained, self.root, on_call = sys.gettrace(), sys._getframe(), self._on_call
        self._own = on_call
        self.settings.has_mapping = not self.paused(calls.runs_python)(self, function)
        token = active.set(self)
        frames.start_tracing(on_call)
        try:
            return self.call(function, *args, **kwargs)
        finally:
            replaced = sys.gettrace() is not on_call
            sys.settrace(sys.gettrace() or self._chained if replaced else self._chained)
            active.reset(token)
            del self._own
            self.root = self.heap.frame = None
            if replaced:
                self.tracer.refuse("something has turned off the trace function that follows the program", "a debugger")

    def inline(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Follow a call that firesteel makes on the program's behalf."""
        self.paused(self.heap.pin)(function, getattr(function, "__qualname__", type(function).__name__))
        return self.follow(self.call, (function, *args), kwargs)

    def follow(self, function: Any, args: Any, kwargs: Any) -> Any:
        muted, self._muted = self._muted, False
        try:
            return function(*args, **kwargs)
        finally:
            self._muted = muted

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A call whose arguments were not on the stack one by one."""
        function = self._unobserved(calls.model, self, function, [*args, *kwargs.values()]) or function
        return function(*args, **kwargs)

    def paused(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self._unobserved, function)

    def _unobserved(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.suspend()
        try:
            return function(*args, **kwargs)
        except Untraceable as refusal:
            raise self.tracer.refuse(str(refusal), line_of(self.heap.frame)) from None
        finally:
            self.resume()

    # Frames

    def _treatment(self, frame: types.FrameType) -> int:
        code = frame.f_code
        home = f"{frame.f_globals.get('__name__')}."
        if home.startswith(_PASSED_HOMES) or code is torch_private.MODULE_CALL:
            treatment = _PASSED
        elif home == "logging.":
            self.output.hold_logging()
            treatment = _ASKED if code.co_name in ("isEnabledFor", "getEffectiveLevel") else _SILENT
        elif home.startswith(_SILENT_HOMES) and not home.startswith("firesteel.bench."):  # bench holds programs
            treatment = _SILENT
        elif code.co_name == "__del__" or (home in _WEAK_HOMES and code.co_name in _CALLBACKS):
            treatment = _SILENT  # a finalizer or weakref callback, not part of the program
        elif _handles_signal(frame) or _is_gc_callback(frame):
            treatment = _SILENT
        elif home.startswith(_MUTED_HOMES) or torch_private.is_pure_code(home, code.co_qualname):
            treatment = _MUTED
            if home == "torch.autograd.grad_mode.":
                self.settings.read_grad_mode()
        else:
            treatment, self.has_followed = _OBSERVED, True
        self._treatments[id(code)] = treatment, code
        return treatment

    def _on_call(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if self._muted:
            return None
        known = self._treatments.get(id(frame.f_code))
        treatment = known[0] if known else self._treatment(frame)
        if treatment == _PASSED:
            return None
        self.heap.frame = frame if treatment == _OBSERVED else self.heap.frame
        try:
            if treatment == _OBSERVED:
                return self._follow(frame)
            if treatment != _SILENT:
                self._read_arguments(frame, treatment == _ASKED)
        except Exception as error:
            self._refuse(error)
        frame.f_trace_lines, self._muted = False, True
        return self._until_return

    def _until_return(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if event == "return":
            self._muted, frame.f_trace = False, None
        return None if event == "return" else self._until_return

    def _read_arguments(self, frame: types.FrameType, is_asked: bool) -> None:
        code, stack, heap = frame.f_code, Stack(frame), self.heap
        given = _arguments(stack)
        if is_asked:
            function = stack.function()
            heap.guard(function, tuple(map(Same, given)), Plain(function(*given)), f"{code.co_qualname}()")
            return
        heap.everything(given)
        if frame.f_globals is _INSPECT:
            for x in given:
                if type(x := getattr(x, "__func__", x)) is types.FunctionType and id(x) in heap.entries:
                    heap.function(x, may_change=True)

    def _follow(self, frame: types.FrameType) -> Any:
        code, stack, heap = frame.f_code, Stack(frame), self.heap
        if code is _MODULE_CALL and self._shortcuts.call(_inside(stack.variable(0))):
            return None
        if code is _MODULE_ATTRIBUTE and self._shortcuts.attribute(stack.variable(0), stack.variable(1)):
            self._special_method(code, stack.variable(0))
            return None
        function, instructions = stack.function(), code.co_code
        if id(code) not in self.made_code or id(function) in heap.entries:
            heap.function(function, may_change=not self.settings.in_torch())
        if code.co_argcount or code.co_flags & _VARARGS:
            first = _inside(stack.variable(0 if code.co_argcount else code.co_kwonlyargcount))
            self._special_method(code, first if code.co_argcount or type(first) is not tuple or not first else first[0])
        if self.settings.keywords and not self.settings.has_mapping and not self.settings.in_torch():
            self.settings.note_arguments(_arguments(stack))
        leaving = self._hide_function_mode(frame) if id(code) in _FUSED else None
        hands_over = code.co_flags & _GENERATOR or code.co_name == "<lambda>"  # perhaps to C code
        chained = self._chained and self._forward(self._chained, frame, "call", None)

        def on_event(frame: types.FrameType, event: str, value: Any) -> Any:
            nonlocal chained
            if event == "opcode":
                at = frame.f_lasti
                if (handler := _HANDLERS[instructions[at]]) is not None:
                    heap.frame = frame
                    try:
                        handler(self, stack, instructions[at + 1])
                    except Exception as error:
                        self._refuse(error)
                return None
            if chained:
                chained = self._forward(chained, frame, event, value) or chained
            if event == "return":
                if hands_over and type(value) not in INERT and isinstance(value, (*values.CONTAINERS, tuple)):
                    self._checked(None, 0, heap.everything, [value])
                if leaving:
                    self._hidden = None
                    leaving.close()
                frame.f_trace = None  # a generator may be resumed after the trace
            return None

        frame.f_trace = on_event
        frame.f_trace_lines, frame.f_trace_opcodes = bool(chained), True
        return on_event

    def _forward(self, other: Any, frame: types.FrameType, event: str, value: Any) -> Any:
        mine = frame.f_trace
        following = other(frame, event, value)
        if sys.gettrace() is not self._own:  # it has installed itself, or gone
            self._chained = sys.gettrace()
            sys.settrace(self._own)
        frame.f_trace = mine
        return following

    def _special_method(self, code: types.CodeType, instance: Any) -> None:
        """The function may be one that CPython has looked up by itself, on the class of its first argument."""
        if type(instance) not in INERT and not issubclass(type(instance), (torch.Tensor, *SYMBOLIC_TYPES)):
            self.heap.special_methods(type(instance))
            if code.co_name.startswith("__"):
                self.heap.class_attribute(type(instance), code.co_name)
        if type(instance) is contextlib.suppress and code.co_name == "__enter__":
            self.suppressing.append(instance)
        elif type(instance) is contextlib.suppress and code.co_name == "__exit__":
            self.suppressing.remove(instance)

    def _hide_function_mode(self, frame: types.FrameType) -> ExitStack | None:
        """PyTorch's transformer layers would leave their fused path, which eager takes, if they saw it."""
        if self._hidden is not None:
            return None
        self._hidden, leaving = frame, ExitStack()
        leaving.enter_context(torch_private.no_torch_function())
        return leaving

    def _refuse(self, error: Exception) -> Untraceable:
        reason = str(error) if isinstance(error, Untraceable) else f"following the program raised {first_line(error)}"
        return self.tracer.refuse(reason, line_of(self.heap.frame))

    def _checked(self, stack: Stack | None, depth: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function`. If it raises, end the trace and replace the operand at `depth` so that it is not used."""
        try:
            return function(*arguments)
        except Exception as error:
            refusal = self._refuse(error)
            if stack is not None:
                stack.replace(depth, _RaisingOperand(refusal))
            return None

    # Attributes

    def attribute(self, x: Any, name: str) -> None:
        kind = type(x)
        if kind in _BUILTIN_CONTAINERS or (id(x), name) in self.heap.settled or kind in INERT:
            return
        if (kind is Traced and name in self._of_any_tensor) or issubclass(kind, SYMBOLIC_TYPES):
            return
        if kind in torch_private.OPERATOR_TABLES:
            getattr(x, name, None)
        if issubclass(kind, torch.Tensor):
            self._of_tensor(x, name)
        else:
            self.heap.attribute(x, name)

    def _of_tensor(self, x: torch.Tensor, name: str) -> None:
        heap, original = self.heap, self.original(x)
        is_own = heap.class_attribute(self.class_of(x), name) is ABSENT
        if name == "grad" and self.use_grad:
            self.use_grad(x, False)
            return
        if name in ("requires_grad", "is_leaf", "grad_fn") and not self.settings.in_torch():
            self.asks_autograd = True
        if name == "grad_fn":  # which takes hooks
            self.tracer.customised = "a tensor's grad_fn"
        if name in _OF_HISTORY and original is None:
            self.tracer.require_autograd()
        elif name in _OF_AUTOGRAD and original is not x:
            if name == "grad":
                self.tracer.require_autograd()
            raise Untraceable(f"the program reads the {name} of a tensor")
        entry = heap.entries.get(id(original))
        if entry is not None and (is_own or name in _OF_AUTOGRAD or name == "requires_grad"):
            heap.field(entry, Field(name), replaceable=is_own)
            if is_own and original is not x and (value := entry.get(Field(name))) is not ABSENT:
                setattr(x, name, value)
        elif not is_own:
            heap.tensor(x)
            if name not in _OF_AUTOGRAD and name != "requires_grad":
                self._of_any_tensor.add(name)

    def set_attribute(self, x: Any, name: str, deleting: bool = False) -> None:
        if not issubclass(type(x), torch.Tensor):
            self.heap.set_attribute(x, name, deleting)
        elif name == "grad" and not deleting:
            self.tracer.require_autograd()
            assert self.use_grad is not None
            self.use_grad(x, True)
        elif (original := self.original(x)) is not None and name not in ("data", "requires_grad"):
            if original is not x or hasattr(type(x), name):
                raise Untraceable(f"the program assigns to the {name} of a tensor that it is given")
            if entry := self.heap.entries.get(id(x)):
                self.heap.write(entry, Field(name), deleting)

    def class_of(self, x: Any) -> type:
        """The class that eager would see."""
        kind = type(x)
        if issubclass(kind, SYMBOLIC_TYPES) and (node := node_of(x)):
            return type(scalar.example) if (scalar := scalar_of(x)) else node.kind
        if issubclass(kind, torch.Tensor) and self.heap.inputs.is_stand_in(x):
            original = self.original(x)
            return torch.Tensor if original is None else type(original)
        if kind not in INERT and (entry := self.heap.entries.get(id(x))):
            self.heap.class_of(entry)
        return kind

    # Instructions. Each takes the stack and the instruction's own argument.

    def _extended(self, stack: Stack, argument: int) -> None:
        """Python 3.11 does not report the instruction that follows."""
        instructions, at = stack.frame.f_code.co_code, stack.frame.f_lasti
        if at and instructions[at - 2] == dis.EXTENDED_ARG:
            return
        while instructions[at] == dis.EXTENDED_ARG:
            at += 2
            argument = argument << 8 | instructions[at + 1]
        if handler := _PLAIN_HANDLERS[instructions[at]]:
            handler(self, stack, argument)

    def _variables(self, table: dict[str, Any]) -> Entry:
        entry = self.heap.entries.get(id(table))
        if entry is None:
            entry = self.heap.pin(table, table.get("__name__", "globals()"))
            entry.style = ""
        return entry

    def _load_name(self, stack: Stack, argument: int) -> None:
        frame = stack.frame
        name = frame.f_code.co_names[argument]
        table = self.heap.entries.get(id(frame.f_globals)) or self._variables(frame.f_globals)
        if name not in table.read:
            self.heap.item(table, name)
        if name not in table.value:
            self.heap.item(self._variables(frame.f_builtins), name)

    def _load_global(self, stack: Stack, argument: int) -> None:
        self._load_name(stack, argument >> 1)

    def _store_global(self, stack: Stack, argument: int, deleting: bool = False) -> None:
        self.heap.write(self._variables(stack.frame.f_globals), stack.frame.f_code.co_names[argument], deleting)

    def _import(self, stack: Stack, argument: int) -> None:
        name = stack.frame.f_code.co_names[argument]
        if stack.peek(2) == 0 and name in sys.modules:  # it is absolute
            self.heap.item(self.heap.pin(sys.modules, "sys.modules"), name)

    def _load_cell(self, stack: Stack, argument: int) -> None:
        if entry := self.heap.entries.get(id(stack.variable(argument))):
            self.heap.field(entry, CONTENTS)

    def _store_cell(self, stack: Stack, argument: int, deleting: bool = False) -> None:
        if entry := self.heap.entries.get(id(stack.variable(argument))):
            self.heap.write(entry, CONTENTS, deleting)

    def _load_named(self, stack: Stack, argument: int) -> None:
        x, name = stack.peek(), stack.frame.f_code.co_names[argument]
        if name == "__class__" and (kind := self.class_of(x)) is not type(x) and not self.settings.in_torch():
            stack.replace(1, _ClassProxy(kind))
        self.attribute(x, name)

    def _load_attribute(self, stack: Stack, argument: int) -> None:
        self._load_named(stack, argument >> 1)

    def _load_super(self, stack: Stack, argument: int) -> None:
        function, kind, instance = stack.top(3)
        if function is super:
            self.heap.attribute(super(kind, instance), stack.frame.f_code.co_names[argument >> 2])

    def _store_attribute(self, stack: Stack, argument: int, deleting: bool = False) -> None:
        name = stack.frame.f_code.co_names[argument]
        self._checked(stack, 1, calls.set_or_delete, self, stack.peek(), name, *(() if deleting else (None,)))

    def _load_item(self, stack: Stack, argument: int) -> None:
        heap, (x, key) = self.heap, stack.top(2)
        entry = heap.container(x)
        if scalar_of(key) and _is_table(x, entry):
            held = None if entry is None else entry.source
            stack.replace(2, _ItemProxy(functools.partial(scalars.computed, operator.getitem, x, held=held)))
        elif entry is not None and type(key) is int and _is_table(x, entry) and type(x) is numpy.ndarray:
            if -len(x) <= key < len(x):
                seen = heap.observe(entry, key, operator.getitem, (entry.source, Plain(key)), x[key], entry.name, True)
                stack.replace(2, _ItemProxy(functools.partial(calls.constant, seen)))
        elif entry is not None and isinstance(entry.value, dict):
            if _is_hashable(key := concrete(key)):
                calls.touch_item(heap, entry, key, "__getitem__")
        elif entry is not None and isinstance(x, (list, deque)) and (type(key) is int or node_of(key)):
            heap.index(entry, operator.index(key))
        elif entry is not None and isinstance(x, (list, deque)):
            heap.contents(entry)
        elif type(x) not in _BUILTIN_CONTAINERS:
            self._checked(
                stack, 2, heap.everything, [key] if entry is None or isinstance(x, torch.Tensor) else [x, key]
            )

    def _store_item(self, stack: Stack, argument: int, how: str = "__setitem__") -> None:
        heap, (x, key) = self.heap, stack.top(2)
        entry = heap.entries.get(id(x))
        if entry and scalar_of(key) and how == "__setitem__" and self._may_defer(entry, key):
            stack.replace(2, _ItemProxy(functools.partial(heap.defer, entry, access.set_item)))
            return
        entry = heap.container(x)
        if isinstance(x, (torch.Tensor, *values.BUFFERS)):
            heap.everything(stack.top(3 if how == "__setitem__" else 2))
        elif type(getattr(type(x), how, None)) is types.FunctionType:
            return
        elif entry is None:
            heap.everything([stack.peek(3)] if type(key) is slice and how == "__setitem__" else ())
        elif isinstance(x, dict):
            if _is_hashable(key := concrete(key)):
                self._checked(stack, 2, calls.touch_item, heap, entry, key, how)
        else:
            self._checked(stack, 2, heap.everything, [x, stack.peek(3)] if type(key) is slice else [x])

    def _may_defer(self, entry: Entry, key: Any) -> bool:
        if entry.whole or type(entry.value) is not list:
            return not entry.whole and type(entry.value) in (dict, OrderedDict)
        return entry.appended is None and -(length := self.heap.length(entry)) <= key < length

    def _contains(self, stack: Stack, argument: int) -> None:
        heap, (key, x) = self.heap, stack.top(2)
        entry = heap.container(x)
        varies = self.tracer.differentiates and (scalar := scalar_of(key)) and not scalar.is_decided
        if varies and entry and type(x) in (dict, set, Counter) and not (entry.written or entry.whole):
            # A count of steps is looked for among milestones. Each call asks anew, and is bound only to the answer.
            stack.replace(1, (key,) * scalars.computed(access.has_member, x, key, held=entry.source))
        elif entry is not None and isinstance(entry.value, (dict, set)):
            if _is_hashable(key := concrete(key)):
                heap.member(entry, key)
        elif not isinstance(x, (dict, set, str)):
            self._checked(stack, 1, heap.everything, [key, x])

    def _test(self, stack: Stack, argument: int) -> None:
        x = stack.peek()
        if type(x) not in INERT and (entry := self.heap.container(x)) and not isinstance(x, torch.Tensor):
            self.heap.special_methods(type(x))
            if isinstance(entry.value, values.CONTAINERS):
                self.heap.truth(entry)
            elif any(hasattr(access.native_base(type(x)), name) for name in ("__len__", "__bool__")):
                self.heap.everything([x])

    def _unpack(self, stack: Stack, argument: int, depth: int = 1) -> None:
        x = stack.peek(depth)
        if entry := self.heap.container(x):
            self._checked(stack, depth, self.heap.require_known, entry)
            self.heap.contents(entry)

    def _iterate(self, stack: Stack, argument: int) -> None:
        self.settings.note_order([stack.peek()], depth=1)
        self._unpack(stack, argument)

    def _use(self, stack: Stack, argument: int, count: int, attributes: bool = False) -> None:
        self.heap.everything(operands := stack.top(count), attributes)
        self.settings.note_order(operands)

    def _format(self, stack: Stack, argument: int) -> None:
        self._use(stack, argument, 2 if argument & 4 else 1)

    def _operate(self, stack: Stack, argument: int) -> None:
        if argument == _SUBSCRIPT:
            self._load_item(stack, argument)
            return
        left, right = operands = stack.top(2)
        if argument == _ADD_IN_PLACE and isinstance(left, (list, deque)):
            self._checked(stack, 1, self.heap.everything, [right])
            if entry := self.heap.container(left):
                self.heap.append(entry)
        else:
            self.heap.everything(operands)
            self.settings.note_order([right] if type(left) is str else ())

    def _compare(self, stack: Stack, argument: int) -> None:
        left, right = operands = stack.top(2)
        if type(left) not in INERT or type(right) not in INERT:
            self.heap.everything(operands)
            if type(left).__eq__ is object.__eq__:
                self._identify(stack, argument)

    def _identify(self, stack: Stack, argument: int) -> None:
        left, right = operands = stack.top(2)
        if right is None:
            return
        originals = [self.original(x) if issubclass(type(x), torch.Tensor) else x for x in operands]
        first, second = (self.heap.entries.get(id(x)) for x in originals)
        if first is None or second is None or type(first.source) is type(second.source) is Same or left is right:
            return
        if self.heap.original(first) is self.heap.original(second):
            raise Untraceable(f"the program asks whether {first.name} is {second.name}")
        self.heap.guard(operator.is_, (first.source, second.source), Same(False), f"{first.name} is {second.name}")

    def _make_function(self, stack: Stack, argument: int) -> None:
        self.made_code.add(id(stack.peek()))

    def _call(self, stack: Stack, count: int, names: int = 0) -> None:
        depth = count + 2 + names
        function = stack.peek(depth)
        if function is NULL:
            function = stack.peek(depth := depth - 1)
        if type(function) is not types.FunctionType:
            arguments = stack.top(depth - 1)[: depth - 1 - names]
            if arguments and arguments[0] is NULL:
                del arguments[0]
            if replacement := self._checked(stack, depth, calls.model, self, function, arguments):
                stack.replace(depth, replacement)

    def _call_unpacking(self, stack: Stack, flags: int) -> None:
        keywords = 1 if sys.version_info >= (3, 14) else flags & 1
        depth = 3 + keywords if stack.peek(2 + keywords) is NULL else 2 + keywords
        self._unpack(stack, flags, 1 + keywords)
        if not calls.runs_python(self, function := stack.peek(depth)):
            stack.replace(depth, functools.partial(self.call, function))


def _handles_signal(frame: types.FrameType) -> bool:
    """A handler is given the signal's number and the frame that it interrupts."""
    return any(type(number) is int and x is frame.f_back for number, x in pairwise(_spread_arguments(frame)))


def _is_gc_callback(frame: types.FrameType) -> bool:
    """Whether it is one of `gc.callbacks`, which are given a phase and the collector's figures."""
    given = _spread_arguments(frame) if gc.callbacks else []
    return any(type(phase) is str and type(x) is dict and "uncollectable" in x for phase, x in pairwise(given))


def _spread_arguments(frame: types.FrameType) -> list[Any]:
    return [y for x in _arguments(Stack(frame)) for y in (x if type(x) is tuple else [x])]


def _arguments(stack: Stack) -> list[Any]:
    code = stack.frame.f_code
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & (_VARARGS | _VARKEYWORDS)).bit_count()
    given = [*map(stack.variable, range(count))]
    return [*map(_inside, given)] if code.co_cellvars else given


def _inside(x: Any) -> Any:
    """A function's argument, which is in a cell if an inner function shares it."""
    try:
        return x.cell_contents if type(x) is types.CellType else x
    except ValueError:
        return NULL


def _is_hashable(key: Any) -> bool:
    try:
        hash(key)
    except TypeError:  # the program will meet it too
        return False
    return True


def _is_table(x: Any, entry: Entry | None) -> bool:
    if entry is None:
        return type(x) is tuple and all(map(values.is_number, x))
    untouched = not entry.whole and entry.appended is None and not entry.replaced
    if type(x) is numpy.ndarray:
        return untouched and x.ndim == 1 and x.dtype.kind in "iuf"
    return untouched and type(x) is list and all(map(values.is_number, x))


def _with(handler: Callable[..., None], **keywords: Any) -> Callable[..., None]:
    return functools.partial(handler, **keywords)


_BY_NAME: dict[str, Callable[..., None]] = {
    "LOAD_GLOBAL": Observer._load_global,
    "LOAD_NAME LOAD_FROM_DICT_OR_GLOBALS": Observer._load_name,
    "IMPORT_NAME": Observer._import,
    "STORE_GLOBAL": Observer._store_global,
    "DELETE_GLOBAL": _with(Observer._store_global, deleting=True),
    "LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF": Observer._load_cell,
    "STORE_DEREF": Observer._store_cell,
    "DELETE_DEREF": _with(Observer._store_cell, deleting=True),
    "LOAD_ATTR": Observer._load_named if sys.version_info < (3, 12) else Observer._load_attribute,
    "LOAD_METHOD IMPORT_FROM": Observer._load_named,
    "LOAD_SUPER_ATTR": Observer._load_super,
    "STORE_ATTR": Observer._store_attribute,
    "DELETE_ATTR": _with(Observer._store_attribute, deleting=True),
    "BINARY_SUBSCR": Observer._load_item,
    "STORE_SUBSCR": Observer._store_item,
    "DELETE_SUBSCR": _with(Observer._store_item, how="__delitem__"),
    "CONTAINS_OP": Observer._contains,
    "TO_BOOL UNARY_NOT JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE": Observer._test,
    "POP_JUMP_FORWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE": Observer._test,
    "POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE": Observer._test,
    "GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND": Observer._iterate,
    "DICT_MERGE DICT_UPDATE SET_UPDATE GET_LEN": Observer._unpack,
    "MATCH_KEYS": _with(Observer._unpack, depth=2),
    "MATCH_CLASS": _with(Observer._use, count=3, attributes=True),
    "UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT CALL_INTRINSIC_1": _with(Observer._use, count=1),
    "FORMAT_SIMPLE CONVERT_VALUE": _with(Observer._use, count=1),
    "FORMAT_WITH_SPEC": _with(Observer._use, count=2),
    "FORMAT_VALUE": Observer._format,
    "BINARY_SLICE": _with(Observer._use, count=3),
    "STORE_SLICE": _with(Observer._use, count=4),
    "BINARY_OP": Observer._operate,
    "COMPARE_OP": Observer._compare,
    "IS_OP": Observer._identify,
    "MAKE_FUNCTION": Observer._make_function,
    "CALL": Observer._call,
    "CALL_KW": _with(Observer._call, names=1),
    "CALL_FUNCTION_EX": Observer._call_unpacking,
}
_PLAIN_HANDLERS: list[Any] = [None] * 256
for _names, _handler in _BY_NAME.items():
    for _name in _names.split():
        if dis.opmap.get(_name, 256) < 256:
            _PLAIN_HANDLERS[dis.opmap[_name]] = _handler


def _unless_extended(handler: Callable[..., None]) -> Callable[..., None]:
    def once(observer: Observer, stack: Stack, argument: int) -> None:
        if stack.frame.f_code.co_code[stack.frame.f_lasti - 2] != dis.EXTENDED_ARG:
            handler(observer, stack, argument)

    return once


_HANDLERS = [x and (x if sys.version_info < (3, 12) else _unless_extended(x)) for x in _PLAIN_HANDLERS]
_HANDLERS[dis.EXTENDED_ARG] = Observer._extended
