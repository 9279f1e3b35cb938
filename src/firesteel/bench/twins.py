"""Training workloads of the suite, written again in JAX. Each starts from the PyTorch model's weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from firesteel.bench.models import ModelError, Workload
from firesteel.bench.objectives import DIFFUSIVITY, FORCE_WEIGHT

_BETAS, _EPSILON = (0.9, 0.999), 1e-8  # the defaults of torch.optim.Adam


def _perceptron(activation: Callable[[Any], Any], weights: list[Any], x: Any) -> Any:
    for at in range(0, len(weights), 2):
        x = (activation(x) if at else x) @ weights[at].T + weights[at + 1]
    return x


def _mean_square(x: Any) -> Any:
    return (x * x).mean()


def _pair_potential(jax: Any, weights: list[Any], distance: Any, energy: Any, force: Any) -> Any:
    fitted, pull_back = jax.vjp(partial(_perceptron, jax.numpy.tanh, weights), distance)
    (slope,) = pull_back(jax.numpy.ones_like(fitted))
    return _mean_square(fitted - energy) + FORCE_WEIGHT * _mean_square(slope + force)


def _heat_equation(jax: Any, weights: list[Any], interior: Any, boundary: Any) -> Any:
    network = partial(_perceptron, jax.numpy.tanh, weights)
    slopes = jax.grad(lambda points: network(points).sum())
    curvature = jax.grad(lambda points: slopes(points)[:, 0].sum())(interior)[:, 0]
    residual = slopes(interior)[:, 1] - DIFFUSIVITY * curvature
    return _mean_square(residual) + _mean_square(network(boundary)[:, 0] - jax.numpy.sin(boundary[:, 0]))


def _mlp_classifier(jax: Any, weights: list[Any], inputs: Any, labels: Any) -> Any:
    log_odds = jax.nn.log_softmax(_perceptron(jax.nn.relu, weights, inputs))
    return -log_odds[jax.numpy.arange(len(labels)), labels].mean()


TWINS: dict[str, Callable[..., Any]] = {
    "pair_potential": _pair_potential,
    "heat_equation": _heat_equation,
    "mlp_classifier": _mlp_classifier,
}


def jax_step(workload: Workload, rate: float) -> Callable[[], Any]:
    """One jitted step of Adam, which reuses the memory of its state and waits for its loss."""
    assert isinstance(workload.model, torch.nn.Module)
    if any(x.dtype != torch.float32 for x in workload.model.parameters()):
        raise ModelError("JAX is measured in float32 only.")
    import jax

    jax.config.update("jax_platforms", "cpu")
    loss_and_gradients = jax.value_and_grad(partial(TWINS[workload.name], jax))

    def adam(count: Any, weight: Any, gradient: Any, mean: Any, square: Any) -> tuple[Any, Any, Any]:
        mean = mean + (1 - _BETAS[0]) * (gradient - mean)
        square = square + (1 - _BETAS[1]) * (gradient * gradient - square)
        scale = jax.numpy.sqrt(square / (1 - _BETAS[1] ** count)) + _EPSILON
        return weight - rate / (1 - _BETAS[0] ** count) * mean / scale, mean, square

    @partial(jax.jit, donate_argnums=0)
    def update(state: list[Any], batch: list[Any]) -> tuple[list[Any], Any]:
        count, weights, means, squares = state
        loss, gradients = loss_and_gradients(weights, *batch)
        updated = map(partial(adam, count + 1), weights, gradients, means, squares)
        return [count + 1, *map(list, zip(*updated, strict=True))], loss

    def arrays(tensors: Any) -> list[Any]:
        return [jax.numpy.array(x.detach().numpy()) for x in tensors]

    weights, batch = list(workload.model.parameters()), arrays(workload.args)
    state = [jax.numpy.float32(0), arrays(weights), *(arrays(map(torch.zeros_like, weights)) for _ in range(2))]

    def step() -> Any:
        state[:], loss = update(state, batch)
        return loss.block_until_ready()

    return step
