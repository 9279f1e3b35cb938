"""A kernel and its schedule as a Triton module."""

from dataclasses import replace

from firesteel.cuda.arithmetic import COMBINING
from firesteel.cuda.flash import emit_flash
from firesteel.cuda.frame import BlockFrame
from firesteel.cuda.loops import emit_in_order, emit_running, emit_squares, emit_tiles
from firesteel.cuda.products import emit_products
from firesteel.ir import scalar
from firesteel.ir.cubin import FUNCTION, Cubin
from firesteel.ir.grid import FLASH, IN_ORDER, LIBRARY, PRODUCTS, RUNNING, SQUARES, TILES
from firesteel.ir.kernel import Kernel, Schedule, stores_reading
from firesteel.ir.library import library_call
from firesteel.ir.target import Target

ALGORITHMS = {
    TILES: emit_tiles,
    SQUARES: emit_squares,
    RUNNING: emit_running,
    IN_ORDER: emit_in_order,
    PRODUCTS: emit_products,
    FLASH: emit_flash,
    LIBRARY: emit_tiles,
}
# `runtime/gpu/interpreter.py` substitutes its own versions of what is imported by name.
_HEADER = """import triton
import triton.language as tl
from triton.language import associative_scan, fma, reduce
from triton.language.extra import libdevice"""


def emit_kernel(kernel: Kernel, schedule: Schedule, target: Target) -> Cubin:
    """The kernel's Triton source, as a `Cubin` that is not yet compiled."""
    call = None
    if schedule.algorithm == LIBRARY:
        library, anchor = library_call(kernel, schedule.vector_axis, target), kernel.anchor
        assert library is not None and anchor is not None
        call, (result,) = library.call, library.call.results
        assert result is not None
        stores = stores_reading(kernel, scalar.load(result.source, result.dtype, library.address).to(anchor.dtype))
        kernel = replace(kernel, stores=tuple(stores), buffers=(*kernel.buffers, result.dtype))
    frame = BlockFrame(kernel, schedule.lanes if schedule.algorithm == TILES else 1)
    ALGORITHMS[schedule.algorithm](frame, kernel, schedule)
    parameters = [f"b{at}" for at in range(len(kernel.buffers))] + [f"s{at}" for at in range(len(kernel.symbols))]
    main = _function(FUNCTION, parameters, frame.code.lines)
    used = [name for name in COMBINING if f"combine_{name}" in main]
    helpers = [_function(f"combine_{name}", ["a", "b"], [f"return {COMBINING[name]}"]) for name in used]
    return Cubin("\n\n\n".join([_HEADER, *helpers, main]) + "\n", kernel.buffers, kernel.symbols, schedule.warps, call)


def _function(name: str, parameters: list[str], lines: list[str]) -> str:
    return "\n    ".join([f"@triton.jit\ndef {name}({', '.join(parameters)}):", *lines])
