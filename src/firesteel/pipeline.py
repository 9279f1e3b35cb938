"""From a Python callable and example arguments to a variant that can be called."""

import functools
import gc
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from firesteel import build
from firesteel.build import cache
from firesteel.capture.result import Capture
from firesteel.host import resolve_target
from firesteel.ir import serial
from firesteel.ir.image import Image, Job
from firesteel.ir.plan import Launch, Plan
from firesteel.ir.target import Target
from firesteel.options import Options
from firesteel.report import Ledger

if TYPE_CHECKING:
    from firesteel.runtime.variant import Variant
    from firesteel.runtime.weights import Weights

_RECURSION_LIMIT = 20_000  # expressions are rewritten recursively
_LARGE_GRAPH = 400  # nodes


class Compilation(NamedTuple):
    variant: "Variant"
    state: tuple[tuple[dict[Any, Any], Any, Any], ...]  # as in `Capture`

    def is_outdated(self) -> bool:
        """Whether a weight or a child was replaced. A flag may well change back, and these seldom do."""
        return any(
            table.get(key) is not expected and isinstance(expected, (torch.Tensor, torch.nn.Module))
            for table, key, expected in self.state
        )


def compile_variant(
    program: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    options: Options,
    ledger: Ledger,
    *,
    symbolic: Callable[[int, int | None, int], bool],
    weights: Collection[int] = (),
    trusted: bool = False,
) -> Compilation:
    with _room_to_compile():
        with ledger.stage("capture"):
            target = replace(resolve_target(options.target, torch.get_num_threads()), winograd=options.winograd)
            early_entry = _start_workers_if_new(program, target)
            from firesteel.capture.trace import capture

            traced = capture(program, args, kwargs, symbolic=symbolic, weights=weights, strict=options.strict)
        with ledger.stage("cache"):
            key = cache.key_of("program", torch.__version__, traced.fingerprint, repr(target))
            found = _fetch(key)
        if found:
            plan, images = found
        else:
            plan = _plan(traced, target, ledger)
            with ledger.stage("build"):
                images = _build(plan, target, early_entry)
            with ledger.stage("cache"):
                _store(key, plan, images)
        prepared = _prepare(plan, traced.inputs, ledger)  # not beside the build: spinning threads would slow both
        with ledger.stage("load"):
            from firesteel.runtime.variant import Variant

            entry, *kernels = images
            variant = Variant(
                plan, traced.signature, kernels, entry, traced.inputs, traced.state,
                trusted=trusted, freeze=options.freeze, weights=prepared,
            )  # fmt: skip
    ledger.add_variant(len(kernels), traced.fallbacks, traced.notes, cached=bool(found))
    return Compilation(variant, traced.state)


@contextmanager
def _room_to_compile() -> Iterator[None]:
    """Compiling makes many objects and little garbage, so the cycle collector would only cost time."""
    collecting, limit = gc.isenabled(), sys.getrecursionlimit()
    gc.disable()
    sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
        if collecting:
            gc.enable()


def _start_workers_if_new(program: Any, target: Target) -> "build.Batch | None":
    """Load LLVM and build the entry point during tracing, unless the cache has met this program before."""
    key = cache.key_of("seen", _identity(program), repr(target))
    if cache.fetch(key) is not None:
        return None
    build.start_workers()
    cache.store(key, b"")
    return _submit_entry()


def _identity(program: Any) -> str:
    """Text that is the same for one program in every process. It need not tell all programs apart."""
    if isinstance(program, functools.partial):
        return repr([_identity(part) for part in (program.func, *program.args)])
    if isinstance(program, torch.fx.GraphModule):
        return " ".join(node.name for node in program.graph.nodes)
    owner = getattr(program, "__self__", program)
    code = getattr(program, "__code__", None)
    children = owner.children() if isinstance(owner, torch.nn.Module) else ()
    classes = [f"{type(x).__module__}.{type(x).__qualname__}" for x in (owner, *children)]
    return repr((classes, code and (code.co_name, code.co_names, code.co_code)))


def _submit_entry() -> "build.Batch":
    return build.submit([Job(resolve_target(None, 1))], ["the entry point"])


def _plan(traced: Capture, target: Target, ledger: Ledger) -> Plan:
    with ledger.stage("lower"):
        graph = traced.lower()
        build.start_workers(large=len(graph.nodes) > _LARGE_GRAPH)
    with ledger.stage("optimize"):
        from firesteel.passes.optimize import optimize

        return optimize(graph, target)


def _build(plan: Plan, target: Target, entry: "build.Batch | None") -> list[Image]:
    """The entry point, then the kernels."""
    origins = {step.kernel: step.origin for step in plan.steps if isinstance(step, Launch) and step.origin}
    names = [f"kernel {at} ({origins[at]})" if at in origins else f"kernel {at}" for at in range(len(plan.kernels))]
    entry = entry or _submit_entry()
    kernels = build.submit([Job(target, kernel, schedule) for kernel, schedule in plan.kernels], names)
    try:
        return [*entry.result(), *kernels.result()]
    finally:
        entry.cancel()
        kernels.cancel()


def _prepare(plan: Plan, inputs: Sequence[torch.Tensor], ledger: Ledger) -> "Weights":
    with ledger.stage("prepare"):
        from firesteel.runtime.weights import Weights

        weights = Weights(plan)
        weights.prepare(inputs)
        return weights


def _store(key: str, plan: Plan, images: list[Image]) -> None:
    """The images stand for the kernels, whose expressions would be slow to decode."""
    cache.store(key, serial.dumps(replace(plan, kernels=())).encode() + b"\n" + cache.pack(images))


def _fetch(key: str) -> tuple[Plan, list[Image]] | None:
    data = cache.fetch(key)
    if data is None:
        return None
    plan, _, images = data.partition(b"\n")
    return serial.loads(plan), cache.unpack(images)
