"""Python numbers that keep changing. Each call does their arithmetic in Python, as guards, so it is exact.

One enters the graph only where an operator takes it: a float as an input of one element, and an int as a size.
"""

import operator
import reprlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy
import torch

from firesteel.capture.python import values
from firesteel.capture.symbols import Float, SymNode, node_of
from firesteel.ir import access
from firesteel.ir.index import SMALLEST_SYMBOL
from firesteel.ir.signature import Container, Known, Object, Pattern, Plain, Same, Size, Tensor
from firesteel.pytorch.torch_private import float_tensor, plain_eager

if TYPE_CHECKING:
    from firesteel.capture.python.heap import Heap
    from firesteel.capture.tracer import Tracer

_LINEAR = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)
_LARGEST_SCALE = 1 << 24  # sizes are computed in 64 bits


class RuntimeScalar(SymNode):
    """The number in a register."""

    __slots__ = ("_entered", "example", "heap", "is_decided", "is_shared", "name", "register", "terms", "tracer")

    def __init__(self, tracer: "Tracer", heap: "Heap", register: int, example: Any, name: str) -> None:
        self.recorder, self.kind = tracer.recorder, int if hasattr(example, "__index__") else float
        self.tracer, self.heap, self.register, self.example, self.name = tracer, heap, register, example, name
        self.is_decided = False
        self.is_shared = False  # whether, as a size, it is the symbol of any equal size
        self.terms: tuple[Any, Any, Any, int] | None = None  # an int's operator, its operands, and how far it scales
        self._entered: Any = None

    @property
    def value(self) -> Any:
        if self.is_decided or (self.kind is int and not access.is_small(self.example)):
            return self.decided()
        if self._entered is None:
            self._require_current()
            self._entered = self._as_size() if self.kind is int else self._as_input()
        return self._entered

    def _as_size(self) -> Any:
        """The int as a size. A symbol is at least 2, so a smaller number is shifted, and negated if negative."""
        if self.terms:  # so that rules can see how it relates to other sizes
            function, *operands, _ = self.terms
            return function(*[x.value if type(x) is RuntimeScalar else x for x in operands])
        example, source = int(self.example), self.pattern()
        self.heap.guard(access.is_small, (source,), Same(True), f"whether {self.name} is small enough for a size")
        if type(self.example) is not int:
            source = self._step(int, source)
        if example < 0:
            source, size = self._step(operator.sub, Plain(1), source), 1 - example
        elif example < SMALLEST_SYMBOL:
            source, size = self._step(operator.add, source, Plain(SMALLEST_SYMBOL)), example + SMALLEST_SYMBOL
        else:
            size = example
        symbols = self.tracer.symbols
        symbol = symbols.of(size) if self.is_shared and size == example else symbols.new(size)
        self.heap.guard(access.itself, (source,), Size(symbol), f"the sign or the size of {self.name}")
        return 1 - symbol if example < 0 else symbol + (example - size)

    def _step(self, operation: Any, *operands: Pattern) -> Pattern:
        self.heap.guard(operation, operands, Object(int, register := self.heap.register(None)), self.name)
        return Known(register)

    def _as_input(self) -> Any:
        assembly = self.tracer.assembly
        with plain_eager():
            tensor = float_tensor(self.example)
            self.heap.guard(float_tensor, (self.pattern(),), Tensor(len(assembly.specs)), self.name)
            return assembly.add_input(self.tracer.symbols.spec(tensor, (), weight=False), tensor)

    def pattern(self) -> Pattern:
        return Plain(self.example) if self.is_decided else Known(self.register)

    def fixed(self) -> Any:
        """The number itself, to which the variant is then bound."""
        if not self.is_decided and self.heap.is_open:
            self.heap.guard(access.itself, (self.pattern(),), Plain(self.example), self.name)
            self.is_decided = True
        return self.example

    def decided(self, *_: object) -> Any:
        return self.kind(self.fixed())

    int_ = bool_ = guard_int = guard_float = guard_bool = decided

    def wrapped(self) -> Any:
        return self.example if self.is_decided else (_Int if self.kind is int else _Float)(self)  # type: ignore[arg-type]


def scalar_of(x: Any) -> RuntimeScalar | None:
    node = node_of(x)
    return node if type(node) is RuntimeScalar else None


def concrete(x: Any) -> Any:
    """`x`, or its number if it is a run-time scalar."""
    if type(x) is tuple:
        return tuple(map(concrete, x))
    return scalar.fixed() if (scalar := scalar_of(x)) else x


