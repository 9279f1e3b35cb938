"""Plain loops whose two innermost axes run as one, where short rows would leave lanes empty through a long formula.

What is read at the same place in every row, such as a broadcast vector, is then gathered.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar, Self

from firesteel.cpu.algorithms.loops import Loops, vectorised
from firesteel.cpu.point import Point
from firesteel.cpu.schedule import Choices
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Index, rejoin, var
from firesteel.ir.kernel import Kernel, rebuilt, transformed
from firesteel.ir.lanes import lanes_for
from firesteel.ir.node import walk
from firesteel.ir.scalar import BINDERS
from firesteel.ir.schedule import Problem
from firesteel.ir.target import Target

LONGEST_ROW = 4  # vectors
WORTH_IT = 0.93  # of the instructions


@frozen
class Flattened(Loops):
    """Its fields are those of `Loops`, for the flattened kernel."""

    algorithm: ClassVar[str] = "flattened"

    @classmethod
    def default(cls, problem: Problem) -> Self | None:  # type: ignore[override]
        kernel, target, _ = problem
        if not cls().suits(kernel, target):
            return None
        extent, lanes = kernel.axes[-1].extent, lanes_for(kernel.expressions, target.vector_bytes)
        if extent % lanes == 0 or extent > LONGEST_ROW * lanes:
            return None
        flat = problem._replace(kernel=_flattened(kernel))
        if vectorised(flat)[0] > WORTH_IT * vectorised(problem)[0]:
            return None
        plain = Loops.default(flat)
        return cls(*(getattr(plain, name) for name in plain.__match_args__))

    def suits(self, kernel: Kernel, target: Target) -> bool:
        is_map = not kernel.ordered and not any(node.op in BINDERS for node in walk(kernel.expressions))
        return is_map and len(kernel.axes) > 1 and isinstance(kernel.axes[-1].extent, int)

    def plain(self) -> Loops:
        return Loops(*(getattr(self, name) for name in self.__match_args__))

    def task_grid(self, kernel: Kernel) -> tuple[Index, ...]:
        return self.plain().task_grid(_flattened(kernel))

    def choices(self, problem: Problem) -> Choices:
        return self.nest_choices(problem._replace(kernel=_flattened(problem.kernel)))

    def repaired(self, problem: Problem) -> Self:
        return self.filled(_flattened(problem.kernel))

    def emit(self, point: Point, kernel: Kernel, scratch: Mapping[Any, int]) -> None:
        self.plain().emit(point, _flattened(kernel), scratch)


@lru_cache(maxsize=2)
def _flattened(kernel: Kernel) -> Kernel:
    *others, outer, inner = kernel.axes
    both: Any = var("flat", outer.extent * inner.extent)

    def change(node: Any, args: list[Any]) -> Any:
        return rejoin(rebuilt(node, args)) if node.op == "sum" else rebuilt(node, args)

    stores = transformed(kernel, change, {outer: both // inner.extent, inner: both % inner.extent})
    return replace(kernel, axes=(*others, both), stores=stores)
