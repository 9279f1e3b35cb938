"""Running a program once over symbolic tensors, to capture what it computes."""

import contextvars
import gc
import operator
import sys
import traceback
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

import firesteel.ops.library  # noqa: F401  (registers the rules)
from firesteel.capture.assembly import Assembly
from firesteel.capture.autograd import Autograd
from firesteel.capture.bindings import Bindings, Symbolic
from firesteel.capture.dataflow import ARGUMENT, RANDOM
from firesteel.capture.differentiation import Differentiation
from firesteel.capture.escapes import Escapes
from firesteel.capture.handles import Handle
from firesteel.capture.inputs import overlapping
from firesteel.capture.python import handlers
from firesteel.capture.python.observer import Observer
from firesteel.capture.python.outcome import Effects
from firesteel.capture.python.values import is_value
from firesteel.capture.replay import without_solved_symbols
from firesteel.capture.result import Capture, Untraceable
from firesteel.capture.symbols import node_of
from firesteel.capture.tracer import Traced, Tracer
from firesteel.capture.wrappers import Wrappers
from firesteel.errors import FiresteelError
from firesteel.ir.access import ABSENT
from firesteel.ir.index import Formula
from firesteel.ir.signature import Known, NumberOutput, Object, Pattern, Plain, Same, Signature, Size, Tensor, is_fixed
from firesteel.pytorch import torch_private
from firesteel.pytorch.containers import leaves_of

_FURTHER_BRANCHES = 64
_MOST_WIDENINGS = 3  # each finds the changing places nested in those that the previous one found


@dataclass
class _Attempt:
    """What a run of the program assumes. A run may show that another is needed."""

    symbolic: Symbolic
    changing: set[Hashable]
    are_sizes: bool  # as in `Bindings`
    scalars: bool = True
    groups: list[list[torch.Tensor]] = field(default_factory=list)  # tensors that overlap while one is written
    widenings: int = 0
    differentiates: bool = False


def capture(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    symbolic: Symbolic,
    weights: Collection[int] = (),
    strict: bool = False,
    are_sizes: bool = False,
    changing: set[Hashable] | None = None,
    outcomes: Sequence[bool] | None = None,
) -> Capture:
    """Trace `function(*args, **kwargs)`, leaving the arguments, all other objects and the random state as they are.

    `weights` count the leaves of the arguments. `changing` has the places whose values no variant should be bound to,
    and gains those that the program itself rewrites. The first branches on tensors go as `outcomes` says. With
    `are_sizes`, the ints among the arguments are known to be small.
    """
    attempt = _Attempt(symbolic, set() if changing is None else changing, are_sizes)
    notes: tuple[str, ...] = ()
    while True:
        trace = _Trace(attempt, frozenset(weights), kwargs, outcomes)
        try:
            traced = trace.run(function, args, kwargs, strict)
        except Untraceable as refusal:
            if trace.tracer.needs_autograd:
                attempt.differentiates = True
                continue
            refusal.guards = tuple(x for x in trace.heap.guards if is_fixed(x) and is_value(x.expected.value))  # type: ignore[union-attr]
            raise
        except FiresteelError:
            raise
        except Exception as error:
            if not (trace.recorder.builder.hints or trace.bindings.has_scalars):
                raise
            attempt.symbolic = lambda *_: False  # some code takes only plain numbers
            attempt.scalars = False
            notes = (f"Sizes are fixed, as tracing with symbolic ones raised {_summary(error)}",)
            continue
        if traced is not None:
            if outcomes is None:
                trace.observer.output.release()
            return replace(without_solved_symbols(traced, strict), notes=notes)


