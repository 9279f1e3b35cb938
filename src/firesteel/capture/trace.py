"""Running a program once over symbolic tensors, to capture what it computes."""

import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch

import firesteel.ops.library  # noqa: F401  (registers the rules)
from firesteel import torch_private
from firesteel.capture import devices, patterns
from firesteel.capture.assembly import Assembly
from firesteel.capture.escapes import Escapes
from firesteel.capture.fast_paths import fused_layers
from firesteel.capture.handles import Handle
from firesteel.capture.inputs import overlapping
from firesteel.capture.modules import Modules
from firesteel.capture.recorder import ARGUMENT, CHANCE
from firesteel.capture.replay import narrowed
from firesteel.capture.result import Capture, Untraceable
from firesteel.capture.symbols import node_of
from firesteel.capture.tracer import Traced, Tracer
from firesteel.errors import FiresteelError, UnsupportedError
from firesteel.ir.index import SMALLEST_SYMBOL, Formula
from firesteel.ir.signature import Number, Pattern, Plain, Size, Tensor

Symbolic = Callable[[int, int | None, int], bool]
Source = int | torch.Tensor  # an argument by its position among the leaves, or a tensor that the program holds


def capture(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    symbolic: Symbolic,
    weights: Collection[int] = (),
    strict: bool = False,
    calls_modules: bool = True,
) -> Capture:
    """Trace `function(*args, **kwargs)`, leaving the arguments, the modules and the random state as they are.

    `symbolic(leaf, axis, size)` says whether a size becomes a symbol. `leaf` counts the leaves of the
    arguments, as does each of `weights`, and `axis` is None for a Python int. Following calls of modules
    takes hooks that every thread sees, and that make Dynamo recompile there, so say if there are no such calls.
    """
    groups: list[list[Source]] = []
    notes: tuple[str, ...] = ()
    while True:
        trace = _Trace(symbolic, frozenset(weights), groups, calls_modules)
        try:
            found = trace.run(function, args, kwargs, strict)
        except (Untraceable, FiresteelError):
            raise
        except Exception as error:
            if not trace.recorder.draft.hints:
                raise
            symbolic = _never  # some code takes only plain ints; any other error comes again
            notes = (f"Sizes are fixed, as tracing with symbolic ones raised {_summary(error)}",)
            continue
        if isinstance(found, Capture):
            return replace(narrowed(found, strict), notes=notes)
        groups = found


