"""What the entry point needs beyond the kernels' builder: jumps, atomics, and words of memory."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from firesteel.cpu.code import Code, Reg, _Scope, constant

Word = Reg | int


class Flow(Code):
    """Every value is a 64-bit integer or a pointer, and each is converted to the other where needed."""

    def address(self, x: Reg) -> Reg:
        return x if x.element == "ptr" else self.convert("inttoptr", x, "ptr")

    def number(self, x: Word) -> Reg:
        if isinstance(x, int):
            return constant(x)
        return self.convert("ptrtoint", x, "i64") if x.element == "ptr" else x

    def at(self, base: Reg, words: Word) -> Reg:
        return self.offset(self.address(base), "i64", words)

    def word(self, base: Reg, at: Word = 0) -> Reg:
        return self.load(self.at(base, at), "i64")

    def set_word(self, base: Reg, at: Word, value: Word) -> None:
        self.store(self.at(base, at), self.number(value))

    def setting(self, name: str) -> Reg:
        """A number that the runtime supplies as the address of a symbol."""
        return self.number(self.imported(name))

    def field(self, base: Reg, name: str) -> Reg:
        """The address of a field, whose offset in bytes is the setting `name`."""
        return self.offset(self.address(base), "i8", self.setting(name))

    def c_call(self, name: str, *operands: Word) -> Reg:
        """Call a function of the process. Only the bits that it returns mean anything."""
        return self.call(self.imported(name), "i64", *map(self.number, operands))

    def add(self, a: Word, b: Word) -> Reg:
        return self.binary("add", self.number(a), b)

    def times(self, a: Word, b: Word) -> Reg:
        return self.binary("mul", self.number(a), b)

    def local(self, value: Word) -> "Local":
        return Local(self, value)

    @contextmanager
    def scratch(self, words: Reg) -> Iterator[Reg]:
        """Room on the stack, until the block ends."""
        mark = self.here("ptr", 1, self._declared("stacksave.p0", "ptr", []))
        yield self.here("ptr", 1, f"alloca i64, {words}, align 8")
        self.statement(self._declared("stackrestore.p0", "void", [mark]))

    def switch_stack(self, top: Reg) -> None:
        """Go on below `top` until the function returns. It must then allocate by a size that is no constant."""
        self.statement(self._declared("stackrestore.p0", "void", [self.address(top)]))

    # Jumps

    def new_label(self) -> str:
        return self._fresh("label")

    def _open(self, label: str) -> None:
        self._scopes[-1].label = label
        self.statement(f"{label}:")

    def place(self, label: str) -> None:
        self.statement(f"br label %{label}")
        self._open(label)

    def jump(self, label: str) -> None:
        self.statement(f"br label %{label}")
        self._open(self.new_label())

    def jump_if(self, condition: Reg, label: str) -> None:
        onward = self.new_label()
        self.statement(f"br {condition}, label %{label}, label %{onward}")
        self._open(onward)

    @contextmanager
    def region(self) -> Iterator[None]:
        """Code that a jump may pass over, so nothing outside may reuse its values."""
        self._scopes.append(body := _Scope(self._scopes[-1].label, conditional=True))
        yield
        self._scopes.pop()
        self._scopes[-1].lines += body.lines
        self._scopes[-1].label = body.label

    @contextmanager
    def block(self) -> Iterator[str]:
        """A region, with the label of its end."""
        end = self.new_label()
        with self.region():
            yield end
        self.place(end)

    @contextmanager
    def forever(self) -> Iterator[str]:
        """A loop, with the label that leaves it."""
        with self.block() as end:
            self.place(again := self.new_label())
            yield end
            self.jump(again)

    def interpret(self, start: Reg, cases: Mapping[int, Callable[[Reg], Word]]) -> None:
        """Run the instructions from `start` until one jumps out. A case gives the words to move on by."""
        head, unknown = self.new_label(), self.new_label()
        arrivals = [f"[{start.text}, %{self._scopes[-1].label}]"]
        with self.region():
            self.place(head)
            lines, phi = self._scopes[-1].lines, len(self._scopes[-1].lines)
            instruction = self.here("ptr", 1, "phi ptr ")
            labels = {op: self.new_label() for op in cases}
            targets = " ".join(f"i64 {op:d}, label %{label}" for op, label in labels.items())
            self.statement(f"switch {self.word(instruction)}, label %{unknown} [{targets}]")
            for op, case in cases.items():
                with self.region():
                    self._open(labels[op])
                    following = self.at(instruction, case(instruction))
                    arrivals.append(f"[{following.text}, %{self._scopes[-1].label}]")
                    self.statement(f"br label %{head}")
            lines[phi] += ", ".join(arrivals)
            self._open(unknown)
            self.statement("unreachable")
            self._open(self.new_label())

    # Threads

    def atomic_add(self, pointer: Reg, amount: Reg) -> Reg:
        """The new value."""
        return self.add(self.here("i64", 1, f"atomicrmw add {pointer}, {amount} acq_rel"), amount)

    def atomic_load(self, pointer: Reg, ordering: str = "monotonic") -> Reg:
        return self.here("i64", 1, f"load atomic i64, {pointer} {ordering}, align 8")

    def atomic_store(self, pointer: Reg, value: Word) -> None:
        self.statement(f"store atomic {self.number(value)}, {pointer} monotonic, align 8")

    def compare_and_swap(self, pointer: Reg, old: Reg, new: Reg) -> Reg:
        """Whether it has swapped. It orders no other access."""
        pair = self.here("{i64, i1}", 1, f"cmpxchg {pointer}, {old}, {new} monotonic monotonic")
        return self.here("i1", 1, f"extractvalue {pair}, 1")

    def pause(self, x86: bool) -> None:
        """Arm's `yield` takes no time, so spins could not be counted in it."""
        name, operands = ("x86.sse2.pause", []) if x86 else ("aarch64.isb", [constant(15, "i32")])
        self.statement(self._declared(name, "void", operands))

    # Arithmetic

    def bit_length(self, x: Reg) -> Reg:
        return self.binary("sub", 64, self.named_intrinsic("ctlz.i64", x, x, constant(0, "i1")))

    def saturating_product(self, a: Reg, b: Reg) -> Reg:
        return self.named_intrinsic("smul.fix.sat.i64", a, a, b, constant(0, "i32"))


class Local:
    """A variable on the stack, since branches may assign to it."""

    def __init__(self, code: Flow, value: Word) -> None:
        self._code, self.place = code, code.allocate("i64", 1)
        self.set(value)

    def get(self) -> Reg:
        return self._code.word(self.place)

    def set(self, value: Word) -> None:
        self._code.set_word(self.place, 0, value)

    def add(self, amount: Word) -> Reg:
        """The new value."""
        self.set(total := self._code.add(self.get(), amount))
        return total


def module_of(*functions: Flow) -> str:
    """One module with the functions in that order. All but the last are private to it."""
    lines = list({line: None for function in functions for line in function._globals})
    for function in functions:
        head, *body, attributes = function.module().split("\n")[len(function._globals) :]
        lines += [head if function is functions[-1] else head.replace("define", "define internal", 1), *body]
    return "\n".join([*lines, attributes])
