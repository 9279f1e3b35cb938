"""Deciding, for each map, whether it is stored or computed where it is read.

The graph is walked backwards, so that every use of a value is known, in the variables of the
kernel that makes it, by the time the value is reached.
"""

from firesteel.ir.cost import enclosing, points, volume
from firesteel.ir.dtypes import F32, HALVES
from firesteel.ir.graph import (
    Call,
    Check,
    Concat,
    Graph,
    GraphNode,
    Input,
    Map,
    Value,
    Write,
    domain_of,
    expressions_of,
    overwritten_by,
)
from firesteel.ir.index import Formula, Index, Shape, axes_of
from firesteel.ir.node import free_in, substitute
from firesteel.ir.scalar import Scalar
from firesteel.passes.groups import ANCHORED, LEFT, PLAIN, SUMMED, Facts, Group, Site, read_sites
from firesteel.passes.layout import order_of
from firesteel.passes.placement import Place, piece_places
from firesteel.passes.writes import changes_nothing, colliding_axes, is_safe_read

LARGEST_GROUP = 600  # nodes; code generation grows faster than a kernel does
CHEAP = 4  # operations that are not worth a trip through memory
MOST_COPIES = 12  # of one cheap value's expression
NEGLIGIBLE = 512  # total operations that are not worth a kernel

Uses = dict[tuple[Group, Scalar], list[Site]]


def fuse(graph: Graph, places: dict[Value, Place], visible: set[Value], whole_rows: bool) -> list[Group | Call]:
    """The kernels and the calls to PyTorch, in order. `whole_rows` says that a row stays in registers, as on a GPU."""
    return _Fusion(graph, places, visible, whole_rows).run()


