import itertools

import torch
from operands import DTYPES, assert_each_matches, compile_together, sample

from firesteel.ir.graph import Value
from firesteel.ir.index import dense_strides
from firesteel.ops.array import Array
from firesteel.ops.promotion import result_type
from firesteel.pytorch.eager import dtype_name


def as_operand(x):
    if not isinstance(x, torch.Tensor):
        return x
    return Array.of(Value(0, dtype_name(x.dtype), tuple(x.shape), dense_strides(x.shape)))


def test_every_pair_promotes_as_in_eager():
    operands = [sample(*shape, dtype=dtype) for shape in [(), (2,)] for dtype in DTYPES] + [True, 2, 2.5]
    for a, b in itertools.product(operands, operands):
        assert result_type(as_operand(a), as_operand(b)) == dtype_name(torch.result_type(a, b)), (a, b)


def test_operands_are_converted_before_the_operation():
    functions = [
        lambda byte, short, half, double: byte + short,
        lambda byte, short, half, double: byte - 300,
        lambda byte, short, half, double: byte < -1,
        lambda byte, short, half, double: short / 3,
        lambda byte, short, half, double: short * half,
        lambda byte, short, half, double: half * double,
        lambda byte, short, half, double: half * 1.001,
        lambda byte, short, half, double: half == 0.1,
        lambda byte, short, half, double: short + double,
    ]
    half = torch.tensor([0.1, 3, 255, -7], dtype=torch.bfloat16)
    args = sample(4, dtype=torch.uint8), sample(4, dtype=torch.int16), half, sample(dtype=torch.float64)
    assert_each_matches(functions, *args, rtol=0, atol=0)


def test_a_number_read_at_the_call_promotes_weakly():
    def function(x, scale, count):
        s, n = scale.item(), count.item()
        return x * s, x.int() + n, x.int() * s, x.add(x, alpha=s), x.clamp(max=s), x.abs() ** s, torch.full_like(x, n)

    compiled = compile_together([function])
    for scale, count in [(0.5, 3), (1.25, -2)]:
        args = sample(19), torch.tensor(scale, dtype=torch.float64), torch.tensor(count)
        assert_each_matches([function], *args, compiled=compiled)
    assert compiled.report().variants == 1
