"""One callable over a program's variants: a call that none of them answers compiles another."""

import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Self

import torch

from firesteel.capture.result import Untraceable
from firesteel.compilation import Compilation
from firesteel.eager import dtype_name
from firesteel.errors import FallbackWarning, UnsupportedError
from firesteel.headroom import room_to_compile
from firesteel.history import Call, History
from firesteel.options import Options
from firesteel.pipeline import Traced, build_variant
from firesteel.report import Ledger

if TYPE_CHECKING:
    from firesteel.background import Build

VARIANT_LIMIT = 16

# One for the process: programs may share modules, and compiling changes the interpreter's settings.
_compiling = threading.RLock()
_tracer = threading.local()


def compiling() -> "threading.RLock":
    return _compiling


def _after_fork() -> None:
    global _compiling
    _compiling = threading.RLock()  # the thread that held it may not exist here


os.register_at_fork(after_in_child=_after_fork)


class Dispatcher(functools.partial[Any]):
    """A `partial`, so that a call reaches the first variant's native code with no Python frame between.

    Each variant passes on the calls that it does not match, and the last passes them to `_missed`.
    """

    def __new__(cls, *_: Any, **__: Any) -> Self:
        return super().__new__(cls, _missed)

    def __init__(self, program: Callable[..., Any], options: Options, ledger: Ledger) -> None:
        self._program = program
        self._options = options
        self._ledger = ledger
        self._history = History(options.dynamic)
        self._variants: list[Compilation] = []
        self._eager_kinds: set[Hashable] = set()
        self._warned: set[str] = set()
        self._first_callers: set[int] = set()  # threads whose call has just had a variant compiled for it
        self._building: Build | None = None  # with background=True
        self._generation = 0
        self._link()

    def _callable(self) -> Callable[..., Any]:
        return self._program

    def _name(self) -> str:
        program = self._callable()
        return getattr(program, "__qualname__", type(program).__name__)

    def _describe(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        return Call(self._callable(), args, kwargs)

    def _trace(self, call: Call) -> Traced:
        raise NotImplementedError

    def _link(self) -> None:
        """Chain the variants. The chain refers back weakly, so dropping this object frees them at once."""
        self._generation += 1
        following: Any = functools.partial(_missed, weakref.ref(self), self._generation)
        for variant, *_ in reversed(self._variants):
            variant.on_miss = following
            following = variant.function
        self.__setstate__((following, (), None, self.__dict__))  # type: ignore[attr-defined]

    def _answer(self, generation: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, thread = self._describe(args, kwargs), threading.get_ident()
        if self._options.background:
            return self._answer_without_waiting(generation, call)
        if call.kind not in self._eager_kinds:
            with _compiling:
                compiled = False
                if generation == self._generation:  # otherwise another thread has added a variant meanwhile
                    if thread in self._first_callers:
                        self._give_up(call, "compiled code cannot take its arguments")
                    else:
                        compiled = self._add_variant(call)
            if compiled:
                return self._first_call(thread, args, kwargs)
            if generation != self._generation:
                return self(*args, **kwargs)
        self._ledger.counts["eager_calls"] += 1
        return call.program(*args, **kwargs)

    def _answer_without_waiting(self, generation: int, call: Call) -> Any:
        from firesteel import background

        if (building := self._building) is not None and building.is_over:
            self._adopt(building)
        if generation != self._generation:
            return self(*call.args, **call.kwargs)
        if self._building is None and call.kind not in self._eager_kinds:
            with background.alone() as alone:
                if alone and _compiling.acquire(blocking=False):
                    try:
                        if self._building is None and generation == self._generation:
                            self._add_variant(call)
                    finally:
                        _compiling.release()
        # Compiled code records no gradients, so neither does a call that stands in for it.
        recording = torch.is_grad_enabled() and self._building is None and call.kind in self._eager_kinds
        try:
            with background.eager_call(), torch.set_grad_enabled(recording):
                self._ledger.counts["eager_calls"] += 1
                return call.program(*call.args, **call.kwargs)
        finally:
            self._start_building()  # only now, so that the first call has the interpreter to itself

    def _start_building(self) -> None:
        if (building := self._building) is not None:
            building.start()

    def _adopt(self, building: "Build") -> None:
        """Take up what a build in the background has come to."""
        with _compiling:
            if self._building is not building:
                return
            self._building = None
            try:
                added = building.result()
            except Exception as error:
                if self._options.strict:
                    raise
                self._eager_kinds.add(building.kind)
                self._fall_back(f"building it raised {type(error).__name__}: {str(error).rstrip('.')}")
                return
            if added is not None:
                if building.stale:
                    added.variant.refresh()
                self._keep(added)

    def _keep(self, added: Compilation) -> None:
        added.variant.name_range(f"firesteel: {self._name()}")
        if getattr(added.variant, "wants_referee", False):
            added.variant.referee = weakref.proxy(self)  # type: ignore[union-attr]
        self._variants = [*(compilation for compilation in self._variants if not compilation.is_outdated()), added]
        self._link()

    def _run_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What a variant's first use on a GPU is compared with."""
        from firesteel import background

        with background.eager_call() if self._options.background else nullcontext(), torch.no_grad():
            return self._callable()(*args, **kwargs)

    def _reject(self, variant: object, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with _compiling:
            self._variants = [compilation for compilation in self._variants if compilation.variant is not variant]
            self._link()
            self._give_up(self._describe(args, kwargs), reason)
            self._ledger.counts["eager_calls"] += 1

    def _first_call(self, thread: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._first_callers.add(thread)
        try:
            return self(*args, **kwargs)
        finally:
            self._first_callers.discard(thread)

    def _precompile(self, args: tuple[Any, ...]) -> None:
        if not _is_traced():
            with _compiling:
                self._add_variant(self._describe(args, {}))
            self._start_building()

    def _add_variant(self, call: Call) -> bool:
        current = [compilation for compilation in self._variants if not compilation.is_outdated()]
        if len(current) >= VARIANT_LIMIT:
            self._fall_back(f"it has reached the limit of {VARIANT_LIMIT} variants, as {self._history.blame(call)}")
            return False
        reason = self._why_another(call) if self._variants else ""  # before tracing can change the modules
        _tracer.active = True
        try:
            with room_to_compile():
                traced = self._trace(call)
                added = None if self._options.background else build_variant(traced, self._options, self._ledger)
        except Untraceable as error:
            self._give_up(call, str(error).rstrip("."))
            return False
        finally:
            _tracer.active = False
        if self._variants:
            self._ledger.recompiles.append(reason)
        self._history.record(call)
        if added is None:
            from firesteel.background import Build

            self._building = Build(functools.partial(_build_aside, traced, self._options, self._ledger), call.kind)
        else:
            self._keep(added)
        return True

    def _why_another(self, call: Call) -> str:
        changes = [compilation.changed_state() for compilation in self._variants]
        reasons = [changes[-1] if all(changes) else "", self._history.difference(call)]
        return "; ".join(filter(None, reasons)) or (
            "the arguments are of a kind already seen, so a branch on a tensor's value went another way, "
            "or containers, overlaps or a weight's form changed"
        )

    def _give_up(self, call: Call, reason: str) -> None:
        self._fall_back(reason)
        self._eager_kinds.add(call.kind)

    def _fall_back(self, reason: str) -> None:
        name = self._name()
        if self._options.strict:
            raise UnsupportedError(f"{name} cannot be compiled: {reason}.\nLeave strict=False to run it in PyTorch.")
        if reason not in self._warned:
            message = f"{name} runs in PyTorch: {reason}."
            self._ledger.add_fallbacks([message])
            warnings.warn(message, FallbackWarning, stacklevel=_depth_of_user())
            self._warned.add(reason)


def _build_aside(
    traced: Traced, options: Options, ledger: Ledger, checkpoint: Callable[..., None]
) -> Compilation | None:
    """Rules and recipes follow the default dtype. If the user changes it meanwhile, a later call starts again."""

    def check(*_: object) -> None:
        checkpoint()
        if dtype_name(torch.get_default_dtype()) != traced.modes.default_dtype:
            raise InterruptedError

    try:
        with room_to_compile(collect=True):
            check()
            return build_variant(traced, options, ledger, check)
    except InterruptedError:
        return None


def _missed(owner: "weakref.ref[Dispatcher]", generation: int, /, *args: Any, **kwargs: Any) -> Any:
    dispatcher = owner()
    assert dispatcher is not None  # the caller holds it
    if _is_traced():
        return dispatcher._callable()(*args, **kwargs)
    return dispatcher._answer(generation, args, kwargs)


def _is_traced() -> bool:
    """Whether Dynamo or our own tracer is running the caller, and so should see the original program."""
    return torch.compiler.is_dynamo_compiling() or getattr(_tracer, "active", False)


def _depth_of_user() -> int:
    """The `stacklevel` at which the caller's warning names the first frame outside firesteel and PyTorch."""
    import inspect

    frame, depth = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("firesteel", "torch"):
        frame, depth = frame.f_back, depth + 1
    return depth
