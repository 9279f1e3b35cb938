"""Running a chain of kernels band by band, so that what lies between them stays in cache.

A band is a few samples, tokens or image rows: a run of the outermost axis of the chain's last result. The chain
becomes a loop over the bands, in which each earlier kernel computes just the rows that the later ones read. Where
windows overlap, some rows are computed twice.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from firesteel.ir.cost import Hints, ceil, guess, points, volume
from firesteel.ir.dtypes import BYTES
from firesteel.ir.graph import Call, Graph, Map, Value, Write, reads_in, unused_numbers
from firesteel.ir.index import Formula, Index, axes_of, ceildiv, dense_strides, high, least, low, most, stride_along
from firesteel.ir.kernel import rebuilt
from firesteel.ir.loop import FIRST_TURN, TURN, Loop
from firesteel.ir.node import Node, free_in, substitute, walk
from firesteel.ir.scalar import ANCHORS, BINDERS, Scalar
from firesteel.ir.target import Target
from firesteel.passes.groups import Group
from firesteel.passes.layout import order_of
from firesteel.passes.placement import Place

LONGEST_CHAIN, WIDEST_WINDOW = 24, 16
FEWEST_ROWS = 300  # of a product in one band, which must pay for reading its weights again
SHARED_CACHE_BYTES = 16 << 20
# In cycles of one core: writing a byte and reading it back through the shared cache or memory, and one launch.
SHARED_CYCLES, MEMORY_CYCLES, LAUNCH_CYCLES = 0.35, 0.55, 3000


class _Member(NamedTuple):
    """A kernel of a chain. For the last one's rows `first..last`, it computes `scale * first + below` and so on."""

    group: Group
    body: Scalar  # it reads only stored values
    axis: int
    scale: int = 1
    below: int = 0
    above: int = 0
    follows: tuple[Value, int, int] | None = None  # its only reader, with the step and the offset of the first row read

    @property
    def value(self) -> Value:
        return self.group.node.result

    @property
    def extent(self) -> Index:
        return self.value.shape[self.axis]

    def keeps_step_with(self, last: "_Member") -> bool:
        return self.extent == last.extent and (self.scale, self.below, self.above) == (1, 0, 0)

    def length(self, band: int) -> int:
        return int(min(self.scale * (band - 1) + self.above - self.below + 1, high(self.extent)))


def band_chains(
    graph: Graph, groups: Sequence[Group | Call], places: dict[Value, Place], visible: set[Value], target: Target
) -> list[Group | Call]:
    """This adds the places of the bands."""
    room, hints = target.band_percent * target.l2_bytes * target.threads // 100, graph.hints
    if not room or not any(isinstance(x, Group) and _bytes(x.node.result, hints) > room for x in groups):
        return list(groups)
    banding = _Banding(graph, groups, places, visible, target, room)
    done: list[Group | Call] = []
    while len(done) < len(groups):
        end = len(groups) - len(done)
        saving, chain, band = max(banding.options(end), key=lambda option: option[0], default=(0, [], 0))
        done += banding.looped(chain, band) if saving > 0 else [groups[end - 1]]
    return done[::-1]


def _bytes(value: Value, hints: Hints) -> int:
    return volume(value.shape, hints) * BYTES.get(value.dtype, 8)


