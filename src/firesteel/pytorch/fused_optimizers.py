"""The operators behind an optimizer's `fused=True`, as arithmetic on one parameter at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Rate = float | Tensor


def step(
    update: Callable[..., None],
    *lists: Sequence[Tensor],
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    **settings: Any,
) -> Any:
    """`lists` has the parameters, the gradients, and then each kind of state, which is empty if it is unused."""
    count = len(lists[0])
    if grad_scale is not None or found_inf is not None or any(len(x) not in (0, count) for x in lists):
        return NotImplemented
    for at in range(count):
        stored = [tensors[at] if tensors else None for tensors in lists]
        # 16-bit floats are rounded once, at the end.
        wide: list[Any] = [x.float() if x is not None and x.element_size() == 2 else x for x in stored]
        update(wide[0], -wide[1] if maximize else wide[1], *wide[2:], **settings)
        for x, result in zip(stored, wide, strict=True):
            if x is not None and x is not result and x is not stored[1]:
                x.copy_(result)
    return None


def _decayed(grad: Tensor, parameter: Tensor, weight_decay: float) -> Tensor:
    return grad.add(parameter, alpha=weight_decay) if weight_decay else grad


def adam(
    parameter: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    largest_square: Tensor,
    steps: Tensor,
    *,
    lr: Rate,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    decoupled: bool,
) -> None:
    if not decoupled:
        grad = _decayed(grad, parameter, weight_decay)
    elif weight_decay:
        parameter.mul_(1 - lr * weight_decay)
    mean.lerp_(grad, 1 - beta1)
    square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    if amsgrad:
        square = largest_square.clamp_min_(square)
    first, second = (1 - torch.pow(beta, steps.double()) for beta in (beta1, beta2))
    parameter.sub_(mean * (lr / first) / (square.sqrt() / second.sqrt() + eps))


def sgd(
    parameter: Tensor,
    grad: Tensor,
    velocity: Tensor,
    *,
    lr: Rate,
    weight_decay: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
) -> None:
    grad = _decayed(grad, parameter, weight_decay)
    if momentum:
        if is_first_step:
            velocity.copy_(grad)
        else:
            velocity.mul_(momentum).add_(grad, alpha=1 - dampening)
        grad = grad.add(velocity, alpha=momentum) if nesterov else velocity
    parameter.sub_(grad * lr)


def adagrad(
    parameter: Tensor,
    grad: Tensor,
    squares: Tensor,
    steps: Tensor,
    *,
    lr: Rate,
    lr_decay: float,
    weight_decay: float,
    eps: float,
) -> None:
    grad = _decayed(grad, parameter, weight_decay)
    squares.addcmul_(grad, grad)
    parameter.sub_(grad * (lr / (1 + (steps.double() - 1) * lr_decay)) / (squares.sqrt() + eps))
