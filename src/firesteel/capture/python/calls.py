"""What a call of C code reads and writes, judged before it runs.

A function that is not known to depend on its arguments alone ends the trace: it may read a clock or a file.
"""

import abc
import bisect
import builtins
import collections
import contextvars
import functools
import itertools
import math
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import numpy
import torch

from firesteel.capture.origin import is_users
from firesteel.capture.python import scalars, values
from firesteel.capture.python.arrays import Arrays
from firesteel.capture.python.entry import Entry
from firesteel.capture.python.heap import Heap
from firesteel.capture.python.output import Output
from firesteel.capture.python.scalars import concrete, scalar_of
from firesteel.capture.python.settings import TorchSettings
from firesteel.capture.result import Untraceable
from firesteel.capture.symbols import FLOAT_TESTS, node_of, through_math
from firesteel.capture.tracer import Traced, Tracer
from firesteel.ir import access
from firesteel.ir.access import ABSENT
from firesteel.ir.signature import Plain, Same
from firesteel.pytorch import torch_private
from firesteel.pytorch.torch_private import no_torch_dispatch, no_torch_function

Replacement = Callable[..., Any] | None  # what to call instead, if anything

_PURE_HOMES = frozenset(
    """builtins math cmath operator _operator itertools functools _functools collections _collections _heapq _bisect
    _abc _struct struct _json re _sre _string unicodedata _codecs binascii _hashlib _blake2 _sha3 zlib decimal _decimal
    weakref _weakref _contextvars _warnings typing _typing types _statistics array gc sys _thread numpy torch
    torchvision pybind11_builtins _ast""".split()
)
_IMPURE_NAMES = frozenset(
    """open input breakpoint settrace setprofile start_new_thread start_joinable_thread fromfile from_file tofile dump
    datetime64 get_objects get_referrers""".split()
)
# These call their arguments, and such a call is otherwise invisible if the callee is also written in C.
_HIGHER_ORDER = frozenset(
    {map, filter, sorted, min, max, iter, functools.reduce, operator.call, bisect.bisect_left, bisect.bisect_right}
    | {getattr(itertools, name) for name in "starmap accumulate takewhile dropwhile filterfalse groupby".split()}
)
_STATEFUL = (torch.ScriptMethod, torch.ScriptModule, torch.ScriptObject)
# These read only the class of their arguments.
_SHALLOW = frozenset({issubclass, callable, super, slice, sys._getframe, sys.exc_info, property, types.MethodType})
_READ_ATTRIBUTES = frozenset({operator.attrgetter, operator.methodcaller})
_ATTRIBUTE_METHODS = frozenset({"__reduce_ex__", "__reduce__", "__getstate__", "__dir__", "format", "format_map"})
_ON_NUMBERS = frozenset({abs, round, min, max, pow, divmod, float, int, bool})
_FROM_NUMPY = (torch.from_numpy, torch.as_tensor, torch.asarray, torch.tensor)
_OF_STATE = ("get_state", "set_state")  # of a random generator
_BOUND = (types.BuiltinFunctionType, types.MethodWrapperType)
_UNBOUND = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_CACHED = type(functools.cache(abs))


class Context(Protocol):
    """The part of the observer that this module needs."""

    heap: Heap
    settings: TorchSettings
    output: Output
    arrays: Arrays
    tracer: Tracer
    custom_function: Callable[[Any], Replacement]

    def attribute(self, x: Any, name: str) -> None: ...
    def set_attribute(self, x: Any, name: str, deleting: bool = False) -> None: ...
    def class_of(self, x: Any) -> type: ...
    def paused(self, function: Callable[..., Any]) -> Callable[..., Any]: ...
    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any: ...


