"""The schedules that are worth measuring for a kernel on a GPU, with the best guess first."""

from collections.abc import Iterator

from firesteel.cuda.algorithms import Flash, Library, Products
from firesteel.cuda.algorithms.loops import loop_candidates
from firesteel.cuda.schedule import GpuSchedule
from firesteel.ir.cost import guess, points
from firesteel.ir.dtypes import F32
from firesteel.ir.schedule import Problem
from firesteel.ir.tiling import Contraction, column_axis, contraction_of, narrowest

WORTH_LIBRARY = 1 << 24  # multiply-adds


def candidates(problem: Problem) -> Iterator[GpuSchedule]:
    kernel, _, hints = problem
    anchor = None if kernel.anchor is None or kernel.ordered else kernel.anchor.op
    if anchor == "dot" and (axis := column_axis(kernel, hints)) is not None:
        return _contraction(problem, axis)
    if anchor == "attention" and (tiled := list(Flash.candidates(problem))):
        return iter(tiled)
    return loop_candidates(problem)


def _contraction(problem: Problem, axis: int) -> Iterator[GpuSchedule]:
    kernel, _, hints = problem
    dot, plain, library = contraction_of(kernel, axis), loop_candidates(problem), Library.candidates(problem, axis)
    tiled = Products.candidates(problem, axis) if dot.node.dtype == F32 else []
    large = points([*kernel.axes, *dot.depth], hints) >= WORTH_LIBRARY
    # Tensor cores gain nothing on a vector, or on a sum of a few terms.
    if not tiled or dot.row_count == 1 or dot.depth_count in range(8):
        yield from [*library, *plain] if large and not tiled else [*plain, *library, *tiled[:2]]
    elif large and _suits_library(problem, dot, tiled[0]):
        yield from [*library, *tiled]
    else:
        yield from [tiled[0], *library, *tiled[1:]]


def _suits_library(problem: Problem, dot: Contraction, best: Products) -> bool:
    """Whether the library wins. The template must round TF32's operands itself, and gives a sum to one block."""
    kernel, target, hints = problem
    wide = narrowest(dot.left, dot.right)[0].dtype == F32
    return wide or (4 * guess(best.task_count(kernel), hints) < target.threads and points(dot.depth, hints) > 4096)
