"""From a program's variants to a shared library: plan each for every target, build its kernels, store its weights."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from firesteel import build
from firesteel.api.flattening import Flat, flattened, is_dense
from firesteel.api.holding import Holdings
from firesteel.api.saving import standalone_variants, traced_again
from firesteel.driver import exclusion
from firesteel.driver.compilation import Source
from firesteel.driver.host import resolve_target, runnable_targets, target_for
from firesteel.driver.interpreter import compile_settings, on_a_large_stack
from firesteel.driver.options import Options
from firesteel.driver.specialization import parameter_names
from firesteel.errors import UnsupportedError
from firesteel.export import library
from firesteel.export.instructions import Planned
from firesteel.export.targets import BFLOAT16, targets_named
from firesteel.export.weights import WeightsFile
from firesteel.ir.image import Job
from firesteel.ir.index import dense_strides
from firesteel.ir.plan import External, Plan
from firesteel.ir.target import CUDA, DOTS, TARGETS, Target
from firesteel.saved.saving import uses_gpu

if TYPE_CHECKING:
    from firesteel.api.compiled import Compiled

_MOST_THREADS = 1024


class Request(NamedTuple):
    """The arguments of `export`, once they are checked."""

    refusal: str  # how an error begins
    folder: Path
    name: str
    targets: list[Target] | None
    threads: int

    @staticmethod
    def of(
        title: str, folder: str | os.PathLike[str], name: str, targets: Sequence[str] | None, threads: int | None
    ) -> "Request":
        library.check_name(name)
        if threads is not None and not (type(threads) is int and 1 <= threads <= _MOST_THREADS):
            raise ValueError(f"threads={threads!r} is not valid. Give a count from 1 to {_MOST_THREADS}.")
        named = None if targets is None else targets_named(targets)
        return Request(f"{title} cannot be exported", Path(folder), name, named, threads or torch.get_num_threads())


def export_compiled(
    program: "Compiled", folder: str | os.PathLike[str], name: str, targets: Sequence[str] | None, threads: int | None
) -> dict[str, Path]:
    request = Request.of(program._name(), folder, name, targets, threads)
    sources = standalone_variants(program, request.refusal)
    with exclusion.compiling(), compile_settings():
        sources = [_for_dense_arguments(program, source, request.refusal) for source in sources]
    return export(request, sources, parameter_names(program._callable()), program._options)


def _for_dense_arguments(program: "Compiled", source: Source, refusal: str) -> Source:
    """A variant for slices, other layouts or overlapping arguments is traced again, as C passes none of those."""
    specs, supplied = list(source.signature.inputs), source.signature.supplied()
    if all(is_dense(specs[at]) and not specs[at].anchor for at in supplied):
        return source
    for at in supplied:
        specs[at] = replace(specs[at], strides=dense_strides(specs[at].shape), anchor=None)
    dense = source._replace(signature=replace(source.signature, inputs=tuple(specs)))
    return traced_again(program, dense, refusal) or source


def export(request: Request, sources: Sequence[Source], names: Sequence[str], options: Options) -> dict[str, Path]:
    """`names` are those of the positional parameters."""
    try:
        if options.target == CUDA or any(map(uses_gpu, sources)):
            raise UnsupportedError("it is compiled for a GPU, and a library runs only on a CPU")
        with exclusion.compiling(), compile_settings(), torch.no_grad():
            on_a_large_stack(lambda: _write(request, sources, names, replace(options, strict=False)))
    except UnsupportedError as error:
        raise UnsupportedError(f"{request.refusal}: {str(error).rstrip('.')}.") from None
    return {role: request.folder / file for role, file in library.file_names(request.name).items()}


def _write(request: Request, sources: Sequence[Source], names: Sequence[str], options: Options) -> None:
    interface, variants = flattened(sources, names, options)
    plans: dict[Target, list[Plan]] = {}
    for target in request.targets or [target_for(options).without_tiles()]:
        target = replace(_tuned_like_this_cpu(target), threads=request.threads, winograd=options.winograd)
        planned = [variant.plan(target) for variant in variants]
        if not request.targets and not any(map(_multiplies_bfloat16, planned)):
            target = target.without(BFLOAT16)  # so that it runs on more CPUs
        plans[target] = planned
    triple = next(iter(plans)).triple
    jobs = [Job(next(x for x in TARGETS.values() if x.triple == triple), exported=True)]
    jobs += [
        Job(target, *kernel, exported=True) for target, each in plans.items() for x in each for kernel in x.kernels
    ]
    images = build.build(jobs, ["the C interface", *(f"a kernel for {job.target.name}" for job in jobs[1:])])
    objects = (image.code for image in images)
    runtime = next(objects)
    with library.replacing(request.folder, request.name) as files:
        weights = WeightsFile(files["weights"])
        holdings = Holdings(
            weights, [(x.source, plan) for each in plans.values() for x, plan in zip(variants, each, strict=True)]
        )
        builds = {
            target: [
                _planned(variant, plan, [next(objects) for _ in plan.kernels], holdings)
                for variant, plan in zip(variants, each, strict=True)
            ]
            for target, each in plans.items()
        }
        library.write(files, request.name, interface, builds, runtime, weights)


def _tuned_like_this_cpu(target: Target) -> Target:
    """With its cache sizes and costs, if it runs the target. They enable no instruction."""
    if target.name not in runnable_targets():
        return target
    return replace(resolve_target(target.name, target.threads), features=target.features)


def _multiplies_bfloat16(plan: Plan) -> bool:
    dots = (DOTS.get(getattr(schedule, "instruction", "")) for _, schedule in plan.kernels)
    return any(dot and dot.feature == BFLOAT16 for dot in dots)


def _planned(variant: Flat, plan: Plan, objects: Sequence[bytes], holdings: Holdings) -> Planned:
    ports = variant.ports
    given = {at: ports[x.position] for at, x in enumerate(plan.buffers) if type(x) is External and x.position in ports}
    written = frozenset(ports[position] for position in plan.written if position in ports)
    return Planned(
        plan, objects, variant.inputs, variant.numbers, variant.guards, variant.fixed,
        variant.source.signature.conditions, given, written, holdings.store(variant.source, plan),
    )  # fmt: skip
