import random

import pytest
import torch
from operands import assert_each_matches, assert_each_matches_at_any_size, assert_raises_like_eager, sample
from support import assert_matches_eager

VIEWS = [
    lambda x: x.reshape(-1),
    lambda x: x.reshape(x.shape[0], -1, 2),
    lambda x: x.permute(2, 0, 1),
    lambda x: x.transpose(0, -1)[1],
    lambda x: x[-1].t(),
    lambda x: x[:, 1:, ::2],
    lambda x: x[:, -2:, :-1],
    lambda x: x[:, None].expand(-1, 3, -1, -1),
    lambda x: x[:1].squeeze(),
    lambda x: x[:, :1].squeeze((0, 1)),
    lambda x: x.split([1, x.shape[2] - 1], 2)[1],
    lambda x: x.diagonal(1, 1, 2),
    lambda x: x.diagonal(-1, 2, 0),
    lambda x: x.unfold(2, 3, 2),
    lambda x: x.narrow(1, 1, 2),
    lambda x: x.detach(),
]


def read(view):
    """The view itself is checked for strides; arithmetic on it checks where each element comes from."""
    return lambda x: (view(x), view(x) + 1)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_views_have_eagers_strides_and_elements(order):
    assert_each_matches([read(view) for view in VIEWS], sample(4, 6, 8).permute(order))


def test_views_take_any_size():
    assert_each_matches_at_any_size([read(view) for view in VIEWS], (sample(4, 6, 8),), (sample(5, 7, 12),))


def test_pieces_cover_the_tensor():
    def pieces(x):
        return [piece * 2 for piece in (*x.split(2, 1), *x.chunk(3, 0), *x.unbind(1), *x.tensor_split(2, 1))]

    assert_matches_eager(pieces, sample(4, 5))


def test_empty_and_0_dim_views():
    functions = [
        lambda x, s: x.view(-1, 3) + 1,
        lambda x, s: x[:, 5:2] + 1,
        lambda x, s: x.split(2),
        lambda x, s: s.view(1, 1).expand(2, 3) + 1,
        lambda x, s: s.t().squeeze(0).unfold(0, 1, 1) + 1,
    ]
    assert_each_matches(functions, sample(0, 6), sample())


def test_as_strided_reads_memory_order():
    functions = [lambda x: (x * 2).as_strided((3, 3), (1, 2), 4) + 1, lambda x: x[1:].as_strided((2, 2), (5, 1)) + 1]
    assert_each_matches(functions, sample(4, 6).t())


def test_a_view_as_another_dtype_keeps_the_bits():
    assert_matches_eager(lambda x: (x.t().view(torch.int32) & 0x7FFF0000).view(torch.float32) + 1, sample(3, 5))


def test_copying_forms_own_their_memory():
    functions = [
        lambda x: torch.view_copy(x.t(), (-1,)),
        lambda x: torch.t_copy(x),
        lambda x: torch.narrow_copy(x, 1, -3, 2),
        lambda x: torch.split_copy(x, 2),
    ]
    assert_each_matches(functions, sample(3, 5))


def random_chain(rng):
    x, steps = torch.empty(4, 6, 10), []
    for _ in range(5):
        axis = rng.randrange(x.dim())
        factor = rng.choice([n for n in (1, 2, 3, 4) if x.numel() % n == 0])
        cut = (slice(None),) * axis + (slice(x.shape[axis] // 3, None, rng.choice([1, 2])),)
        options = {"permute": rng.sample(range(x.dim()), x.dim()), "__getitem__": cut}
        options |= {"reshape": rng.sample([factor, -1], 2), "unsqueeze": axis}
        steps.append(step := rng.choice(list(options.items())))
        x = getattr(x, step[0])(step[1])

    def chain(x):
        for method, argument in steps:
            x = getattr(x, method)(argument)
        return x

    return read(chain)


def test_random_chains_of_views():
    rng = random.Random(0)
    assert_each_matches([random_chain(rng) for _ in range(40)], sample(4, 6, 10))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.t().view(-1),
        lambda x: x.view(4, -1),
        lambda x: x[3],
        lambda x: x.expand(2, 5),
        lambda x: x.squeeze(2),
    ],
)
def test_a_bad_view_raises_eagers_error(function):
    assert_raises_like_eager(function, sample(3, 5))
