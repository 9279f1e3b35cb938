"""Builds every kernel of a model for NVIDIA GPUs and checks the cubins. It needs Triton, and no GPU.

python -m tools.gpu_build
python -m tools.gpu_build resnet50_b128 --sm 90
"""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import click
import torch

from firesteel.backends import backend_of
from firesteel.bench.models import ModelError, load_model
from firesteel.bench.suite import expand_groups
from firesteel.capture.assembly import with_weights_in_place
from firesteel.capture.trace import capture
from firesteel.cli import BadInput
from firesteel.cli.output import print_table
from firesteel.driver.interpreter import compile_settings
from firesteel.errors import BuildError
from firesteel.ir.cubin import Cubin
from firesteel.ir.image import Job
from firesteel.ir.plan import Launch, Plan
from firesteel.ir.target import LIBRARIES, Target, gpu_target
from firesteel.tune.builder import build_uncached

HEADS = ("model", "GPU", "launches", "kernels", "build", "tensor cores", "registers", "spilled", "shared memory")


class Built(NamedTuple):
    plan: Plan
    cubins: list[Cubin]  # one for each of the plan's kernels


def build_for(target: Target, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Built:
    """The model is traced and never run. The workers build each kernel anew, whatever the cache holds."""
    return _build(_plan(target, model, args, kwargs), target)


def faults(built: Built) -> list[str]:
    found, contractions = [], _contractions(built)
    for at, cubin in enumerate(built.cubins):
        name = _name(built.plan, at)
        if cubin.spilled_bytes:
            found.append(f"{name} spills {cubin.spilled_bytes} bytes")
        if at in contractions and not cubin.tensor_cores:
            found.append(f"{name} has no tensor-core instruction")
    return found


def _plan(target: Target, model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Plan:
    with torch.no_grad(), compile_settings():
        traced = capture(model, args, kwargs, symbolic=lambda *_: False, strict=True)
        return backend_of(target).plan(with_weights_in_place(traced).lower())


def _build(plan: Plan, target: Target) -> Built:
    with compile_settings():
        images = build_uncached([Job(target, *pair) for pair in plan.kernels])
    cubins = []
    for at, image in enumerate(images):
        if isinstance(image, str):
            raise BuildError(f"Could not build {_name(plan, at)} for {target.cpu}: {image}")
        cubins.append(Cubin.of(image))
    return Built(plan, cubins)


def _launches(plan: Plan) -> list[Launch]:
    return [step for step in plan.steps if isinstance(step, Launch)]


def _name(plan: Plan, at: int) -> str:
    return f"kernel {at} ({next(step.origin for step in _launches(plan) if step.kernel == at) or 'a copy'})"


def _contractions(built: Built) -> list[int]:
    """The kernels that compute a convolution, a matrix product or attention, and not through a library."""
    anchors = [kernel.anchor for kernel, _ in built.plan.kernels]
    products = [at for at, anchor in enumerate(anchors) if anchor is not None and anchor.op in ("dot", "attention")]
    return [at for at in products if built.cubins[at].library is None]


def _figures(built: Built, target: Target, seconds: float) -> tuple[object, ...]:
    cubins, contractions = built.cubins, _contractions(built)
    shared = max((cubin.shared_bytes for cubin in cubins), default=0)
    return (
        len(_launches(built.plan)),
        len(cubins),
        f"{seconds:.1f} s",
        f"{sum(cubins[at].tensor_cores for at in contractions)} of {len(contractions)}",
        max((cubin.registers for cubin in cubins), default=0),
        f"{sum(cubin.spilled_bytes for cubin in cubins)} B",
        f"{shared / 1024:.0f} of {target.l1_bytes >> 10} KB",
    )


@click.command()
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option("--sm", "capabilities", type=click.IntRange(min=80), multiple=True, help="[default: 80 and 90]")
@click.option("--libraries", is_flag=True, help="Let cuBLAS and cuDNN stand in for templates, as a compile does.")
def main(models: tuple[str, ...], capabilities: tuple[int, ...], libraries: bool) -> None:
    """MODEL is named as for `firesteel bench`. The default is ResNet-50 and DenseNet-121 at batch 128 in float16.

    The exit status is 1 if a kernel spills, needs too much shared memory, or multiplies without tensor cores.
    """
    rows, problems = [], []
    for name in expand_groups(models or ["gpu"]):
        try:
            workload = load_model(name)
        except ModelError as error:
            raise BadInput(str(error)) from None
        for capability in capabilities or (80, 90):
            target = gpu_target(capability, [LIBRARIES] * libraries)
            plan, start = _plan(target, workload.model, workload.args, workload.kwargs), time.perf_counter()
            try:
                built = _build(plan, target)
            except BuildError as error:  # such as for want of shared memory
                problems.append(f"{name}: {error}")
                continue
            rows.append((name, target.cpu, *_figures(built, target, time.perf_counter() - start)))
            problems += [f"{name}, {target.cpu}: {fault}" for fault in faults(built)]
    print_table(HEADS, rows, left=(0, 1))
    for problem in problems:
        click.echo(problem, err=True)
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
