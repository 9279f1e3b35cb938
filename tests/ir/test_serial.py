import math
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firesteel.backends import schedule_named
from firesteel.cpu.algorithms import Matmul
from firesteel.ir import index, scalar, serial
from firesteel.ir.calls import EagerCall, Failure, Item, Named, Window
from firesteel.ir.dtypes import F16, F32, F64, I64
from firesteel.ir.image import Job
from firesteel.ir.kernel import Kernel, Store
from firesteel.ir.target import TARGETS

S = index.symbol("s")
AXES = index.axes_of((S, 7))
seeded = settings(max_examples=60, derandomize=True, database=None, deadline=None)


def calls(functions, *operands):
    return st.builds(operator.call, st.sampled_from(functions), *operands)


indices = st.recursive(
    st.sampled_from([*AXES, S]) | st.integers(-(2**70), 2**70),
    lambda inner: (
        calls([operator.add, operator.mul, index.least, index.most], inner, inner)
        | calls([operator.floordiv, operator.mod], inner, st.sampled_from([2, 3, S]))
    ),
    max_leaves=4,
)
scalars = st.recursive(
    st.builds(scalar.const, st.floats(), st.just(F32))
    | st.builds(lambda at: scalar.load(0, F32, at), indices)
    | st.builds(lambda at: scalar.load(0, F32, index.indirect(scalar.load(1, I64, at), S)), indices),
    lambda inner: (
        calls([operator.sub, scalar.maximum, lambda a, b: scalar.where(a < b, a, b)], inner, inner)
        | calls([scalar.exp, lambda x: x.to(F16).to(F32), lambda x: scalar.reduce("add", x, AXES[1])], inner)
        | st.builds(lambda at, x: scalar.guard(scalar.inside(at, S), x, 0), indices, inner)
    ),
    max_leaves=5,
)
kernels = st.builds(
    Kernel, st.just(AXES), st.tuples(st.builds(Store, st.just(2), indices, scalars)), st.just((F32, I64, F32))
)
schedules = st.builds(Matmul, lanes=st.integers(1, 16), packed=st.booleans())
windows = st.builds(Window, st.integers(0, 9), st.just(F32), st.tuples(indices), st.tuples(indices), indices)
plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
arguments = st.lists(plain | windows | st.builds(Item, windows) | st.builds(Named, st.text(), st.text()), max_size=3)


def assert_round_trip(data):
    text = serial.dumps(data)
    restored = serial.loads(text, schedule_named)
    assert restored == data
    assert serial.dumps(restored) == text


@seeded
@given(st.builds(Job, st.sampled_from(list(TARGETS.values())), kernels, schedules))
def test_a_job_survives_the_round_trip(job):
    assert_round_trip(job)


@seeded
@given(arguments.map(tuple), windows, st.text())
def test_calls_and_failures_survive_the_round_trip(args, result, text):
    call = EagerCall("aten.add.Tensor", args, (("alpha", args),), (result, None), origin=text)
    assert_round_trip((call, Failure("IndexError", text, (S, 3))))


def test_numbers_keep_their_types_and_special_values():
    numbers = (1, 1.0, True, 0.0, -0.0, math.inf, -math.inf, math.nan, 5e-324, 2**64)
    assert repr(serial.loads(serial.dumps(numbers))) == repr(numbers)
    assert_round_trip(tuple(scalar.const(number, F64) for number in numbers))


def test_a_shared_expression_is_written_once():
    x = scalar.load(0, F32, AXES[0])
    for _ in range(50):
        x = x * x
    assert len(serial.dumps(x)) < 3000
    assert serial.loads(serial.dumps(x)) is x


def test_only_the_classes_of_the_ir_are_built():
    with pytest.raises(KeyError, match="print"):
        serial.loads('[[],{"print":["text"]}]')