def _summary(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return " ".join([f"{type(error).__name__}: {first_line}", *getattr(error, "__notes__", ())])


def _is_empty(expected: Pattern) -> bool:
    return type(expected) is Same and (expected.value is None or expected.value is ABSENT)


class _Trace:
    """One run of the program."""

    def __init__(
        self, attempt: _Attempt, weights: Collection[int], keywords: Collection[str], outcomes: Sequence[bool] | None
    ) -> None:
        self.attempt, self.assembly = attempt, Assembly()
        self.recorder, self.tracer = self.assembly.recorder, Tracer(self.assembly, attempt.differentiates)
        if outcomes is not None:  # a loop may never end on a made-up example
            self.recorder.outcomes, self.recorder.most_guards = list(outcomes), len(outcomes) + _FURTHER_BRANCHES
        self.bindings = Bindings(self.tracer, attempt.symbolic, weights, attempt.changing, attempt.scalars)
        self.heap, self.bindings.are_sizes = self.bindings.heap, attempt.are_sizes
        self.observer = Observer(self.bindings, keywords)
        self.autograd = (Differentiation if attempt.differentiates else Autograd)(self.bindings, self.observer)
        self.outputs: dict[Handle, int] = {}
        self.returned: list[torch.Tensor] = []  # the outputs that are tensors, not Python numbers
        self.can_fail = False  # whether an operator may raise for other data
        self.tidies_up = False  # whether an operator's error would pass through a `finally` or a `with`

    def run(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], strict: bool) -> Capture | None:
        """None if the attempt has been changed, and must be made again."""
        tracer, observer = self.tracer, self.observer
        tracer.suspend, tracer.resume, tracer.may_raise = observer.suspend, observer.resume, self._may_raise
        tracer.wrappers = Wrappers(tracer, self.heap, observer.settings.read_grad_mode)
        with self.assembly:
            try:
                return self._run(function, args, kwargs, strict)
            except BaseException as error:
                _clear_frames(error)  # or their tensors would count as kept
                raise
            finally:
                self.heap.undo()
                self.returned.clear()
                for part in (self.bindings, self.autograd, observer):
                    part.close()
                self._release_leaks()
                tracer.close()

    def _run(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], strict: bool) -> Capture | None:
        attempt, assembly, bindings = self.attempt, self.assembly, self.bindings
        for group in attempt.groups:
            bindings.add_overlapping(group)
        given = [bindings.argument(x, f"argument {at}") for at, x in enumerate(args)]
        named = {name: bindings.argument(x, f"argument {name!r}") for name, x in kwargs.items()}
        self._enter(function)
        if torch_private.function_modes():
            self.heap.guard(torch.get_default_device, (), Plain(torch.get_default_device()), "the default device")
        self.heap.open_new()
        outcome = Effects(self.heap, self._output, self.observer.made_code)
        result = self._call(function, [seen for _, seen in given], {name: x[1] for name, x in named.items()})
        pattern = outcome.describe(result)
        if attempt.widenings < _MOST_WIDENINGS and not attempt.changing >= (places := outcome.unpinned()):
            attempt.changing |= places
            attempt.widenings += 1
            return None
        written = assembly.written()
        self.observer.arrays.require_separate(self.tracer.is_written, outcome.keeps)
        returned = [*map(self.tracer.handle, self.returned)]
        self.recorder.devices.require_one_home([assembly.handles[at] for at in written], returned)
        groups = overlapping(assembly.tensors, written)
        if any(assembly.specs[at].anchor is None for group in groups for at in group):
            if attempt.groups:
                raise Untraceable("the program writes to tensors that overlap differently each time it runs")
            attempt.groups = [[assembly.tensors[at] for at in group] for group in groups]
            return None
        history = self.autograd.finish(outcome, self.returned)
        settings = self.observer.settings
        settings.note_order(outcome.dicts)
        self.heap.finish()
        outline = Signature(
            args=tuple([x for x, _ in given]),
            kwargs=tuple([(name, x) for name, (x, _) in named.items()]),
            inputs=(),
            conditions=(),
            result=pattern,
            guards=(*self.heap.guards, *settings.guards()),
            effects=tuple(outcome.effects),
            ordered=settings.ordered,
            lock=self._lock(outcome),
            carried=self._carried(outcome, bool(written)),
            repeats_errors=self.can_fail and (outcome.writes or self.tidies_up) and not self.recorder.effect,
            history=history,
        )
        return replace(assembly.finish(outline, list(self.outputs), strict), grad_mode=self.tracer.grad_mode)

    def _enter(self, function: Any) -> None:
        """A method's variants may belong to its instance, and so must not keep that alive."""
        heap, instance = self.heap, getattr(function, "__self__", None)
        if type(function) is types.MethodType and type(instance).__weakrefoffset__ and not isinstance(instance, type):
            if id(instance) not in heap.entries:
                register, name = heap.register(instance), type(instance).__name__
                heap.guard(operator.call, (Same(weakref.ref(instance)),), Object(type(instance), register), name)
                heap.enter(instance, Known(register), name, id(instance), pinned=True)
        else:
            heap.pin(function, getattr(function, "__qualname__", type(function).__name__))

    def _call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        context = contextvars.copy_context()
        try:
            with self.autograd.tracing(), _tracing(self.tracer):
                try:
                    result = context.run(self.observer.run, function, args, kwargs)
                finally:
                    unsettled = self.observer.settings.restore(context)
                    same_mode = torch.is_grad_enabled() == self.tracer.grad_mode
        except Exception as error:
            if self.tracer.refusal is not None and error is not self.tracer.refusal:
                raise self.tracer.refusal from None
            if torch_private.is_missing_data(error):
                raise Untraceable("the program reads the memory of a tensor outside any operator") from error
            raise
        finally:
            same_seed = self.recorder.flow.examples.restore_generator()
        if refusal := self.tracer.refusal or unsettled:
            raise refusal
        if not same_seed or self.tracer.draws.is_rewound:
            raise Untraceable("the program seeds the random generator" + ", or rewinds it" * same_seed)
        if not same_mode and self.observer.has_followed:  # Dynamo's graphs may; the backend handles it
            raise Untraceable("the program leaves the grad mode changed")
        return result

    def _may_raise(self, error: type[Exception], name: str) -> None:
        self.can_fail = True
        suppressed = [torch_private.suppressed_by(x) for x in self.observer.suppressing]
        for classes in (*suppressed, *handlers.surrounding(sys._getframe(), self.observer.root)):
            self.tidies_up = True
            if handlers.catches(classes, error):
                raise Untraceable(f"the program would catch an error of {name}")

    def _lock(self, outcome: Effects) -> Any:
        """The one lock to hold while writing. Holding two that the program takes in turn could deadlock."""
        locks = [self.heap.entries[id(lock)] for lock in self.observer.settings.locks] if outcome.writes else []
        if len(locks) > 1 or any(type(entry.source) is not Same for entry in locks):
            raise Untraceable("the program writes to Python state, and takes several locks")
        return locks[0].value if locks else None

    def _carried(self, outcome: Effects, writes_tensors: bool) -> frozenset[Hashable]:
        """The state carried from call to call. A cache filled from weights alone never differs, so it is left out."""
        return frozenset(
            guard.place
            for entry, key, new in outcome.rewritten
            if not entry.rooted and (guard := entry.read[key])
            if writes_tensors or not _is_empty(guard.expected) or not self._is_constant(new)
        )

    def _is_constant(self, x: Any) -> bool:
        """Whether it holds tensors, and none that depends on the arguments or on chance."""
        depends = [self.recorder.flow.depends.get(y.handle.cell.value, 0) for y in leaves_of(x) if type(y) is Traced]
        return bool(depends) and not any(flags & (ARGUMENT | RANDOM) for flags in depends)

    def _output(self, x: Any) -> Pattern:
        if isinstance(x, torch.Tensor):
            if type(x) is Traced and self.bindings.original(x) is None and len(vars(x)) > len(Traced.__annotations__):
                raise Untraceable("the program gives a new tensor an attribute")
            self.returned.append(x)
            return Tensor(self.outputs.setdefault(self.tracer.handle(x), len(self.outputs)))
        node = node_of(x)
        assert node is not None
        if isinstance(node.value, Handle):
            return NumberOutput(self.outputs.setdefault(node.value, len(self.outputs)))
        return Size(node.value) if isinstance(node.value, Formula) else Plain(node.decided())

    def _release_leaks(self) -> None:
        """Give the example's contents to each traced tensor that leaked to a place that no effect rewrites."""
        if self.tracer.alive():
            gc.collect(0)  # nothing has been collected since the trace began, and computing an example is slow
        for tensor in self.tracer.alive():
            with suppress(Exception), torch_private.plain_eager():  # the call itself raises any error
                real = self.recorder.example(tensor.handle).detach().to(tensor.handle.cell.device)
                torch_private.become(tensor, real.clone() if tensor.handle.cell.source is None else real)
                vars(tensor).clear()


def _clear_frames(error: BaseException | None) -> None:
    seen = []
    while error is not None and error not in seen:
        seen.append(error)
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


@contextmanager
def _tracing(tracer: Tracer) -> Iterator[None]:
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # it would keep traced casts, and hand out real ones
    try:
        with torch.set_grad_enabled(tracer.grad_mode), tracer, Escapes(tracer):
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)