def runs_python(context: Context, function: Any) -> bool:
    """Whether Python code gets the arguments as they are, so that its own instructions show what it reads."""
    kind = type(function)
    if kind is types.FunctionType:
        return True
    if kind is types.MethodType:
        return type(function.__func__) is types.FunctionType
    if kind in _BOUND or kind in _UNBOUND or not access.is_mutable_class(kind):
        return False
    method = context.heap.class_attribute(kind, "__call__")
    if entry := context.heap.find(function):
        context.heap.class_of(entry)
    return type(method) is types.FunctionType or kind.__module__.startswith("firesteel.") or hasattr(kind, "_firesteel")


def model(context: Context, function: Any, arguments: list[Any]) -> Replacement:
    """`arguments` are the positional ones, then the values of the keywords."""
    kind, heap = type(function), context.heap
    if kind in _UNBOUND:
        return _method(context, function, arguments[:1], arguments[1:], bound=False) if arguments else None
    if kind in _BOUND:
        if (owner := _owner_of(function)) is not function:
            return _method(context, function, [owner], arguments, bound=True)
    elif runs_python(context, function):
        return None
    elif kind is types.MethodType:
        _require_pure(function.__self__, function)
        inner = model(context, function.__func__, [function.__self__, *arguments])
        return inner and functools.partial(inner, function.__self__)
    elif isinstance(function, functools.partial):
        if keywords := heap.entries.get(id(function.keywords)):
            heap.contents(keywords)
        inner = model(context, function.func, [*function.args, *arguments, *function.keywords.values()])
        return inner and functools.partial(inner, *function.args, **function.keywords)
    elif kind is _CACHED:
        return _cached(context, function, arguments)
    elif isinstance(function, weakref.ref):
        return _getter(context, function, "a weak reference")
    if kind is type or kind is types.BuiltinFunctionType:
        if function in _SHALLOW:
            return None
        if (special := _BUILTINS.get(function)) and (done := special(context, *arguments)) is not NotImplemented:
            return done
    if isinstance(function, type):
        for name in ("__new__", "__init__"):
            heap.class_attribute(function, name)
        if access.native_base(function) in (object, functools.partial) or issubclass(function, BaseException):
            return None
    return _function(context, function, arguments)


def _function(context: Context, function: Any, arguments: list[Any]) -> Replacement:
    home = _require_pure(function, function)
    if (name := getattr(function, "__name__", "")) in torch_private.DIFFERENTIATING:
        context.tracer.require_autograd()
    elif name == torch_private.PUSH_SAVED_TENSOR_HOOKS:
        context.tracer.customised = "hooks for saved tensors, as a checkpoint does"
    if home == "torch" and (setting := context.settings.model(function, arguments)) is not NotImplemented:
        return setting
    if home == "torch" and arguments and type(arguments[0]) is numpy.ndarray and function in _FROM_NUMPY:
        seen = context.arrays.tensor_of(arguments[0])
        convert = {torch.from_numpy: access.itself, torch.tensor: _copy}.get(function, function)
        return functools.partial(_with_first, convert, seen)
    looks_inside = not _READ_ATTRIBUTES.isdisjoint(map(type, (function, *arguments))) or function is dir
    context.heap.everything(arguments, looks_inside)
    if home == "torch":
        return None
    context.settings.note_order(arguments)
    if any(map(node_of, arguments)):
        on_numbers = home in ("math", "numpy") or function in _ON_NUMBERS
        if on_numbers and all(map(scalars.is_computable, arguments)):
            return functools.partial(_on_scalars, function)
        if home == "math":
            return functools.partial(through_math, function)
        if home == "numpy" and name in FLOAT_TESTS and len(arguments) == 1:
            return lambda x: numpy.bool_(through_math(getattr(math, name), x))
        if home not in ("builtins", "operator", "_operator", "itertools", "functools", "collections", "_bisect"):
            return functools.partial(_on_numbers, function)
    return _with_callbacks(context, function, arguments, any(function is x for x in _HIGHER_ORDER))


