"""A kernel and its schedule as a Triton module."""

from firesteel.cuda.arithmetic import COMBINING
from firesteel.cuda.schedule import GpuSchedule
from firesteel.ir.cubin import FUNCTION, Cubin
from firesteel.ir.kernel import Kernel
from firesteel.ir.target import Target

# `runtime/gpu/interpreter.py` substitutes its own versions of what is imported by name.
_HEADER = """import triton
import triton.language as tl
from triton.language import associative_scan, fma, reduce
from triton.language.extra import libdevice"""


def emit_kernel(kernel: Kernel, schedule: GpuSchedule, target: Target) -> Cubin:
    """The kernel's Triton source, as a `Cubin` that is not yet compiled."""
    call, kernel = schedule.split(kernel, target)
    schedule.emit(frame := schedule.frame(kernel), kernel)
    parameters = [f"b{at}" for at in range(len(kernel.buffers))] + [f"s{at}" for at in range(len(kernel.symbols))]
    main = _function(FUNCTION, parameters, frame.code.lines)
    used = [name for name in COMBINING if f"combine_{name}" in main]
    helpers = [_function(f"combine_{name}", ["a", "b"], [f"return {COMBINING[name]}"]) for name in used]
    return Cubin("\n\n\n".join([_HEADER, *helpers, main]) + "\n", kernel.buffers, kernel.symbols, schedule.warps, call)


def _function(name: str, parameters: list[str], lines: list[str]) -> str:
    return "\n    ".join([f"@triton.jit\ndef {name}({', '.join(parameters)}):", *lines])
