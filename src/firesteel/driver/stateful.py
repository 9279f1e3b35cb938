"""The chain of a program's variants, with wrappers around those that write Python state."""

import traceback
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch

from firesteel.driver.compilation import Compilation
from firesteel.pytorch import torch_private

_MISS = object()


class _Needs(NamedTuple):
    """State that is read before the kernels and written after them is locked, or two threads would lose an update.

    Effects come last, so an operator's error would skip those that precede it. Then the call is repeated as Python.
    """

    locks: bool
    repeats: bool
    is_random: bool
    own_lock: Compilation | None  # the variant, if the program takes a lock


def chained(variants: Sequence[Compilation], following: Any, lock: Any, owner: "weakref.ref[Any]") -> Any:
    """A function that tries the variants in turn, and then `following`. Neighbours share a wrapper if they can."""
    for needs, neighbours in groupby(reversed(variants), _needs):
        function = _miss if any(needs) else following
        for compilation in neighbours:
            compilation.variant.on_miss, function = function, compilation.variant.function
        if own := needs.own_lock:
            function = partial(_under_own_lock, function, own.source.signature.lock, own.matcher)
        if any(needs):
            settings = owner if needs.repeats else None, lock if needs.locks else nullcontext(), needs.is_random
            function = partial(_call, function, following, *settings)
        following = function
    return following


def _needs(x: Compilation) -> _Needs:
    signature = x.source.signature
    # On a GPU, eager would end in a device-side assert, which no program survives.
    repeats = signature.repeats_errors and x.device == "cpu"
    own_lock = None if signature.lock is None else x
    return _Needs(bool(signature.carried), repeats, repeats and _draws(x), own_lock)


def _draws(x: Compilation) -> bool:
    from firesteel.gradients import draws

    return draws(x.source.record)


def _random_state() -> dict[torch.Generator, torch.Tensor]:
    from firesteel.capture.rerun import random_state

    return random_state(())


def _under_own_lock(function: Any, lock: Any, matcher: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The caller may hold it already, in a call for which the program does not take it."""
    if not lock.acquire(blocking=False):
        if matcher.differences(args, kwargs):
            return _MISS
        lock.acquire()
    try:
        return function(*args, **kwargs)
    finally:
        lock.release()


def _miss(*args: Any, **kwargs: Any) -> Any:
    return _MISS


def _is_from_signal_handler(error: Any) -> bool:
    """Native code calls none of the user's functions but a signal's handler, between two kernels."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_globals is not globals()]
    return bool(frames) and not frames[0].f_globals.get("__name__", "").startswith("firesteel.")


def _call(function: Any, following: Any, owner: Any, lock: Any, is_random: bool, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return following(*args, **kwargs)
    state = _random_state() if is_random and not torch_private.in_dispatch_mode() else None
    try:
        with lock:
            result = function(*args, **kwargs)
    except Exception as error:
        if owner is None or _is_from_signal_handler(error):
            raise
    else:
        return following(*args, **kwargs) if result is _MISS else result
    for generator, words in (state or {}).items():
        generator.set_state(words)
    return owner()._run_in_pytorch(args, kwargs)


torch_private.hide_from_dynamo(_call)
