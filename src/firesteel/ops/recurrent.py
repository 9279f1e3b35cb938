"""Recurrent cells, and the layers that repeat them over time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from firesteel.ir import scalar
from firesteel.ir.dtypes import FLOATS
from firesteel.ir.index import Index, dense_strides, low
from firesteel.ir.scalar import Scalar
from firesteel.ops import builder
from firesteel.ops.array import Array
from firesteel.ops.builder import compute, require, same_shape
from firesteel.ops.matmul import linear
from firesteel.ops.promotion import wide
from firesteel.ops.registry import rule
from firesteel.ops.views import narrowed, transpose

# A narrower batch projects all inputs at once, to reuse the weights. A wide one goes step by step, to stay in cache.
WIDE_BATCH = 32

State = tuple[Array, ...]  # the hidden state, and for an LSTM the cell state
# Maps the projected input, the projected hidden state and the state to the next state.
Step = Callable[[Array, Array, State], State]


class RecurrentCell(NamedTuple):
    gates: int
    states: int
    step: Step


def _gate(projected: Array, number: int, width: Index, at: Sequence[Index]) -> Scalar:
    return wide(projected.at(*at[:-1], number * width + at[-1]))


def _lstm_step(x: Array, h: Array, state: State) -> State:
    shape, dtype = state[1].shape, state[1].dtype

    def gate(function: str, number: int, at: Sequence[Index]) -> Scalar:
        return scalar.apply(function, _gate(x, number, shape[-1], at) + _gate(h, number, shape[-1], at))

    def remembered(*at: Index) -> Scalar:
        return gate("sigmoid", 1, at) * wide(state[1].at(*at)) + gate("sigmoid", 0, at) * gate("tanh", 2, at)

    cell = compute(shape, dtype, remembered, stored=True)
    shown = compute(
        shape, dtype, lambda *at: gate("sigmoid", 3, at) * scalar.apply("tanh", wide(cell.at(*at))), stored=True
    )
    return shown, cell


def _gru_step(x: Array, h: Array, state: State) -> State:
    (old,) = state

    def body(*at: Index) -> Scalar:
        inputs, hiddens = ([_gate(source, number, old.shape[-1], at) for number in range(3)] for source in (x, h))
        reset, update = (scalar.apply("sigmoid", inputs[number] + hiddens[number]) for number in range(2))
        new = scalar.apply("tanh", inputs[2] + reset * hiddens[2])
        return (wide(old.at(*at)) - new) * update + new

    return (compute(old.shape, old.dtype, body, stored=True),)


def _plain_step(activation: Callable[[Scalar], Scalar]) -> Step:
    def step(x: Array, h: Array, _: State) -> State:
        return (compute(h.shape, h.dtype, lambda *at: activation(wide(x.at(*at)) + wide(h.at(*at))), stored=True),)

    return step


CELLS = {
    "lstm": RecurrentCell(4, 2, _lstm_step),
    "gru": RecurrentCell(3, 1, _gru_step),
    "rnn_tanh": RecurrentCell(1, 1, _plain_step(lambda x: scalar.apply("tanh", x))),
    "rnn_relu": RecurrentCell(1, 1, _plain_step(lambda x: scalar.maximum(x, 0))),
}


def _advance(cell: RecurrentCell, projected: Array, state: State, weight: Array, bias: Array | None) -> State:
    hidden = linear(state[0], weight, bias)
    fitting = (*state[-1].shape[:-1], cell.gates * state[-1].shape[-1])
    require(same_shape(projected.shape, fitting) and same_shape(hidden.shape, fitting), "the shapes do not fit")
    require(projected.dtype in FLOATS and all(x.dtype == projected.dtype for x in state), "the dtypes do not fit")
    return cell.step(projected, hidden, state)


def _states(cell: RecurrentCell, given: Array | Sequence[Array], rank: int) -> State:
    state = (given,) if isinstance(given, Array) else tuple(given)
    require(len(state) == cell.states and all(x.rank == rank for x in state), "the state does not fit")
    return state


def _sweep(
    cell: RecurrentCell, x: Array, initial: State, weights: Sequence[Array], output: Array, backward: bool
) -> tuple[Array, State]:
    """One direction of one layer, which fills its part of `output`.

    `weights` are the two matrices, then any biases, then any projection.
    """
    input_bias, hidden_bias = weights[2:4] if len(weights) >= 4 else (None, None)
    state = tuple(compute(start.shape, start.dtype, start.at, innermost=2) for start in initial)
    early = low(x.shape[1]) < WIDE_BATCH
    projected = linear(x, weights[0], input_bias) if early else x
    with builder.repeated(x.shape[0]) as turn:
        time = x.shape[0] - 1 - turn if backward else turn
        now = narrowed(projected, 0, time, 1) if early else linear(narrowed(x, 0, time, 1), weights[0], input_bias)
        new = _advance(cell, now, state, weights[1], hidden_bias)
        if len(weights) % 2:
            new = (linear(new[0], weights[-1]), new[1])
        require(same_shape(new[0].shape, state[0].shape), "the projection does not fit")
        state = tuple(map(builder.carry, state, new))
        shown, skip = state[0], backward * state[0].shape[2]
        output = builder.overwrite(output, shown.shape, lambda _, row, column: (time, row, skip + column), shown.at)
    return output, state


def _register(name: str, cell: RecurrentCell) -> None:
    @rule(f"{name}_cell")
    def one_step(
        x: Array,
        given: Array | Sequence[Array],
        input_weight: Array,
        hidden_weight: Array,
        input_bias: Array | None = None,
        hidden_bias: Array | None = None,
    ) -> Array | State:
        state = _states(cell, given, 2)
        require(same_shape(state[0].shape, state[-1].shape), "the states differ in shape")
        state = _advance(cell, linear(x, input_weight, input_bias), state, hidden_weight, hidden_bias)
        return state if cell.states > 1 else state[0]

    @rule(f"{name}.input")
    def layers(
        x: Array,
        given: Array | Sequence[Array],
        weights: Sequence[Array],
        biased: bool,
        depth: int,
        dropout: float,
        training: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> State:
        initial, directions = _states(cell, given, 3), 1 + bidirectional
        each = 2 + 2 * biased + (not builder.same(initial[0].shape[2], initial[-1].shape[2]))
        require(not (training and dropout and depth > 1), "dropout is random")
        require(x.rank == 3 and 0 not in x.shape and len(weights) == each * depth * directions > 0, "it does not fit")
        require(all(builder.same(state.shape[0], depth * directions) for state in initial), "the state does not fit")
        finals = []
        for layer in range(depth):
            shape = (*x.shape[:2], directions * initial[0].shape[2])
            output = compute(shape, x.dtype, lambda *_: 0, dense_strides(shape, (1, 0, 2) if batch_first else None))
            x, output = (transpose(x, 0, 1), transpose(output, 0, 1)) if batch_first else (x, output)
            for at in range(layer * directions, (layer + 1) * directions):
                start, own = tuple(narrowed(state, 0, at, 1) for state in initial), weights[at * each : (at + 1) * each]
                output, final = _sweep(cell, x, start, own, output, at % directions == 1)
                finals.append(tuple(map(builder.copy, final)))
            x = Array.of(output.value)
        return x, *(builder.concatenate(states, 0, x.dtype) for states in zip(*finals, strict=True))


for _name, _cell in CELLS.items():
    _register(_name, _cell)
