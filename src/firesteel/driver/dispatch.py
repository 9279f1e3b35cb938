"""One callable over a program's variants: a call that none of them answers compiles another."""

import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Self

import torch

from firesteel.capture.result import Untraceable
from firesteel.driver import exclusion, recompilation, stateful
from firesteel.driver.compilation import Compilation
from firesteel.driver.host import obstacle_in_host
from firesteel.driver.interception import intercepting
from firesteel.driver.interpreter import compile_settings
from firesteel.driver.options import Options
from firesteel.driver.pipeline import TracedVariant, build_variant
from firesteel.driver.refusals import Refusals, announce
from firesteel.driver.report import Ledger
from firesteel.driver.specialization import Invocation, Specializer
from firesteel.driver.tracing import ProgramFailed, inline, is_traced, trace_alone
from firesteel.errors import first_line
from firesteel.ir.signature import Guard
from firesteel.pytorch import roomy

if TYPE_CHECKING:
    from firesteel.driver.background import Build
    from firesteel.driver.calibration import Findings

_RETRIED, _COMPILED, _COMPILED_TWICE = 1, 2, 3  # what has been done for a call that comes round again


class Dispatcher(functools.partial[Any]):
    """A `partial`, so that a call reaches the first variant's native code with no Python frame between.

    Each variant passes on the calls that it does not match, and the last passes them to `_missed`.
    """

    _STEP_DOWN_NOTE = ""  # what a warning says about `_step_down`

    def __new__(cls, *_: Any, **__: Any) -> Self:
        return super().__new__(cls, _missed)

    def __init__(self, program: Callable[..., Any], options: Options, ledger: Ledger) -> None:
        self._program = program
        self._options = options
        self._ledger = ledger
        self._specializer = Specializer(options.dynamic)
        self._variants: list[Compilation] = []
        self._refusals = Refusals()
        self._rounds: dict[int, int] = {}  # by thread
        self._state_lock = threading.RLock()
        self._building: Build | None = None  # with background=True
        self._generation = 0
        self._obstacle_in_host = obstacle_in_host()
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
        last = functools.partial(_missed, weakref.ref(self), self._generation)
        first = stateful.chained(self._variants, last, self._state_lock, weakref.ref(self))
        self.__setstate__((first, (), None, self.__dict__))  # type: ignore[attr-defined]

    # Calls that no variant has answered

    def _answer(self, generation: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._declines():
            return self._run_in_pytorch(args, kwargs)
        call, thread = Invocation(self._callable(), args, kwargs), threading.get_ident()
        done = self._rounds.pop(thread, 0)
        if (building := self._building) is not None and building.is_over:
            self._adopt(building)
        refusal, failure = self._refusals.find(call), None
        if generation == self._generation and not (refusal and refusal.stands()):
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
            refusal = self._refusals.find(call)
            if refusal is None or refusal.stops_modules:
                return self._run_in_pytorch(args, kwargs)
            with exclusion.python_call():
                self._ledger.counts["eager_calls"] += 1
                return self._step_down(call)
        finally:
            self._start_building()  # only now, so that the first call has the interpreter to itself

    def _declines(self) -> bool:
        """Whether nothing may be compiled here and now, whatever the program. If so, the user is told why."""
        reason = self._obstacle_in_host
        if not reason and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            reason = "a CUDA graph is being captured, and compiling would end that. Make the same call once before it"
        if reason:
            announce(self._name(), reason, self._ledger, self._options.strict)
        return bool(reason)

    def _run_in_pytorch(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        with exclusion.python_call(), intercepting(None):
            self._ledger.counts["eager_calls"] += 1
            return self._callable()(*args, **kwargs)

    def _after_failure(self, call: Invocation, failure: BaseException) -> Any:
        """Rerun eagerly, for the program's own error and the effects before it. If none is raised, tracing failed."""
        self._ledger.idle = reason = f"tracing raised {first_line(failure)}"
        result = self._run_in_pytorch(call.args, call.kwargs)
        notes = " ".join(getattr(failure, "__notes__", ())).rstrip(".")
        self._give_up(call, reason + f". {notes}" * bool(notes))
        return result

    def _compile_for(self, call: Invocation, generation: int, done: int) -> int:
        """Returns what has now been done for the call, or 0 if it must run as Python."""
        if generation != self._generation or self._building is not None:  # another thread has been here meanwhile
            return 0
        if roomy.settle_all() and not done:  # only a variant that appends to such a tensor takes it
            return _RETRIED
        if outdated := [x for x in self._variants if x.is_outdated]:
            self._ledger.counts["discarded"] += sum(not x.is_replan for x in outdated)
            self._ledger.recompiles.append("the weights have changed since they were calibrated")
            self._variants, done = [x for x in self._variants if x not in outdated], 0
            self._link()
        compared = [(x, x.matcher.differences(call.args, call.kwargs)) for x in self._variants]
        if not done and any(not differences and not x.source.branches() for x, differences in compared):
            return _RETRIED  # it may have met the stand-ins of another thread's trace
        if done == _COMPILED and any(x.guard for x in compared[-1][1]):
            # Code that is not followed, such as an import, has set up what the program reads.
            self._ledger.counts["discarded"] += not self._variants[-1].is_replan
            self._variants, compared = self._variants[:-1], compared[:-1]
            self._link()
            return _COMPILED_TWICE if self._add_variant(call, compared) else 0
        if done >= _COMPILED:
            differences = compared[-1][1]
            reason = f"{differences[0]} right after it was traced" if differences else "no variant takes the call"
            self._give_up(call, call.with_names(reason), None)
            return 0
        return _COMPILED if self._add_variant(call, compared) and not self._options.background else 0

    def _precompile(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        if not is_traced() and not self._declines():
            try:
                with exclusion.compiling():
                    self._add_variant(Invocation(self._callable(), args, kwargs), [])
            except ProgramFailed as error:
                raise error.__cause__ from None  # type: ignore[misc]
            self._start_building()

    def _add_variant(self, call: Invocation, compared: recompilation.Compared) -> bool:
        options, ledger = self._options, self._ledger
        self._specializer.learn(call, [x for _, differences in compared for x in differences])
        is_replan = recompilation.needs_replan(compared)
        if not is_replan and (limit := recompilation.why_no_more(compared, call.form)):
            self._give_up(call, call.with_names(limit), None)
            return False
        try:
            with compile_settings():
                traced = trace_alone(lambda: self._trace(call), self._state_lock, optional=options.background)
                if traced is None:
                    return False
                # A replan would make a call that has code wait for tuning, or for a background build.
                traced = traced._replace(replans=not (options.search_space or options.background))
                added = None if options.background else build_variant(traced, options, ledger)
                if traced.findings and not self._is_accurate(added, traced, call):
                    ledger.counts["discarded"] += added is not None
                    return self._add_variant(call, compared)
        except Untraceable as error:
            self._give_up(call, call.with_names(str(error).rstrip(".")), error.guards, error.stops_modules)
            return False
        self._refusals.lift(call)
        if compared and not is_replan:
            ledger.recompiles.append(call.with_names(recompilation.why_another(compared)))
        outdated = recompilation.superseded(compared, traced.capture.signature.guards)
        self._variants = [x for x in self._variants if x not in outdated]
        if added is None:
            from firesteel.driver.background import Build

            ledger.idle = "its code is being built in the background"
            self._building = Build(call, traced, options, ledger)
        else:
            added.is_replan = is_replan
            ledger.counts["replans"] += is_replan
            self._keep(added, call, traced.findings)
        return True

    def _is_accurate(self, added: Compilation | None, traced: TracedVariant, call: Invocation) -> bool:
        """Not if measuring the error, which is done once, shows that some layers must stay in float."""
        from firesteel.driver.verification import measure

        calibrator, ledger = self._options.calibration, self._ledger
        assert calibrator is not None
        if not calibrator.is_measured:
            is_whole = call.program == calibrator.find_program()
            with ledger.stage("calibrate"):
                measure(added if is_whole else None, self._options, ledger, traced.schedules, self._state_lock)
            if calibrator.findings is not traced.findings:
                ledger.weights = None
            ledger.kept_in_float = ledger.kept_in_float if calibrator.findings.in_float else {}
        return calibrator.findings is traced.findings

    def _keep(self, added: Compilation, call: Invocation, findings: "Findings | None") -> None:
        added.form = call.form
        if findings and self._options.calibration:
            self._options.calibration.watch(added, findings, recheck=self._options.background)
        added.variant.name_range(f"firesteel: {self._name()}")
        if getattr(added.variant, "wants_referee", False):
            added.variant.referee = _Referee(self)  # type: ignore[union-attr]
        self._variants = [*self._variants, added]
        self._link()

    def _give_up(
        self, call: Invocation, reason: str, guards: Sequence[Guard] | None = (), stops_modules: bool = False
    ) -> None:
        announce(self._name(), reason, self._ledger, self._options.strict, self._STEP_DOWN_NOTE * (not stops_modules))
        self._refusals.add(call, guards, stops_modules)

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
                self._refusals.add(building.call, (), stops_modules=True)  # first, as a warning may raise
                reason = f"building it raised {type(error).__name__}: {str(error).rstrip('.')}"
                announce(self._name(), reason, self._ledger, strict=False)
                return
            if added is not None:
                self._keep(added, building.call, building.findings)


class _Referee:
    """Runs the program in PyTorch beside a variant's first use on a GPU, and drops the variant if they disagree."""

    def __init__(self, owner: Dispatcher) -> None:
        self._owner: Any = weakref.proxy(owner)  # which holds the variant that holds this

    def run_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with exclusion.python_call() if self._owner._options.background else nullcontext(), intercepting(None):
            return self._owner._callable()(*args, **kwargs)

    def reject(self, variant: object, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        owner = self._owner
        with exclusion.compiling():
            owner._variants = [compilation for compilation in owner._variants if compilation.variant is not variant]
            owner._link()
            owner._give_up(Invocation(owner._callable(), args, kwargs), reason, stops_modules=True)
            owner._ledger.counts["eager_calls"] += 1


def _missed(owner: "weakref.ref[Dispatcher]", generation: int, /, *args: Any, **kwargs: Any) -> Any:
    dispatcher = owner()
    assert dispatcher is not None  # the caller holds it
    if is_traced():
        return inline(dispatcher._callable(), args, kwargs)
    return dispatcher._answer(generation, args, kwargs)
