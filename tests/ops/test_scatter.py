import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_eager

import firesteel

aten = torch.ops.aten


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.bfloat16])
def test_repeated_indices_accumulate(dtype):
    def sums(x, i, source):
        return (
            x.scatter_add(1, i, source),
            x.index_add(0, i[:, 0], source, alpha=2),
            x.index_put((i[0], i[1]), source[0], accumulate=True),
            x.put(i, source, accumulate=True),
        )

    x, source = (torch.randint(-3, 4, (4, 19)).to(dtype) for _ in range(2))
    assert_matches_eager(sums, x, torch.randint(4, (4, 19)), source)


@pytest.mark.parametrize(("reduce", "include_self"), [("prod", True), ("mean", False), ("amax", False), ("amin", True)])
def test_reductions(reduce, include_self):
    def reduced(x, i, source):
        pairs = (x, source), ((x * 5).long(), (source * 5).long())
        return [a.scatter_reduce(0, i, b, reduce, include_self=include_self) for a, b in pairs]

    assert_matches_eager(reduced, torch.randn(5, 18), torch.randint(4, (6, 18)), torch.randn(6, 18))


def test_plain_writes():
    def writes(x, i, source):
        return (
            *(x.scatter(1, i[None], 2.5), x.index_copy(1, i, source), x.T.index_fill(0, i - 20, -1)),
            *(x.index_put((i[:1] % 4,), x[3]), x.masked_scatter(x > 0.5, source)),
        )

    assert_matches_eager(writes, torch.randn(4, 20), torch.randperm(20)[:17], torch.randn(4, 17))


def test_writes_reach_the_argument():
    def write(cache, at, new, x):
        cache.index_copy_(1, at, new)
        cache[0, at] += 1
        x[x < 0] = 0.5
        x[:, x[0] > 1] = 2

    assert_matches_eager(write, torch.randn(2, 9, 20), torch.tensor([7, 2]), torch.randn(2, 2, 20), torch.randn(3, 21))


def test_a_wrong_index_raises_before_anything_is_written():
    x = torch.zeros(4)
    compiled = firesteel.compile(lambda x, i: x.index_fill_(0, i, 1), strict=True)
    with pytest.raises(IndexError, match="index 4 is out of bounds for dimension 0 with size 4"):
        compiled(x, torch.tensor([1, 4]))
    assert not x.any()


def test_the_gradient_of_an_embedding():
    def gradients(grad, indices):
        return [aten.embedding_dense_backward(grad, indices, 6, 1, by_frequency) for by_frequency in (False, True)]

    assert_matches_eager(gradients, torch.randn(2, 7, 19), torch.randint(5, (2, 7)))


def test_unpooling():
    assert_matches_eager(lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), torch.randn(2, 3, 6, 8))
