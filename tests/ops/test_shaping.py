import pytest
import torch
import torch.nn.functional as F
from support import assert_calls_match, assert_matches_eager

import firesteel


def test_joins_promote_and_keep_channels_last():
    def joins(x, y):
        last = x.to(memory_format=torch.channels_last)
        return (
            *(
                torch.cat([x, y, x.relu()], 1),
                torch.cat([last, last + 1], 1),
                torch.cat([x, x.new_empty(0), x[..., :0]], -1),
            ),
            *(torch.stack([x, y], -1), torch.stack([last, last * 2], 1), torch.stack([x.sum(), y.sum()])),
            torch.block_diag(x[0, 0], y[0, 0, 0]),
        )

    assert_matches_eager(joins, torch.randn(2, 3, 4, 19), torch.randint(9, (2, 3, 4, 19)))


@pytest.mark.parametrize("target", [None, "avx2"])
def test_reorderings(target):
    def reordered(x):
        return (
            *(
                x.flip(0, -1),
                x.mT.flip(2),
                x.rot90(3, (1, 3)),
                x.roll((1, -5), (2, 3)),
                x.roll(7),
                x.repeat(2, 1, 1, 1, 3),
            ),
            *(F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 3), F.channel_shuffle(x, 2), x.tril(-1), x.triu(2)),
        )

    assert_matches_eager(reordered, torch.randn(2, 8, 3, 21), target=target)


def test_the_indices_of_triangles():
    assert_matches_eager(lambda x: (torch.tril_indices(5, 4, -1) + x, torch.triu_indices(4, 6, 1) + x), torch.tensor(1))


def test_one_variant_serves_every_length_of_a_growing_cache():
    def grow(cache, new):
        return torch.cat([cache, new], 1).flip(1).tril()

    compiled = firesteel.compile(grow, strict=True, dynamic=True)
    for length in (5, 2, 30):
        assert_calls_match(compiled, grow, torch.randn(3, length, 20), torch.randn(3, 1, 20))
    assert compiled.report().variants == 1
