"""Wrappers for a variant that writes Python state."""

import traceback
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from firesteel.capture.rerun import random_state
from firesteel.driver.compilation import Compilation
from firesteel.gradients import draws
from firesteel.pytorch import torch_private

_MISS = object()


def wrapped(compilation: Compilation, following: Any, lock: Any, owner: "weakref.ref[Any]") -> Callable[..., Any]:
    """State that is read before the kernels and written after them is locked, or two threads would lose an update.

    Effects come last, so an operator's error would skip those that precede it. Then `owner` runs the call as Python.
    """
    compilation.variant.on_miss = _miss
    # On a GPU, eager would end in a device-side assert, which no program survives.
    repeats = compilation.source.signature.repeats_errors and compilation.device == "cpu"
    settings = (
        lock if compilation.source.signature.carried else nullcontext(),
        repeats and draws(compilation.source.record),
    )
    function = compilation.variant.function
    if (own := compilation.source.signature.lock) is not None:
        function = partial(_under_own_lock, function, own, compilation.matcher)
    return partial(_call, function, following, owner if repeats else None, *settings)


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
    state = random_state(()) if is_random and not torch_private.in_dispatch_mode() else None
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
