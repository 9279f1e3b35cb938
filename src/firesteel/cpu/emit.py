"""A kernel and its schedule as LLVM IR."""

from firesteel.cpu.frame import Frame
from firesteel.cpu.point import Point
from firesteel.cpu.schedule import CpuSchedule
from firesteel.errors import BuildError
from firesteel.ir.kernel import Kernel
from firesteel.ir.schedule import Schedule
from firesteel.ir.target import Target

MOST_SCRATCH_BYTES = 4 << 20  # half of the stack that kernels run on


def emit_kernel(kernel: Kernel, schedule: Schedule, target: Target) -> str:
    assert isinstance(schedule, CpuSchedule)
    if (size := schedule.scratch_bytes(kernel)) > MOST_SCRATCH_BYTES:
        raise BuildError(f"it needs {size} bytes of scratch memory, and a thread has {MOST_SCRATCH_BYTES}")
    frame = Frame(kernel, target)
    scratch = {name: frame.scratch(*block) for name, block in schedule.blocks(kernel).items()}
    schedule.emit(Point(frame), kernel, scratch)
    return frame.code.module()