def computed(function: Callable[..., Any], *arguments: Any, held: Pattern | None = None) -> Any:
    """A pure function of plain values and run-time scalars. `held` is how a call finds the first argument."""
    scalars = [scalar_of(x) for x in arguments]
    examples = [scalar.example if scalar else x for scalar, x in zip(scalars, arguments, strict=True)]
    live = next((scalar for scalar in scalars if scalar and not scalar.is_decided and scalar.heap.is_open), None)
    try:
        result = function(*examples)
    except Exception:  # the program may catch it
        concrete(arguments)
        raise
    if live is None:
        return result
    heap = live.heap
    operands = [scalar.pattern() if scalar else Plain(x) for scalar, x in zip(scalars, arguments, strict=True)]
    operands[0] = held or operands[0]
    if values.is_number(result):
        # An optimizer works out the same number again for each parameter.
        key = function, *[(x.register,) if type(x) is Known else repr(x) for x in operands]
        if held is None and key in heap.numbers:
            return heap.numbers[key].wrapped()
        heap.guard(function, tuple(operands), Object(type(result), register := heap.register(result)), live.name)
        made = heap.numbers[key] = RuntimeScalar(live.tracer, heap, register, result, live.name)
        if function in _LINEAR and all(type(x) is int for x in examples):
            made.terms = _terms(function, *[scalar or x for scalar, x in zip(scalars, examples, strict=True)])
        return made.wrapped()
    if type(result) is tuple and all(map(values.is_number, result)):
        registers = [heap.register(x) for x in result]
        parts = tuple([Object(type(x), register) for x, register in zip(result, registers, strict=True)])
        heap.guard(function, tuple(operands), Container(tuple, parts), live.name)
        return tuple([heap.inputs.scalar(at, x, live.name) for x, at in zip(result, registers, strict=True)])
    if values.is_value(result) or values.is_value_tuple(result):
        expected = Same(result) if type(result) is bool else Plain(result)
        names = [x.name if x else reprlib.repr(example) for x, example in zip(scalars, examples, strict=True)]
        heap.guard(function, tuple(operands), expected, f"{function.__name__}({', '.join(names)})")
        return result
    return function(*concrete(arguments))


def _terms(function: Any, left: Any, right: Any) -> tuple[Any, Any, Any, int] | None:
    """None unless it is linear in its scalars, or divides one by a constant, and so cannot overflow."""
    scales = [abs(x) if type(x) is int else x.terms[3] if x.terms else 1 for x in (left, right)]
    if function in (operator.add, operator.sub):
        scale = sum(scales)
    elif function is operator.mul:
        scale = scales[0] * scales[1] if int in (type(left), type(right)) else 0
    else:
        scale = max(scales) if type(right) is int and right > 0 else 0
    return (function, left, right, scale) if 0 < scale <= _LARGEST_SCALE else None


def is_computable(x: Any) -> bool:
    return values.is_value(x) or scalar_of(x) is not None


class _Number:
    """Does in Python, where it can, the operations that `torch.SymInt` and `SymFloat` would pass to their node."""

    node: Any

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return numpy.array(self.node.fixed(), dtype=dtype)

    def __getattr__(self, name: str) -> Any:
        if name == "node" or not hasattr(self.node.example, name):
            raise AttributeError(name)
        return getattr(self.node.fixed(), name)

    def __round__(self, *digits: Any) -> Any:
        return computed(round, self, *digits)

    def __deepcopy__(self, memo: Any) -> Any:
        return self


def _on_fixed(function: Callable[..., Any]) -> Any:
    return lambda self, *rest: function(self.node.fixed(), *rest)


def _unary(function: Callable[[Any], Any]) -> Any:
    return lambda self: computed(function, self)


def _binary(function: Callable[[Any, Any], Any], name: str, reflected: bool) -> Any:
    def method(self: Any, other: Any) -> Any:
        if is_computable(other):
            return computed(function, *((other, self) if reflected else (self, other)))
        if node_of(other) and (inherited := getattr(super(_Number, self), name, None)):
            return inherited(other)
        if isinstance(other, torch.Tensor):
            return NotImplemented
        return function(*((other, self.node.fixed()) if reflected else (self.node.fixed(), other)))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(_Number, f"__{_name}__", _binary(getattr(operator, f"__{_name}__"), f"__{_name}__", reflected=False))
    setattr(_Number, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), f"__r{_name}__", reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Number, f"__{_name}__", _binary(getattr(operator, _name), f"__{_name}__", reflected=False))
for _name in ("neg", "pos", "abs", "invert"):
    setattr(_Number, f"__{_name}__", _unary(getattr(operator, _name)))
for _function in (float, int, hash, repr, str, format):
    setattr(_Number, f"__{_function.__name__}__", _on_fixed(_function))
_Number.__bool__ = _unary(operator.truth)  # type: ignore[attr-defined]


class _Int(_Number, torch.SymInt):  # type: ignore[misc]
    def __index__(self) -> int:
        return int(self)


class _Float(_Number, Float):  # type: ignore[misc]
    pass
