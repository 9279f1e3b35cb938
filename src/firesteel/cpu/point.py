"""Evaluating expressions at one point of a loop nest, across the lanes of a vector.

A vectorised variable is bound to `start + lane`. Whatever does not depend on `lane` stays a scalar.
"""

from collections.abc import Iterator, Sequence

from firesteel.cpu import memory
from firesteel.cpu.arithmetic import ELEMENTS, any_lane, call_library, operate, resize
from firesteel.cpu.code import Reg, constant, constants
from firesteel.cpu.frame import Frame, evaluate_index
from firesteel.cpu.reductions import emit_reduction
from firesteel.ir import elementary
from firesteel.ir.index import Formula, Index, ceildiv, least, most, never_negative, stride_along, var
from firesteel.ir.node import free_in, substituter, walk
from firesteel.ir.quantized import QuantizedWeight
from firesteel.ir.scalar import BINDERS, FUNCTIONS, Scalar, conjuncts, const

_NARROW = 1 << 30  # indices within this are computed in 32 bits


class Point:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.code = frame, frame.code
        self.bindings: dict[Formula, Index] = {}
        self.lane: Formula | None = None
        self.lanes = 1
        self.tail: Reg | None = None  # the lanes that lie within the loop; the first always does
        self.guard: Reg | None = None  # where memory may be touched, for all lanes at once
        self.lane_guard: Reg | None = None  # and lane by lane
        self._parent: Point | None = None
        self._depth = 0
        self._values: dict[Scalar, Reg] = {}
        self.bound = substituter({})

    def at(self, bindings: dict[Formula, Index]) -> "Point":
        child = object.__new__(type(self))
        child.__dict__ = self.__dict__.copy()  # `copy` takes five times as long
        child.bindings = self.bindings | bindings
        child._parent, child._depth, child._values = self, self.code.depth, {}
        if bindings:
            child.bound = substituter(child.bindings)
        return child

    def across(self, variable: Formula, start: Index, lanes: int, whole: bool = False) -> "Point":
        """With `variable` across the lanes, from `start`. `whole` promises that no lane need be masked."""
        if lanes == 1:
            return self.at({variable: start})
        lane = var(f"lane{len(self.bindings)}", lanes)
        child = self.at({variable: start + lane})
        assert isinstance(lane, Formula)
        child.lane, child.lanes, child.tail, child.lane_guard = lane, lanes, None, None
        if self.lane_guard is not None:
            child.guard = memory.conjoin(self.code, self.guard, any_lane(self.code, self.lane_guard))
        if not whole and not never_negative(room := variable.extent - 1 - start - lane):
            child.tail = self.code.splat(child.nonnegative(room), lanes)
        return child

    def where(self, condition: Scalar) -> "Point":
        """Where memory is touched only if `condition` holds."""
        child = self.at({})
        parts = [self.value(part) for part in conjuncts(condition)]
        parts = [part for part in parts if part != constant(1, "i1")]
        child.guard = memory.conjoin(self.code, self.guard, *(part for part in parts if part.lanes == 1))
        child.lane_guard = memory.conjoin(self.code, self.lane_guard, *(part for part in parts if part.lanes > 1))
        if (child.guard, child.lane_guard) != (self.guard, self.lane_guard):
            child._parent = None
        return child

    def knowing(self, node: Scalar, value: Reg) -> "Point":
        """Take `value` for `node`, which was computed elsewhere."""
        self._values[node] = value
        return self

    # Loops

    def nest(self, variables: Sequence[Formula], carried: list[Reg] | None = None) -> Iterator["Point"]:
        if not variables:
            yield self
            return
        for at in self.frame.steps(variables[0].extent, carried=carried):
            yield from self.at({variables[0]: at}).nest(variables[1:], carried)

    def sweep(self, variable: Formula, lanes: int, start: Index = 0, stop: Index | None = None) -> Iterator["Point"]:
        """A loop over `variable` by vectors, from the `start`th up to the `stop`th."""
        frame, count, whole = self.frame, ceildiv(variable.extent, lanes), variable.extent // lanes
        stop = count if stop is None else stop
        if count == whole or whole == 0 or (frame.has_masks and frame.is_small):
            for at in frame.steps(count, start, stop):
                yield self.across(variable, at * lanes, lanes, whole=count == whole)
            return
        for at in frame.steps(whole, start, least(stop, whole)):
            yield self.across(variable, at * lanes, lanes, whole=True)
        for at in frame.steps(count, most(start, whole), stop):
            # A tail that may not exist depends on its counter, so that its loads stay inside the loop.
            yield self.across(variable, (whole if isinstance(whole, int) else at) * lanes, lanes)

    # Indices

    def integer(self, index: Index) -> Reg:
        """A bound index, in 64 bits."""
        if self.lane in free_in(index):
            return resize(self.code, self.lane_integer(index), "i64")
        if isinstance(index, int) or not index.loads:
            return self.frame.integer(index)
        return self._indirect(index) if index.op == "indirect" else evaluate_index(self.code, index, self.integer)

    def lane_integer(self, index: Index) -> Reg:
        """A bound index that differs between lanes, in 32 bits if those are enough."""
        parts = walk([index], lambda node: isinstance(node, Formula))
        element = "i32" if all(part.low > -_NARROW and part.high < _NARROW for part in parts) else "i64"

        def operand(part: Index) -> Reg:
            if isinstance(part, int):
                return constant(part, element)
            if part is self.lane:
                return constants(range(self.lanes), element)
            if self.lane not in part.free:
                return resize(self.code, self.integer(part), element)
            if part.op == "indirect":
                return resize(self.code, self._indirect(part), element)
            return evaluate_index(self.code, part, operand)

        return self.code.splat(operand(index), self.lanes)

    def _indirect(self, index: Formula) -> Reg:
        value, extent = index.args
        return self.code.intrinsic("smax", self.code.intrinsic("smin", self.value(value), self.integer(extent - 1)), 0)

    def nonnegative(self, index: Index) -> Reg:
        code = self.code
        if never_negative(index) or never_negative(-1 - index):
            return constant(never_negative(index), "i1")
        stride = 0 if self.lane is None else stride_along(index, self.lane)
        if stride == 0:
            return code.compare("sge", self.integer(index), 0)
        if self.lane is None or not isinstance(stride, int) or abs(stride) * self.lanes >= _NARROW:
            return code.compare("sge", self.lane_integer(index), 0)
        first = self.integer(most(-_NARROW, least(index - stride * self.lane, _NARROW)))
        return code.compare(
            "sge", resize(code, first, "i32"), constants([-stride * at for at in range(self.lanes)], "i32")
        )

    # Values

    def value(self, node: Scalar) -> Reg:
        result = self._values.get(node)
        if result is None:
            result = self._values[node] = self._evaluate(node)
        return result

    def vector(self, node: Scalar) -> Reg:
        return self.code.splat(self.value(node), self.lanes)

    def store(self, buffer: int, address: Index, value: Reg) -> None:
        memory.store(self, buffer, self.bound(address), value)

    def varies(self, node: Scalar) -> bool:
        """Whether `node` may differ between lanes."""
        return any(self.lane in free_in(self.bindings.get(variable, variable)) for variable in node.free)

    def _evaluate(self, node: Scalar) -> Reg:
        op, args = node.op, node.args
        if op == "const":
            return constant(node.value, ELEMENTS[node.dtype])
        if op == "load":
            return memory.load(self, args[0], node.dtype, self.bound(args[1]))
        if op == "index":
            return self.integer(self.bound(args[0]))
        if op == "nonnegative":
            return self.nonnegative(self.bound(args[0]))
        if op == "guard":
            return self._guarded(*args)
        if op in BINDERS:
            return self._reduced(node)
        if op in FUNCTIONS:
            return self.value(elementary.expand(op, args))
        if op == "dequantized":
            return self.value(QuantizedWeight(*args).expanded())
        if op == "libm":
            rare, quick, *operands = map(self.value, args[1:])
            return call_library(self.code, args[0], rare, quick, operands)
        return operate(self.code, node, [self.value(arg) for arg in args])

    def _guarded(self, condition: Scalar, body: Scalar, otherwise: Scalar) -> Reg:
        inner = self.where(condition)
        if inner.guard == constant(0, "i1"):
            return self.value(otherwise)
        result = inner.value(body)
        loaded = (body.args[0] if body.op == "cast" else body).op == "load"
        zero = otherwise is const(0, otherwise.dtype)
        masked = inner.lane_guard is None or result.lanes > 1
        if (loaded and zero and masked) or (inner.guard is None and inner.lane_guard is None):
            return result
        return self.code.select(self.value(condition), result, self.value(otherwise))

    def _reduced(self, node: Scalar) -> Reg:
        """A reduction, placed ahead of the loops that it does not depend on."""
        home = self
        while (outer := home._parent) is not None and all(
            outer.bindings.get(variable) is self.bindings.get(variable) is not None for variable in node.free
        ):
            home = outer
        key = (node, home)
        if (result := self.code.recall(key)) is None:
            with self.code.hoisted(home._depth if home is not self else self.code.depth):
                result = self.code.remember(key, emit_reduction(home, node), self.code.depth)
        return result
