"""One callable over a program's variants: a call that none of them answers compiles another."""

import functools
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Self

import torch

from firesteel.capture.origin import UNKNOWN, is_users, line_of
from firesteel.capture.result import Untraceable
from firesteel.driver import exclusion
from firesteel.driver.compilation import Compilation
from firesteel.driver.interception import intercepting
from firesteel.driver.interpreter import compile_settings
from firesteel.driver.options import Options
from firesteel.driver.pipeline import TracedVariant, build_variant
from firesteel.driver.report import Ledger
from firesteel.driver.specialization import Invocation, Refusal, Specializer
from firesteel.errors import FallbackWarning, FiresteelError, UnsupportedError, first_line
from firesteel.ir.signature import Guard, Plain, Same
from firesteel.pytorch.eager import dtype_name

if TYPE_CHECKING:
    from firesteel.driver.background import Build
    from firesteel.runtime.matching import Difference

VARIANT_LIMIT = 16
_DIFFERENCES_SHOWN = 3
_RETRIED, _COMPILED, _COMPILED_TWICE = 1, 2, 3  # what has been done for a call that comes round again

_tracer = threading.local()


class ProgramFailed(Exception):
    """The program has raised while it was traced. Its error is the cause."""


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
        self._specializer = Specializer(options.dynamic)
        self._variants: list[Compilation] = []
        self._refusals: dict[Hashable, Refusal] = {}  # by kind of call
        self._rounds: dict[int, int] = {}  # by thread
        self._state_lock = threading.RLock()
        self._building: Build | None = None  # with background=True
        self._generation = 0
        self._link()

    def _callable(self) -> Callable[..., Any]:
        return self._program

    def _name(self) -> str:
        program = self._callable()
        return getattr(program, "__qualname__", type(program).__name__)

    def _trace(self, call: Invocation) -> TracedVariant:
        raise NotImplementedError

    def _step_down(self, call: Invocation) -> Any:
        """Run a call that cannot be compiled whole."""
        return call.program(*call.args, **call.kwargs)

    def _link(self) -> None:
        """Chain the variants. The chain refers back weakly, so dropping this object frees them at once."""
        self._generation += 1
        following: Any = functools.partial(_missed, weakref.ref(self), self._generation)
        for compilation in reversed(self._variants):
            signature = compilation.source.signature
            if signature.carried or signature.repeats_errors or signature.lock:
                from firesteel.driver import stateful

                following = stateful.wrapped(compilation, following, self._state_lock, weakref.ref(self))
            else:
                compilation.variant.on_miss, following = following, compilation.variant.function
        self.__setstate__((following, (), None, self.__dict__))  # type: ignore[attr-defined]

    # Calls that no variant has answered

    def _answer(self, generation: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, thread = Invocation(self._callable(), args, kwargs), threading.get_ident()
        done = self._rounds.pop(thread, 0)
        if (building := self._building) is not None and building.is_over:
            self._adopt(building)
        refusal, failure = self._refusals.get(call.kind), None
        if generation == self._generation and not (refusal and refusal.concerns(call) and refusal.stands()):
            try:
                with exclusion.compiling(wait=not self._options.background) as locked:
                    done = self._compile_for(call, generation, done) if locked else 0
            except ProgramFailed as error:
                failure = error.__cause__
        else:
            done = 0
        if failure is not None:
            return self._after_failure(call, failure)
        if done or generation != self._generation:
            self._rounds[thread] = done
            try:
                return self(*args, **kwargs)
            finally:
                self._rounds.pop(thread, None)
        try:
            refusal = self._refusals.get(call.kind)
            if refusal is None or refusal.stops_modules or not refusal.concerns(call):
                return self._run_in_pytorch(args, kwargs)
            with exclusion.python_call():
                self._ledger.counts["eager_calls"] += 1
                return self._step_down(call)
        finally:
            self._start_building()  # only now, so that the first call has the interpreter to itself

    def _run_in_pytorch(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        with exclusion.python_call(), intercepting(None):
            self._ledger.counts["eager_calls"] += 1
            return self._callable()(*args, **kwargs)

    def _after_failure(self, call: Invocation, failure: BaseException) -> Any:
        """Rerun eagerly, for the program's own error and the effects before it. If none is raised, tracing failed."""
        if not self._ledger.counts["variants"]:
            self._ledger.idle = f"tracing raised {first_line(failure)}"
        result = self._run_in_pytorch(call.args, call.kwargs)
        notes = " ".join(getattr(failure, "__notes__", ())).rstrip(".")
        self._give_up(call, f"tracing raised {first_line(failure)}" + f". {notes}" * bool(notes))
        return result

    def _compile_for(self, call: Invocation, generation: int, done: int) -> int:
        """Returns what has now been done for the call, or 0 if it must run as Python."""
        if generation != self._generation or self._building is not None:  # another thread has been here meanwhile
            return 0
        compared = [(x, x.matcher.differences(call.args, call.kwargs)) for x in self._variants]
        if not done and any(not differences and not x.source.branches() for x, differences in compared):
            return _RETRIED  # it may have met the stand-ins of another thread's trace
        if done == _COMPILED and any(x.guard for x in compared[-1][1]):
            # Code that is not followed, such as an import, has set up what the program reads.
            self._variants, compared = self._variants[:-1], compared[:-1]
            self._ledger.counts["variants"] -= 1
            self._link()
            return _COMPILED_TWICE if self._add_variant(call, compared) else 0
        if done >= _COMPILED:
            differences = compared[-1][1]
            reason = f"{differences[0]} right after it was traced" if differences else "no variant takes the call"
            self._give_up(call, call.with_names(reason), None)
            return 0
        return _COMPILED if self._add_variant(call, compared) and not self._options.background else 0

    def _precompile(self, args: tuple[Any, ...]) -> None:
        if not is_traced():
            try:
                with exclusion.compiling():
                    self._add_variant(Invocation(self._callable(), args, {}), [])
            except ProgramFailed as error:
                raise error.__cause__ from None  # type: ignore[misc]
            self._start_building()

    def _add_variant(self, call: Invocation, compared: list[tuple[Compilation, list["Difference"]]]) -> bool:
        self._specializer.learn(call, [x for _, differences in compared for x in differences])
        outdated = [x for x, differences in compared if any(map(_is_replaced, differences))]
        nearest, differences = min(reversed(compared), key=lambda x: sum(y.weight for y in x[1]), default=(None, []))
        is_replan = all(x for _, x in compared) and any(_is_out_of_reach(x) for _, x in compared)
        is_replan &= sum(x.is_replan for x, _ in compared) < 2 * VARIANT_LIMIT  # larger sizes may trace as fixed ones
        reason = call.with_names(_why_another(nearest, differences)) if nearest and not is_replan else ""
        if not is_replan and sum(not x.is_replan for x, _ in compared if x not in outdated) >= VARIANT_LIMIT:
            cause = f"{differences[0].name} keeps changing{_at(differences[0])}" if differences else reason
            self._give_up(
                call, f"it has reached the limit of {VARIANT_LIMIT} variants, as {call.with_names(cause)}", None
            )
            return False
        try:
            with compile_settings():
                if (traced := self._trace_alone(call)) is None:
                    return False
                # Otherwise a call that has code would wait for minutes, or run in PyTorch.
                traced = traced._replace(replans=not (self._options.search_space or self._options.background))
                added = None if self._options.background else build_variant(traced, self._options, self._ledger)
        except Untraceable as error:
            self._give_up(call, call.with_names(str(error).rstrip(".")), error.guards, error.stops_modules)
            return False
        if (refusal := self._refusals.get(call.kind)) and refusal.concerns(call):
            del self._refusals[call.kind]
        if reason:
            self._ledger.recompiles.append(reason)
        # A variant specialised on a value that the new one leaves open is superseded.
        opened = {x.place for x in traced.capture.signature.guards if type(x.expected) not in (Same, Plain)} - {None}
        outdated += [x for x, differences in compared if any(_is_bound_at(y.guard, opened) for y in differences)]
        self._variants = [x for x in self._variants if x not in outdated]
        if added is None:
            from firesteel.driver.background import Build

            self._ledger.idle = "its code is being built in the background"
            self._building = Build(
                functools.partial(_build_aside, traced, self._options, self._ledger), call.described()
            )
        else:
            added.is_replan = is_replan
            self._ledger.counts.update(variants=-is_replan, replans=+is_replan)
            self._keep(added)
        return True

    def _trace_alone(
        self, call: Invocation, trace: Callable[[Invocation], TracedVariant] | None = None
    ) -> TracedVariant | None:
        """None if calls that run as Python are under way, and this one can as well run like them."""
        background = self._options.background and trace is None
        with exclusion.alone(insist=background) as quiet, self._state_lock:
            _tracer.active = True
            try:
                return (trace or self._trace)(call) if quiet or not background else None
            except (Untraceable, FiresteelError):
                raise
            except Exception as error:
                raise ProgramFailed from error
            finally:
                _tracer.active = False

    def _keep(self, added: Compilation) -> None:
        added.variant.name_range(f"firesteel: {self._name()}")
        if getattr(added.variant, "wants_referee", False):
            added.variant.referee = weakref.proxy(self)  # type: ignore[union-attr]
        self._variants = [*self._variants, added]
        self._link()

    def _give_up(
        self, call: Invocation, reason: str, guards: Sequence[Guard] | None = (), stops_modules: bool = False
    ) -> None:
        self._fall_back(reason, stops_modules)
        self._refusals[call.kind] = Refusal(call, guards, stops_modules, self._refusals.get(call.kind))

    def _fall_back(self, reason: str, stops_modules: bool) -> None:
        name, ledger = self._name(), self._ledger
        ledger.idle = reason
        if self._options.strict:
            raise UnsupportedError(f"{name} cannot be compiled: {reason}.\nLeave strict=False to run it in PyTorch.")
        if reason not in ledger.warned:
            message = f"{name} runs in PyTorch: {reason}." + self._consolation() * (not stops_modules)
            ledger.add_fallbacks([message])
            warnings.warn(message, FallbackWarning, stacklevel=_depth_of_user())
            ledger.warned.add(reason)

    def _consolation(self) -> str:
        return ""

    # Building in the background

    def _start_building(self) -> None:
        if (building := self._building) is not None:
            building.start()

    def _adopt(self, building: "Build") -> None:
        """Take the result of a finished background build."""
        with exclusion.compiling():
            if self._building is not building:
                return
            self._building = None
            try:
                added = building.result()
            except Exception as error:
                if self._options.strict:
                    raise
                self._refusals[building.call.kind] = Refusal(building.call, (), True, None)
                self._fall_back(f"building it raised {type(error).__name__}: {str(error).rstrip('.')}", True)
                return
            if added is not None:
                if building.stale:
                    added.variant.refresh()
                self._keep(added)

    # A variant's first use on a GPU

    def _run_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with exclusion.python_call() if self._options.background else nullcontext(), intercepting(None):
            return self._callable()(*args, **kwargs)

    def _reject(self, variant: object, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with exclusion.compiling():
            self._variants = [compilation for compilation in self._variants if compilation.variant is not variant]
            self._link()
            self._give_up(Invocation(self._callable(), args, kwargs), reason, stops_modules=True)
            self._ledger.counts["eager_calls"] += 1


def _is_replaced(difference: "Difference") -> bool:
    """Whether a weight or a module was replaced. Unlike a flag, these seldom change back."""
    guard = difference.guard
    held = guard.expected.value if guard and guard.place is not None and type(guard.expected) is Same else None
    return isinstance(held, (torch.Tensor, torch.nn.Module))


def _is_bound_at(guard: Guard | None, places: set[Hashable]) -> bool:
    return guard is not None and guard.place in places and getattr(guard.expected, "value", None) is not None


def _at(difference: "Difference") -> str:
    """Where the value is read, or for an argument where it is passed."""
    line = difference.guard.line if difference.guard else line_of(sys._getframe())
    return f" ({line})" * (line != UNKNOWN)


def _is_out_of_reach(differences: list["Difference"]) -> bool:
    from firesteel.runtime.matching import OUT_OF_REACH

    return len(differences) == 1 and differences[0] is OUT_OF_REACH


def _why_another(nearest: Compilation, differences: list["Difference"]) -> str:
    if differences:
        return "; ".join(dict.fromkeys(f"{x.name} {x.text}{_at(x)}" for x in differences[:_DIFFERENCES_SHOWN]))
    return nearest.source.other_branch()


def _build_aside(
    traced: TracedVariant, options: Options, ledger: Ledger, checkpoint: Callable[..., None]
) -> Compilation | None:
    """Rules and recipes follow the default dtype. If the user changes it meanwhile, a later call starts again."""

    def check(*_: object) -> None:
        checkpoint()
        if dtype_name(torch.get_default_dtype()) != traced.modes.default_dtype:
            raise InterruptedError

    try:
        with compile_settings(collect=True):
            check()
            return build_variant(traced, options, ledger, check)
    except InterruptedError:
        return None


def _missed(owner: "weakref.ref[Dispatcher]", generation: int, /, *args: Any, **kwargs: Any) -> Any:
    dispatcher = owner()
    assert dispatcher is not None  # the caller holds it
    if is_traced():
        return inline(dispatcher._callable(), args, kwargs)
    return dispatcher._answer(generation, args, kwargs)


def is_traced() -> bool:
    """Whether Dynamo or our own tracer is running the caller, and so should see the original program."""
    return torch.compiler.is_dynamo_compiling() or getattr(_tracer, "active", False)


def inline(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Call it as a part of the program that `is_traced`."""
    if not torch.compiler.is_dynamo_compiling():
        from firesteel.capture.python.observer import active

        if observer := active.get():
            return observer.inline(function, args, kwargs)
    return function(*args, **kwargs)


def _depth_of_user() -> int:
    """The `stacklevel` at which the caller's warning names the first frame of the user's."""
    frame: Any = sys._getframe(1)
    depth = 1
    while frame and not is_users(frame):
        frame, depth = frame.f_back, depth + 1
    return depth
