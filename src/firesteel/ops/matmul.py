"""Products of matrices and vectors."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from firesteel.ir import dtypes, scalar
from firesteel.ir.dtypes import BOOL, FLOATS, I8, I32, U8, DType
from firesteel.ir.index import Index, Shape
from firesteel.ir.scalar import Scalar
from firesteel.ops import builder, strides
from firesteel.ops.activations import gelu
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, converted, require, same
from firesteel.ops.folding import Fold
from firesteel.ops.promotion import Argument, category, dtype_of, element, require_fits, wide
from firesteel.ops.registry import rule
from firesteel.ops.spatial import with_axis

# Maps a result's coordinates and its summation variables to the two factors of one term.
Factors = Callable[[Shape, Shape], tuple[Scalar, Scalar]]


def contract(
    shape: Sequence[Index], dtype: DType, depths: Sequence[Index], factors: Factors, innermost: int | None = None
) -> Array:
    """Sums of products over `depths`, in the widened `dtype`. The second factor is the weight, if either is."""

    def body(*coords: Index) -> Scalar:
        variables = builder.loops(depths)
        a, b = map(wide, factors(coords, variables))
        return scalar.dot(a, b, *variables) if dtype in FLOATS else scalar.reduce("add", a * b, *variables)

    return compute(shape, dtypes.widened(dtype), body, innermost=innermost)


def _require_operands(*operands: Array) -> None:
    require(all(x.dtype == operands[0].dtype != BOOL for x in operands), "the operands need one numeric dtype")
    require(operands[0].dtype in FLOATS or not builder.on_gpu(), "on a GPU, eager multiplies only matrices of floats")


def _depths(left: Index, right: Index) -> Shape:
    """They are equal, but a flattened image has a formula where its weight has a number."""
    return (right if isinstance(right, int) else left,)


def _product(a: Array, b: Array) -> Array:
    """`a @ b`, not yet rounded to a 16-bit type."""
    _require_operands(a, b)
    require(a.rank > 0 and b.rank > 0, "the operands need at least one axis")
    depth, rows, columns = a.shape[-1], a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    require(same(depth, inner := b.shape[-1 - len(columns)]), "the inner sizes differ")
    batch = strides.broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def factors(coords: Shape, k: Shape) -> tuple[Scalar, Scalar]:
        split = len(batch) + len(rows)
        return a.at(*coords[:split], *k), b.at(*coords[: len(batch)], *k, *coords[split:])

    return contract((*batch, *rows, *columns), a.dtype, _depths(depth, inner), factors)


def _ranked_product(a: Array, b: Array, ranks: tuple[int, int]) -> Array:
    require((a.rank, b.rank) == ranks, f"the operands need {ranks[0]} and {ranks[1]} axes")
    require(builder.same_shape(a.shape[:-2], b.shape[:-2]), "the batch sizes differ")
    return _product(a, b)


def _added(
    addend: Array, product: Array, dtype: DType, beta: Argument = 1, alpha: Argument = 1, layout: Shape | None = None
) -> Array:
    """`beta * addend + alpha * product`. With a `beta` of 0, not even a NaN in `addend` counts."""
    require(addend.dtype == dtype, "the operands need one dtype")
    strides.require_expands(addend.shape, product.shape)
    for factor in (beta, alpha):
        require(category(dtype_of(factor)) <= category(dtype), "a factor does not fit the dtype")
        require_fits(factor, product.dtype)

    def body(*coords: Index) -> Scalar:
        scaled = product.at(*coords) * element(alpha, (), product.dtype)
        weight = element(beta, (), product.dtype)
        total = scaled + wide(addend.at(*coords)) * weight
        if weight.op == "const":
            return total if weight.value else scaled
        return scalar.where(weight.eq(0), scaled, total)

    return compute(product.shape, dtype, body, layout)


@rule("matmul")
def matmul(a: Array, b: Array) -> Array:
    return converted(_product(a, b), a.dtype)


def _multiply(ranks: tuple[int, int], a: Array, b: Array) -> Array:
    return converted(_ranked_product(a, b, ranks), a.dtype)


def _multiply_add(
    ranks: tuple[int, int], addend: Array, a: Array, b: Array, *, beta: Argument = 1, alpha: Argument = 1
) -> Array:
    return _added(addend, _ranked_product(a, b, ranks), a.dtype, beta, alpha)


rule("mm.default")(partial(_multiply, (2, 2)))
rule("bmm.default")(partial(_multiply, (3, 3)))
rule("mv")(partial(_multiply, (2, 1)))
rule("dot", "vdot")(partial(_multiply, (1, 1)))
rule("addmm.default")(partial(_multiply_add, (2, 2)))
rule("baddbmm.default")(partial(_multiply_add, (3, 3)))
rule("addmv")(partial(_multiply_add, (2, 1)))


@rule("addr")
def addr(addend: Array, a: Array, b: Array, *, beta: Argument = 1, alpha: Argument = 1) -> Array:
    _require_operands(a, b)
    require(a.rank == b.rank == 1 and bool not in (type(beta), type(alpha)), "it takes two vectors")
    product = contract((*a.shape, *b.shape), a.dtype, (), lambda at, _: (a.at(at[0]), b.at(at[1])))
    strides.require_expands(addend.shape, product.shape)
    return _added(addend, product, a.dtype, beta, alpha, strides.like(product.shape, addend, with_axis(a, 1), b))


@rule("addbmm")
def addbmm(addend: Array, a: Array, b: Array, *, beta: Argument = 1, alpha: Argument = 1) -> Array:
    _require_operands(a, b)
    require(a.rank == b.rank == 3 and builder.same_shape(a.shape[::2], b.shape[:2]), "the shapes do not multiply")
    shape = (a.shape[1], b.shape[2])
    product = contract(shape, a.dtype, b.shape[:2], lambda at, k: (a.at(k[0], at[0], k[1]), b.at(*k, at[1])))
    return _added(addend, product, a.dtype, beta, alpha)


@rule("_addmm_activation")
def addmm_activation(
    addend: Array, a: Array, b: Array, *, beta: Argument = 1, alpha: Argument = 1, use_gelu: bool = False
) -> Array:
    require(a.dtype in FLOATS, "it takes floats")
    return activated(_multiply_add((2, 2), addend, a, b, beta=beta, alpha=alpha), use_gelu)


def activated(x: Array, use_gelu: bool) -> Array:
    if use_gelu and builder.on_gpu():  # cuBLAS has only the tanh form
        return gelu(x, approximate="tanh")

    def body(*coords: Index) -> Scalar:
        value = wide(x.at(*coords))
        return scalar.apply("gelu", value) if use_gelu else scalar.maximum(value, 0)

    return compute(x.shape, x.dtype, body)


@rule("linear")
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    _require_operands(x, weight)
    require(x.rank > 0 and weight.rank == 2 and same(x.shape[-1], weight.shape[1]), "the shapes do not multiply")
    shape, depths = (*x.shape[:-1], weight.shape[0]), _depths(x.shape[-1], weight.shape[1])
    product = contract(shape, x.dtype, depths, lambda at, k: (x.at(*at[:-1], *k), weight.at(at[-1], *k)))
    if bias is None:
        return converted(product, x.dtype)
    require(bias.rank <= 1, "eager broadcasts such a bias against the flattened rows")
    return _added(bias, product, x.dtype)


@rule("bilinear")
def bilinear(a: Array, b: Array, weight: Array, bias: Array | None = None) -> Array:
    _require_operands(a, b, weight, *([bias] if bias else []))
    require(a.rank > 0 and b.rank > 0 and weight.rank == 3, "the ranks do not fit")
    require(
        builder.same_shape((*a.shape, b.shape[-1]), (*b.shape[:-1], *weight.shape[1:])), "the shapes do not multiply"
    )
    require(bias is None or builder.same_shape(bias.shape, weight.shape[:1]), "the bias does not fit")
    shape = (*a.shape[:-1], weight.shape[0])
    half = contract(
        (*shape, a.shape[-1]), a.dtype, b.shape[-1:], lambda at, k: (b.at(*at[:-2], *k), weight.at(*at[-2:], *k))
    )

    def body(*coords: Index) -> Scalar:
        total = builder.reduction("add", a.shape[-1:], lambda k: half.at(*coords, k) * wide(a.at(*coords[:-1], k)))
        return total + wide(bias.at(*coords)) if bias else total

    return compute(shape, a.dtype, body)


def _summed_product(a: Array, b: Array, axes: Sequence[int]) -> Array:
    """The sum of `a * b` over `axes`, which stay with size 1."""
    fold = Fold(strides.broadcast_shapes(a.shape, b.shape), tuple(axes))

    def factors(at: Shape, k: Shape) -> tuple[Scalar, Scalar]:
        return a.at(*fold.moved(at, k)), b.at(*fold.moved(at, k))

    return contract(fold.moved(fold.shape, [1] * len(axes)), a.dtype, fold.extents, factors)


@rule("_trilinear")
def trilinear(a: Array, b: Array, c: Array, *dims: Any) -> Array:
    """`dims` has the axes that each operand lacks, and then those to sum over. `bilinear`'s gradients use it."""
    _require_operands(a, b, c)
    rank, operands = a.rank + len(dims[0]), []
    for x, lacking in zip((a, b, c), dims, strict=False):
        require(x.rank + len(lacking) == rank and 0 not in x.shape, "the shapes do not fit")
        operands.append(reduce(with_axis, sorted(strides.distinct_axes(lacking, rank)), x))
    a, b, c = operands
    summed = sorted(strides.distinct_axes(dims[3], rank))
    half = _summed_product(a, b, [axis for axis in summed if c.shape[axis] == 1])
    whole = _summed_product(half, c, summed)
    return Fold(whole.shape, tuple(summed), keepdim=False).result(a.dtype, whole.at)


@rule("_int_mm")
def int_mm(a: Array, b: Array) -> Array:
    require(a.dtype in (I8, U8) and b.dtype == I8 and a.rank == b.rank == 2, "it takes two matrices of bytes")
    require(same(a.shape[1], b.shape[0]), "the inner sizes differ")
    shape = (a.shape[0], b.shape[1])
    return contract(shape, I32, a.shape[1:], lambda at, k: (a.at(at[0], *k).to(I32), b.at(*k, at[1]).to(I32)))
