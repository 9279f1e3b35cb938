"""Whole training steps, beside the same steps in eager."""

import copy
import math

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import firesteel


def mlp(*middle):
    return nn.Sequential(nn.Linear(5, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def regression(model, x, y):
    return F.mse_loss(model(x), y)


class Run:
    """A model, its optimizer and a step, all made from one seed."""

    def __init__(self, model=mlp, optimizer=lambda p: optim.SGD(p, 0.1, 0.9), loss=regression, step=None):
        torch.manual_seed(1)
        self.model = model()
        self.optimizer, self.loss = optimizer(self.model.parameters()), loss
        self.step = self.plain_step if step is None else step(self)

    def plain_step(self, *batch):
        self.optimizer.zero_grad()
        loss = self.loss(self.model, *batch)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def state(self):
        grads = [p.grad for p in self.model.parameters()]
        return self.model.state_dict(), grads, self.optimizer.state_dict()["state"], torch.get_rng_state()


def batches(sizes):
    return [(torch.randn(size, 5), torch.randn(size, 3)) for size in sizes]


def compare(data=None, between=lambda run, at: None, strict=True, **parts):
    """Returns the report, after each step has left what eager's leaves."""
    data, eager, ours = data or batches([6] * 5), Run(**parts), Run(**parts)
    fast = firesteel.compile(ours.step, strict=strict)
    for at, batch in enumerate(data):
        seen = []
        for run, step in ((ours, fast), (eager, eager.step)):
            torch.manual_seed(at)
            between(run, at)
            seen.append((step(*batch), run.state()))
        assert_close(*seen, rtol=2e-4, atol=2e-5)
        for mine, theirs in zip(ours.model.parameters(), eager.model.parameters(), strict=True):
            assert (mine.is_leaf, mine.requires_grad) == (True, theirs.requires_grad)
            assert mine.grad is None or (type(mine.grad), mine.grad.stride()) == (torch.Tensor, theirs.grad.stride())
    return fast.report()


OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.1),
    "nesterov": lambda p: optim.SGD(p, 0.1, 0.9, weight_decay=0.01, nesterov=True),
    "adam": lambda p: optim.Adam(p, 0.01),
    "amsgrad": lambda p: optim.Adam(p, 0.01, amsgrad=True, weight_decay=0.1),
    "adamw": lambda p: optim.AdamW(p, 0.01),
    "rmsprop": lambda p: optim.RMSprop(p, 0.01, momentum=0.5, centered=True),
    "foreach": lambda p: optim.AdamW(p, 0.01, foreach=True),
    "fused": lambda p: optim.Adam(p, 0.01, fused=True),
    "tensor rate": lambda p: optim.Adam(p, torch.tensor(0.01)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(name):
    report = compare(optimizer=OPTIMIZERS[name])
    assert report.variants <= 2 and not report.fallbacks


def test_the_last_batch_may_be_smaller():
    assert compare(batches([6, 6, 4, 9, 6, 3]), optimizer=OPTIMIZERS["adam"]).variants <= 3


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("name", ["nesterov", "adamw"])
def test_a_scheduler_needs_no_variant_for_each_rate(name, inside):
    def scheduled(run):
        run.scheduler = optim.lr_scheduler.CosineAnnealingLR(run.optimizer, 20)
        return (lambda *batch: (run.plain_step(*batch), run.scheduler.step())[0]) if inside else run.plain_step

    def between(run, at):
        if at and not inside:
            run.scheduler.step()

    assert compare(batches([6] * 9), between, optimizer=OPTIMIZERS[name], step=scheduled).variants <= 3


SCHEDULERS = {
    "milestones": lambda o: optim.lr_scheduler.MultiStepLR(o, [2]),
    "sequence": lambda o: optim.lr_scheduler.SequentialLR(o, [optim.lr_scheduler.LinearLR(o) for _ in "ab"], [1]),
    "plateau": lambda o: optim.lr_scheduler.ReduceLROnPlateau(o, patience=1),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_that_branches_needs_a_variant_only_for_each_side(name):
    def scheduled(run):
        scheduler = SCHEDULERS[name](run.optimizer)

        def step(x, y):
            loss = run.plain_step(x, y)
            scheduler.step(loss) if name == "plateau" else scheduler.step()
            return float(loss), bool(loss.item())

        return step

    assert compare(batches([6] * 10), step=scheduled).variants <= 5


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_clipping(clip):
    def clipping(run):
        def step(x, y):
            (loss := regression(run.model, x, y)).backward()
            norm = clip(run.model.parameters(), 0.05)
            run.optimizer.step()
            run.optimizer.zero_grad(set_to_none=False)
            return loss.item(), norm

        return step

    compare(step=clipping)


def test_accumulation():
    def accumulating(run):
        run.count = 0

        def step(x, y):
            for half in zip(x.chunk(2), y.chunk(2), strict=True):
                (regression(run.model, *half) / 6).backward()
            run.count += 1
            if run.count % 3 == 0:
                run.optimizer.step()
                run.optimizer.zero_grad()

        return step

    assert compare(batches([6] * 12), step=accumulating).variants <= 4


@pytest.mark.parametrize("layer", [lambda: nn.BatchNorm1d(8), lambda: nn.Dropout(0.4), lambda: nn.LayerNorm(8)])
def test_layers_in_training(layer):
    compare(model=lambda: mlp(layer()))


@pytest.mark.filterwarnings("error:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_mask_again(reentrant):
    def loss(model, x, y):
        hidden = checkpoint(model[1:4], model[0](x), use_reentrant=reentrant)
        return F.mse_loss(model[4:](F.dropout(hidden, 0.2)), y)

    compare(model=lambda: mlp(nn.Dropout(0.5), nn.Linear(8, 8), nn.SiLU()), loss=loss)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(x)
        context.scale = scale
        return (x * scale).round() / scale

    @staticmethod
    def backward(context, grad):
        return grad * (context.saved_tensors[0].abs() < 1) * context.scale / 3, None


def test_a_custom_function_has_its_own_gradient():
    compare(loss=lambda model, x, y: F.mse_loss(Rounded.apply(model(x), 4), y))


def test_hooks_run_and_may_come_and_go():
    def loss(model, x, y):
        (hidden := model[0](x)).register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        return F.mse_loss(model[1:](hidden), y)

    def between(run, at):
        if at == 2:
            run.hook = run.model[0].weight.register_hook(lambda grad: -grad)
        if at == 4:
            run.hook.remove()

    compare(batches([6] * 6), between, loss=loss)


def test_a_modules_backward_hook_needs_no_variant_for_each_step():
    def model():
        (net := mlp())[2].register_full_backward_hook(lambda _, grads, __: (grads[0] * 2,))
        return net

    assert compare(model=model).variants <= 2


def test_a_checkpoint_that_cannot_draw_again_is_refused():
    def loss(model, x, y):
        return F.mse_loss(checkpoint(model, x, use_reentrant=False), y)

    with pytest.raises(firesteel.UnsupportedError, match="rewinds the random generator"):
        compare(model=lambda: mlp(nn.RReLU()), loss=loss)


def test_a_policy_validates_its_distribution():
    def loss(model, x, y):
        policy = torch.distributions.Categorical(logits=model(x), validate_args=True)
        return (policy.log_prob(policy.sample()) * y[:, 0]).mean()

    compare(loss=loss)


def test_a_held_mask_picks_the_rows_to_train_on():
    mask = torch.zeros(6, dtype=torch.bool)

    def between(run, at):
        mask.copy_(torch.tensor([1, 0, 1, 0, 0, at > 2]).roll(at // 2))

    assert not compare(between=between, loss=lambda model, x, y: F.mse_loss(model(x)[mask], y[mask])).eager_calls


def test_held_points_may_be_a_view_of_a_leaf():
    def model():
        net = mlp()
        net.leaf = torch.linspace(0, 1, 30, requires_grad=True)
        net.points = net.leaf.view(6, 5)
        return net

    def stepping(run):
        return lambda *batch: (run.plain_step(*batch), run.model.leaf.grad)

    def loss(model, x, y):
        return torch.autograd.grad(model(model.points).sum(), model.points, create_graph=True)[0].square().sum()

    assert compare(model=model, loss=loss, step=stepping).variants <= 2


def test_parameters_may_be_frozen_and_thawed():
    compare(batches([6] * 6), lambda run, at: run.model[0].requires_grad_(at not in (2, 3)))


def test_a_run_goes_on_in_eager_and_from_a_checkpoint():
    def between(run, at):
        if at == 2:
            run.plain_step(torch.ones(2, 5), torch.ones(2, 3))
        if at == 3:
            run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))

    compare(between=between, optimizer=OPTIMIZERS["adam"])


def test_third_derivatives():
    def loss(model, x, y):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope[:, 0], x, torch.ones_like(slope[:, 0]), create_graph=True)
        return (curvature[:, :3] + slope[:, 2:] - y).square().mean()

    compare(loss=loss)


class Sequence(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.embedding, self.layer, self.head = nn.Embedding(11, 8, padding_idx=0), layer, nn.Linear(8, 11)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden = self.layer(self.embedding(tokens))
        return self.head(hidden[0] if type(hidden) is tuple else hidden).flatten(0, 1)


@pytest.mark.parametrize("layer", [lambda: nn.LSTM(8, 8), lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.1, "gelu")])
def test_sequence_models(layer):
    data = [(torch.randint(11, (3, 4)), torch.randint(11, (12,))) for _ in range(3)]
    compare(data, model=lambda: Sequence(layer()), loss=lambda model, x, y: F.cross_entropy(model(x), y))


def test_a_convolutional_network():
    def model():
        stem = nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
        return nn.Sequential(*stem, nn.Conv2d(4, 3, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    compare([(torch.randn(3, 2, 10, 10), torch.randn(3, 3)) for _ in range(3)], model=model)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, dtype=torch.complex64))

    def forward(self, x):
        spectrum = torch.fft.rfft(x) * self.weight
        return torch.fft.irfft(spectrum, 3) + torch.polar(spectrum.abs(), x[:, :3]).real


def test_complex_weights_and_fourier_transforms():
    report = compare(model=Spectral, optimizer=OPTIMIZERS["adam"])
    assert all("fft" in name for name in report.fallbacks)


def test_message_passing():
    def loss(model, x, edges):
        messages = model(x[edges[0]] - x.index_select(0, edges[1]))
        return torch.zeros(len(x), 3).index_add_(0, edges[1], messages).norm(dim=1).sum()

    compare([(torch.randn(7, 5), torch.randint(7, (2, count))) for count in (20, 20, 31, 12)], loss=loss)


def test_len_does_not_fix_the_number_of_atoms():
    def loss(model, x, y):
        distances = (x[:, None] - x + torch.eye(len(x))[..., None]).norm(dim=-1)
        return (distances @ model(x) - y).square().sum() / len(x)

    assert compare(batches([4, 6, 7, 9, 8]), loss=loss, optimizer=lambda p: optim.SGD(p, 1e-4)).variants <= 3


def test_only_the_optimizer_is_compiled():
    def between(run, at):
        run.optimizer.zero_grad()
        run.model(torch.randn(4, 5)).sum().backward()

    assert compare([()] * 5, between, optimizer=OPTIMIZERS["adam"], step=lambda run: run.optimizer.step).variants == 2


def test_compiling_ahead_takes_no_step():
    run = Run(optimizer=OPTIMIZERS["adam"])
    before, versions = [p.clone() for p in run.model.parameters()], [p._version for p in run.model.parameters()]
    firesteel.compile(run.step, batches([6])[0], strict=True)
    assert not run.optimizer.state and all(p.grad is None for p in run.model.parameters())
    assert_close(list(run.model.parameters()), before, rtol=0, atol=0)
    assert [p._version for p in run.model.parameters()] == versions


def test_a_bad_label_leaves_what_eager_leaves():
    parts = {"optimizer": OPTIMIZERS["adam"], "loss": lambda model, x, y: F.cross_entropy(model(x), y)}
    eager, ours, x = Run(**parts), Run(**parts), torch.randn(2, 5)
    for step in (eager.step, firesteel.compile(ours.step, strict=True)):
        for _ in range(3):
            step(x, torch.tensor([0, 2]))
        with pytest.raises(IndexError):
            step(x, torch.tensor([0, 3]))
    assert_close(ours.state(), eager.state())


def test_a_step_may_be_skipped_on_a_branch():
    def skipping(run):
        def step(x, y):
            run.optimizer.zero_grad()
            (loss := regression(run.model, x, y)).backward()
            if loss < 50:
                run.optimizer.step()

        return step

    data = [(x, y * scale) for (x, y), scale in zip(batches([6] * 6), (1, 1, 99, 1, 99, 1), strict=True)]
    compare(data, optimizer=OPTIMIZERS["adam"], step=skipping)


@pytest.mark.parametrize("is_bad", [math.isnan, math.isinf, lambda x: not numpy.isfinite(x)])
def test_a_step_may_check_that_its_loss_is_finite(is_bad):
    def checking(run):
        def step(x, y):
            (loss := regression(run.model, x, torch.zeros(6, 3)) + y[0, 0]).backward()
            if not (bad := is_bad(loss.item())):
                run.optimizer.step()
            run.optimizer.zero_grad()
            return bad

        return step

    data = [(torch.randn(6, 5), torch.full((1, 1), x)) for x in (1.0, 2.0, math.nan, 3.0, -math.inf, 4.0)]
    assert compare(data, optimizer=OPTIMIZERS["sgd"], step=checking).variants <= 3


def test_a_step_cannot_be_saved(tmp_path):
    (fast := firesteel.compile(Run().step, strict=True))(*batches([6])[0])
    with pytest.raises(firesteel.UnsupportedError, match="it updates weights"):
        fast.save(tmp_path / "step")


def test_data_may_be_assigned_to():
    def binarizing(run):
        def step(x, y):
            weight, bias = run.model[0].weight, run.model[0].bias
            run.optimizer.zero_grad()
            exact, weight.data = weight.data, weight.data.sign()
            hidden = run.model[:2](x)
            hidden.data = hidden.data * 0.5
            F.mse_loss(run.model[2](hidden), y).backward()
            weight.data = exact
            bias.data -= bias.grad
            run.optimizer.step()

        return step

    kept = []
    report = compare(between=lambda run, at: kept.append(run.model.state_dict()), step=binarizing)
    assert report.variants <= 2
    assert_close(kept[::2], kept[1::2])  # an earlier state still has the earlier memory
