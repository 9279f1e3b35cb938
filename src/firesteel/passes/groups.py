"""A group: one stored result, with the values that are computed on the way to it. It becomes a kernel."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from firesteel.ir.cost import enclosing, operations
from firesteel.ir.graph import Check, Map, Write
from firesteel.ir.index import Formula, Index, axes_of, var
from firesteel.ir.kernel import rebuilt
from firesteel.ir.node import Node, rewrite, walk
from firesteel.ir.scalar import ANCHORS, BINDERS, Scalar

# Where in an expression a value is read.
PLAIN = "plain"
SUMMED = "summed"  # in a reduction
GUARDED = "guarded"  # only under a condition, or as an index
LEFT = "left"  # in the operand of a contraction that spans its rows
ANCHORED = "anchored"  # elsewhere in an anchor


class Site(NamedTuple):
    role: str
    loops: tuple[Formula, ...]  # the enclosing loops, outermost first


class Facts:
    """The properties of a map's body that fusion needs."""

    __slots__ = ("anchor", "bound", "cost", "reads", "reduces", "size")

    def __init__(self, expressions: Sequence[Any]) -> None:
        nodes = walk(expressions, lambda node: node.dtype != "index" or node.loads)
        binders = [node for node in nodes if node.op in BINDERS]
        self.size = sum(node.op != "const" and node.dtype != "index" for node in nodes)
        self.cost = sum(map(operations, nodes))
        self.reads = [node for node in nodes if node.op == "read"]
        self.bound = list(dict.fromkeys(variable for node in binders for variable in node.bound))
        self.anchor = next((node for node in reversed(binders) if node.op in ANCHORS), None)
        self.reduces = any(node.op == "reduce" for node in binders)


class Group:
    def __init__(self, position: int, node: Map | Write | Check, loops: tuple[Formula, ...]) -> None:
        self.position, self.node, self.loops = position, node, loops
        self.roots: tuple[Any, ...] = ()  # the node's expressions
        self.definitions: dict[Scalar, Scalar] = {}  # the expression of each inlined read
        self.origin = node.result.origin  # that of its most expensive part
        self.parts = [node.result]  # the values that it computes
        self.loop = node.result.loop
        self.size = 0
        self.anchored = self.reduces = False
        self._bound = 0

    def adopt(self, expressions: Sequence[Any], facts: Facts, mapping: dict[Any, Index]) -> tuple[Any, ...]:
        """Rewrite the expressions over this group's variables. Loops are renumbered, so equal layers compare equal."""
        self.size += facts.size - 1
        self.anchored |= facts.anchor is not None
        self.reduces |= facts.reduces
        done = {old: new for old, new in mapping.items() if isinstance(old, Formula) and old is not new}
        for variable in facts.bound:
            done[variable] = var(f"k{self._bound}", variable.extent)
            self._bound += 1
        if not done:
            return tuple(expressions)
        return tuple(rewrite(root, done, _may_hold_variables) for root in expressions)

    def inline(self, node: Map, facts: Facts, read: Scalar) -> Scalar:
        mapping = dict(zip(axes_of(node.result.shape), read.args[1:], strict=True))
        if facts.anchor is not None or (facts.reduces and not self.reduces):
            self.origin = node.result.origin
        self.parts.append(node.result)
        (self.definitions[read],) = self.adopt([node.body], facts, mapping)
        return self.definitions[read]

    def resolved(self, stored: Callable[[Node, list[Any]], Any] = rebuilt) -> list[Any]:
        """The roots with each inlined read spelled out, and `stored(read, its operands)` for each other read."""
        done: dict[Node, Any] = {}
        return [self._resolve(root, stored, done) for root in self.roots]

    def _resolve(self, node: Any, stored: Callable[[Node, list[Any]], Any], done: dict[Node, Any]) -> Any:
        if not isinstance(node, Node) or not node.loads:
            return node
        if node not in done:
            if node in self.definitions:
                done[node] = self._resolve(self.definitions[node], stored, done)  # type: ignore[index]
            else:
                args = [self._resolve(arg, stored, done) for arg in node.args]
                done[node] = stored(node, args) if node.op == "read" else node.rebuilt(args)
        return done[node]


def _may_hold_variables(node: Node) -> bool:
    return bool(node.free) or node.dtype != "index" or node.loads


def read_sites(roots: Sequence[Any], site: Site) -> Iterator[tuple[Scalar, Site]]:
    stack: list[tuple[Any, Site]] = [(root, site) for root in roots]
    seen = set()
    while stack:
        entry = node, site = stack.pop()
        if not isinstance(node, (Scalar, Formula)) or not node.loads or entry in seen:
            continue
        seen.add(entry)
        if node.op == "read":
            yield entry
        if isinstance(node, Scalar) and node.op in BINDERS:
            loops = enclosing(site.loops, node.free) + node.bound
            inner = site.role if site.role not in (PLAIN, SUMMED) else SUMMED if node.op == "reduce" else ANCHORED
            first = LEFT if node.op == "dot" and site.role == PLAIN else inner
            stack += [(arg, Site(inner if at else first, loops)) for at, arg in enumerate(node.args)]
        elif node.op in ("guard", "indirect") and site.role in (PLAIN, SUMMED):
            stack += [(arg, Site(GUARDED, site.loops)) for arg in node.args]
        else:
            stack += [(arg, site) for arg in node.args]
