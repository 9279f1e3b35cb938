"""A kernel says what to compute, on numbered buffers; a schedule says how."""

from dataclasses import dataclass

from firesteel.ir.dtypes import DType
from firesteel.ir.index import Formula, Index
from firesteel.ir.node import walk
from firesteel.ir.scalar import ANCHORS, TRUE, Scalar


@dataclass(frozen=True, slots=True)
class Store:
    buffer: int
    address: Index
    value: Scalar
    combiner: str | None = None  # joins `value` with what the buffer holds
    when: Scalar = TRUE


@dataclass(frozen=True, slots=True)
class Kernel:
    """For each point of `axes`, evaluate every store's value and then do the stores.

    Points are independent, except along the axes in `ordered`, which run in order.

    On a CPU it becomes `void kernel(i64 begin, i64 end, ptr arguments)`, which does the tasks from
    `begin` up to `end`. The arguments are 64-bit words: each buffer's address, then each symbol's value.
    """

    axes: tuple[Formula, ...]
    stores: tuple[Store, ...]
    buffers: tuple[DType, ...]
    symbols: tuple[Formula, ...] = ()
    ordered: tuple[Formula, ...] = ()
    weights: tuple[int, ...] = ()  # the buffers that a schedule may ask to have repacked

    @property
    def expressions(self) -> list[Scalar | Index]:
        return [part for store in self.stores for part in (store.value, store.address, store.when)]

    @property
    def anchor(self) -> Scalar | None:
        """The contraction, attention, scan or sort that the rest is fused around."""
        found = [node for node in walk(self.expressions) if node.op in ANCHORS]
        return found[-1] if found else None


@dataclass(frozen=True, slots=True)
class Schedule:
    """The choices that change a kernel's speed and never its meaning. Each algorithm reads its own."""

    algorithm: str = "loops"  # loops, scan, sort, matmul, winograd or attention
    vector_axis: int = -1  # the position in `Kernel.axes` of the axis across the lanes, if any
    lanes: int = 1
    rows: int = 1  # of a register tile
    vectors: int = 1  # in each row of a register tile
    row_block: int = 1  # tiles of rows in one task
    column_block: int = 1  # tiles of columns in one task
    depth_block: int = 0  # steps of a sum between visits to its partial result; 0 for all
    task_axes: int = 0  # how many of the outer loops are spread over tasks
    columns_first: bool = False  # whether neighbouring tasks share columns rather than rows
    packed: bool = False  # whether the weight is stored as the tiles read it
    prefetch: bool = False
    winograd: int = 0  # the side of an output tile
    parallel: bool = False


@dataclass(frozen=True, slots=True)
class Packing:
    """How to store a weight for a contraction.

    View the source with `shape`, `strides` and `offset`: the axes are (batch..., depth..., column).
    With `winograd`, they are (batch..., 3, 3, depth, column), and the two 3s become the two sides of
    the transformed filter. Pad the columns with zeros to a multiple of `panel`, and store the result
    as (batch..., column // panel, depth..., column % panel), in `dtype`.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    batch_axes: int
    panel: int
    dtype: DType
    winograd: int = 0
