"""Which schedules of a kernel to measure next."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, zip_longest
from random import Random
from typing import TYPE_CHECKING, Any, TypeAlias

from firesteel.cpu.schedule import CpuSchedule
from firesteel.tune.space import Space

if TYPE_CHECKING:
    from firesteel.tune.cost_model import CostModel

Ratios: TypeAlias = Mapping[Any, float]  # each measured time over the default's; infinite for a failure

_FIRST_FEW = 3  # beside the default
_PARENTS = 6
_GENERATIONS, _CHILDREN = 3, 48
_RANDOM_SHARE = 1 / 8  # of the trials, so that the model also learns what it would not have picked
_ATTEMPTS = 40  # for each schedule that is wanted, before the space counts as exhausted


def listed(space: Space, ratios: Ratios, count: int, search_space: int) -> list[Any]:
    """A GPU's kernel has few schedules, and they come with the best guess first."""
    wanted = space.listed[:_FIRST_FEW] if search_space == 1 else space.listed
    return [schedule for schedule in wanted if schedule not in ratios][:count]


def random_picks(space: Space, ratios: Ratios, count: int, random: Random) -> list[CpuSchedule]:
    return list(islice(_unseen(space, ratios, (space.sample(random) for _ in range(_ATTEMPTS * count))), count))


def nearby(space: Space, ratios: Ratios, count: int, borrowed: Sequence[CpuSchedule] = ()) -> list[CpuSchedule]:
    """Hill climbing: the winners of other kernels, then small changes to one field of the best so far."""
    steps = chain.from_iterable(zip_longest(*space.neighbours(_fastest(space, ratios)[0])))
    candidates = chain(map(space.adopted, borrowed), filter(None, steps))
    return list(islice(_unseen(space, ratios, candidates), count))


def evolved(
    space: Space, ratios: Ratios, count: int, random: Random, model: "CostModel", borrowed: Sequence[CpuSchedule] = ()
) -> list[CpuSchedule]:
    """Breed from the fastest schedules for a few generations, in which the model stands in for measuring."""
    scores: dict[CpuSchedule, float] = {}
    parents = measured = _fastest(space, ratios)[:_PARENTS]
    newcomers = [*map(space.adopted, borrowed)]
    for _ in range(_GENERATIONS):
        newcomers += [_child(space, parents, random) for _ in range(_CHILDREN)]
        children = [child for child in _unseen(space, ratios, newcomers) if child not in scores]
        scores.update(zip(children, model.predict(space, children), strict=True))
        parents, newcomers = measured[:2] + sorted(scores, key=scores.__getitem__)[:_PARENTS], []
    picks = _varied(sorted(scores, key=scores.__getitem__), count - int(count * _RANDOM_SHARE))
    return picks + random_picks(space, {**ratios, **dict.fromkeys(picks, 1.0)}, count - len(picks), random)


def _child(space: Space, parents: Sequence[CpuSchedule], random: Random) -> CpuSchedule:
    kind, parent = random.random(), random.choice(parents)
    if kind < 0.15:
        return space.sample(random)
    return space.crossed(parent, random.choice(parents), random) if kind < 0.3 else space.mutated(parent, random)


def _varied(ranked: list[CpuSchedule], count: int) -> list[CpuSchedule]:
    """The best `count`, demoting a register tile's schedules once it has had its share: more teach little."""
    seen: dict[tuple[Any, ...], int] = {}

    def turn(schedule: CpuSchedule) -> int:
        tile = schedule.algorithm, schedule.lanes, *(getattr(schedule, name) for name in schedule.tile_fields)
        seen[tile] = seen.get(tile, -1) + 1
        return seen[tile] // 3

    return sorted(ranked[: 6 * count], key=turn)[:count]


def _fastest(space: Space, ratios: Ratios) -> list[CpuSchedule]:
    working = {space.default: 1.0} | {schedule: ratio for schedule, ratio in ratios.items() if ratio < float("inf")}
    return sorted(working, key=working.__getitem__)


def _unseen(space: Space, ratios: Ratios, candidates: Iterable[CpuSchedule]) -> Iterator[CpuSchedule]:
    seen = {None, space.default, space.repaired(space.default), *ratios}
    for candidate in candidates:
        if (repaired := space.repaired(candidate)) not in seen and repaired is not None:
            seen.add(repaired)
            yield repaired
