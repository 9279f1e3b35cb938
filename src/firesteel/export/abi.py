"""The numbers of the C interface and of the file of weights. They are a stored format: see docs/formats.md."""

from enum import IntEnum

from firesteel.ir import dtypes

VERSION = 1
FUNCTIONS = ("version", "signature", "inputs", "outputs", "load", "target", "output_shapes", "run", "error", "free")

MOST_AXES = 8
NAME, DATA, BYTES, DTYPE, RANK, SHAPE = range(6)  # the words of a `firesteel_tensor`
TENSOR_WORDS = SHAPE + MOST_AXES
VARIES = -1  # in a shape that describes all calls

# Each has its position, from 1, as its code.
DTYPES = (
    *(dtypes.F32, dtypes.F64, dtypes.F16, dtypes.BF16),
    *(dtypes.I64, dtypes.I32, dtypes.I16, dtypes.I8, dtypes.U8, dtypes.BOOL),
)

WEIGHTS_MARK, WEIGHTS_VERSION = b"FSWEIGHT", 1
MARK, FORMAT, LENGTH, DIGEST = range(4)  # the words that a file of weights begins with
DIGEST_WORDS = 4
HEADER_WORDS = DIGEST + DIGEST_WORDS


class Status(IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    BAD_SHAPE = 2
    BAD_VALUE = 3
    BAD_WEIGHTS = 4
    UNSUPPORTED_CPU = 5
    OUT_OF_MEMORY = 6


def dtype_code(dtype: str) -> int:
    return 1 + DTYPES.index(dtype)
