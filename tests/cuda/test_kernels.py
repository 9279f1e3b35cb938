"""The generated kernels against eager: on a GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F
from gpu_programs import PROGRAMS, attend, program_named, tolerance
from support import assert_calls_match, assert_matches_eager

import firesteel


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_matches_eager(name, dtype, device):
    function, args = program_named(name, dtype, device)
    assert_matches_eager(function, *args, **tolerance(dtype))


@pytest.mark.parametrize(
    "name", ["map", "functions", "roundings", "softmax", "matmul", "short_attention", "scatter_max"]
)
def test_float64_matches_eager(name, device):
    function, args = program_named(name, torch.float64, device)
    assert_matches_eager(function, *args)


def test_tf32_operands_are_rounded(device):
    x, w = torch.rand(1, 64, 8, 8, device=device), torch.rand(16, 64, 3, 3, device=device)
    x[0, 0, 0, 0], x[0, 0, 7, 7] = float("inf"), torch.tensor(2**31 - 1, dtype=torch.int32).view(torch.float32)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        got = firesteel.compile(F.conv2d, strict=True)(x, w)
    error = (got / F.conv2d(x.double(), w.double()) - 1)[..., 1:5, :]
    assert error.abs().max() > 1e-5 and error.mean().abs() < 5e-5  # truncating makes each sum 7e-4 too small
    assert got[..., 0, 0].isinf().all() and got[..., 5, 5].isnan().all()


def test_zeros_keep_their_signs(device):
    def signs(x):
        return -x, x.trunc(), x.round(), torch.where(x > 0, -0.0, x)

    x = torch.tensor([0.0, -0.0, -0.25, 0.25], device=device)
    for got, want in zip(firesteel.compile(signs, strict=True)(x), signs(x), strict=True):
        assert torch.equal(got.signbit(), want.signbit())


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: (x.softmax(-1) + x.sum(0)).cumsum(1)[1:], lambda n: [(n, n + 3)]),
        (lambda a, b: a @ b, lambda n: [(n, 2 * n), (2 * n, 24)]),
        (lambda x, w: F.conv2d(x, w, padding=1), lambda n: [(2, 8, n // 3, n // 2), (8, 8, 3, 3)]),
        (lambda q: attend(q, q, q, is_causal=True), lambda n: [(1, 2, n, 16)]),
    ],
)
def test_symbolic_sizes_are_arguments(function, shapes, device):
    compiled = firesteel.compile(function, strict=True)
    for n in (19, 37, 70, 13):
        assert_calls_match(compiled, function, *(torch.randn(shape, device=device) for shape in shapes(n)))
    assert compiled.report().variants == 2


def test_an_index_out_of_range_raises(device):
    compiled = firesteel.compile(lambda x, i: x[i], strict=True)
    x = torch.randn(5, 3, device=device)
    assert torch.equal(compiled(x, torch.tensor([4, -5], device=device)), x[[4, 0]])
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        compiled(x, torch.tensor([1, 7], device=device))


def test_a_query_that_sees_no_key_gets_zeros(device):
    q, mask = torch.randn(1, 2, 20, 16, device=device), torch.ones(20, 20, dtype=torch.bool, device=device).tril(-1)
    assert not firesteel.compile(attend, strict=True)(q, q, q, mask)[:, :, 0].any()


def test_what_lies_past_the_end_of_a_sum_is_not_multiplied(device):
    a, b = torch.full((20, 40), float("nan"), device=device), torch.full((40, 20), float("inf"), device=device)
    a[:, :19], b[:19] = 1.0, 2.0
    assert_matches_eager(lambda a, b: (a[:, :19] + 1) @ b[:19], a, b)


def test_writes_to_one_place_keep_their_order_when_pytorch_is_deterministic(device):
    def put(x, i, y):
        return x.index_put((i,), y), x.index_add(0, i, y)

    args = torch.zeros(3, 4), torch.randint(3, (300,)), torch.randn(300, 4)
    torch.use_deterministic_algorithms(True)
    try:
        got = firesteel.compile(put, strict=True)(*(x.to(device) for x in args))
        assert all(torch.equal(ours.cpu(), theirs) for ours, theirs in zip(got, put(*args), strict=True))
    finally:
        torch.use_deterministic_algorithms(False)
