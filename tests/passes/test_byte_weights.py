import pytest
import torch
import torch.nn.functional as F
from plans import algorithms, on_each_target, plan_of
from quantizing import prepared_dtypes
from support import assert_calls_match, assert_matches_eager

import firesteel

pytestmark = pytest.mark.usefixtures("no_grad")


def codes(*shape, dtype=torch.int8):
    """With the extreme values in the first two rows."""
    kind = torch.iinfo(dtype)
    made = torch.randint(kind.min, kind.max + 1, shape, dtype=dtype)
    made[:1], made[1:2] = kind.min, kind.max
    return made


@on_each_target
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(19, 256, 70), (1, 64, 48), (5, 27, 9), (3, 1, 2), (4, 8, 1)])
def test_a_product_of_bytes_is_exact(target, dtype, rows, depth, columns):
    w, x = codes(columns, depth), codes(rows, depth, dtype=dtype)
    fast = firesteel.compile(lambda x: torch._int_mm(x, w.t()), strict=True, target=target)
    assert torch.equal(fast(x), x.int() @ w.t().int())


def test_a_product_of_bytes_takes_an_integer_instruction():
    w = codes(64, 48)
    plan = plan_of(lambda x: torch._int_mm(x, w), codes(20, 64))
    (product,) = [schedule for _, schedule in plan.kernels if schedule.algorithm == "matmul"]
    assert product.instruction != "fma"


def test_a_product_of_bytes_follows_its_rows_and_its_weight():
    w = codes(80, 48)
    fast = firesteel.compile(lambda x: torch._int_mm(x.t(), w[8:70, 3:]), strict=True, dynamic=True)
    for rows in (7, 30, 2):
        assert torch.equal(fast(x := codes(62, rows)), x.t().int() @ w[8:70, 3:].int())
        w.copy_(codes(80, 48))
    assert fast.report().variants == 1


def test_bytes_on_the_left_or_among_the_arguments_are_multiplied_too():
    w, x = codes(24, 64), codes(64, 20)
    assert torch.equal(firesteel.compile(lambda x: torch._int_mm(w, x), strict=True)(x), w.int() @ x.int())
    assert torch.equal(firesteel.compile(lambda a, b: torch._int_mm(a, b), strict=True)(w, x), w.int() @ x.int())


IDIOMS = {
    "scaled after": lambda x, w, s: F.linear(x, w.to(x.dtype)) * s.flatten(),
    "transposed first": lambda x, w, s: x @ w.t().to(x.dtype) * s.flatten(),
    "scaled before": lambda x, w, s: F.linear(x, w.float() * s),
    "one scale": lambda x, w, s: x @ (s[0, 0] * w.float()).t(),
    "promoted": lambda x, w, s: F.linear(x, w * s),
    "sliced": lambda x, w, s: F.linear(x[:, 4:], (w[3:].float() * s[3:])[2:, 4:]),
}


@pytest.mark.parametrize("rows", [1, 21])
@pytest.mark.parametrize("idiom", IDIOMS.values(), ids=IDIOMS)
def test_a_weight_that_is_converted_from_bytes_stays_in_bytes(idiom, rows):
    w, s, x = codes(300, 256), torch.rand(300, 1) / 500, torch.randn(rows, 256)

    def program(x):
        return idiom(x, w, s)

    fast = assert_matches_eager(program, x, atol=1e-4, rtol=1e-4)
    assert prepared_dtypes(fast, larger_than=300) == {torch.int8}
    assert {"matvec", "matmul", "in_place"} & set(algorithms(plan_of(program, x)))
    w.copy_(codes(300, 256))
    s.mul_(2)
    assert_calls_match(fast, program, x, atol=1e-4, rtol=1e-4)


def test_other_work_on_converted_bytes_is_not_lost():
    w, along_depth, x = codes(40, 64), torch.rand(64) / 100, torch.randn(5, 64)

    def program(x):
        changed, copy = w.float(), w.clone()
        changed[0] = 1
        before = copy.float()
        copy[2] = 7
        weights = w.float() * along_depth, changed, before, copy.float(), w.float() + 1, w.view(torch.uint8).float()
        return [F.linear(x, weight) for weight in weights]

    assert_matches_eager(program, x, atol=1e-2, rtol=1e-4)


@on_each_target
def test_a_convolution_reads_bytes(target):
    w, s = codes(24, 8, 3, 3), torch.rand(24, 1, 1, 1) / 500
    x = torch.randn(2, 8, 14, 14)
    assert_matches_eager(lambda x: F.conv2d(x, w.float() * s, padding=1), x, atol=1e-4, rtol=1e-4, target=target)
