"""From a Python callable and example arguments to a variant that can be called."""

import functools
import math
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch

from firesteel import build
from firesteel.backends import backend_of
from firesteel.backends.protocol import Binding
from firesteel.build import cache
from firesteel.capture.result import Capture, Untraceable
from firesteel.driver.compilation import Compilation, Source, fits, stand_in
from firesteel.driver.host import target_for
from firesteel.driver.interpreter import on_a_large_stack
from firesteel.driver.options import Options
from firesteel.driver.quantization import input_names, quantized
from firesteel.driver.report import Ledger
from firesteel.errors import BuildError, LaunchError, first_line
from firesteel.ir import serial
from firesteel.ir.image import Image, Job
from firesteel.ir.plan import Launch, Plan, Prepared
from firesteel.ir.schedule import Problem, Schedule
from firesteel.ir.signature import Modes
from firesteel.ir.target import CUDA, Target
from firesteel.pytorch import roomy
from firesteel.pytorch.containers import leaves_of
from firesteel.pytorch.eager import CPU

if TYPE_CHECKING:
    from firesteel.driver.calibration import Findings
    from firesteel.gradients import Gradients

_LARGE_GRAPH = 400  # nodes
_LARGE_PACKING = 1 << 24  # elements
_NOT_QUANTIZED = "A program that computes derivatives keeps its float weights, whatever quantize= says."


class Schedules(Protocol):
    """Picks the schedules of one compile. `revision` changes when its picks may, and `used` counts the tuned ones."""

    revision: str
    used: int

    def __call__(self, problem: Problem) -> Schedule: ...

    def adjusted(self, program: str, target: Target) -> Target:
        """With what was tuned for the whole program, which is given by its fingerprint."""

    def abandon(self, reason: str) -> None:
        """Pick only default schedules from now on."""


ScheduleSource = Callable[["TracedVariant", Options, Ledger, Callable[..., None] | None], Schedules]


class TracedVariant(NamedTuple):
    capture: Capture
    modes: Modes
    target: Target
    schedules: ScheduleSource
    trusted: bool = False  # Dynamo guards the calls
    early_entry: "build.Batch | None" = None
    example: Capture | None = None  # with the arguments themselves, for tuning to run
    beside_gpu: tuple[Any, ...] = ()  # the tracing thread's settings, for a program on a GPU
    replans: bool = False  # whether calls with very different sizes can get another plan
    names: tuple[str, ...] = ()  # as in `Source`
    findings: "Findings | None" = None  # of the calibration that it relies on


