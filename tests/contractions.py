"""Products, convolutions and attention with tails on every side."""

import torch
import torch.nn.functional as F
from torch import nn

SIZES = [(1, 70, 130), (7, 5, 3), (13, 33, 65), (50, 1300, 70), (130, 64, 200)]


class Each(nn.ModuleList):
    def forward(self, *xs):
        return [layer(x) for layer, x in zip(self, xs, strict=True)]


def convolutions():
    layers = [
        (nn.Conv2d(3, 20, 7, 2, 3), (1, 3, 30, 33)),
        (nn.Conv2d(24, 40, 3, 2, 1), (2, 24, 9, 11)),
        (nn.Conv2d(16, 48, 3, 1, 2, dilation=2), (1, 16, 10, 7)),
        (nn.Conv2d(32, 64, 3, 1, 1, groups=2), (1, 32, 6, 5)),
        (nn.Conv2d(20, 20, 3, 1, 1, groups=20), (2, 20, 8, 9)),
        (nn.Conv2d(40, 50, 3, 1, 1), (2, 40, 23, 18)),
        (nn.Conv2d(32, 32, 3), (1, 32, 27, 30)),
    ]
    model = Each(nn.Sequential(layer, nn.ReLU()) for layer, _ in layers)
    return model, [torch.randn(shape) for _, shape in layers]


def attentions(q, k, v, mask):
    attend = F.scaled_dot_product_attention
    return attend(q, k, v, mask), attend(k, k, v, is_causal=True), attend(q, k[:, :1], v[:, :1], enable_gqa=True)


def attention_inputs(queries=37, keys=300, depth=24):
    mask = torch.rand(queries, keys) < 0.7
    mask[3] = False
    return torch.randn(2, 2, queries, depth), torch.randn(2, 2, keys, depth), torch.randn(2, 2, keys, depth), mask
