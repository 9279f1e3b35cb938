"""Element types, under the names that PyTorch gives them."""

from typing import TypeAlias

DType: TypeAlias = str

BOOL = "bool"
U8, I8, I16, I32, I64 = "uint8", "int8", "int16", "int32", "int64"
F16, BF16, F32, F64 = "float16", "bfloat16", "float32", "float64"

HALVES = frozenset({F16, BF16})
FLOATS = HALVES | {F32, F64}
INTEGERS = frozenset({U8, I8, I16, I32, I64})
# Kernels compute with these. A tensor of another type is a pair of them, or only passes between calls to PyTorch.
COMPUTABLE = FLOATS | INTEGERS | {BOOL}
COMPLEX_OF = {F32: "complex64", F64: "complex128"}
PART_OF = {whole: part for part, whole in COMPLEX_OF.items()}

BYTES = {BOOL: 1, U8: 1, I8: 1, I16: 2, I32: 4, I64: 8, F16: 2, BF16: 2, F32: 4, F64: 8}


def widened(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done."""
    return F32 if dtype in HALVES else dtype


def lowest(dtype: DType) -> float:
    if dtype in FLOATS:
        return float("-inf")
    return 0 if dtype in (BOOL, U8) else -(1 << (8 * BYTES[dtype] - 1))


def highest(dtype: DType) -> float:
    if dtype in FLOATS:
        return float("inf")
    return 1 if dtype == BOOL else int(lowest(dtype)) + (1 << (8 * BYTES[dtype])) - 1
