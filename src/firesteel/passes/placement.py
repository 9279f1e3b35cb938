"""Which values share memory: a write with its base, and the pieces of a concatenation with the whole."""

from typing import NamedTuple

from firesteel.ir.graph import Concat, Graph, Map, Value, overwritten_by, results_of
from firesteel.ir.index import Index, Shape


class Place(NamedTuple):
    """A value lies `offset` elements into the memory of `owner`."""

    owner: Value
    offset: Index
    strides: Shape


def place_values(graph: Graph, strides: dict[Value, Shape], visible: set[Value]) -> dict[Value, Place]:
    overwritten = {old for node in graph.nodes for old, _ in overwritten_by(node)}
    computed = {node.result for node in graph.nodes if isinstance(node, (Map, Concat))}
    movable = computed - overwritten - visible
    places: dict[Value, Place] = {}
    # Backwards, since a growing list of features is joined again and again, and the last join holds them all.
    for node in reversed(graph.nodes):
        if not isinstance(node, Concat) or node.result in overwritten:
            continue
        whole = node.result
        if whole not in places:
            joined = whole in movable and _adjacent(node, places)
            places[whole] = places[node.pieces[0]] if joined else Place(whole, 0, strides[whole])
        for piece, place in zip(node.pieces, piece_places(node, places[whole]), strict=True):
            if piece in movable and piece not in places and _same_innermost(piece, strides[piece], place.strides):
                places[piece] = place
    for node in graph.nodes:
        for old, new in overwritten_by(node):
            places[new] = places[old]
        for value in results_of(node):
            if value not in places:
                places[value] = Place(value, 0, strides[value])
    return places


def piece_places(node: Concat, whole: Place) -> list[Place]:
    places, offset = [], whole.offset
    for piece in node.pieces:
        places.append(Place(whole.owner, offset, whole.strides))
        offset = offset + piece.shape[node.axis] * whole.strides[node.axis]
    return places


def _adjacent(node: Concat, places: dict[Value, Place]) -> bool:
    first = places.get(node.pieces[0])
    return first is not None and piece_places(node, first) == [places.get(piece) for piece in node.pieces]


def _same_innermost(piece: Value, own: Shape, offered: Shape) -> bool:
    return all(b == 1 for size, a, b in zip(piece.shape, own, offered, strict=True) if a == 1 and size != 1)
