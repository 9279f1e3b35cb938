"""Eager's graph of a call, cut into the few parts that the caller can tell apart."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.autograd.graph import GradientEdge

from firesteel.capture.record import INPUT
from firesteel.capture.rerun import OUTPUT, Point


def find_cuts(edges: Mapping[Point, GradientEdge]) -> dict[Point, list[Point]]:
    """Each cut, with the inputs and the earlier cuts that it reaches without crossing another.

    Every output is a cut. So is a tensor that two cuts reach, or what lies behind it would be differentiated twice.
    """
    named: dict[tuple[Any, int], Point] = {}
    for point in sorted(edges, key=lambda point: (point[0] != INPUT, point[0] != OUTPUT)):
        named.setdefault(edges[point][:2], point)
    outputs = {point: edge for point, edge in edges.items() if point[0] == OUTPUT}
    cuts = {point: [named[edge[:2]]] for point, edge in outputs.items() if named[edge[:2]] != point}
    users: defaultdict[Any, dict[int, set[Point]]] = defaultdict(dict)  # by node and result: the cuts that reach it
    for edge in outputs.values():
        users[edge.node][edge.output_nr] = set()
    for node in _users_first(users):
        owners: set[Point] = set()
        for result, reaching in users[node].items():
            candidate = named.get((node, result))
            if candidate is None or (len(reaching) < 2 and candidate[0] not in (INPUT, OUTPUT)):
                owners |= reaching
                continue
            for cut in reaching:
                cuts[cut].append(candidate)
            if candidate[0] != INPUT:
                cuts[candidate] = []
                owners.add(candidate)
        for earlier, result in node.next_functions:
            users[earlier].setdefault(result, set()).update(owners)
    return dict(reversed(cuts.items()))


def _users_first(roots: Iterable[Any]) -> Iterator[Any]:
    nodes, uses = list(roots), Counter[Any]()
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            uses[earlier] += 1
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    ready = [node for node in nodes if not uses[node]]
    while ready:
        yield (node := ready.pop())
        for earlier, _ in node.next_functions:
            uses[earlier] -= 1
            if earlier is not None and not uses[earlier]:
                ready.append(earlier)
