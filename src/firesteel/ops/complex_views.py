"""Views between real and complex numbers, and PyTorch's lazy conjugation and negation."""

from firesteel.ir.dtypes import COMPLEX_OF, PART_OF
from firesteel.ops.array import Array, Mark
from firesteel.ops.builder import require, same
from firesteel.ops.registry import view_rule


@view_rule("view_as_real")
def view_as_real(x: Array) -> Array:
    require(x.is_complex and not x.lazy_bits[0], "it takes complex numbers that are not lazily conjugated")
    strides = (*(2 * stride for stride in x.strides), 1)
    return Array(x.value, PART_OF[x.dtype], (*x.shape, 2), strides, 2 * x.offset, (Mark.AS_REAL, x.steps))


@view_rule("view_as_complex")
def view_as_complex(x: Array) -> Array:
    require(x.dtype in COMPLEX_OF and x.dtype == x.value.dtype, "it takes float32 or float64")
    require(x.rank > 0 and same(x.shape[-1], 2) and same(x.strides[-1], 1), "the last axis holds no adjacent pairs")
    require(all(same(step % 2, 0) for step in (*x.strides[:-1], x.offset)), "a stride or the offset is odd")
    strides = tuple(stride // 2 for stride in x.strides[:-1])
    return Array(x.value, COMPLEX_OF[x.dtype], x.shape[:-1], strides, x.offset // 2, (Mark.AS_COMPLEX, x.steps))


@view_rule("_conj")
def conj(x: Array) -> Array:
    require(x.is_complex, "it takes complex64 or complex128")
    return x.marked(Mark.CONJ)


@view_rule("_neg_view")
def neg_view(x: Array) -> Array:
    require(x.is_complex or x.dtype in COMPLEX_OF, "it takes complex numbers or their parts")
    return x.marked(Mark.NEG)
