import operator

import pytest
import torch
from operands import (
    FLOATS,
    INTEGERS,
    assert_each_matches,
    assert_each_matches_at_any_size,
    assert_raises_like_eager,
    each_dtype,
    edge_pairs,
    edges,
    sample,
)

DIVISIONS = [torch.floor_divide, torch.remainder, torch.fmod, lambda a, b: torch.div(a, b, rounding_mode="trunc")]


@each_dtype(FLOATS + INTEGERS)
def test_arithmetic_on_edge_values(dtype):
    unary = [torch.neg, torch.abs, torch.sign, torch.floor, torch.ceil, torch.trunc, torch.round, torch.reciprocal]
    functions = [torch.add, torch.sub, torch.mul, torch.div, torch.pow, torch.copysign]
    functions += [lambda a, b: torch.add(a, b, alpha=2), lambda a, b: 3 - a, lambda a, b: torch.addcmul(a, a, b)]
    assert_each_matches([*functions, lambda a, b: [function(a) for function in unary]], *edge_pairs(dtype))


@each_dtype(FLOATS + INTEGERS)
def test_division_rounds_as_in_eager(dtype):
    a, b = edge_pairs(dtype)
    assert_each_matches(DIVISIONS, a, b if dtype.is_floating_point else b + (b == 0))


def test_bools_add_and_multiply():
    assert_each_matches([torch.add, torch.mul, torch.div], *edge_pairs(torch.bool))


def test_constant_powers():
    exponents = [0, 1, 2, 3, 6, 12, 17, -1, -2, -5, 0.5, -0.5, 1.5]
    assert_each_matches([lambda x: [x**exponent for exponent in exponents], lambda x: 2**x], edges(torch.float32))
    assert_each_matches([lambda x: [x**exponent for exponent in (0, 2, 41, 2.0, -0.5)]], edges(torch.int32))


def test_blends_and_fractions():
    functions = [
        lambda a, b, c: torch.lerp(a, b, c),
        lambda a, b, c: torch.lerp(a, b, 0.75),
        lambda a, b, c: torch.addcdiv(a, b, c, value=-0.5),
        lambda a, b, c: torch.linalg.cross(a, b),
        lambda a, b, c: torch.nextafter(a, b) - a > 0,
        lambda a, b, c: (a.frac(), a.angle(), a.round(decimals=2), (a * 100).round(decimals=-1)),
    ]
    assert_each_matches(functions, sample(5, 3), sample(5, 3), sample(3))


def test_sizes_are_operands():
    functions = [lambda x, y: x / x.shape[1] + y, lambda x, y: x.shape[0] - y, lambda x, y: x.long() % x.shape[1]]
    assert_each_matches_at_any_size(functions, (sample(3, 5), sample(5)), (sample(4, 19), sample(19)))


@pytest.mark.parametrize("function", [*DIVISIONS, lambda a, b: a // 0])
def test_integer_division_by_zero_raises(function):
    assert_raises_like_eager(function, torch.tensor([4, 5, 6]), torch.tensor([1, 0, 2]))


@pytest.mark.parametrize(
    "function",
    [lambda x: x**-1, lambda x: x.add(x, alpha=0.5), lambda x: operator.neg(x > 0), lambda x: x + x[:2]],
)
def test_what_eager_rejects_is_rejected(function):
    assert_raises_like_eager(function, torch.arange(3))
