"""The programs of the benchmark suite. Their weights are random, so nothing is downloaded.

`equation_of_state` and `isoneutral_mixing` have the shape of TorchBench's two pyhpc workloads
(operator mix, graph size, in-place slice writes), with made-up coefficients: they are not physics.
"""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Program = tuple[Callable[..., Any], tuple[Tensor, ...]]


def lennard_jones(batch: int = 1) -> Program:
    layers = [nn.Linear(1, 16), nn.Tanh()]
    for _ in range(3):
        layers += [nn.Linear(16, 16), nn.Tanh()]
    model = nn.Sequential(*layers, nn.Linear(16, 1)).eval()
    return model, (torch.linspace(0.5, 1.0, batch).reshape(batch, 1),)


def _field(*size: int) -> Tensor:
    return torch.rand(*size, dtype=torch.float64) + 0.1


def equation_of_state(shape: tuple[int, ...]) -> Program:
    rng = random.Random(0)
    tables = [[[rng.uniform(0.1, 1.0) for _ in range(4)] for _ in range(3)] for _ in range(10)]

    def horner(x: Tensor, coefficients: list[Any]) -> Tensor:
        total = coefficients[-1]
        for c in coefficients[-2::-1]:
            total = total * x + c
        return total

    def formula(salt: Tensor, temp: Tensor, pressure: Tensor) -> Tensor:
        root = torch.sqrt(salt)
        a, b, c, d, e, f, g, h, i, j = [horner(root, [horner(temp, row) for row in table]) for table in tables]
        top = a + pressure * (b + pressure * c)
        bottom = d + pressure * (e + pressure * f)
        radical = torch.sqrt(g**2 + h * i)
        first = torch.log(1.0 + pressure * (2.0 * g + h * pressure) / j)
        second = torch.log(1.0 + h * pressure / (g + radical))
        return top / bottom + first * (1.0 / h) - second * i / radical**3

    return formula, (_field(*shape), _field(*shape), _field(1, 1, shape[-1]))


def isoneutral_mixing(shape: tuple[int, ...]) -> Program:
    def shifted(axis: int, by: int) -> tuple[slice, ...]:
        window = [slice(2, -2), slice(2, -2)]
        window[axis] = slice(2 + by, by - 2)
        return tuple(window)

    def step(
        mask: Tensor,
        tracers: Tensor,
        spacing: Tensor,
        depth: Tensor,
        kappa: Tensor,
        diffusivity: Tensor,
        triads: Tensor,
    ) -> tuple[Tensor, Tensor]:
        heat, salt = tracers[..., 0], tracers[..., 1]
        alpha = mask * (0.17 + 0.01 * (heat - 9.85) + 1e-4 * torch.abs(depth))
        beta = mask * 0.8 * torch.ones_like(salt)

        def gradient(field: Tensor, axis: int) -> Tensor:
            before = (slice(None),) * axis
            ahead, here = (*before, slice(1, None)), (*before, slice(None, -1))
            out = torch.zeros_like(kappa)
            out[here] = mask[here] * (field[ahead] - field[here]) / spacing[axis]
            return out

        heat_z, salt_z = gradient(heat, 2), gradient(salt, 2)
        for face in range(4):
            axis, centre = face % 2, shifted(0, 0)
            heat_h, salt_h = gradient(heat, axis), gradient(salt, axis)
            total = torch.zeros_like(kappa)[centre]
            for up in range(2):
                levels = slice(1 - up, None)
                below = slice(None, None if up else -1)
                for side in range(2):
                    cell = shifted(axis, side - face // 2)
                    a, b = alpha[cell][..., levels], beta[cell][..., levels]
                    across = a * heat_h[centre][..., levels] + b * salt_h[centre][..., levels]
                    down = a * heat_z[cell][..., below] + b * salt_z[cell][..., below]
                    slope = -across / (torch.min(down, torch.tensor([0.0])) - 1e-2)
                    taper = 0.5 * (1.0 + torch.tanh(1.0 - torch.abs(slope)))
                    wet = mask[centre][..., levels]
                    mixing = torch.max(torch.tensor([0.05]), kappa[centre][..., levels] * taper)
                    total[..., levels] += wet * mixing
                    triads[face, 2:-2, 2:-2, levels, side, up] = taper * slope * wet
            diffusivity[face, 2:-2, 2:-2] = total / (4.0 * depth)
        diffusivity[2:, :, :, -1] = 0.0
        return diffusivity, triads

    mask = (torch.rand(*shape) < 0.8).double()
    outputs = _field(4, *shape), _field(4, *shape, 2, 2)
    return step, (mask, _field(*shape, 2), _field(3), _field(shape[2]), _field(*shape), *outputs)


def vision(name: str, batch: int = 1, shape: tuple[int, ...] = (224, 224)) -> Program:
    import torchvision

    model = getattr(torchvision.models, name)()
    # Untrained running statistics are 0 and 1, which would hide a wrong batch-norm fold.
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(2, 3, 224, 224))
    return model.eval(), (torch.randn(batch, *(3, *shape)[-3:]),)


def half_vision(network: Callable[[], nn.Module], batch: int = 128, shape: tuple[int, ...] = (224, 224)) -> Program:
    """As GPUs usually run it: in float16, with channels last."""
    model, images = network().half(), torch.randn(batch, *(3, *shape)[-3:]).half()
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model, (images.contiguous(memory_format=torch.channels_last),)


class LastHiddenState(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens).last_hidden_state


def language(name: str, batch: int = 1, length: int = 128) -> Program:
    import transformers

    config = getattr(transformers, f"{name}Config")(use_cache=False)
    model = LastHiddenState(transformers.AutoModel.from_config(config)).eval()
    return model, (torch.randint(0, 30000, (batch, length)),)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def chain(operators: int, batch: int = 1) -> Program:
    """A long straight graph, for seeing how compile time grows with graph size."""
    blocks = [Residual(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.Tanh()) for _ in range(operators // 4)]
    for block in blocks:
        nn.init.constant_(
            block.get_parameter("1.weight"), 4 / operators
        )  # rounding errors must not grow along the chain
    return nn.Sequential(*blocks).eval(), (torch.randn(batch, 16, 8, 8),)
