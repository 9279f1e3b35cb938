"""The operators that autograd runs for a function, compiled as one program."""

import math

import pytest
import torch
import torch.nn.functional as F
from operands import assert_each_matches, sample
from plans import plan_of
from support import assert_matches_eager

import firesteel
from tools.opinfo.gradients import recorded_derivatives

aten = torch.ops.aten


def assert_derivatives_match(function, *tensors, order=1, **options):
    varied = [x.requires_grad_(x.is_floating_point()) for x in tensors]
    recorded, arguments = recorded_derivatives(lambda tensors: function(*tensors), varied, order)
    return assert_matches_eager(recorded, *arguments, **options)


def test_distances():
    def distances(a, b):
        a = torch.cat([a, b[None, :1].expand(2, 1, 3)], 1)  # one pair coincides
        return [torch.cdist(a, b, p) for p in (0, 0.5, 1, 1.5, 2, 3, float("inf"))]

    assert_derivatives_match(distances, sample(2, 5, 3), sample(6, 3))
    assert_derivatives_match(torch.cdist, sample(2, 30, 9), sample(27, 9), order=2)


@pytest.mark.parametrize("closed", [False, True])
def test_bags(closed):
    def bags(weight, shares, indices, offsets):
        options = {"include_last_offset": closed, "padding_idx": 2}
        pooled = [F.embedding_bag(indices, weight, offsets, mode=mode, **options) for mode in ("sum", "mean", "max")]
        return pooled, F.embedding_bag(indices, weight, offsets, mode="sum", per_sample_weights=shares, **options)

    indices = torch.tensor([1, 2, 4, 4, 0, 2, 1])
    assert_derivatives_match(bags, sample(6, 5), sample(7), indices, torch.tensor([0, 3, 3, 5, 7]))


@pytest.mark.parametrize(("mode", "padding"), [("bilinear", "reflection"), ("bicubic", "zeros"), ("nearest", "border")])
def test_grid_sampling(mode, padding):
    def sampled(x, grid):
        return F.grid_sample(x, grid, mode, padding, align_corners=False)

    assert_derivatives_match(sampled, sample(2, 3, 5, 6).double(), sample(2, 4, 3, 2).double() * 2)


def test_bilinear():
    assert_derivatives_match(F.bilinear, sample(9, 4), sample(9, 5), sample(6, 4, 5), sample(6), order=2)


@pytest.mark.parametrize("dim", [0, 2])
def test_weight_norm(dim):
    v = sample(4, 3, 5)
    assert_derivatives_match(lambda v, g: torch._weight_norm(v, g, dim), v, torch.norm_except_dim(v, 2, dim) + 1)


def test_antialiased_resizing():
    def resized(x):
        return [F.interpolate(x, (4, 11), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")]

    assert_derivatives_match(resized, sample(2, 3, 9, 7))


def test_nearest_resizing_sums_blocks():
    compiled = assert_derivatives_match(lambda x: F.interpolate(x, scale_factor=(2, 4)), sample(2, 3, 5, 7))
    assert compiled.report().kernels == 1


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: F.conv2d(x, w, None, 2, 1), [(4, 32, 9, 9), (48, 32, 3, 3)]),
        (lambda x, w: F.conv2d(x, w, None, 1, 2, 2, groups=2), [(4, 32, 9, 9), (48, 16, 3, 3)]),
        (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1), [(4, 32, 6, 6), (32, 24, 4, 4)]),
        (F.scaled_dot_product_attention, [(2, 3, 40, 16)] * 3),
    ],
    ids=["strided", "grouped", "transposed", "attention"],
)
def test_the_gradients_of_products_are_tiled(function, shapes):
    tensors = [sample(*shape).requires_grad_() for shape in shapes]
    recorded, arguments = recorded_derivatives(lambda tensors: function(*tensors), tensors, 1)
    assert_matches_eager(recorded, *arguments)
    products = [x.algorithm for kernel, x in plan_of(recorded, *arguments).kernels if kernel.anchor is not None]
    assert len(products) >= len(tensors) and set(products) <= {"matmul", "attention"}


def test_margins_masks_and_gamma():
    def several(x, target):
        margins = [F.multi_margin_loss(x, target, p, reduction=way) for p, way in [(1, "mean"), (2, "none")]]
        return margins, x.masked_scatter(x > 0, x.t().exp())

    assert_derivatives_match(several, sample(4, 5), torch.tensor([0, 4, 2, 2]))
    assert_derivatives_match(lambda x: x.lgamma() + x.abs(), sample(40).double() * 5, order=2)


def test_tangents():
    functions = [
        lambda x, t: aten.glu_jvp(F.glu(x), x, t, -1),
        lambda x, t: aten._new_zeros_with_same_feature_meta(t, x.t(), self_num_batch_dims=1),
    ]
    assert_each_matches(functions, sample(3, 8), sample(3, 8))


def test_a_missing_derivative_stays_zero_beside_an_infinity():
    weight = torch.tensor([1, math.inf, 0])

    def zeros():
        return aten._efficientzerotensor([3])

    functions = [
        lambda x: (x * zeros()[None] * x + zeros()) / x + 1,
        lambda x: zeros() * weight + x,
        lambda x: zeros().clone() * x,
    ]
    assert_each_matches(functions, weight.flip(0))
    # Autograd writes to one only where it cannot tell, as in a trace.
    assert torch.equal(firesteel.compile(lambda x: zeros().add_(1) * x, strict=True)(weight), weight)


@pytest.mark.parametrize("winograd", [True, False])
def test_forward_and_backward_make_the_same_choices_at_near_ties(winograd):
    """Neighbouring pixels differ by rounding alone, and half of the channels lie that near to ReLU's corner."""

    def both_passes(x, weight, shift):
        normal = aten.native_batch_norm(F.conv2d(x, weight, padding=1), None, None, None, None, True, 0.1, 1e-5)[0]
        z = normal - shift
        active = z.relu()
        pooled, indices = F.max_pool2d(active, 2, return_indices=True)
        chosen = aten.max_pool2d_with_indices_backward(pooled * 0 + 1, active, [2], [2], [0], [1], False, indices)
        # What the backward pass lets through must add up to the forward result, bit for bit.
        return pooled, F.avg_pool2d(aten.threshold_backward(chosen, active, 0) * z, 2, divisor_override=1)

    x, weight = sample(4, 32, 1, 1) + sample(4, 32, 16, 16) * 1e-7, sample(32, 32, 3, 3)
    shift = F.batch_norm(F.conv2d(x, weight, padding=1), None, None, training=True)[..., 8:9, 8:9].clone()
    shift[:, ::2] -= 1
    pooled, through = firesteel.compile(both_passes, strict=True, winograd=winograd)(x, weight, shift)
    assert torch.equal(pooled, through)
    assert (pooled[:, 1::2, 1:-1, 1:-1] < 1e-4).all() and (pooled[:, 1::2, 1:-1, 1:-1] > 0).any()
