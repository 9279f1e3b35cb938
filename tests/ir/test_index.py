"""The index algebra against plain integers.

A `Pair` is an expression together with its true value at each of many points, which Python's own
operators compute while the algebra simplifies the expression.
"""

import itertools
import math
import operator
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firesteel.ir import index
from firesteel.ir.index import axes_of, dense_strides, offset_of, product, symbol, unflatten, var
from firesteel.ir.node import free_in, substitute

S, T = symbol("s"), symbol("t")
I, J, K, M = var("i", 6), var("j", 4), var("k", S), var("m", S * T)  # noqa: E741
POINTS = 96
OPERATIONS = {"floordiv": operator.floordiv, "mod": operator.mod, "least": np.minimum, "most": np.maximum}
seeded = settings(max_examples=150, derandomize=True, database=None, deadline=None)


def value_of(x, point):
    if isinstance(x, int):
        return np.full(POINTS, x, object)
    if x in point:
        return point[x]
    args = [value_of(arg, point) for arg in x.args]
    if x.op == "sum":
        return args[0] + sum(map(operator.mul, args[1::2], args[2::2]))
    return math.prod(args) if x.op == "product" else OPERATIONS[x.op](*args)


def sample_points():
    """Each variable is often at an end of its range, where bounds go wrong."""
    random = np.random.default_rng(0)
    point = {size: random.choice([2, 2, 3, 4, 5, 7, 12, 101], POINTS).astype(object) for size in (S, T)}
    for variable in (I, J, K, M):
        share = random.uniform(-0.3, 1.3, POINTS).clip(0, 0.99999)
        point[variable] = (share * value_of(variable.extent, point)).astype(int).astype(object)
    return point


POINT = sample_points()


class Pair(NamedTuple):
    formula: object
    values: np.ndarray

    def __repr__(self):
        return repr(self.formula)


def pair(x):
    return Pair(x, value_of(x, POINT))


def combined(left, right, symbolic, plain=None):
    def both(a, b):
        return Pair(symbolic(a.formula, b.formula), (plain or symbolic)(a.values, b.values))

    return st.builds(both, left, right)


