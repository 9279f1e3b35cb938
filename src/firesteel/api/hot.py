"""Small functions that run between a model's calls. Each runs as Python until it has been called often."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from firesteel.api.compiled import Compiled
from firesteel.capture.record import GUARD
from firesteel.capture.result import Untraceable
from firesteel.driver import exclusion
from firesteel.driver.host import obstacle_in_host
from firesteel.driver.options import Options
from firesteel.driver.pipeline import TracedVariant
from firesteel.driver.report import Ledger
from firesteel.driver.specialization import Invocation, obstacle_in_modes
from firesteel.errors import UnsupportedError

PATIENCE = 24  # calls in a row that run as Python. So what happens once in a loop, at either end, is never compiled.
MOST_COMPILES, MOST_IN_ALL = 6, 32  # of one function, and of all those of a model


class HotFunctions:
    """Those of one model. Its report has their compile time and a note on each, and none of their variants."""

    def __init__(self, options: Options, ledger: Ledger) -> None:
        self.options, self.ledger = Options(strict=True, target=options.target), ledger
        # In the background, no call may wait for code.
        self.compiles_left = 0 if options.background or obstacle_in_host() else MOST_IN_ALL
        self._known: dict[Hashable, HotFunction] = {}

    def of(self, function: Callable[..., Any], name: str) -> "HotFunction":
        """Each name has variants of its own."""
        if (function, name) not in self._known:
            self._known.setdefault((function, name), HotFunction(function, name, self))
        return self._known[function, name]


class HotFunction(Compiled):
    """Call `run`. The user has not asked for it to be compiled, so failing to is neither an error nor a warning."""

    def __init__(self, function: Callable[..., Any], name: str, group: HotFunctions) -> None:
        ledger = Ledger()
        ledger.seconds = group.ledger.seconds
        super().__init__(function, group.options, ledger)
        self._title, self._group = name, weakref.proxy(group)
        self._compiles_left = MOST_COMPILES
        self._calls = self._last_miss = self._streak = 0  # threads may race for these, which only moves a compile
        self._form: Hashable = None

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        self._calls += 1
        return self(*args, **kwargs)

    def _name(self) -> str:
        return self._title

    def _answer(self, generation: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._streak = self._streak + 1 if self._last_miss == self._calls - 1 else 1
        self._last_miss = self._calls
        if self._streak >= PATIENCE - 1 and min(self._compiles_left, self._group.compiles_left) > 0:
            try:
                self._consider(Invocation(self._program, args, kwargs))
            except Exception as error:
                self._compiles_left = 0
                reason = str(error.__cause__ or error).partition("\n")[0].rstrip(".")
                self._group.ledger.add_note(f"{self._title} stays in Python: {reason}.")
        with exclusion.python_call():
            return self._program(*args, **kwargs)

    def _consider(self, call: Invocation) -> None:
        """The last two calls show which sizes change, and whether one variant could serve both."""
        tensors = {leaf: x for leaf, x in enumerate(call.leaves) if isinstance(x, torch.Tensor)}
        before, self._form = self._form, (call.kind, len(call.leaves))
        if obstacle_in_modes() or not all(x.is_cpu and not x.is_nested for x in tensors.values()):
            self._streak = 0
        elif self._streak < PATIENCE:
            for leaf, x in tensors.items():
                for axis, size in enumerate(x.shape):
                    self._specializer.is_symbolic(call, leaf, axis, size)
        else:
            self._streak = 0
            with exclusion.compiling(wait=False) as locked:
                if locked and before == self._form:
                    self._compiles_left -= 1
                    self._group.compiles_left -= 1
                    self._add_variant(
                        call, [(x, x.matcher.differences(call.args, call.kwargs)) for x in self._variants]
                    )
                    self._group.ledger.add_note(f"{self._title} has been compiled too.")

    def _trace(self, call: Invocation, *rest: Any) -> TracedVariant:
        traced = super()._trace(call, *rest)
        assert traced.capture.record is not None
        if any(step.operator == GUARD for step in traced.capture.record.steps):
            raise Untraceable("it branches on a tensor's value")
        return traced

    def _give_up(self, call: Invocation, reason: str, *_: Any) -> None:
        raise UnsupportedError(reason)
