import random

import torch

from firesteel.ir.graph import Value
from firesteel.ir.index import dense_strides
from firesteel.ops import strides
from firesteel.ops.array import Array


def array(x):
    return Array.of(Value(0, "float32", tuple(x.shape), x.stride()))


def scrambled(rng, shape):
    """A tensor of `shape` whose axes are permuted, and some of them stepped or broadcast."""
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 1, 2, 0]) for _ in shape]
    x = torch.zeros([shape[axis] * step or 1 for axis, step in zip(order, steps, strict=True)])
    x = x[tuple(slice(None, None, step or 1) for step in steps)]
    return x.permute([order.index(axis) for axis in range(len(shape))]).expand(shape)


def shapes(rng):
    return [[rng.choice([1, 2, 3]) for _ in range(rng.randint(1, 5))] for _ in range(500)]


def test_pointwise_results_are_laid_out_as_in_eager():
    rng = random.Random(0)
    for shape in shapes(rng):
        a = scrambled(rng, shape)
        b = scrambled(rng, [rng.choice([1, size, size]) for size in shape[rng.randrange(len(shape)) :]])
        assert strides.broadcast_shapes(b.shape, a.shape) == (b + a).shape
        assert strides.like(shape, array(a), array(b)) == (a + b).stride()
        assert strides.like(shape, array(b), array(a)) == (b + a).stride()


def test_copies_are_laid_out_as_in_eager():
    rng = random.Random(1)
    for shape in shapes(rng):
        x = scrambled(rng, shape)
        assert strides.preserved(array(x)) == x.clone().stride()
        assert strides.is_contiguous(array(x)) == x.is_contiguous()


def test_the_suggested_order_is_the_one_that_cat_takes():
    rng = random.Random(2)
    for shape in shapes(rng):
        x = scrambled(rng, shape)
        joined = torch.cat([x, x])
        assert dense_strides(joined.shape, strides.suggested_order(array(x))) == joined.stride()