class _Fusion:
    def __init__(self, graph: Graph, places: dict[Value, Place], visible: set[Value], whole_rows: bool) -> None:
        self.graph, self.places, self.hints, self.whole_rows = graph, places, graph.hints, whole_rows
        self.overwritten_at = {old: at for at, node in enumerate(graph.nodes) for old, _ in overwritten_by(node)}
        self.needed = visible | set(self.overwritten_at)  # must be stored, whatever else reads them
        self.facts = {node.result: Facts([node.body]) for node in graph.nodes if isinstance(node, Map)}
        self.uses: dict[Value, Uses] = {}
        self.steps: list[Group | Call] = []
        # Values that can be the epilogue of a contraction or a reduction, where they cost nothing.
        self.epilogues: set[Value] = set()
        for value, facts in self.facts.items():
            sources = (read.args[0] for read in facts.reads if read.args[0] in self.epilogues)
            if facts.bound or any(self.size(source) == self.size(value) for source in sources):
                self.epilogues.add(value)
        # Vectors that follow cheaply from inputs, as a batch norm's scale does. A tile computes its part of one once.
        self.vectors: set[Value] = set()
        given = {node.result for node in graph.nodes if isinstance(node, Input)}
        for value, facts in self.facts.items() if whole_rows else ():
            simple = not facts.bound and facts.cost <= 3 * CHEAP and sum(size != 1 for size in value.shape) <= 1
            if simple and all(read.args[0] in given or read.args[0] in self.vectors for read in facts.reads):
                self.vectors.add(value)

    def size(self, value: Value) -> int:
        return volume(value.shape, self.hints)

    def run(self) -> list[Group | Call]:
        for position in reversed(range(len(self.graph.nodes))):
            self.visit(position, self.graph.nodes[position])
        return self.steps[::-1]

    def visit(self, position: int, node: GraphNode) -> None:
        if isinstance(node, Call):
            self.steps.append(node)
        elif isinstance(node, Concat):
            self.join(position, node)
        elif isinstance(node, Check) or (isinstance(node, Write) and not changes_nothing(node)):
            self.start(position, node)
        elif isinstance(node, Map):
            uses, facts = self.uses.pop(node.result, {}), self.facts[node.result]
            if node.result in self.needed or (uses and not self.should_inline(node, facts, uses)):
                self.start(position, node)
                return
            for (group, read), sites in uses.items():
                body = group.inline(node, facts, read)
                for site in sites:
                    self.note_uses(group, [body], site)

    def join(self, position: int, node: Concat) -> None:
        start: Index = 0
        for piece, place in zip(node.pieces, piece_places(node, self.places[node.result]), strict=True):
            if self.places[piece] == place:
                self.needed.add(piece)
            else:
                axes = axes_of(piece.shape)
                coords = tuple(at + start if axis == node.axis else at for axis, at in enumerate(axes))
                self.start(position, Write(node.result, node.result, piece.shape, coords, piece.read(axes)))
            start = start + piece.shape[node.axis]

    def start(self, position: int, node: Map | Write | Check) -> None:
        if 0 in domain_of(node):
            return
        group = Group(position, node, self.loops_of(node))
        expressions = expressions_of(node)
        group.roots = group.adopt(expressions, self.facts.get(node.result) or Facts(expressions), {})
        self.note_uses(group, group.roots, Site(PLAIN, group.loops))
        self.steps.append(group)

    def loops_of(self, node: Map | Write | Check) -> tuple[Formula, ...]:
        """The axes in the order of the memory that is written."""
        shape = domain_of(node)
        axes, strides = axes_of(shape), self.places[node.result].strides
        if isinstance(node, Check) or (isinstance(node, Write) and colliding_axes(node)):
            return tuple(axis for axis in axes if isinstance(axis, Formula))
        if isinstance(node, Write):
            moves = list(zip(node.coords, strides, strict=True))
            strides = tuple(sum(stride for coord, stride in moves if axis in free_in(coord)) for axis in axes)
        return tuple(axes[axis] for axis in order_of(shape, strides, self.hints))  # type: ignore[misc]

    def note_uses(self, group: Group, roots: Shape | list[Scalar], around: Site) -> None:
        for read, site in read_sites(roots, around):
            if read.args[0] in self.facts:
                sites = self.uses.setdefault(read.args[0], {}).setdefault((group, read), [])
                if site not in sites:
                    sites.append(site)

    def should_inline(self, node: Map, facts: Facts, uses: Uses) -> bool:
        if node.stored or not all(self.may_inline(node, facts, group, read) for group, read in uses):
            return False
        if not facts.reads and not facts.bound and facts.cost <= CHEAP:
            return True
        if node.result in self.vectors and len(uses) <= 2:
            return True
        (group, read), sites = next(iter(uses.items()))
        if facts.anchor is not None:
            return len(uses) == 1 and sites == [Site(PLAIN, group.loops)] and self.suits_anchor(node, group, read)
        roles = {site.role for sites in uses.values() for site in sites}
        work = sum(self.evaluations(*use, site) for use, sites in uses.items() for site in sites[:1])
        work = max(work, *(self.evaluations(group, read, site) for site in sites))
        once = len(uses) == 1 and work <= self.size(node.result)
        if facts.reduces:
            return once and roles <= {PLAIN, SUMMED} and not group.anchored
        if (
            self.whole_rows
            and roles == {PLAIN, SUMMED}
            and work <= 2 * self.size(node.result)
            and self.in_row(facts, uses)
        ):
            return True
        if node.result.dtype in HALVES and (group.anchored or group.reduces) and self.rounds_an_anchor(facts):
            return False  # the anchor would be stored instead, in twice the bytes
        if node.result in self.epilogues:
            return once and not roles & {LEFT, ANCHORED}
        cheap = facts.cost <= CHEAP and len(uses) <= MOST_COPIES
        if ANCHORED in roles:
            return cheap and (facts.cost == 0 or node.body.op == "cast" or self.only_masks(uses))
        if LEFT in roles:
            return cheap and (once or facts.cost == 0)
        if len(uses) > 1:
            return cheap and len(facts.reads) <= 1
        return once or cheap or work * facts.cost <= NEGLIGIBLE

    def rounds_an_anchor(self, facts: Facts) -> bool:
        sources = [self.facts.get(read.args[0]) for read in facts.reads if read.dtype == F32]
        return any(source and source.anchor is not None for source in sources)

    def in_row(self, facts: Facts, uses: Uses) -> bool:
        """Whether the value lies between two reductions of one kernel, as a softmax's exponentials do."""
        sources = [self.facts.get(read.args[0]) for read in facts.reads]
        return len({group for group, _ in uses}) == 1 and any(source and source.reduces for source in sources)

    def may_inline(self, node: Map, facts: Facts, group: Group, read: Scalar) -> bool:
        """Whether `group` has room, is in the map's loop (or both in none), and runs while its operands are intact."""
        if group.size + facts.size > LARGEST_GROUP or node.result.loop != group.node.result.loop:
            return False
        for operand in facts.reads:
            end = self.overwritten_at.get(operand.args[0])
            if end is not None and end <= group.position:
                if end < group.position or facts.bound or not isinstance(group.node, Write):
                    return False
                moved = substitute(operand, dict(zip(axes_of(node.result.shape), read.args[1:], strict=True)))
                if not is_safe_read(moved, group.node):
                    return False
        return True

    def evaluations(self, group: Group, read: Scalar, site: Site) -> int:
        if site.role in (LEFT, ANCHORED):
            return points(read.free, self.hints)
        return points(site.loops if group.anchored else enclosing(site.loops, read.free), self.hints)

    def only_masks(self, uses: Uses) -> bool:
        """Whether every use is a boolean mask on attention's score, where a few operations cost little."""
        return all(read.dtype == "bool" for _, read in uses)

    def suits_anchor(self, node: Map, group: Group, read: Scalar) -> bool:
        """Whether `group` can be the epilogue of the anchor: it takes each element once, in a simple order."""
        if group.anchored or group.reduces or isinstance(group.node, Check):
            return False
        if isinstance(group.node, Write) and colliding_axes(group.node):
            return False
        if points(group.loops, self.hints) != self.size(node.result) or read.free != frozenset(group.loops):
            return False
        coords = [(at, size) for at, size in zip(read.args[1:], node.result.shape, strict=True) if size != 1]
        if all(isinstance(at, Formula) and at.op == "var" and at.extent == size for at, size in coords):
            if len({at for at, _ in coords}) != len(coords):
                return False
            return node.body.op not in ("dot", "attention") or self.runs_along_memory(node, group, read)
        return node.body.op == "dot" and self.runs_along_memory(node, group, read)

    def runs_along_memory(self, node: Map, group: Group, read: Scalar) -> bool:
        """Whether the anchor's innermost axis is the group's too, so that the epilogue stores whole vectors."""
        order = order_of(node.result.shape, self.places[node.result].strides, self.hints)
        if not order:
            return True
        coord, innermost = read.args[1 + order[-1]], group.loops[-1]
        if isinstance(coord, Formula) and coord.op == "mod" and isinstance(innermost.extent, int):
            return (
                coord.args[0] is innermost and isinstance(coord.args[1], int) and not innermost.extent % coord.args[1]
            )
        return coord is innermost
