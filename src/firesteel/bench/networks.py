"""ResNet and DenseNet in plain `torch.nn`, for machines that have no model library. The weights are random."""

from collections.abc import Sequence

import torch
from torch import nn


def resnet(blocks: Sequence[int] = (3, 4, 6, 3), width: int = 64, classes: int = 1000) -> nn.Module:
    """A bottleneck ResNet in eval mode. The defaults make ResNet-50."""
    layers, channels = _stem(width), width
    for stage, count in enumerate(blocks):
        for block in range(count):
            layers.append(_Bottleneck(channels, width << stage, stride=2 if stage and not block else 1))
            channels = 4 * width << stage
    return _classifier(layers, channels, classes)


def densenet(blocks: Sequence[int] = (6, 12, 24, 16), growth: int = 32, classes: int = 1000) -> nn.Module:
    """A DenseNet in eval mode. The defaults make DenseNet-121."""
    layers, channels = _stem(2 * growth), 2 * growth
    for stage, count in enumerate(blocks):
        if stage:
            layers += [*_activation(channels), _conv(channels, channels // 2, 1), nn.AvgPool2d(2)]
            channels //= 2
        layers.append(_DenseBlock(channels, growth, count))
        channels += count * growth
    return _classifier([*layers, *_activation(channels)], channels, classes)


class _Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *(_conv(channels, width, 1), *_activation(width)),
            *(_conv(width, width, 3, stride), *_activation(width)),
            *(_conv(width, 4 * width, 1), _norm(4 * width, gain=0.25)),  # small, so that the sum grows slowly
        )
        self.shortcut = nn.Sequential()
        if stride > 1 or channels != 4 * width:
            self.shortcut = nn.Sequential(_conv(channels, 4 * width, 1, stride), _norm(4 * width, gain=0.7))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.branch(x) + self.shortcut(x))


class _DenseBlock(nn.Module):
    def __init__(self, channels: int, growth: int, count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(
                *(*_activation(seen), _conv(seen, 4 * growth, 1)),
                *(*_activation(4 * growth), _conv(4 * growth, growth, 3)),
            )
            for seen in range(channels, channels + count * growth, growth)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


def _stem(width: int) -> list[nn.Module]:
    return [_conv(3, width, 7, 2), *_activation(width), nn.MaxPool2d(3, 2, 1)]


def _classifier(layers: list[nn.Module], channels: int, classes: int) -> nn.Module:
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)).eval()


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    """Its weights keep the variance of what has passed a ReLU, so that float16 neither overflows nor fades."""
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    return conv


def _activation(channels: int) -> list[nn.Module]:
    return [_norm(channels), nn.ReLU(inplace=True)]


def _norm(channels: int, gain: float = 1.0) -> nn.Module:
    """No two channels have the same statistics, so a kernel that mixes them up is caught."""
    norm = nn.BatchNorm2d(channels)
    nn.init.uniform_(norm.weight, 0.8 * gain, 1.2 * gain)
    nn.init.normal_(norm.bias, std=0.1)
    norm.running_mean = 0.1 * torch.randn(channels)
    norm.running_var = 0.8 + 0.4 * torch.rand(channels)
    return norm
