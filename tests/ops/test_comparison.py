import math

import torch
from operands import DTYPES, FLOATS, INTEGERS, assert_each_matches, assert_raises_like_eager, each_dtype, edge_pairs

import firesteel


@each_dtype(DTYPES)
def test_comparisons_and_choices_on_edge_values(dtype):
    unary = [torch.isnan, torch.isinf, torch.isfinite, torch.isneginf, torch.signbit, torch.logical_not]
    functions = [torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge, torch.logical_and, torch.logical_xor]
    functions += [torch.minimum, torch.maximum, torch.fmin, torch.fmax, torch.heaviside]
    functions += [lambda a, b: torch.where(a > b, a, b), lambda a, b: a.masked_fill(a == b, 1)]
    assert_each_matches([*functions, lambda a, b: [function(a) for function in unary]], *edge_pairs(dtype))


@each_dtype(INTEGERS)
def test_bits_and_shifts_of_any_count(dtype):
    functions = [torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor, lambda a, b: (~a, a << b, a >> b, a >> 2)]
    assert_each_matches(functions, *edge_pairs(dtype))


@each_dtype(FLOATS)
def test_clamping_keeps_nan(dtype):
    functions = [
        lambda a, b: (a.clamp(-1, 2), a.clamp(2, -1), a.clamp_min(0), a.clamp(max=math.nan)),
        lambda a, b: (a.clamp(min=b), a.clamp(-b, b)),
        lambda a, b: (a.nan_to_num(), a.nan_to_num(1, 2, 3)),
    ]
    assert_each_matches(functions, *edge_pairs(dtype))


def test_clamping_keeps_the_sign_of_zero():
    def signs(x):
        return x.relu().signbit(), x.clamp(0, 1).signbit()

    x = torch.tensor([-0.0, 0.0, -1.0] * 16)
    torch.testing.assert_close(firesteel.compile(signs)(x), signs(x))


def test_a_fill_that_overflows_raises():
    assert_raises_like_eager(lambda x: x.masked_fill(x > 0, -1e9), torch.ones(3, dtype=torch.float16))
