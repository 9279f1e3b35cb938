"""A weight that a saved program holds only as codes."""

from firesteel.ir.dtypes import BF16, F32, U8, DType
from firesteel.ir.index import Index, Shape
from firesteel.ir.quantized import DEQUANTIZE, Matrices, depth_last
from firesteel.ir.scalar import Scalar
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, require
from firesteel.ops.registry import RULES, Rule


def dequantize(
    codes: Array, scales: Array, balance: Array | None, bits: int, shape: Shape, strides: Shape, along: int,
    dtype: DType,
) -> Array:  # fmt: skip
    """`passes/grouped_weights.py` knows this map, and has its readers use the codes."""
    sizes = Matrices.of(shape, along)
    forms = zip((codes, scales, balance), (U8, BF16, F32), (*sizes.lengths(bits), sizes.depth), strict=True)
    fit = all(x is None or (x.dtype, x.shape, x.strides, x.steps) == (kind, (n,), (1,), None) for x, kind, n in forms)
    require(bits in (4, 8) and fit, "the codes do not fit the shape")

    def body(*coords: Index) -> Scalar:
        element = sizes.element(codes.at(0), scales.at(0), bits, depth_last(coords, along, 0))
        return element * balance.at(coords[along]) if balance else element

    return compute(shape, dtype, body, strides)


RULES[DEQUANTIZE] = Rule(dequantize, is_view=False)
