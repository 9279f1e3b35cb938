"""Programs of any length. Each function takes a rough number of operators, and gives a program and its arguments."""

import torch
from torch import nn


class _Block(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def chain(size):
    blocks = [_Block(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.Tanh()) for _ in range(size // 4)]
    return nn.Sequential(*blocks).eval(), (torch.randn(1, 16, 8, 8),)


def _wide(join):
    def make(size):
        return lambda x: join([(x * (at + 2)).relu() for at in range(size // 2)]), (torch.randn(4, 16),)

    return make


def distinct(size):
    """No two of its kernels are equal."""

    def program(x):
        for at in range(size // 4):
            x = x * (1 + at / size) - x.amax(at % 2, keepdim=True).abs()
        return x

    return program, (torch.randn(4, 16),)


def pointwise(size):
    def program(x):
        for _ in range(size // 3):
            x = (x * 0.5 + 1).abs()
        return x

    return program, (torch.randn(4, 16),)


def slice_writes(size):
    rows = size // 3

    def program(x):
        result = x.new_zeros(rows, x.shape[0])
        for at in range(rows):
            result[at] = x * at
        return result

    return program, (torch.randn(16),)


def recurrence(size):
    """Each write into the argument reads the one before."""
    rows = size // 6

    def program(x):
        for at in range(1, rows):
            x[at] = x[at - 1] * 0.5 + x[at]
        return x

    return program, (torch.randn(rows, 16),)


class _Unrolled(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.cell, self.steps = nn.LSTMCell(16, 16), steps

    def forward(self, x):
        state, outputs = None, []
        for at in range(self.steps):
            state = self.cell(x[at], state)
            outputs.append(state[0])
        return torch.stack(outputs)


def lstm(size):
    steps = max(2, size // 15)
    return _Unrolled(steps).eval(), (torch.randn(steps, 3, 16),)


def arguments(size):
    return lambda *xs: sum(x * 2 for x in xs), tuple(torch.randn(4, 16) for _ in range(size // 2))


def fallbacks(size):
    """Tracing runs an operator in PyTorch for each branch, while all the earlier branches are alive."""
    return lambda x: [torch.linalg.qr(x * at).R for at in range(size // 2)], (torch.randn(4, 4),)


def branches(size):
    def program(x):
        return [x * at if x[0, 0] < at + 1 else x for at in range(size // 4)]

    return program, (torch.rand(4, 16),)


def growing(size):
    """A decoder's cache, which is longer at each step, so that no two values have the same size."""

    def program(x):
        cache = x
        for _ in range(size // 3):
            cache = torch.cat([cache, x * cache.amax(0)])
        return cache

    return program, (torch.rand(2, 3),)


def uneven(size):
    """Branches of as many sizes, which are all alive at once."""

    def program(x):
        parts = [x.repeat(1, at + 1).cumsum(1) for at in range(size // 6)]
        return [part[:, -1] * parts[-1][:, 0] for part in parts]

    return program, (torch.rand(2, 3),)


SHAPES = {
    "chain": chain,
    "summed": _wide(sum),
    "concatenated": _wide(torch.cat),
    "returned": _wide(tuple),
    "distinct": distinct,
    "pointwise": pointwise,
    "slice_writes": slice_writes,
    "recurrence": recurrence,
    "lstm": lstm,
    "arguments": arguments,
    "fallbacks": fallbacks,
    "branches": branches,
    "growing": growing,
    "uneven": uneven,
}


def numbered(number):
    """A small model that differs from that of any other number in its sizes and its constants, so its code is new."""
    width = 8 + number % 97
    layers = nn.Linear(width, 512), nn.LeakyReLU(1 / (number + 2)), nn.Linear(512, 128)
    return nn.Sequential(*layers).eval(), (torch.randn(2 + number // 97, width),)
