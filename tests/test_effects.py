"""What a program does besides returning values happens as in eager, through both entry points."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import assert_calls_match, assert_same

import firesteel

seen = []


@torch.library.custom_op("effects::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total.add_(x)


@torch.library.custom_op("effects::halves", mutates_args=[])
def halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x[:2].clone(), x[2:].double()


@halves.register_fake
def _(x):
    return x.new_empty(2), x.new_empty(x.shape[0] - 2, dtype=torch.float64)


@torch.library.custom_op("effects::positives", mutates_args=[])
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


@torch.library.custom_op("effects::log", mutates_args=[])
def log(x: torch.Tensor) -> None:
    seen.append(x.item())


log.register_fake(lambda x: None)


def test_written_argument_has_its_version_bumped(compile_with):
    fast = compile_with(lambda x, y: x[1:].add_(y[1:]).sum())
    for _ in range(2):
        x, y, weight = torch.randn(4), torch.randn(4), torch.ones(4, requires_grad=True)
        loss = (weight * x).sum()
        fast(x, y)
        assert x._version > 0 and y._version == 0
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("training", [False, True])
def test_random_operators_follow_the_seed(compile_with_backend, training):
    def program(x):
        if not training:  # AOTAutograd drops an unused draw before any backend sees it
            torch.rand(3)  # unused, yet it moves the generator
        return F.dropout(x, 0.5) + torch.randn(x.shape) - torch.randn_like(x), torch.randint(9, (4,))

    x = torch.ones(8, 8, requires_grad=training)
    runs = []
    for function in program, (compile_with_backend if training else firesteel.compile)(program):
        torch.manual_seed(7)
        runs.append([function(x), function(x), torch.rand(1)])
    torch.testing.assert_close(runs[1], runs[0])
    assert not torch.equal(runs[1][0][0], runs[1][1][0])


def test_dropout_follows_the_seed(compile_with):
    def program(x):
        return F.dropout(x.sin(), 0.3) + torch.randn_like(x)

    fast = compile_with(program)
    for size in 5, 6, 7:
        assert_calls_match(fast, program, torch.randn(size, 9))


def test_custom_operator_that_writes(compile_with):
    def program(total, x):
        before = total * 2
        accumulate(total[1:], x[1:].sin())
        return before, total * 2

    fast = compile_with(program)
    for size in 4, 4, 5, 6:
        assert_calls_match(fast, program, torch.randn(size), torch.randn(size))


def test_custom_operator_with_several_results(compile_with):
    def program(x):
        first, rest = halves(x + 1)
        return first.sum() * rest

    fast = compile_with(program)
    for size in 5, 6, 7:
        assert_calls_match(fast, program, torch.randn(size))


@pytest.mark.filterwarnings("ignore::firesteel.FallbackWarning")
def test_custom_operator_without_a_fake_kernel_may_change_its_size():
    def program(x):
        return positives(x - 1) * 2

    fast = firesteel.compile(program)
    for values in [2.0, 3.0, 0.0], [2.0, 0.0, 0.0], [2.0, 3.0, 4.0]:
        assert_calls_match(fast, program, torch.tensor(values))


def test_custom_operators_effects_happen_once_and_in_order(compile_with):
    def program(x):
        log(x + 1)
        log(x + 1)
        log(x * 5)
        return x - 1

    fast = compile_with(program)
    for value in 1.0, 2.0:
        seen.clear()
        fast(torch.tensor(value))
        assert seen == [value + 1, value + 1, value * 5]


def test_prints_come_in_order(compile_with_backend, capsys):
    def program(x):
        print("before", x.add_(1))
        torch.ops.aten._print("between")
        print("after", x.mul_(2))

    outputs = []
    for function in program, compile_with_backend(program):
        function(torch.ones(2))
        function(torch.zeros(2))
        outputs.append(capsys.readouterr().out)
    assert outputs[1] == outputs[0]


@pytest.mark.filterwarnings("ignore::firesteel.FallbackWarning")  # pytest's own message prints the tensor
def test_failed_assert_keeps_earlier_writes_and_stops_later_ones(compile_with):
    def program(x, before, after):
        before.add_(1)
        assert x.sum() > 0, "not positive"
        after.add_(1)

    fast = compile_with(program)
    before, after = torch.zeros(2), torch.zeros(2)
    fast(torch.ones(2), before, after)
    with pytest.raises((AssertionError, RuntimeError), match="not positive"):
        fast(-torch.ones(2), before, after)
    assert (before.tolist(), after.tolist()) == ([2, 2], [1, 1])


@pytest.mark.filterwarnings("ignore::firesteel.FallbackWarning")
@pytest.mark.parametrize("inside", [None, True, False])
def test_autocast_around_and_inside(compile_with, inside):
    def program(x, weight):
        if inside is None:
            return F.linear(x, weight).relu(), x + 1
        with torch.autocast("cpu", torch.bfloat16, enabled=inside):
            y = F.linear(x, weight).relu()
        return y, x @ weight

    fast = compile_with(program)
    for around in False, True, False:
        with torch.autocast("cpu", torch.bfloat16, enabled=around):
            assert_calls_match(fast, program, torch.randn(4, 8), torch.randn(8, 8), rtol=2e-2, atol=2e-2)
            assert torch.is_autocast_enabled("cpu") == around


def test_training_under_autocast(compile_with_backend):
    model, x = torch.nn.Linear(8, 4), torch.randn(3, 8)
    ours = copy.deepcopy(model)
    for function in model, compile_with_backend(ours):
        with torch.autocast("cpu", torch.bfloat16):
            y = function(x)
        assert y.dtype == torch.bfloat16
        y.float().square().sum().backward()
    assert_same(ours.weight.grad, model.weight.grad, rtol=2e-2, atol=2e-2)


@pytest.mark.filterwarnings("ignore::firesteel.FallbackWarning")
def test_subclass_overrides_apply_after_plain_tensors_were_compiled(compile_with):
    class Backwards(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return super().__torch_function__(torch.cos if func is torch.sin else func, types, args, kwargs)

    fast, x = compile_with(lambda x: torch.sin(x) + 1), torch.randn(4)
    assert_same(fast(x), x.sin() + 1)
    assert_same(fast(x.as_subclass(Backwards)).as_subclass(torch.Tensor), x.cos() + 1)


def test_gradient_of_a_gradient_is_eagers(compile_with_backend):
    x = torch.randn(4, requires_grad=True)
    (slope,) = torch.autograd.grad(compile_with_backend(lambda x: x.sin().sum())(x), x, create_graph=True)
    slope.sum().backward()
    torch.testing.assert_close(x.grad, -x.detach().sin())


@pytest.mark.filterwarnings("ignore::firesteel.FallbackWarning")
def test_gradients_taken_inside_the_program_are_eagers(compile_with):
    def curvature(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.func.grad(lambda x: torch.func.grad(lambda x: x.sin().sum())(x).sum())(x).detach()

    assert_calls_match(compile_with(curvature), curvature, torch.randn(4))


def test_report_says_why_sizes_stayed_fixed():
    def program(x):
        return x * {4: 2}[x.shape[0]]

    fast = firesteel.compile(program, dynamic=True, strict=True)
    assert_calls_match(fast, program, torch.randn(4))
    (note,) = fast.report().notes
    assert "raised TypeError: " in note and "unhashable type" in note and note in repr(fast.report())