def _is_native_callback(x: Any) -> bool:
    return callable(x) and type(x) is not types.FunctionType and not hasattr(type(x), "__iter__")


def _with_callbacks(context: Context, function: Any, arguments: list[Any], calls_them: Any) -> Replacement:
    """C code may call a function that it is given, at once or, as a `defaultdict` does, later."""
    if calls_them and any(map(_is_native_callback, arguments)):
        return functools.partial(_following, context.call, function)
    for x in arguments:
        if type(x) in _BOUND or (type(x) is types.MethodType and not runs_python(context, x)):
            _require_pure(_owner_of(x), x)
    return None


def _following(call: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = [functools.partial(call, x) if _is_native_callback(x) else x for x in (*args, *kwargs.values())]
    return function(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))


def _owner_of(function: Any) -> Any:
    """The object whose method it is, or else the function itself."""
    owner = function.__self__
    is_free = isinstance(owner, (types.ModuleType, types.NoneType)) or type(owner).__name__ == "PyCapsule"
    return function if is_free or type(owner).__module__.startswith("pybind11") else owner


def _on_scalars(function: Any, *args: Any, **kwargs: Any) -> Any:
    return _on_numbers(function, *args, **kwargs) if kwargs else scalars.computed(function, *args)


def _on_numbers(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*concrete(args), **{name: concrete(x) for name, x in kwargs.items()})


def _require_pure(owner: Any, function: Any) -> str:
    """`owner` is the function itself, or the object whose method it is. Returns the package that it comes from."""
    if isinstance(owner, type):
        module = access.native_base(owner).__module__
    elif type(owner) is types.BuiltinFunctionType or type(owner).__name__.startswith("cython_"):
        module = owner.__module__ or "torch"
    else:
        module = access.native_base(type(owner)).__module__
    name, home = getattr(function, "__name__", type(function).__name__), module.partition(".")[0]
    impure = home not in _PURE_HOMES or module.startswith("numpy.random") or isinstance(owner, _STATEFUL)
    impure |= name == "run_backward" or type(owner).__module__.startswith(
        ("torch._C._distributed", "torch.distributed")
    )
    if impure or (name in _IMPURE_NAMES and (owner is function or home == "numpy")):
        whole = f"{module.lstrip('_')}.{name}" if owner is function else f"{type(owner).__name__}.{name}"
        raise Untraceable(f"the program calls {whole.removeprefix('io.')}, which may do something else each time")
    return home


def _method(context: Context, function: Any, receiver: list[Any], arguments: list[Any], bound: bool) -> Replacement:
    heap, (x,), name = context.heap, receiver, function.__name__
    kind = type(x)
    if issubclass(kind, torch.Tensor) and name not in _OF_OBJECT:
        heap.everything([x, *arguments])
        return None
    if name in _OF_OBJECT:
        return _OF_OBJECT[name](context, x, *arguments)
    if name in ("append", "extend") and kind is collections.deque and (done := _push(heap, x, name, arguments)):
        return _rebound(done, bound)
    entry = heap.container(x)
    if issubclass(kind, (*values.CONTAINERS, types.MappingProxyType)):
        done = _of_container(context, entry, x, name, arguments)
    elif kind is contextvars.ContextVar and entry:
        seen = context.settings.variable(entry, name)
        return None if seen is ABSENT else functools.partial(constant, seen)
    elif isinstance(x, type) and issubclass(x, torch.autograd.Function) and name == "apply":
        return context.custom_function(function)
    elif name in ("register_hook", "register_prehook") and isinstance(x, torch.autograd.graph.Node):
        if id(x) in heap.entries or kind is torch_private.AccumulateGrad:
            raise Untraceable("the program puts a hook on a node of autograd's that outlives the call")
        return context.paused(function)  # its handle takes a number from a counter, which nothing else depends on
    elif kind in values.LOCKS:
        if entry:
            context.settings.lock(x, name)
        return None
    elif name in ("write", "flush") and (x is sys.stdout or x is sys.stderr):
        return _rebound(functools.partial(context.output.write, x), bound) if name == "write" else None
    elif kind is _CACHED and entry:
        raise Untraceable(f"the program calls {entry.name}.{name}")
    elif (
        kind is torch.Generator and name in _OF_STATE and context.settings.in_torch() and context.tracer.differentiates
    ):
        return _rebound(context.paused(functools.partial(getattr(context.tracer.draws, name), x)), bound)
    elif kind is torch.Generator and name in ("get_state", "initial_seed") and context.settings.in_torch():
        return None  # PyTorch saves the state to restore it later, and restoring is refused
    elif kind is torch.Generator:
        raise Untraceable("the program seeds the random generator, or reads or sets its state")
    elif name == "__call__" and callable(x) and kind is not type:
        return None if access.is_mutable_class(kind) else _rebound(model(context, x, arguments), bound)
    else:
        done = NotImplemented
    if done is not NotImplemented:
        return _rebound(done, bound)
    _require_pure(x, function)
    heap.everything([x, *arguments], name in _ATTRIBUTE_METHODS)
    if name not in ("copy", "update"):  # another dict takes over the order
        context.settings.note_order([x, *arguments])
    return _with_callbacks(context, function, arguments, name in ("sort", "sub", "subn"))


