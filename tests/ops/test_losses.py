import pytest
import torch
import torch.nn.functional as F
from operands import assert_each_matches, assert_each_matches_at_any_size, assert_raises_like_eager, sample

aten = torch.ops.aten
each_reduction = pytest.mark.parametrize(("code", "reduction"), list(enumerate(["none", "mean", "sum"])))


@each_reduction
def test_elementwise_losses_and_gradients(code, reduction):
    losses = [F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss]
    functions = [
        lambda g, x, y: [loss(x, y, reduction=reduction) for loss in losses],
        lambda g, x, y: F.binary_cross_entropy(x.sigmoid(), y, y[0], reduction=reduction),
        lambda g, x, y: F.binary_cross_entropy_with_logits(x, y, y[0], reduction=reduction, pos_weight=y[1]),
        lambda g, x, y: (aten.mse_loss_backward(g, x, y, code), aten.soft_margin_loss_backward(g, x, y, code)),
        lambda g, x, y: (aten.huber_loss_backward(g, x, y, code, 0.5), aten.smooth_l1_loss_backward(g, x, y, code, 2)),
        lambda g, x, y: aten.binary_cross_entropy_backward(g, x.sigmoid(), y, y[0], code),
    ]
    assert_each_matches(functions, sample() if code else sample(4, 19), sample(4, 19) * 2, torch.rand(4, 19))


@each_reduction
@pytest.mark.parametrize("extra", [(), (2, 3)])
def test_class_losses_skip_the_ignored_label(code, reduction, extra):
    backward = aten.nll_loss2d_backward if extra else aten.nll_loss_backward
    functions = [
        lambda g, x, t, w: F.cross_entropy(x, t, reduction=reduction),
        lambda g, x, t, w: F.cross_entropy(x, t, w, reduction=reduction, label_smoothing=0.1),
        lambda g, x, t, w: backward(g, x, t, w, code, -100, w.sum()),
    ]
    target = torch.randint(5, (7, *extra))
    target[2] = -100
    assert_each_matches(functions, sample() if code else sample(7, *extra), sample(7, 5, *extra), target, torch.rand(5))


def test_class_losses_take_any_size():
    examples = [(sample(rows, classes), torch.randint(classes, (rows,))) for rows, classes in [(3, 5), (8, 40)]]
    assert_each_matches_at_any_size(
        [F.cross_entropy, F.multi_margin_loss, lambda x, t: F.nll_loss(x[0], t[0])], *examples
    )


def test_a_label_out_of_range_raises():
    assert_raises_like_eager(F.cross_entropy, sample(3, 5), torch.tensor([0, 7, 1]))


def test_a_probability_out_of_range_raises():
    assert_raises_like_eager(F.binary_cross_entropy, torch.tensor([0.5, 1.5]), torch.ones(2))
