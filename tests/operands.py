"""Awkward operands, and a way to check many operators with one compilation."""

import math

import pytest
import torch
from support import assert_same, copy_arguments

import firesteel

HALVES = [torch.bfloat16, torch.float16]
FLOATS = [torch.float32, torch.float64, *HALVES]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
DTYPES = [*FLOATS, *INTEGERS, torch.bool]


def each_dtype(dtypes):
    return pytest.mark.parametrize("dtype", dtypes, ids=str)


def edges(dtype):
    """The values of `dtype` at which operators go wrong."""
    if dtype.is_floating_point:
        return torch.tensor([0, -0.0, 1, -1, 0.5, -0.75, 2.5, -3.5, 7, math.inf, -math.inf, math.nan], dtype=dtype)
    if dtype == torch.bool:
        return torch.tensor([False, True])
    limits = torch.iinfo(dtype)
    return torch.tensor([0, 1, -1, 2, -3, 7, -8, 64, limits.max, limits.min + 1]).to(dtype)


def edge_pairs(dtype):
    """Two vectors that together hold every pair of edge values."""
    return tuple(column.clone() for column in torch.cartesian_prod(edges(dtype), edges(dtype)).unbind(1))


def sample(*shape, dtype=torch.float32):
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype)
    return torch.randint(0, 2, shape).bool() if dtype == torch.bool else torch.randint(-4, 5, shape).to(dtype)


def compile_together(functions, **options):
    return firesteel.compile(lambda *args: [function(*args) for function in functions], strict=True, **options)


def assert_each_matches(functions, *args, compiled=None, rtol=None, atol=None):
    """Compile all of `functions` as one program, and name the one that differs from eager."""
    results = (compiled or compile_together(functions))(*copy_arguments(args))
    for function, got in zip(functions, results, strict=True):
        try:
            assert_same(got, function(*copy_arguments(args)), rtol=rtol, atol=atol)
        except AssertionError as error:
            line = function.__code__.co_firstlineno if hasattr(function, "__code__") else "?"
            raise AssertionError(f"{function.__name__} (line {line}): {error}") from None


def assert_each_matches_at_any_size(functions, *examples):
    """One compilation must serve all of `examples`, each a tuple of arguments."""
    compiled = compile_together(functions, dynamic=True)
    for args in examples:
        assert_each_matches(functions, *args, compiled=compiled)
    assert compiled.report().variants == 1


def assert_raises_like_eager(function, *args):
    with pytest.raises((RuntimeError, IndexError, ValueError, TypeError)) as wanted:
        function(*copy_arguments(args))
    with pytest.raises(wanted.type) as found:
        firesteel.compile(function)(*copy_arguments(args))
    assert str(wanted.value) in str(found.value)
