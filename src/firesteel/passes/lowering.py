"""From a group, which reads values at coordinates, to a kernel, which loads from buffers at addresses."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from firesteel.ir import scalar
from firesteel.ir.calls import Failure
from firesteel.ir.dtypes import I64
from firesteel.ir.graph import Check, Map, Value
from firesteel.ir.index import Formula, Index, axes_of, offset_of
from firesteel.ir.kernel import Kernel, Store
from firesteel.ir.loop import Loop
from firesteel.ir.node import Node
from firesteel.ir.scalar import Scalar
from firesteel.passes.groups import Group
from firesteel.passes.placement import Place
from firesteel.passes.writes import colliding_axes

Argument = tuple[Value | None, Index]  # the owner of some memory (None: the status) and an offset in elements


class Lowered(NamedTuple):
    kernel: Kernel
    arguments: list[Argument]
    failure: Failure | None
    origin: str
    parts: tuple[Value, ...] = ()  # the values that it computes, stored or not
    loop: Loop | None = None


def lower(group: Group, places: dict[Value, Place], weights: set[Value]) -> Lowered:
    numbers: dict[Argument, int] = {}

    def locate(value: Value, coords: Sequence[Index]) -> tuple[int, Index]:
        owner, offset, strides = places[value]
        return numbers.setdefault((owner, offset), len(numbers)), offset_of(coords, strides)

    def load(read: Node, args: list[Any]) -> Scalar:
        buffer, address = locate(args[0], args[1:])
        return scalar.load(buffer, read.dtype, address)

    node, roots = group.node, group.resolved(load)
    ordered: tuple[Formula, ...] = ()
    if isinstance(node, Check):
        status = numbers.setdefault((None, 0), len(numbers))
        first = ~roots[0] & scalar.load(status, I64, 0).eq(0)
        stores = [Store(status, 1, roots[1], when=first), Store(status, 0, scalar.const(1, I64), when=first)]
        ordered = group.loops
    elif isinstance(node, Map):
        stores = [Store(*locate(node.result, axes_of(node.result.shape)), roots[0])]
    else:
        stores = [Store(*locate(node.result, roots[1:]), roots[0], node.combiner)]
        ordered = colliding_axes(node)
    buffers = tuple(I64 if owner is None else owner.dtype for owner, _ in numbers)
    constant = tuple(number for (owner, _), number in numbers.items() if owner in weights)
    kernel = Kernel(group.loops, tuple(stores), buffers, (), ordered, constant)
    failure = node.failure if isinstance(node, Check) else None
    return Lowered(kernel, list(numbers), failure, group.origin, tuple(group.parts), group.loop)
