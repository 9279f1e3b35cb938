import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_eager

aten = torch.ops.aten


@pytest.mark.parametrize("target", [None, "avx2"])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_images(memory_format, target):
    def pools(x):
        return (
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x, (2, 3), (3, 1), (1, 0), (1, 2), ceil_mode=True),
            F.avg_pool2d(x, 2),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.avg_pool2d(x, 2, divisor_override=3),
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_avg_pool2d(x, (3, 25)),
        )

    assert_matches_eager(pools, torch.randn(2, 19, 8, 21).to(memory_format=memory_format), target=target)


def test_indices_name_the_first_maximum_and_the_last_nan():
    x = torch.randn(1, 3, 7, 9).round()
    x[0, 0, :2, :2], x[0, 1] = torch.nan, -torch.inf
    assert_matches_eager(
        lambda x: (F.max_pool2d(x, 3, 2, 1, return_indices=True), F.adaptive_max_pool2d(x, 4, True)), x
    )


def test_sequences_volumes_and_integers():
    def pools(x):
        line = x[:, :, 0, 0]
        return (
            *(F.max_pool1d(line, 3, 2, 1), F.avg_pool1d(line, 2), F.adaptive_max_pool1d(line[0], 4)),
            *(F.max_pool3d(x, 2, return_indices=True), F.avg_pool3d(x, 3, 2, 1), F.adaptive_avg_pool3d(x, (2, 1, 4))),
            *(F.max_pool2d((x[0] * 9).to(torch.int8), 3, 1, 1), F.avg_pool2d((x[0] * 9).long(), 2)),
        )

    assert_matches_eager(pools, torch.randn(2, 3, 4, 5, 7))


def test_gradients():
    def gradients(grad, x):
        window = ([3, 3], [2, 2], [1, 1])
        indices = F.max_pool2d(x, *window, return_indices=True)[1]
        return (
            aten.max_pool2d_with_indices_backward(grad, x, *window, [1, 1], False, indices),
            aten.avg_pool2d_backward(grad, x, *window, False, False, None),
            aten._adaptive_avg_pool2d_backward(grad, x),
            aten.adaptive_max_pool2d_backward(grad, x, F.adaptive_max_pool2d(x, (4, 5), True)[1]),
        )

    assert_matches_eager(gradients, torch.randn(2, 3, 4, 5), torch.randn(2, 3, 7, 9))
