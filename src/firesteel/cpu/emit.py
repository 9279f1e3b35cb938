"""A kernel and its schedule as LLVM IR."""

from firesteel.cpu.attention import emit_attention
from firesteel.cpu.frame import Frame
from firesteel.cpu.loops import emit_loops, emit_scan, emit_window
from firesteel.cpu.matmul import emit_matmul
from firesteel.cpu.point import Point
from firesteel.cpu.sorting import emit_sort
from firesteel.cpu.transposing import emit_transposing
from firesteel.cpu.winograd import emit_winograd
from firesteel.ir.kernel import Kernel, Schedule
from firesteel.ir.target import Target

ALGORITHMS = {
    "loops": emit_loops,
    "window": emit_window,
    "transposing": emit_transposing,
    "scan": emit_scan,
    "sort": emit_sort,
    "matmul": emit_matmul,
    "winograd": emit_winograd,
    "attention": emit_attention,
}


def emit_kernel(kernel: Kernel, schedule: Schedule, target: Target) -> str:
    frame = Frame(kernel, target)
    ALGORITHMS[schedule.algorithm](Point(frame), kernel, schedule)
    return frame.code.module()