def trace_variant(
    program: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    options: Options,
    ledger: Ledger,
    *,
    schedules: ScheduleSource,
    symbolic: Callable[[Any, int | None, int], bool],
    weights: Collection[int] = (),
    trusted: bool = False,
    changing: set[Hashable] | None = None,
    outcomes: Sequence[bool] | None = None,
    argument_names: Sequence[str] = (),
) -> TracedVariant:
    """The only part of compiling that touches the program. Unless tuning, it keeps no argument but weights."""
    with ledger.stage("capture"):
        expected = _gpu_among(args, kwargs)
        target = None if expected is None and options.target == CUDA else target_for(options, expected)
        early_entry = _start_workers_if_new(program, target) if target else None
        from firesteel.capture.assembly import with_weights_in_place
        from firesteel.capture.trace import capture
        from firesteel.runtime.gpu.settings import thread_settings
        from firesteel.runtime.matching import current_modes

        captured = capture(
            program, args, kwargs, symbolic=symbolic, weights=weights, strict=options.strict,
            are_sizes=trusted, changing=changing, outcomes=outcomes,
        )  # fmt: skip
        if target is None or captured.device != (expected or CPU):
            target, early_entry = target_for(options, captured.device), None
        if target.is_gpu and not options.freeze:  # a GPU has arithmetic to spare, and a check would have to wait for it
            captured = with_weights_in_place(captured)
        if options.quantize and captured.signature.history:  # rounding each product would give no function's gradient
            ledger.add_note(_NOT_QUANTIZED)
            warnings.warn(_NOT_QUANTIZED, stacklevel=2)
            options = replace(options, quantize=None, calibration=None)
        names = input_names(captured, argument_names) if options.quantize else ()
        findings = calibration = None
        if options.calibration and any(spec.weight and len(spec.shape) > 1 for spec in captured.signature.inputs):
            with ledger.stage("calibrate", within="capture"):
                findings = options.calibration.findings_for(captured)
                calibration = findings.for_capture(captured)
            ledger.kept_in_float.update(dict.fromkeys(names[at] for at, _ in calibration.in_float))
        captured = quantized(captured, options, names, calibration)
        if roomy.is_allowed() and not (trusted or target.is_gpu):
            captured = _growing(captured)
        assert captured.record is not None
        specs, supplied, sizes = captured.signature.inputs, captured.signature.supplied(), dict(captured.record.hints)
        inputs = tuple(
            stand_in(spec, sizes, type(x) is torch.nn.Parameter) if at in supplied and not spec.weight else x
            for at, (spec, x) in enumerate(zip(specs, captured.inputs, strict=True))
        )
        example = captured if options.search_space and not options.background else None
        modes = current_modes(captured.device.type)
        beside_gpu = () if captured.device == CPU else thread_settings()
        return TracedVariant(
            replace(captured, inputs=inputs), modes, target, schedules, trusted, early_entry, example, beside_gpu,
            names=names, findings=findings,
        )  # fmt: skip


def _growing(capture: Capture) -> Capture:
    from firesteel.passes.growth import grow_inputs

    assert capture.record is not None
    if not any(step.operator.startswith("aten.cat.") for step in capture.record.steps):
        return capture  # which shares its code with direct calls
    copying = capture.lower
    lower = functools.cache(lambda: grow_inputs(copying()))
    return replace(capture, lower=lower, fingerprint=f"{capture.fingerprint} growing")


