"""A plan's prepared buffers, for each set of source weights that it has been called with."""

import itertools
import os
import threading
import weakref
from array import array
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from firesteel import eager, torch_private
from firesteel.errors import FiresteelError
from firesteel.ir.plan import Invoke, Launch, Plan, Prepared
from firesteel.runtime.layout import layout, word_at
from firesteel.runtime.packing import span_of
from firesteel.runtime.preparation import Piece, prepare

# Where a weight is sampled, as fractions of its span: the ends, and places that no round size lines up with.
_SAMPLES = (0.0, 0.381966, 0.707107, 1.0)

# An address may be used again by another storage; a serial number never is.
_serials: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
_counter = itertools.count()
_preparing = threading.RLock()
os.register_at_fork(before=_preparing.acquire, after_in_parent=_preparing.release, after_in_child=_preparing.release)


@contextmanager
def preparing() -> Iterator[None]:
    """One thread at a time, and in none of the caller's modes."""
    with _preparing, torch.inference_mode(False), torch.no_grad(), torch_private.no_autocast():  # noqa: SIM117
        with torch_private.no_torch_function(), torch_private.no_torch_dispatch():
            yield


def serial_of(storage: torch.UntypedStorage) -> int:
    return _serials.setdefault(storage, next(_counter))


class _Seen(NamedTuple):
    """A weight as it was: addresses with their words, which say where it is and what it holds."""

    impl: int
    place: list[tuple[int, int]]
    contents: list[tuple[int, int]]


class PreparedSet(array):  # type: ignore[type-arg]
    """The words that `Op.FIND` reads. They end with the address of each prepared buffer."""

    pieces: list[Piece]
    seen: list[_Seen]
    places: list[tuple[int, int]]  # of the sources: their storages and addresses
    alarms: list[Any]  # weak references, whose callbacks forget this set

    def tensor(self, at: int) -> torch.Tensor:
        return self.pieces[at].tensor


class Weights:
    def __init__(self, plan: Plan) -> None:
        self.buffers = in_order_of_use(plan)
        self.positions = [position for _, position in plan.weights]
        self.sets: list[PreparedSet] = []
        self._values = [value for value, _ in plan.weights]
        self._recipes = plan.recipes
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
        addresses = (piece.address for piece in made.pieces)
        made[:] = array("q", itertools.chain([len(watches)], (seen.impl for seen in checked), *watches, addresses))

    def prepare(self, inputs: Sequence[torch.Tensor]) -> None:
        """Prepare from these tensors, one for each input of the signature."""
        if self.buffers:
            self.prepare_from(*(inputs[position] for position in self.positions))

    def prepare_from(self, *sources: torch.Tensor) -> PreparedSet:
        with preparing():
            return self._prepare(sources)

    def _prepare(self, sources: Sequence[torch.Tensor]) -> PreparedSet:
        storages = [x.untyped_storage() for x in sources]
        serials = [serial_of(storage) for storage in storages]
        seen = [_look_at(x) for x in sources]
        sources = [x.detach() for x in sources]  # another thread may give a weight new memory meanwhile
        stamps = [
            (serial, eager.dtype_name(x.dtype), tuple(x.shape), x.stride(), *(value for _, value in place + contents))
            for x, serial, (_, place, contents) in zip(sources, serials, seen, strict=True)
        ]
        by_value = partial(zip, self._values, strict=True)
        pieces = prepare(list(self.buffers.values()), self._recipes, dict(by_value(sources)), dict(by_value(stamps)))

        made = PreparedSet("q")
        made.pieces, made.seen = pieces, seen
        self._encode(made)
        made.places = [(serial, int(x.storage_offset())) for serial, x in zip(serials, sources, strict=True)]
        forget = partial(_forget, weakref.ref(self), id(made))
        made.alarms = [weakref.ref(storage, forget) for storage in storages]
        self.sets[:] = [*(old for old in self.sets[:] if old.places != made.places), made]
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


def _look_at(x: torch.Tensor) -> _Seen:
    fields, impl = layout(), torch_private.impl_address(x)
    storage, counter = word_at(impl + fields.impl_storage), word_at(impl + fields.impl_counter)
    place = [impl + fields.impl_storage, storage + fields.storage_data, impl + fields.impl_offset]
    contents = [impl + fields.impl_counter] + [counter + fields.counter_version] * bool(counter)
    first = word_at(storage + fields.storage_data) + int(x.storage_offset()) * x.itemsize
    if span := span_of(tuple(x.shape), x.stride()):
        if (int(x.storage_offset()) + span) * x.itemsize > word_at(storage + fields.storage_bytes):
            raise FiresteelError(f"A weight of shape {list(x.shape)} has lost its memory: its storage was resized.")
        # An aligned word never reaches into another page.
        contents += dict.fromkeys((first + int(part * (span - 1)) * x.itemsize) & ~7 for part in _SAMPLES)
    return _Seen(impl, [(at, word_at(at)) for at in place], [(at, word_at(at)) for at in contents])


def in_order_of_use(plan: Plan) -> dict[int, Prepared]:
    used: list[int] = []
    for step in plan.steps:
        if isinstance(step, Launch):
            used += [number for number, _ in step.buffers]
        elif isinstance(step, Invoke):
            used += eager.sources_of(step.call)
    return {number: buffer for number in used if isinstance(buffer := plan.buffers[number], Prepared)}
