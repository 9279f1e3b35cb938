"""The default schedule of each kernel, from a model of the machine."""

from firesteel.ir.cost import Hints
from firesteel.ir.kernel import Kernel, Schedule
from firesteel.ir.target import Target
from firesteel.passes.schedules.contractions import attention_schedule, contraction_schedule
from firesteel.passes.schedules.loops import loop_schedule


def default_schedule(kernel: Kernel, target: Target, hints: Hints) -> Schedule:
    if target.is_gpu:
        from firesteel.passes.schedules.gpu import gpu_schedule

        return gpu_schedule(kernel, target, hints)
    anchor, tiled = kernel.anchor, None
    if anchor is not None and not kernel.ordered:
        if anchor.op == "dot":
            tiled = contraction_schedule(kernel, target, hints)
        elif anchor.op == "attention":
            tiled = attention_schedule(kernel, target, hints)
    return tiled or loop_schedule(kernel, target, hints)
