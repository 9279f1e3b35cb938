"""One direction of one layer of oneDNN's LSTM, which eager trains with on a CPU, as products and arithmetic.

The workspace is opaque to callers. Here it holds each step's activated gates and cell state.
"""

from typing import Any

import torch
from torch import Tensor

_LSTM = 2  # the mode


def forward(
    x: Tensor,
    input_weight: Tensor,
    hidden_weight: Tensor,
    input_bias: Tensor,
    hidden_bias: Tensor,
    hidden: Tensor,
    cell: Tensor,
    reverse: bool,
    batch_sizes: list[int],
    mode: int,
    _width: int,
    _layers: int,
    biased: bool,
    *_: bool,
) -> Any:
    if mode != _LSTM or batch_sizes or x.dtype != torch.float32 or (x.dim(), hidden.dim(), cell.dim()) != (3, 2, 2):
        return NotImplemented
    projected = x.flatten(0, 1).mm(input_weight.t())
    steps = (projected + (input_bias + hidden_bias) if biased else projected).unflatten(0, x.shape[:2]).unbind()
    shown, kept, order = [], [], -1 if reverse else 1
    for now in steps[::order]:
        i, f, g, o = now.addmm(hidden, hidden_weight.t()).chunk(4, 1)
        i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        cell = f * cell + i * g
        hidden = o * cell.tanh()
        shown.append(hidden)
        kept.append(torch.stack([i, f, g, o, cell]))
    return torch.stack(shown[::order]), hidden, cell, torch.stack(kept)


def backward(
    x: Tensor,
    input_weight: Tensor,
    hidden_weight: Tensor,
    _input_bias: Tensor,
    _hidden_bias: Tensor,
    first_hidden: Tensor,
    first_cell: Tensor,
    output: Tensor,
    _last_hidden: Tensor,
    _last_cell: Tensor,
    of_output: Tensor | None,
    of_hidden: Tensor | None,
    of_cell: Tensor | None,
    reverse: bool,
    *rest: Any,
) -> Any:
    workspace, order = rest[-1], -1 if reverse else 1
    if workspace.dtype != torch.float32:  # oneDNN's own
        return NotImplemented
    of_hidden = torch.zeros_like(first_hidden) if of_hidden is None else of_hidden
    of_cell = torch.zeros_like(first_cell) if of_cell is None else of_cell
    of_steps = []
    for turn in reversed(range(len(x))):
        i, f, g, o, cell = workspace[turn]
        if of_output is not None:
            of_hidden = of_hidden + of_output[-1 - turn if reverse else turn]
        squashed, before = cell.tanh(), workspace[turn - 1, 4] if turn else first_cell
        of_cell = of_cell + of_hidden * o * (1 - squashed * squashed)
        of_i, of_f, of_g = of_cell * g * i * (1 - i), of_cell * before * f * (1 - f), of_cell * i * (1 - g * g)
        of_steps.append(torch.cat([of_i, of_f, of_g, of_hidden * squashed * o * (1 - o)], 1))
        of_hidden, of_cell = of_steps[-1].mm(hidden_weight), of_cell * f
    # Each weight's gradient is one product over all steps.
    of_gates = torch.cat(of_steps[::-order])
    earlier = torch.cat([first_hidden[None], output[1:] if reverse else output[:-1]][::order])
    of_weights = [of_gates.t().mm(operand.flatten(0, 1)) for operand in (x, earlier)]
    of_bias = of_gates.sum(0)
    return of_gates.mm(input_weight).view(x.shape), *of_weights, of_bias, of_bias.clone(), of_hidden, of_cell
