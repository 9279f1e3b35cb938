"""What an algorithm for a GPU provides: its blocks and its code. Each also lists its candidates for a kernel."""

from firesteel.cuda.frame import BlockFrame
from firesteel.cuda.grid import Variables, turns
from firesteel.ir.calls import EagerCall
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Index, product
from firesteel.ir.kernel import Kernel
from firesteel.ir.schedule import Schedule
from firesteel.ir.target import Target

Grid = list[tuple[Variables, int]]


@frozen
class GpuSchedule(Schedule):
    rows: int = 1  # of a block's tile
    lanes: int = 1  # its other side
    warps: int = 4  # of one block
    stages: int = 1  # iterations of a loop whose loads are in flight at once

    def block_grid(self, kernel: Kernel) -> Grid:
        """Groups of axes, each with its tile size. The last group varies fastest from block to block."""
        raise NotImplementedError

    def emit(self, frame: BlockFrame, kernel: Kernel) -> None:
        raise NotImplementedError

    def frame(self, kernel: Kernel) -> BlockFrame:
        return BlockFrame(kernel, 1)

    def split(self, kernel: Kernel, target: Target) -> tuple[EagerCall | None, Kernel]:
        """What PyTorch runs first, if anything, and the kernel that is left to emit."""
        return None, kernel

    def task_count(self, kernel: Kernel) -> Index:
        return product(turns(*group) for group in self.block_grid(kernel))
