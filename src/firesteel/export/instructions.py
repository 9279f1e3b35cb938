"""One target's plans as instructions for `run`. Its variants share a frame, so a call fills that once."""

import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from firesteel.errors import UnsupportedError
from firesteel.export import description
from firesteel.export.description import ADDRESS, AXES, FIRST_PORT_SLOT, MOST_DETAILS, NUMBER, PORT_SLOTS, SIZE, Check
from firesteel.export.features import needs_of
from firesteel.export.interface import Layout
from firesteel.export.numbers import Numbers
from firesteel.ir.bytecode import Op
from firesteel.ir.calls import Failure
from firesteel.ir.dtypes import BYTES
from firesteel.ir.index import SMALLEST_SYMBOL, Formula, Index, product
from firesteel.ir.plan import Launch, Plan
from firesteel.ir.scalar import Scalar
from firesteel.ir.signature import Guard, Pattern
from firesteel.ir.target import Target
from firesteel.runtime.launches import Launches
from firesteel.runtime.table import Table


class Planned(NamedTuple):
    """A variant for one target. Each output is a whole buffer of the plan."""

    plan: Plan
    objects: Sequence[bytes]  # of its kernels
    inputs: Sequence[Layout]
    numbers: Mapping[int, Pattern]  # of each input that stands for a Python int
    guards: Sequence[Guard]  # on those
    fixed: Mapping[Formula, int]  # the symbols that what the program holds has decided
    conditions: Sequence[Scalar]
    given: Mapping[int, int]  # for each buffer that is an input, which one
    written: frozenset[int]  # of the inputs
    stored: Mapping[int, int]  # for each buffer in the file of weights, its offset

    @property
    def outputs(self) -> list[Layout]:
        return [Layout(x.dtype, x.shape) for x in self.plan.outputs]


def slot_of(port: int) -> int:
    """The outputs are counted after the inputs."""
    return FIRST_PORT_SLOT + PORT_SLOTS * port


def build_of(
    name: str, target: Target, variants: Sequence[Planned], locate: Callable[[bytes], int]
) -> description.Build:
    """`locate` gives the offset of the kernel in an object."""
    table = _Table(len(variants[0].inputs) + len(variants[0].outputs))
    offsets = dict.fromkeys(offset for x in variants for offset in x.stored.values())
    weights = {offset: table.compute(Op.ADD, description.WEIGHTS, table.number(offset)) for offset in offsets}
    binding = table.take()
    made = [
        description.Variant(_sizing(table, x), *_launching(table, x, weights, [*map(locate, x.objects)]))
        for x in variants
    ]
    frame = table.frame.tobytes()
    return description.Build(name, needs_of(target), frame, len(frame), binding, made)


class _Table(Table):
    def __init__(self, ports: int) -> None:
        super().__init__(slot_of(ports))

    def forget_sizes(self) -> None:
        self.symbols.clear()
        self._computed.clear()

    def put(self, slot: int, size: Index) -> None:
        self.emit(Op.ADD, slot, self.size(size), self.zero)

    def put_least(self, slot: int, margins: Iterable[int]) -> None:
        self.emit(Op.ADD, slot, self._fold(Op.LEAST, [self.zero, *margins]), self.zero)

    def take(self) -> bytes:
        """The instructions so far, as one program."""
        self.emit(Op.RETURN, self.zero)
        words = self.words.tobytes()
        del self.words[:]
        return words


def _sizing(table: _Table, x: Planned) -> bytes:
    table.forget_sizes()
    table.symbols.update((symbol, table.number(size)) for symbol, size in x.fixed.items())
    numbers = Numbers(table, {slot_of(at) + NUMBER: pattern for at, pattern in x.numbers.items()}, x.guards)
    sizes = [
        (slot_of(at) + AXES + axis, size) for at, one in enumerate(x.inputs) for axis, size in enumerate(one.shape)
    ]
    sizes += numbers.sizes
    for slot, size in sizes:
        if isinstance(size, Formula) and size.op == "symbol":
            table.symbols.setdefault(size, slot)
    margins = [table.difference(slot, table.number(SMALLEST_SYMBOL)) for slot in table.symbols.values()]
    margins += [table.equality(slot, expected) for slot, size in sizes if (expected := table.size(size)) != slot]
    table.put_least(description.MARGIN, [*margins, *numbers.margins, *map(table.margin, x.conditions)])
    table.put(description.ARENA_NEEDED, x.plan.arena_bytes)
    for at, (dtype, shape) in enumerate(x.outputs, len(x.inputs)):
        table.put(slot_of(at) + SIZE, product(shape) * BYTES[dtype])
        for axis, size in enumerate(shape):
            table.put(slot_of(at) + AXES + axis, size)
    return table.take()


def _launching(
    table: _Table, x: Planned, weights: Mapping[int, int], kernels: Sequence[int]
) -> tuple[bytes, list[Check]]:
    if not any(isinstance(step, Launch) for step in x.plan.steps):
        return table.take(), []
    addresses = {buffer: weights[offset] for buffer, offset in x.stored.items()}
    addresses |= {buffer: slot_of(at) + ADDRESS for buffer, at in x.given.items()}
    addresses |= {window.source: slot_of(at) + ADDRESS for at, window in enumerate(x.plan.outputs, len(x.inputs))}
    launches = Launches(table, x.plan, range(len(x.plan.steps)), kernels, addresses)
    checks = [_check(table, status, failure) for status, failure in launches.checks]
    table.emit(*launches.words)
    return table.take(), checks


def _check(table: _Table, status: int, failure: Failure) -> Check:
    slots, message, details = [status + 1, *map(table.size, failure.sizes)], "", []
    for text, field, _, _ in string.Formatter().parse(failure.message):
        message += text.replace("%", "%%") + "%lld" * (field is not None)
        details += [] if field is None else [slots[int(field)]]
    if len(details) > MOST_DETAILS:
        raise UnsupportedError(f"the error {failure.message!r} holds more than {MOST_DETAILS} numbers")
    return Check(status, failure.exception is None, message, details + [table.zero] * (MOST_DETAILS - len(details)))
