"""What the tests of `quantize` share."""

import torch
from torch import nn

BOUNDS = {"int8": 0.02, "int4": 0.15}  # of the relative error, for a few layers of random weights


def error(got, want):
    assert (got.shape, got.dtype, got.stride()) == (want.shape, want.dtype, want.stride())
    return float((got.float() - want.float()).norm() / want.float().norm())


def bits_of(report):
    """By the last two parts of each weight's name."""
    return {".".join(x.name.split(".")[-2:]): x.bits for x in (*report.quantized, *report.unquantized)}


class Tied(nn.Module):
    """A language model's skeleton: its embedding is also its output layer."""

    def __init__(self, words=80, width=64, hidden=96):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.1)

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(x + self.down(self.up(x).relu()))


def words(*shape):
    return torch.randint(80, shape)


def parameter(*shape):
    return nn.Parameter(torch.randn(shape), requires_grad=False)


def prepared_dtypes(compiled, larger_than):
    """Of the copies that a compiled function has made of its weights, counting those with that many elements."""
    pieces = [piece for x in compiled._variants for made in x.variant._weights.sets for piece in made.pieces]
    return {piece.tensor.dtype for piece in pieces if piece.tensor.numel() > larger_than}
