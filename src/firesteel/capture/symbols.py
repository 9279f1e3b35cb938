"""What a `torch.SymInt`, `SymFloat` or `SymBool` holds while tracing: a size, or a number read from a tensor.

PyTorch calls the methods of `SymNode` by name, from Python and from C++.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from firesteel.capture.handles import Handle, Held
from firesteel.capture.operators import describe
from firesteel.capture.recorder import Recorder
from firesteel.capture.result import Untraceable
from firesteel.ir import index, scalar
from firesteel.ir.index import Formula
from firesteel.ir.scalar import Scalar
from firesteel.ops import builder
from firesteel.pytorch.torch_private import SymbolNode, no_torch_dispatch, no_torch_function

aten = torch.ops.aten
DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NUMBERS = (bool, int, float)


@functools.lru_cache(index.REMEMBERED, typed=True)
def _on_sizes(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """PyTorch works out the extent of each new tensor, mostly from sizes that it has met before."""
    return function(a, b)


class SymNode(SymbolNode):
    """`value` is a Python number, a `Formula`, a condition on sizes, or the handle of a 0-dim tensor."""

    __slots__ = ("kind", "recorder", "value")

    def __init__(self, recorder: Recorder, kind: type, value: Any) -> None:
        if isinstance(value, Scalar) and value.op == "const":
            value = bool(value.value)
        self.recorder, self.kind, self.value = recorder, kind, value

    def wrapped(self) -> Any:
        """The object that the program sees."""
        if type(self.value) in _NUMBERS:
            return self.value
        return Float(self) if self.kind is float else (torch.SymInt if self.kind is int else torch.SymBool)(self)  # type: ignore[arg-type]

    def decided(self, *_: object) -> Any:
        """The example's number, to which the variant is then bound."""
        value = self.value
        if type(value) in _NUMBERS:
            return value
        self._require_current()
        if isinstance(value, Handle):
            self.value = self.recorder.decide(value)
            return self.value
        return builder.holds(value) if isinstance(value, Scalar) else builder.fixed(value)

    int_ = bool_ = guard_int = guard_float = guard_bool = decided
    expect_true = guard_size_oblivious = guard_or_false = guard_or_true = decided

    def handle(self, kind: type) -> Handle:
        """The number as a 0-dim tensor."""
        if isinstance(self.value, Handle):
            return (
                self.value if kind is self.kind else self._apply(aten._to_copy.default, self.value, dtype=DTYPES[kind])
            )
        number = self.decided() if isinstance(self.value, Scalar) else self.value
        return self._apply(aten.scalar_tensor.default, number, dtype=DTYPES[kind])

    def argument(self, may_vary: bool) -> Any:
        """The number as the recorder takes it. One from a tensor is decided unless it `may_vary`."""
        if isinstance(self.value, Handle) and may_vary:
            return Held(self.value)
        return self.value if isinstance(self.value, Formula) else self.decided()

    def _apply(self, overload: Any, *args: Any, **kwargs: Any) -> Handle:
        self._require_current()
        with no_torch_function(), no_torch_dispatch():
            return self.recorder.apply(describe(overload), args, kwargs)

    def _require_current(self) -> None:
        if builder.current.get(None) is not self.recorder.builder:
            raise Untraceable("a size or an item() was kept from an earlier trace of the program")

    def _new(self, value: Any, kind: type | None = None) -> "SymNode":
        return SymNode(self.recorder, kind or type(value), value)

    def _combine(
        self, other: "SymNode", on_sizes: Any, name: str, on_numbers: Any = None, kind: Any = None
    ) -> "SymNode":
        """An operation by its forms for sizes, for tensors and for Python numbers. `kind` is that of its result."""
        a, b = self.value, other.value
        wide = float if float in (self.kind, other.kind) else bool if self.kind is other.kind is bool else int
        if type(a) in _NUMBERS and type(b) in _NUMBERS:
            return self._new((on_numbers or on_sizes)(a, b))
        if wide is not float and not (isinstance(a, Handle) or isinstance(b, Handle)):
            return self._new(_on_sizes(on_sizes, a, b), kind or wide)
        packet = getattr(aten, name)
        overload = packet.Tensor if "Tensor" in packet.overloads() else packet.default
        return self._new(self._apply(overload, self.handle(wide), other.handle(wide)), kind or wide)

    def _require_nonzero(self) -> None:
        if self.eq(self._new(0)).decided():
            raise ZeroDivisionError("division by zero")

    def _divide(self, other: "SymNode", function: Any, name: str) -> "SymNode":
        other._require_nonzero()
        if isinstance(other.value, Formula) and not builder.holds(other.value > 0):
            other = self._new(other.decided())
        return self._combine(other, function, name)

    def _rounded(self, name: str, function: Callable[[Any], int]) -> "SymNode":
        if self.kind is not float or type(self.value) in _NUMBERS:
            return self._new(function(self.value)) if self.kind is float else self
        if not abs(self).lt(self._new(2.0**63)).decided():
            return self._new(function(self.decided()))
        return self._new(self._new(self._apply(getattr(aten, name).default, self.value), float).handle(int), int)

    def add(self, other: "SymNode") -> "SymNode":
        return self._combine(other, operator.add, "add")

    def sub(self, other: "SymNode") -> "SymNode":
        return self._combine(other, operator.sub, "sub")

    def mul(self, other: "SymNode") -> "SymNode":
        return self._combine(other, operator.mul, "mul")

    def floordiv(self, other: "SymNode") -> "SymNode":
        return self._divide(other, operator.floordiv, "floor_divide")

    def mod(self, other: "SymNode") -> "SymNode":
        return self._divide(other, operator.mod, "remainder")

    def truediv(self, other: "SymNode") -> "SymNode":
        other._require_nonzero()
        return self.sym_float()._combine(other, operator.truediv, "div")

    def pow(self, other: "SymNode") -> "SymNode":
        if self.kind is other.kind is int and isinstance(self.value, Formula) and other.decided() >= 0:
            return self._new(index.product([self.value] * other.decided()), int)
        varies = type(self.value) not in _NUMBERS or type(other.value) not in _NUMBERS
        if varies and float in (self.kind, other.kind) and self.gt(self._new(0)).decided():
            return self._new(self._apply(aten.pow.Tensor_Tensor, self.handle(float), other.handle(float)), float)
        return self._new(self.decided() ** other.decided())

    def sym_sum(self, terms: list["SymNode"]) -> "SymNode":
        return functools.reduce(SymNode.add, terms)

    def sym_min(self, other: "SymNode") -> "SymNode":
        return self._combine(other, index.least, "minimum", min)

    def sym_max(self, other: "SymNode") -> "SymNode":
        return self._combine(other, index.most, "maximum", max)

    def eq(self, other: "SymNode") -> "SymNode":
        if self.kind is bool or other.kind is bool:
            return self._new(self.decided() == other.decided())
        return self._combine(other, scalar.same_index, "eq", operator.eq, bool)

    def ne(self, other: "SymNode") -> "SymNode":
        return self.eq(other).sym_not()

    def lt(self, other: "SymNode") -> "SymNode":
        return self._combine(other, operator.lt, "lt", kind=bool)

    def le(self, other: "SymNode") -> "SymNode":
        return self._combine(other, operator.le, "le", kind=bool)

    def gt(self, other: "SymNode") -> "SymNode":
        return self._combine(other, operator.gt, "gt", kind=bool)

    def ge(self, other: "SymNode") -> "SymNode":
        return self._combine(other, operator.ge, "ge", kind=bool)

    def sym_and(self, other: "SymNode") -> "SymNode":
        return self._combine(other, operator.and_, "logical_and")

    def sym_or(self, other: "SymNode") -> "SymNode":
        return self._combine(other, operator.or_, "logical_or")

    def sym_not(self) -> "SymNode":
        if isinstance(self.value, Handle):
            return self._new(self._apply(aten.logical_not.default, self.value), bool)
        return self._new(~self.value if isinstance(self.value, Scalar) else not self.value, bool)

    def sym_ite(self, then: "SymNode", otherwise: "SymNode") -> "SymNode":
        return then if self.decided() else otherwise

    def neg(self) -> "SymNode":
        return self.mul(self._new(-1))

    def __abs__(self) -> "SymNode":
        if isinstance(self.value, Handle):
            return self._new(self._apply(aten.abs.default, self.value), self.kind)
        return self.sym_max(self.neg())

    def sym_float(self) -> "SymNode":
        return self._new(float(self.value) if type(self.value) in _NUMBERS else self.handle(float), float)

    def floor(self) -> "SymNode":
        return self._rounded("floor", math.floor)

    def ceil(self) -> "SymNode":
        return self._rounded("ceil", math.ceil)

    def trunc(self) -> "SymNode":
        return self._rounded("trunc", math.trunc)

    def round(self, digits: int | None = None) -> "SymNode":
        return self._rounded("round", round) if digits is None else self._new(round(self.decided(), digits))

    def clone(self) -> "SymNode":
        return self

    def wrap_int(self, value: float) -> "SymNode":
        return self._new(value)

    int_floordiv, int_truediv, float_truediv, float_pow, pow_by_natural = floordiv, truediv, truediv, pow, pow
    wrap_float = wrap_bool = wrap_int
    abs, pos = __abs__, clone

    def __getattr__(self, name: str) -> Callable[..., "SymNode"]:
        """The rarer operations are done on the example's numbers."""
        if name not in _RARE:
            raise AttributeError(name)
        return lambda *others: self._new(_RARE[name](self.decided(), *[other.decided() for other in others]))

    def is_int(self) -> bool:
        return self.kind is int

    def is_float(self) -> bool:
        return self.kind is float

    def is_bool(self) -> bool:
        return self.kind is bool

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def is_constant(self) -> bool:
        return type(self.value) in (int, bool)

    def is_symbolic(self) -> bool:
        return not self.is_constant()

    def maybe_as_int(self) -> int | None:
        return self.value if type(self.value) is int else None

    def statically_known_true(self, *_: object) -> bool:
        return self.value is True

    def __repr__(self) -> str:
        return repr(self.decided())

    def str(self) -> Any:
        return repr(self)


