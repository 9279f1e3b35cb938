"""A plan's prepared buffers, for each set of source weights that it has been called with."""

import itertools
import weakref
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from firesteel.forks import PREPARING_WEIGHTS
from firesteel.ir.calls import EagerCall
from firesteel.ir.plan import Invoke, Launch, Plan, Prepared
from firesteel.pytorch import eager, torch_private
from firesteel.runtime.preparation import Piece, prepare
from firesteel.runtime.watches import Seen, look_at


@contextmanager
def preparing() -> Iterator[None]:
    """One thread at a time, and in none of the caller's modes."""
    with PREPARING_WEIGHTS, torch.inference_mode(False), torch.no_grad(), torch_private.no_autocast():  # noqa: SIM117
        with torch_private.no_torch_function(), torch_private.no_torch_dispatch():
            yield


def reads_beyond(recipes: Sequence[EagerCall]) -> bool:
    """Whether they may read a weight's storage outside the weight."""
    return any(call.operator.startswith("aten.as_strided") for call in recipes)


class PreparedSet(array):  # type: ignore[type-arg]
    """The words that `Op.FIND` reads. They end with the address of each prepared buffer."""

    pieces: list[Piece]
    seen: list[Seen]
    locations: list[tuple[int, int]]
    alarms: list[Any]  # weak references, whose callbacks forget this set
    on_device: Any = None  # what a GPU's variant keeps with it

    def tensor(self, at: int) -> torch.Tensor:
        return self.pieces[at].tensor


class Weights:
    def __init__(self, plan: Plan, place: torch.device = eager.CPU) -> None:
        self.buffers = in_order_of_use(plan)
        self.positions = [position for _, position in plan.weights]
        self.sets: list[PreparedSet] = []
        self._values = [value for value, _ in plan.weights]
        self._recipes, self._place = plan.recipes, place
        self._reads_beyond = reads_beyond(plan.recipes)
        self.admits: Callable[[Sequence[torch.Tensor]], bool] | None = None  # asked before others are prepared
        self._frozen = False
        self._assumed: Collection[int] = ()

    def relax(self, frozen: bool, assumed: Collection[int]) -> None:
        """Watch no contents if `frozen`, and nothing at all of the inputs at the `assumed` positions."""
        self._frozen, self._assumed = frozen, assumed
        for made in self.sets[:]:
            self._encode(made)

    def _encode(self, made: PreparedSet) -> None:
        checked = [seen for at, seen in zip(self.positions, made.seen, strict=True) if at not in self._assumed]
        watches = [pair for seen in checked for pair in (seen.place if self._frozen else seen.place + seen.contents)]
        checks = {} if self._frozen else dict.fromkeys(check[:-1] for seen in checked for check in seen.checks)
        impls, addresses = (seen.impl for seen in checked), (piece.address for piece in made.pieces)
        made[:] = array("q", itertools.chain([len(watches), len(checks)], impls, *watches, *checks, addresses))

    def prepare(self, inputs: Sequence[torch.Tensor]) -> None:
        """Prepare from these tensors, one for each input of the signature."""
        if self.buffers:
            self.prepare_from(*(inputs[position] for position in self.positions))

    def prepare_from(self, *sources: torch.Tensor) -> PreparedSet | None:
        with preparing():
            return self._prepare(sources)

    def _prepare(self, weights: Sequence[torch.Tensor]) -> PreparedSet | None:
        storages = [x.untyped_storage() for x in weights]
        made = PreparedSet("q")
        made.seen, sources = look_at(weights, self._reads_beyond)
        made.locations, stamps = [seen.location for seen in made.seen], [seen.stamp for seen in made.seen]
        old = next((old for old in self.sets[:] if old.locations == made.locations), None)
        if old is not None and stamps == [seen.stamp for seen in old.seen]:
            made.pieces = old.pieces
        elif self.admits and not self.admits(weights):
            return None
        else:
            values, named = dict(zip(self._values, sources, strict=True)), dict(zip(self._values, stamps, strict=True))
            made.pieces = prepare(list(self.buffers.values()), self._recipes, values, named, self._place)
        self._encode(made)
        forget = partial(_forget, weakref.ref(self), id(made))
        made.alarms = [weakref.ref(storage, forget) for storage in storages]
        self.sets[:] = [*(kept for kept in self.sets[:] if kept is not old), made]
        return made

    def refresh(self) -> None:
        """Forget what has been prepared, so that the next call does it anew."""
        for stale in self.sets[:]:
            for piece in stale.pieces:
                piece.withdraw()
        self.sets.clear()


def _forget(owner: "weakref.ref[Weights]", identity: int, _: Any) -> None:
    if (weights := owner()) is not None:
        weights.sets[:] = [kept for kept in weights.sets[:] if id(kept) != identity]


def in_order_of_use(plan: Plan) -> dict[int, Prepared]:
    used: list[int] = []
    for step in plan.steps:
        if isinstance(step, Launch):
            used += [number for number, _ in step.buffers]
        elif isinstance(step, Invoke):
            used += eager.sources_of(step.call)
    return {number: buffer for number in used if isinstance(buffer := plan.buffers[number], Prepared)}