class _Banding:
    def __init__(
        self, graph: Graph, groups: Sequence[Group | Call], places: dict[Value, Place], visible: set[Value],
        target: Target, room: int,
    ) -> None:  # fmt: skip
        self.groups, self.places, self.hints, self.target, self.room = groups, places, graph.hints, target, room
        self.numbers, self.loops = unused_numbers(graph), count(-1, -1)
        self.pinned = visible | {place.owner for value, place in places.items() if place.owner is not value}
        self.readers: dict[Value, set[int]] = defaultdict(set)  # by their positions
        for at, group in enumerate(groups):
            for read in reads_in([*group.roots, *group.definitions.values()]) if isinstance(group, Group) else ():
                self.readers[read.args[0]].add(at)

    def options(self, end: int) -> Iterator[tuple[float, list[_Member], int]]:
        """The chains that end just before `end`, each from its last kernel back, with a band and the cycles saved."""
        members: dict[int, _Member] = {}
        for at in range(end - 1, max(-1, end - 1 - LONGEST_CHAIN), -1):
            if (member := self.member(at, members)) is None:
                return
            members[at] = member
            if len(members) > 1 and _bytes(member.value, self.hints) > self.room:
                chain = list(members.values())
                yield from ((self.saving(chain, band), chain, band) for band in self.bands(chain))
            elif len(members) > 1 and (member.scale, member.below, member.above) != (1, 0, 0):
                return  # each further window would add to the rows that are computed twice

    def member(self, at: int, later: dict[int, _Member]) -> _Member | None:
        group = self.groups[at]
        if isinstance(group, Call) or not isinstance(group.node, Map) or group.loop or len(group.loops) < 2:
            return None
        value = group.node.result
        axis = axes_of(value.shape).index(group.loops[0])
        readers, is_movable = self.readers[value], value not in self.pinned and self.places[value].owner is value
        if later and not (is_movable and readers and readers <= later.keys()):
            return None
        member = _Member(group, group.resolved()[0], axis)
        if any(group.loops[0] in _needed_whole(node) for node in walk([member.body]) if node.op in ANCHORS):
            return None
        return _read_by(member, [later[at] for at in sorted(readers)], later[max(later)]) if later else member

    def bands(self, chain: list[_Member]) -> set[int]:
        """A symbolic extent goes row by row, which needs no last, overlapping band."""
        extent = chain[0].extent
        if isinstance(extent, int) and all(isinstance(member.extent, int) for member in chain):
            return {ceil(extent, turns) for turns in (2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 64, 128)} - {extent}
        return {1} if low(extent) > 1 and all(member.keeps_step_with(chain[0]) for member in chain) else set()

    def saving(self, chain: list[_Member], band: int) -> float:
        hints = self.hints
        turns = ceil(guess(chain[0].extent, hints), band)
        added, computing, moving = float(LAUNCH_CYCLES * turns * len(chain) * self.target.threads), 0.0, 0.0
        for member in chain:
            length, extent, size = member.length(band), guess(member.extent, hints), _bytes(member.value, hints)
            sums = [node for node in walk([member.body]) if node.op in BINDERS]
            work = volume(member.value.shape, hints) * (2 + sum(points(node.bound, hints) for node in sums))
            if any(node.op == "dot" for node in sums):
                if points(member.group.loops[1:-1], hints) * length < FEWEST_ROWS:
                    return 0
                if len(member.group.loops) == 3 and any(len(node.bound) == 3 for node in sums):
                    length = ceil(length, 4) * 4  # Winograd's patches
            cycles = work * 2 / self.target.vector_bytes
            computing, added = computing + cycles, added + (length * turns / extent - 1) * cycles
            if member is not chain[0]:
                moving += size * (self.cycles_a_byte(size) - self.cycles_a_byte(size * length // extent))
        return moving * moving / (moving + computing / 2) - added  # much arithmetic hides most of the traffic

    def cycles_a_byte(self, size: int) -> float:
        return 0 if size <= self.room else SHARED_CYCLES if size <= SHARED_CACHE_BYTES else MEMORY_CYCLES

    def looped(self, chain: list[_Member], band: int) -> list[Group]:
        """The chain's kernels for one band, the last one first."""
        extent, turn = chain[0].extent, TURN - FIRST_TURN
        loop = Loop(next(self.loops), ceildiv(extent, band))
        first = least(turn * band, extent - band)
        windows: dict[Value, tuple[Value, int, Index]] = {}
        for member in chain:
            value, length = member.value, member.length(band)
            # At an edge of the image the band moves inwards, as padding guards what would be read beyond it.
            start = member.scale * first + member.below
            if member.follows:
                reader, step, offset = member.follows
                start = step * windows[reader][2] + offset
            if not (start == first and member.extent == extent and length == band):
                start = most(0, least(start, member.extent - length))
            shape = (*value.shape[: member.axis], length, *value.shape[member.axis + 1 :])
            order = order_of(value.shape, self.places[value].strides, self.hints)
            strides = dense_strides(shape, [*(axis for axis in range(len(shape)) if axis not in order), *order])
            part = replace(value, number=next(self.numbers), shape=shape, strides=strides, loop=loop)
            windows[value], self.places[part] = (part, member.axis, start), Place(part, 0, strides)
        return [self.banded(member, member is chain[0], windows, loop) for member in chain]

    def banded(self, member: _Member, is_last: bool, windows: dict[Value, Any], loop: Loop) -> Group:
        part, axis, start = windows[member.value]
        old, row = member.group.loops[0], axes_of(part.shape)[axis]
        done: dict[Any, Any] = {}
        for node in walk([body := substitute(member.body, {old: start + row})]):
            args = [done.get(arg, arg) if isinstance(arg, Node) else arg for arg in node.args]
            if node.op == "read" and args[0] in windows:
                args[0], along, offset = windows[args[0]]
                args[1 + along] -= offset
            done[node] = rebuilt(node, args)
        group = copy(member.group)
        group.loops = tuple(x for x in (row, *group.loops[1:]) if isinstance(x, Formula))
        group.loop, group.definitions, group.node, group.roots = loop, {}, Map(part, done[body]), (done[body],)
        if is_last:
            coords = tuple(x + start * (at == axis) for at, x in enumerate(axes_of(part.shape)))
            group.node = Write(member.value, member.value, part.shape, coords, done[body])
            group.roots = done[body], *coords
        return group


def _read_by(member: _Member, readers: list[_Member], last: _Member) -> _Member | None:
    """With the rows that its readers need, if each reads a short window that moves steadily along its own rows."""
    windows = []
    for reader in readers:
        variable = reader.group.loops[0]
        for coord in (read.args[1 + member.axis] for read in reads_in([reader.body]) if read.args[0] is member.value):
            step = stride_along(coord, variable)
            if not isinstance(step, int) or step < 1 or (isinstance(coord, Formula) and coord.loads):
                return None
            if high(rest := coord - step * variable) - low(rest) > WIDEST_WINDOW:
                return None
            windows.append((reader, step, int(low(rest)), int(high(rest))))
    if len(scales := {step * reader.scale for reader, step, _, _ in windows}) != 1:
        return None
    below = min(step * reader.below + start for reader, step, start, _ in windows)
    above = max(step * reader.above + stop for reader, step, _, stop in windows)
    member = member._replace(scale=scales.pop(), below=below, above=above)
    if len(readers) == 1:
        return member._replace(follows=(readers[0].value, windows[0][1], min(start for _, _, start, _ in windows)))
    # Bands that move inwards at an edge might do so by different amounts.
    return member if all(reader.keeps_step_with(last) for reader in readers) else None


def _needed_whole(anchor: Scalar) -> frozenset[Formula]:
    """The axes that its algorithm runs along, packs, or shares its keys between."""
    if anchor.op in ("scan", "sort"):
        return free_in(anchor.position)
    left, right = anchor.args[:2]
    return right.free - left.free if anchor.op == "dot" else anchor.free - right.free
