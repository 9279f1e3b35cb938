"""A builder of LLVM IR text. Only LLVM's code generator runs on the result, so the builder itself
shares equal instructions and moves each one out of the loops that it does not depend on."""

import struct
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

from firesteel.ir.frozen import frozen

_BITS = {
    "i1": 1,
    "i8": 8,
    "i16": 16,
    "i32": 32,
    "i64": 64,
    "half": 16,
    "bfloat": 16,
    "float": 32,
    "double": 64,
    "ptr": 64,
}
_SUFFIXES = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}


@frozen
class Reg:
    """An SSA value or a constant. `depth` is that of the scope that defines it."""

    text: str
    element: str
    lanes: int = 1
    depth: int = 0

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.element in ("half", "float", "double")

    def __str__(self) -> str:
        return f"{type_of(self.element, self.lanes)} {self.text}"


@cache
def type_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def bytes_of(element: str) -> int:
    return max(1, _BITS[element] // 8)


@cache
def _suffix(element: str, lanes: int) -> str:
    return ("" if lanes == 1 else f"v{lanes}") + _SUFFIXES.get(element, element)


def constant(value: float, element: str = "i64", lanes: int = 1) -> Reg:
    if element in ("float", "double"):
        exact = struct.unpack("f", struct.pack("f", value))[0] if element == "float" else value
        text = "0x" + struct.pack(">d", exact).hex()
    else:
        text = "null" if element == "ptr" else str(int(value))
    return Reg(text if lanes == 1 else f"splat ({element} {text})", element, lanes)


def constants(values: Sequence[int], element: str) -> Reg:
    return Reg("<" + ", ".join(f"{element} {value}" for value in values) + ">", element, len(values))


@dataclass
class _Scope:
    label: str  # of the block that is open
    conditional: bool = False
    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, Reg] = field(default_factory=dict)


@dataclass
class OpenLoop:
    """Set `carried` to the values for the next turn. After the loop, it holds the last ones."""

    counter: Reg
    carried: list[Reg]


