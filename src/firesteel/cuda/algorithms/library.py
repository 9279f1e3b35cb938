"""A contraction that cuBLAS or cuDNN computes, and then its epilogue as a map."""

from dataclasses import replace
from typing import ClassVar, Self

from firesteel.cuda.algorithms.loops import Tiles
from firesteel.cuda.frame import BlockFrame
from firesteel.cuda.library import library_call
from firesteel.ir import scalar
from firesteel.ir.calls import EagerCall
from firesteel.ir.frozen import frozen
from firesteel.ir.kernel import Kernel, stores_reading
from firesteel.ir.schedule import Problem
from firesteel.ir.target import LIBRARIES, Target


@frozen
class Library(Tiles):
    algorithm: ClassVar[str] = "library"

    vector_axis: int = -1  # the position of the column in `Kernel.axes`

    @classmethod
    def candidates(cls, problem: Problem, axis: int) -> list[Self]:
        kernel, target, _ = problem
        usable = target.has(LIBRARIES) and library_call(kernel, axis, target)
        return [replace(cls.for_map(problem), vector_axis=axis)] if usable else []

    def frame(self, kernel: Kernel) -> BlockFrame:
        return BlockFrame(kernel, 1)

    def split(self, kernel: Kernel, target: Target) -> tuple[EagerCall, Kernel]:
        library, anchor = library_call(kernel, self.vector_axis, target), kernel.anchor
        assert library is not None and anchor is not None
        (result,) = library.call.results
        assert result is not None
        stores = stores_reading(kernel, scalar.load(result.source, result.dtype, library.address).to(anchor.dtype))
        return library.call, replace(kernel, stores=tuple(stores), buffers=(*kernel.buffers, result.dtype))