def _push(heap: Heap, x: Any, name: str, arguments: list[Any]) -> Replacement:
    """Defer a push onto a bounded deque, so that an item that it may drop need not be read."""
    entry = heap.entries.get(id(x))
    if entry is None or entry.whole or x.maxlen is None:
        return None
    heap.everything(arguments if name == "extend" else ())
    return functools.partial(_defer_push, heap, entry, name == "append")


def _defer_push(heap: Heap, entry: Entry, is_one: bool, items: Any, /) -> None:
    heap.defer(entry, access.extend, (items,) if is_one else tuple(items))


def _rebound(replacement: Replacement, bound: bool) -> Replacement:
    """A replacement for a method takes no `self`."""
    return replacement if bound or replacement is None else functools.partial(_without_first, replacement)


def _without_first(function: Any, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _of_container(context: Context, entry: Entry | None, x: Any, name: str, arguments: list[Any]) -> Any:
    """The methods that touch a container in one place, so that the rest of it may change."""
    heap, keyed = context.heap, isinstance(x, (dict, types.MappingProxyType))
    if keyed and arguments and name in ("get", "__getitem__", "__setitem__", "__contains__", "setdefault", "pop"):
        if entry and name == "__contains__":
            heap.member(entry, concrete(arguments[0]))
        elif entry:
            touch_item(heap, entry, concrete(arguments[0]), name)
        return None
    if keyed and name == "update" and entry:
        return functools.partial(_update, x, context.paused(functools.partial(_write_all, heap, entry)))
    if name in ("append", "extend") and not isinstance(x, (dict, set)):
        heap.everything(arguments if name == "extend" else ())
        if entry:
            heap.append(entry)
        return None
    if name == "__len__" and entry:
        operator.index(heap.length(entry))
    return None if name == "__len__" or (name == "add" and not entry) else NotImplemented


def touch_item(heap: Heap, entry: Entry, key: Any, how: str) -> None:
    """`how` is the name of a dict's method."""
    if how != "__setitem__":
        heap.item(entry, key)
    present = dict.__contains__(entry.value, key)
    makes = how == "setdefault" or (how == "__getitem__" and isinstance(entry.value, collections.defaultdict))
    if how == "__setitem__" or (makes and not present):
        if how == "__getitem__":
            heap.attribute(entry.value, "default_factory")
            if type(entry.value.default_factory) not in (types.FunctionType, type, types.NoneType):
                raise Untraceable(f"{entry.name} makes its items with code that cannot be followed")
        heap.write(entry, key)
    elif how in ("pop", "__delitem__") and present:
        heap.write(entry, key, deleting=True)


def _update(x: Any, announce: Callable[[Any], None], /, *args: Any, **kwargs: Any) -> None:
    announce((args, ()))
    items = dict(*args, **kwargs)
    announce(((), items))
    for key, value in items.items():
        access.set_item(x, key, value)


def _write_all(heap: Heap, entry: Entry, news: tuple[Any, Any]) -> None:
    heap.everything(news[0])
    for key in news[1]:
        heap.write(entry, concrete(key))


def _getter(context: Context, function: Any, name: str, *arguments: Any) -> Replacement:
    """A call that each later call repeats, as a guard. It is made once here, and with no tracing."""
    heap = context.heap
    if (entry := heap.entries.get(id(function))) is None:
        return None
    key = ("call", *[x if values.is_value(x) or values.is_value_tuple(x) else id(x) for x in arguments])
    with no_torch_function(), no_torch_dispatch():
        result = function(*arguments)
    if key not in entry.read:
        operands = (entry.source, *map(heap.operand, arguments))
        is_new, holder = id(result) not in heap.entries, entry
        if isinstance(function, weakref.ref):  # the variant must not keep its object alive
            holder = Entry(function, entry.source, name, entry.place, False, entry.rooted)
        heap.observe(holder, key, operator.call, operands, result, name)
        entry.read[key] = holder.read[key]
        if is_new and (result_entry := heap.entries.get(id(result))):
            result_entry.pinned = entry.pinned
    return functools.partial(constant, result)


def constant(result: Any, /, *args: Any, **kwargs: Any) -> Any:
    return result


def _cached(context: Context, function: Any, arguments: list[Any]) -> Replacement:
    """`functools.cache`: what the cache holds is state, and the function behind it runs outside the trace."""
    heap = context.heap

    def call(*args: Any, **kwargs: Any) -> Replacement:
        entry, args = heap.pin(function, function.__name__), concrete(args)
        bound = functools.partial(function, **kwargs) if kwargs else function
        if kwargs:
            entry = heap.pin(bound, entry.name)
        misses, pending = function.cache_info().misses, heap.pending()
        answer = _getter(context, bound, f"{entry.name}(...)", *args)
        if function.cache_info().misses > misses and pending != heap.pending():
            function.cache_clear()  # undoing the trace's writes also undoes the cached function's
            raise Untraceable(f"{entry.name} is cached, and changes what the program changes too")
        return answer

    def is_lasting(x: Any) -> bool:
        entry = heap.entries.get(id(x))
        plain = values.is_value(x) or values.is_value_tuple(x) or scalar_of(x) or isinstance(x, type)
        return bool(plain or (entry and type(entry.source) is Same and not isinstance(x, torch.Tensor)))

    if function.cache_parameters()["maxsize"] != 0 and all(map(is_lasting, arguments)):
        return functools.partial(_then, context.paused(call))
    return function.__wrapped__


def _then(choose: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return choose(*args, **kwargs)()


def _copy(x: torch.Tensor, /, **kwargs: Any) -> torch.Tensor:
    return torch.asarray(x, copy=True, **kwargs)


def _with_first(function: Any, first: Any, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(first, *args, **kwargs)


# Built-in functions, and the methods that all objects have. `NotImplemented` leaves the call to the general rule.


def _get_attribute(context: Context, x: Any = None, name: Any = None, *_: Any) -> None:
    if isinstance(name, str):
        context.attribute(x, name)


def _set_attribute(context: Context, x: Any = None, name: Any = None, *value: Any) -> None:
    if isinstance(name, str):
        context.set_attribute(x, name, deleting=not value)


def set_or_delete(context: Context, x: Any = None, name: Any = None, *value: Any) -> None:
    """`setattr` and `delattr` write nothing themselves where the class has a method for that."""
    method = context.heap.class_attribute(type(x), "__setattr__" if value else "__delattr__")
    if type(method) is not types.FunctionType:
        _set_attribute(context, x, name, *value)


def _isinstance(context: Context, x: Any = None, classes: Any = None, *_: Any) -> Replacement:
    kind = context.class_of(x)
    for other in classes if type(classes) is tuple else (classes,):
        # A class may yet be registered as a virtual subclass.
        if type(other) is abc.ABCMeta and other.__module__.partition(".")[0] not in sys.stdlib_module_names:
            entry = context.heap.pin(other, other.__name__)
            if kind not in entry.read and other not in kind.__mro__:
                expected, name = Same(issubclass(kind, other)), f"whether {kind.__name__} is a {other.__name__}"
                entry.read[kind] = context.heap.guard(issubclass, (Same(kind), entry.source), expected, name)
    return None if kind is type(x) or context.settings.in_torch() else functools.partial(_is_either, kind)


def _is_either(kind: type, x: Any, classes: Any) -> bool:
    return isinstance(x, classes) or issubclass(kind, classes)


def _type(context: Context, *arguments: Any) -> Any:
    if len(arguments) != 1:
        return NotImplemented
    kind = context.class_of(arguments[0])
    return None if kind is type(arguments[0]) or context.settings.in_torch() else functools.partial(constant, kind)


def _len(context: Context, x: Any = None, *_: Any) -> Any:
    if isinstance(x, (*values.CONTAINERS, types.MappingProxyType)) and type(type(x).__len__) is not types.FunctionType:
        entry = context.heap.container(x)
        return entry and functools.partial(constant, context.heap.length(entry))
    if type(x) is Traced and context.tracer.differentiates:  # Python would make the size a plain int
        return Traced.__len__
    return None if type(x) is tuple else NotImplemented


def _float(context: Context, *arguments: Any) -> Any:
    """Python insists on a plain float, which would bind a training step to the value of its loss."""
    if len(arguments) != 1 or not context.tracer.differentiates:
        return NotImplemented
    if isinstance(x := arguments[0], torch.Tensor):
        context.heap.tensor(x)
        return _item_as_float
    return torch.sym_float if node_of(x) and not scalar_of(x) else NotImplemented


def _item_as_float(x: torch.Tensor) -> Any:
    return torch.sym_float(x.item())


def _vars(context: Context, *arguments: Any) -> None:
    _get_attribute(context, *arguments, "__dict__") if arguments else None


def _id(context: Context, x: Any = None, *_: Any) -> None:
    heap = context.heap
    if (entry := heap.entries.get(id(x))) is not None and not isinstance(x, torch.Tensor):
        heap.pin(x, entry.name) if not entry.copied else None
    elif (
        (heap.inputs.is_stand_in(x) or (entry and entry.rooted))
        and heap.frame
        and is_users(heap.frame)
        and not node_of(x)
    ):
        raise Untraceable("the program takes the id of a tensor")


def _print(context: Context, *arguments: Any) -> Replacement:
    return context.output.print


def _globals(context: Context) -> None:
    assert context.heap.frame is not None
    context.heap.pin(context.heap.frame.f_globals, "globals()")


def _thread(context: Context) -> None:
    context.heap.guard(threading.get_ident, (), Plain(threading.get_ident()), "the thread")


_BUILTINS: dict[Any, Callable[..., Any]] = {
    getattr: _get_attribute,
    hasattr: _get_attribute,
    setattr: set_or_delete,
    delattr: set_or_delete,
    isinstance: _isinstance,
    type: _type,
    len: _len,
    float: _float,
    vars: _vars,
    id: _id,
    builtins.print: _print,
    globals: _globals,
    threading.get_ident: _thread,
}
_OF_OBJECT: dict[str, Callable[..., Replacement]] = {
    "__getattribute__": _get_attribute,
    "__setattr__": _set_attribute,
    "__delattr__": _set_attribute,
}