class Code:
    """One function. A Python int where a `Reg` is expected takes the type of the other operand."""

    def __init__(self, name: str, parameters: Sequence[str], returns: str = "void") -> None:
        self.parameters = [Reg(f"%p{at}", element) for at, element in enumerate(parameters)]
        self._head = f"define {returns} @{name}({', '.join(map(str, self.parameters))}) #0 {{"
        self._returns = returns
        self._scopes = [_Scope("entry")]
        self._allocations: list[str] = []
        self._globals: dict[str, None] = {}
        self._intrinsics: set[str] = set()
        self._constants: set[str] = set()
        self.hides_masks = False
        self._count = self._zeros = 0

    def module(self) -> str:
        """The text of a module that holds this function."""
        ending = "ret void" if self._returns == "void" else "unreachable"
        body = ["entry:", *self._allocations, *self._scopes[0].lines, ending, "}"]
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
        zeros = [f"@zeros = private constant [{self._zeros} x i8] zeroinitializer, align 64"] * bool(self._zeros)
        return "\n".join([*zeros, *self._globals, self._head, *body, attributes])

    # Placing instructions

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def statement(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def here(self, element: str, lanes: int, text: str) -> Reg:
        """An instruction that stays where it is written."""
        result = Reg(self._fresh("%v"), element, lanes, self.depth)
        self.statement(f"{result.text} = {text}")
        return result

    def outermost(self, depth: int) -> int:
        """How far out something that needs the scope at `depth` may move. It never leaves a branch."""
        at = len(self._scopes) - 1
        while at > depth and not self._scopes[at].conditional:
            at -= 1
        return at

    def recall(self, key: Hashable) -> Reg | None:
        for scope in reversed(self._scopes):
            if key in scope.known:
                return scope.known[key]
        return None

    def remember(self, key: Hashable, value: Reg, depth: int = 0) -> Reg:
        self._scopes[max(depth, value.depth)].known[key] = value
        return value

    def pure(self, element: str, lanes: int, text: str, *operands: Reg) -> Reg:
        """An instruction whose result depends on its operands alone."""
        if (result := self.recall(text)) is not None:
            return result
        depth, is_constant = 0, True
        for operand in operands:
            if operand.depth > depth:
                depth = operand.depth
            is_constant = is_constant and self._is_constant(operand)
        scope = self._scopes[depth := self.outermost(depth)]
        result = scope.known[text] = Reg(self._fresh("%v"), element, lanes, depth)
        scope.lines.append(f"{result.text} = {text}")
        if is_constant:
            self._constants.add(result.text)
        return result

    def _is_constant(self, x: Reg) -> bool:
        """Whether LLVM can work out `x` while compiling."""
        return not x.text.startswith(("%", "@")) or x.text in self._constants

    @contextmanager
    def hoisted(self, depth: int) -> Iterator[None]:
        """Write code ahead of the open loops that are deeper than `depth`."""
        keep = self.outermost(depth) + 1
        inner, self._scopes = self._scopes[keep:], self._scopes[:keep]
        yield
        self._scopes += inner

    # Control flow

    @contextmanager
    def loop(
        self, start: Reg | int, stop: Reg | int, carrying: Sequence[Reg] = (), maybe_empty: bool = True, turns: int = 16
    ) -> Iterator[OpenLoop]:
        """Count from `start` up to `stop`. `turns`, the rough trip count, tells LLVM what to keep in registers."""
        first, last = (constant(end) if isinstance(end, int) else end for end in (start, stop))
        carrying = tuple(carrying)
        head, after = self._fresh("loop"), self._fresh("after")
        self._scopes.append(body := _Scope(head))
        phis = [Reg(self._fresh("%v"), x.element, x.lanes, self.depth) for x in (first, *carrying)]
        loop = OpenLoop(phis[0], phis[1:])
        yield loop
        following = self.here("i64", 1, f"add nsw {loop.counter}, 1")
        again = self.compare("slt", following, last)
        self._scopes.pop()
        entered = self.compare("slt", first, last) if maybe_empty else None
        outer = self._scopes[-1]
        self.statement(f"br {entered}, label %{head}, label %{after}" if entered else f"br label %{head}")
        self.statement(f"{head}:")
        joins = [
            f"phi {old.type} [{old.text}, %{outer.label}], [{new.text}, %{body.label}]"
            for old, new in zip((first, *carrying), (following, *loop.carried), strict=True)
        ]
        outer.lines += [f"{phi.text} = {join}" for phi, join in zip(phis, joins, strict=True)]
        odds = f'!{{!"branch_weights", i32 {max(1, turns - 1)}, i32 1}}'
        outer.lines += [*body.lines, f"br {again}, label %{head}, label %{after}, !prof {odds}", f"{after}:"]
        outer.label = after
        loop.carried = [
            self.here(x.element, x.lanes, join) if entered else Reg(x.text, x.element, x.lanes, self.depth)
            for x, join in zip(loop.carried, joins[1:], strict=True)
        ]

    @contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        if condition == constant(1, "i1"):
            yield
            return
        then, after = self._fresh("then"), self._fresh("after")
        self._scopes.append(body := _Scope(then, conditional=True))
        yield
        self._scopes.pop()
        outer = self._scopes[-1]
        outer.lines += [f"br {condition}, label %{then}, label %{after}", f"{then}:", *body.lines]
        outer.lines += [f"br label %{after}", f"{after}:"]
        outer.label = after

    def leave(self, value: Reg | None = None) -> None:
        """Return from the function."""
        self.statement(f"ret {value or 'void'}")
        self._scopes[-1].label = self._fresh("dead")
        self.statement(f"{self._scopes[-1].label}:")

    # Arithmetic

    def splat(self, x: Reg, lanes: int) -> Reg:
        if x.lanes == lanes:
            return x
        if not x.text.startswith(("%", "@")):
            return Reg(f"splat ({x})", x.element, lanes)
        vector = type_of(x.element, lanes)
        first = self.pure(x.element, lanes, f"insertelement {vector} poison, {x}, i64 0", x)
        text = f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.pure(x.element, lanes, text, first)

    def alike(self, *operands: Reg | float) -> list[Reg]:
        lanes, element = 1, ""
        for x in operands:
            if isinstance(x, Reg):
                lanes, element = x.lanes if x.lanes > lanes else lanes, element or x.element
        return [self.splat(x if isinstance(x, Reg) else constant(x, element), lanes) for x in operands]

    def binary(self, instruction: str, a: Reg | float, b: Reg | float) -> Reg:
        a, b = self.alike(a, b)
        return self.pure(a.element, a.lanes, f"{instruction} {a}, {b.text}", a, b)

    def negate(self, x: Reg) -> Reg:
        return self.pure(x.element, x.lanes, f"fneg {x}", x) if x.is_float else self.binary("sub", 0, x)

    def compare(self, predicate: str, a: Reg | float, b: Reg | float) -> Reg:
        a, b = self.alike(a, b)
        return self.pure("i1", a.lanes, f"{'fcmp' if a.is_float else 'icmp'} {predicate} {a}, {b.text}", a, b)

    def select(self, condition: Reg, a: Reg | float, b: Reg | float) -> Reg:
        a, b = (self.splat(x, max(x.lanes, condition.lanes)) for x in self.alike(a, b))
        return self.pure(a.element, a.lanes, f"select {condition}, {a}, {b}", condition, a, b)

    def convert(self, instruction: str, x: Reg, element: str) -> Reg:
        return self.pure(element, x.lanes, f"{instruction} {x} to {type_of(element, x.lanes)}", x)

    def _declared(self, name: str, returns: str, operands: Sequence[Reg]) -> str:
        if name not in self._intrinsics:
            self._intrinsics.add(name)
            self._globals[f"declare {returns} @llvm.{name}({', '.join(x.type for x in operands)})"] = None
        return f"call {returns} @llvm.{name}({', '.join(map(str, operands))})"

    def intrinsic(self, name: str, *operands: Reg | float) -> Reg:
        """An LLVM intrinsic whose operands and result have one type, such as `fma` or `smax`."""
        regs = self.alike(*operands)
        x = regs[0]
        text = self._declared(f"{name}.{_suffix(x.element, x.lanes)}", x.type, regs)
        return self.pure(x.element, x.lanes, text, *regs)

    def named_intrinsic(self, name: str, like: Reg, *operands: Reg) -> Reg:
        """An intrinsic by its full name, whose result has the type of `like`."""
        return self.pure(like.element, like.lanes, self._declared(name, like.type, operands), *operands)

    def effect(self, name: str, *operands: Reg) -> None:
        """An intrinsic by its full name that has no result, and stays where it is written."""
        self.statement(self._declared(name, "void", operands))

    def shuffle(self, a: Reg, b: Reg, picks: Sequence[int]) -> Reg:
        if len(picks) == 1:
            return self.lane(a, picks[0])
        return self.pure(a.element, len(picks), f"shufflevector {a}, {b}, {constants(picks, 'i32')}", a, b)

    def lane(self, x: Reg, at: int) -> Reg:
        return x if x.lanes == 1 else self.pure(x.element, 1, f"extractelement {x}, i64 {at}", x)

    def vector(self, parts: Sequence[Reg]) -> Reg:
        if len(parts) == 1:
            return parts[0]
        result = Reg("poison", parts[0].element, len(parts))
        for at, part in enumerate(parts):
            result = self.pure(part.element, len(parts), f"insertelement {result}, {part}, i64 {at}", result, part)
        return result

    def reinterpret(self, x: Reg, element: str) -> Reg:
        """The same bits, cut into elements of another width."""
        lanes = _BITS[x.element] * x.lanes // _BITS[element]
        return self.pure(element, lanes, f"bitcast {x} to {type_of(element, lanes)}", x)

    # Memory

    def allocate(self, element: str, count: Reg | int) -> Reg:
        """Room on the stack, until the function returns."""
        if isinstance(count, Reg):
            return self.here("ptr", 1, f"alloca {element}, {count}, align 64")
        result = Reg(self._fresh("%v"), "ptr")
        self._allocations.append(f"{result.text} = alloca {element}, i64 {count}, align 64")
        return result

    def zeros(self, size: int) -> Reg:
        """The address of `size` bytes that are zero."""
        self._zeros = max(self._zeros, size)
        return Reg("@zeros", "ptr")

    def offset(self, pointer: Reg, element: str, count: Reg | int) -> Reg:
        if isinstance(count, Reg):
            text = f"getelementptr {element}, {pointer}, {count}"
            return self.pure("ptr", max(pointer.lanes, count.lanes), text, pointer, count)
        text = f"getelementptr {element}, {pointer}, i64 {count:d}"
        return self.pure("ptr", pointer.lanes, text, pointer) if count else pointer

    def opaque(self, x: Reg) -> Reg:
        """The same bits, of which LLVM then knows nothing. It makes no instruction."""
        if x.is_float:
            return self.intrinsic("arithmetic.fence", x)
        return self.reinterpret(self.intrinsic("arithmetic.fence", self.reinterpret(x, "float")), x.element)

    def _mask(self, mask: Reg | None, pointer: Reg, lanes: int) -> Reg:
        """On x86, LLVM 22 rewrites an access under a constant mask, and at times reaches past the mask."""
        if mask is None or pointer.lanes > 1 or not (self.hides_masks and self._is_constant(mask)):
            return mask or constant(1, "i1", lanes)
        return self.compare("slt", self.opaque(self.convert("sext", mask, "i32")), 0)

    def load(self, pointer: Reg, element: str, lanes: int = 1, mask: Reg | None = None, fixed: bool = False) -> Reg:
        """Lanes outside `mask` read as zero. `fixed` promises that the function never writes this memory."""
        kind, operands = type_of(element, lanes), [pointer]
        if mask is None and pointer.lanes == 1:
            text = f"load {kind}, {pointer}, align {bytes_of(element)}"
        else:
            name = "masked.load" if pointer.lanes == 1 else "masked.gather"
            operands += [constant(1, "i32"), self._mask(mask, pointer, lanes), constant(0, element, lanes)]
            text = self._declared(f"{name}.{_suffix(element, lanes)}.{_suffix('ptr', pointer.lanes)}", kind, operands)
        return self.pure(element, lanes, text, *operands) if fixed else self.here(element, lanes, text)

    def store(self, pointer: Reg, value: Reg, mask: Reg | None = None) -> None:
        if mask is None and pointer.lanes == 1:
            self.statement(f"store {value}, {pointer}, align {bytes_of(value.element)}")
            return
        name = "masked.store" if pointer.lanes == 1 else "masked.scatter"
        name += f".{_suffix(value.element, value.lanes)}.{_suffix('ptr', pointer.lanes)}"
        operands = [value, pointer, constant(1, "i32"), self._mask(mask, pointer, value.lanes)]
        self.statement(self._declared(name, "void", operands))

    def fence(self) -> None:
        """Keep later loads from moving up to earlier neighbours, and out of registers. It makes no instruction."""
        self.statement('fence syncscope("singlethread") seq_cst')

    def prefetch(self, pointer: Reg, level: int = 2, write: bool = False) -> None:
        operands = [pointer, *(constant(flag, "i32") for flag in (write, 4 - level, 1))]
        self.statement(self._declared("prefetch.p0", "void", operands))

    # Calls

    def imported(self, symbol: str) -> Reg:
        """The address of a symbol of the process, which the loader writes into the image."""
        self._globals[f"@{symbol} = external global i8"] = None
        self._globals[f"@import.{symbol} = internal global ptr @{symbol}, align 8"] = None
        return self.load(Reg(f"@import.{symbol}", "ptr"), "ptr", fixed=True)

    def call(self, function: Reg, returns: str, *operands: Reg) -> Reg:
        text = f"call {returns} {function.text}({', '.join(map(str, operands))})"
        if returns == "void":
            self.statement(text)
            return constant(0)
        return self.here(returns, 1, text)
