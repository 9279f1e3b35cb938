"""How a kernel is cut into the blocks of a GPU.

| algorithm | one block does |
| --- | --- |
| `tiles` | `rows` points of the first `task_axes` axes; it takes `lanes` at once of the other axes and of long sums |
| `squares` | `rows` points of the first `task_axes` axes by `lanes` of the others, for a transposition |
| `running` | `rows` lines of a scan, in steps of `lanes` |
| `in_order` | `rows` points of the axes that are independent, and the ordered ones step by step |
| `products` | `rows` by `lanes` of a contraction whose column is `vector_axis`, in steps of `depth_block` |
| `flash` | attention for `rows` queries, in steps of `depth_block` keys |
| `library` | the epilogue, as `tiles` does it, of a contraction that cuBLAS or cuDNN computes |

`rows`, `lanes` and `depth_block` are powers of two. A `packed` weight has each column's elements side by side.
"""

from collections.abc import Sequence

from firesteel.ir.dtypes import BF16, F16, F32, F64, I32, I64
from firesteel.ir.index import Formula, Index, ceildiv, high, product
from firesteel.ir.kernel import GPU_ALGORITHMS, Kernel, Schedule
from firesteel.ir.scalar import Scalar
from firesteel.ir.tiling import as_half, attention_of, contraction_of, running_axis

TILES, SQUARES, RUNNING, IN_ORDER, PRODUCTS, FLASH, LIBRARY = GPU_ALGORITHMS
SMALLEST_DOT = 16  # the least side of a tile that tensor cores take
# The dtypes for which each combiner has an atomic instruction.
ATOMIC = {"add": (F16, BF16, F32, F64, I32, I64), "min": (F32, F64, I32, I64), "max": (F32, F64, I32, I64)}

Variables = Sequence[Formula]


def covering(count: Index, most: int = 1 << 62) -> int:
    """The least power of two that holds `count`, or `most`."""
    return 1 << (int(min(high(count), most)) - 1).bit_length()


def count_of(variables: Variables) -> Index:
    return product(variable.extent for variable in variables)


def laid_out(variables: Variables, size: int) -> tuple[Variables, Variables]:
    """Split `variables` into those fixed within a tile of `size` points and the last few, which the tile spans."""
    cut = len(variables)
    while cut and size > 1:
        cut -= 1
        count = count_of(variables[cut:])
        if isinstance(count, int) and (count % size == 0 or count >= 16 * size):
            break
    return variables[:cut], variables[cut:]


def turns(variables: Variables, size: int) -> Index:
    """How many tiles of `size` points cover `variables`."""
    fixed, spread = laid_out(variables, size)
    return count_of(fixed) * ceildiv(count_of(spread), size)


def split_axes(kernel: Kernel, schedule: Schedule) -> tuple[Variables, Variables]:
    """The axes that are spread over blocks, and those that each block loops over."""
    if schedule.algorithm not in (RUNNING, IN_ORDER):
        return kernel.axes[: schedule.task_axes], kernel.axes[schedule.task_axes :]
    serial = kernel.ordered if schedule.algorithm == IN_ORDER else (running_axis(kernel),)
    return [axis for axis in kernel.axes if axis not in serial], [axis for axis in kernel.axes if axis in serial]


def block_grid(kernel: Kernel, schedule: Schedule) -> list[tuple[Variables, int]]:
    """Groups of axes, each with its tile size. The last group varies fastest from block to block."""
    if schedule.algorithm == PRODUCTS:
        contraction = contraction_of(kernel, schedule.vector_axis)
        return [(contraction.batch, 1), (contraction.rows, schedule.rows), ((contraction.column,), schedule.lanes)]
    if schedule.algorithm == FLASH:
        parts = attention_of(kernel)
        assert parts is not None
        features = max(SMALLEST_DOT, covering(parts.feature.extent))
        return [(parts.batch, 1), ((parts.query,), schedule.rows), ((parts.feature,), features)]
    outer, inner = split_axes(kernel, schedule)
    return [(outer, schedule.rows), *[(inner, schedule.lanes)] * (schedule.algorithm == SQUARES)]


def block_count(kernel: Kernel, schedule: Schedule) -> Index:
    return product(turns(*group) for group in block_grid(kernel, schedule))


def allows_tf32(dot: Scalar) -> bool:
    return any(operand.op == "tf32" for operand in dot.args[:2])


def narrowest(*operands: Scalar) -> Sequence[Scalar]:
    """The factors of a product as they go into tensor cores: in 16 bits, if all are widened from one such type."""
    operands = tuple(operand.args[0] if operand.op == "tf32" else operand for operand in operands)
    for dtype in (F16, BF16):
        halves = [half for operand in operands if (half := as_half(operand, dtype)) is not None]
        if len(halves) == len(operands):
            return halves
    return operands
