"""From a group, which reads values at coordinates, to a kernel, which loads from buffers at addresses."""

from typing import Any, NamedTuple

from firesteel.ir import scalar
from firesteel.ir.calls import Failure
from firesteel.ir.dtypes import I64
from firesteel.ir.graph import Check, Map, Value
from firesteel.ir.index import Formula, Index, axes_of, offset_of
from firesteel.ir.kernel import Kernel, Store
from firesteel.ir.loop import Loop
from firesteel.ir.node import Node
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
    done: dict[Node, Any] = {}

    def locate(value: Value, coords: Any) -> tuple[int, Index]:
        owner, offset, strides = places[value]
        address = offset_of([resolve(coord) for coord in coords], strides)
        return numbers.setdefault((owner, offset), len(numbers)), address

    def resolve(node: Any) -> Any:
        if not isinstance(node, Node) or not node.loads:
            return node
        if node not in done:
            if node in group.definitions:
                done[node] = resolve(group.definitions[node])  # type: ignore[index]
            elif node.op == "read":
                buffer, address = locate(node.args[0], node.args[1:])
                done[node] = scalar.load(buffer, node.dtype, address)
            else:
                done[node] = node.rebuilt([resolve(arg) for arg in node.args])
        return done[node]

    node, roots = group.node, [resolve(root) for root in group.roots]
    ordered: tuple[Formula, ...] = ()
    if isinstance(node, Check):
        status = numbers.setdefault((None, 0), len(numbers))
        first = ~roots[0] & scalar.load(status, I64, 0).eq(0)
        stores = [Store(status, 1, roots[1], when=first), Store(status, 0, scalar.const(1, I64), when=first)]
        ordered = group.loops
    elif isinstance(node, Map):
        stores = [Store(*locate(node.result, axes_of(node.result.shape)), roots[0])]
    else:
        stores = [Store(*locate(node.result, group.roots[1:]), roots[0], node.combiner)]
        ordered = colliding_axes(node)
    buffers = tuple(I64 if owner is None else owner.dtype for owner, _ in numbers)
    constant = tuple(number for (owner, _), number in numbers.items() if owner in weights)
    kernel = Kernel(group.loops, tuple(stores), buffers, (), ordered, constant)
    failure = node.failure if isinstance(node, Check) else None
    return Lowered(kernel, list(numbers), failure, group.origin, tuple(group.parts), group.loop)
