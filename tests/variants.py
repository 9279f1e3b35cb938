"""One variant of a program, with nothing around it to compile another."""

import torch

from firesteel import build
from firesteel.backends import backend_of
from firesteel.capture.trace import capture
from firesteel.driver.host import resolve_target
from firesteel.ir.image import Job
from firesteel.runtime.variant import Variant

MISS = object()


def variant_of(program, *args, dynamic=False, weights=(), trusted=False, freeze=False, **kwargs):
    """Its function returns `MISS` for a call that it does not answer."""
    target = resolve_target(None, torch.get_num_threads())
    traced = capture(program, args, kwargs, symbolic=lambda *_: dynamic, weights=weights, strict=False)
    plan = backend_of(target).plan(traced.lower())
    jobs = [Job(resolve_target(None, 1)), *(Job(target, *kernel) for kernel in plan.kernels)]
    entry, *images = build.submit(jobs, [f"job {at}" for at in range(len(jobs))]).result()
    variant = Variant(plan, traced.signature, images, entry, traced.inputs, trusted=trusted, freeze=freeze)
    variant.on_miss = lambda *_, **__: MISS
    return variant
