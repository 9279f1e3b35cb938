"""The suite's training workloads. Each is a module that returns its loss on one batch."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from firesteel.bench.programs import Program

FORCE_WEIGHT, DIFFUSIVITY = 0.1, 0.1


class Objective(nn.Module):
    def __init__(self, network: nn.Module, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.network, self.loss = network, loss

    def forward(self, *batch: Tensor) -> Tensor:
        return self.loss(self.network, *batch)


def pair_potential(batch: int = 64) -> Program:
    """Fits the Lennard-Jones energy and its force, so a step differentiates twice."""
    distance = torch.linspace(0.95, 2.0, batch).unsqueeze(1)
    attraction = distance**-6
    targets = attraction * (attraction - 1), 6 * attraction * (2 * attraction - 1) / distance
    return Objective(_perceptron(nn.Tanh, 1, 16, 16, 16, 16, 1), _energy_and_force), (distance, *targets)


def heat_equation(batch: int = 1024) -> Program:
    """A physics-informed network over place and time, so a step differentiates three times."""
    interior, boundary = torch.rand(batch, 2), torch.rand(max(1, batch // 8), 2)
    return Objective(_perceptron(nn.Tanh, 2, 48, 48, 48, 1), _heat_residual), (interior, boundary)


def mlp_classifier(batch: int = 64) -> Program:
    network = _perceptron(nn.ReLU, 784, 256, 128, 10)
    return Objective(network, _classification), (torch.randn(batch, 784), torch.randint(10, (batch,)))


def small_convnet(batch: int = 32) -> Program:
    network = nn.Sequential()
    for inputs, outputs in pairwise((3, 32, 64, 128)):
        network.append(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))
        network.extend([nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)])
    network.extend([nn.Flatten(), nn.Linear(128 * 4 * 4, 10)])
    return Objective(network, _classification), (torch.randn(batch, 3, 32, 32), torch.randint(10, (batch,)))


def small_transformer(batch: int = 8, length: int = 64) -> Program:
    words, width = 500, 128
    network = nn.Sequential(nn.Embedding(words, width))
    for _ in range(2):
        network.append(nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True))
    network.extend([nn.LayerNorm(width), nn.Linear(width, words)])
    return Objective(network, _classification), tuple(torch.randint(words, (batch, length)) for _ in range(2))


def _perceptron(activation: type[nn.Module], *widths: int) -> nn.Module:
    network = nn.Sequential(nn.Linear(widths[0], widths[1]))
    for inputs, outputs in pairwise(widths[1:]):
        network.extend([activation(), nn.Linear(inputs, outputs)])
    return network


def _derivative(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def _energy_and_force(network: nn.Module, distance: Tensor, energy: Tensor, force: Tensor) -> Tensor:
    with torch.enable_grad():
        fitted = network(distance := distance.detach().requires_grad_())
        slope = _derivative(fitted, distance)
    return mse_loss(fitted, energy) + FORCE_WEIGHT * mse_loss(-slope, force)


def _heat_residual(network: nn.Module, interior: Tensor, boundary: Tensor) -> Tensor:
    with torch.enable_grad():
        points = interior.detach().requires_grad_()
        slopes = _derivative(network(points), points)
        curvature = _derivative(slopes[:, 0], points)[:, 0]
    residual = slopes[:, 1] - DIFFUSIVITY * curvature
    return residual.square().mean() + mse_loss(network(boundary)[:, 0], boundary[:, 0].sin())


def _classification(network: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(network(inputs).flatten(0, -2), labels.flatten())
