import math

import pytest
import torch
from support import assert_calls_match, assert_matches_eager
from tracing import node_kinds, traced

import firesteel
from firesteel.ir.signature import Plain


def variants_for(function, calls, **options):
    compiled = firesteel.compile(function, strict=True, **options)
    for args in calls:
        assert_calls_match(compiled, function, *args)
    return compiled.report().variants


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.reshape(-1, x.shape[0]).t().contiguous().flatten(),
        lambda x: x * x.shape[0] ** -0.5 + 1 / x.shape[0],
        lambda x: x[: x.shape[0] // 2] + torch.arange(x.shape[1]),
        lambda x: (x.shape[0] * 2 + 1, x.shape, torch.tensor([x.shape[0], 3])),
    ],
)
def test_arithmetic_on_sizes_needs_one_variant(function):
    assert variants_for(function, [(torch.randn(n, 3),) for n in (6, 9, 14)], dynamic=True) == 1


def test_branch_on_a_size_is_a_condition():
    calls = [(torch.randn(n),) for n in (3, 4, 9, 12)]
    assert variants_for(lambda x: x + 1 if x.shape[0] > 5 else x - 1, calls, dynamic=True) == 2


def test_strides_with_gaps_follow_the_sizes():
    calls = [(torch.randn(n, n + 4)[:, 1:-2].t(),) for n in (5, 8)]
    assert variants_for(lambda x: x * 2, calls, dynamic=True) == 1


def test_sizes_that_the_program_fixes_become_static():
    layer = torch.nn.Linear(6, 3)
    signature = traced(
        lambda x, n: [layer(x) for _ in range(n)], torch.randn(5, 6), 2, symbolic=True, are_sizes=True
    ).signature
    batch, features = signature.inputs[0].shape
    assert (batch.op, features, signature.args[1], signature.conditions) == ("symbol", 6, Plain(2), ())


def test_sizes_that_must_agree_share_a_symbol():
    rows, columns = traced(lambda x: x + x.t(), torch.randn(5, 5), symbolic=True).signature.inputs[0].shape
    assert rows is columns


def test_code_that_needs_plain_ints_gets_them():
    assert traced(lambda x: x * {4: 2.0}[x.shape[0]], torch.randn(4), symbolic=True).signature.inputs[0].shape == (4,)


def test_call_pins_sizes_unless_its_shape_follows():
    assert traced(torch.rand_like, torch.randn(4, 3), symbolic=True).lower().hints
    assert not traced(torch.linalg.qr, torch.randn(4, 3), symbolic=True).lower().hints


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x[0].item(),
        lambda x: x.clamp(max=(abs(x[0].item()) + 1) ** 0.5 / 2 - 1),
        lambda x: (x.sum().item() * 2, x.argmax().item() // 2 + 1, (x[0] > 0).item(), x[:2].tolist()),
        lambda x: torch.tensor([[x.sum(), 2.0], [x[1].item(), x[0]]]),
        lambda x: x + math.floor(x[0].item()),
    ],
)
def test_item_is_a_run_time_number(function):
    assert variants_for(function, [(torch.randn(5),) for _ in range(3)]) == 1


def test_branch_on_an_item_guards_only_the_outcome():
    calls = [(torch.full((2,), value),) for value in (1.0, 2.0, -1.0, -3.0)]
    assert variants_for(lambda x: x + 1 if x[0].item() > 0 else x - 1, calls) == 2


def test_item_used_as_a_size_or_an_index_is_guarded():
    calls = [(torch.randn(5), torch.tensor(n)) for n in (2, 3, 2)]
    assert variants_for(lambda x, n: (x[: n.item()] * 2, x[n] + 1), calls) == 2


def test_branch_on_a_written_argument_comes_before_the_write():
    def step(count):
        count.add_(1)
        return count * 2 if count > 2 else count

    kinds = node_kinds(step, torch.zeros(1))
    assert kinds[-2:] == ["Check", "Write"]
    assert variants_for(step, [(torch.full((1,), float(n)),) for n in (0, 5, 1, 2)]) == 2


def test_branch_on_a_constant_needs_no_check():
    def function(x):
        return x + 1 if torch.ones_like(x).cumsum(0).sum() > 2 else x

    assert node_kinds(function, torch.randn(4)) == ["Map"]


def test_branch_on_a_random_draw_takes_eagers_side():
    for _ in range(4):
        assert_matches_eager(lambda x: x + 1 if torch.rand(()) > 0.5 else x - 1, torch.zeros(2), strict=False)


def test_ambiguous_truth_raises_as_eager_does():
    with pytest.raises(RuntimeError, match="more than one value is ambiguous"):
        traced(bool, torch.randn(2))
