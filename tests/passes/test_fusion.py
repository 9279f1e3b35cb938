import torch
import torch.nn.functional as F
from plans import algorithms, launches, plan_of
from support import assert_matches_eager
from torch import nn


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(16, 32, 1), nn.BatchNorm2d(32), nn.ReLU())
        self.second = nn.Sequential(nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32))

    def forward(self, x):
        x = self.first(x)
        return (self.second(x) + x).relu().mean((2, 3))


def test_a_pointwise_chain_is_one_kernel():
    assert len(launches(plan_of(lambda x, y: (x.sin() * y + 1).tanh() / x, torch.randn(9, 7), torch.randn(7)))) == 1


def test_norm_activation_and_residual_join_the_convolution():
    model, x = Bottleneck().eval(), torch.randn(1, 16, 9, 9)
    assert algorithms(plan_of(model, x)) == ["matmul", "matmul", "loops"]
    assert_matches_eager(model, x)


def test_a_layer_norm_is_one_kernel():
    assert len(launches(plan_of(lambda x: F.layer_norm(x * 2, (40,)), torch.randn(50, 40)))) <= 2
    assert len(launches(plan_of(lambda x: F.layer_norm(x, (40,)), torch.randn(50, 40)))) == 1


def test_outputs_that_share_work_are_one_kernel():
    def both(x):
        shared = x.exp()
        return shared + x, shared * x

    plan = plan_of(both, torch.randn(100))
    assert (len(launches(plan)), plan.arena_bytes) == (1, 0)
    assert_matches_eager(both, torch.randn(100))


def test_a_repeated_stencil_does_not_grow_exponentially():
    def smooth(x):
        for _ in range(30):
            x = x[1:] + x[:-1]
        return x

    assert len(launches(plan_of(smooth, torch.randn(64)))) <= 30
    assert_matches_eager(smooth, torch.rand(64))


def test_a_value_is_not_computed_after_its_operand_is_overwritten():
    def program(x):
        before = x * 2
        x.add_(1)
        x[1:] = x[:-1] * 3
        return before.flip(0) + x

    assert_matches_eager(program, torch.randn(70))


def test_a_write_does_not_see_its_own_effects():
    def program(x, w):
        x -= x.mean(0)
        x += x @ w
        x /= x.abs().sum()
        x.copy_(x.t() + 1)

    assert_matches_eager(program, torch.randn(33, 33), torch.randn(33, 33))


def test_writes_to_interleaved_elements_keep_their_order():
    def program(x, y):
        x[0:-2:2] = y
        x[1:-1:2] = y + 1
        x[2::2] = y + 2

    assert_matches_eager(program, torch.randn(82), torch.randn(40))


def test_a_long_sum_is_shared_between_threads_and_stays_accurate():
    x = torch.rand(300_001)
    assert [step.parallel for step in launches(plan_of(torch.sum, x))] == [True, False]
    assert_matches_eager(lambda x: (x.sum(), x.max(), x[1:].view(300, -1).mean()), x, rtol=1e-6)


def test_a_stencil_whose_loops_differ_by_a_turn_passes_over_memory_once():
    def step(x, total, pairs):
        for up in range(2):
            slope = x[:, 1 - up :] * x[:, : None if up else -1].tanh()
            total[:, 1 - up :] += slope
            pairs[:, 1 - up :, up] = slope

    args = torch.randn(3000, 26), torch.randn(3000, 26), torch.randn(3000, 26, 2)
    kernels = [kernel for kernel, _ in plan_of(step, *args).kernels]
    assert [[axis.extent for axis in kernel.axes] for kernel in kernels] == [[3000, 25], [3000]]
    assert_matches_eager(step, *args)
