import torch
from support import assert_matches_eager

aten = torch.ops.aten


def test_the_scatter_forms_of_views():
    def inserted(x, y):
        return (
            x.slice_scatter(y[:, :6], 1, 2, -2, 3),
            x.T.select_scatter(y[0], 1, -2),
            x.diagonal_scatter(y[1, :3], -2),
            torch.diag_embed(y, 1, 2, 0),
        )

    assert_matches_eager(inserted, torch.randn(5, 21), torch.randn(5, 21))


def test_the_gradients_of_views():
    def gradients(grad):
        return (
            aten.slice_backward(grad, (3, 19), 1, 1, 2**62, 4),
            aten.select_backward(grad, (3, 2, 5), 1, 1),
            aten.diagonal_backward(grad, (5, 3, 7), 2, 0, 2),
            aten.unfold_backward(grad, (10,), 0, 5, 2),
        )

    assert_matches_eager(gradients, torch.randn(3, 5))
