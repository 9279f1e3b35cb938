import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_eager

import firesteel


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_may_be_empty_or_padded(mode):
    def bags(indices, weight, offsets):
        options = {"mode": mode, "padding_idx": 2, "include_last_offset": True}
        return F.embedding_bag(indices.view(3, 4), weight, mode=mode), F.embedding_bag(
            indices, weight, offsets, **options
        )

    assert_matches_eager(bags, torch.randint(5, (12,)), torch.randn(5, 19), torch.tensor([0, 1, 1, 7, 12]))


def test_weighted_bags():
    def bags(indices, weight, shares):
        return F.embedding_bag(indices, weight, mode="sum", per_sample_weights=shares)

    assert_matches_eager(bags, torch.randint(5, (3, 4)), torch.randn(5, 6), torch.randn(3, 4))


def test_offsets_past_the_indices_raise():
    compiled = firesteel.compile(F.embedding_bag, strict=True)
    with pytest.raises(RuntimeError, match="can not be greater than input's length 2"):
        compiled(torch.tensor([0, 1]), torch.randn(3, 2), torch.tensor([0, 3]))
