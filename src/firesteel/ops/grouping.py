"""Rows in groups, as a mixture of experts has them: counting each group, and multiplying it by a matrix of its own."""

from firesteel.ir import scalar
from firesteel.ir.calls import Failure
from firesteel.ir.dtypes import BYTES, F32, F64, HALVES, I32, I64
from firesteel.ir.index import Index, indirect
from firesteel.ir.scalar import Scalar, maximum, minimum, where
from firesteel.ops import builder
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, converted, holds, reduction, require, same
from firesteel.ops.indexing import running_total
from firesteel.ops.matmul import contract
from firesteel.ops.registry import rule

ALIGNMENT = 16  # bytes: eager refuses operands whose strides are no multiple of it, and pads its result's rows
TALLEST_BLOCK = 8  # rows
LARGEST_BOUND = 1 << 60  # so that a bound's distance from a value, times the bins, is finite in float32
_DISORDERED = Failure("RuntimeError", "the offsets of the groups must not be negative, nor decrease")


@rule("histc")
def histc(x: Array, bins: int = 100, min: float = 0, max: float = 0) -> Array:
    require(x.dtype in (F32, F64) and not builder.on_gpu(), "it takes float32 or float64, on the CPU")
    require(all(type(bound) in (int, float) and abs(bound) < LARGEST_BOUND for bound in (min, max)), "bad range")
    low, high = scalar.const(min, x.dtype), scalar.const(max, x.dtype)
    require(bins > 0 and low.value < high.value, "the range depends on the data")

    def bin_of(*at: Index) -> list[Index]:
        """What is out of range goes to one more bin."""
        value = x.at(*at)
        is_within = (value >= low) & (value <= high)
        own = ((where(is_within, value, low) - low) * bins / (high - low)).to(I64)
        return [indirect(where(is_within, minimum(own, bins - 1), bins), bins + 1)]

    counts = builder.overwrite(compute((bins + 1,), I64, lambda _: 0), x.shape, bin_of, lambda *_: 1, "add")
    return compute((bins,), x.dtype, counts.at)


@rule("_grouped_mm")
def grouped_mm(
    x: Array, matrices: Array, offs: Array | None = None, bias: Array | None = None, out_dtype: str | None = None
) -> Array:
    """Group `g` is the rows up to `offs[g]`. Eager leaves those after the last group uninitialised."""
    require(not builder.on_gpu(), "on a GPU, PyTorch multiplies the groups")
    require((x.rank, matrices.rank) == (2, 3) and offs is not None and bias is None, "it takes rows in groups")
    assert offs is not None
    require(x.dtype == matrices.dtype == (out_dtype or x.dtype) in (F32, *HALVES), "the operands need one float dtype")
    (rows, depth), (groups, _, columns), unit = x.shape, matrices.shape, ALIGNMENT // BYTES[x.dtype]
    require(offs.dtype == I32 and builder.same_shape(offs.shape, [groups]), "each group needs an int32 offset")
    require(same(depth, matrices.shape[1]) and 0 not in (*x.shape, *matrices.shape), "the shapes do not multiply")
    steps = [_leading_stride(x), _leading_stride(matrices), matrices.strides[0], columns]
    require(all(same(step % unit, 0) for step in steps), f"the rows must be multiples of {ALIGNMENT} bytes")

    def start(group: Index) -> Scalar:
        return where(scalar.from_index(group) > 0, offs.at(indirect(scalar.from_index(group) - 1, groups)).to(I64), 0)

    builder.check((groups,), lambda group: start(group) <= offs.at(group).to(I64), _DISORDERED)
    group_of = _owners(offs, rows)

    def product(blocks: Array, owners: Array) -> Array:
        def factors(at: tuple[Index, ...], k: tuple[Index, ...]) -> tuple[Scalar, Scalar]:
            return blocks.at(*at[:-1], *k), matrices.at(indirect(owners.at(at[0]), groups), *k, at[-1])

        return converted(contract((*blocks.shape[:-1], columns), x.dtype, (depth,), factors), x.dtype)

    # A block of rows shares the reading of a matrix. Each group is padded to whole blocks, which at most doubles them.
    shift = (max(1, min(TALLEST_BLOCK, builder.hint(rows) // builder.hint(groups)))).bit_length() - 1
    if (height := 1 << shift) == 1:
        return product(x, group_of)

    def block_count(group: Index) -> Scalar:
        return (maximum(minimum(offs.at(group).to(I64), rows) - start(group), 0) + (height - 1)) >> shift

    counts = compute((groups,), I64, block_count)
    ends, most = running_total(counts), (rows + groups * (height - 1)) // height
    padding = compute((groups,), I64, lambda group: (ends.at(group) - counts.at(group)) * height - start(group))
    owners = _owners(ends, most)

    def padded(block: Index, row: Index, k: Index) -> Scalar:
        source = scalar.from_index(block * height + row) - padding.at(indirect(owners.at(block), groups))
        return x.at(indirect(source, rows), k)

    products = product(compute((most, height, depth), x.dtype, padded, stored=True), owners)

    def unpadded(row: Index, column: Index) -> Scalar:
        place = scalar.from_index(row) + padding.at(indirect(group_of.at(row), groups))
        return products.at(indirect(place >> shift, most), indirect(place & (height - 1), height), column)

    return compute((rows, columns), x.dtype, unpadded)


def _owners(ends: Array, count: Index) -> Array:
    """For each of `count` places, the first group that ends after it."""

    def owner(place: Index) -> Scalar:
        return reduction("add", ends.shape, lambda at: (ends.at(at).to(I64) <= scalar.from_index(place)).to(I64))

    return compute((count,), I64, owner, stored=True)


def _leading_stride(x: Array) -> Index:
    """The distance between the columns of a matrix, or else between its rows, one of which must be contiguous."""
    (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
    if down == 1 and holds(across >= rows):
        return across
    require(across == 1 and holds(down >= columns), "the rows or the columns must be contiguous")
    return down