def _gpu_among(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> torch.device | None:
    """Where the arguments suggest that a program runs. Only tracing can tell for sure."""
    leaves = leaves_of(*args, *kwargs.values())
    return next((x.device for x in leaves if isinstance(x, torch.Tensor) and x.is_cuda), None)


def build_variant(
    traced: TracedVariant, options: Options, ledger: Ledger, checkpoint: Callable[..., None] | None = None
) -> Compilation:
    """Any thread may do this. `checkpoint` is called now and then, and may raise to end the work."""
    try:
        return on_a_large_stack(lambda: _build_variant(traced, options, ledger, checkpoint))
    except (BuildError, LaunchError) as error:
        if traced.capture.device == CPU:
            raise
        raise Untraceable(f"building it for the GPU raised {first_line(error)}") from error


def _build_variant(
    traced: TracedVariant, options: Options, ledger: Ledger, checkpoint: Callable[..., None] | None
) -> Compilation:
    capture, target = traced.capture, traced.target
    choices = traced.schedules(traced, options, ledger, checkpoint)
    with ledger.stage("cache"):
        key = cache.key_of("program", torch.__version__, capture.fingerprint, repr(target), choices.revision)
        code = cached = cache.fetch(key)
        if cached:
            plan, images = _unpack(cached)
    weights = None
    if not cached:
        plan, images, weights = _plan_and_build(traced, choices, ledger, checkpoint)
        with ledger.stage("cache"):
            cache.store(key, code := _pack(plan, images))
    if retry := fallback_for(plan, traced):
        return _build_variant(retry, options, ledger, checkpoint)
    if checkpoint:
        checkpoint()
    assert capture.record is not None
    fallbacks = tuple(map(str, capture.fallbacks))
    signature = capture.signature
    if traced.replans and capture.record.hints and backend_of(target).replans:
        from firesteel.passes.reach import reach_of

        signature = replace(signature, reach=reach_of(plan, signature, dict(capture.record.hints)))
    source = Source(
        signature, capture.record, capture.inputs, traced.modes, fallbacks, code, traced.names, capture.calibration
    )
    gradients = None
    if not traced.trusted and capture.grad_mode is not None:
        gradients = _gradients(source, plan, capture.grad_mode, ledger)
    binding = _binding(source, options, ledger)._replace(
        gradients=gradients, trusted=traced.trusted, device=capture.device, settings=traced.beside_gpu
    )
    variant = _load(plan, images, target, binding, ledger, weights)
    if options.quantize:
        ledger.add_weights(plan.stored_weights)
    ledger.add_variant(len(images) - len(backend_of(target).runtime_jobs()), fallbacks, capture.notes, bool(cached))
    return Compilation(variant, source, plan.written, capture.device.type, traced.trusted)


def may_run(plan: Plan, target: Target) -> bool:
    """Not if it uses AMX, and that fails its check on this machine."""
    if not plan.uses_amx:
        return True
    from firesteel.driver.amx_check import amx_works

    return amx_works(target)


def fallback_for(plan: Plan, traced: TracedVariant) -> TracedVariant | None:
    """What to plan instead, if this plan may not run."""
    if may_run(plan, traced.target):
        return None
    return traced._replace(target=traced.target.without_tiles(), early_entry=None)


def _gradients(source: Source, plan: Plan, grad_mode: bool, ledger: Ledger) -> "Gradients":
    from firesteel.gradients import Gradients

    dual, rounded = source.modes.dual_level >= 0, any(x.bits for x in plan.stored_weights)
    marked = source.signature.history.marked if source.signature.history else ()
    return Gradients(source.record, plan.written, grad_mode, dual, ledger.counts, rounded, marked)


def from_code(source: Source, options: Options, ledger: Ledger) -> Compilation | None:
    """A variant from a plan and images that were made for this firesteel and this CPU, if they may run here."""
    assert source.code is not None
    with ledger.stage("load"):
        plan, images = _unpack(source.code)
    if not may_run(plan, target := target_for(options)):
        return None
    variant = _load(plan, images, target, _binding(source, options, ledger), ledger)
    if options.quantize:
        ledger.add_weights(plan.stored_weights)
    ledger.add_variant(len(images) - 1, source.fallbacks, (), cached=True)
    return Compilation(variant, source, plan.written)


def _binding(source: Source, options: Options, ledger: Ledger) -> Binding:
    return Binding(source.signature, source.inputs, source.modes, options.freeze, ledger.add_note, ledger.library_calls)


def _load(
    plan: Plan, images: list[Image], target: Target, binding: Binding, ledger: Ledger, weights: Any = None
) -> Any:
    with ledger.stage("load"):
        variant = backend_of(target).load(plan, images, binding, weights)
    with ledger.stage("prepare"):
        if weights is None and _are_as_traced(plan, binding):
            variant.prepare(binding.inputs)
    return variant


def _start_workers_if_new(program: Any, target: Target) -> "build.Batch | None":
    """Load LLVM and build the entry point during tracing, unless the cache has met this program before."""
    key = cache.key_of("seen", _identity(program), repr(target))
    if cache.fetch(key) is not None:
        return None
    build.start_workers()
    cache.store(key, b"")
    return _submit_runtime(target)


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


def _submit_runtime(target: Target) -> "build.Batch":
    jobs = backend_of(target).runtime_jobs()
    return build.submit(jobs, ["the entry point"] * len(jobs))


def _plan_and_build(
    traced: TracedVariant, choices: Schedules, ledger: Ledger, checkpoint: Callable[..., None] | None
) -> tuple[Plan, list[Image], Any]:
    """With the weights, if a core is free to prepare them while the workers build."""
    from firesteel.build.workers import has_spare_core, shared_pool

    try:
        with ExitStack() as stack:
            begun = stack.enter_context(closing(build.HeadStart()))
            plan = _plan(traced.capture, traced.target, choices, begun, ledger, checkpoint)
            plan = _watching_all_weights(plan, traced.capture) if traced.findings else plan
            with ledger.stage("build"):
                images = stack.enter_context(building(plan, traced.target, traced.early_entry, begun))
            with ledger.stage("prepare"):
                is_ready = _are_as_traced(plan, traced.capture) and has_spare_core()
                weights = backend_of(traced.target).prepare(plan, traced.capture.inputs) if is_ready else None
            with ledger.stage("build"):
                built = images(checkpoint)
                if weights is None and _packed_elements(plan) > _LARGE_PACKING:
                    shared_pool().end_idle_workers()  # so that their memory and the weights' do not add up
                return plan, built, weights
    except BuildError as error:
        if not choices.used:
            raise
        choices.abandon(f"The tuned ones did not build: {str(error).splitlines()[0]}")
        choices.used = 0
    return _plan_and_build(traced._replace(early_entry=None), choices, ledger, checkpoint)


def _watching_all_weights(plan: Plan, capture: Capture) -> Plan:
    """Even a bias that kernels read in place can take a layer's input out of its calibrated range."""
    left_out = {*plan.written, *(at for _, at in plan.weights)}
    others = [at for at, spec in enumerate(capture.signature.inputs) if spec.weight and at not in left_out]
    return replace(plan, weights=(*plan.weights, *((-1 - at, at) for at in others)))  # no value has such a number


def _packed_elements(plan: Plan) -> int:
    return sum(math.prod(x.packing.shape) for x in plan.buffers if isinstance(x, Prepared) and x.packing)


def _plan(
    traced: Capture, target: Target, choices: Schedules, begun: "build.HeadStart", ledger: Ledger,
    checkpoint: Callable[..., None] | None,
) -> Plan:  # fmt: skip
    """Each kernel goes to the workers as soon as it has a schedule."""

    def choose(problem: Problem) -> Schedule:
        begun.add(Job(target, problem.kernel, schedule := choices(problem)))
        return schedule

    with ledger.stage("lower"):
        graph = traced.lower()
        build.start_workers(large=len(graph.nodes) > _LARGE_GRAPH)
    if checkpoint:
        checkpoint()
    with ledger.stage("optimize"):
        plan = backend_of(choices.adjusted(traced.fingerprint, target)).plan(graph, choose)
    return replace(plan, stored_weights=graph.stored_weights)


@contextmanager
def building(
    plan: Plan, target: Target, entry: "build.Batch | None" = None, begun: "build.HeadStart | None" = None
) -> Iterator[Callable[..., list[Image]]]:
    """Starts the workers, and yields a function that waits for the images: the runtime's, then the kernels'."""
    origins = {step.kernel: step.origin for step in plan.steps if isinstance(step, Launch) and step.origin}
    names = [f"kernel {at} ({origins[at]})" if at in origins else f"kernel {at}" for at in range(len(plan.kernels))]
    batches = [entry or _submit_runtime(target)]
    batches.append(build.submit([Job(target, kernel, schedule) for kernel, schedule in plan.kernels], names, begun))
    try:
        yield lambda progress=None: [image for batch in batches for image in batch.result(progress)]
    finally:
        for batch in batches:
            batch.cancel()


def _are_as_traced(plan: Plan, source: Binding | Capture) -> bool:
    """The weights may have changed during a background build, and then no call matches."""
    return all(fits(source.inputs[at], source.signature.inputs[at]) for _, at in plan.weights)


def _pack(plan: Plan, images: list[Image]) -> bytes:
    """The images stand for the kernels, whose expressions would be slow to decode."""
    return serial.dumps(replace(plan, kernels=())).encode() + b"\n" + cache.pack(images)


def _unpack(data: bytes) -> tuple[Plan, list[Image]]:
    plan, _, images = data.partition(b"\n")
    return serial.loads(plan), cache.unpack(images)
