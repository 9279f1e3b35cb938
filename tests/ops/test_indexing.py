import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_eager

import firesteel


@pytest.mark.parametrize("target", [None, "avx2"])
def test_reads(target):
    def reads(x, i):
        return (
            *(x[i], x[:, i - 5], x[i, :, i[0]], x.transpose(0, 2)[:, i, i[:, :1]], x.bool()[..., i]),
            *(F.embedding(i.int(), x[0]), x.index_select(2, i[0]), x.half().index_select(0, i[1])),
            *(x[0].gather(1, i), x.transpose(0, 1).take(i * 7 - 9), F.one_hot(i, 7), x[i[:0]]),
        )

    assert_matches_eager(reads, torch.randn(5, 6, 19), torch.randint(5, (2, 18)), target=target)


@pytest.mark.parametrize(
    "read",
    [
        lambda x, i: x[:, i],
        lambda x, i: F.embedding(i, x),
        lambda x, i: x.index_select(1, i),
        lambda x, i: x.gather(1, i[None]),
        lambda x, i: x.take(i),
        lambda x, i: F.one_hot(i, 4),
    ],
)
def test_an_index_out_of_range_raises_what_eager_raises(read):
    x, compiled = torch.randn(3, 4), firesteel.compile(read, strict=True)
    for wrong in (2**40, -13):
        index = torch.tensor([1, wrong, 0])
        with pytest.raises((IndexError, RuntimeError)) as expected:
            read(x, index)
        with pytest.raises(expected.type) as raised:
            compiled(x, index)
        assert str(expected.value) in str(raised.value)


def test_repeats_of_a_known_total():
    def repeated(x, counts):
        return x.repeat_interleave(counts, 1, output_size=9)

    assert_matches_eager(repeated, torch.randn(2, 5), torch.tensor([2, 0, 4, 0, 3]))
