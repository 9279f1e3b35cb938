"""The calls of a program that run as Python: which they are, for how long, and what the user is told."""

import sys
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from firesteel.capture.origin import is_users
from firesteel.driver.report import Ledger
from firesteel.driver.specialization import Invocation
from firesteel.errors import FallbackWarning, UnsupportedError
from firesteel.ir.signature import Guard

_OPTIONS_TRIED = 8  # once calls with this many sets of options have been refused, all of their kind are


@dataclass
class Refusal:
    guards: Sequence[Guard] | None  # on the state that caused it. With None, there is no telling whether that lasts.
    stops_modules: bool  # as in `Untraceable`
    options: set[Any]
    calls: int

    def stands(self) -> bool:
        """Whether it still applies, rechecked on calls 1, 2, 4... Its cause may go, as after a first call's set-up."""
        from firesteel.runtime.watchpoints import matching_values

        self.calls += 1
        if self.calls & (self.calls - 1):
            return True
        return self.guards is not None and matching_values(self.guards) is not None


class Refusals:
    def __init__(self) -> None:
        self._by_kind: dict[Hashable, Refusal] = {}

    def find(self, call: Invocation) -> Refusal | None:
        found = self._by_kind.get(call.kind)
        return found if found and (call.options in found.options or len(found.options) >= _OPTIONS_TRIED) else None

    def add(self, call: Invocation, guards: Sequence[Guard] | None, stops_modules: bool) -> None:
        earlier = self._by_kind.get(call.kind)
        options, calls = (earlier.options, earlier.calls) if earlier else (set(), 0)
        self._by_kind[call.kind] = Refusal(guards, stops_modules, options | {call.options}, calls)

    def lift(self, call: Invocation) -> None:
        if self.find(call):
            del self._by_kind[call.kind]


def announce(name: str, reason: str, ledger: Ledger, strict: bool, postscript: str = "") -> None:
    """Say that a program runs as Python: with an error if `strict`, and otherwise with one warning for each reason."""
    ledger.idle = reason
    if strict:
        raise UnsupportedError(f"{name} cannot be compiled: {reason}.\nLeave strict=False to run it in PyTorch.")
    if reason not in ledger.warned:
        message = f"{name} runs in PyTorch: {reason}.{postscript}"
        ledger.add_fallbacks([message])
        frame: Any = sys._getframe()
        depth = 1
        while frame and not is_users(frame):
            frame, depth = frame.f_back, depth + 1
        warnings.warn(message, FallbackWarning, stacklevel=depth)
        ledger.warned.add(reason)
