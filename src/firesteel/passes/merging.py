"""Joining kernels that run over the same loops and touch the same memory.

Fusion stores a value that several kernels need. Where those kernels can be one, with several stores,
the value stays in a register after all.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd
from typing import Any

from firesteel.ir import scalar
from firesteel.ir.graph import Call, Value
from firesteel.ir.index import Index, high, low, terms, var
from firesteel.ir.kernel import Store
from firesteel.ir.node import Node, walk
from firesteel.ir.scalar import ANCHORS, BINDERS, Scalar
from firesteel.passes.fusion import LARGEST_GROUP
from firesteel.passes.lowering import Argument, Lowered

LOOK_BACK = 4  # kernels that a later one may move ahead of
MOST_STORES = 12

Accesses = dict[Value | None, set[Index]]  # positions in each owner's memory


def merge_kernels(work: Sequence[Lowered | Call], kept: set[Value]) -> list[Lowered | Call]:
    """Merge compatible kernels. `kept` holds the owners whose memory is visible outside the program."""
    merged = _merged(work, kept)
    # Kernels that shared nothing may do so now that each has grown, as an optimizer's two moments do.
    return _merged(merged, kept) if len(merged) < len(work) else merged


def _merged(work: Sequence[Lowered | Call], kept: set[Value]) -> list[Lowered | Call]:
    merged: list[_Cluster | Call] = []
    for step in work:
        new = step if isinstance(step, Call) else _Cluster(step)
        if isinstance(new, Call) or not _join(new, merged[: -LOOK_BACK - 1 : -1]):
            merged.append(new)
    needed = kept | {owner for step in merged if isinstance(step, _Cluster) for owner in step.loaded if owner}
    return [step if isinstance(step, Call) else step.finished(needed) for step in merged]


def _join(new: "_Cluster", earlier: Sequence["_Cluster | Call"]) -> bool:
    for old in earlier:
        if isinstance(old, Call) or old.first.failure or new.first.failure or old.first.loop != new.first.loop:
            return False
        if old.take(new):
            return True
        if old.stored.keys() & (new.loaded.keys() | new.stored.keys()) or old.loaded.keys() & new.stored.keys():
            return False
    return False


class _Cluster:
    def __init__(self, first: Lowered) -> None:
        self.first, kernel = first, first.kernel
        self.arguments = list(first.arguments)
        self.weights = {first.arguments[buffer] for buffer in kernel.weights}
        self.stores = {(store.buffer, store.address): store.value for store in kernel.stores}
        self.nodes = walk(kernel.expressions)
        self.size = sum(isinstance(node, Scalar) and node.op != "const" for node in self.nodes)
        self.binders = [node for node in self.nodes if node.op in BINDERS]
        self.simple = not kernel.ordered and all(store.combiner is None for store in kernel.stores)
        self.count, self.parts = 1, first.parts
        self.loaded = self.accesses(node.args for node in self.nodes if node.op == "load")
        self.stored = self.accesses(self.stores)

    def accesses(self, places: Any) -> Accesses:
        by_owner: Accesses = {}
        for buffer, address in places:
            owner, offset = self.arguments[buffer]
            by_owner.setdefault(owner, set()).add(offset + address)
        return by_owner

    def take(self, new: "_Cluster") -> bool:
        """Add the stores of `new`, if that is legal and profitable."""
        mine, theirs = self.first.kernel.axes, new.first.kernel.axes
        if not (self.simple and new.simple) or [a.extent for a in mine] != [a.extent for a in theirs]:
            return False
        anchors = [node.op for node in self.binders if node.op in ANCHORS]
        if (anchors and new.binders) or any(node.op in ANCHORS for node in new.binders):
            return False
        if self.size + new.size > LARGEST_GROUP or len(self.stores) >= MOST_STORES:
            return False
        shared = self.stored.keys() | (() if anchors else self.loaded.keys())
        if shared.isdisjoint(new.loaded.keys() | new.stored.keys()):
            return False
        names: dict[Any, Any] = dict(zip(theirs, mine, strict=True))
        names |= {old: var(f"{old}m{self.count}", old.extent) for node in new.binders for old in node.bound}
        arguments = list(dict.fromkeys([*self.arguments, *new.arguments]))
        numbers = [arguments.index(argument) for argument in new.arguments]
        stores, loads = _moved(new.first.kernel.stores, new.nodes, names, numbers, self.stores)
        before, self.arguments = self.arguments, arguments
        loaded, stored = self.accesses(loads), self.accesses(stores)
        if _clash(self.stored, loaded, False) or _clash(self.stored, stored, True) or _clash(stored, self.loaded, True):
            self.arguments = before
            return False
        self.stores |= stores
        self.weights |= new.weights
        self.parts += new.parts
        self.size, self.count = self.size + new.size, self.count + 1
        for table, more in ((self.loaded, loaded), (self.stored, stored)):
            for owner, positions in more.items():
                table.setdefault(owner, set()).update(positions)
        return True

    def finished(self, needed: set[Value]) -> Lowered:
        if self.count == 1:
            return self.first
        live = [Store(*place, value) for place, value in self.stores.items() if self.arguments[place[0]][0] in needed]
        nodes = walk([part for store in live for part in (store.value, store.address)])
        used = list(dict.fromkeys([node.args[0] for node in nodes if node.op == "load"] + [s.buffer for s in live]))
        stores, _ = _moved(live, nodes, {}, {old: new for new, old in enumerate(used)}, {})
        arguments: list[Argument] = [self.arguments[old] for old in used]
        kernel = replace(
            self.first.kernel,
            stores=tuple(Store(*place, value) for place, value in stores.items()),
            buffers=tuple(owner.dtype for owner, _ in arguments if owner),
            weights=tuple(at for at, argument in enumerate(arguments) if argument in self.weights),
        )
        return self.first._replace(kernel=kernel, arguments=arguments, parts=self.parts)


def _moved(
    stores: Sequence[Store], nodes: Sequence[Any], names: dict[Any, Any], numbers: Any, known: dict[Any, Scalar]
) -> tuple[dict[tuple[int, Index], Scalar], list[tuple[int, Index]]]:
    """The stores with variables and buffers renamed, and the loads that remain once `known` ones are filled in."""
    done, loads = dict(names), []
    for node in nodes:
        if node in done:
            continue
        args = [done[arg] if isinstance(arg, Node) else arg for arg in node.args]
        if node.op != "load":
            done[node] = node if tuple(args) == node.args else node.rebuilt(args)
        elif (place := (numbers[args[0]], args[1])) in known:
            done[node] = known[place]
        else:
            done[node] = scalar.load(place[0], node.dtype, place[1])
            loads.append(place)
    return {(numbers[s.buffer], done.get(s.address, s.address)): done[s.value] for s in stores}, loads


def _clash(stored: Accesses, others: Accesses, same_is_safe: bool) -> bool:
    return any(
        not (same_is_safe and a == b) and not _apart(a, b)
        for owner in stored.keys() & others.keys()
        for a in stored[owner]
        for b in others[owner]
    )


def _apart(a: Index, b: Index) -> bool:
    """Whether two addresses are never equal, even at different points."""
    (first, start), (second, other_start) = terms(a), terms(b)
    step = gcd(*first.values(), *second.values())
    return high(a) < low(b) or high(b) < low(a) or (step > 1 and (start - other_start) % step != 0)