sizes = st.sampled_from([1, 2, 2, 3, 4, 6, 12, S, T, S + 1, 2 * S, S * T, S - 1, (S + 1) // 2])
divisors = (sizes | st.sampled_from([-1, -2, -3, 5, 8, 24])).map(pair)
leaves = st.sampled_from([I, J, K, M, S, T, 4 * I + J, I * S + K, K * 4 + J, M * 6 + I]) | st.integers(-9, 13)


def grown(inner):
    return st.one_of(
        combined(inner, inner, operator.add),
        combined(inner, inner, operator.sub),
        combined(inner, divisors | inner, operator.mul),
        combined(inner, divisors, operator.floordiv),
        combined(inner, divisors, operator.mod),
        combined(inner, inner, index.least, np.minimum),
        combined(inner, inner, index.most, np.maximum),
    )


expressions = grown(st.recursive(leaves.map(pair), grown, max_leaves=5))
shapes = st.lists(sizes, min_size=1, max_size=4)


@seeded
@given(expressions)
def test_simplifying_keeps_the_value(x):
    assert (value_of(x.formula, POINT) == x.values).all()
    assert (value_of(index.rejoin(x.formula), POINT) == x.values).all()


@seeded
@given(expressions)
def test_bounds_hold_at_every_point(x):
    assert index.low(x.formula) <= x.values.min()
    assert x.values.max() <= index.high(x.formula)
    for upward, within in ((True, operator.le), (False, operator.ge)):
        if (bound := index.extreme(x.formula, upward)) is not None:
            assert not free_in(bound)
            assert within(x.values, value_of(bound, POINT)).all()
    # The closest claims that are false.
    assert not index.never_negative(x.formula - x.values.min() - 1)
    assert not index.never_negative(x.values.max() - 1 - x.formula)


@pytest.mark.parametrize("x", [S - 1 - K, S * T - S - T, 6 * S - 1 - (I * S + K), T - 1 - M % T, S * S - 2 * S])
def test_everyday_symbolic_bounds_are_proved(x):
    assert index.never_negative(x)


@seeded
@given(expressions, st.sampled_from([I, J, K, M]))
def test_a_stride_is_the_change_over_one_step(x, variable):
    if (stride := index.stride_along(x.formula, variable)) is not None:
        change = value_of(x.formula, POINT | {variable: POINT[variable] + 1}) - x.values
        assert (value_of(stride, POINT) == change).all()


def test_strides_are_found_in_affine_addresses_only():
    address = (I * S + K) * 3 * T + J // 2
    assert [index.stride_along(address, variable) for variable in (I, K, M, J)] == [3 * S * T, 3 * T, 0, None]


@seeded
@given(expressions, st.integers(0, POINTS - 1))
def test_substituting_a_point_gives_its_value(x, at):
    fixed = substitute(x.formula, {variable: POINT[variable][at] for variable in (I, J, K, M)})
    assert index.with_sizes(fixed, {size: POINT[size][at] for size in (S, T)}) == x.values[at]


@seeded
@given(expressions, divisors)
def test_an_exact_quotient_undoes_a_product(x, divisor):
    assert index.exact_quotient(x.formula * divisor.formula, divisor.formula) == x.formula
    if (quotient := index.exact_quotient(x.formula, divisor.formula)) is not None:
        assert (value_of(quotient, POINT) * divisor.values == x.values).all()


@seeded
@given(expressions, shapes, st.data())
def test_an_unflattened_position_has_the_right_offset_under_any_strides(flat, shape, data):
    order = data.draw(st.permutations(range(len(shape))))
    strides = data.draw(st.just(dense_strides(shape, order)) | st.tuples(*[sizes] * len(shape)))
    rest, want = flat.values, 5
    for size, stride in zip(shape[:0:-1], strides[:0:-1], strict=True):
        rest, want = rest // pair(size).values, want + rest % pair(size).values * pair(stride).values
    want = want + rest * pair(strides[0]).values
    assert (value_of(offset_of(unflatten(flat.formula, shape), strides, 5), POINT) == want).all()


@st.composite
def regroupings(draw):
    """Three shapes with the same number of elements."""
    parts = draw(st.lists(sizes, min_size=2, max_size=5))

    def shape():
        places = [draw(st.integers(0, 3)) for _ in parts]
        return [product(part for part, place in zip(parts, places, strict=True) if place == axis) for axis in range(4)]

    return shape(), shape(), shape()


@seeded
@given(regroupings(), st.permutations(range(4)))
def test_unflattening_and_dense_strides_cancel(three, order):
    first, second, third = three
    flat = offset_of(axes_of(first), dense_strides(first))
    permuted = offset_of(unflatten(flat, second), dense_strides(second, order))
    for position in (flat, permuted):
        assert offset_of(unflatten(position, third), dense_strides(third)) == position


def test_rejoining_passes_through_a_chain_of_quotients():
    flat = K * 12 + var("n", 12)
    assert offset_of(unflatten(flat, (S * 3, 2, 2)), (4, 2, 1)) is flat


def test_rejoining_leaves_a_squared_remainder_alone():
    square = (I % 5) * (I % 5)
    assert index.rejoin(square) is square


def test_bounds_on_quotients_of_sizes_are_proved_only_where_they_hold():
    n = symbol("n")
    assert index.never_negative(n - 2 * (n // 2)) and index.never_negative(n - 3 - 2 * ((n - 3) // 2))
    for a, b, c, d, e in itertools.product((-2, -1, 0, 1), range(-3, 4), range(-2, 3), (2, 3), range(-3, 4)):
        x = a * n + b * ((n + c) // d) + e
        assert not index.never_negative(x) or all(a * at + b * ((at + c) // d) + e >= 0 for at in range(2, 40))