def node_of(x: Any) -> SymNode | None:
    node: Any = x.node if issubclass(type(x), SYMBOLIC_TYPES) else None
    return node if isinstance(node, SymNode) else None


def through_math(function: Callable[..., Any], x: Any, *others: Any) -> Any:
    """A function of `math`. Where a kernel has it too, its argument may go on varying."""
    node, name = node_of(x), function.__name__
    if node is not None and not others and name in FLOAT_TESTS and isinstance(node.value, Handle):
        is_nan, is_infinite = node.ne(node), abs(node.sym_float()).eq(node._new(math.inf))
        tests = {"isnan": is_nan, "isinf": is_infinite, "isfinite": is_nan.sym_or(is_infinite).sym_not()}
        return tests[name].decided()
    if node is not None and not others and name in _IN_KERNELS and type(node.value) not in _NUMBERS:
        result = node._new(node._apply(getattr(aten, name).default, node.handle(float)), float)
        if abs(result).lt(node._new(math.inf)).decided():  # otherwise Python may raise
            return result.wrapped()
    return function(x, *others)


FLOAT_TESTS = ("isnan", "isinf", "isfinite")
_IN_KERNELS = frozenset("sqrt exp expm1 log log2 log10 log1p sin cos tan atan sinh cosh tanh erf".split())
_RARE: dict[str, Any] = {
    "lshift": operator.lshift,
    "rshift": operator.rshift,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "is_integer": float.is_integer,
} | {
    f"sym_{function.__name__}": function
    for function in (math.sqrt, math.log2, math.sin, math.cos, math.tan, math.sinh, math.cosh, math.tanh)
}


class Float(torch.SymFloat):
    """PyTorch's own class imports sympy to raise to a power, and cannot be formatted."""

    node: Any

    def __format__(self, spec: str) -> str:
        return format(self.node.decided(), spec)

    def __bool__(self) -> bool:
        return self.node.ne(self.node.wrap_float(0.0)).decided()

    def __neg__(self) -> Any:
        return self.node.neg().wrapped()

    def __abs__(self) -> Any:
        return abs(self.node).wrapped()


def _arithmetic(name: str, reflected: bool) -> Callable[[Any, Any], Any]:
    def method(self: Float, other: Any) -> Any:
        if not isinstance(other, _NUMBERS + SYMBOLIC_TYPES):
            return NotImplemented
        node = other.node if isinstance(other, SYMBOLIC_TYPES) else self.node.wrap_float(float(other))
        left, right = (node, self.node) if reflected else (self.node, node)
        return getattr(left, name)(right).wrapped()

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Float, f"__{_name}__", _arithmetic(_name, reflected=False))
    setattr(Float, f"__r{_name}__", _arithmetic(_name, reflected=True))
