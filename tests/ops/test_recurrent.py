import pytest
import torch
from plans import launches, plan_of
from support import assert_calls_match, assert_matches_eager, threads
from torch import nn

import firesteel

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
each_layer = pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "batch_first": True, "bidirectional": True}),
        (nn.LSTM, {"proj_size": 5, "bias": False, "num_layers": 2}),
        (nn.GRU, {"bidirectional": True}),
        (nn.RNN, {"nonlinearity": "relu", "num_layers": 3}),
    ],
)


def assert_one_variant_serves(function, calls, **options):
    fast = firesteel.compile(function, dynamic=True, strict=True, **options)
    for args in calls:
        assert_calls_match(fast, function, *args)
    assert fast.report().variants == 1


@each_layer
@pytest.mark.parametrize("shape", [(3, 4), (1, 1), (33, 32), (5,)])
def test_layers(kind, options, shape):
    assert_matches_eager(kind(6, 18, **options), torch.randn(*shape, 6))


@each_layer
def test_one_variant_takes_any_length_and_batch(kind, options):
    shapes = [(5, 3), (2, 2), (40, 7), (6, 6), (3, 70)]
    assert_one_variant_serves(kind(6, 18, **options), [(torch.randn(*shape, 6),) for shape in shapes])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("batches", [[(3,), (2,), (9,)], [(), (), ()]])
def test_a_given_state_is_read_and_left_alone(kind, batches):
    layer, calls = kind(6, 18, 2), []
    for length, batch in zip((4, 2, 21), batches, strict=True):
        state = torch.randn(2, *batch, 18)
        calls.append((torch.randn(length, *batch, 6), (state, state.cos()) if kind is nn.LSTM else state))
    assert_one_variant_serves(layer, calls)


@pytest.mark.parametrize(
    "use",
    [lambda out, state: state[1], lambda out, state: out[-1] + state[0][0, :, :1], lambda out, _: out.relu_().sum(0)],
)
def test_any_part_of_the_result_can_be_used(use):
    layer = nn.LSTM(6, 18, bidirectional=True)
    assert_one_variant_serves(lambda x: use(*layer(x.sin())), [(torch.randn(n, 3, 6),) for n in (5, 2, 12)])


def test_a_decoder_goes_on_from_an_encoder_and_updates_a_state():
    encoder, decoder, head = nn.GRU(6, 18), nn.GRU(6, 18), nn.Linear(18, 6)

    def translate(source, target, state):
        out, last = decoder(target, encoder(source, state)[1])
        state.copy_(last)
        return head(out) + target

    calls = [(torch.randn(a, 4, 6), torch.randn(b, 4, 6), torch.randn(1, 4, 18)) for a, b in ((5, 7), (9, 2), (3, 3))]
    assert_one_variant_serves(translate, calls)


@pytest.mark.parametrize(("kind", "options"), [(nn.LSTM, {"proj_size": 96}), (nn.GRU, {}), (nn.RNN, {})])
def test_threads_wait_for_each_other_between_turns(kind, options):
    layer = kind(24, 160, bidirectional=True, **options)
    with threads(3):
        assert_matches_eager(layer, torch.randn(30, 40, 24))
        assert_one_variant_serves(layer, [(torch.randn(*shape, 24),) for shape in ((3, 2), (30, 50), (200, 3))])


@pytest.mark.parametrize("sizes", [(1, 1), (1, 3), (3, 1)])
def test_the_narrowest_layers(sizes):
    for kind in (nn.LSTM, nn.GRU, nn.RNN):
        for batch in (1, 4):
            assert_matches_eager(kind(*sizes).double(), torch.randn(6, batch, sizes[0], dtype=torch.float64))


def test_the_plan_does_not_grow_with_the_length():
    layer = nn.LSTM(6, 18)
    short, long = (launches(plan_of(layer, torch.randn(length, 2, 6))) for length in (3, 300))
    assert len(short) == len(long)
    assert [step.loop.turns for step in long if step.loop] == [300, 300]


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells_carry_their_state(kind):
    cell = kind(6, 18)
    assert_matches_eager(lambda x: cell(x[1], cell(x[0])), torch.randn(2, 3, 6))