def _summary(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return " ".join([f"{type(error).__name__}: {first_line}", *getattr(error, "__notes__", ())])


def _never(leaf: int, axis: int | None, size: int) -> bool:
    return False


class _Trace:
    """One run of the program. The tensors in each of `groups` are known to overlap while one is written."""

    def __init__(
        self, symbolic: Symbolic, weights: Collection[int], groups: list[list[Source]], calls_modules: bool
    ) -> None:
        self.symbolic, self.weights, self.groups, self.calls_modules = symbolic, weights, groups, calls_modules
        self.assembly = Assembly()
        self.recorder, self.tracer = self.assembly.recorder, Tracer(self.assembly)
        self.leaves: list[Any] = []
        self.positions: dict[int, int] = {}  # of each argument tensor, by its id
        self.sources: dict[int, int] = {}  # the first leaf of each argument tensor, by its position
        self.outputs: dict[Handle, int] = {}
        self.returned: list[Handle] = []  # the outputs that are tensors, not Python numbers

    def run(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], strict: bool) -> Any:
        """The capture, or the groups with which to trace again."""
        with self.assembly:
            try:
                return self._run(function, args, kwargs, strict)
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # or their tensors would count as kept
                raise
            finally:
                self._release_leaks()

    def _run(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], strict: bool) -> Any:
        self._add_groups(patterns.leaves_of((tuple(args), dict(kwargs))) if self.groups else [])
        given = tuple(patterns.pattern_of(x, self._argument) for x in args)
        named = tuple((name, patterns.pattern_of(x, self._argument)) for name, x in kwargs.items())
        modules = Modules([function, *[x for x in self.leaves if callable(x)]])
        result = self._call(function, given, named, modules)
        specs, tensors, written = self.assembly.specs, self.assembly.tensors, self.assembly.written()
        devices.require_one_home(self.recorder.gpus, [self.assembly.handles[at] for at in written], self.returned)
        groups = overlapping(tensors, written)
        if any(specs[at].anchor is None for group in groups for at in group):
            if self.groups:
                raise Untraceable("the program writes to tensors that overlap differently each time it runs")
            return [[self.sources.get(at, tensors[at]) for at in group] for group in groups]
        return self.assembly.finish(given, named, result, list(self.outputs), modules.state(self.tracer.held), strict)

    def _call(self, function: Any, given: Any, named: Any, modules: Modules) -> Pattern:
        stand_ins = {at: self.tracer.tensor(self.assembly.handles[at]) for at in self.sources}

        def leaf(pattern: Any) -> Any:
            if isinstance(pattern, Tensor):
                return stand_ins[pattern.position]
            return self.tracer.size(pattern.value) if isinstance(pattern, Size) else pattern.value

        args = [patterns.rebuilt(pattern, leaf) for pattern in given]
        kwargs = {name: patterns.rebuilt(pattern, leaf) for name, pattern in named}
        before = patterns.outline((args, kwargs))
        try:
            with _tracing(self.tracer), _following(modules) if self.calls_modules else nullcontext():
                result = function(*args, **kwargs)
        except Exception as error:
            if self.tracer.refusal is not None and error is not self.tracer.refusal:
                raise self.tracer.refusal from None
            if torch_private.is_missing_data(error):
                raise Untraceable("the program reads the memory of a tensor outside any operator") from error
            raise
        finally:
            carried = modules.restore(lambda x: id(x) in self.tracer.held, self._varies)
            same_seed = self.recorder.examples.restore_generator()
        if self.tracer.refusal is not None:
            raise self.tracer.refusal
        if carried is not None:
            raise Untraceable(f"the program keeps a new tensor in {carried!r} at each call; write it with copy_()")
        if not same_seed:
            raise Untraceable("the program seeds the random generator")
        if patterns.outline((args, kwargs)) != before:
            raise Untraceable("the program changes a list or a dict that it is given")
        return patterns.pattern_of(result, self._output)

    def _varies(self, x: Any) -> bool:
        return type(x) is Traced and bool(self.recorder.depends.get(x.handle.cell.value, 0) & (ARGUMENT | CHANCE))

    def _add_groups(self, leaves: list[Any]) -> None:
        for group in self.groups:
            tensors = [leaves[x] if isinstance(x, int) else x for x in group]
            specs = [self.tracer.symbols.spec(x, (), weight=False) for x in tensors]
            first = len(self.assembly.specs)
            handles = self.assembly.add_overlapping(specs, tensors)
            for at, (source, tensor, handle) in enumerate(zip(group, tensors, handles, strict=True), first):
                if isinstance(source, int):
                    self.positions[id(tensor)], self.sources[at] = at, source
                else:
                    self.tracer.held[id(tensor)] = handle

    def _argument(self, x: Any) -> Pattern:
        leaf = len(self.leaves)
        self.leaves.append(x)

        def varies(axis: int | None, size: int) -> bool:
            return size >= SMALLEST_SYMBOL and self.symbolic(leaf, axis, size)

        if isinstance(x, torch.Tensor):
            if id(x) not in self.positions:
                weight = leaf in self.weights
                axes = (
                    [] if weight or x.is_nested else [axis for axis, size in enumerate(x.shape) if varies(axis, size)]
                )
                self.positions[id(x)] = at = len(self.assembly.specs)
                self.sources[at] = leaf
                self.assembly.add_input(self.tracer.symbols.spec(x, axes, weight), x)
            return Tensor(self.positions[id(x)])
        if type(x) is int and varies(None, x):
            return Size(self.tracer.symbols.of(x))
        if not patterns.is_plain(x):
            advice = 'Use torch.compile(backend="firesteel"), or pass tensors, containers and plain values.'
            if isinstance(x, Mapping):
                advice = "Pass it as dict(x), or as keywords with **x."
            raise UnsupportedError(
                f"firesteel.compile cannot see into an argument of type {type(x).__name__}.\n{advice}"
            )
        return Plain(x)

    def _output(self, x: Any) -> Pattern:
        if isinstance(x, torch.Tensor):
            self.returned.append(self.tracer.handle(x))
            return Tensor(self.outputs.setdefault(self.returned[-1], len(self.outputs)))
        if node := node_of(x):
            if isinstance(node.value, Handle):
                return Number(self.outputs.setdefault(node.value, len(self.outputs)))
            return Size(node.value) if isinstance(node.value, Formula) else Plain(node.decided())
        if not patterns.is_plain(x):
            raise Untraceable(f"the program returns a {type(x).__name__}, which is not a known container")
        return Plain(x)

    def _release_leaks(self) -> None:
        """Give the example's contents to each traced tensor that the program has kept, as in a global cache."""
        for tensor in list(self.tracer.alive.values()):
            with suppress(Exception), torch_private.plain_eager():  # an error of the example's is for the call to raise
                real = self.recorder.example(tensor.handle).detach().to(tensor.handle.cell.device)
                torch_private.become(tensor, real.clone() if tensor.handle.cell.source is None else real)
                vars(tensor).clear()


@contextmanager
def _following(modules: Modules) -> Iterator[None]:
    with fused_layers(), modules.watching():
        yield


@contextmanager
def _tracing(tracer: Tracer) -> Iterator[None]:
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # it would keep traced casts, and hand out real ones
    try:
        with torch.no_grad(), torch_private.below_autograd(), tracer, Escapes(tracer):
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)
